"""Datasets: one reader a format, all giving one columnar `Dataset`."""

from anchorkit.data.dataset import Dataset
from anchorkit.data.images import open_image
from anchorkit.data.read import FORMATS, read_dataset
from anchorkit.data.screen import Skipped

__all__ = ["FORMATS", "Dataset", "Skipped", "open_image", "read_dataset"]
