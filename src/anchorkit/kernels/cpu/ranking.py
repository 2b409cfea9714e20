"""Keeps a short sorted list of the highest values so far."""

from typing import Any

from anchorkit.kernels.cpu.compiler import Array, inline


@inline
def offer(values: Array, keys: Array, value: Any, key: int) -> None:
    """Insert an entry, if it belongs, in lists that run from the highest value and then the lowest key."""
    place = len(values)
    while place and (value > values[place - 1] or (value == values[place - 1] and key < keys[place - 1])):
        place -= 1
        if place + 1 < len(values):
            values[place + 1], keys[place + 1] = values[place], keys[place]
    if place < len(values):
        values[place], keys[place] = value, key
