"""Joins the detections of an image's views, which are its tiles and perhaps the whole image.

An object appears at most once in a view, and two views agree about it wherever both could see it. So two
detections are linked if they coincide once each is clipped to the seams that cut the other. Then, from the
most confident down, each detection that is still free takes its best link from every other view.
"""

import heapq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.detections import Detections
from anchorkit.geometry.grid import Size
from anchorkit.tiling.plan import Floats, Ints, Tiling, clip_to_windows, expand, seams_of
from anchorkit.tiling.shapes import ORIENTED, OUTWARDS, UPRIGHT, Shape

LEAST_SAY = 0.1
"""A detection shapes a joined box only if it has this share of that box's confidence. So the result above a
threshold does not depend on the detections below this share of the threshold."""

_MIN_IOU = 0.4
_AREA_EXPONENT = 0.05
_MIN_MARGIN = 3.0  # A box that ends within a margin of a seam may go on beyond it.
_MARGIN_SHARE = 0.01  # of a tile's side
_PAIRS_AT_ONCE = 4096


class _Links(NamedTuple):
    """Detection `i` may be the same object as `others[starts[i]:starts[i + 1]]`."""

    starts: list[int]
    others: list[int]
    strengths: list[float]


def merge(found: Detections, tiling: Tiling, size: Size) -> Detections:
    """Return one detection for each object of an image of this (height, width), best first.

    Args:
        found: upright or oriented boxes in the image's pixels. Its `images` number the views: the tiles row
            by row, and then the whole image, whose boxes count only if no tile holds them.
    """
    windows = np.concatenate([tiling.windows(size), [[0, 0, size[1], size[0]]]])
    whole_view = len(windows) - 1
    margin = max(_MIN_MARGIN, _MARGIN_SHARE * tiling.size)
    found = _without_those_for_tiles(found, tiling, size, margin)
    found = found[np.argsort(-found.scores, kind="stable")]

    shape = UPRIGHT if found.oriented_boxes is None else ORIENTED
    seen = found.own_boxes

    seams = seams_of(windows, size)[found.images]
    gaps = (seams - found.boxes) * OUTWARDS
    is_cut = gaps <= margin
    # Growing the boxes lets slivers agree despite a pixel or two of noise.
    growth = np.full(gaps.shape, margin / 2)
    if tiling.overlap_pixels < margin:  # The tiles share nothing, so pieces can only meet at the seam.
        growth += np.where(is_cut, gaps.clip(min=0), 0)
    grown = shape.grown(seen, growth)
    limits = np.where(is_cut, seams + OUTWARDS * margin / 2, OUTWARDS * np.inf)
    # An oriented box may reach far beyond its view's seams, where it is compared with nothing.
    extents = clip_to_windows(UPRIGHT.grown(found.boxes, growth), limits)
    pairs = _neighbours(found, extents, tiling, size, windows)
    links = _links(pairs, _strengths(pairs, shape, grown, limits), len(found))

    kept = np.ones(len(found), bool)
    boxes = seen.copy()
    grouping = _Grouping(found, is_cut.any(axis=1), links, whole_view)
    for leader in np.flatnonzero(np.diff(links.starts)).tolist():
        sources = grouping.claim(leader)
        if not sources:
            kept[leader] = False
        elif len(sources) == 1:
            boxes[leader] = seen[sources[0]]
        elif grouping.is_piece[sources[0]]:
            boxes[leader] = shape.united(seen[sources])
        else:
            weights = np.abs(found.scores[sources]) + 1e-12
            boxes[leader] = shape.averaged(seen[sources], weights / weights.sum())
    return Detections.from_arrays(0, boxes, found.scores, found.labels)[kept]


def _without_those_for_tiles(found: Detections, tiling: Tiling, size: Size, margin: float) -> Detections:
    """Drop the whole image's detections that lie clear of the seams in some tile, which saw more detail."""
    of_whole = np.flatnonzero(found.images == tiling.counts(size)[0])
    boxes = found.boxes[of_whole]
    rows, _, windows = tiling.pieces(boxes, size)
    is_held = ((seams_of(windows, size) - boxes[rows]) * OUTWARDS > margin).all(axis=1)
    return found[np.delete(np.arange(len(found)), of_whole[rows[is_held]])]


class _Grouping:
    """Gathers linked detections into objects. The detections are sorted best first."""

    def __init__(
        self, found: Detections, is_piece: NDArray[np.bool_], links: _Links, whole_view: int
    ) -> None:
        self.views = found.images.tolist()
        self.scores = found.scores.tolist()
        self.is_piece = is_piece.tolist()
        self.links = links
        self.whole_view = whole_view
        self.taken = [False] * len(found)

    def claim(self, leader: int) -> list[int]:
        """Take the free detections of `leader`'s object, at most one from each view.

        Returns:
            Those that make the object's box: all that saw it whole, or else its pieces. There are none if the
            object has been reported already.
        """
        if self.taken[leader]:
            return []
        least = LEAST_SAY * self.scores[leader]
        seen_views = set()
        voices = []
        whole = None
        is_leftover = False
        offers = [(0.0, leader)]
        while offers:
            _, member = heapq.heappop(offers)
            if self.views[member] in seen_views:
                continue
            has_say = member == leader or self.scores[member] >= least
            if self.taken[member]:
                is_leftover |= has_say
                continue
            self.taken[member] = True
            seen_views.add(self.views[member])
            if not has_say:
                continue
            voices.append(member)
            if whole is None:
                if not self.is_piece[member]:  # Its links are surer than those of a piece.
                    whole = member
                    offers.clear()
                self._offer(offers, member, least)
        if whole is None:
            return [] if is_leftover and len(voices) == 1 else voices
        # A tile sees an object at a higher resolution than the whole image does.
        wholes = [member for member in voices if not self.is_piece[member]]
        return [member for member in wholes if self.views[member] != self.whole_view] or wholes

    def _offer(self, offers: list[tuple[float, int]], member: int, least: float) -> None:
        """Queue a member's links: the strongest first, and then those with no say, by confidence."""
        starts, others, strengths = self.links
        for link in range(starts[member], starts[member + 1]):
            other = others[link]
            priority = -strengths[link] if self.scores[other] >= least else 0.0
            heapq.heappush(offers, (priority, other))


def _neighbours(found: Detections, boxes: Floats, tiling: Tiling, size: Size, windows: Ints) -> Ints:
    """Return the (P, 2) pairs of detections of one class, from two views, that may overlap.

    Each detection is listed at every seam between its own view and another that it touches. Sorting a seam's
    list along its length then finds the pairs without comparing all with all.
    """
    whole_view = len(windows) - 1
    rows, other_views, _ = tiling.pieces(boxes, size)
    if (found.images == whole_view).any():
        rows = np.concatenate([rows, np.arange(len(found))])
        other_views = np.concatenate([other_views, np.full(len(found), whole_view)])
    elsewhere = other_views != found.images[rows]
    rows = rows[elsewhere]
    low = np.minimum(found.images[rows], other_views[elsewhere])
    high = np.maximum(found.images[rows], other_views[elsewhere])
    keys = (low * len(windows) + high) * (found.labels.max(initial=0) + 1) + found.labels[rows]
    seams = np.unique(keys, return_inverse=True)[1]

    # The seam between two tiles of one row runs down the image.
    axis = (windows[low, 1] == windows[high, 1]).astype(np.int64)
    length = max(size)
    begins = boxes[rows, axis].clip(0, length) + 2.0 * length * seams
    ends = boxes[rows, axis + 2].clip(0, length) + 2.0 * length * seams
    order = np.argsort(begins, kind="stable")
    counts = np.searchsorted(begins[order], ends[order], side="right") - np.arange(len(order)) - 1
    earlier, places = expand(counts)
    first = rows[order[earlier]]
    second = rows[order[earlier + places + 1]]
    touch = (boxes[first, :2] <= boxes[second, 2:]) & (boxes[second, :2] <= boxes[first, 2:])
    wanted = touch.all(axis=1) & (found.images[first] != found.images[second])
    return np.stack([first[wanted], second[wanted]], axis=1)


def _strengths(pairs: Ints, shape: Shape, boxes: Floats, limits: Floats) -> Floats:
    """Return how strongly each pair agrees inside the limits of both its boxes, or 0 if it does not.

    Any two boxes that fill the corner that their tiles share have an IoU of 1, so a larger area counts too.
    """
    strengths = np.zeros(len(pairs))
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        first, second = pairs[start : start + _PAIRS_AT_ONCE].T
        in_both = clip_to_windows(limits[first], limits[second])
        shared, union = shape.areas_within(boxes[first], boxes[second], in_both)
        iou = shared / np.maximum(union, 1e-9)
        strengths[start : start + _PAIRS_AT_ONCE] = np.where(iou >= _MIN_IOU, iou * shared**_AREA_EXPONENT, 0)
    return strengths


def _links(pairs: Ints, strengths: Floats, count: int) -> _Links:
    agree = strengths > 0
    first, second = pairs[agree].T
    owners = np.concatenate([first, second])
    order = np.argsort(owners, kind="stable")
    return _Links(
        np.searchsorted(owners[order], np.arange(count + 1)).tolist(),
        np.concatenate([second, first])[order].tolist(),
        np.tile(strengths[agree], 2)[order].tolist(),
    )
