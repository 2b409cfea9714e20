"""Datasets. Each format has a reader, and every reader returns the same columnar `Dataset`."""

from anchorkit.data.dataset import Dataset
from anchorkit.data.images import open_image
from anchorkit.data.read import ANNOTATION_SUFFIXES, FORMATS, read_dataset
from anchorkit.data.screen import ANY_CLASS, Skipped

__all__ = ["ANNOTATION_SUFFIXES", "ANY_CLASS", "FORMATS", "Dataset", "Skipped", "open_image", "read_dataset"]
