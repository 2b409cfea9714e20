"""Choosing each arm's trainer, and giving it the settings that it knows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any

import yaml

from anchorkit.analysis.audit.live_model import recipe_of
from anchorkit.errors import AnchorkitError
from anchorkit.files import YamlLoader
from anchorkit.recipes.changes import with_changes
from anchorkit.recipes.recipe import Recipe
from anchorkit.settings import Settings
from anchorkit.text import option
from anchorkit.tuning.own_trainer import OwnTrainer
from anchorkit.tuning.sources import GivenModel
from anchorkit.tuning.trainer import Trainer
from anchorkit.tuning.ultralytics.arguments import OWN_SETTINGS
from anchorkit.tuning.ultralytics.network import UltralyticsNetwork
from anchorkit.tuning.ultralytics.trainer import UltralyticsTrainer

_LEVEL_CHANGES = ("finer_level", "coarser_level", "drop_level")
_SIZE_CHANGES = ("imgsz", "image_size")
_OWN_KEYWORDS = {"workers", *(setting.name for setting in fields(Settings))}


def arms_of(sources: Sequence[GivenModel], settings: dict[str, Any]) -> list[tuple[Recipe, Trainer]]:
    """Return each source's recipe and trainer. An Ultralytics model is fine-tuned in Ultralytics' trainer.

    Args:
        settings: for training, with `epochs`. Where both trainers are used, each takes those that it knows.
    """
    if "seed" in settings:
        raise AnchorkitError(
            f"The runs take the seeds 0, 1 and so on. Give their count, as {option('seeds')}."
        )
    weights = settings.get("weights")
    if weights is not None and GivenModel(weights).is_ultralytics:
        raise AnchorkitError(
            f"To fine-tune an Ultralytics model, give it as the recipe, and leave {option('weights')} out."
        )
    own_settings = theirs = settings
    if len({source.is_ultralytics for source in sources}) > 1:
        own_settings = {name: value for name, value in settings.items() if name in _OWN_KEYWORDS}
        theirs = {name: value for name, value in settings.items() if name not in OWN_SETTINGS}

    own_trainer = None
    arms: list[tuple[Recipe, Trainer]] = []
    for source in sources:
        if source.is_ultralytics:
            arms.append(_ultralytics_arm(source, theirs))
        else:
            own_trainer = own_trainer or OwnTrainer(own_settings)
            arms.append((source.recipe, own_trainer))
    if len({trainer.epochs for _, trainer in arms}) > 1:
        raise AnchorkitError(
            f"Every arm must train equally long. Give the epochs once, as {option('epochs')}."
        )
    if len({trainer.scoring for _, trainer in arms}) > 1:
        raise AnchorkitError(
            "The arms differ in single_cls, ignore or max_detections, so their AP would mean different "
            "things. Give every arm the same."
        )
    if len({recipe.oriented for recipe, _ in arms}) > 1:
        raise AnchorkitError(
            "Some arms detect oriented boxes and others upright ones, so their AP would mean different "
            "things. Compare arms of one kind."
        )
    return arms


def _ultralytics_arm(source: GivenModel, settings: dict[str, Any]) -> tuple[Recipe, Trainer]:
    """Sort the changes into those of the geometry and those that are arguments of the trainer."""
    arguments = dict(settings)
    level_changes = []
    for change in source.changes:
        name, value = _parsed(change)
        if name in _LEVEL_CHANGES:
            level_changes.append(change)
        else:
            arguments[name] = value
    sizes = [arguments.pop(name) for name in _SIZE_CHANGES if name in arguments]

    network = UltralyticsNetwork(source.checkpoint(), source.name)
    recipe = with_changes(recipe_of(source.origin), level_changes)
    size = sizes[-1] if sizes else source.image_size or max(recipe.resize.input_size)
    sides = set(size) if isinstance(size, list | tuple) and all(type(one) is int for one in size) else [size]
    side, *other_sides = sides or [None]
    if other_sides or type(side) is not int or side < 1:
        raise AnchorkitError(
            f"Ultralytics trains on square inputs, so the size is one number, such as 640, not {size!r:.60}."
        )
    multiple = max(recipe.generator.strides[-1], 32)  # Its trainer rounds the size up to this.
    return recipe.replace(image_size=-(-side // multiple) * multiple), UltralyticsTrainer(network, arguments)


def _parsed(change: str) -> tuple[str, Any]:
    name, _, text = (part.strip() for part in change.partition("="))
    with suppress(yaml.YAMLError):
        if name and text:
            value = yaml.load(f"[{text}]" if "," in text and text[0] != "[" else text, YamlLoader)
            return name.lower().replace("-", "_"), None if text.lower() == "none" else value
    raise AnchorkitError(f"{change!r:.60} is not NAME=VALUE, such as finer_level=true or lr0=0.001.")
