"""What a user gives as the recipe of a fit or a comparison: a recipe or a model, with any changes to it."""

import copy
import os
import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from anchorkit.analysis.audit.live_model import RecipeSource, recipe_of
from anchorkit.data import Dataset
from anchorkit.data.oriented import enclosing_notice
from anchorkit.interop.configs.load import load_network
from anchorkit.interop.configs.ultralytics.network import ModelYaml
from anchorkit.interop.patching.models import unpatch
from anchorkit.interop.ultralytics.checkpoint import Checkpoint, find_checkpoint, load_checkpoint
from anchorkit.recipes.changes import with_changes
from anchorkit.recipes.presets import presets
from anchorkit.recipes.recipe import Recipe

_BEFORE_A_CHANGE = re.compile(r"\s+(?=[\w.-]+=)")


@dataclass(frozen=True, eq=False)
class GivenModel:
    """A recipe or a model as the user gave it, with any changes to it.

    Attributes:
        origin: a recipe, a preset's name, a file, a run folder or a live model.
        changes: NAME=VALUE texts. For an Ultralytics model they may also be its trainer's arguments.
        image_size: the input size, if the user gave one.
    """

    origin: RecipeSource
    changes: Sequence[str] = ()
    image_size: int | tuple[int, int] | None = None

    @staticmethod
    def of(
        given: "GivenModel | RecipeSource",
        changes: Sequence[str] = (),
        size: int | tuple[int, int] | None = None,
    ) -> "GivenModel":
        """Return the source that `given` names. In text, changes may follow: "best.pt finer_level=true"."""
        if isinstance(given, GivenModel):
            return given
        if isinstance(given, str) and not os.path.exists(given):  # noqa: PTH110 - It may be a very long name.
            origin, *own_changes = _BEFORE_A_CHANGE.split(given.strip())
            return GivenModel(origin, (*changes, *own_changes), size)
        return GivenModel(given, changes, size)

    @property
    def name(self) -> str:
        """What the user calls it, without the changes."""
        return str(self.origin) if self.path is not None or isinstance(self.origin, str) else self.recipe.name

    @cached_property
    def is_ultralytics(self) -> bool:
        """Whether it is a trained Ultralytics model: a .pt, a run folder or a live model."""
        if self.path is not None:
            return find_checkpoint(self.path) is not None
        return _live_model(self.origin) is not None

    @cached_property
    def model_yaml(self) -> ModelYaml | None:
        """The network of the Ultralytics model or model YAML that it names. A preset names no network."""
        is_named = isinstance(self.origin, str | os.PathLike) and not self._is_preset
        return load_network(self.origin) if is_named else None  # type: ignore[arg-type]

    @cached_property
    def recipe(self) -> Recipe:
        """The recipe, with all the changes."""
        recipe = with_changes(recipe_of(self.origin), self.changes)
        return recipe if self.image_size is None else recipe.replace(image_size=self.image_size)

    @property
    def files(self) -> list[Path]:
        """The file that it is read from, which for an Ultralytics run folder is the checkpoint."""
        return [] if self.path is None else [find_checkpoint(self.path) or self.path]

    @property
    def path(self) -> Path | None:
        """Its file or folder, if it has one."""
        is_path = isinstance(self.origin, str | os.PathLike) and os.path.exists(self.origin)  # noqa: PTH110
        return Path(self.origin) if is_path and not self._is_preset else None  # type: ignore[arg-type]

    @property
    def _is_preset(self) -> bool:
        return isinstance(self.origin, str) and self.origin.strip().lower() in presets()

    def checkpoint(self) -> Checkpoint:
        """Load the Ultralytics model, or copy a live one."""
        if self.path is not None:
            return load_checkpoint(self.path)
        model = copy.deepcopy(_live_model(self.origin))
        unpatch(model)
        vars(model).pop("criterion", None)
        model.task = sys.modules["ultralytics.nn.tasks"].guess_model_task(model)
        model.args = dict(vars(model).get("args") or {})
        return Checkpoint(model.cpu().float().eval(), model.args, Path(self.name))


def warn_of_angles(dataset: Dataset, recipe: Recipe) -> None:
    """Say so if only one of the labels and the recipe has angles."""
    if recipe.oriented and dataset.oriented_boxes is None:
        warnings.warn("The labels have no angles, so every box was taken at an angle of 0.", stacklevel=3)
    elif not recipe.oriented and (notice := enclosing_notice(dataset, f"The recipe {recipe.name}")):
        warnings.warn(f"{notice} To keep them, give yolov8-obb or an OBB model.", stacklevel=3)


def _live_model(origin: object) -> Any:
    """Return the network of a live Ultralytics model, or None for anything else."""
    if "ultralytics" not in sys.modules:
        return None
    from ultralytics.engine.model import Model
    from ultralytics.nn.tasks import BaseModel

    network = origin.model if isinstance(origin, Model) else origin
    return network if isinstance(network, BaseModel) else None
