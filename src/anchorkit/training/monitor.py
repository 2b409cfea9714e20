"""Writes pictures of a run while it trains, and TensorBoard's logs if that is installed."""

from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
from PIL import Image

from anchorkit.data import Dataset
from anchorkit.detections import Detections
from anchorkit.errors import AnchorkitError
from anchorkit.files import write_atomically
from anchorkit.inference import drawing
from anchorkit.preprocess import open_dataset_image
from anchorkit.runs.folder import RunFolder
from anchorkit.training.dataloader import TrainingBatch

_PICTURES = 8
_PICTURE_SIDE = 640


def show_batch(folder: RunFolder, batch: TrainingBatch, class_names: tuple[str, ...]) -> None:
    """Draw a batch as the network sees it, with its ground truth."""
    assert batch.images is not None
    names = (*class_names, "ignore region")
    pictures = []
    for image, target in zip(batch.images[:_PICTURES], batch.targets, strict=False):
        labels = target["labels"]
        if target["iscrowd"] is not None:
            labels = np.where(target["iscrowd"], len(class_names), labels)
        picture = Image.fromarray(image.permute(1, 2, 0).numpy())
        pictures.append(drawing.draw(picture, target | {"labels": labels}, names))
    write_atomically(folder.batch_picture, drawing.as_jpeg(drawing.contact_sheet(pictures)))


def show_validation(folder: RunFolder, dataset: Dataset, detections: Detections) -> None:
    """Draw the detections in a few validation images, the same ones each time."""
    pictures = []
    for index in np.unique(np.linspace(0, len(dataset) - 1, _PICTURES).astype(int)).tolist():
        with suppress(AnchorkitError):  # Validation has already named it.
            image = open_dataset_image(dataset, index)
            zoom = _PICTURE_SIDE / dataset.image_sizes[index].max()
            image = image.resize(tuple(np.ceil(zoom * dataset.image_sizes[index, ::-1]).astype(int).tolist()))
            found = detections.in_image(index)
            height, width = dataset.image_sizes[index].tolist()
            pictures.append(drawing.draw(image, found, dataset.class_names, stated_size=(height, width)))
    if pictures:
        write_atomically(folder.validation_picture, drawing.as_jpeg(drawing.contact_sheet(pictures)))


def log_epoch(folder: RunFolder, row: dict[str, Any]) -> None:
    """Add an epoch's metrics to TensorBoard's logs."""
    if find_spec("tensorboard") is None:
        return
    from torch.utils.tensorboard import SummaryWriter

    # A writer for each epoch: one that stayed open would leave its thread to the loader's forks.
    with SummaryWriter(str(folder.tensorboard_folder), filename_suffix=f".{row['epoch']}") as writer:
        for name, value in row.items():
            if name != "epoch":
                group = "validation" if name.startswith("AP") else "train"
                writer.add_scalar(f"{group}/{name}", value, row["epoch"])
