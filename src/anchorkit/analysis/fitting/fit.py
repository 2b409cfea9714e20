"""Fitting: better anchors for a dataset, judged by the exact audit on images that the search never saw."""

from dataclasses import dataclass

from anchorkit import notebook
from anchorkit.analysis.anchor_search.search import fit_anchors
from anchorkit.analysis.audit.audit import Audit, audit
from anchorkit.analysis.fitting import acceptance as judging
from anchorkit.analysis.fitting.candidates import Candidate
from anchorkit.analysis.fitting.comparison import Comparison
from anchorkit.analysis.fitting.holdout import Division
from anchorkit.files import StrPath, write_atomically
from anchorkit.progress import Progress
from anchorkit.recipes.recipe import Recipe


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The recipe to use, and the evidence for it.

    Attributes:
        recipe: the given recipe with the fitted geometry, or unchanged if `kept_current`.
        before, after: audits of the given recipe and of `recipe`, on the same images.
        kept_current: the search's gain was within noise, or too small to matter.
        held_out: the search saw none of the audited images. False where the dataset is too small for that.
        summary: the outcome, in a sentence or two.
        notes: which images were used, and what else is worth knowing.
        warnings: the classes and size bands that get worse.
        candidates: under a budget, the geometries that are worth having.
        trial: after a trial, how each fared in training.
    """

    recipe: Recipe
    before: Audit
    after: Audit
    kept_current: bool
    held_out: bool
    summary: str
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    candidates: tuple[Candidate, ...] = ()
    trial: Comparison | None = None

    def save_report(self, path: StrPath) -> None:
        """Write the HTML page that `--report` writes."""
        write_atomically(path, self._page(), inputs=self.before.dataset.sources)

    def _repr_html_(self) -> str:
        return notebook.framed(self._page())

    def _page(self) -> str:
        from anchorkit.report.fit.page import fit_page

        return fit_page(self, "the dataset")

    def __repr__(self) -> str:
        return f"Fit({self.summary!r})"


def fit_on(
    images: Division,
    current: Recipe,
    *,
    anchors_per_cell: int | None = None,
    scale_jitter: float = 0.0,
    seed: int = 0,
    progress: Progress | None = None,
) -> Fit:
    """Fit the anchors alone to some images, and judge them on the others. `ak.fit` explains the arguments."""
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
    better = judging.is_better(old, new, images.units)

    changes = _changes(current, *audited)
    kept = not better and fitted.generator.anchors_per_cell == current.generator.anchors_per_cell
    if kept:
        summary = f"Keep the current anchors: what fitting gains is within noise or negligible ({changes})."
    elif better:
        summary = f"The fitted anchors are better: {changes}."
    else:
        summary = f"With {anchors_per_cell} per cell, fitted anchors do not beat the current ones: {changes}."
    chosen = current if kept else fitted
    return Fit(
        recipe=chosen,
        before=before,
        after=before if kept else after,
        kept_current=kept,
        held_out=images.held_out,
        summary=summary,
        notes=(*notes, *judging.spare_anchors(images.whole, chosen, scale_jitter, seed)),
        warnings=() if kept else (*judging.losers(before, *audited), *judging.more_sharing(before, after)),
    )


def _changes(recipe: Recipe, before: judging.Matches, after: judging.Matches) -> str:
    return (
        f"covered {before.covered.mean():.1%} → {after.covered.mean():.1%}, "
        f"{judging.quality_name(recipe)} {before.quality.mean():.3f} → {after.quality.mean():.3f}"
    )
