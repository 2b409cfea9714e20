"""`Evaluation`: the AP of a model or a results file, a reason for each miss, and what to change."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anchorkit import notebook
from anchorkit.analysis.audit.audit import audit
from anchorkit.analysis.audit.outcomes import VERDICTS
from anchorkit.analysis.evaluation.change import Change
from anchorkit.analysis.evaluation.detected import Detected
from anchorkit.analysis.evaluation.findings import Finding, Subject, findings
from anchorkit.analysis.evaluation.reasons import KINDS, REASONS
from anchorkit.analysis.evaluation.scores import Scores
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath, write_atomically
from anchorkit.progress import Progress
from anchorkit.recipes.recipe import Recipe

JSON_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """Every labelled box is found at IoU 0.5 and the score threshold, or has one reason."""

    judged: Scores
    change: Change | None
    subject: Subject

    @property
    def found(self) -> int:
        return int(self.judged.found.sum())

    @property
    def undetected(self) -> dict[str, int]:
        """The count of each reason. With `found`, they make up the boxes."""
        return self._undetected(slice(None))

    @property
    def false_detections(self) -> dict[str, int]:
        """The count of each kind, at or above the threshold."""
        return {kind: int(self.judged.false(kind).sum()) for kind in KINDS}

    @property
    def findings(self) -> list[Finding]:
        """Each has a `kind`, the AP50 `at_stake`, a `text` and a `command`. The weightiest is first."""
        return self._findings[0]

    @property
    def anchors(self) -> str:
        """Whether the anchors are the trouble, in a sentence."""
        return self._findings[1]

    def table(self) -> dict[str, Any]:
        """Return columns as `pandas.DataFrame` takes them, with a row for each labelled box."""
        judged = self.judged
        dataset, detections, nearest = judged.dataset, judged.matches.detections, judged.explanation.nearest
        names = np.array([*dataset.class_names, ""], object)
        columns = {
            "image": np.array(dataset.image_names, object)[dataset.box_images],
            "class": names[dataset.labels],
            **dict(zip(("x1", "y1", "x2", "y2"), dataset.boxes.T, strict=True)),
            "outcome": judged.outcomes,
            "detected_as": names[np.append(detections.labels, -1)[nearest]],
            "score": np.append(detections.scores, np.nan)[nearest],
        }
        if judged.audit:
            columns |= {
                "input_size": judged.sizes,
                "verdict": judged.audit.verdicts,
                "cause": judged.audit.causes,
            }
        if self.change:
            columns["other_outcome"] = self.change.other.outcomes
        return columns

    def to_dict(self) -> dict[str, Any]:
        """Return the plain data that `anchorkit eval --json` prints."""
        judged, limits = self.judged, self.judged.detected.limits
        names, by_class = judged.dataset.class_names, judged.operating_by_class
        return {
            "anchorkit_eval": JSON_VERSION,
            "split": judged.detected.split,
            **judged.metrics,
            "images": len(judged.dataset),
            "max_detections": judged.detected.cap,
            **self._tally(slice(None)),
            **judged.operating._asdict(),
            "best_F1": judged.best_f1._asdict(),
            "false_detections": self.false_detections,
            "by_class": {
                name: self._tally(rows)
                | by_class[name][0]._asdict()
                | {"best_F1": by_class[name][1]._asdict()}
                for name, rows in judged.by_class.items()
            },
            "by_size": {
                name: self._tally(rows) | self._joined(rows) for name, rows in judged.by_size.items()
            },
            **self._joined(np.arange(len(judged.found))),
            "confusions": [
                {"class": names[true], "taken_for": names[taken], "count": count}
                for (true, taken), count in judged.confusions.items()
            ],
            "limits": limits
            and {"images": limits.images, "current": limits.current._asdict(), "best": limits.best._asdict()},
            "anchors": self.anchors,
            "findings": [finding._asdict() for finding in self.findings],
            "against": self.change and self.change.to_dict(),
        }

    def save_report(self, path: StrPath) -> None:
        """Write the HTML page that `--report` writes."""
        write_atomically(path, self._page(), inputs=self.judged.dataset.sources)

    def _repr_html_(self) -> str:
        return notebook.framed(self._page())

    def _page(self) -> str:
        from anchorkit.report.evaluation.page import evaluation_page

        return evaluation_page(self, "the model", "the dataset")

    @cached_property
    def _findings(self) -> tuple[list[Finding], str]:
        return findings(self.judged, self.subject)

    def _undetected(self, rows: Any) -> dict[str, int]:
        counts = np.bincount(self.judged.explanation.outcomes[rows], minlength=1 + len(REASONS))
        return dict(zip(REASONS, counts[1:].tolist(), strict=True))

    def _tally(self, rows: Any) -> dict[str, Any]:
        found = self.judged.found[rows]
        return {"boxes": len(found), "found": int(found.sum()), "undetected": self._undetected(rows)}

    def _joined(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        """Return the recall of these boxes by the audit's verdict and cause."""
        if (joined := self.judged.audit) is None:
            return {}

        def recalls(values: NDArray[np.str_], names: Any) -> dict[str, Any]:
            groups = {name: self.judged.found[rows][values == name] for name in names if name}
            return {
                name: {"boxes": len(found), "found": int(found.sum()), "recall": float(found.mean())}
                for name, found in groups.items()
                if len(found)
            }

        causes = joined.causes[rows]
        return {
            "by_verdict": recalls(joined.verdicts[rows], VERDICTS),
            "by_cause": recalls(causes, np.unique(causes).tolist()),
        }

    def __repr__(self) -> str:
        return (
            f"Evaluation(AP {self.judged.metrics['AP']:.3f}, {self.found} of {len(self.judged.found)} boxes "
            "found)"
        )


def judge(
    detected: Detected, recipe: Recipe | None, threshold: float | None, progress: Progress | None
) -> Scores:
    """`recipe` is the one that training used, if it is not a model's own."""
    if not len(detected.dataset.boxes):
        raise AnchorkitError(f"There is no box to measure AP against (split: {detected.split}).")
    joined = audit(detected.dataset, recipe, advice=False, progress=progress) if recipe else None
    if detected.recipe and not recipe:
        with suppress(AnchorkitError):  # Its assigner may be the user's own, which a run folder only names.
            joined = audit(detected.dataset, detected.recipe, advice=False, progress=progress)
    return Scores(detected, joined, threshold)
