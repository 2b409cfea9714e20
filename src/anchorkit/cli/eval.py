"""anchorkit eval"""

import json
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from anchorkit.cli.console import progress_bar, say
from anchorkit.cli.options import (
    AS_FOUND,
    BESIDE_IT,
    RECIPE_HELP,
    Changes,
    Data,
    DataOptions,
    Device,
    ImageSize,
    ModelOptions,
    NmsThreshold,
    check_outputs,
    open_recipe,
    parse_size,
)
from anchorkit.errors import AnchorkitError
from anchorkit.files import write_atomically
from anchorkit.text import counted


def evaluate(
    run: Annotated[
        Path,
        Parameter(
            help="The folder that train wrote, darknet's .weights, a YOLOv5 .pt, or COCO results as .json."
        ),
    ],
    data: Data,
    /,
    *,
    recipe: Annotated[
        str | None, Parameter(help=f"What it was trained with; by default a model's own. {RECIPE_HELP}")
    ] = None,
    changes: Changes = None,
    against: Path | None = None,
    score_threshold: float | None = None,
    as_json: Annotated[bool, Parameter(name="--json", show_default=False)] = False,
    report: Path | None = None,
    boxes: Path | None = None,
    max_detections: int | None = None,
    image_size: ImageSize = None,
    nms_threshold: NmsThreshold = None,
    device: Device = None,
    reading: DataOptions = AS_FOUND,
    model: ModelOptions = BESIDE_IT,
) -> None:
    """Measure COCO AP on the test split, or else val, or else all images, and say why each miss is missed.

    Args:
        against: Another model or results file, to compare with on the same images.
        score_threshold: A box is found by a detection that scores this or more. By default that of best F1.
        as_json: Print the results as JSON.
        report: Write an HTML report to this file.
        boxes: Write every labelled box, with its outcome, to this CSV file.
        max_detections: The most that an image gives. By default the run's, which is 100 unless raised.
    """
    size = parse_size(image_size)
    if changes and not recipe:
        raise AnchorkitError(
            "--set changes the --recipe that is audited, so give one. A model's limits have options of "
            "their own, such as --nms-threshold."
        )
    check_outputs([report, boxes], filter(None, [run, data, against, recipe]))
    from anchorkit.analysis.evaluation.findings import Subject
    from anchorkit.inference import evaluate as judging

    def opened(path: Path, options: ModelOptions) -> judging.Source:
        return path if judging.is_results(path) else options.open(path, device)

    source, other = opened(run, model), against and opened(against, BESIDE_IT)
    dataset = reading.read(data)
    check_outputs([report, boxes], [], dataset)
    with progress_bar() as progress:
        result = judging.evaluate(
            source,
            dataset,
            recipe=open_recipe(recipe, changes=changes) if recipe else None,
            against=other,
            split=reading.split,
            score_threshold=score_threshold,
            max_detections=max_detections,
            image_size=size,
            nms_threshold=nms_threshold,
            progress=progress,
        )
    own_recipe = [recipe or model.config or run, *(word for one in changes or () for word in ("--set", one))]
    own_recipe += _options({"image_size": image_size if judging.is_results(run) else None})
    own_data = [data, *_options(asdict(reading) | {"split": None})]
    words = [run, *_options(asdict(model))], own_data, own_recipe, _options({"split": reading.split})
    result = replace(result, subject=Subject(*(shlex.join(map(str, part)) for part in words)))

    split, names = result.judged.detected.split, (run.absolute().name, data.absolute().name)
    where = "all splits" if split == "all" else f"the {split} split"
    say(f"Evaluated on {where}: {counted(len(result.judged.dataset), 'image')}.")
    if boxes:
        from anchorkit.report.evaluation.boxes import outcomes_csv

        write_atomically(boxes, outcomes_csv(result))
        say(f"Wrote {boxes}")
    if report:
        from anchorkit.report.evaluation.page import evaluation_page

        write_atomically(report, evaluation_page(result, *names))
        say(f"Wrote {report}")
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        from anchorkit.report.blocks import print_blocks
        from anchorkit.report.evaluation.terminal import evaluation_blocks

        print_blocks(evaluation_blocks(result))


def _options(values: dict[str, object]) -> list[str]:
    given = {name.replace("_", "-"): value for name, value in values.items() if value is not None}
    return [word for name, value in given.items() for word in (f"--{name}", str(value))]
