"""Short digests of datasets and weights, which tell whether a run's inputs have changed."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from anchorkit.data import Dataset
from anchorkit.data.oriented import boxes_for
from anchorkit.files import file_digest

_HEX_DIGITS = 16


def digest(*parts: Any) -> str:
    """Return a digest of bytes and arrays. Run folders store these, so the formula must not change."""
    return hashlib.sha256(b"".join(map(bytes, parts))).hexdigest()[:_HEX_DIGITS]


def image_digests(dataset: Dataset) -> list[str]:
    """Return the `file_digest` of each image."""
    with ThreadPoolExecutor() as threads:
        return list(threads.map(file_digest, list(dataset.image_paths)))


def box_digests(dataset: Dataset) -> list[str]:
    """Return a digest of each image's boxes and their classes."""
    spans = zip(dataset.offsets[:-1].tolist(), dataset.offsets[1:].tolist(), strict=True)
    return [digest(dataset.boxes[start:stop], dataset.labels[start:stop]) for start, stop in spans]


def dataset_digest(dataset: Dataset, *, oriented: bool = False) -> str:
    """Return a digest of all that training and AP depend on. The files' names and places are left out.

    Args:
        oriented: the recipe is oriented, so angles count too.
    """
    return digest(
        repr(dataset.class_names).encode(),
        "".join(image_digests(dataset)).encode(),
        *(dataset.image_sizes, dataset.boxes, dataset.labels, dataset.offsets, dataset.difficult),
        *(dataset.crowd_boxes, dataset.crowd_labels, dataset.crowd_offsets),
        boxes_for(dataset, oriented) if oriented else b"",
    )


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    """Return a digest of a module's `state_dict`."""
    tensors = (tensor.cpu().flatten().view(torch.uint8).numpy() for tensor in weights.values())
    return digest(*(digest(tensor).encode() for tensor in tensors))
