"""Plots the boxes' sizes with the anchors over them. No text of the user's goes into the plot."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from anchorkit.analysis.audit.result import Audit
from anchorkit.report.audit.findings import goes_by_centres

# These differ in lightness as well as in hue, for readers who are colour-blind.
COLOURS = {"covered": "#2a9d9f", "fallback": "#f0b03f", "missed": "#c9283e"}
MOST_POINTS = 12_000

_INK, _MUTED, _RULE = "#17212b", "#5d6b79", "#e3e8ed"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.size": 10,
    "text.usetex": False,
    "axes.edgecolor": _RULE,
    "axes.labelcolor": _MUTED,
    "xtick.color": _MUTED,
    "ytick.color": _MUTED,
    "grid.color": _RULE,
}


def size_plots(audits: Sequence[Audit]) -> list[str]:
    """Return an SVG for each audit of the same boxes, all on the same axes."""
    rows = np.random.default_rng(0).permutation(audits[0].boxes)[:MOST_POINTS]
    anchors = [np.array([(anchor.width, anchor.height) for anchor in audit.anchor_use]) for audit in audits]
    extent = np.concatenate([audits[0].sides[rows].clip(0.5, 20_000), *anchors])
    limits = extent.min() / 1.3, extent.max() * 1.3
    plots = []
    for index, (audit, shapes) in enumerate(zip(audits, anchors, strict=True)):
        # The salt keeps the ids apart within one page, and the same from run to run.
        with matplotlib.rc_context({**_STYLE, "svg.hashsalt": str(index)}):
            plots.append(_plot(audit, rows, shapes, limits))
    return plots


def _plot(audit: Audit, rows: np.ndarray, shapes: np.ndarray, limits: tuple[float, float]) -> str:
    figure = Figure(figsize=(4.8, 4.3))
    axes = figure.add_axes((0.135, 0.115, 0.85, 0.87), xscale="log", yscale="log", xlim=limits, ylim=limits)
    across, up = ("longer side", "shorter side") if audit.recipe.oriented else ("width", "height")
    axes.set(xlabel=f"{across}, input pixels", ylabel=f"{up}, input pixels", axisbelow=True)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(base=2, numticks=14))
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter("{x:g}")
    axes.tick_params(length=0, labelsize=9)
    axes.grid(linewidth=0.6)

    rows = rows[np.argsort(audit.verdicts[rows] == "missed", kind="stable")]  # unassigned boxes go on top
    colours = to_rgba_array([COLOURS[verdict] for verdict in audit.verdicts[rows]])
    dot = np.interp(len(rows), (100, 2000, MOST_POINTS), (22, 8, 4))
    widths, heights = audit.sides[rows].T
    axes.scatter(widths, heights, s=dot, c=colours, alpha=0.7, linewidths=0, rasterized=True)
    if goes_by_centres(audit):  # Above and to the right of these lines, an upright box always holds a centre.
        for line in (axes.axvline, axes.axhline):
            line(audit.recipe.generator.strides[0], color=_INK, linewidth=0.8, linestyle="--")
    else:
        used = np.array([anchor.positives > 0 for anchor in audit.anchor_use])
        fill = np.where(used, _INK, "white").tolist()
        edge = np.where(used, "white", _INK).tolist()
        axes.scatter(shapes[:, 0], shapes[:, 1], s=22, marker="D", c=fill, edgecolors=edge, linewidths=0.7)

    svg = io.StringIO()
    figure.savefig(svg, format="svg", dpi=180, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]
