"""Cuts oriented boxes with upright windows, in NumPy. A window is xyxy, and its edges may be infinite."""

import numpy as np
from numpy.typing import ArrayLike

from anchorkit.geometry import oriented
from anchorkit.geometry.oriented import Floats


def clipped(boxes: ArrayLike, windows: ArrayLike) -> tuple[Floats, Floats]:
    """Cut (n, 5) boxes with (n, 4) windows, or with one.

    Returns:
        The (n, 5) pieces, and the (n,) share of each box that lies in its window. A piece is the least
        rectangle at the box's own angle around that part, so its corners may still reach out of the window.
        A box inside its window is unchanged, and its share is exactly 1. A box outside has no area left.
    """
    pieces = np.array(boxes, np.float64)
    bounds = np.broadcast_to(np.asarray(windows, np.float64), (len(pieces), 4))
    shares = np.ones(len(pieces))
    around = oriented.enclosing(pieces)
    cut = ((around[:, :2] < bounds[:, :2]) | (around[:, 2:] > bounds[:, 2:])).any(axis=1)
    whole = pieces[cut]
    centres = whole[:, :2]
    polygons = _inside_windows(_corners_from(whole, centres), bounds[cut] - np.tile(centres, 2))
    shares[cut] = np.minimum(_areas(polygons) / np.maximum(whole[:, 2] * whole[:, 3], 1e-30), 1)

    axes = _axes(whole)
    positions = np.einsum("nkx,nax->nka", polygons, axes)
    low = positions.min(axis=1)
    high = positions.max(axis=1)
    pieces[cut, :2] = centres + np.einsum("na,nax->nx", (low + high) / 2, axes)
    pieces[cut, 2:4] = (high - low) * (shares[cut, None] > 0)
    return pieces, shares


def areas_within(first: ArrayLike, second: ArrayLike, windows: ArrayLike) -> tuple[Floats, Floats]:
    """Return the (n,) intersection and union of pairs of (n, 5) boxes, inside (n, 4) windows."""
    first, second, windows = (np.asarray(values, np.float64) for values in (first, second, windows))
    origins = second[:, :2]
    bounds = windows - np.tile(origins, 2)
    of_first = _inside_windows(_corners_from(first, origins), bounds)
    of_second = _inside_windows(_corners_from(second, origins), bounds)
    in_frame_of_second = np.einsum("nkx,nax->nka", of_first, _axes(second))
    reach = second[:, 2:4] / 2
    shared = _areas(_inside_windows(in_frame_of_second, np.concatenate([-reach, reach], axis=1)))
    return shared, _areas(of_first) + _areas(of_second) - shared


def _axes(boxes: Floats) -> Floats:
    """Return the (n, 2, 2) unit vectors along each box's width and height."""
    cos = np.cos(boxes[:, 4])
    sin = np.sin(boxes[:, 4])
    return np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2)


def _corners_from(boxes: Floats, origins: Floats) -> Floats:
    return oriented.corners(np.concatenate([boxes[:, :2] - origins, boxes[:, 2:]], axis=1))


def _inside_windows(polygons: Floats, windows: Floats) -> Floats:
    """Return the (n, K', 2) parts of (n, K, 2) convex polygons that lie in (n, 4) windows."""
    for axis in range(2):
        polygons = _where_positive(polygons, polygons[..., axis] - windows[:, axis, None])
        polygons = _where_positive(polygons, windows[:, axis + 2, None] - polygons[..., axis])
    return polygons


def _where_positive(polygons: Floats, depths: Floats) -> Floats:
    """Keep what lies on one side of a line, as Sutherland and Hodgman do, given the vertices' (n, K) depths.

    A polygon with fewer vertices than the others repeats its first. One that is cut away becomes a point.
    """
    inside = depths >= 0
    if inside.all():
        return polygons
    crosses = inside != np.roll(inside, -1, axis=1)
    here = np.where(crosses, depths, 0)
    there = np.where(crosses, np.roll(depths, -1, axis=1), 1)
    crossings = polygons + (here / (here - there))[..., None] * (np.roll(polygons, -1, axis=1) - polygons)

    points = np.stack([polygons, crossings], axis=2).reshape(len(polygons), -1, 2)
    wanted = np.stack([inside, crosses], axis=2).reshape(len(polygons), -1)
    counts = wanted.sum(axis=1, keepdims=True)
    order = np.argsort(~wanted, axis=1, kind="stable")[:, : max(counts.max(), 1)]
    order = np.where(np.arange(order.shape[1]) < counts, order, order[:, :1])
    return np.take_along_axis(points, order[..., None], axis=1)


def _areas(polygons: Floats) -> Floats:
    x, y = np.moveaxis(polygons - polygons[:, :1], 2, 0)
    return np.abs((x * np.roll(y, -1, axis=1) - y * np.roll(x, -1, axis=1)).sum(axis=1)) / 2
