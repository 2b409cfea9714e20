"""Defines `Assignment`, which says which anchors learn which ground-truth boxes."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.kernels import operators
from anchorkit.kernels.dispatch import backend_for
from anchorkit.kernels.types import BACKGROUND, IGNORED, Targets
from anchorkit.kernels.yolo import LinkedPairs


def may_count(device: torch.device) -> bool:
    """Tell whether shapes may depend on values here. That would stall a GPU, and break a compiled graph."""
    return backend_for(device) != "triton" and not torch.compiler.is_compiling()


def used_slots(anchors: Tensor) -> Tensor:
    """Return the int64 places of the (P,) `anchors` that are not -1, or of all if counting would wait."""
    if not may_count(anchors.device):
        return torch.arange(anchors.shape[0], device=anchors.device)
    if anchors.device.type == "cpu":
        return torch.from_numpy(np.flatnonzero(anchors.numpy() >= 0))  # several times faster than torch's
    return (anchors >= 0).nonzero()[:, 0]


class Pairs(NamedTuple):
    """P pairs of an anchor and a box. On a GPU some are padding, because counting the rest would stall it."""

    images: Tensor  # (P,) int64
    anchors: Tensor  # (P,) int64; -1 for padding
    boxes: Tensor  # (P,) int64, among the packed targets

    def compacted(self) -> "Pairs":
        """Drop the padding, unless that would make the CPU wait for a GPU."""
        if not may_count(self.anchors.device):
            return self
        used = used_slots(self.anchors)
        if len(used) == len(self.anchors):
            return self
        return Pairs(self.images[used], self.anchors[used], self.boxes[used])

    def highest_on_anchor(self, keys: Tensor, batch_size: int, num_anchors: int) -> Tensor:
        """Return (P,): for each pair, the highest of the (P,) `keys` among the pairs on its anchor."""
        places = self._places(batch_size, num_anchors)
        highest = keys.new_empty(batch_size * num_anchors + 1)
        return highest.scatter_reduce_(0, places, keys, "amax", include_self=False)[places]

    def spread(self, values: Tensor, fill: float, batch_size: int, num_anchors: int) -> Tensor:
        """Return (B, A), with the (P,) `values` at their anchors. Pairs that share an anchor must agree."""
        dense = values.new_full((batch_size * num_anchors + 1,), fill)
        return dense.scatter_(0, self._places(batch_size, num_anchors), values)[:-1].view(
            batch_size, num_anchors
        )

    def _places(self, batch_size: int, num_anchors: int) -> Tensor:
        # Padding all points one place past the last anchor.
        return torch.where(
            self.anchors >= 0, self.images * num_anchors + self.anchors, batch_size * num_anchors
        )


@dataclass(frozen=True, eq=False)
class Assignment:
    """Says which anchors learn which ground-truth boxes. The criterion and the audit both read it.

    Attributes:
        matched: (B, A) int32: the box's index within its image, -1 for background, -2 for ignored. Where
            several boxes pair with one anchor, the last pair's.
        shares_anchors: whether every pair trains its anchor's box outputs, or only the box in `matched`.
        quality: (B, A) float32 from 0 to 1, and 0 for all but positives: how good each match is. Criteria use
            it as a soft class target and as a weight. None counts every match as 1.
        most_positives: an upper bound on the batch's positives, if one is known without reading `matched`.
            It lets a GPU list them without waiting.
    """

    matched: Tensor
    shares_anchors: bool = False
    quality: Tensor | None = field(default=None, kw_only=True)
    most_positives: int | None = field(default=None, kw_only=True)
    _pairs: Pairs | None = field(default=None, kw_only=True)
    _links: tuple[Tensor, Tensor] | None = field(default=None, kw_only=True)
    _offsets: Tensor | None = field(default=None, kw_only=True)

    @classmethod
    def from_pairs(cls, pairs: Pairs, anchors: AnchorGrid, targets: Targets, shares_anchors: bool) -> Self:
        """Make an assignment in which several boxes may pair with one anchor."""
        pairs = pairs.compacted()
        matched, last, previous = operators.link_pairs(*pairs, targets, len(anchors))
        return cls(matched, shares_anchors, _pairs=pairs, _links=(last, previous), _offsets=targets.offsets)

    @property
    def pairs(self) -> Tensor:
        """(n, 3) int64: image, anchor and box of every positive pair. On a GPU, the CPU waits for this."""
        if self._pairs is None or self._offsets is None:
            images, anchors = _positives(self.matched)
            return torch.stack([images, anchors, self.matched[images, anchors].long()], dim=1)
        images, anchors, boxes = self._pairs
        return torch.stack([images, anchors, boxes - self._offsets[images]], dim=1)[anchors >= 0]

    def every_pair(self, targets: Targets) -> Pairs:
        """Return the pairs, those included whose anchor `matched` gives to another box."""
        return self._pairs or self._matched_pairs(targets)

    def linked_pairs(self, targets: Targets) -> LinkedPairs:
        """Return `every_pair`, with a chain through those on each anchor."""
        pairs = self.every_pair(targets)
        links = self._links or operators.link_pairs(*pairs, targets, self.matched.shape[1])[1:]
        return LinkedPairs(*pairs, *links)

    def trained_pairs(self, targets: Targets) -> Pairs:
        """Return the pairs that train their anchor's box outputs."""
        return self.every_pair(targets) if self.shares_anchors else self._matched_pairs(targets)

    def only(self, kept: Tensor) -> Self:
        """Ignore every anchor but the (B, A) `kept` ones."""
        pairs, quality = self._pairs, self.quality
        if pairs is not None:
            pairs = pairs._replace(anchors=torch.where(kept[pairs.images, pairs.anchors], pairs.anchors, -1))
        return replace(
            self,
            matched=torch.where(kept, self.matched, IGNORED),
            quality=None if quality is None else quality * kept,
            _pairs=pairs and pairs.compacted(),
            _links=None,
        )

    def _matched_pairs(self, targets: Targets) -> Pairs:
        matched = self.matched
        if self.most_positives is None or may_count(matched.device):
            images, anchors = _positives(matched)
            return Pairs(images, anchors, targets.offsets[images] + matched[images, anchors])
        room = torch.sym_min(self.most_positives, matched.numel())
        images, anchors = torch.nonzero_static(matched >= 0, size=room).unbind(dim=1)
        images = images.clamp(min=0)
        return Pairs(images, anchors, (targets.offsets[images] + matched[images, anchors]) * (anchors >= 0))


def resolve_conflicts(wanted: Tensor, merit: Tensor, anchors: AnchorGrid, targets: Targets) -> Assignment:
    """Give each wanted anchor to the box of highest merit; on a tie, to the first.

    Args:
        wanted: (N, k) int64 anchors that each box wants, -1 for none.
        merit: (N, k) float32.
    """
    shape = targets.batch_size, len(anchors)
    boxes = torch.arange(wanted.shape[0], device=wanted.device)[:, None].expand_as(wanted).flatten()
    pairs = Pairs(targets.images[boxes], wanted.flatten(), boxes)
    merit = merit.flatten()
    contenders = torch.where(merit == pairs.highest_on_anchor(merit, *shape), boxes, boxes.shape[0])
    winners = -pairs.highest_on_anchor(-contenders, *shape)
    matched = pairs.spread((winners - targets.offsets[pairs.images]).int(), BACKGROUND, *shape)
    return Assignment(matched, most_positives=wanted.numel())


def checked(assignment: Assignment, anchors: AnchorGrid, targets: Targets) -> Assignment:
    """Validate an assigner's result, since the kernels use its indices without checking them."""
    shape = targets.batch_size, len(anchors)
    matched = assignment.matched if isinstance(assignment, Assignment) else None
    if (
        matched is None
        or matched.shape != shape
        or matched.is_floating_point()
        or matched.device != anchors.device
    ):
        raise AnchorkitError(
            f"An assigner must return Assignment(matched), with {shape} integers on {anchors.device}."
        )
    valid = (matched >= IGNORED) & (matched < targets.offsets.diff()[:, None])
    if matched.device.type == "cpu" and not torch.compiler.is_compiling() and not valid.all():
        image, anchor = (~valid).nonzero()[0].tolist()
        raise AnchorkitError(
            f"The assigner matched anchor {anchor} of image {image} to box {int(matched[image, anchor])}, "
            "which that image does not have. Indices count within each image."
        )
    matched = torch.where(valid, matched, IGNORED).int().contiguous()
    quality = assignment.quality
    if quality is not None:
        if quality.shape != shape or quality.device != anchors.device:
            raise AnchorkitError(f"An assignment's quality must be {shape} numbers on {anchors.device}.")
        quality = torch.where(matched >= 0, quality.detach().float(), 0).contiguous()
    return replace(assignment, matched=matched, quality=quality)


def _positives(matched: Tensor) -> tuple[Tensor, Tensor]:
    if matched.device.type != "cpu" or torch.compiler.is_compiling():
        images, anchors = (matched >= 0).nonzero(as_tuple=True)
        return images, anchors
    places = torch.from_numpy(np.flatnonzero(matched.numpy() >= 0))
    return places // matched.shape[1], places % matched.shape[1]
