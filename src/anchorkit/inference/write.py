"""Writes the output of `anchorkit predict`: a drawn copy of each image and video, and the results."""

import dataclasses
import json
import os
import warnings
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from anchorkit.data import Dataset
from anchorkit.errors import AnchorkitError
from anchorkit.inference import drawing, result_files, video
from anchorkit.inference.coco_ids import coco_ids
from anchorkit.inference.detect import DetectOptions
from anchorkit.inference.detections import ImageDetections
from anchorkit.inference.model import Model, predict_each
from anchorkit.inference.result_files import CLASSES_NAME, TABLE_NAME, ExtraFormat
from anchorkit.inference.sources import Origin, pictures
from anchorkit.outputs import OutputFolder
from anchorkit.preprocess import open_dataset_image, to_rgb
from anchorkit.progress import Progress

RESULTS_NAME = "results.json"
# When nothing is detected, this many images are tried again at this confidence, to say how near they came.
_RETRIED_IMAGES = 8
_LOWEST_CONFIDENCE = 1e-3


class PredictInputs(NamedTuple):
    """The images and videos to detect in.

    Attributes:
        root: the folder that their names are relative to. By default the nearest one that holds them all.
        dataset: gives its ids and its stated image sizes to the files that belong to it.
    """

    files: list[Path]
    root: Path | None = None
    dataset: Dataset | None = None


class Written(NamedTuple):
    """What was written. With no detections, `best_score` is that of any candidate in the first images."""

    pictures: int
    videos: int
    detections: int
    best_score: float


def write_results(
    model: Model,
    options: DetectOptions,
    inputs: PredictInputs,
    out: Path,
    draw_above: float,
    progress: Progress,
    formats: Collection[ExtraFormat] = (),
) -> Written:
    """Detect in every file, and write the drawn copies and the results into the folder `out`.

    An unreadable file is skipped with a warning, unless all are unreadable.

    Args:
        formats: those to write beside COCO's.
    """
    return _Writer(model, options, inputs, out, draw_above, formats).write(progress)


class _Writer:
    def __init__(
        self,
        model: Model,
        options: DetectOptions,
        inputs: PredictInputs,
        out: Path,
        draw_above: float,
        formats: Collection[ExtraFormat],
    ) -> None:
        self.model = model
        self.options = options
        self.dataset = inputs.dataset
        self.draw_above = draw_above
        self.formats = formats
        self.folder = OutputFolder(out, "predict")
        self.names = _relative_names(inputs, out)
        self.drawn_names = _drawn_names(self.names)
        self.folder.require_own()
        self.folder.check([*self._result_names(), *self.drawn_names.values()], self.names)
        self.indices = _dataset_indices(self.names, inputs.dataset)
        self.ids = coco_ids(model, self.names, inputs.dataset, self.indices)
        self.results: list[dict[str, Any]] = []
        self.table: list[dict[str, Any]] = []
        self.best_score = 0.0
        self.problems: dict[Path, AnchorkitError] = {}

    def _result_names(self) -> Iterator[str]:
        """Yield the files that will hold the results, except those of the videos' frames."""
        yield RESULTS_NAME
        if "csv" in self.formats:
            yield TABLE_NAME
        if "yolo" in self.formats:
            images = [name for name in self.names.values() if not video.is_video(name)]
            result_files.check_label_names(images)
            yield CLASSES_NAME
            yield from map(result_files.label_name, images)

    def write(self, progress: Progress) -> Written:
        images = [file for file in self.names if not video.is_video(file)]
        videos = [file for file in self.names if video.is_video(file)]
        done = count()
        for found, image in predict_each(self.model, self.options, self._opened(images)):
            progress("Detecting", next(done), len(images))
            self.folder.write(self.drawn_names[found["path"]], drawing.as_jpeg(self._record(found, image)))
            del image  # Otherwise it would stay in memory while the next one is decoded.
        for file in videos:
            progress(f"Detecting in {file.name}", 0, 0)
            self._write_video(file)

        if len(self.problems) == len(self.names):
            raise next(iter(self.problems.values()))
        for problem in self.problems.values():
            warnings.warn(f"Skipping a file. {problem}", stacklevel=3)
        self.folder.write(RESULTS_NAME, json.dumps(self.results))
        if "csv" in self.formats:
            self.folder.write(TABLE_NAME, result_files.table_file(self.table))
        if "yolo" in self.formats:
            self.folder.write(CLASSES_NAME, "".join(f"{name}\n" for name in self.model.class_names))
        images = [file for file in images if file not in self.problems]
        videos = [file for file in videos if file not in self.problems]
        best_score = self.best_score or self._best_candidate(
            self._opened(images) if images else pictures(videos)
        )
        return Written(len(images), len(videos), len(self.results), best_score)

    def _opened(self, images: Iterable[Path]) -> Iterator[tuple[Origin, Image.Image]]:
        for file in images:
            try:
                if self.dataset is not None and file in self.indices:
                    height, width = self.dataset.image_sizes[self.indices[file]].tolist()
                    origin = Origin(file, stated_size=(height, width))
                    yield origin, open_dataset_image(self.dataset, self.indices[file])
                else:
                    yield Origin(file), to_rgb(file)
            except AnchorkitError as error:
                self.problems[file] = error

    def _write_video(self, file: Path) -> None:
        times: deque[float] = deque()

        def opened() -> Iterator[tuple[Origin, Image.Image]]:
            try:
                for number, frame in enumerate(video.timed_frames(file)):
                    times.append(frame.time)
                    yield Origin(file, number), frame.image
            except AnchorkitError as error:
                self.problems[file] = error
                raise

        earlier_results = len(self.results)
        earlier_rows = len(self.table)
        try:
            with self.folder.open(self.drawn_names[file]) as draft, video.writing(Path(draft.name)) as add:
                for found, image in predict_each(self.model, self.options, opened()):
                    add(video.Frame(self._record(found, image), times.popleft()))
        except AnchorkitError:
            if file not in self.problems:  # The fault is in the model or the output, and not in this video.
                raise
            del self.results[earlier_results:]
            del self.table[earlier_rows:]

    def _record(self, found: ImageDetections, image: Image.Image) -> Image.Image:
        """Add an image's detections to the results, and return the image with them drawn on it."""
        file = found["path"]
        source = {"image_id": self.ids.images[file], "file_name": self.names[file].as_posix()}
        if "frame" in found:
            source["frame"] = found["frame"]
        boxes = result_files.coco_boxes(found["boxes"])
        for box, score, label in zip(boxes, found["scores"].tolist(), found["labels"].tolist(), strict=True):
            self.best_score = max(self.best_score, score)
            if (category_id := self.ids.categories[label]) is not None:
                self.results.append({**source, "category_id": category_id, **box, "score": round(score, 5)})
        stated_size = None
        if self.dataset is not None and file in self.indices:
            stated_size = tuple(self.dataset.image_sizes[self.indices[file]].tolist())
        if "csv" in self.formats:
            self.table += [row | {"image": source["file_name"]} for row in found.table()]
        if "yolo" in self.formats:
            text = result_files.yolo_text(found, stated_size or (image.height, image.width))
            self.folder.write(result_files.label_name(self.names[file], found.get("frame")), text)
        return drawing.draw(image, found, self.model.class_names, self.draw_above, stated_size)

    def _best_candidate(self, opened: Iterable[tuple[Origin, Image.Image]]) -> float:
        if self.model.built_in.score_threshold is not None:
            return 0.0
        options = dataclasses.replace(self.options, score_threshold=_LOWEST_CONFIDENCE, max_detections=1)
        retried = predict_each(self.model, options, islice(opened, _RETRIED_IMAGES))
        return max((score for found, _ in retried for score in found["scores"].tolist()), default=0.0)


def _relative_names(inputs: PredictInputs, out: Path) -> dict[Path, Path]:
    """Return each file's name under the root, leaving out the pictures that an earlier call drew."""
    files = inputs.files
    root = (inputs.root or _common_folder(files)).resolve()
    if out.resolve() == root:
        raise AnchorkitError(
            f"{out}: holds the images, which the pictures would replace. Choose another --out."
        )
    if root in out.resolve().parents:
        files = [file for file in files if out.resolve() not in file.resolve().parents]
    if not files:
        raise AnchorkitError(f"{root}: holds no images other than those in {out}.")
    start = inputs.root or _common_folder(files)
    return {file: Path(os.path.relpath(file, start)) for file in files}


def _common_folder(files: Iterable[Path]) -> Path:
    return Path(os.path.commonpath([os.path.normpath(file.absolute().parent) for file in files]))


def _drawn_names(names: Mapping[Path, Path]) -> dict[Path, str]:
    """Return a distinct name for each file's drawn copy, on a disk that ignores letter case too.

    A JPEG or an MP4 keeps its name, and any other file gains the suffix of its copy.
    """

    def suffixes(name: Path) -> tuple[str, ...]:
        return (".mp4",) if video.is_video(name) else (".jpg", ".jpeg")

    def needs_suffix(file: Path) -> bool:
        return file.suffix.lower() not in suffixes(file)

    drawn = {}
    taken = set()
    for file in sorted(names, key=needs_suffix):
        suffix = suffixes(file)[0]
        name = names[file].as_posix() + (suffix if needs_suffix(file) else "")
        while name.casefold() in taken:
            name += suffix
        taken.add(name.casefold())
        drawn[file] = name
    return drawn


def _dataset_indices(files: Iterable[Path], dataset: Dataset | None) -> dict[Path, int]:
    if dataset is None:
        return {}
    known = {path.resolve(): index for index, path in enumerate(dataset.image_paths) if path}
    return {file: known[file.resolve()] for file in files if file.resolve() in known}
