"""Fitting: better anchors for a dataset, judged by the exact audit on images that the search never saw."""

import numbers
from dataclasses import dataclass

import numpy as np

from anchorkit import notebook
from anchorkit.analysis.audit import Audit, audit
from anchorkit.analysis.fitting import judging
from anchorkit.analysis.fitting.holdout import divide
from anchorkit.analysis.fitting.search import check_settings, fit_anchors, load_inputs
from anchorkit.analysis.models import RecipeSource
from anchorkit.analysis.outcomes import Progress
from anchorkit.data import Dataset
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath, write_atomically
from anchorkit.recipes.recipe import Recipe

__all__ = ["Fit", "fit", "fit_anchors"]


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The anchors to use, and the evidence for them.

    Attributes:
        recipe: the given recipe with the fitted anchors, or unchanged if `kept_current`.
        before, after: audits of the given recipe and of `recipe`, on the same images.
        kept_current: the search's gain was within noise, or too small to matter.
        held_out: the search saw none of the audited images. False where the dataset is too small for that.
        summary: the outcome, in a sentence or two.
        notes: which images were used, and what else is worth knowing.
        warnings: the classes and size bands that get worse.
    """

    recipe: Recipe
    before: Audit
    after: Audit
    kept_current: bool
    held_out: bool
    summary: str
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    def save_report(self, path: StrPath) -> None:
        """Write the HTML page that `--report` writes."""
        write_atomically(path, self._page(), inputs=self.before.dataset.sources)

    def _repr_html_(self) -> str:
        return notebook.framed(self._page())

    def _page(self) -> str:
        from anchorkit.report.page import fit_page

        return fit_page(self, "the dataset")

    def __repr__(self) -> str:
        return f"Fit({self.summary!r})"


def fit(
    data: Dataset | StrPath,
    recipe: RecipeSource = "retinanet",
    *,
    anchors_per_cell: int | None = None,
    scale_jitter: float = 0.0,
    held_out: float | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Fit:
    """Find anchors that cover more boxes on the recipe's real grid, and match them more closely.

    Args:
        data: a dataset, or the file or folder to read one from.
        recipe: a recipe, a preset's name, the path of a recipe file or a framework's config, or a live model.
        anchors_per_cell: a new count for every level. It is delivered even if it does no better.
        scale_jitter: training scales images by 1 − this to 1 + this.
        held_out: the share of the images that judge the result, chosen at random. By default they are the
            validation split, or else a quarter.
        seed: the same seed gives the same answer.
        progress: called now and then with a stage's name, the work done and the work in all.
    """
    check_settings(anchors_per_cell, scale_jitter, seed)
    if held_out is not None and not (isinstance(held_out, numbers.Real) and 0 < held_out < 1):
        raise AnchorkitError(f"held_out is a share of the images, above 0 and below 1, not {held_out!r}.")
    dataset, current = load_inputs(data, recipe)
    images, progress = divide(dataset, held_out, seed), progress or notebook.progress_bar()
    fitted = fit_anchors(
        images.fitting,
        current,
        anchors_per_cell=anchors_per_cell,
        scale_jitter=scale_jitter,
        seed=seed,
        progress=progress,
    )

    before, after = (audit(images.judging, one, advice=False, progress=progress) for one in (current, fitted))
    audited = old, new = judging.audited_matches(before), judging.audited_matches(after)
    notes = [images.description]
    if scale_jitter:
        old, new = (
            judging.jittered_matches(images.judging, one, scale_jitter, seed) for one in (current, fitted)
        )
        scales = f"{1 - scale_jitter:g} to {1 + scale_jitter:g}"
        notes.append(f"The audits are at one scale. Over scales of {scales}: {_changes(current, old, new)}.")
    # A handful of images would make any gain look like noise, so there each box is a trial of its own.
    better = judging.is_better(
        old, new, images.judging.box_images if images.held_out else np.arange(before.boxes)
    )

    changes = _changes(current, *audited)
    kept = not better and fitted.generator.anchors_per_cell == current.generator.anchors_per_cell
    if kept:
        summary = f"Keep the current anchors: what fitting gains is within noise or negligible ({changes})."
    elif better:
        summary = f"The fitted anchors are better: {changes}."
    else:
        summary = f"With {anchors_per_cell} a cell, fitted anchors do not beat the current ones: {changes}."
    chosen = current if kept else fitted
    return Fit(
        recipe=chosen,
        before=before,
        after=before if kept else after,
        kept_current=kept,
        held_out=images.held_out,
        summary=summary,
        notes=(*notes, *judging.spare_anchors(dataset, chosen, scale_jitter, seed)),
        warnings=() if kept else tuple(judging.losers(before, *audited)),
    )


def _changes(recipe: Recipe, before: judging.Matches, after: judging.Matches) -> str:
    return (
        f"covered {before.covered.mean():.1%} → {after.covered.mean():.1%}, "
        f"{judging.quality_name(recipe)} {before.quality.mean():.3f} → {after.quality.mean():.3f}"
    )
