"""A trained model, opened for use."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from PIL import Image

from anchorkit import notebook
from anchorkit.analysis.evaluation.detected import evaluation_splits
from anchorkit.analysis.evaluation.evaluation import Evaluation, judge
from anchorkit.analysis.evaluation.findings import Subject
from anchorkit.data import Dataset, read_dataset
from anchorkit.extras import require_extra
from anchorkit.files import StrPath
from anchorkit.geometry.grid import Size
from anchorkit.inference.detect import detect_in_images, for_inference
from anchorkit.inference.detections import Found, FoundInEach, found_in
from anchorkit.inference.nms_sweep import survey
from anchorkit.inference.sources import Origin, pictures
from anchorkit.models.detector import Detector
from anchorkit.progress import Progress
from anchorkit.recipes.recipe import Recipe
from anchorkit.settings import Settings


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A trained detector, in evaluation mode, with the names and COCO ids of its classes."""

    detector: Detector
    class_names: tuple[str, ...]
    category_ids: tuple[int, ...]
    settings: Settings

    @property
    def recipe(self) -> Recipe:
        return self.detector.recipe

    def predict(
        self,
        images: Any,
        *,
        score_threshold: float | None = None,
        max_detections: int | None = None,
        image_size: Size | int | None = None,
        nms_threshold: float | None = None,
    ) -> FoundInEach:
        """Return each image's detections, best first. The four settings are the recipe's by default.

        Args:
            images: a file, a folder (its images, by path), a glob, a video (its frames), a Pillow image, an
                (H, W, 3) array or a (3, H, W) tensor; or a list or a batch of those. Pixels are RGB, as
                uint8 or from 0 to 1.

        Returns:
            For each image a dict: "boxes" (k, 4) float32 xyxy in its own pixels, "scores" (k,), "labels"
            (k,), the k class "names", its "path" or None, and a video's "frame". It has `draw` and `table`.
        """
        recipe = for_inference(self.recipe, score_threshold, max_detections, image_size, nms_threshold)
        return FoundInEach(found for found, _ in detect_in(self, recipe, pictures(images)))

    def evaluate(
        self,
        data: Dataset | StrPath,
        *,
        split: str | None = None,
        max_detections: int | None = None,
        image_size: Size | int | None = None,
        nms_threshold: float | None = None,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """Return `ak.evaluate`'s plain data, with COCO's metrics from 0 to 1. Classes match by name.

        Args:
            split: by default test, or else val, or else every image.
            max_detections: the most that an image gives; by default the run's, which is 100 unless raised.
            image_size, nms_threshold: by default the recipe's.
        """
        dataset = data if isinstance(data, Dataset) else read_dataset(data)
        split, progress = split or evaluation_splits(dataset)[0], progress or notebook.progress_bar()
        surveyed = survey(self, dataset, split, max_detections, image_size, nms_threshold, progress)
        return Evaluation(judge(surveyed.readable_part(), None, None, progress), None, Subject()).to_dict()

    def export_onnx(
        self, path: StrPath, input_size: Size | int | None = None, *, free_batch: bool = False
    ) -> None:
        """Write the model as ONNX, with its decoding and NMS.

        It takes "image", (1, 3, H, W) float32 RGB from 0 to 1, resized and padded as its metadata says. It
        gives "boxes" (k, 4) xyxy input pixels, "scores" (k,) and "labels" (k,), best first.

        Args:
            input_size: (H, W). By default the recipe's, which is free where that keeps each image's aspect.
            free_batch: it takes (B, 3, H, W). Each output then has a row an image, filled up with zeros,
                and "counts" (B,) says how many of a row are detections.
        """
        require_extra("onnx", "onnxscript")
        from anchorkit.inference.onnx.export import export_onnx

        export_onnx(self.detector, path, input_size, self.class_names, free_batch=free_batch)

    def __repr__(self) -> str:
        backbone = f" on {self.settings.backbone!r}" if self.detector.network is None else ""
        return f"Run({self.recipe.name!r}{backbone}, {len(self.class_names)} classes)"


def detect_in(
    run: Run, recipe: Recipe, opened: Iterable[tuple[Origin, Image.Image]]
) -> Iterator[tuple[Found, Image.Image]]:
    """Yield each picture with its detections, holding no more of them than one batch."""
    waiting: deque[tuple[Origin, Image.Image]] = deque()

    def images() -> Iterator[Image.Image]:
        for picture in opened:
            waiting.append(picture)
            yield picture[1]

    for [detections] in detect_in_images(run.detector, [recipe], images()):
        origin, image = waiting.popleft()
        yield found_in(origin, detections, run.class_names), image
