"""anchorkit audit"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from anchorkit.cli.console import say
from anchorkit.cli.options import (
    AS_FOUND,
    RECIPE_HELP,
    Changes,
    Data,
    DataOptions,
    ImageSize,
    Overlap,
    Tile,
    check_outputs,
    open_recipe,
    parse_tile,
)
from anchorkit.outputs import write_output
from anchorkit.progress import terminal_progress
from anchorkit.report.steps import flags

if TYPE_CHECKING:
    from anchorkit.data import Dataset
    from anchorkit.recipes.recipe import Recipe

_ULTRALYTICS_MULTIPLE = 32


def audit(
    data: Data,
    /,
    *,
    recipe: Annotated[
        list[str] | None,
        Parameter(
            help=f"{RECIPE_HELP} Repeat it to compare several. [default: retinanet, or yolov8-obb for "
            "oriented labels]"
        ),
    ] = None,
    image_size: ImageSize = None,
    tile: Tile = None,
    overlap: Overlap = None,
    changes: Changes = None,
    as_json: Annotated[bool, Parameter(name="--json", show_default=False)] = False,
    report: Path | None = None,
    boxes: Path | None = None,
    advice: Annotated[bool, Parameter(negative="--no-advice")] = True,
    verbose: Annotated[bool, Parameter(show_default=False)] = False,
    reading: DataOptions = AS_FOUND,
) -> None:
    """Say which boxes training will never see, why, and what would help. Also find label errors.

    Args:
        as_json: Print the results as JSON. Several recipes give a list.
        report: Write an HTML report to this file.
        boxes: Write every box and every skipped record to this CSV file.
        advice: Try a few changes on a sample of the images, unless recipes are being compared.
        verbose: Also print the causes, the levels and the anchors that never match.
    """
    side = parse_tile(tile, overlap)
    check_outputs([report, boxes], [data, *(recipe or [])])
    with terminal_progress() as progress:
        progress("Reading", 0, 0)
        dataset = reading.read(data)
        check_outputs([report, boxes], [], dataset)
        sources = recipe or [_usual_recipe(dataset)]
        recipes = [_as_trained(source, open_recipe(source, image_size, changes)) for source in sources]
        from anchorkit.analysis.audit.audit import audit as run_audit
        from anchorkit.analysis.audit.audit import tiling_of
        from anchorkit.analysis.audit.tiles import under_options

        audits = []
        for source, (one, trainer) in zip(sources, recipes, strict=True):
            own_side, own_overlap = under_options(tiling_of(source), side, overlap)
            audits.append(
                run_audit(
                    dataset,
                    one,
                    advice=advice and len(recipes) == 1,
                    tile=own_side,
                    overlap=own_overlap,
                    trainer=trainer,
                    progress=progress,
                )
            )

    from anchorkit.report.audit.commands import AuditRequest

    name = data.absolute().name
    request = AuditRequest((str(data), *flags(asdict(reading))), sources[0], tuple(changes or ()), image_size)
    if boxes:
        from anchorkit.report.audit.boxes import boxes_csv

        write_output(boxes, boxes_csv(audits))
        say(f"Wrote {boxes}")
    if report:
        from anchorkit.report.audit.page import audit_page

        write_output(report, audit_page(audits, name, request))
        say(f"Wrote {report}")
    if as_json:
        results = [one.to_dict() for one in audits]
        print(json.dumps(results if len(results) > 1 else results[0], indent=2))
        return
    from anchorkit.report.audit.terminal import audit_blocks, comparison_blocks
    from anchorkit.report.blocks import print_blocks

    if len(audits) > 1:
        print_blocks(comparison_blocks(audits, name))
    else:
        print_blocks(audit_blocks(audits[0], name, request, verbose=verbose))


def _usual_recipe(dataset: "Dataset") -> str:
    from anchorkit.analysis.audit.audit import usual_recipe

    name = usual_recipe(dataset)
    if open_recipe(name).oriented:
        say(f"The labels are oriented, so the audit is of {name}. --recipe chooses another.")
    return name


def _as_trained(source: str, recipe: "Recipe") -> tuple["Recipe", str | None]:
    """Return the recipe at the size that its trainer would really use, and that trainer."""
    from anchorkit.analysis.audit.audit import trainer_of

    trainer = trainer_of(source, recipe)
    if Path(source).is_file():  # A fitted recipe keeps its preset's name, so a file goes by its own.
        recipe = recipe.replace(name=source)
    stride = max(*recipe.generator.strides, _ULTRALYTICS_MULTIPLE)
    if trainer == "ultralytics" and any(side % stride for side in recipe.resize.input_size):
        size = tuple(-(-side // stride) * stride for side in recipe.resize.input_size)
        say(f"Ultralytics rounds imgsz up to a multiple of {stride}, so the audit uses {max(size)}.")
        recipe = recipe.replace(image_size=size)
    return recipe, trainer
