"""The sentences that open an evaluation, in the terminal, in the report and in `print`."""

from collections.abc import Iterator

from anchorkit.analysis.evaluation.evaluation import Evaluation
from anchorkit.analysis.evaluation.findings import Finding
from anchorkit.report.evaluation.commands import closing_step, findings_to_show
from anchorkit.text import ap_points, counted, option, percent, printable

GAINS_NOTE = (
    'Gains are in mAP50. "Measured" is what the command gives. "At most" is an upper bound, reached only if '
    "every such error disappeared. Gains do not add up. Errors that the anchors or the grid explain are left "
    "out of the other reasons' counts."
)
_FILTERED_CONFIDENCE = 0.1  # Detections for AP usually go down to 0.001 or 0.05.
_ENOUGH_TO_TELL = 20  # detections


def headline(evaluation: Evaluation) -> str:
    """Return the mAP, and the images that it was measured on."""
    metrics, images = evaluation.metrics, evaluation.images
    where = counted(len(evaluation.scores.dataset), "held-out image" if images.left_out else "image")
    if evaluation.split != "all":
        where += f" of the {evaluation.split} split"
    if images.trained_on:
        where += f", {images.trained_on:,} of which the model was trained on"
    elif evaluation.split in ("all", "train", "trainval") and not evaluation.request.knows_training_images:
        where += ", which may include the model's training images"
    return f"mAP50-95 is {ap_points(metrics['AP'])} and mAP50 is {ap_points(metrics['AP50'])}, on {where}."


def remarks(evaluation: Evaluation) -> Iterator[str]:
    """Yield the result at the confidence threshold, and what a reader must know to interpret the mAP."""
    scores = evaluation.scores
    boxes = len(scores.found)
    false = counted(sum(evaluation.false_detections.values()), "false positive")
    threshold = f"{scores.operating.score_threshold:g}"
    if scores.given_threshold is None:
        threshold += " (best F1)"
    yield (
        f"At a confidence of {threshold}, it detects {evaluation.found:,} of {counted(boxes, 'box')} "
        f"({percent(evaluation.found, boxes)}), with {false}."
    )
    if scores.oriented:
        yield (
            "The boxes are oriented, and AP goes by their true IoU. By ProbIoU, as Ultralytics' validator "
            f"scores them, mAP50-95 is {ap_points(scores.metrics['AP_probiou'])} and mAP50 is "
            f"{ap_points(scores.metrics['AP50_probiou'])}."
        )
    if evaluation.enclosing_notice:
        yield evaluation.enclosing_notice
    scope = "image" if scores.source.recipe else "image and class"
    yield f"AP counts up to {counted(scores.source.cap, 'detection')} per {scope}."
    if tiles := evaluation.tiles:
        whole = " and the whole image" if tiles.whole_image else ""
        yield f"The model ran on {tiles.tiling}{whole}, in {tiles.passes_per_image:.1f} passes per image."
    if scores.source.deployed is not None:
        yield "The errors count only the best class of each predicted box, as in use. AP counts all of them."
    if evaluation.images.description:
        yield evaluation.images.description
    confidences = scores.source.detections.scores
    is_filtered = len(confidences) >= _ENOUGH_TO_TELL and confidences.min() >= _FILTERED_CONFIDENCE
    if is_filtered and not scores.source.recipe and evaluation.undetected["nothing"]:
        yield (
            f"No detection has a confidence below {confidences.min():.2f}. If weaker ones were filtered out "
            "when these were made, AP is underestimated."
        )
    if evaluation.request.trainer == "ultralytics":
        split = f"scores val ({option('split', 'val')}), " if evaluation.split == "test" else ""
        rest = ", does not clip boxes, and integrates the curve in another way than COCO"
        if scores.oriented:
            rest = ", and suppresses duplicates by ProbIoU"
        yield f"Ultralytics prints a different mAP: its validator {split}pads images differently{rest}."


def findings_title(evaluation: Evaluation) -> str:
    """Return the heading above the findings."""
    return "What to change" if evaluation.findings else "No error is common enough to act on"


def gain(finding: Finding) -> str:
    """Return a finding's gain in mAP50, marked as measured or as an upper bound."""
    if finding.measured is None:
        return f"at most {ap_points(finding.at_stake, signed=True)}"
    return f"measured {ap_points(finding.measured, signed=True)}" if finding.measured else "better F1"


def summary_text(evaluation: Evaluation) -> str:
    """Return the headline and the findings as plain text."""
    lines = [headline(evaluation), *remarks(evaluation)]
    if evaluation.change:
        lines.append(evaluation.change.verdict)
    lines += ["", findings_title(evaluation)]
    for finding in findings_to_show(evaluation):
        lines.append(f"- {gain(finding)}: {finding.text}")
        if finding.command:
            lines.append(f"    {finding.command}")
    if evaluation.findings:
        lines.append(GAINS_NOTE)
    if evaluation.scores.audit:
        lines.append(evaluation.anchors)
    if step := closing_step(evaluation):
        lines += [step.purpose, f"    {step.command}"]
    return "\n".join(map(printable, lines))
