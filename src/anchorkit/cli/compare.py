"""anchorkit compare"""

import json
import re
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
    Devices,
    ImageSize,
    open_recipe,
)
from anchorkit.cli.train import DEFAULTS, SettingOptions
from anchorkit.errors import AnchorkitError
from anchorkit.extras import require_extra

_OWN_CHANGE = re.compile(r"\s+(?=[\w.-]+=)")


def compare(
    data: Data,
    /,
    *,
    recipe: Annotated[
        list[str],
        Parameter(
            help=f"{RECIPE_HELP} Give two or more. Changes to one follow it: 'retinanet assigner=atss'."
        ),
    ],
    out: Path,
    seeds: int = 3,
    image_size: ImageSize = None,
    changes: Changes = None,
    as_json: Annotated[bool, Parameter(name="--json", show_default=False)] = False,
    weights: Path | None = None,
    devices: Devices = None,
    settings: SettingOptions = DEFAULTS,
    reading: DataOptions = AS_FOUND,
) -> None:
    """Train each recipe with each seed, and say whether their validation AP differs by more than noise.

    Args:
        out: The folder for the runs. The same command continues them, and may add recipes or seeds.
        seeds: Runs for each recipe.
        as_json: Print the results as JSON.
        weights: Every run starts from this model, as in train.
    """
    require_extra()
    if len(set(recipe)) < len(recipe):
        raise AnchorkitError("A --recipe is given twice. Give each once, and raise --seeds for more runs.")
    recipes = {}
    for name in recipe:
        source, *own = [name] if Path(name).exists() else _OWN_CHANGE.split(name.strip())
        recipes[name] = open_recipe(source, image_size, [*(changes or ()), *own])
    dataset, given = reading.read(data), settings.given() | ({"weights": weights} if weights else {})
    from anchorkit.report.blocks import print_blocks
    from anchorkit.report.fit.trials import comparison_blocks
    from anchorkit.tuning.compare import compare as run_compare

    try:
        with progress_bar() as progress:
            result = run_compare(
                dataset, recipes, out=out, seeds=seeds, devices=devices, log=say, progress=progress, **given
            )
    except KeyboardInterrupt:
        say("The same command continues the runs.")
        raise
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        print_blocks(comparison_blocks(result))
