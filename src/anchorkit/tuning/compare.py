"""`compare`: train several recipes alike, with several seeds each."""

import json
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

from anchorkit import notebook
from anchorkit.analysis.fitting.comparison import Comparison
from anchorkit.data import Dataset, read_dataset
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath, write_atomically
from anchorkit.interop.configs import load_recipe
from anchorkit.progress import Progress
from anchorkit.recipes.recipe import Recipe
from anchorkit.tuning.runs import Job, Log, Runs

MAX_SEEDS = 100
SEEDS_ONLY = "The noise is that of seeds, at 95%. Other validation images could rank close recipes otherwise."


def compare(
    data: Dataset | StrPath,
    recipes: Sequence[Recipe | StrPath] | Mapping[str, Recipe | StrPath],
    *,
    out: StrPath,
    seeds: int = 3,
    devices: Sequence[str] | str | None = None,
    log: Log | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Comparison:
    """Train each recipe with each seed, and say whether their last epochs' validation AP differs.

    Args:
        recipes: two or more, as `load_recipe` takes them; or a dict of them by name.
        out: the folder of the runs. The same call continues them, and may add recipes or seeds.
        devices: each trains one run at a time; by default every GPU, or else the CPU. Several take a process
            each, so a script needs `if __name__ == "__main__":`. One may be named twice.
        log: is given a line for each finished run. A notebook prints them.
        settings: as for `train`, and the same for every run.
    """
    check_seeds(seeds)
    if isinstance(recipes, str | os.PathLike | Recipe) or len(recipes) < 2:
        raise AnchorkitError("There is nothing to compare. Give two or more recipes.")
    dataset = data if isinstance(data, Dataset) else read_dataset(data)
    log, progress = log or (print if notebook.in_notebook() else None), progress or notebook.progress_bar()
    runs = Runs(dataset, out, devices, settings, log, progress)
    named = recipes.items() if isinstance(recipes, Mapping) else [(_name(one), one) for one in recipes]
    for name, source in named:
        runs.add(name, load_recipe(source))
    epochs = runs.settings.epochs
    if not runs.train([Job(name, seed, epochs) for seed in range(seeds) for name in runs.recipes]):
        raise AnchorkitError(
            "No validation image can be read, so there is no AP to compare. Check the images."
        )
    arms = tuple(runs.arm(name, seeds, epochs) for name in runs.recipes)
    return saved(Comparison(arms, (runs.description, SEEDS_ONLY)), runs)


def check_seeds(seeds: int) -> None:
    if not (isinstance(seeds, numbers.Integral) and 1 <= seeds <= MAX_SEEDS):
        raise AnchorkitError(f"--seeds is a count, from 1 to {MAX_SEEDS}, not {seeds!r}.")


def saved(comparison: Comparison, runs: Runs) -> Comparison:
    write_atomically(runs.folder / "compare.json", json.dumps(comparison.to_dict(), indent=2) + "\n")
    return comparison


def _name(source: Recipe | StrPath) -> str:
    return source.name if isinstance(source, Recipe) else str(source)
