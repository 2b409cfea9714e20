"""Finding the network on which a fit without a trial counts compute."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from anchorkit.errors import AnchorkitError
from anchorkit.interop.configs.checkpoint import reading
from anchorkit.interop.configs.ultralytics.network import ModelYaml
from anchorkit.interop.configs.ultralytics.safety import check_config
from anchorkit.interop.ultralytics.checkpoint import Checkpoint, import_tasks
from anchorkit.runs.folder import RunFolder
from anchorkit.tuning.compute import DetectorNetwork, Network
from anchorkit.tuning.sources import GivenModel
from anchorkit.tuning.ultralytics.network import UltralyticsNetwork


def network_of(source: GivenModel, num_classes: int) -> Network:
    """Return the user's own network if the source has one whose levels can change, or else our default."""
    with suppress(AnchorkitError):  # A model that cannot be loaded here still gives its recipe.
        if source.is_ultralytics:
            return UltralyticsNetwork(source.checkpoint(), source.name)
        if model_yaml := source.model_yaml:
            return UltralyticsNetwork(_untrained(model_yaml, num_classes, source.name), source.name)
        if source.path is not None and (run := RunFolder(source.path)).read_blueprint() is None:
            return DetectorNetwork(run.read_manifest().settings)
    return DetectorNetwork()


def _untrained(model_yaml: ModelYaml, num_classes: int, name: str) -> Checkpoint:
    """Build the network of an Ultralytics model YAML, with random weights."""
    tasks = import_tasks(name)
    config: dict[str, Any] = copy.deepcopy(model_yaml.values) | {"nc": num_classes}
    with reading(Path(name)), torch.random.fork_rng(devices=[]):
        check_config(config, vars(tasks))
        for row in [*config["backbone"], *config["head"]]:
            if row[2] == "TorchVision":
                row[3][2:3] = [None]  # It would download weights.
        return Checkpoint(tasks.DetectionModel(config, verbose=False).eval(), {}, Path(name))
