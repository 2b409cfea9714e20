"""A trained model that is ready for use: what every kind offers, and `Run`, the kind that has a recipe."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from anchorkit.analysis.audit.tiles import SIDE_WITHOUT_RECIPE, input_side, under_options
from anchorkit.data import Dataset
from anchorkit.errors import AnchorkitError
from anchorkit.extras import require_packages
from anchorkit.files import StrPath
from anchorkit.geometry.grid import Size
from anchorkit.inference.detect import DetectOptions, detect_in_images
from anchorkit.inference.detections import DetectionsByImage, ImageDetections
from anchorkit.inference.sources import Origin, pictures
from anchorkit.inference.tiles import detect_in_tiles
from anchorkit.interop.weights.trained import LiveNetwork, Trainer
from anchorkit.models.detector import Detector
from anchorkit.preprocess import SourceImage
from anchorkit.progress import Progress
from anchorkit.recipes.recipe import Recipe
from anchorkit.runs.folder import StoredImages
from anchorkit.settings import Settings
from anchorkit.tiling.plan import DEFAULT_OVERLAP, TileSize, Tiling, refuse_overlap_alone, same_tiles


class Model(ABC):
    """What `load_model` returns: a trained model that predicts and can be evaluated.

    Attributes:
        class_names: the name of each label.
        category_ids: the COCO category id of each label.
        trainer: the trainer that the model belongs to: "anchorkit", "ultralytics", "yolov5", "darknet" or
            "torchvision". It is None for a function and for an ONNX file.
        source: the file that it was loaded from, or anchorkit's run folder. It is None for a live model.
        merges_classes: it was trained with all classes as one, as with Ultralytics' `single_cls`.
    """

    class_names: tuple[str, ...]
    category_ids: tuple[int, ...]
    trainer: Trainer | None = None
    source: Path | None = None
    merges_classes: bool = False

    @property
    def recipe(self) -> Recipe | None:
        """The model's anchors, assignment and decoding. A function and an ONNX file have none."""
        return None

    @property
    def built_in(self) -> DetectOptions:
        """The settings that are fixed inside the model, as in an ONNX graph. The others are None."""
        return DetectOptions()

    @property
    def tiling(self) -> Tiling | None:
        """The tiles that the model was trained on, and predicts on by default. Only our runs record them."""
        return None

    def tiling_under(self, tile: TileSize | None, overlap: float | None) -> Tiling | None:
        """Return the tiles that a user's options mean, where there are no labels to choose from.

        The whole image is seen too, unless these are the model's own tiles and its labels did not need that.
        """
        own = self.tiling
        tile, overlap = under_options(own, tile, overlap)
        if tile is None or tile == "none":
            refuse_overlap_alone(overlap)
            return None
        if tile == "auto":
            tile = input_side(self.recipe) if self.recipe else SIDE_WITHOUT_RECIPE
        tiling = Tiling(int(tile), DEFAULT_OVERLAP if overlap is None else float(overlap))
        return own if same_tiles(own, tiling) else tiling

    def detect_and_join(
        self, images: Iterable[SourceImage], variants: Sequence[DetectOptions]
    ) -> Iterator[list[dict[str, Tensor]]]:
        """Do as `detect` does, but on the tiles of the `tiling` that the variants share, if they have one."""
        if variants[0].tiling:
            variants = [self.with_threshold(options) for options in variants]
        return detect_in_tiles(self.detect, images, variants, self.built_in.score_threshold)

    def with_threshold(self, options: DetectOptions) -> DetectOptions:
        """Return the options with the model's own confidence threshold spelled out, if it has one."""
        return options.with_threshold_of(self.recipe) if self.recipe else options

    @abstractmethod
    def detect(
        self, images: Iterable[Image.Image | SourceImage], variants: Sequence[DetectOptions]
    ) -> Iterator[list[dict[str, Tensor]]]:
        """Yield each RGB image's detections under each of `variants`, from one pass of the network.

        Args:
            variants: these share one `image_size`.

        Yields:
            A dict for each variant, on the CPU and best first: "boxes" (k, 4) float32 xyxy in the image's
            pixels, "scores" (k,) float32 and "labels" (k,) int64. An oriented model's boxes are (k, 5).
        """

    def trained_on(self, dataset: Dataset, split: str = "all") -> NDArray[np.bool_] | None:
        """Return which images of a split the model trained on, or None. Only our runs record that."""
        return None

    def live_network(self) -> LiveNetwork:
        """Return the network for an audit. Only a model with a recipe has one."""
        raise AnchorkitError(f"{self!r} has no recipe, so it has no anchors to audit or fit.")

    def predict(
        self,
        images: Any,
        *,
        score_threshold: float | None = None,
        max_detections: int | None = None,
        image_size: Size | int | None = None,
        nms_threshold: float | None = None,
        tile: TileSize | None = None,
        overlap: float | None = None,
    ) -> DetectionsByImage:
        """Return each image's detections, best first. The settings are the model's own by default.

        Args:
            images: a file, a folder (its images and videos, sorted by path), a glob, a video (its frames), a
                Pillow image, an (H, W, 3) array or a (3, H, W) tensor; or a list or a batch of those. Pixels
                are RGB, as unsigned integers or as floating point from 0 to 1.
            score_threshold: a detection's confidence must be above this.
            max_detections: the most detections that an image gives. On tiles, the model's own limit is for
                each tile.
            image_size: the network's input size, as one number or (height, width).
            nms_threshold: NMS drops a box whose IoU with a better one is above this.
            tile: detect in tiles of this side, in the image's own pixels, and join them. "auto" takes the
                model's own tiles or else its input size, and "none" takes whole images.
            overlap: the share of a tile that it has in common with its neighbour. By default 0.2.

        Returns:
            A dict for each image: "boxes" (k, 4) float32 xyxy in its own pixels, "scores" (k,), "labels"
            (k,), the k class "names", its "path" or None, and a video's "frame". Each has `draw` and `table`.
            An oriented model's boxes are (k, 5): cx, cy, w, h and radians clockwise.
        """
        tiling = self.tiling_under(tile, overlap)
        options = DetectOptions(score_threshold, max_detections, image_size, nms_threshold, tiling=tiling)
        # A loop variable would keep each image in memory while the next one is decoded.
        return DetectionsByImage(map(itemgetter(0), predict_each(self, options, pictures(images))))

    def evaluate(
        self,
        data: Dataset | StrPath,
        *,
        split: str | None = None,
        max_detections: int | None = None,
        image_size: Size | int | None = None,
        nms_threshold: float | None = None,
        tile: TileSize | None = None,
        overlap: float | None = None,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """Return `anchorkit.evaluate(model, data, ...).to_dict()`, with COCO's metrics from 0 to 1."""
        from anchorkit.inference.evaluate import evaluate  # That module imports this one.

        evaluation = evaluate(
            self,
            data,
            split=split,
            max_detections=max_detections,
            image_size=image_size,
            nms_threshold=nms_threshold,
            tile=tile,
            overlap=overlap,
            progress=progress,
        )
        return evaluation.to_dict()

    def export_onnx(
        self,
        path: StrPath,
        input_size: Size | int | None = None,
        *,
        free_batch: bool = False,
        score_threshold: float | None = None,
        nms_threshold: float | None = None,
        max_detections: int | None = None,
        nms: bool = True,
    ) -> None:
        """Write the model as ONNX, with its decoding and NMS. Only a model with a recipe can be exported.

        The graph takes "image", (1, 3, H, W) float32 RGB from 0 to 1, resized and padded as its metadata
        says. It gives "boxes" (k, 4) xyxy in input pixels, "scores" (k,) and "labels" (k,), best first.
        Oriented boxes have five columns in place of four.

        Args:
            input_size: fixes (H, W). By default they are free if they follow each image's aspect ratio in
                `predict`, and are otherwise the recipe's.
            free_batch: the graph takes (B, 3, H, W). Each output then has a row for each image, padded with
                zeros, and "counts" (B,) says how many entries of a row are detections.
            score_threshold: a detection's confidence must be above this. By default the model's.
            nms_threshold: the IoU threshold of NMS. By default the model's.
            max_detections: the most detections that an image gives. By default the model's.
            nms: if False, the graph ends after decoding. It gives "boxes" (B, A, 4) and "scores" (B, A, C)
                for all A anchors and C classes.
        """
        options = DetectOptions(score_threshold, max_detections, input_size, nms_threshold)
        self._export_onnx(path, options, free_batch=free_batch, nms=nms)

    def _export_onnx(self, path: StrPath, options: DetectOptions, *, free_batch: bool, nms: bool) -> None:
        raise AnchorkitError(f"{self!r} has no recipe, so it cannot be exported. Export the original model.")


@dataclass(frozen=True, eq=False, repr=False)
class Run(Model):
    """A trained detector that has a recipe, in evaluation mode.

    Attributes:
        detector: the network and its recipe.
        settings: those that `anchorkit train` used, or the defaults for a model from another trainer.
        images: the run folder's record of the images that it trained on, if it comes from one.
    """

    detector: Detector
    class_names: tuple[str, ...]
    category_ids: tuple[int, ...]
    settings: Settings
    _: KW_ONLY
    images: StoredImages | None = None
    trainer: Trainer = "anchorkit"
    source: Path | None = None
    merges_classes: bool = False

    @property
    def recipe(self) -> Recipe:
        """The model's anchors, assignment and decoding."""
        return self.detector.recipe

    @property
    def tiling(self) -> Tiling | None:
        """The tiles that the model was trained on, and predicts on by default."""
        return Tiling.of_run(self.settings)

    def detect(
        self, images: Iterable[Image.Image | SourceImage], variants: Sequence[DetectOptions]
    ) -> Iterator[list[dict[str, Tensor]]]:
        recipes = [options.applied_to(self.recipe) for options in variants]
        return detect_in_images(self.detector, recipes, images)

    def trained_on(self, dataset: Dataset, split: str = "all") -> NDArray[np.bool_] | None:
        return None if self.images is None else self.images.trained_on(dataset, split)

    def live_network(self) -> LiveNetwork:
        detector = self.detector
        return LiveNetwork(
            self.recipe,
            detector,
            detector.predictions,
            detector.pixels,
            self.class_names,
            self.category_ids,
            self.merges_classes,
        )

    def _export_onnx(self, path: StrPath, options: DetectOptions, *, free_batch: bool, nms: bool) -> None:
        require_packages("onnx", "onnxscript")
        from anchorkit.inference.onnx.export import export_onnx

        export_onnx(self, path, options, free_batch=free_batch, nms=nms)

    def __repr__(self) -> str:
        backbone = f" on {self.settings.backbone!r}" if self.detector.network is None else ""
        return f"Run({self.recipe.name!r}{backbone}, {len(self.class_names)} classes)"


def predict_each(
    model: Model, options: DetectOptions, opened: Iterable[tuple[Origin, Image.Image]]
) -> Iterator[tuple[ImageDetections, Image.Image]]:
    """Yield each image's detections with the image, holding no more than one batch of images at a time."""
    waiting: deque[tuple[Origin, Image.Image]] = deque()

    def images() -> Iterator[SourceImage]:
        for origin, image in opened:
            waiting.append((origin, image))
            yield SourceImage(image, origin.stated_size)
            del image

    for [found] in model.detect_and_join(images(), [options]):
        origin, image = waiting.popleft()
        yield ImageDetections.of(origin, found, model.class_names), image
        del image  # Otherwise it would stay in memory while the next one is decoded.
