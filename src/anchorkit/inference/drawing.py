"""Boxes and captions on a picture."""

import colorsys
import functools
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import font_manager, ft2font
from PIL import Image, ImageDraw, ImageFont, ImageOps

from anchorkit.text import printable

DRAW_ABOVE = 0.3
_MIN_PICTURE_SIDE = 640  # Smaller images are enlarged, so that the boxes do not hide them.
_MAX_CAPTIONS = 40
_GOLDEN_RATIO = 0.618  # Stepping the hue by this keeps neighbouring classes far apart.
_SHEET_COLUMNS, _TILE_SIDE = 4, 480


def draw(
    image: Image.Image, found: Mapping[str, Any], class_names: Sequence[str], above: float = DRAW_ABOVE
) -> Image.Image:
    """Return a copy of the image with the boxes that score `above` or more, the first on top.

    Args:
        found: (k, 4) xyxy "boxes", (k,) "labels" and, unless they are true boxes, (k,) "scores".
    """
    zoom = max(_MIN_PICTURE_SIDE // max(image.size), 1)
    picture = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.BICUBIC)
    pen, line = ImageDraw.Draw(picture), max(round(max(picture.size) / 400), 1)
    scores = found["scores"].tolist() if "scores" in found else [None] * len(found["labels"])
    every = zip(found["boxes"].tolist(), scores, found["labels"].tolist(), strict=True)
    rows = [row for row in every if row[1] is None or row[1] >= above][::-1]
    for box, _, label in rows:
        pen.rectangle([edge * zoom for edge in box], outline=_colour(label), width=line)
    for box, score, label in rows if len(rows) <= _MAX_CAPTIONS else ():
        name, file = _legible(printable(class_names[label])[:40], label)
        text, font = name if score is None else f"{name} {score:.2f}", _font(file, 6 * line)
        width, height = pen.textlength(text, font) + 2 * line, 7.5 * line
        left, top = max(min(box[0] * zoom, picture.width - width), 0), max(box[1] * zoom - height, 0)
        pen.rectangle([left, top, left + width, top + height], fill=_colour(label))
        pen.text((left + line, top + height / 2), text, "black", font, anchor="lm")
    return picture


def contact_sheet(pictures: Sequence[Image.Image]) -> Image.Image:
    """Return the pictures in rows of four."""
    tiles = [ImageOps.contain(picture, (_TILE_SIDE, _TILE_SIDE)) for picture in pictures]
    width, height = (max(tile.size[axis] for tile in tiles) + 4 for axis in (0, 1))
    columns = min(len(tiles), _SHEET_COLUMNS)
    sheet = Image.new("RGB", (columns * width, -(-len(tiles) // columns) * height), "white")
    for place, tile in enumerate(tiles):
        sheet.paste(tile, (place % columns * width + 2, place // columns * height + 2))
    return sheet


def as_jpeg(picture: Image.Image) -> bytes:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=92)
    return content.getvalue()


def _colour(label: int) -> tuple[int, ...]:
    hue = (0.15 + label * _GOLDEN_RATIO) % 1
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.6, 1))


@functools.lru_cache(1024)
def _legible(name: str, label: int) -> tuple[str, str]:
    """Return a caption and a font file that has its letters. If none has, the class's number stands in."""
    usual, letters = str(font_manager.findfont("DejaVu Sans")), set(map(ord, f"{name} .0123456789"))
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
