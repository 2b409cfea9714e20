"""`compare`: train several recipes or models alike, with several seeds each."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from anchorkit.analysis.audit.live_model import RecipeSource
from anchorkit.analysis.evaluation.matching import detection_cap
from anchorkit.analysis.fitting.comparison import Comparison
from anchorkit.data import Dataset, read_dataset
from anchorkit.data.splits import without_test_split
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.progress import Progress, notebook_progress
from anchorkit.recipes.recipe import Recipe
from anchorkit.settings import Settings
from anchorkit.tuning.arms import arms_of
from anchorkit.tuning.runs import Job, Log, Runs, check_seeds
from anchorkit.tuning.sources import GivenModel, warn_of_angles

_ULTRALYTICS_CAP = 300  # detections per image


def compare(
    data: Dataset | StrPath,
    recipes: Sequence[RecipeSource] | Mapping[str, RecipeSource | GivenModel],
    *,
    out: StrPath,
    seeds: int = 3,
    devices: Sequence[str] | str | None = None,
    log: Log | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Comparison:
    """Train each recipe with each seed, and say whether their validation AP after the last epoch differs.

    An Ultralytics model is fine-tuned in Ultralytics' trainer, with the arguments that it was trained with.
    Any other recipe trains anchorkit's `Detector`.

    Args:
        data: a dataset, or the file or folder to read one from.
        recipes: two or more, as a list or as a dict by name. Each is anything that `load_recipe` takes, or a
            live Ultralytics model. In text, changes may follow it: "best.pt finer_level=true".
        out: the folder of the runs. The same call continues them, and may add recipes or seeds. It is refused
            if the weights, data, recipe or settings of a run have changed.
        seeds: the number of runs of each recipe.
        devices: each trains one run at a time. By default every GPU, or else the CPU. Several devices take a
            process each, so a script then needs `if __name__ == "__main__":`. One may be named twice.
        log: is called with what is trained, each run's result and the time left. A notebook prints these.
        progress: is called with a stage's name, the work done and the work in all.
        **settings: the keywords of `train`, the same for every run. For an Ultralytics model, also its
            trainer's arguments, such as `lr0`.
    """
    check_seeds(seeds)
    if isinstance(recipes, str | os.PathLike | Recipe) or len(recipes) < 2:
        raise AnchorkitError("There is nothing to compare. Give two or more recipes.")
    if isinstance(recipes, Mapping):
        names = list(recipes)
        sources = [GivenModel.of(given) for given in recipes.values()]
    else:
        sources = [GivenModel.of(given) for given in recipes]
        names = [" ".join([source.name, *source.changes]) for source in sources]
    dataset = data if isinstance(data, Dataset) else read_dataset(data)
    defaults = {"epochs": Settings.epochs}
    if len({source.is_ultralytics for source in sources}) > 1:  # The two trainers' default limits differ.
        defaults["max_detections"] = detection_cap(without_test_split(dataset), _ULTRALYTICS_CAP)
    arms = arms_of(sources, defaults | settings)
    warn_of_angles(dataset, arms[0][0])
    trainers = [trainer for _, trainer in arms]

    runs = Runs(dataset, out, trainers, devices, log, progress or notebook_progress())
    for name, (recipe, trainer) in zip(names, arms, strict=True):
        runs.add(name, recipe, trainer)
    epochs = trainers[0].epochs
    jobs = [Job(name, seed, epochs) for seed in range(seeds) for name in runs.names]
    with runs.opened(seeds):
        runs.expect(jobs)
        runs.train(jobs)
        return runs.conclude([runs.arm(name, seeds, epochs) for name in runs.names])
