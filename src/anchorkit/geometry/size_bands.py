"""The bands of box size by which training accounts, audits and evaluations are broken down."""

from itertools import pairwise

SIZE_EDGES = (8, 16, 32, 64, 128, 256, 512)
"""Where one band of √area ends and the next begins, in input pixels."""
SIZE_BANDS = (
    f"<{SIZE_EDGES[0]}",
    *(f"{low}-{high}" for low, high in pairwise(SIZE_EDGES)),
    f"{SIZE_EDGES[-1]}+",
)
