"""The `compare` command."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from anchorkit.cli.console import say
from anchorkit.cli.fit import TrainerChanges, eval_command
from anchorkit.cli.options import AS_FOUND, RECIPE_HELP, Data, DataOptions, Devices, ImageSize, parse_size
from anchorkit.cli.train import DEFAULTS, SettingOptions
from anchorkit.errors import AnchorkitError
from anchorkit.progress import terminal_progress
from anchorkit.text import printable


def compare(
    data: Data,
    /,
    *,
    recipe: Annotated[
        list[str],
        Parameter(
            help=f"{RECIPE_HELP} Give two or more. Changes to one follow it: 'best.pt finer_level=true'."
        ),
    ],
    out: Path,
    seeds: int = 3,
    image_size: ImageSize = None,
    changes: TrainerChanges = None,
    as_json: Annotated[bool, Parameter(name="--json", show_default=False)] = False,
    weights: Path | None = None,
    devices: Devices = None,
    settings: SettingOptions = DEFAULTS,
    reading: DataOptions = AS_FOUND,
) -> None:
    """Train each recipe with each seed, and say whether their validation AP differs by more than noise.

    An Ultralytics model is fine-tuned in Ultralytics' trainer, by default with the arguments that it was
    trained with. Any other recipe trains anchorkit's own detector.

    Args:
        out: The folder for the runs. The same command continues them, and may add recipes or seeds.
        seeds: The number of runs of each recipe.
        as_json: Print the results as JSON.
        weights: In anchorkit's trainer, start every run from this model, as in train.
    """
    if len(set(recipe)) < len(recipe):
        raise AnchorkitError("A --recipe is given twice. Give each once, and raise --seeds for more runs.")
    size = parse_size(image_size)
    dataset = reading.read(data)
    from anchorkit.report.blocks import print_blocks
    from anchorkit.report.fit.trials import comparison_blocks
    from anchorkit.tuning.compare import compare as run_compare
    from anchorkit.tuning.sources import GivenModel

    sources = {name: GivenModel.of(name, changes or (), size) for name in recipe}
    given = settings.given()
    if weights:
        given["weights"] = weights
    try:
        # Ultralytics prints to stdout when it is first used, which would spoil the JSON.
        with terminal_progress() as progress, redirect_stdout(sys.stderr):
            result = run_compare(
                dataset, sources, out=out, seeds=seeds, devices=devices, log=say, progress=progress, **given
            )
    except KeyboardInterrupt:
        say("The same command continues the runs.")
        raise
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
        return
    print_blocks(comparison_blocks(result))
    best = result.best
    if best.trainer == "ultralytics":
        start = list(sources.values())[result.arms.index(best)].name
        print(f"\nNext: {printable(eval_command(best.best_run, start, data, dataset, reading))}")
