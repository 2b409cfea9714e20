"""Plots a run's losses and its validation AP, epoch by epoch."""

import io
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def plot_history(history: Sequence[Mapping[str, float]]) -> bytes:
    """Return a PNG of the rows of a metrics file."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    losses, accuracy = figure.subplots(1, 2, sharex=True)
    terms = [name for name in history[0] if name.startswith("loss_")]
    _plot(
        losses,
        "Training loss",
        history,
        {"loss": "total"} | {name: name.removeprefix("loss_") for name in terms},
    )
    losses.set_ylim(0, None)
    _plot(accuracy, "Validation", history, {"AP": "mAP50-95", "AP50": "mAP50", "AP75": "mAP75"}, scale=100)
    accuracy.set_ylim(0, 100)
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()


def _plot(
    axes: Axes, title: str, history: Sequence[Mapping[str, float]], labels: dict[str, str], scale: float = 1
) -> None:
    for name, label in labels.items():
        rows = [row for row in history if name in row]
        epochs = [row["epoch"] for row in rows]
        axes.plot(epochs, [scale * row[name] for row in rows], ".-", label=label, clip_on=False)
    axes.set(title=title, xlabel="epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
