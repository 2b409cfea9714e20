"""`Evaluation`: the AP of a model or a results file, a reason for each error, and what to change."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from anchorkit import notebook
from anchorkit.analysis.evaluation.change import Change
from anchorkit.analysis.evaluation.findings import Diagnosis, Finding, diagnose
from anchorkit.analysis.evaluation.matching import IGNORED
from anchorkit.analysis.evaluation.reasons import KINDS, OUTCOMES, REASONS
from anchorkit.analysis.evaluation.request import EvaluationRequest
from anchorkit.analysis.evaluation.scores import Scores
from anchorkit.data.splits import EvaluationImages
from anchorkit.files import StrPath
from anchorkit.outputs import write_output
from anchorkit.text import ap_points

if TYPE_CHECKING:
    from anchorkit.analysis.audit.tiles import TileSummary
    from anchorkit.analysis.label_errors.suspects import Suspects

JSON_VERSION = 1
ORIENTED_COLUMNS = "cx", "cy", "width", "height", "angle"
_NEGLIGIBLE_AP = 0.001


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The result of `evaluate`. Printing it shows the mAP and the findings.

    Every ground-truth box is either found, at IoU 0.5 and the confidence threshold, or undetected for one
    reason.

    Attributes:
        enclosing_notice: the sentence that says whose angles were left out, and why; or "".
    """

    scores: Scores
    change: Change | None
    split: str
    images: EvaluationImages
    request: EvaluationRequest
    enclosing_notice: str = ""

    @property
    def metrics(self) -> dict[str, Any]:
        """COCO's figures from 0 to 1: "AP", "AP50", "AP75", AP by size, "AR" and "per_class".

        Oriented boxes add "AP_probiou" and "AP50_probiou", which Ultralytics' validator would give them.
        """
        return self.scores.metrics

    @cached_property
    def tiles(self) -> "TileSummary | None":
        """The tiles that the model ran on and their cost, or None for whole images."""
        tiling = self.scores.source.tiling
        if tiling is None:
            return None
        from anchorkit.analysis.audit.tiles import TileSummary  # The audit imports torch.

        return TileSummary.of(self.scores.dataset, tiling)

    @property
    def found(self) -> int:
        """The number of boxes that are detected."""
        return int(self.scores.found.sum())

    @property
    def undetected(self) -> dict[str, int]:
        """The number of undetected boxes for each reason. With `found`, they add up to all the boxes."""
        return self._undetected(slice(None))

    @property
    def false_detections(self) -> dict[str, int]:
        """The number of false positives of each kind, at or above the confidence threshold."""
        return {kind: int(self.scores.false_positives(kind).sum()) for kind in self._possible(KINDS)}

    @cached_property
    def findings(self) -> list[Finding]:
        """What to change, with the most mAP50 at stake first."""
        from anchorkit.report.evaluation.commands import findings_with_commands

        return findings_with_commands(self)

    @cached_property
    def diagnosis(self) -> Diagnosis:
        """The findings as data, without their commands."""
        return diagnose(self.scores)

    @property
    def anchors(self) -> str:
        """A sentence on whether the anchors cause errors. It is "" for a model that has no recipe."""
        if self.request.is_results and self.scores.audit is None:
            return "The anchors were not checked, because the model's recipe was not given."
        return self.diagnosis.anchors

    @cached_property
    def suspects(self) -> "Suspects":
        """The likely errors in the labels, the most likely first."""
        from anchorkit.analysis.label_errors.suspects import find_suspects  # SciPy is slow to import.

        scores = self.scores
        # A detection on a difficult box would look like a missing label.
        rows = np.flatnonzero(scores.matched.states_at_50 != IGNORED)
        suspects = find_suspects(scores.dataset, scores.detections[rows])
        return replace(suspects, detections=np.append(rows, -1)[suspects.detections])

    def table(self) -> dict[str, Any]:
        """Return columns as `pandas.DataFrame` takes them, with a row for each ground-truth box."""
        scores = self.scores
        dataset, nearest = scores.dataset, scores.explanation.nearest
        names = np.array([*dataset.class_names, ""], object)
        columns = {
            "image": np.array(dataset.image_names, object)[dataset.box_images],
            "class": names[dataset.labels],
            **dict(zip(("x1", "y1", "x2", "y2"), dataset.boxes.T, strict=True)),
            **dict(zip(ORIENTED_COLUMNS, scores.labelled_boxes.T, strict=True) if scores.oriented else ()),
            "outcome": scores.outcomes,
            "detected_as": names[np.append(scores.detections.labels, -1)[nearest]],
            "score": np.append(scores.detections.scores, np.nan)[nearest],
        }
        if scores.audit:
            columns["input_size"] = scores.sizes
            columns["verdict"] = scores.audit.verdicts
            columns["cause"] = scores.audit.causes
        if self.change:
            columns["other_outcome"] = self.change.other.outcomes
        return columns

    def to_dict(self) -> dict[str, Any]:
        """Return the plain data that `anchorkit eval --json` prints."""
        scores = self.scores
        names = scores.dataset.class_names
        return {
            "anchorkit_eval": JSON_VERSION,
            "split": self.split,
            "oriented": scores.oriented,
            **scores.metrics,
            "images": len(scores.dataset),
            "left_out": self.images.left_out,
            "trained_on": self.images.trained_on,
            "max_detections": scores.source.cap,
            "tiles": self.tiles and asdict(self.tiles),
            **self._tally(slice(None)),
            **scores.operating._asdict(),
            "best_F1": scores.best_f1._asdict(),
            "false_detections": self.false_detections,
            "by_class": {
                name: {**self._tally(scores.by_class[name]), **point._asdict(), "best_F1": best._asdict()}
                for name, (point, best) in scores.operating_by_class.items()
            },
            "by_size": {
                name: self._tally(rows) | self._by_audit(rows) for name, rows in scores.by_size.items()
            },
            **self._by_audit(np.arange(len(scores.found))),
            "confusions": [
                {"class": names[true], "taken_for": names[detected], "count": count}
                for (true, detected), count in scores.confusions.items()
            ],
            "limits": self._limits(),
            "anchors": self.anchors,
            "findings": [finding._asdict() for finding in self.findings],
            "against": self.change and self.change.to_dict(),
        }

    def save_report(self, path: StrPath) -> None:
        """Write the HTML report, as `anchorkit eval --report` does."""
        inputs = filter(None, [self.request.source, self.request.against, *self.scores.dataset.sources])
        write_output(path, self._page(), inputs=inputs)

    def __repr__(self) -> str:
        boxes = len(self.scores.found)
        return f"Evaluation(mAP50-95 {ap_points(self.metrics['AP'])}, {self.found} of {boxes} boxes found)"

    def __str__(self) -> str:
        from anchorkit.report.evaluation.summary import summary_text

        return summary_text(self)

    def _repr_html_(self) -> str:
        return notebook.framed(self._page())

    def _page(self) -> str:
        from anchorkit.report.evaluation.page import evaluation_page

        return evaluation_page(self)

    def _undetected(self, rows: Any) -> dict[str, int]:
        counts = np.bincount(self.scores.explanation.outcomes[rows], minlength=len(OUTCOMES))
        return {reason: int(counts[OUTCOMES.index(reason)]) for reason in self._possible(REASONS)}

    def _possible(self, errors: Iterable[str]) -> list[str]:
        return [name for name in errors if self.scores.oriented or name != "wrong-angle"]

    def _tally(self, rows: Any) -> dict[str, Any]:
        found = self.scores.found[rows]
        return {"boxes": len(found), "found": int(found.sum()), "undetected": self._undetected(rows)}

    def _by_audit(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        """Return the recall of these boxes by the audit's verdict and cause, if there is an audit."""
        audit = self.scores.audit
        if audit is None:
            return {}
        from anchorkit.analysis.audit.outcomes import VERDICTS

        def recalls(values: NDArray[np.str_], names: Any) -> dict[str, Any]:
            groups = {name: self.scores.found[rows][values == name] for name in names if name}
            return {
                name: {"boxes": len(found), "found": int(found.sum()), "recall": float(found.mean())}
                for name, found in groups.items()
                if len(found)
            }

        causes = audit.causes[rows]
        return {
            "by_verdict": recalls(audit.verdicts[rows], VERDICTS),
            "by_cause": recalls(causes, np.unique(causes).tolist()),
        }

    def _limits(self) -> dict[str, Any] | None:
        """Return the NMS threshold and the cap in use, and the best of those tried, each with its AP."""
        sweep = self.scores.source.sweep
        if sweep is None:
            return None
        current = {
            "nms_threshold": sweep.nms_threshold,
            "max_detections": self.scores.source.cap,
            "AP": sweep.current.AP,
        }
        tried = [
            current | {setting.name: setting.value, "AP": result.AP}
            for setting, result in sweep.tried.items()
            if setting.name in current and result.AP > sweep.current.AP + _NEGLIGIBLE_AP
        ]
        best = max(tried, key=lambda limits: limits["AP"] or 0, default=current)
        return {"images": sweep.images, "current": current, "best": best}
