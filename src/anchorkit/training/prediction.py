"""A trained run, opened for use."""

import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from anchorkit.analysis.outcomes import Progress
from anchorkit.data import Dataset, open_image, read_dataset
from anchorkit.data.images import IMAGE_SUFFIXES
from anchorkit.data.layout import walk
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.geometry.grid import Size
from anchorkit.recipes.recipe import Recipe
from anchorkit.training import evaluation
from anchorkit.training.detector import Detector
from anchorkit.training.extra import require_extra
from anchorkit.training.folder import RunFolder
from anchorkit.training.hardware import choose_device
from anchorkit.training.inference import detect_in_images, with_limits
from anchorkit.training.settings import Settings
from anchorkit.training.splits import evaluation_split

ImageSource = StrPath | Image.Image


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
        images: ImageSource | Iterable[ImageSource],
        *,
        score_threshold: float | None = None,
        max_detections: int | None = None,
    ) -> list[dict[str, Any]]:
        """Return each image's detections, best first. The two limits are the recipe's by default.

        Args:
            images: a file, a folder (its images, by path), a Pillow image, or a list of those.

        Returns:
            For each image, "boxes" (k, 4) float32 xyxy in its own pixels, "scores" (k,), "labels" (k,), the
            k class "names", and its "path" or None.
        """
        recipe = with_limits(self.recipe, score_threshold, max_detections)
        sources = list(_expanded(images))
        opened = (
            open_image(source) if isinstance(source, Path) else ImageOps.exif_transpose(source).convert("RGB")
            for source in sources
        )
        return [
            {
                **found,
                "names": [self.class_names[label] for label in found["labels"].tolist()],
                "path": source if isinstance(source, Path) else None,
            }
            for source, found in zip(sources, detect_in_images(self.detector, recipe, opened), strict=True)
        ]

    def evaluate(
        self,
        data: Dataset | StrPath,
        *,
        split: str | None = None,
        max_detections: int | None = None,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """Return COCO's metrics from 0 to 1, as `anchorkit eval --json` prints them. Classes match by name.

        Args:
            split: by default test, or else val, or else every image.
            max_detections: the most that an image gives; by default the run's, which is 100 unless raised.
        """
        cap = self.settings.max_detections if max_detections is None else max_detections
        recipe = evaluation.scoring_recipe(self.recipe, cap)
        dataset = data if isinstance(data, Dataset) else read_dataset(data)
        dataset, split = (dataset.split(split), split) if split else evaluation_split(dataset)
        if not len(dataset.boxes):
            raise AnchorkitError(f"There is no box to measure AP against (split: {split}).")
        labels = evaluation.match_classes(self.class_names, dataset)
        rows, problems = evaluation.detect_in_dataset(
            self.detector, recipe, dataset, range(len(dataset)), labels, progress=progress
        )
        scores = evaluation.average_precision(dataset, rows, labels, problems, cap)
        for problem in problems.values():
            warnings.warn(f"Skipping an image. {problem}", stacklevel=2)
        if (most := int((dataset.offsets[1:] - dataset.offsets[:-1]).max())) > cap:
            warnings.warn(
                f"An image holds {most:,} boxes, but only {cap:,} detections count. Raise --max-detections.",
                stacklevel=2,
            )
        return {"split": split, **scores}

    def export_onnx(self, path: StrPath, input_size: Size | int | None = None) -> None:
        """Write a one-stage detector as ONNX, with its decoding and NMS.

        The model takes "image", (1, 3, H, W) float32 RGB from 0 to 1, resized and padded as the recipe says.
        It gives "boxes" (k, 4) xyxy input pixels, "scores" (k,) and "labels" (k,), best first.

        Args:
            input_size: (H, W); by default the resize rule's largest landscape input.
        """
        require_extra("onnx", "onnxscript")
        from anchorkit.training.onnx_export import export_onnx

        export_onnx(self.detector, path, input_size, self.class_names)

    def __repr__(self) -> str:
        return f"Run({self.recipe.name!r} on {self.settings.backbone!r}, {len(self.class_names)} classes)"


def load_run(
    folder: StrPath, *, device: str | torch.device | None = None, recipe: Recipe | None = None
) -> Run:
    """Open the folder that `anchorkit train` wrote.

    Args:
        device: by default a GPU, if there is one.
        recipe: supplies any parts of your own that the run was trained with, since its files hold no code.
            To detect, it needs only those that are not an assigner, a box loss or a criterion.
    """
    require_extra()
    files = RunFolder(folder)
    manifest = files.read_manifest()
    recipe = files.read_recipe(recipe)
    settings = manifest.settings_for(recipe)
    if not len(manifest.class_names) == len(manifest.category_ids) == recipe.num_classes:
        raise AnchorkitError(
            f"{files.manifest_file}: needs a name and an id for each of the recipe's classes."
        )
    detector = Detector(
        recipe, settings.backbone, pretrained=False, width=settings.width, architecture=settings.architecture
    )
    _, state = files.restore(detector)
    if files.stage != "finished":
        warnings.warn(
            f"{files.path} is unfinished: it has done {len(state.history)} of {settings.epochs} epochs.",
            stacklevel=2,
        )
    return Run(
        detector.to(choose_device(device)).eval(), manifest.class_names, manifest.category_ids, settings
    )


def image_files(path: Path) -> list[Path]:
    """Return the file itself, or the images in a folder and below it, in order."""
    if not path.exists():
        raise AnchorkitError(f"{path}: no such file or folder. Check the path.")
    if not path.is_dir():
        return [path]
    files = sorted(file for file in walk(path, None) if file.suffix.lower() in IMAGE_SUFFIXES)
    if not files:
        raise AnchorkitError(f"{path}: holds no images. Give an image, or a folder of them.")
    return files


def _expanded(images: Any) -> Iterator[Path | Image.Image]:
    for source in images if isinstance(images, Iterable) and not isinstance(images, str) else [images]:
        if isinstance(source, Image.Image):
            yield source
        elif isinstance(source, str | os.PathLike):
            yield from image_files(Path(source))
        else:
            raise AnchorkitError(
                f"predict takes paths and Pillow images, not {type(source).__name__}. "
                "For an RGB array, pass PIL.Image.fromarray(array)."
            )
