"""anchorkit predict"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from anchorkit.cli.console import progress_bar
from anchorkit.cli.eval import RunArgument
from anchorkit.cli.train import Device
from anchorkit.text import counted, printable
from anchorkit.training.extra import require_extra


def predict(
    run: RunArgument,
    images: Path,
    /,
    *,
    out: Path,
    score_threshold: float | None = None,
    draw_above: Annotated[float, Parameter(validator=validators.Number(gte=0, lte=1))] = 0.3,
    max_detections: int | None = None,
    device: Device = None,
) -> None:
    """Detect in images, and write a drawn picture for each and COCO results.

    Args:
        images: An image, or a folder of them.
        out: The folder for the pictures and results.json.
        score_threshold: Detections must score above this. By default the recipe's.
        draw_above: The pictures show only those that score this or more.
        max_detections: The most that an image gives. By default the recipe's.
    """
    require_extra()
    from anchorkit.training.prediction import load_run
    from anchorkit.training.results import RESULTS_NAME, write_results

    opened = load_run(run, device=device)
    with progress_bar() as progress:
        pictures, detections = write_results(
            opened,
            images,
            out,
            score_threshold=score_threshold,
            max_detections=max_detections,
            draw_above=draw_above,
            progress=progress,
        )
    written = f"{counted(pictures, 'picture')}, and {counted(detections, 'detection')}"
    print(printable(f"Wrote {written} in {out / RESULTS_NAME}."))
