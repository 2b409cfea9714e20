"""anchorkit eval"""

import json
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console
from rich.table import Column, Table

from anchorkit.cli.console import progress_bar, say
from anchorkit.cli.options import (
    AS_FOUND,
    BESIDE_IT,
    Data,
    DataOptions,
    Device,
    ImageSize,
    ModelArgument,
    ModelOptions,
    NmsThreshold,
    parse_size,
)
from anchorkit.text import counted, printable


def evaluate(
    run: ModelArgument,
    data: Data,
    /,
    *,
    as_json: Annotated[bool, Parameter(name="--json", show_default=False)] = False,
    max_detections: int | None = None,
    image_size: ImageSize = None,
    nms_threshold: NmsThreshold = None,
    device: Device = None,
    reading: DataOptions = AS_FOUND,
    model: ModelOptions = BESIDE_IT,
) -> None:
    """Measure a model's COCO AP on the test split, or else val, or else all images.

    Args:
        as_json: Print the metrics as JSON.
        max_detections: The most that an image gives. By default the run's, which is 100 unless raised.
    """
    size, opened = parse_size(image_size), model.open(run, device)
    dataset = reading.read(data)
    with progress_bar() as progress:
        scores = opened.evaluate(
            dataset,
            split=reading.split,
            max_detections=max_detections,
            image_size=size,
            nms_threshold=nms_threshold,
            progress=progress,
        )
    where = "all splits" if scores["split"] == "all" else f"the {scores['split']} split"
    say(f"Evaluated on {where}: {counted(scores['images'], 'image')}.")
    if as_json:
        print(json.dumps(scores, indent=2))
    else:
        Console(markup=False, emoji=False, highlight=False).print(_table(scores))


def _table(scores: dict[str, Any]) -> Table:
    keys = "AP", "AP50", "AP75"
    table = Table(
        Column(overflow="fold"), *(Column(key, justify="right") for key in keys), box=None, pad_edge=False
    )
    sizes = [(f"{size} boxes", {"AP": scores[f"AP_{size}"]}) for size in ("small", "medium", "large")]
    for group in ([("all", scores)], sizes, scores["per_class"].items()):
        if table.rows:
            table.add_row()
        for name, row in group:
            cells = ("-" if row[key] is None else f"{row[key]:.3f}" for key in keys if key in row)
            table.add_row(printable(name), *cells)
    return table
