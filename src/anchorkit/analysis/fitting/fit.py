"""Fitting anchors to a dataset, and auditing the result on images that the search never saw."""

from dataclasses import dataclass, replace
from pathlib import Path

from anchorkit import notebook
from anchorkit.analysis.anchor_search.search import fit_anchors
from anchorkit.analysis.audit.audit import audit_on
from anchorkit.analysis.audit.result import Audit
from anchorkit.analysis.audit.tiles import TileSummary
from anchorkit.analysis.fitting import acceptance
from anchorkit.analysis.fitting.candidates import Candidate
from anchorkit.analysis.fitting.comparison import Comparison
from anchorkit.data.splits import FittingSplit
from anchorkit.files import StrPath
from anchorkit.outputs import write_output
from anchorkit.progress import Progress
from anchorkit.recipes.recipe import Recipe
from anchorkit.tiling.plan import Tiling, same_tiles
from anchorkit.tiling.views import Views, occupied_tiles


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The recipe to use, and the evidence for it.

    Attributes:
        recipe: the given recipe with the fitted geometry, or unchanged if `kept_current`.
        before: the audit of the given recipe.
        after: the audit of `recipe`, on the same images.
        kept_current: whether the given recipe was kept, because any gain was within noise or too small.
        held_out: whether the search saw none of the audited images. It is false for a very small dataset.
        summary: the outcome, in a sentence or two.
        notes: which images were used, and other things worth knowing.
        warnings: the classes and size bands that get worse.
        candidates: under a budget, the geometries that are worth considering.
        trial: after a trial, how each candidate did in training.
        checkpoint: after a trial of an Ultralytics model, the winner's fine-tuned .pt file.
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
    checkpoint: Path | None = None

    @property
    def tiles(self) -> TileSummary | None:
        """The tiles on which to train and run `recipe`, or None for whole images."""
        return self.after.tiles

    def is_result(self, recipe: Recipe, tiling: Tiling | None) -> bool:
        """Tell whether this recipe on these tiles is what the fit chose."""
        return recipe == self.recipe and same_tiles(tiling, self.after.tiling)

    def save_report(self, path: StrPath) -> None:
        """Write the HTML page that `--report` writes."""
        write_output(path, self._page(), inputs=self.before.dataset.sources)

    def _repr_html_(self) -> str:
        return notebook.framed(self._page())

    def _page(self) -> str:
        from anchorkit.report.fit.page import fit_page

        return fit_page(self, "the dataset")

    def __repr__(self) -> str:
        return f"Fit({self.summary!r})"


def fit_on(
    images: FittingSplit,
    current: Recipe,
    tiling: Tiling | None = None,
    *,
    anchors_per_cell: int | None = None,
    scale_jitter: float = 0.0,
    seed: int = 0,
    progress: Progress | None = None,
) -> Fit:
    """Fit only the anchors, and measure them on the validation images. `ak.fit` explains the arguments."""
    fitted = fit_anchors(
        occupied_tiles(images.fitting, tiling),
        current,
        anchors_per_cell=anchors_per_cell,
        scale_jitter=scale_jitter,
        seed=seed,
        progress=progress,
    )

    before = audit_on(images.validation, current, tiling, progress=progress)
    after = audit_on(images.validation, fitted, tiling, progress=progress)
    old = acceptance.audited_coverage(before)
    new = acceptance.audited_coverage(after)
    changes = _changes(current, old, new)
    notes = [images.description]
    units = images.units
    if tiling:
        notes.append(f"The anchors were fitted and measured on {tiling}.")
    if scale_jitter:
        measured = images.validation
        if tiling:
            views = Views(images.validation, replace(tiling, whole_image=False))
            measured = views.as_dataset()
            units = units[views.objects.rows]
        old, new = (
            acceptance.jittered_coverage(measured, one, scale_jitter, seed) for one in (current, fitted)
        )
        scales = f"{1 - scale_jitter:g} to {1 + scale_jitter:g}"
        notes.append(f"The audits are at one scale. Over scales of {scales}: {_changes(current, old, new)}.")
    better = acceptance.is_better(old, new, units)

    kept = not better and fitted.generator.anchors_per_cell == current.generator.anchors_per_cell
    if kept:
        summary = f"Keep the current anchors: fitting gains too little, or only noise ({changes})."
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
        notes=(
            *notes,
            *acceptance.unneeded_anchors(occupied_tiles(images.whole, tiling), chosen, scale_jitter, seed),
        ),
        warnings=() if kept else tuple(acceptance.regressions(before, after)),
    )


def _changes(recipe: Recipe, before: acceptance.Coverage, after: acceptance.Coverage) -> str:
    return (
        f"covered {before.covered.mean():.1%} → {after.covered.mean():.1%}, "
        f"{acceptance.quality_name(recipe)} {before.quality.mean():.3f} → {after.quality.mean():.3f}"
    )
