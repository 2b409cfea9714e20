"""An audit in sentences, for the terminal and the page alike."""

from collections.abc import Iterator

import numpy as np

from anchorkit.analysis.audit.advice import Advice
from anchorkit.analysis.audit.audit import Audit, first_skipped, largest_missed
from anchorkit.analysis.audit.causes import CAUSES
from anchorkit.analysis.fitting.fit import Fit
from anchorkit.data.dropped import TRAINERS
from anchorkit.data.screen import Reason
from anchorkit.recipes.recipe import Recipe
from anchorkit.text import counted, percent, printable

_ANCHORS_NAMED = 6
_NEGLIGIBLE, _MANY_MISSED, _MANY_FALLBACKS = 0.01, 0.05, 0.5  # shares of the boxes

# What each framework calls the cap and the NMS threshold.
_LIMIT_NAMES = {
    "detectron2": ("Detectron2", "TEST.DETECTIONS_PER_IMAGE", "NMS_THRESH_TEST"),
    "torchvision": ("torchvision", "detections_per_img", "nms_thresh"),
    "mmdet": ("MMDetection", "max_per_img", "nms.iou_threshold"),
    "yolov5": ("YOLOv5", "--max-det", "--iou-thres"),
    "ultralytics": ("Ultralytics", "max_det", "iou"),
}

BEST_IOU = "each box's overlap with its closest anchor, from 0 to 1, on average"


def goes_by_centres(audit: Audit) -> bool:
    """Tell whether the recipe looks only at where the anchors' centres lie, so that IoU means nothing."""
    return audit.recipe.rule.test == "centre"


def lead(audit: Audit) -> str:
    """Return the finding in one sentence, after another if the trainer drops images."""
    if not audit.dropped:
        return _coverage(audit)
    return (
        f"{TRAINERS[str(audit.recipe.framework)]} drops {counted(len(audit.dropped), 'image')} whole for "
        f"faulty labels, so it never sees {audit.dropped_boxes:,} of {counted(audit.boxes, 'box')} and "
        f"trains on {audit.boxes - audit.dropped_boxes:,}. With those corrected: {_coverage(audit)}"
    )


def _coverage(audit: Audit) -> str:
    total = audit.boxes
    if not total:
        return "There are no usable boxes to audit."
    by_centres = goes_by_centres(audit)
    if audit.covered == total and by_centres:
        return "Every box holds the centre of a cell that may learn it."
    if audit.covered == total:
        return f"Every box is covered, at a mean best IoU of {audit.mean_best_iou:.2f}."
    unseen = f"never sees {audit.missed:,} of {counted(total, 'box')} ({percent(audit.missed, total)})"
    means = "cells whose centres lie outside them" if by_centres else "a fallback anchor"
    weak = f"{percent(audit.fallback, total)} only through {means}"
    learner = "The RPN" if audit.recipe.box_head else "Training"  # A second stage is given the true boxes.
    if audit.counted == "candidates" and not audit.missed:
        return f"Every box has candidates, but {percent(audit.fallback, total)} hold no cell centre."
    if audit.missed and audit.fallback:
        return f"{learner} {unseen}, and sees another {weak}."
    return f"{learner} {unseen}." if audit.missed else f"{learner} sees every box, but {weak}."


def fit_lead(fit: Fit) -> str:
    """Return a fit's outcome in one sentence."""
    before, after = (audit.overall.share("covered") for audit in (fit.before, fit.after))
    if fit.candidates or after - before < 0.01:
        return fit.summary
    boxes = "the boxes in held-out images" if fit.held_out else "the boxes that they were fitted to"
    return f"Fitted anchors cover {percent(after)} of {boxes}, up from {percent(before)}."


def remarks(audit: Audit) -> Iterator[str]:
    """Yield what must be read beside the verdicts."""
    if not audit.boxes:
        return
    rule = audit.rule
    yield from _weight(audit)
    for verdict in ("missed", "fallback"):
        counts = {cause: row[verdict] for cause, row in audit.by_cause.items() if row[verdict]}
        if counts:
            cause = max(counts, key=counts.__getitem__)
            total = sum(counts.values())
            some = "all" if counts[cause] == total else f"{counts[cause]:,}"
            boxes = f"{some} of the {total:,} {verdict} boxes" if total > 1 else f"the {verdict} box"
            yield f"For {boxes}, the cause is: {CAUSES[cause]}."
    low, high = np.percentile(audit.sizes, (5, 95))
    anchor_sizes = [(anchor.width * anchor.height) ** 0.5 for anchor in audit.anchor_use]
    yield f"After the resize, nine boxes in ten are {low:.0f} to {high:.0f} px in size (√area). " + (
        f"The finest cells are {audit.recipe.generator.strides[0]} px apart."
        if goes_by_centres(audit)
        else f"The anchors are {min(anchor_sizes):.0f} to {max(anchor_sizes):.0f} px."
    )
    yield from _limits_of_points(audit)
    if rule.test == "none" and not rule.reads_predictions:
        close = int((audit.best_iou >= rule.threshold).sum())
        yield (
            f"{type(audit.recipe.assigner).__name__} has no fixed threshold, so any positive counts as "
            f"cover. Judge it by the matches: {percent(close, audit.boxes)} of the boxes have an anchor at "
            f"IoU ≥ {rule.threshold:g}."
        )
    by_shape = int((audit.shape_iou >= rule.threshold).sum())
    if rule.test == "iou" and by_shape - audit.covered >= 0.05 * audit.boxes:
        yield (
            f"By shape alone, as clustering tools count, {percent(by_shape, audit.boxes)} would seem "
            f"covered. On the real grid {percent(audit.covered, audit.boxes)} are."
        )
    if audit.sharing:
        yield (
            f"{counted(audit.sharing, 'box')} ({percent(audit.sharing, audit.boxes)}) share an anchor with "
            "another box, which pulls that anchor's outputs two ways."
        )
    yield from _ceiling(audit)
    if audit.advice:
        yield from _best_remedy(audit.advice)


def _weight(audit: Audit) -> Iterator[str]:
    """Say whether the verdicts matter."""
    missed, fallback = audit.overall.share("missed"), audit.overall.share("fallback")
    if missed > _MANY_MISSED:
        yield "This matters: training takes a missed box for background, and so learns to overlook its like."
    elif fallback > _MANY_FALLBACKS:
        yield "This matters: most boxes are learnt from poor matches, and such boxes are found less often."
    elif missed + fallback > _NEGLIGIBLE:
        yield "That may cost a little. After training, `anchorkit eval` tells whether these boxes go unfound."
    elif missed + fallback:
        yield "That is too few to matter."


def _ceiling(audit: Audit) -> Iterator[str]:
    """Yield what inference loses whatever the model, and the settings that free it."""
    ceiling, names = audit.ceiling, _LIMIT_NAMES.get(str(audit.recipe.framework))

    def advice(count: int, option: str, which: int) -> str:
        if count < _NEGLIGIBLE * audit.boxes:
            return "That is too few to matter."
        theirs = f" ({names[which]} in {names[0]})" if names else ""
        return f"Give eval and predict {option}{theirs}."

    if ceiling.over_cap:
        yield (
            f"An image may give {ceiling.cap:,} detections, so even a perfect model cannot report "
            f"{counted(ceiling.over_cap, 'box')} ({percent(ceiling.over_cap, audit.boxes)}). "
        ) + advice(ceiling.over_cap, f"--max-detections {ceiling.freeing_cap}", 1)
    if ceiling.nms_merged:
        yield (
            f"NMS, which removes detections that overlap by an IoU above {ceiling.nms_threshold:g}, would "
            f"drop {counted(ceiling.nms_merged, 'box')} ({percent(ceiling.nms_merged, audit.boxes)}) even if "
            "all were found. "
        ) + (
            advice(ceiling.nms_merged, f"--nms-threshold {ceiling.freeing_threshold}", 2)
            if ceiling.freeing_threshold or ceiling.nms_merged < _NEGLIGIBLE * audit.boxes
            else "Many nearly coincide, so no --nms-threshold frees them: look for objects labelled twice."
        )


def _limits_of_points(audit: Audit) -> Iterator[str]:
    if audit.counted == "candidates":
        yield (
            "The counts are of candidates: the cells that a box may take. In training, the network's "
            "predictions pick its positives from them, so it has fewer, and may have none."
        )
    elif audit.recipe.rule.reads_predictions:
        yield (
            "The model was run, so these are the positives that its present weights pick, without "
            "augmentation. They change as it trains."
        )
    if audit.crowded_out:
        yield (
            f"{counted(int(audit.crowded.sum()), 'box')} lie in clusters with more boxes than candidates. A "
            f"cell learns one box, so at least {audit.crowded_out:,} "
            f"({percent(audit.crowded_out, audit.boxes)} of all) get no positive, whatever the network "
            f"predicts."
        )
    if too_large := int(audit.too_large.sum()):
        reach = getattr(audit.recipe.coder, "max_distance", 0) * max(
            anchor.width for anchor in audit.anchor_use
        )
        yield (
            f"Too large for the bins: {counted(too_large, 'box')} ({percent(too_large, audit.boxes)}). A "
            f"predicted box is at most {2 * reach:.0f} px across. A smaller input, a coarser level or more "
            f"bins would help."
        )


def _best_remedy(advice: Advice) -> Iterator[str]:
    """Yield a sentence on the cheapest of the changes that cover about the most, if it gains a point."""
    now = advice.current
    options = [now, *(remedy for remedy in advice.remedies if remedy.is_comparable_to(now))]
    most = max(option.tally.covered for option in options)
    nearly = most - 0.1 * (most - now.tally.covered)
    best = min((o for o in options if o.tally.covered >= nearly), key=lambda option: option.anchors_per_image)
    before, after = now.tally.share("covered"), best.tally.share("covered")
    if after - before >= 0.01:
        cost = best.anchors_per_image / now.anchors_per_image
        price = "no more anchors" if cost <= 1 else f"{cost:.1f} times the anchors"
        yield (
            f"With {best.change}, coverage of a sample rises from {percent(before)} to {percent(after)}, "
            f"for {price}."
        )


def verdict_meanings(audit: Audit) -> dict[str, str]:
    fallback = "only a poor anchor, which is used for want of a good one"
    if goes_by_centres(audit):
        fallback = f"{audit.counted} only in the cells around it"
    missed = "no candidate" if audit.counted == "candidates" else "no anchor that learns it"
    return {"covered": audit.covered_means, "fallback": fallback, "missed": missed}


def counted_means(audit: Audit) -> str:
    if audit.counted == "candidates":
        return "the cells that may learn a box, on average"
    return "the anchors that learn a box, on average"


def glossary(audit: Audit) -> Iterator[tuple[str, str]]:
    """Yield the terms of an audit's tables, with their meanings."""
    yield from ((verdict, f"a box with {meaning}") for verdict, meaning in verdict_meanings(audit).items())
    if not goes_by_centres(audit):
        yield "best IoU", BEST_IOU
    yield audit.counted, counted_means(audit)


def idle_anchors(audit: Audit) -> Iterator[str]:
    """Yield a sentence for each level that has anchors which never match."""
    for level in audit.level_use if audit.boxes else ():
        idle = [a for a in audit.anchor_use if a.level == level.level and not a.positives]
        if not level.positives:
            yield f"Level {level.name} never matches."
        elif idle:
            named = ", ".join(f"{anchor.width:.0f}×{anchor.height:.0f}" for anchor in idle[:_ANCHORS_NAMED])
            more = f" and {len(idle) - _ANCHORS_NAMED} more" if len(idle) > _ANCHORS_NAMED else ""
            yield f"Never matched on level {level.name}: {named}{more}."


def missed_boxes(audit: Audit, limit: int) -> Iterator[tuple[str, str]]:
    """Yield the place of each of the largest missed boxes, and what happened to it."""
    dataset = audit.dataset

    def named(row: int) -> str:
        width, height = audit.sides[row]
        return f"{dataset.class_names[dataset.labels[row]]} of {width:.1f}×{height:.1f} px"

    for row in largest_missed(audit, limit):
        cause, neighbour = CAUSES[audit.causes[row]], audit.neighbours[row]
        if neighbour >= 0:
            twin = (dataset.boxes[row] == dataset.boxes[neighbour]).all()
            taker = "an identical box" if twin else f"the {named(neighbour)}"
            cause = f"its anchors went to {taker} at {dataset.box_location(neighbour)}"
        place = f"{dataset.box_location(row)} ({dataset.image_names[dataset.box_images[row]]})"
        yield printable(place), printable(f"{named(row)}: {cause}")


def skipped_records(audit: Audit, limit: int) -> Iterator[tuple[str, str]]:
    """Yield the place and the fault of the first bad records of each kind. A crowd region is no fault."""
    for record in first_skipped(audit.dataset, limit):
        if record.reason != Reason.CROWD:
            place = f"{record.location} ({record.image})" if record.image else record.location
            yield printable(place), printable(": ".join(filter(None, [record.reason, record.detail])))


def dropped_images(audit: Audit, limit: int) -> Iterator[tuple[str, str]]:
    """Yield the line at fault in the first images that the trainer drops, and what is wrong with it."""
    for image in audit.dropped[:limit]:
        what = f"{image.detail}, which costs {counted(image.boxes, 'box')}"
        yield printable(f"{image.location} ({image.image})"), what
    if len(audit.dropped) > limit:
        yield f"{len(audit.dropped) - limit:,} more", "--json lists every one"


def skipped_summary(audit: Audit) -> str:
    return ", ".join(f"{reason} {count:,}" for reason, count in audit.skipped.items())


def advice_note(advice: Advice) -> str:
    note = (
        f"Add an option to `anchorkit train`. Each was tried on the same {counted(advice.images, 'image')}: "
        "gain is in points of coverage, and the last column is the anchors per image."
    )
    if any(remedy.sharing for remedy in (advice.current, *advice.remedies)):
        note += " Sharing counts the boxes that train an anchor together with another box."
    if any(remedy.recipe.rule.test == "none" for remedy in advice.remedies):
        note += (
            " ATSS and Wasserstein count any positive as cover, but bring no anchor nearer to a box. "
            "They help on some data and harm on other: `anchorkit fit --trial` finds out by training."
        )
    return note


def resize_rule(recipe: Recipe) -> str:
    return getattr(recipe.resize, "description", "input {} × {}".format(*recipe.resize.input_size))
