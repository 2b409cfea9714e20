"""Puts an audit into sentences, for the terminal and the HTML report alike."""

from collections.abc import Iterator

import numpy as np

from anchorkit.analysis.audit.advice import Advice
from anchorkit.analysis.audit.causes import CAUSES
from anchorkit.analysis.audit.result import Audit, first_skipped, largest_missed
from anchorkit.analysis.audit.tiles import TileSummary
from anchorkit.data.dropped import TRAINERS
from anchorkit.data.screen import Reason
from anchorkit.geometry.coders import CoderTraits
from anchorkit.part import declared
from anchorkit.report.audit.commands import remedy_name
from anchorkit.text import counted, percent, printable

VERDICT_WORDS = {"covered": "covered", "fallback": "fallback", "missed": "unassigned"}
"""What people read for each verdict. "Missed" would be confused with a box that a model fails to detect."""

BEST_IOU = "the mean IoU of a box with its best anchor"

_ANCHORS_NAMED = 6
# Shares of the boxes.
_NEGLIGIBLE = 0.01
_MANY_UNASSIGNED = 0.05
_MANY_FALLBACKS = 0.5

# How each framework spells the maximum number of detections, and the NMS threshold.
_INFERENCE_SETTINGS = {
    "detectron2": ("TEST.DETECTIONS_PER_IMAGE={}", "NMS_THRESH_TEST={}"),
    "torchvision": ("detections_per_img={}", "nms_thresh={}"),
    "mmdet": ("max_per_img={}", "nms.iou_threshold={}"),
    "yolov5": ("--max-det {}", "--iou-thres {}"),
    "ultralytics": ("max_det={}", "iou={}"),
}
_OWN_SETTINGS = "--max-detections {}", "--nms-threshold {}"

_LABEL_PROBLEMS = {
    "duplicate-box": "it repeats the box at {}",
    "conflicting-class": "the box at {} is in the same place with another class",
    "whole-image-box": "it fills the whole image",
    "leaked-image": "it is also a training image ({}), so AP is overestimated",
}


def goes_by_centres(audit: Audit) -> bool:
    """Tell whether the recipe looks only at where the anchors' centres lie, so that IoU means nothing."""
    return audit.recipe.rule.test == "centre"


def lead(audit: Audit) -> str:
    """Return the audit's answer. Images that the trainer drops come first, since they cost the most."""
    if not audit.dropped:
        return _coverage(audit)
    return (
        f"{TRAINERS[str(audit.trainer)]} drops {counted(len(audit.dropped), 'image')} whole for "
        f"faulty labels, so it never sees {audit.dropped_boxes:,} of {counted(audit.boxes, 'box')} and "
        f"trains on {audit.boxes - audit.dropped_boxes:,}. With those corrected: {_coverage(audit)}"
    )


def _coverage(audit: Audit) -> str:
    total = audit.boxes
    if not total:
        return "There are no usable boxes to audit."
    grid = f"stride-{audit.recipe.generator.strides[0]} grid"
    if audit.covered == total:
        if goes_by_centres(audit):
            return f"Every box is large enough for the {grid}."
        return f"Every box has a well-matched anchor, at a mean IoU of {audit.mean_best_iou:.2f}."
    sentences = []
    if audit.missed:
        learner = "The RPN" if audit.recipe.box_head else "Training"  # A second stage is given the labels.
        share = percent(audit.missed, total)
        count = f"at least {audit.missed:,}" if audit.counted == "candidates" else f"{audit.missed:,}"
        sentences.append(f"{learner} never sees {count} of {counted(total, 'box')} ({share}).")
    if audit.fallback:
        share = percent(audit.fallback, total)
        subject = f"Another {share}" if audit.missed else f"{share} of the boxes"
        problem = (
            f"are too small for the {grid}" if goes_by_centres(audit) else "have only poorly matched anchors"
        )
        sentences.append(f"{subject} {problem}.")
    return " ".join(sentences)


def remarks(audit: Audit) -> Iterator[str]:
    """Yield what every reader needs beside the answer: its weight, its causes, and what would help."""
    if not audit.boxes:
        return
    if audit.tiles:
        yield from tile_remarks(audit.tiles, audit.boxes)
    yield from _importance(audit)
    yield from _dropped_boxes(audit)
    yield from _main_causes(audit)
    yield from _best_remedy(audit)
    if audit.recipe.oriented and audit.dataset.oriented_boxes is not None:
        yield "Verdicts and sizes are those of the rotated boxes, and not of the upright boxes around them."
    if audit.counted == "candidates":
        yield (
            "The audit counts candidates, which are the cells that a box may be assigned to. In training, "
            "predictions and augmentation decide among them, and can leave more boxes unassigned."
        )
    rule = audit.rule
    if rule.test == "none" and not rule.reads_predictions:
        close = int((audit.best_iou >= rule.threshold).sum())
        yield (
            f"{type(audit.recipe.assigner).__name__} has no fixed threshold, so any positive counts as "
            f"covered. Only {percent(close, audit.boxes)} of the boxes have an anchor at "
            f"IoU ≥ {rule.threshold:g}."
        )
    yield from _limits_of_points(audit)
    yield from _inference_losses(audit)


def tile_remarks(tiles: TileSummary, boxes: int) -> Iterator[str]:
    """Yield what the tiles cost, and whether the large boxes need a pass over the whole image."""
    if tiles.per_image <= 1:
        yield f"Every image fits in one tile of {tiles.size:,} px, so none is cut."
        return
    yield (
        f"Each box has the verdict of its best tile. An image has {tiles.per_image:.1f} {tiles.tiling} on "
        f"average, and takes {tiles.passes_per_image:.1f} network passes instead of one."
    )
    if tiles.never_whole:
        yield (
            f"No tile holds all of {counted(tiles.never_whole, 'box')} "
            f"({percent(tiles.never_whole, boxes)}), so one of those passes is over the whole image."
        )
    else:
        yield "Every box is whole in some tile, so no pass over the whole image is needed."


def details(audit: Audit) -> Iterator[str]:
    """Yield the background, which the report and --verbose show."""
    if not audit.boxes:
        return
    low, high = np.percentile(audit.sizes, (5, 95))
    anchor_sizes = [(anchor.width * anchor.height) ** 0.5 for anchor in audit.anchor_use]
    anchors = f"The anchors are {min(anchor_sizes):.0f} to {max(anchor_sizes):.0f} px."
    if goes_by_centres(audit):
        anchors = f"The finest cells are {audit.recipe.generator.strides[0]} px apart."
    yield f"After resizing, 90% of the boxes are {low:.0f} to {high:.0f} px in size (√area). {anchors}"
    if audit.recipe.rule.reads_predictions and not audit.rule.reads_predictions:
        yield "The model was run, so these are the positives under its current weights, without augmentation."
    by_shape = int((audit.shape_iou >= audit.rule.threshold).sum())
    if audit.rule.test == "iou" and by_shape - audit.covered >= _MANY_UNASSIGNED * audit.boxes:
        yield (
            f"By shape alone, as clustering tools count, {percent(by_shape, audit.boxes)} would seem "
            f"covered. On the real grid {percent(audit.covered, audit.boxes)} are."
        )
    if audit.sharing:
        yield (
            f"{counted(audit.sharing, 'box')} ({percent(audit.sharing, audit.boxes)}) share an anchor with "
            "another box, so that anchor has two conflicting targets."
        )


def _importance(audit: Audit) -> Iterator[str]:
    unassigned = audit.overall.share("missed")
    fallback = audit.overall.share("fallback")
    if unassigned > _MANY_UNASSIGNED:
        yield "This matters: training treats an unassigned box as background, and learns to overlook it."
    elif fallback > _MANY_FALLBACKS:
        yield "This matters: most boxes are learnt from poor matches, and such boxes are detected less often."
    elif unassigned + fallback > _NEGLIGIBLE:
        yield "This may cost recall. On a trained model, `anchorkit eval` measures how much."
    elif unassigned + fallback:
        yield "That is too few to matter."


def _dropped_boxes(audit: Audit) -> Iterator[str]:
    """Yield how many oriented boxes Ultralytics drops, which it does without a word."""
    count = int(np.isin(audit.causes, ("dropped", "loader")).sum())
    if count and audit.recipe.oriented and audit.trainer == "ultralytics":
        yield (
            f"Ultralytics drops {counted(count, 'box')} as too thin, and does not say so. "
            "--boxes FILE.csv lists every one."
        )


def _main_causes(audit: Audit) -> Iterator[str]:
    for verdict in ("missed", "fallback"):
        counts = {cause: row[verdict] for cause, row in audit.by_cause.items() if row[verdict]}
        if counts:
            cause = max(counts, key=counts.__getitem__)
            total = sum(counts.values())
            some = "all" if counts[cause] == total else f"{counts[cause]:,}"
            word = VERDICT_WORDS[verdict]
            boxes = f"{some} of the {total:,} {word} boxes" if total > 1 else f"the {word} box"
            yield f"The cause for {boxes}: {CAUSES[cause]}."


def _best_remedy(audit: Audit) -> Iterator[str]:
    if audit.advice and (best := audit.advice.best):
        now = audit.advice.current
        cost = best.anchors_per_image / now.anchors_per_image
        price = "no more anchors" if cost <= 1 else f"{cost:.1f} times the anchors"
        if best.tiles:
            price = f"{best.tiles.passes_per_image:.1f} network passes per image"
        yield (
            f"With {remedy_name(best, audit)}, the share of covered boxes rises from "
            f"{percent(now.tally.share('covered'))} to {percent(best.tally.share('covered'))}, for {price}."
        )


def _limits_of_points(audit: Audit) -> Iterator[str]:
    if audit.crowded_out:
        yield (
            f"{counted(int(audit.crowded.sum()), 'box')} lie in clusters with more boxes than cells. A cell "
            f"learns one box, so at least {audit.crowded_out:,} "
            f"({percent(audit.crowded_out, audit.boxes)} of all) get no positive."
        )
    if too_large := int(audit.too_large.sum()):
        max_distance = declared(CoderTraits, audit.recipe.coder).max_distance or 0
        widest = 2 * max_distance * max(anchor.width for anchor in audit.anchor_use)
        yield (
            f"The head cannot predict {counted(too_large, 'box')} ({percent(too_large, audit.boxes)}), since "
            f"its boxes are at most {widest:.0f} px across. A smaller input or a coarser level would help."
        )


def _inference_losses(audit: Audit) -> Iterator[str]:
    """Yield what inference loses whatever the model, with the setting that prevents it."""
    ceiling = audit.ceiling
    max_detections, nms_threshold = _INFERENCE_SETTINGS.get(str(audit.trainer), _OWN_SETTINGS)
    if audit.recipe.oriented and audit.trainer == "ultralytics":  # Its `iou` is then a ProbIoU.
        nms_threshold = "anchorkit's --nms-threshold {}, or a higher iou in Ultralytics"

    def advice(count: int, setting: str) -> str:
        if count < _NEGLIGIBLE * audit.boxes:
            return "That is too few to matter."
        return f"Validate and predict with {setting}."

    if ceiling.over_cap:
        unit = "tile" if audit.tiles else "image"
        yield (
            f"The limit is {ceiling.cap:,} detections per {unit}, so even a perfect model cannot report "
            f"{counted(ceiling.over_cap, 'box')} ({percent(ceiling.over_cap, audit.boxes)}). "
            f"{advice(ceiling.over_cap, max_detections.format(ceiling.freeing_cap))}"
        )
    if ceiling.nms_merged:
        remedy = advice(ceiling.nms_merged, nms_threshold.format(ceiling.freeing_threshold))
        if not ceiling.freeing_threshold and ceiling.nms_merged >= _NEGLIGIBLE * audit.boxes:
            remedy = "Many nearly coincide, so no threshold keeps them. Look for objects labelled twice."
        yield (
            f"NMS at IoU {ceiling.nms_threshold:g} would drop {counted(ceiling.nms_merged, 'box')} "
            f"({percent(ceiling.nms_merged, audit.boxes)}) even if all were detected. {remedy}"
        )


def verdict_meanings(audit: Audit) -> dict[str, str]:
    """Return what a box of each verdict has."""
    fallback = "only poorly matched anchors"
    if goes_by_centres(audit):
        fallback = f"{audit.counted} only in the cells around it"
    missed = "no candidate" if audit.counted == "candidates" else "no positive anchor"
    return {"covered": audit.covered_means, "fallback": fallback, "missed": missed}


def counted_means(audit: Audit) -> str:
    """Return what the count of positives or candidates means."""
    if audit.counted == "candidates":
        return "the cells that a box may be assigned to, on average"
    return "the anchors that learn a box, on average"


def glossary(audit: Audit) -> Iterator[tuple[str, str]]:
    """Yield the terms of an audit's tables, with their meanings."""
    for verdict, meaning in verdict_meanings(audit).items():
        yield VERDICT_WORDS[verdict], f"a box with {meaning}"
    if not goes_by_centres(audit):
        yield "best IoU", BEST_IOU
    yield audit.counted, counted_means(audit)


def idle_anchors(audit: Audit) -> Iterator[str]:
    """Yield a sentence for each level that has anchors which never match."""
    if not audit.boxes:
        return
    for level in audit.level_use:
        idle = [anchor for anchor in audit.anchor_use if anchor.level == level.level and not anchor.positives]
        if not level.positives:
            yield f"Level {level.name} never matches."
        elif idle:
            named = ", ".join(f"{anchor.width:.0f}×{anchor.height:.0f}" for anchor in idle[:_ANCHORS_NAMED])
            more = f" and {len(idle) - _ANCHORS_NAMED} more" if len(idle) > _ANCHORS_NAMED else ""
            yield f"These anchors of level {level.name} never match: {named}{more}."


def missed_boxes(audit: Audit, limit: int) -> Iterator[tuple[str, str]]:
    """Yield the location of each of the largest unassigned boxes, and its cause."""
    dataset = audit.dataset

    def named(row: int) -> str:
        width, height = audit.sides[row]
        return f"{dataset.class_names[dataset.labels[row]]} of {width:.1f}×{height:.1f} px"

    for row in largest_missed(audit, limit):
        cause = CAUSES[audit.causes[row]]
        if (neighbour := audit.neighbours[row]) >= 0:
            is_identical = (audit.audited_boxes[row] == audit.audited_boxes[neighbour]).all()
            other = "an identical box" if is_identical else f"the {named(neighbour)}"
            cause = f"its anchors went to {other} at {dataset.box_location(neighbour)}"
        place = f"{dataset.box_location(row)} ({dataset.image_names[dataset.box_images[row]]})"
        yield printable(place), printable(f"{named(row)}: {cause}")


def label_problems_title(audit: Audit) -> str:
    """Return a heading that counts each kind of label problem."""
    counts = audit.label_problems.counts
    return "Label problems: " + ", ".join(f"{kind} {count:,}" for kind, count in counts.items() if count)


def label_problems(audit: Audit, limit: int) -> Iterator[tuple[str, str]]:
    """Yield the location of the first label problems of each kind, and what is wrong there."""
    for problem in audit.label_problems.examples(limit):
        yield printable(problem.location), printable(_LABEL_PROBLEMS[problem.kind].format(problem.other))


def skipped_records(audit: Audit, limit: int) -> Iterator[tuple[str, str]]:
    """Yield the location and the fault of the first bad records of each kind, leaving out crowd regions."""
    for record in first_skipped(audit.dataset, limit):
        if record.reason != Reason.CROWD:
            place = f"{record.location} ({record.image})" if record.image else record.location
            yield printable(place), printable(": ".join(filter(None, [record.reason, record.detail])))


def dropped_images(audit: Audit, limit: int) -> Iterator[tuple[str, str]]:
    """Yield the faulty line in the first images that the trainer drops, and what is wrong with it."""
    for image in audit.dropped[:limit]:
        what = f"{image.detail}, which costs {counted(image.boxes, 'box')}"
        yield printable(f"{image.location} ({image.image})"), what
    if len(audit.dropped) > limit:
        yield f"{len(audit.dropped) - limit:,} more", "--json lists every one"


def skipped_summary(audit: Audit) -> str:
    """Return the count of skipped records for each reason."""
    return ", ".join(f"{reason} {count:,}" for reason, count in audit.skipped.items())


def advice_note(advice: Advice, *, every_remedy: bool) -> str:
    """Return the note under the table of remedies."""
    note = (
        f"Each change was tried on the same {counted(advice.images, 'image')}. Gain is in points of "
        "coverage, which is not mAP, and the last column is the anchors per image."
    )
    if any(remedy.sharing for remedy in (advice.current, *advice.remedies)):
        note += " Sharing counts the boxes that train an anchor together with another box."
    if every_remedy and any(remedy.recipe.rule.test == "none" for remedy in advice.remedies):
        note += (
            " ATSS and Wasserstein count any positive as covered, so their coverage is not comparable. Only "
            "training shows whether they help, as in `anchorkit fit --trial`."
        )
    return note
