"""What `anchorkit predict` writes: a drawn copy of each image and video, and COCO results."""

import json
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from anchorkit.data import Dataset
from anchorkit.data.class_names import listed
from anchorkit.errors import AnchorkitError
from anchorkit.files import check_output, write_atomically
from anchorkit.inference import drawing, video
from anchorkit.inference.detect import with_limits
from anchorkit.inference.detections import Found
from anchorkit.inference.model import Run, detect_in
from anchorkit.inference.sources import Origin, pictures
from anchorkit.inference.validate import dataset_labels
from anchorkit.progress import Progress
from anchorkit.recipes.recipe import Recipe

RESULTS_NAME = "results.json"
_SEARCHED_FOR_BEST, _FAINTEST = 8, 1e-3


@dataclass
class Written:
    """`best_score` is of any detection or, if there is none, of any candidate in the first images."""

    pictures: int = 0
    videos: int = 0
    best_score: float = 0.0
    results: list[dict[str, Any]] = field(default_factory=list)


def write_results(
    run: Run,
    recipe: Recipe,
    files: list[Path],
    root: Path | None,
    dataset: Dataset | None,
    out: Path,
    draw_above: float,
    progress: Progress,
) -> Written:
    """Detect in images and videos under `recipe`. Those of `dataset` get its ids.

    Args:
        root: the folder that names are relative to. By default the nearest that holds all the files.
    """
    root = root or Path(os.path.commonpath([file.absolute().parent for file in files]))
    files = _apart_from(out, root, files)
    names = {file: file.absolute().relative_to(root.absolute()) for file in files}
    image_ids, category_ids = _ids(run, names, dataset)
    written, problems = Written(), []

    def opened() -> Iterator[tuple[Origin, Image.Image]]:
        for done, file in enumerate(files):
            progress("Detecting", done, len(files))
            try:
                yield from () if video.is_video(file) else pictures(file)
            except AnchorkitError as error:
                problems.append(error)

    def recorded(found: Found, image: Image.Image) -> Image.Image:
        written.best_score = max([written.best_score, *found["scores"][:1].tolist()])
        written.results += _as_coco(found, image_ids[found["path"]], names[found["path"]], category_ids)
        return drawing.draw(image, found, run.class_names, draw_above)

    for found, image in detect_in(run, recipe, opened()):
        name = names[found["path"]]
        own_name = name if name.suffix.lower() in (".jpg", ".jpeg") else f"{name}.jpg"
        write_atomically(out / own_name, drawing.as_jpeg(recorded(found, image)), inputs=[found["path"]])
        written.pictures += 1
    for file in filter(video.is_video, files):
        progress(f"Detecting in {file.name}", 0, 0)
        own_name = names[file] if file.suffix.lower() == ".mp4" else f"{names[file]}.mp4"
        check_output(out / own_name, [file])
        with video.writing(out / own_name, video.frame_rate(file)) as add:
            for found, image in detect_in(run, recipe, pictures(file)):
                add(recorded(found, image))
        written.videos += 1

    if len(problems) == len(files):
        raise problems[0] if problems else AnchorkitError(f"{root}: holds no images but earlier pictures.")
    for problem in problems:
        warnings.warn(f"Skipping an image. {problem}", stacklevel=2)
    write_atomically(out / RESULTS_NAME, json.dumps(written.results))
    if not written.best_score:
        first = islice(opened() if written.pictures else pictures(files[0]), _SEARCHED_FOR_BEST)
        faint = detect_in(run, with_limits(recipe, _FAINTEST, 1), first)
        written.best_score = max(
            (score for found, _ in faint for score in found["scores"].tolist()), default=0.0
        )
    return written


def _apart_from(out: Path, root: Path, files: list[Path]) -> list[Path]:
    """Refuse a folder whose files the pictures could replace, and leave an earlier call's pictures out."""
    if out.resolve() == root.resolve():
        raise AnchorkitError(
            f"{out}: holds the images, which the pictures would replace. Choose another --out."
        )
    check_output(out / RESULTS_NAME)
    if not (out / RESULTS_NAME).exists() and any(out.glob("[!.]*")):
        raise AnchorkitError(
            f"{out}: holds other files, which the pictures could replace. Choose another --out."
        )
    is_inside = root.resolve() in out.resolve().parents
    return [file for file in files if not (is_inside and out.resolve() in file.resolve().parents)]


def _ids(
    run: Run, names: dict[Path, Path], dataset: Dataset | None
) -> tuple[dict[Path, int | str], Sequence[int | None]]:
    """Return each file's image id, and each class's category id or None."""
    image_ids = dict(zip(names, _ids_by_name(list(names.values())), strict=True))
    if dataset is None or all(own is None for own in dataset.image_ids):
        return image_ids, run.category_ids

    known = {
        path.resolve(): own for path, own in zip(dataset.image_paths, dataset.image_ids, strict=True) if path
    }
    stated = {file: own for file in names if (own := known.get(file.resolve())) is not None}
    if not stated:
        return image_ids, run.category_ids
    if len(set(stated.values())) < len(stated):
        warnings.warn("The dataset's splits use the same image ids. Choose one with --split.", stacklevel=3)
    labels = dataset_labels(run.class_names, run.category_ids, dataset)
    if (labels < 0).all():
        warnings.warn(
            "The dataset has none of the model's classes, so category_id is the model's.", stacklevel=3
        )
    elif lacking := [name for name, label in zip(run.class_names, labels, strict=True) if label < 0]:
        warnings.warn(
            f"The dataset has no id for {listed(lacking)}, so the results leave those out.", stacklevel=3
        )
    ids = [dataset.category_ids[label] if label >= 0 else None for label in labels]
    # Another image's number could be one of the dataset's ids, so it goes by its name.
    others = {file: name.as_posix() for file, name in names.items()}
    return others | stated, run.category_ids if (labels < 0).all() else ids


def _ids_by_name(names: Sequence[Path]) -> Sequence[int | str]:
    """COCO's files are named by their ids. Others go by their stems or, if two share one, by their paths."""
    numbered = all(name.stem.isdecimal() for name in names)
    ids: list[int | str] = [int(name.stem) if numbered else name.stem for name in names]
    return ids if len(set(ids)) == len(ids) else [name.as_posix() for name in names]


def _as_coco(
    found: Found, image_id: int | str, name: Path, category_ids: Sequence[int | None]
) -> Iterator[dict[str, Any]]:
    columns = (found[key].tolist() for key in ("boxes", "scores", "labels"))
    for (x1, y1, x2, y2), score, label in zip(*columns, strict=True):
        if category_ids[label] is not None:
            yield {
                "image_id": image_id,
                "file_name": name.as_posix(),
                **({"frame": found["frame"]} if "frame" in found else {}),
                "category_id": category_ids[label],
                "bbox": [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)],
                "score": round(score, 5),
            }
