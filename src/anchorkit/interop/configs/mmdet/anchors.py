"""Reads mmdetection's anchor generators."""

from typing import Annotated, Any

import msgspec

from anchorkit.geometry.generators import Numbers, ShapeAnchors, Shapes, SizeRatioAnchors, SSDPriors
from anchorkit.geometry.resize import Side
from anchorkit.interop.configs.section import Section
from anchorkit.part import Count, Fraction, NonNegative, Positive

# A list, because msgspec crashes on a union of a bounded number and a tuple of fixed length.
_Pair = Annotated[list[Count], msgspec.Meta(min_length=2, max_length=2)]
_Strides = Annotated[list[Count | _Pair], msgspec.Meta(min_length=1, max_length=32)]

_KEYS = {
    "AnchorGenerator": (
        *("ratios", "scales", "base_sizes", "scale_major", "octave_base_scale", "scales_per_octave"),
        *("centers", "center_offset"),
    ),
    "SSDAnchorGenerator": (
        "ratios",
        "min_sizes",
        "max_sizes",
        "basesize_ratio_range",
        "input_size",
        "scale_major",
    ),
    "YOLOAnchorGenerator": ("base_sizes",),
}
# The first level's size in hundredths of the input, by the input's size and the second level's.
_FIRST_SSD_SIZE = {(300, 15): 7, (300, 20): 10, (512, 10): 4, (512, 15): 7}


def read_generator(generator: Section) -> SizeRatioAnchors | SSDPriors | ShapeAnchors:
    """Return our generator for an `anchor_generator` section."""
    kind = generator.choice("type", _KEYS)
    generator.allow_only(("type", "strides", "use_box_type", *_KEYS[kind]))
    listed = generator.get("strides", list[Any])
    if any(isinstance(step, float) and step % 1 for step in listed):
        raise generator.refusal("strides", "anchorkit's strides are whole pixels. Round them.")
    pairs = [step if isinstance(step, list) else (step, step) for step in generator.get("strides", _Strides)]
    if any(x != y for x, y in pairs):
        raise generator.refusal("strides", "anchorkit has one stride for both axes. Make them equal.")
    strides = tuple(x for x, _ in pairs)
    if kind == "YOLOAnchorGenerator":
        shapes = _per_level(generator, "base_sizes", Shapes, strides)
        ordered, level_shapes = zip(*sorted(zip(strides, shapes, strict=True)), strict=True)
        return ShapeAnchors(level_shapes, ordered)
    if list(strides) != sorted(strides):
        raise generator.refusal("strides", "List the levels finest first.")
    return (
        _priors(generator, strides) if kind == "SSDAnchorGenerator" else _sizes_and_ratios(generator, strides)
    )


def _per_level(generator: Section, key: str, kind: Any, strides: tuple[int, ...]) -> tuple[Any, ...]:
    values: tuple[Any, ...] = generator.get(key, tuple[kind, ...])
    if len(values) != len(strides):
        raise generator.refusal(
            key, f"That is {len(values)} entries for {len(strides)} strides. Give one each."
        )
    return values


def _sizes_and_ratios(generator: Section, strides: tuple[int, ...]) -> SizeRatioAnchors:
    if "scales" in generator and "octave_base_scale" in generator and "scales_per_octave" in generator:
        raise generator.refusal(
            "scales", "octave_base_scale is set too, perhaps by a base. Set that to None."
        )
    scales = generator.get("scales", Numbers, None)
    if scales is None:
        count = generator.get("scales_per_octave", Annotated[int, msgspec.Meta(ge=1, le=64)])
        scales = [generator.get("octave_base_scale", Positive) * 2 ** (step / count) for step in range(count)]
    bases = _per_level(generator, "base_sizes", Positive, strides) if "base_sizes" in generator else strides

    key = "centers" if "centers" in generator else "center_offset"
    if key == "centers":
        centres = _per_level(generator, key, tuple[NonNegative, NonNegative], strides)
    else:
        centres = tuple((generator.get(key, Fraction, 0) * base,) for base in bases)
    offsets = {
        round(at / stride, 12) for centre, stride in zip(centres, strides, strict=True) for at in centre
    }
    if len(offsets) > 1 or max(offsets) > 1:
        raise generator.refusal(key, "anchorkit needs the centres at one fraction of every level's stride.")
    return SizeRatioAnchors(
        tuple(tuple(base * scale for scale in scales) for base in bases),
        generator.get("ratios", Numbers),
        strides,
        offsets.pop(),
        order="ratio-first" if generator.get("scale_major", bool, True) else "size-first",
    )


def _priors(generator: Section, strides: tuple[int, ...]) -> SSDPriors:
    if generator.get("scale_major", bool, True):
        raise generator.refusal("scale_major", "That gives other priors than SSD's. Set it to False.")
    ratios = _per_level(generator, "ratios", Numbers, strides)
    if "min_sizes" in generator or "max_sizes" in generator:
        small, large = (_per_level(generator, key, Positive, strides) for key in ("min_sizes", "max_sizes"))
        if small[1:] != large[:-1]:
            raise generator.refusal("max_sizes", "anchorkit needs each to be the next level's min_size.")
        return SSDPriors((*small, large[-1]), ratios, strides)

    side = generator.get("input_size", Side, 300)
    low, high = (
        int(100 * end)
        for end in generator.get("basesize_ratio_range", tuple[Fraction, Fraction], (0.15, 0.9))
    )
    if (side, low) not in _FIRST_SSD_SIZE or not 0 < len(strides) - 2 <= high - low:
        raise generator.refusal(
            "basesize_ratio_range", "It gives no sizes here. Set min_sizes and max_sizes."
        )
    step = (high - low) // (len(strides) - 2)
    hundredths = _FIRST_SSD_SIZE[side, low], *range(low, high + step + 1, step)
    return SSDPriors(tuple(side * share // 100 for share in hundredths), ratios, strides)
