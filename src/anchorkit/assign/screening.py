"""Reports invalid targets that are on a GPU, without making the CPU wait for it.

Each batch's boxes and labels are copied to the CPU in the background, and checked once the copy has arrived.
Every model has its own queue of such batches. The queue is read at the model's later steps, by
`finish_target_checks`, and at the latest when the model is deleted or the program ends.
"""

import atexit
import collections
import contextlib
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.boxes import convert_boxes
from anchorkit.geometry.constants import is_capturing, is_traced
from anchorkit.geometry.grid import Size
from anchorkit.kernels.types import MAX_COORDINATE, box_problem, label_problem

_LEAST_FRACTION = 1e-5  # A side of this share of the image is still many times a corner's rounding.


class _PendingBatch(NamedTuple):
    """One batch's targets, which are being copied to the CPU."""

    copies: list[Tensor | None]
    check: Callable[..., None]  # takes the copies, and raises or warns
    copied: torch.cuda.Event


@dataclass
class _Queue:
    """The batches of one model that have not been checked yet, oldest first."""

    batches: collections.deque[_PendingBatch] = field(default_factory=collections.deque)
    finalizer: weakref.finalize | None = None
    has_warned: bool = False


# Keyed by the model's id, so that nothing is stored on the model and its copies have queues of their own.
_queues: dict[int, _Queue] = {}


def finish_target_checks(model: object) -> None:
    """Wait for the unchecked batches of a model and its submodules, and raise an error for an invalid one.

    A training loop calls this after its last step, and before it validates or saves. It returns at once if
    no batch is unchecked, as is always so on the CPU.
    """
    owners = model.modules() if isinstance(model, nn.Module) else [model]
    for owner in owners:
        if id(owner) in _queues:
            _check_queue(_queues[id(owner)], wait=True)


def check_targets(
    boxes: Tensor, labels: Tensor, crowds: Tensor | None, offsets: Tensor, num_classes: int, owner: object
) -> Tensor:
    """Raise an error for an invalid box or label: now for CPU tensors, and otherwise at a later step.

    Args:
        boxes, labels, crowds, offsets: as `screen_boxes` takes them. The boxes may also be (N, 5) oriented.
        owner: the model whose later steps raise the error. With None, the CPU waits for the device instead.

    Returns:
        The offsets. Use them from here on, so that `torch.compile` keeps the check in its graph.
    """
    key = 0 if owner is None else id(owner)
    if is_traced(boxes):
        return torch.ops.anchorkit.check_targets(boxes, labels, crowds, offsets, num_classes, key)
    _submit_targets(boxes, labels, crowds, offsets, num_classes, key)
    _report_at_deletion(owner)
    return offsets


def check_rows(
    images: Tensor,
    labels: Tensor,
    boxes: Tensor,
    batch_size: int,
    num_classes: int,
    owner: object,
    fractions_of: Size | None = None,
) -> None:
    """Do what `check_targets` does, for the (N,) images, (N,) labels and the boxes of a YOLO trainer.

    Those trainers skip a box that has no area or is not finite, so such a box gives a warning and not an
    error, once for each model. A box of zeros is padding.

    Args:
        fractions_of: the (height, width) of which the boxes' centres and sides are fractions, if they are.
    """
    if is_traced(boxes):
        return
    key = 0 if owner is None else id(owner)

    def check(images: Tensor, labels: Tensor, boxes: Tensor, late: bool) -> None:
        if fractions_of and _are_plainly_valid(images, labels, boxes, batch_size, num_classes):
            return
        if fractions_of:
            boxes = convert_boxes(boxes * boxes.new_tensor(fractions_of[::-1] * 2), "cxcywh", "xyxy")
        numbers, labels, corners = images.floor().long().numpy(), labels.floor().long(), boxes.numpy()

        def place(row: int) -> str:
            return _place(numbers[row], int(np.count_nonzero(numbers[:row] == numbers[row])), late)

        prefix = "In an earlier batch, target" if late else "Target"
        if (row := _first((numbers < 0) | (numbers >= batch_size))) is not None:
            raise AnchorkitError(f"{prefix} {row} is for image {numbers[row]} of a batch of {batch_size}.")
        valid = _valid_boxes(corners)
        if (row := _first(valid & ~_valid_labels(labels.numpy(), num_classes))) is not None:
            raise AnchorkitError(f"{place(row)}: {label_problem(int(labels[row]), num_classes)}")
        if (row := _first(~valid & corners.any(axis=1))) is not None and not _has_warned(key):
            warnings.warn(
                f"{place(row)}: {box_problem(corners[row].tolist())} Such boxes are left out of the loss. "
                "`anchorkit audit` finds those that are in the label files.",
                RuntimeWarning,
                stacklevel=2,
            )

    _submit([images, labels, boxes], check, key)
    _report_at_deletion(owner)


def _are_plainly_valid(
    images: Tensor, labels: Tensor, fractions: Tensor, batch_size: int, num_classes: int
) -> bool:
    """Tell, at little cost to a step, whether rows are valid and far from any limit. NaN fails every test."""
    numbers, classes, boxes = images.numpy(), labels.numpy(), fractions.numpy()
    return not len(numbers) or bool(
        numbers.min() >= 0
        and numbers.max() < batch_size
        and classes.min() >= 0
        and classes.max() < num_classes
        and boxes.min() > _LEAST_FRACTION
        and boxes.max() < 2
    )


def _submit_targets(
    boxes: Tensor, labels: Tensor, crowds: Tensor | None, offsets: Tensor, num_classes: int, key: int
) -> None:
    def check(boxes: Tensor, labels: Tensor, crowds: Tensor | None, late: bool) -> None:
        valid_labels = _valid_labels(labels.numpy(), num_classes)
        if crowds is not None:
            valid_labels |= crowds.numpy()  # A crowd region's label is not used.
        if (row := _first(~(_valid_boxes(boxes.numpy()) & valid_labels))) is not None:
            starts = offsets.tolist()
            image = int(np.searchsorted(starts, row, side="right")) - 1
            problem = box_problem(boxes[row].tolist()) or label_problem(int(labels[row]), num_classes)
            raise AnchorkitError(f"{_place(image, row - starts[image], late)}: {problem}")

    _submit([boxes, labels, crowds], check, key)


def _submit(columns: list[Tensor | None], check: Callable[..., None], key: int) -> None:
    """Check the owner's batches that have arrived, and then check this one or start copying it."""
    device = next(column.device for column in columns if column is not None)
    if device.type == "meta" or is_capturing(device):
        return
    if key in _queues:
        _check_queue(_queues[key], wait=False)
    if not key or not _copies_in_background(device):
        check(*(None if column is None else column.cpu() for column in columns), late=False)
        return
    copies = [None if column is None else _start_copy(column) for column in columns]
    batch = _PendingBatch(copies, check, torch.cuda.current_stream(device).record_event())
    _queues.setdefault(key, _Queue()).batches.append(batch)


def _check_queue(queue: _Queue, wait: bool) -> None:
    """Check the batches whose copies have arrived or, with `wait`, all of them."""
    while queue.batches and (wait or queue.batches[0].copied.query()):
        batch = queue.batches.popleft()
        batch.copied.synchronize()
        batch.check(*batch.copies, late=True)


def _copies_in_background(device: torch.device) -> bool:
    return device.type == "cuda"


def _start_copy(values: Tensor) -> Tensor:
    pinned = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=values.is_cuda)
    return pinned.copy_(values, non_blocking=values.is_cuda)


def _has_warned(key: int) -> bool:
    """Tell whether this model has been warned before, and note that it now has."""
    if not key:
        return False
    queue = _queues.setdefault(key, _Queue())
    before = queue.has_warned
    queue.has_warned = True
    return before


def _report_at_deletion(owner: object) -> None:
    queue = _queues.get(id(owner))
    if queue is not None and queue.finalizer is None:
        queue.finalizer = weakref.finalize(owner, _close_queue, id(owner))


def _close_queue(key: int) -> None:
    """Check the last batches of a model that is gone. No caller is left to catch an error, so this warns."""
    queue = _queues.get(key, _Queue())
    # If CUDA itself has failed, that error has been raised already, and no copy will arrive.
    with contextlib.suppress(RuntimeError):
        try:
            _check_queue(queue, wait=True)
        except AnchorkitError as error:
            warnings.warn(f"{error} The box was left out of the loss.", RuntimeWarning, stacklevel=1)
    _queues.pop(key, None)


@atexit.register
def _close_queues() -> None:
    for key in list(_queues):
        _close_queue(key)


def _first(mask: np.ndarray) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def _valid_boxes(boxes: np.ndarray) -> np.ndarray:
    in_range = (np.abs(boxes) <= MAX_COORDINATE).all(axis=1)
    if boxes.shape[1] == 5:
        return in_range & (boxes[:, 2] > 0) & (boxes[:, 3] > 0)
    return in_range & (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])


def _valid_labels(labels: np.ndarray, num_classes: int) -> np.ndarray:
    return (labels >= 0) & (labels < num_classes)


def _place(image: int, box: int, late: bool) -> str:
    return f"In an earlier batch, image {image}, box {box}" if late else f"Image {image}, box {box}"


def _check_in_graph(
    boxes: Tensor, labels: Tensor, crowds: Tensor | None, offsets: Tensor, num_classes: int, key: int
) -> Tensor:
    # A compiled graph reuses its inputs' memory, and a late error reads the offsets.
    _submit_targets(boxes, labels, crowds, offsets.clone(), num_classes, key)
    return offsets.clone()


# Inside a compiled graph the check is an operator, which runs as it is at every step.
_library = torch.library.Library("anchorkit", "FRAGMENT")
_library.define(
    "check_targets(Tensor boxes, Tensor labels, Tensor? crowds, Tensor offsets, SymInt classes, SymInt key) "
    "-> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("check_targets", _check_in_graph, "CompositeExplicitAutograd")
torch.library.register_fake(
    "anchorkit::check_targets", lambda _, __, ___, offsets, *____: torch.empty_like(offsets), lib=_library
)
