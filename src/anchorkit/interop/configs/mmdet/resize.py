"""Works out from its pipelines the size at which an mmdetection or mmyolo config trains."""

import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from anchorkit.geometry.resize import CornerLetterbox, Letterbox, Rescale, Resize, ShortSide, Side, stretch
from anchorkit.interop.configs.mmdet.parts import detector
from anchorkit.interop.configs.section import Section
from anchorkit.part import Positive

_Scale = tuple[Side, Side]
_Scales = Annotated[list[_Scale], msgspec.Meta(min_length=1)]

_MOSAICS = "Mosaic", "CachedMosaic", "Mosaic9"
_KEEP_RATIO = "YOLOv5KeepRatioResize", "BatchResize"
_RESIZES = (
    *("Resize", "RandomResize", "RandomChoiceResize", "FixScaleResize", "MultiScaleFlipAug"),
    *("FixShapeResize", "ResizeShortestEdge", "LetterResize", *_MOSAICS, *_KEEP_RATIO),
)
_MAY_RESIZE = re.compile("Resize|Rescale|MaxSize|SizedCrop|Letter", re.IGNORECASE)
_VARY_THE_SIZE = "BatchSyncRandomResize", "YOLOXBatchSyncRandomResize", "PPYOLOEBatchRandomResize"
_LONGEST_ASPECT = 4
_PHOTOS = (480, 640), (640, 480), (1080, 1920), (375, 1242)  # Two rules are compared on these sizes.


class _Step(NamedTuple):
    """Holds one resizing step: a rule for each of its scales, and the range of factors that vary them."""

    rules: list[Resize]
    ratios: tuple[float, float] = 1, 1

    @property
    def largest(self) -> Resize:
        """Return the rule that gives the largest images."""
        return max(self.rules, key=lambda rule: rule.place(_PHOTOS).resized.sum())

    def reaches(self, rule: Resize) -> bool:
        """Return whether this step sometimes scales photographs as `rule` does, to within a pixel."""
        sizes = np.stack([own.place(_PHOTOS).resized for own in self.rules])
        low = sizes.min(axis=0)
        high = sizes.max(axis=0)
        wanted = rule.place(_PHOTOS).resized
        return bool(((low * self.ratios[0] - 1 <= wanted) & (wanted <= high * self.ratios[1] + 1)).all())


def read_resize(config: Section, default: Resize) -> Resize:
    """Return the test pipeline's resize, unless training never uses that size."""
    model = detector(config)
    preprocessor = (model if "data_preprocessor" in model else config["model"])["data_preprocessor"]
    tests = _pipeline(config, "test_dataloader", "val_dataloader", "data.test", "test_pipeline")
    trains = _pipeline(config, "train_dataloader", "data.train", "train_pipeline")
    if trains:
        trains += _transforms(preprocessor, "batch_augments")
    tested, trained = _steps(tests, preprocessor), _steps(trains, preprocessor)
    if not tested and not trained:
        if tests or trains or any(key in config for key in ("train_dataloader", "test_dataloader", "data")):
            config.notes.append(
                f"No pipeline has a size that anchorkit reads, so the recipe takes {default}."
            )
        return default
    rule = (tested or trained)[-1].largest
    if trained and not trained[-1].reaches(rule):
        tested_rule = rule
        rule = trained[-1].largest
        config.notes.append(
            f"Training and testing resize differently. The recipe takes training's {rule}, not {tested_rule}."
        )
    return rule


def _pipeline(config: Section, *places: str) -> list[Section]:
    """Return the transforms of the first of `places` that has a pipeline, nested ones included."""
    for place in places:
        outer, _, key = place.rpartition(".")
        owner = config[outer] if outer else config
        has_one = any(values.get("pipeline") for values in _mappings(owner.values.get(key)))
        if (has_one or key.endswith("_pipeline")) and (found := _transforms(owner, key)):
            return found
    return []


def _transforms(owner: Section, key: str) -> list[Section]:
    return [
        Section(values, f"{owner.prefix}{key}: {values['type']:.60}.", owner.notes)
        for values in _mappings(owner.values.get(key))
        if isinstance(values.get("type"), str)
    ]


def _steps(transforms: list[Section], preprocessor: Section) -> list[_Step]:
    """Return a pipeline's resizing steps, of which the last sets the size; or none, if it is unknown."""
    divisors = [preprocessor.get("pad_size_divisor", Side, 1)] if preprocessor.values else []
    divisors += [
        transform.get(key, Side)
        for transform in transforms
        for key in ("size_divisor", "pad_size_divisor")
        if key in transform
    ]
    padding = math.lcm(*divisors) if divisors else None
    known = bool(transforms)
    steps: list[_Step] = []
    for transform in transforms:
        kind = transform.get("type", str)
        if kind in _RESIZES:
            low, high = transform.get("ratio_range", tuple[Positive, Positive], (1, 1))
            typical = min(max(1, low), high)
            if rules := _rules(kind, transform, typical, padding):
                if steps and isinstance(rules[0], Rescale) and steps[-1].rules != rules:
                    raise transform.refusal("scale_factor", "It follows another resize. Give one scale.")
                steps.append(_Step(rules, (low / typical, high / typical)))
        elif kind in _VARY_THE_SIZE:
            known = known and bool(steps)
        elif _MAY_RESIZE.search(kind):
            transform.note("type", "anchorkit does not know how that resizes, so check the recipe's size.")
            known = known and bool(steps)
    return steps or ([_Step([Rescale(1, padding or 1)])] if known else [])


def _rules(kind: str, step: Section, ratio: float, padding: int | None) -> list[Resize]:
    """Return a rule for each of the step's scales, times `ratio`. `padding` is None if none is named."""
    if kind == "MultiScaleFlipAug":  # In version 2, it holds the scale and its Resize holds keep_ratio.
        inner = [
            values for values in _mappings(step.values.get("transforms")) if values.get("type") == "Resize"
        ]
        step = Section({**(inner[0] if inner else {}), **step.values}, step.prefix, step.notes)
    # The default changed with the key's name, in 3.0.
    keeps_ratio = step.get("keep_ratio", bool, "img_scale" in step or kind in _KEEP_RATIO)
    if kind == "FixShapeResize":
        size = step.get("height", Side), step.get("width", Side)
        return [CornerLetterbox(size) if keeps_ratio else stretch(size, padding or 1)]

    key = next((key for key in ("scale", "scales", "img_scale") if key in step), None)
    if key is None:
        return [Rescale(_factor(step), padding or 1)] if "scale_factor" in step else []
    scales = [(int(width * ratio), int(height * ratio)) for width, height in _scales(step, key)]
    if "ResizeShortestEdge" in (kind, step.values.get("resize_type")):
        if "max_size" not in step:
            step.note("max_size", f"The recipe caps the long side at {_LONGEST_ASPECT} times the short one.")
        return [
            ShortSide(side, step.get("max_size", Side, _LONGEST_ASPECT * side), pad_multiple=padding or 32)
            for side in map(min, scales)
        ]
    if kind in ("LetterResize", *_MOSAICS):  # A mosaic fits each of its images into that size.
        return [(stretch if step.get("stretch_only", bool, False) else Letterbox)((h, w)) for w, h in scales]
    if keeps_ratio:
        return [ShortSide(min(scale), max(scale), pad_multiple=padding or 32) for scale in scales]
    return [stretch((height, width), padding or 1) for width, height in scales]


def _factor(step: Section) -> float:
    several = isinstance(step.values["scale_factor"], list | tuple)
    factors = step.get("scale_factor", list[Positive]) if several else [step.get("scale_factor", Positive)]
    if len(set(factors)) != 1:
        raise step.refusal("scale_factor", "anchorkit has one factor for both axes. Give one.")
    return float(factors[0])


def _scales(step: Section, key: str) -> list[tuple[int, int]]:
    """Return (width, height) pairs. A single number stands for both."""
    value = step.values[key]
    if isinstance(value, int):
        return [(step.get(key, Side),) * 2]
    if isinstance(value, list | tuple) and any(isinstance(item, list | tuple) for item in value):
        return list(step.get(key, _Scales))
    if key == "scales" and isinstance(value, list) and value:
        return [(side, side) for side in step.get(key, list[Side])]
    return [step.get(key, _Scale)]


def _mappings(value: Any) -> Iterator[dict[str, Any]]:
    """Yield every dict inside a value, at any depth."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _mappings(item)
