"""anchorkit eval"""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from anchorkit.cli.console import say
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
    Overlap,
    Tile,
    check_outputs,
    open_recipe,
    parse_size,
    parse_tile,
)
from anchorkit.errors import AnchorkitError
from anchorkit.outputs import write_output
from anchorkit.progress import terminal_progress
from anchorkit.text import counted

if TYPE_CHECKING:
    from anchorkit.analysis.evaluation.evaluation import Evaluation
    from anchorkit.data import Dataset


def evaluate(
    run: Annotated[
        Path,
        Parameter(
            help="A model, such as an Ultralytics .pt or run folder, the folder that train wrote, or an "
            ".onnx. Or results: COCO's or darknet's JSON, a CSV, or a folder with a text file for each image."
        ),
    ],
    data: Data,
    /,
    *,
    recipe: Annotated[
        str | None,
        Parameter(help=f"The recipe that the model was trained with, by default its own. {RECIPE_HELP}"),
    ] = None,
    changes: Changes = None,
    against: Path | None = None,
    score_threshold: float | None = None,
    verbose: Annotated[bool, Parameter(show_default=False)] = False,
    as_json: Annotated[bool, Parameter(name="--json", show_default=False)] = False,
    report: Path | None = None,
    boxes: Path | None = None,
    suspects: Path | None = None,
    max_detections: int | None = None,
    image_size: ImageSize = None,
    tile: Tile = None,
    overlap: Overlap = None,
    nms_threshold: NmsThreshold = None,
    advice: Annotated[bool, Parameter(negative="--no-advice")] = True,
    device: Device = None,
    reading: DataOptions = AS_FOUND,
    model: ModelOptions = BESIDE_IT,
) -> None:
    """Measure a model's mAP, explain its errors, and say what to change.

    A model is scored on the test split, or else val, or else every image that it was not trained on.

    Args:
        against: Another model or results file, to compare with on the same images.
        score_threshold: The confidence that a detection needs. By default the one with the best F1.
        verbose: Also print the errors by reason, class and size.
        as_json: Print the results as JSON.
        report: Write an HTML report to this file.
        boxes: Write every ground-truth box, with its outcome, to this CSV file.
        suspects: Write the likely label errors, the most likely first, to this CSV file.
        max_detections: The most detections of an image that count. By default enough for the most crowded
            image, and at least 100.
        advice: Try other NMS thresholds, caps, input sizes and tiles on a model.
    """
    size = parse_size(image_size)
    side = parse_tile(tile, overlap)
    if changes and not recipe:
        raise AnchorkitError(
            "--set changes the --recipe that is audited, so give one. A model's settings have options of "
            "their own, such as --nms-threshold."
        )
    outputs = {"report": report, "boxes": boxes, "suspects": suspects}
    check_outputs(outputs.values(), filter(None, [run, data, against, recipe]))
    from anchorkit.data.results import is_results
    from anchorkit.inference.evaluate import evaluate as run_evaluation

    source = run if is_results(run) else model.open(run, device)
    other = against if against is None or is_results(against) else BESIDE_IT.open(against, device)
    dataset = _read_every_split(data, reading)
    check_outputs(outputs.values(), [], dataset)
    with terminal_progress() as progress:
        evaluation = run_evaluation(
            source,
            dataset,
            recipe=open_recipe(recipe, changes=changes) if recipe else None,
            against=other,
            split=reading.split,
            score_threshold=score_threshold,
            max_detections=max_detections,
            image_size=size,
            nms_threshold=nms_threshold,
            tile=side,
            overlap=overlap,
            advice=advice,
            progress=progress,
        )

    request = evaluation.request
    request = replace(
        request,
        data=str(data),
        recipe=recipe,
        recipe_changes=tuple(changes or ()),
        settings={**request.settings, "device": device},
        data_options=asdict(replace(reading, split=None)),
        model_options=asdict(model),
        outputs=frozenset(kind for kind, path in outputs.items() if path),
    )
    evaluation = replace(evaluation, request=request)
    _write_files(evaluation, **outputs)
    if as_json:
        print(json.dumps(evaluation.to_dict(), indent=2))
    else:
        from anchorkit.report.blocks import print_blocks
        from anchorkit.report.evaluation.terminal import evaluation_blocks

        print_blocks(evaluation_blocks(evaluation, verbose=verbose))


def _read_every_split(data: Path, reading: DataOptions) -> "Dataset":
    """Read the other splits too, if they can be read. They show what a run or a results file was made on."""
    if reading.split:
        with suppress(AnchorkitError):
            return replace(reading, split=None).read(data)
    return reading.read(data)


def _write_files(
    evaluation: "Evaluation", report: Path | None, boxes: Path | None, suspects: Path | None
) -> None:
    if boxes:
        from anchorkit.report.evaluation.boxes import outcomes_csv

        write_output(boxes, outcomes_csv(evaluation))
        say(f"Wrote {boxes}")
    if suspects:
        from anchorkit.report.evaluation.suspects import suspects_csv

        write_output(suspects, suspects_csv(evaluation.scores, evaluation.suspects))
        say(f"Wrote {suspects}: {counted(len(evaluation.suspects), 'suspected label error')}.")
    if report:
        evaluation.save_report(report)
        say(f"Wrote {report}")
