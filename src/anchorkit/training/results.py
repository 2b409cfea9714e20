"""What `anchorkit predict` writes: a drawn picture for each image, and COCO results."""

import colorsys
import functools
import io
import json
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from anchorkit.analysis.outcomes import Progress
from anchorkit.data import open_image
from anchorkit.errors import AnchorkitError
from anchorkit.files import check_output, write_atomically
from anchorkit.text import printable
from anchorkit.training.inference import detect_in_images, with_limits
from anchorkit.training.prediction import Run, image_files

RESULTS_NAME = "results.json"
_MIN_PICTURE_SIDE = 640  # Smaller images are enlarged, so that the boxes do not hide them.
_MAX_CAPTIONS = 40
_GOLDEN_RATIO = 0.618  # Stepping the hue by this keeps neighbouring classes far apart.


def write_results(
    run: Run,
    source: Path,
    out: Path,
    *,
    score_threshold: float | None,
    max_detections: int | None,
    draw_above: float,
    progress: Progress,
) -> tuple[int, int]:
    """Detect in a file or a folder. Return the count of pictures, and of detections in the results file."""
    recipe = with_limits(run.recipe, score_threshold, max_detections)
    root = source if source.is_dir() else source.parent
    if out.resolve() == root.resolve():
        raise AnchorkitError(
            f"{out}: holds the images, which the pictures would replace. Choose another --out."
        )
    check_output(out / RESULTS_NAME)
    files = image_files(source)
    if (
        root.resolve() in out.resolve().parents and (out / RESULTS_NAME).exists()
    ):  # an earlier call's pictures
        files = [file for file in files if file == source or out.resolve() not in file.resolve().parents]
    elif any(out.glob("[!.]*")) and not (out / RESULTS_NAME).exists():
        raise AnchorkitError(
            f"{out}: holds other files, which the pictures could replace. Choose another --out."
        )
    names = [file.relative_to(root) for file in files]
    ids = dict(zip(names, _image_ids(names), strict=True))
    waiting: deque[tuple[Path, Image.Image]] = deque()
    problems = []

    def opened() -> Iterator[Image.Image]:
        for done, name in enumerate(names):
            progress("Detecting", done, len(names))
            try:
                waiting.append((name, open_image(root / name)))
            except AnchorkitError as error:
                problems.append(error)
            else:
                yield waiting[-1][1]

    results: list[dict[str, Any]] = []
    for found in detect_in_images(run.detector, recipe, opened()):
        name, image = waiting.popleft()
        picture = io.BytesIO()
        draw(image, found, run.class_names, draw_above).save(picture, "JPEG", quality=92)
        own_name = name if name.suffix.lower() in (".jpg", ".jpeg") else f"{name}.jpg"
        write_atomically(out / own_name, picture.getvalue(), inputs=[root / name])
        results += _as_coco(found, ids[name], name, run.category_ids)
    if len(problems) == len(names):
        raise problems[0] if problems else AnchorkitError(f"{source}: holds no images but earlier pictures.")
    for problem in problems:
        warnings.warn(f"Skipping an image. {problem}", stacklevel=2)
    write_atomically(out / RESULTS_NAME, json.dumps(results))
    return len(names) - len(problems), len(results)


def draw(
    image: Image.Image, found: Mapping[str, Tensor], class_names: Sequence[str], above: float
) -> Image.Image:
    """Return a copy of the image with the detections that score `above` or more, the best on top."""
    zoom = max(_MIN_PICTURE_SIDE // max(image.size), 1)
    picture = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.BICUBIC)
    pen, line = ImageDraw.Draw(picture), max(round(max(picture.size) / 400), 1)
    font = _font(6 * line)
    shown = found["scores"] >= above
    rows = list(zip(*(found[key][shown].tolist() for key in ("boxes", "scores", "labels")), strict=True))[
        ::-1
    ]
    for box, _, label in rows:
        pen.rectangle([edge * zoom for edge in box], outline=_colour(label), width=line)
    for box, score, label in rows if len(rows) <= _MAX_CAPTIONS else ():
        text = f"{printable(class_names[label])[:40]} {score:.2f}"
        width, height = pen.textlength(text, font) + 2 * line, 7.5 * line
        left, top = max(min(box[0] * zoom, picture.width - width), 0), max(box[1] * zoom - height, 0)
        pen.rectangle([left, top, left + width, top + height], fill=_colour(label))
        pen.text((left + line, top), text, "black", font)
    return picture


def _as_coco(
    found: Mapping[str, Tensor], image_id: int | str, name: Path, category_ids: Sequence[int]
) -> Iterator[dict[str, Any]]:
    columns = (found[key].tolist() for key in ("boxes", "scores", "labels"))
    for (x1, y1, x2, y2), score, label in zip(*columns, strict=True):
        yield {
            "image_id": image_id,
            "file_name": name.as_posix(),
            "category_id": category_ids[label],
            "bbox": [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)],
            "score": round(score, 5),
        }


def _image_ids(names: Sequence[Path]) -> Sequence[int | str]:
    """COCO's files are named by their ids. Others go by their stems or, if two share one, by their paths."""
    numbered = all(name.stem.isdecimal() for name in names)
    ids: list[int | str] = [int(name.stem) if numbered else name.stem for name in names]
    return ids if len(set(ids)) == len(ids) else [name.as_posix() for name in names]


def _colour(label: int) -> tuple[int, ...]:
    return tuple(
        round(255 * part) for part in colorsys.hsv_to_rgb((0.15 + label * _GOLDEN_RATIO) % 1, 0.6, 1)
    )


@functools.lru_cache(8)
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_manager.findfont("DejaVu Sans"), size)
