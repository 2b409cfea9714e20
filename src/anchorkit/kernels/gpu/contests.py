"""Lets boxes pick their best anchors, and decides who gets an anchor that several pick.

A box keeps a *shortlist* of keys in registers while it walks. It *bids* its merit for every anchor on the
way, with an atomic maximum, and in the end adds a *pick* to those on its list. Both are integers, so the
outcome is the same in any order.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from anchorkit.errors import AnchorkitError
from anchorkit.kernels.gpu.boxes import BACKGROUND
from anchorkit.kernels.gpu.keys import index_of
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, block_size, blocks, launch

SLOTS = tl.constexpr(128)

# This fills the slots past the end of a shortlist. No key is higher.
CLOSED = tl.constexpr(2**63 - 1)

# A pick is this plus the box's index. A sum then gives the count of picks, and the box if there is only one.
PICK = tl.constexpr(2**32)


def check_count(count: int) -> None:
    """Raise an error if a box may pick more anchors than a shortlist holds."""
    if count > SLOTS.value:
        raise AnchorkitError(
            f"On a GPU a box can pick up to {SLOTS.value} anchors, not {count}. Ask for fewer."
        )


def launch_anchors(function: Any, matched: Tensor, *arguments: Any, **constants: Any) -> None:
    """Run a program for each tile of `matched`, (B, A). The kernel's first three arguments describe it."""
    batch_size, anchors = matched.shape
    size = block_size(256, anchors, 2**17)
    tiles = blocks(anchors, size)
    launch(function, batch_size * tiles, matched, tiles, anchors, *arguments, ANCHORS=size, **constants)


@triton.jit
def find_anchors(tiles: Block, anchors: Block, ANCHORS: tl.constexpr) -> Blocks:
    """Return this program's image, its anchors, their places in a (B, A) tensor, and which exist."""
    image = (tl.program_id(0) // tiles).to(tl.int64)
    anchor = tl.program_id(0) % tiles * ANCHORS + tl.arange(0, ANCHORS)
    return image, anchor, image * anchors + anchor, anchor < anchors


@triton.jit
def new_shortlists(lengths: Block) -> Block:
    """Return a row of SLOTS for each box. Its free slots hold negative numbers, which all differ."""
    slot = tl.arange(0, SLOTS)[None, :].to(tl.int64)
    return tl.where(slot < lengths, -1 - slot, CLOSED)


@triton.jit
def shortlist(lists: Block, keys: Block, real: Block) -> Block:
    """Return the lists with the highest of their keys and the `real` new ones, which are positive."""
    keys = tl.where(real, keys, -CLOSED)
    best, worst = tl.max(keys, 1, keep_dims=True), tl.min(lists, 1, keep_dims=True)
    while tl.max((best > worst).to(tl.int32)) > 0:
        lists = tl.where(lists == worst, tl.maximum(best, worst), lists)
        keys = tl.where(keys == best, -CLOSED, keys)
        best = tl.max(keys, 1, keep_dims=True)
        worst = tl.min(lists, 1, keep_dims=True)
    return lists


@triton.jit
def is_listed(lists: Block) -> Block:
    """Tell which slots of the shortlists hold an anchor."""
    return (lists > 0) & (lists < CLOSED)


@triton.jit
def add_picks(picks: Pointer, lists: Block, number: Block) -> None:
    """Pick the listed anchors. `picks` points to each box's image, and `number` is its index there."""
    pick = tl.where(is_listed(lists), number + PICK, 0)  # the interpreter's atomics misread a broadcast value
    tl.atomic_add(picks + index_of(lists), pick, pick > 0, sem="relaxed")


@triton.jit
def load_owners(picks: Pointer, bids: Pointer, place: Block, present: Block) -> Block:
    """Return each anchor's box: the only one that picked it or, if several did, the highest bidder."""
    pick = tl.load(picks + place, present, 0)
    contested = pick >= 2 * PICK
    winner = index_of(tl.load(bids + place, contested, 0))
    return tl.where(contested, winner, tl.where(pick > 0, pick.to(tl.int32), BACKGROUND))
