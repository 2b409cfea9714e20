"""anchorkit audit"""

import json
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from anchorkit.cli.console import progress_bar, say
from anchorkit.cli.options import (
    AS_FOUND,
    RECIPE_HELP,
    Changes,
    Data,
    DataOptions,
    ImageSize,
    check_outputs,
    open_recipe,
)
from anchorkit.outputs import write_output


def audit(
    data: Data,
    /,
    *,
    recipe: Annotated[
        list[str] | None, Parameter(help=f"{RECIPE_HELP} Repeat it to compare several. [default: retinanet]")
    ] = None,
    image_size: ImageSize = None,
    changes: Changes = None,
    as_json: Annotated[bool, Parameter(name="--json", show_default=False)] = False,
    report: Path | None = None,
    boxes: Path | None = None,
    advice: Annotated[bool, Parameter(negative="--no-advice")] = True,
    reading: DataOptions = AS_FOUND,
) -> None:
    """Say which boxes training will never see, and why.

    Args:
        as_json: Print the results as JSON; for several recipes, a list.
        report: Write an HTML report to this file.
        boxes: Write every box and every skipped record to this CSV file.
        advice: Try a few remedies on a sample of the images, unless recipes are being compared.
    """
    sources = recipe or ["retinanet"]
    check_outputs([report, boxes], [data, *sources])
    with progress_bar() as progress:
        progress("Reading", 0, 0)
        dataset = reading.read(data)
        check_outputs([report, boxes], [], dataset)
        recipes = [open_recipe(source, image_size, changes) for source in sources]
        from anchorkit.analysis.audit.audit import audit as run_audit

        # A fitted recipe keeps its preset's name, so a file goes by its own.
        audits = [
            run_audit(
                dataset,
                one.replace(name=source) if Path(source).is_file() else one,
                advice=advice and len(recipes) == 1,
                progress=progress,
            )
            for one, source in zip(recipes, sources, strict=True)
        ]

    name = data.absolute().name
    if boxes:
        from anchorkit.report.audit.boxes import boxes_csv

        write_output(boxes, boxes_csv(audits))
        say(f"Wrote {boxes}")
    if report:
        from anchorkit.report.audit.page import audit_page

        write_output(report, audit_page(audits, name))
        say(f"Wrote {report}")
    if as_json:
        results = [one.to_dict() for one in audits]
        print(json.dumps(results if len(results) > 1 else results[0], indent=2))
    else:
        from anchorkit.report.audit.terminal import audit_blocks, comparison_blocks
        from anchorkit.report.blocks import print_blocks

        print_blocks(comparison_blocks(audits, name) if len(audits) > 1 else audit_blocks(audits[0], name))
