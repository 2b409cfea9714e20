"""The `yolo` command."""

import shlex
from typing import Annotated

from cyclopts import Parameter

from anchorkit.cli.console import say
from anchorkit.errors import AnchorkitError


def yolo(*arguments: Annotated[str, Parameter(allow_leading_hyphen=True)]) -> None:
    """Run Ultralytics' yolo command with anchorkit's faster loss and validation.

    Training runs on anchorkit's kernels and writes assignment.csv, which counts the boxes that got no
    positive anchor. Checkpoints are loaded without running any of their code. For example:

    anchorkit yolo train model=p2.pt data=data.yaml epochs=50

    Args:
        arguments: The arguments of yolo, and two more. ignore=[NAME,...] makes the boxes of those classes
            ignore regions in train and val; the default is the ignore key of the dataset's YAML.
            steer=False stops small boxes from being steered to a level that anchorkit added.
    """
    try:
        from anchorkit.interop.patching.ultralytics.command import run_yolo
    except ModuleNotFoundError as error:
        raise AnchorkitError(f"This command needs {error.name}. Run: pip install ultralytics") from None
    from anchorkit.interop.patching.ultralytics.trainer import finished_run

    model = run_yolo(arguments)
    run = None if model is None else finished_run(model.trainer)
    # `eval` knows only the ignore regions that the dataset declares, and would count others as objects.
    if run is not None and not run.ignore:
        command = shlex.join(["anchorkit", "eval", str(run.checkpoint), run.data, "--split", "val"])
        say(f"To see which objects it does not detect, and why: {command}")
