"""Errors for bad targets on a device, where reading a value at once would make the host wait."""

import collections
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anchorkit.assign.assignment import may_count
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.constants import is_capturing, is_traced
from anchorkit.kernels.reference.matching import screen_boxes
from anchorkit.kernels.types import MAX_COORDINATE, label_fault


class _Labels(NamedTuple):
    """One batch's labels, on their way to the host."""

    labels: Tensor  # (N,) int64
    crowds: Tensor | None  # (N,) bool
    offsets: Tensor  # (B + 1,) int64, left on the device
    num_classes: int
    arrival: torch.cuda.Event | None


_unread: collections.deque[_Labels] = collections.deque()


def refuse_on_host(
    boxes: Tensor, labels: Tensor, crowds: Tensor | None, offsets: Tensor, num_classes: int
) -> None:
    """Raise what `screen_boxes` would on the CPU, for tensors that are there but are bound for a device."""
    corners = boxes.numpy()
    in_range = np.abs(corners).max(initial=0) <= MAX_COORDINATE
    if (
        not (in_range and (corners[:, 2:] > corners[:, :2]).all())
        or _strays(labels, crowds, num_classes).size
    ):
        screen_boxes(boxes, labels, crowds, offsets, boxes.new_ones(len(offsets) - 1, 2), num_classes)


def check_labels(labels: Tensor, crowds: Tensor | None, offsets: Tensor, num_classes: int) -> None:
    """Raise an error for a label out of range, in this batch if that is free, and else in a later call."""
    device = labels.device
    if device.type == "meta" or is_traced(labels) or is_capturing(device):
        return
    _read_arrivals()
    if device.type == "cpu" or may_count(device):
        flags = None if crowds is None else crowds.cpu()
        _refuse(_Labels(labels.cpu(), flags, offsets, num_classes, None), "Image")
    elif len(labels):
        copies = _download(labels), None if crowds is None else _download(crowds)
        arrival = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        _unread.append(_Labels(*copies, offsets, num_classes, arrival))


def _read_arrivals() -> None:
    while True:
        try:
            batch = _unread.popleft()
        except IndexError:
            return
        if batch.arrival is not None and not batch.arrival.query():
            _unread.appendleft(batch)
            return
        _refuse(batch, "In an earlier batch, image")


def _download(values: Tensor) -> Tensor:
    pinned = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=values.is_cuda)
    return pinned.copy_(values, non_blocking=values.is_cuda)


def _refuse(batch: _Labels, opening: str) -> None:
    for place in _strays(batch.labels, batch.crowds, batch.num_classes)[:1]:
        _unread.clear()  # Whoever handles this error has heard of the steps since.
        offsets = batch.offsets.tolist()
        image = np.searchsorted(offsets, place, side="right") - 1
        fault = label_fault(int(batch.labels[place]), batch.num_classes)
        raise AnchorkitError(f"{opening} {image}, box {place - offsets[image]}: {fault}")


def _strays(labels: Tensor, crowds: Tensor | None, num_classes: int) -> np.ndarray:
    """Return the places of the labels that are no class. A crowd region's is not checked."""
    wrong = (labels.numpy() < 0) | (labels.numpy() >= num_classes)
    return np.flatnonzero(wrong if crowds is None else wrong & ~crowds.numpy())
