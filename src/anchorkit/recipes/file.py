"""Reads and writes the recipe file, which is YAML that names anchorkit's parts and their settings."""

import dataclasses
import os
import typing
from pathlib import Path
from typing import Any

import yaml

from anchorkit.assign.atss import ATSSAssigner
from anchorkit.assign.dynamic import SimOTAAssigner, TaskAlignedAssigner
from anchorkit.assign.fcos import FCOSAssigner
from anchorkit.assign.grid import GridAssigner
from anchorkit.assign.iou import IoUAssigner
from anchorkit.assign.samplers import BalancedSampler, HardNegativeMiner
from anchorkit.assign.targets import Border
from anchorkit.assign.wasserstein import WassersteinAssigner
from anchorkit.assign.yolo import MaskedShapeAssigner, ShapeAssigner, SideRatioAssigner
from anchorkit.detect.postprocess import Postprocess
from anchorkit.detect.selectors import CenternessGate, ObjectnessGate, TopPerClass, TopPerImage, TopPerLevel
from anchorkit.detect.suppression import NMS
from anchorkit.errors import AnchorkitError, suggest
from anchorkit.files import YamlLoader
from anchorkit.geometry.coders import CellCoder, DeltaCoder
from anchorkit.geometry.generators import ShapeAnchors, SizeRatioAnchors, SSDPriors
from anchorkit.geometry.points import AnchorPoints, CornerCoder, DistanceCoder, OrientedCoder
from anchorkit.geometry.resize import CornerLetterbox, Letterbox, PaddedStretch, Rescale, ShortSide, Stretch
from anchorkit.losses.anchor_loss import AnchorLoss
from anchorkit.losses.classification import FocalLoss, SoftmaxLoss
from anchorkit.losses.oriented import OrientedLoss, ProbIoULoss
from anchorkit.losses.points import FCOSLoss, YoloV8Loss, YoloXLoss
from anchorkit.losses.regression import DarknetBoxLoss, IoULoss, SmoothL1Loss, SquaredIoULoss
from anchorkit.losses.yolo import DarknetLoss, YoloV5Loss
from anchorkit.outputs import write_output
from anchorkit.part import field_types, holds_part
from anchorkit.recipes.box_head import BoxHead
from anchorkit.recipes.one_to_one import OneToOne
from anchorkit.recipes.own_parts import ONLY_FOR_TRAINING, OwnCriterion, OwnPart
from anchorkit.recipes.recipe import Recipe, TrainingProposals

VERSION_KEY = "anchorkit_recipe"
FORMAT_VERSION = 1
_OWN = "own"  # the type of a part that is a user's own code

# Stored files hold these classes' names and their fields' names, so a rename needs a migration.
_PARTS: dict[str, type] = {
    part.__name__: part
    for part in (
        *(ShortSide, Stretch, Letterbox, SizeRatioAnchors, SSDPriors, ShapeAnchors, Border),
        *(PaddedStretch, Rescale, GridAssigner),
        *(IoUAssigner, ATSSAssigner, WassersteinAssigner, ShapeAssigner, SideRatioAssigner),
        MaskedShapeAssigner,
        *(DeltaCoder, CellCoder, SmoothL1Loss, IoULoss, DarknetBoxLoss, FocalLoss, SoftmaxLoss),
        *(AnchorLoss, DarknetLoss, YoloV5Loss, BalancedSampler, HardNegativeMiner),
        *(TopPerLevel, TopPerClass, ObjectnessGate, Postprocess, NMS, TrainingProposals, BoxHead),
        *(AnchorPoints, FCOSAssigner, SimOTAAssigner, TaskAlignedAssigner, DistanceCoder, CornerCoder),
        *(
            FCOSLoss,
            YoloXLoss,
            YoloV8Loss,
            SquaredIoULoss,
            CenternessGate,
            TopPerImage,
            CornerLetterbox,
            OneToOne,
        ),
        *(OrientedCoder, ProbIoULoss, OrientedLoss),
    )
}

# Leaving these out keeps a recipe's text as the first release wrote it. A resumed run checks its digest.
_LEFT_OUT_IF_NONE = {"one_to_one", "fitted_size", "drop_below"}


class _Dumper(yaml.SafeDumper):
    """Writes a list of numbers on one line, and never an alias."""

    # It quotes what our loader would take for a number, such as the name 1e3.
    yaml_implicit_resolvers = YamlLoader.yaml_implicit_resolvers

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_tuple(self, values: tuple[Any, ...]) -> yaml.Node:
        inline = not any(isinstance(value, tuple) for value in values) or all(
            isinstance(value, tuple) and len(value) <= 2 and not isinstance(value[0], tuple)
            for value in values
        )
        return self.represent_sequence("tag:yaml.org,2002:seq", values, flow_style=inline)

    def represent_str(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if text.isprintable() else '"')


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(tuple, _Dumper.represent_tuple)


def recipe_to_yaml(recipe: Recipe, *, name_own_parts: bool = False) -> str:
    """Return the text of the recipe's file. A user's own parts are refused, or else noted by name."""
    document = {VERSION_KEY: FORMAT_VERSION, **_settings(recipe, name_own_parts)}
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)


def save_recipe(recipe: Recipe, path: str | os.PathLike[str]) -> None:
    """Write the recipe as YAML, which `load_recipe` reads back equal. The running normaliser is left out."""
    write_output(Path(path), recipe_to_yaml(recipe))


def recipe_from_document(document: Any, source: object, given: Recipe | None = None) -> Recipe:
    """Build the recipe that a parsed file describes.

    Args:
        source: names the file in errors.
        given: supplies the user's own parts, which the file only names.
    """
    try:
        settings = _with_lower_case_keys(document, "the file")
        version = settings.pop(VERSION_KEY, None)
        if version is None:
            raise AnchorkitError(f"the line '{VERSION_KEY}: {FORMAT_VERSION}' is missing.")
        if type(version) is not int or version < 1:
            raise AnchorkitError(f"{VERSION_KEY} is the format's version. Set it to {FORMAT_VERSION}.")
        if version > FORMAT_VERSION:
            raise AnchorkitError(
                f"this is format {version}, and this release reads {FORMAT_VERSION}. Upgrade anchorkit."
            )
        recipe: Recipe = _build(Recipe, settings, "", given)
    except AnchorkitError as error:
        raise AnchorkitError(f"{source}: {error}") from None
    return recipe


def _settings(owner: Any, name_own_parts: bool) -> dict[str, Any]:
    settings = {}
    for name, hint in field_types(type(owner)).items():  # type: ignore[arg-type]
        value = getattr(owner, name)
        if holds_part(hint) and value is not None and _PARTS.get(type(value).__name__) is not type(value):
            own = OwnPart.of(value)
            if not name_own_parts:
                raise AnchorkitError(
                    f"The {name} is your own {own.name}, and a recipe file holds only our "
                    f"parts. Save the recipe without it, and call .replace({name}=...) after loading."
                )
            value = {"type": _OWN, "name": own.name, "settings": own.settings}
        elif holds_part(hint) and value is not None:
            value = {"type": type(value).__name__, **_settings(value, name_own_parts)}
        if value is not None or name not in _LEFT_OUT_IF_NONE:
            settings[name] = value
    return settings


def _build(cls: type, settings: dict[str, Any], prefix: str, given: Any) -> Any:
    hints = field_types(cls)
    for name, value in settings.items():
        if name not in hints:
            raise AnchorkitError(f"unknown key {prefix + name!r:.100}. {suggest(name, hints)}")
        if holds_part(hints[name]) and value is not None:
            settings[name] = build_part(value, prefix + name, getattr(given, name, None))
        elif isinstance(value, str) and name != "name":
            settings[name] = value.lower()  # Every other text is one of a few words.
    for field in dataclasses.fields(cls):
        if field.name not in settings and field.default is field.default_factory is dataclasses.MISSING:
            raise AnchorkitError(f"the key {prefix + field.name!r} is missing.")
    if isinstance(own := settings.get("criterion"), OwnPart):
        settings["criterion"] = OwnCriterion(own.name, own.settings, settings["selector"])
    try:
        return cls(**settings)
    except AnchorkitError as error:
        raise AnchorkitError(f"in {prefix[:-1]}, {error}" if prefix else error) from None


def part_named(name: str, hint: Any) -> str:
    """Return the type of our part that a few letters mean, such as "atss", among those that fit the field."""
    fitting = [kind for kind, part in _PARTS.items() if _fits(part, hint)]
    wanted = name.lower().replace("-", "").replace("_", "")
    found = [kind for kind in fitting if kind.lower() == wanted]
    found = found or [kind for kind in fitting if wanted and kind.lower().startswith(wanted)]
    if len(found) != 1:
        raise AnchorkitError(
            f"{name!r:.60} does not name a single part. Give one of {', '.join(found or fitting)}."
        )
    return found[0]


def _fits(part: type, hint: Any) -> bool:
    """Tell whether a class fits an annotation. `issubclass` refuses a protocol that has properties."""
    for option in typing.get_args(hint) or (hint,):
        if typing.Protocol not in option.__bases__:
            if issubclass(part, option):
                return True
        elif {name for name in vars(option) if name[0] != "_"} <= {*dir(part), *field_types(part)}:
            return True
    return False


def build_part(value: Any, where: str, given: Any = None) -> Any:
    """Build one part from its mapping. `where` names it in errors, and `given` supplies a user's own."""
    settings = _with_lower_case_keys(value, where)
    names = {name.lower(): name for name in _PARTS}
    if "type" not in settings:
        raise AnchorkitError(f"the key '{where}.type' is missing. It names the part, as in 'type: NMS'.")
    kind = str(settings.pop("type"))[:100]
    if kind.lower() == _OWN:
        own = OwnPart(str(settings.get("name"))[:100], str(settings.get("settings", "")))
        if given is not None and OwnPart.of(given).name != own.name:
            raise AnchorkitError(f"the {where} was your own {own.name}, not {OwnPart.of(given).name}.")
        return given or (own if where.rpartition(".")[2] in ONLY_FOR_TRAINING else own.refuse())
    if kind.lower() not in names:
        raise AnchorkitError(f"{where}.type is {kind!r}, which is not a known part. {suggest(kind, _PARTS)}")
    return _build(_PARTS[names[kind.lower()]], settings, f"{where}.", given)


def _with_lower_case_keys(mapping: Any, where: str) -> dict[str, Any]:
    """Return a copy of a mapping with its keys in lower case."""
    if not isinstance(mapping, dict):
        raise AnchorkitError(f"{where} must hold 'key: value' lines, not {mapping!r:.60}.")
    folded = {str(key).lower(): value for key, value in mapping.items()}
    if len(folded) < len(mapping):
        raise AnchorkitError(f"{where} has two keys that differ only in letter case. Remove one.")
    return folded
