"""The metadata of an exported model, which says how to feed it and what is fixed inside it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.grid import Size
from anchorkit.geometry.resize import (
    CornerLetterbox,
    Letterbox,
    Placement,
    Rescale,
    Resize,
    ShortSide,
    Side,
    Stretch,
)
from anchorkit.interop.weights.trained import Interpolation, Pixels
from anchorkit.preprocess import place

# Format 1 had only "class_names" and "resize", with no "interpolation". Format 3 adds only oriented boxes.
FORMAT_VERSION = 3
UPRIGHT_FORMAT_VERSION = 2
_WIDE_AND_TALL = [(100, 200), (200, 100)]


class Resizing(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="mode"):
    """The "resize" entry. Its fields are those of `Pixels`, and `antialias` is true for Pillow's resize."""

    antialias: bool
    fill: tuple[float, float, float]
    interpolation: Interpolation | None = None
    trim_to: Side | None = None
    round_down: bool = False

    @property
    def pixels(self) -> Pixels:
        """How the input is filled."""
        interpolation = self.interpolation or ("pillow" if self.antialias else "torch")
        return Pixels(interpolation, self.fill, self.trim_to, self.round_down)

    @property
    def free_multiple(self) -> int | None:
        """What the input's sides are multiples of, if they follow each image's. None if they are fixed."""
        return self.trim_to

    def place(self, size: Size) -> Placement:
        """Return where an image of this (height, width) lands in the input."""
        raise NotImplementedError


class Stretching(Resizing, frozen=True, kw_only=True, tag="stretch"):
    """Resize to `size`, and pad right and below to `padded`."""

    size: tuple[Side, Side]
    padded: tuple[Side, Side]

    def place(self, size: Size) -> Placement:
        return Stretch(self.size).place([size])._replace(padded=np.array([self.padded]))


class Letterboxing(Resizing, frozen=True, kw_only=True, tag="letterbox"):
    """Fit inside `padded`, in the centre or in the top left corner."""

    padded: tuple[Side, Side]
    centred: bool

    def place(self, size: Size) -> Placement:
        rule = Letterbox(self.padded) if self.centred else CornerLetterbox(self.padded)
        return place(rule, size, self.pixels)


class Scaling(Resizing, frozen=True, kw_only=True, tag="scale"):
    """Follow `Rescale` if there is a `factor`, and otherwise `ShortSide`."""

    pad_multiple: Side
    factor: float | None = None
    short_side: int = 0
    max_long_side: int = 0
    round_sides: Literal["down", "nearest"] | None = None

    @property
    def free_multiple(self) -> int:
        return self.pad_multiple

    def place(self, size: Size) -> Placement:
        if self.factor:
            return Rescale(self.factor, self.pad_multiple).place([size])
        rule = ShortSide(
            self.short_side, self.max_long_side, self.round_sides or "nearest", self.pad_multiple
        )
        return rule.place([size])


class Filtering(msgspec.Struct, frozen=True, kw_only=True):
    """The "detection" entry: the settings inside the graph or, if it only decodes, those to apply after it.

    Attributes:
        in_graph: false for a model that was exported without NMS.
        multi_label: an anchor offers every class that passes the threshold, and not only its best.
    """

    in_graph: bool = True
    score_threshold: float | None = None
    nms_threshold: float | None = None
    max_detections: Annotated[int, msgspec.Meta(ge=1)] | None = None
    multi_label: bool = True


class Metadata(msgspec.Struct, frozen=True, kw_only=True):
    """Each field is one entry of the file's metadata, as JSON."""

    anchorkit_onnx: int = 1
    class_names: tuple[str, ...]
    category_ids: tuple[int, ...] = ()
    resize: Stretching | Letterboxing | Scaling
    detection: Filtering = Filtering()

    def to_entries(self) -> dict[str, str]:
        """Return the entries for the file."""
        return {key: msgspec.json.encode(value).decode() for key, value in msgspec.to_builtins(self).items()}


def read_metadata(entries: Mapping[str, str], path: Path) -> Metadata:
    """Return the metadata of a file of any format up to today's."""
    if "resize" not in entries or "class_names" not in entries:
        raise AnchorkitError(
            f"{path}: was not exported by anchorkit, so its inputs and outputs are unknown. Give the "
            "original model, or wrap this one in a function for anchorkit.load_model."
        )
    try:
        fields = {
            key: msgspec.json.decode(entries[key]) for key in Metadata.__struct_fields__ if key in entries
        }
        if (version := msgspec.convert(fields.get("anchorkit_onnx", 1), int)) > FORMAT_VERSION:
            raise AnchorkitError(
                f"{path}: is format {version}, which is newer than this release. Upgrade anchorkit."
            )
        return msgspec.convert(fields, Metadata)
    except msgspec.DecodeError as error:
        raise AnchorkitError(f"{path}: has damaged metadata ({error}). Export it again.") from None


def resizing_for(resize: Resize, pixels: Pixels, fixed: Size | None) -> Stretching | Letterboxing | Scaling:
    """Describe a model's preprocessing for a graph whose input is `fixed`, or is as in `predict` if None."""
    common: dict[str, Any] = {
        "antialias": pixels.interpolation == "pillow",
        "fill": pixels.fill,
        "interpolation": pixels.interpolation,
    }
    if fixed is None and isinstance(resize, ShortSide | Rescale):
        return Scaling(**common, **dataclasses.asdict(resize))
    padded = fixed or resize.input_size
    probe = resize.place(_WIDE_AND_TALL)
    if (probe.resized[0] == probe.resized[1]).all():
        height, width = probe.resized[0].tolist() if (probe.padded[0] == padded).all() else padded
        return Stretching(**common, size=(height, width), padded=padded)
    return Letterboxing(
        **common,
        padded=padded,
        centred=bool(probe.origin.any()),
        trim_to=None if fixed else pixels.trim_to,
        round_down=pixels.round_down,
    )
