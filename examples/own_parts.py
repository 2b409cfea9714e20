"""An assigner, a coder and a criterion of your own, from public names alone.

    python examples/own_parts.py [DATA]

They work in `loss` and in `audit` and, given a dataset with images, in `train`.
"""

import sys
from dataclasses import dataclass

import torch
from torch.nn import functional

import anchorkit as ak


@dataclass(frozen=True)
class BestOverlapAssigner:
    """Among the anchors near its centre, a box takes the few whose predicted boxes overlap it most."""

    picks: int = 4

    # So the audit, which has no network, counts `candidates`.
    rule = ak.MatchRule("centre", reads_predictions=True)

    def candidates(self, anchors, targets):
        return ak.Windows.of_centres(anchors, targets, inside=False, radius=1.5)

    @torch.no_grad()
    def assign(self, anchors, targets, predictions, coder):
        images, indices, boxes = self.candidates(anchors, targets).pairs(anchors, targets)
        predicted = coder.decode(predictions.delta_rows(images, indices), anchors.take(indices))
        iou = ak.box_iou(predicted, targets.boxes[boxes], aligned=True)

        matched = torch.full((targets.batch_size, len(anchors)), -1, device=anchors.device)
        quality = torch.zeros(matched.shape, device=anchors.device)
        for box in boxes.unique():  # A later box takes a contested anchor.
            own = (boxes == box).nonzero()[:, 0]
            best = own[iou[own].argsort(descending=True)[: self.picks]]
            matched[images[best], indices[best]] = box - targets.offsets[images[best]]
            quality[images[best], indices[best]] = iou[best]
        return ak.Assignment(matched, quality=quality)


@dataclass(frozen=True)
class RootCoder:
    """The centre's shift in strides, and the square root of each side in strides."""

    initial_deltas = 0.0, 0.0, 1.5, 1.5

    def encode(self, boxes, anchors):
        centres, sides = ak.convert_boxes(boxes, "xyxy", "cxcywh").split(2, dim=-1)
        shift = centres - ak.convert_boxes(anchors.boxes, "xyxy", "cxcywh")[..., :2]
        return torch.cat([shift / anchors.strides, (sides / anchors.strides).sqrt()], dim=-1)

    def decode(self, deltas, anchors):
        centres = (
            ak.convert_boxes(anchors.boxes, "xyxy", "cxcywh")[..., :2] + deltas[..., :2] * anchors.strides
        )
        sides = deltas[..., 2:].square() * anchors.strides
        return ak.convert_boxes(torch.cat([centres, sides], dim=-1), "cxcywh", "xyxy")


@dataclass(frozen=True)
class QualityFocalLoss:
    """Each class logit learns its match's quality, weighted by its squared error (Li et al., 2020)."""

    box_weight: float = 2.0

    def head(self, num_classes):
        return ak.HeadSpec(logits=num_classes)

    def compute(self, step):
        logits, positives = step.predictions.logits.float(), step.positives()
        places = positives.pairs.images, positives.pairs.anchors, positives.labels
        wanted = torch.zeros_like(logits).index_put(places, positives.quality, accumulate=True)
        entropy = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        counted = (step.assignment.matched != -2)[..., None]
        count = positives.used.sum().clamp(min=1)
        return {
            "cls": (entropy * (logits.sigmoid() - wanted).square() * counted).sum() / count,
            "box": self.box_weight * (step.box_losses(positives) * positives.used).sum() / count,
        }


recipe = ak.preset(
    "yolov8",
    num_classes=2,
    image_size=256,
    assigner=BestOverlapAssigner(),
    coder=RootCoder(),
    criterion=QualityFocalLoss(),
)

if __name__ == "__main__":
    anchors, boxes = recipe.anchors(), torch.tensor([[40.0, 40, 104, 104], [133, 133, 139, 139]])
    outputs = ak.Predictions(torch.zeros(1, len(anchors), 2), torch.ones(1, len(anchors), 4))
    print(recipe.loss(outputs, anchors, [{"boxes": boxes, "labels": torch.tensor([0, 1])}]))
    print(ak.audit(ak.Dataset.from_arrays([boxes], (256, 256)), recipe))

    for data in sys.argv[1:2]:
        ak.train(data, recipe, out="own-run", epochs=5, width=64, log=print)
        print(ak.load_run("own-run", recipe=recipe).evaluate(data)["AP50"])
