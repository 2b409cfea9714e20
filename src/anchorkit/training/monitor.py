"""What a run shows of itself while it trains: pictures, and TensorBoard's logs where that is installed."""

from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
from PIL import Image

from anchorkit.data import Dataset
from anchorkit.errors import AnchorkitError
from anchorkit.files import write_atomically
from anchorkit.inference import drawing
from anchorkit.inference.validate import Rows
from anchorkit.preprocess import open_dataset_image
from anchorkit.runs.folder import RunFolder
from anchorkit.training.dataloader import Batch

_PICTURES = 8


def show_batch(folder: RunFolder, batch: Batch, class_names: tuple[str, ...]) -> None:
    """Draw a batch as the network sees it, with its true boxes."""
    assert batch.images is not None
    pictures = [
        drawing.draw(Image.fromarray(image.permute(1, 2, 0).numpy()), target, class_names)
        for image, target in zip(batch.images[:_PICTURES], batch.targets, strict=False)
    ]
    write_atomically(folder.batch_picture, drawing.as_jpeg(drawing.contact_sheet(pictures)))


def show_validation(folder: RunFolder, dataset: Dataset, detections: Rows) -> None:
    """Draw the detections in a few validation images, the same ones each time."""
    pictures = []
    for index in np.unique(np.linspace(0, len(dataset) - 1, _PICTURES).astype(int)).tolist():
        with suppress(AnchorkitError):  # Validation has already named it.
            image, rows = open_dataset_image(dataset, index), detections[detections[:, 0] == index]
            zoom = 640 / dataset.image_sizes[index].max()
            image = image.resize(tuple(np.ceil(zoom * dataset.image_sizes[index, ::-1]).astype(int).tolist()))
            boxes = zoom * np.hstack([rows[:, 1:3], rows[:, 1:3] + rows[:, 3:5]])
            found = {"boxes": boxes, "scores": rows[:, 5], "labels": rows[:, 6].astype(int)}
            pictures.append(drawing.draw(image, found, dataset.class_names))
    if pictures:
        write_atomically(folder.validation_picture, drawing.as_jpeg(drawing.contact_sheet(pictures)))


def log_epoch(folder: RunFolder, row: dict[str, Any]) -> None:
    if find_spec("tensorboard") is None:
        return
    from torch.utils.tensorboard import SummaryWriter

    # A writer for each epoch: one that stayed open would leave its thread to the loader's forks.
    with SummaryWriter(str(folder.tensorboard_folder), filename_suffix=f".{row['epoch']}") as writer:
        for name, value in row.items():
            if name != "epoch":
                group = "validation" if name.startswith("AP") else "train"
                writer.add_scalar(f"{group}/{name}", value, row["epoch"])
