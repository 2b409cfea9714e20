"""Drawing boxes and their captions on an image."""

import colorsys
import functools
import io
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import font_manager, ft2font
from PIL import Image, ImageDraw, ImageFont, ImageOps

from anchorkit.geometry import oriented
from anchorkit.text import printable

DRAW_ABOVE = 0.3
_MIN_PICTURE_SIDE = 640  # Smaller images are enlarged, so that the boxes do not hide them.
_MAX_CAPTIONS = 40  # With more boxes than this, captions would hide the image.
_MAX_CAPTION_LENGTH = 40
_GOLDEN_RATIO = 0.618  # Stepping the hue by this keeps neighbouring classes far apart.
_THICKEST_LINE = 0.1  # of a box, so that small objects in a large image stay visible
_SHEET_COLUMNS = 4
_TILE_SIDE = 480


def draw(
    image: Image.Image,
    found: Mapping[str, Any],
    class_names: Sequence[str],
    above: float = DRAW_ABOVE,
    stated_size: tuple[int, int] | None = None,
) -> Image.Image:
    """Return a copy of the image that shows the boxes whose confidence is at least `above`, the first on top.

    Args:
        found: (k, 4) xyxy or (k, 5) oriented "boxes", (k,) "labels" and, for detections, (k,) "scores".
        stated_size: the (height, width) in which the boxes are measured. By default the image's own.
    """
    zoom = max(_MIN_PICTURE_SIDE // max(image.size), 1)
    picture = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.BICUBIC)
    height, width = stated_size or (image.height, image.width)
    boxes = np.reshape(found["boxes"].tolist(), (-1, found["boxes"].shape[-1]))
    is_oriented = boxes.shape[1] == 5
    outlines = oriented.corners(boxes if is_oriented else oriented.from_upright(boxes))
    outlines *= picture.width / width, picture.height / height
    scores = found["scores"].tolist() if "scores" in found else [None] * len(boxes)
    rows = zip(outlines, scores, found["labels"].tolist(), strict=True)
    shown = [(outline, score, label) for outline, score, label in rows if score is None or score >= above][
        ::-1
    ]

    pen = ImageDraw.Draw(picture)
    line_width = max(round(max(picture.size) / 400), 1)
    for outline, _, label in shown:
        shorter_side = min(math.dist(outline[0], outline[1]), math.dist(outline[1], outline[2]))
        thickness = min(line_width, max(round(shorter_side * _THICKEST_LINE), 1))
        if is_oriented:
            closed = np.concatenate([outline, outline[:2]])  # The repeated side rounds the first corner too.
            pen.line(closed.ravel().tolist(), _colour(label), thickness, joint="curve")
        else:
            pen.rectangle(outline[[0, 2]].ravel().tolist(), outline=_colour(label), width=thickness)
    if len(shown) > _MAX_CAPTIONS:
        return picture
    for outline, score, label in shown:
        x, y = outline[outline[:, 1].argmin()].tolist()  # the highest corner
        name, font_file = _caption_and_font(printable(class_names[label])[:_MAX_CAPTION_LENGTH], label)
        text = name if score is None else f"{name} {score:.2f}"
        font = _font(font_file, 6 * line_width)
        text_width = pen.textlength(text, font) + 2 * line_width
        text_height = 7.5 * line_width
        left = max(min(x, picture.width - text_width), 0)
        top = max(y - text_height, 0)
        pen.rectangle([left, top, left + text_width, top + text_height], fill=_colour(label))
        pen.text((left + line_width, top + text_height / 2), text, "black", font, anchor="lm")
    return picture


def contact_sheet(pictures: Sequence[Image.Image]) -> Image.Image:
    """Return one image that shows the pictures in rows of four."""
    tiles = [ImageOps.contain(picture, (_TILE_SIDE, _TILE_SIDE)) for picture in pictures]
    width, height = (max(tile.size[axis] for tile in tiles) + 4 for axis in (0, 1))
    columns = min(len(tiles), _SHEET_COLUMNS)
    sheet = Image.new("RGB", (columns * width, -(-len(tiles) // columns) * height), "white")
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % columns * width + 2, index // columns * height + 2))
    return sheet


def as_jpeg(picture: Image.Image) -> bytes:
    """Return the picture encoded as a JPEG file."""
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=92)
    return content.getvalue()


def _colour(label: int) -> tuple[int, ...]:
    hue = (0.15 + label * _GOLDEN_RATIO) % 1
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.6, 1))


@functools.lru_cache(1024)
def _caption_and_font(name: str, label: int) -> tuple[str, str]:
    """Return a caption and a font file that has its letters. If none has, the caption is the class number."""
    usual = str(font_manager.findfont("DejaVu Sans"))
    letters = set(map(ord, f"{name} .0123456789"))
    if letters <= _letters(usual):
        return name, usual
    for file in _installed_fonts():
        if letters <= _letters(file):
            return name, file
    warnings.warn(
        f"No installed font can write {name!r}, so pictures call it class {label}. Install Noto's fonts.",
        stacklevel=4,
    )
    return f"class {label}", usual


@functools.cache
def _installed_fonts() -> list[str]:
    return sorted(
        font_manager.findSystemFonts(), key=lambda file: ("Sans" not in file, "Regular" not in file, file)
    )


@functools.lru_cache(16)
def _letters(file: str) -> frozenset[int]:
    try:
        font = ft2font.FT2Font(file)
    except (OSError, RuntimeError):
        return frozenset()
    return frozenset(font.get_charmap()) if font.scalable else frozenset()


@functools.lru_cache(16)
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)
