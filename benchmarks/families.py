"""The steps that `kernels.py` times: ours, the peer's and the dense formula's, on the same inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import dense
import torch
import torchvision
from torchvision.models import detection
from torchvision.ops import box_iou
from yolov5_peer import stand_in_model

import anchorkit as ak

# torchvision's box_iou holds about nine boxes × anchors matrices at once; the compiled formula, up to two.
PEER_BYTES_A_PAIR, DENSE_BYTES_A_PAIR = 36, 8


@dataclass
class Step:
    """Each function takes what `new_input(boxes per image)` gives, and returns something to compare."""

    name: str
    box_counts: tuple[int, ...]
    new_input: Callable
    ours: Callable
    peer: Callable | None
    dense: Callable | None
    bytes_read: int
    bytes_written: int
    anchors: int = 0  # where the rivals build a boxes × anchors matrix
    tolerance: float = 0.0  # relative
    logits: Sequence[torch.Tensor] = ()  # of a loss, whose time is also given in copies of them


def random_targets(count, batch_size, image_size, device):
    """Boxes inside the image: sizes log-uniform from 16 pixels to half the height, aspects up to 2:1."""
    extent = torch.tensor(image_size[::-1])
    size = 16 * (image_size[0] / 32) ** torch.rand(batch_size, count, 1)
    sides = size * 2 ** ((torch.rand(batch_size, count, 1) - 0.5) * torch.tensor([1, -1]))
    corner = torch.rand(batch_size, count, 2) * (extent - sides)
    boxes, labels = torch.cat([corner, corner + sides], dim=2), torch.randint(80, (batch_size, count))
    return [{"boxes": b, "labels": c} for b, c in zip(boxes.to(device), labels.to(device), strict=True)]


def trained(loss, outputs):
    torch.autograd.grad(loss, outputs)
    return loss.detach().float()


def _backbone(channels):
    backbone = torch.nn.Identity()
    backbone.out_channels = channels
    return backbone


def _anchor_steps(recipe, anchors, outputs, box_counts, matcher, peer_loss, tolerance=1e-4):
    batch_size, predictions = len(outputs[0]), ak.Predictions(*outputs)
    tolerance = tolerance if outputs[0].dtype == torch.float32 else max(tolerance, 0.02)

    def new_input(count):
        return random_targets(count, batch_size, anchors.image_size, anchors.device)

    yield Step(
        "assign",
        box_counts[0],
        new_input,
        lambda targets: recipe.assign(anchors, targets).matched,
        lambda targets: torch.stack([matcher(box_iou(target["boxes"], anchors.boxes)) for target in targets]),
        lambda targets: dense.assign(recipe, anchors, targets),
        bytes_read=0,
        bytes_written=4 * batch_size * len(anchors),
        anchors=len(anchors),
    )
    yield Step(
        "assign + loss + backward",
        box_counts[1],
        new_input,
        lambda targets: trained(sum(recipe.loss(predictions, anchors, targets).values()), outputs),
        lambda targets: trained(peer_loss(targets), outputs),
        lambda targets: trained(dense.loss(recipe, anchors, targets, *outputs), outputs),
        bytes_read=outputs[0].nbytes,
        bytes_written=sum(output.nbytes for output in outputs),
        anchors=len(anchors),
        tolerance=tolerance,
        logits=outputs[:1],
    )


def _outputs(recipe, anchors, batch_size, dtype, mean=0.0):
    logits = torch.randn(batch_size, len(anchors), recipe.num_logits) + mean
    deltas = 0.3 * torch.randn(batch_size, len(anchors), 4)
    return [output.to(anchors.device, dtype).requires_grad_() for output in (logits, deltas)]


def _detect_step(recipe, anchors, outputs, peer, dense_formula=None):
    """Inference runs in float32, where the peers' scores do not tie. The results compared are the scores."""
    logits, deltas = (output.detach().float() for output in outputs)
    predictions = ak.Predictions(logits, deltas)
    return Step(
        "detect",
        (0,),
        lambda _: None,
        lambda _: torch.cat([found["scores"] for found in recipe.detect(predictions, anchors)]),
        lambda _: torch.cat(peer(logits, deltas)),
        dense_formula and (lambda _: torch.cat(dense_formula(recipe, anchors, logits, deltas))),
        bytes_read=logits.nbytes,
        bytes_written=0,
        tolerance=1e-5,
    )


def retinanet(device, batch_size, dtype, _):
    recipe, model = ak.preset("retinanet-torchvision"), detection.RetinaNet(_backbone(32), 80)
    anchors = recipe.anchors((800, 1344), device=device)
    outputs = _outputs(recipe, anchors, batch_size, dtype, mean=-7.0)  # about 400 candidates an image
    sizes = [len(level) for level in anchors.levels]

    def peer_loss(targets):
        heads = dict(zip(("cls_logits", "bbox_regression"), outputs, strict=True))
        return sum(model.compute_loss(targets, heads, [anchors.boxes] * batch_size).values())

    def peer_detect(logits, deltas):
        heads = {"cls_logits": logits.split(sizes, 1), "bbox_regression": deltas.split(sizes, 1)}
        found = model.postprocess_detections(
            heads, [anchors.boxes.split(sizes)] * batch_size, [(800, 1344)] * batch_size
        )
        return [image["scores"] for image in found]

    counts = (1, 7, 150, 1000, 10_000), (7, 150, 10_000)
    yield from _anchor_steps(recipe, anchors, outputs, counts, model.proposal_matcher, peer_loss)
    yield _detect_step(recipe, anchors, outputs, peer_detect, dense.detect)


def rpn(device, batch_size, dtype, _):
    recipe, model = ak.preset("faster-rcnn-torchvision"), detection.FasterRCNN(_backbone(8), 81).rpn.eval()
    anchors = recipe.anchors((800, 1344), device=device)
    outputs, every = _outputs(recipe, anchors, batch_size, dtype), [anchors.boxes] * batch_size

    def peer_loss(targets):
        labels, boxes = model.assign_targets_to_anchors(every, targets)
        wanted = model.box_coder.encode(boxes, every)
        return sum(model.compute_loss(*(output.flatten(0, 1) for output in outputs), labels, wanted))

    def peer_detect(logits, deltas):
        proposals = model.box_coder.decode(deltas.flatten(0, 1), every).view(batch_size, -1, 4)
        return model.filter_proposals(
            proposals, logits, [(800, 1344)] * batch_size, list(map(len, anchors.levels))
        )[1]

    # Each side draws its own 256 anchors, so the losses agree only roughly; the matches above agree exactly.
    counts = (20,), (1, 20, 150, 10_000)
    yield from _anchor_steps(
        recipe, anchors, outputs, counts, model.proposal_matcher, peer_loss, tolerance=0.2
    )
    yield _detect_step(recipe, anchors, outputs, peer_detect)


def ssd(device, _batch_size, dtype, _):
    batch_size, recipe = 32, ak.preset("ssd300-torchvision", num_classes=90)
    priors = detection.anchor_utils.DefaultBoxGenerator([[2], [2, 3], [2, 3], [2, 3], [2], [2]])
    model = detection.ssd.SSD(_backbone([8] * 6), priors, (300, 300), 91)
    anchors = recipe.anchors((300, 300), device=device)
    outputs, every = _outputs(recipe, anchors, batch_size, dtype), [anchors.boxes] * batch_size
    with torch.no_grad():
        outputs[0][..., 0] += 8  # about 2,000 candidates an image

    def peer_loss(targets):
        targets = [{"boxes": target["boxes"], "labels": target["labels"] + 1} for target in targets]
        matched = [model.proposal_matcher(box_iou(target["boxes"], anchors.boxes)) for target in targets]
        heads = dict(zip(("cls_logits", "bbox_regression"), outputs, strict=True))
        return sum(model.compute_loss(targets, heads, every, matched).values())

    def peer_detect(logits, deltas):
        heads = {"cls_logits": logits, "bbox_regression": deltas}
        return [
            image["scores"] for image in model.postprocess_detections(heads, every, [(300, 300)] * batch_size)
        ]

    # Past a few hundred boxes a quarter of the priors are positive, and torchvision counts some twice.
    assign, train = _anchor_steps(
        recipe, anchors, outputs, ((7, 1000), (1, 7, 50)), model.proposal_matcher, peer_loss
    )
    yield from (assign, train, _detect_step(recipe, anchors, outputs, peer_detect))
    crowded = (10_000,), train.new_input, train.ours, None, None, train.bytes_read, train.bytes_written
    yield Step(train.name, *crowded)


def _yolo_maps(device, dtype):
    maps = [torch.randn(16, 3, 640 // stride, 640 // stride, 85) for stride in (8, 16, 32)]
    for level in maps:
        level[..., 4] -= 3.2  # about 400 candidates an image
    return [level.to(device, dtype).requires_grad_() for level in maps]


def _yolo_training(name, maps, box_counts, peer):
    recipe, device = ak.preset(name), maps[0].device
    anchors = recipe.anchors((640, 640), device=device)

    def new_input(count):
        targets = random_targets(count, 16, (640, 640), device)
        rows = [
            torch.cat(
                [torch.full_like(labels, image), labels, ak.convert_boxes(boxes, "xyxy", "cxcywh") / 640], 1
            )
            for image, (boxes, labels) in enumerate((t["boxes"], t["labels"][:, None]) for t in targets)
        ]
        return targets, torch.cat(rows)

    def ours(batch):
        return trained(sum(recipe.loss(ak.Predictions.from_maps(maps), anchors, batch[0]).values()), maps)

    written = sum(level.nbytes for level in maps)
    name = "assign + loss + backward"
    return Step(name, box_counts, new_input, ours, peer, None, 0, written, tolerance=0.01, logits=maps)


def yolov5(device, _batch_size, dtype, peer):
    maps = _yolo_maps(device, dtype)
    loss = peer and peer.ComputeLoss(stand_in_model(device=device))
    peer_step = peer and (lambda batch: trained(loss(maps, batch[1])[0].sum(), maps))
    yield _yolo_training("yolov5", maps, (1, 7, 150, 1000), peer_step)

    # YOLOv5's network decodes every anchor before its NMS; that is left out of its time.
    recipe, predictions = (
        ak.preset("yolov5"),
        ak.Predictions.from_maps([level.detach().float() for level in maps]),
    )
    anchors = recipe.anchors((640, 640), device=device)
    boxes = ak.convert_boxes(recipe.coder.decode(predictions.deltas, anchors.take()), "xyxy", "cxcywh")
    decoded = torch.cat(
        [boxes, predictions.objectness[..., None].sigmoid(), predictions.logits.sigmoid()], dim=2
    )
    yield Step(
        "detect",
        (0,),
        lambda _: None,
        lambda _: torch.cat([found["scores"] for found in recipe.detect(predictions, anchors)]),
        peer and (lambda _: torch.cat(peer.non_max_suppression(decoded))[:, 4]),
        None,
        bytes_read=64 * 16 * len(anchors),  # one cache line for each objectness
        bytes_written=0,
        tolerance=1e-5,
    )


def darknet(device, _batch_size, dtype, _):
    """YOLOv4 stands for v3 too. Darknet is no PyTorch program, so the rival is our own dense reference."""
    step = _yolo_training("yolov4", _yolo_maps(device, dtype), (1, 7, 150), None)

    def reference(batch):
        with ak.backend("reference"):
            return step.ours(batch)

    step.peer, step.anchors = reference, 25_200
    yield step
    yield Step(step.name, (10_000,), step.new_input, step.ours, None, None, 0, step.bytes_written)


def nms(device, *_):
    (target,) = random_targets(100_000, 1, (800, 1344), device)
    boxes, scores = target["boxes"], torch.randperm(100_000, device=device).float()
    ours, peer = (lambda _, nms=nms: nms(boxes, scores, 0.5) for nms in (ak.nms, torchvision.ops.nms))
    yield Step("100,000 candidates of one class", (0,), lambda _: None, ours, peer, None, boxes.nbytes, 0)


def million(device, *_):
    recipe = ak.preset("retinanet-torchvision")
    anchors = recipe.anchors((2304, 2336), device=device)
    yield Step(
        "assign, 1M anchors",
        (2000,),
        lambda count: random_targets(count, 1, anchors.image_size, device),
        lambda targets: recipe.assign(anchors, targets).matched,
        *(None, None, 0, 4 * len(anchors)),
    )


FAMILIES = {family.__name__: family for family in (retinanet, rpn, ssd, yolov5, darknet, nms, million)}
