"""Tiny torchvision detectors, batches for them, and comparisons of a patched model with its stock copy."""

import copy
from functools import partial

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import faster_rcnn, fcos, keypoint_rcnn, mask_rcnn, retinanet, ssd, ssdlite
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.ops import MultiScaleRoIAlign

import anchorkit as ak

WIDTH, CLASSES = 8, 4
EVERY_ANCHOR = 100_000  # a sampler's budget that leaves nothing to chance


class Backbone(nn.Module):
    """Maps of strides 8, 16 and 32."""

    out_channels = WIDTH

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, WIDTH, 4, 4), nn.BatchNorm2d(WIDTH), nn.Tanh())
        self.stages = nn.ModuleList(nn.Conv2d(WIDTH, WIDTH, 3, 2, 1) for _ in range(3))

    def forward(self, images):
        level, maps = self.stem(images), {}
        for index, stage in enumerate(self.stages):
            level = stage(level)
            # Cells in the padding would have equal scores, and those have no dependable order.
            ripple = torch.arange(level[0].numel()).mul(0.7).sin().view_as(level[0])
            maps[str(index)] = level = level + ripple.to(level)
        return maps


def anchor_generator(sizes=((14, 20), (30, 44), (60, 85)), ratios=(0.5, 1.0, 2.0)):
    return AnchorGenerator(sizes, (ratios,) * len(sizes))


def _retinanet(cls=detection.RetinaNet, **keywords):
    settings = {"anchor_generator": anchor_generator(), "topk_candidates": 60, "detections_per_img": 40}
    return cls(Backbone(), CLASSES, 96, 140, **settings | keywords)


def _retinanet_v2(**keywords):
    head = retinanet.RetinaNetHead(WIDTH, 6, CLASSES, norm_layer=partial(nn.GroupNorm, 2))
    head.regression_head._loss_type = "giou"
    return _retinanet(head=head, **keywords)


def _fcos(**keywords):
    head = fcos.FCOSHead(WIDTH, 1, CLASSES, num_convs=0)  # Its own towers need 32 channels.
    tower = WIDTH, 1
    norm = partial(nn.GroupNorm, 2)
    head.classification_head = fcos.FCOSClassificationHead(*tower, CLASSES, 1, 0.1, norm)
    head.regression_head = fcos.FCOSRegressionHead(*tower, 1, norm)
    nn.init.ones_(head.regression_head.bbox_reg.bias)
    settings = {
        "anchor_generator": anchor_generator(((8,), (16,), (32,)), (1.0,)),
        "head": head,
        "topk_candidates": 60,
        "detections_per_img": 40,
    }
    return detection.FCOS(Backbone(), CLASSES, 96, 140, **settings | keywords)


def _ssd(head=ssd.SSDHead, steps=(8, 16, 32), **keywords):
    priors = DefaultBoxGenerator([[2], [2, 3], [2]], 0.15, 0.7, steps=steps)
    head = head([WIDTH] * 3, priors.num_anchors_per_location(), CLASSES)
    settings = {"head": head, "topk_candidates": 30, "detections_per_img": 40}
    return ssd.SSD(Backbone(), priors, (100, 84), CLASSES, **settings | keywords)


def _rcnn(cls=detection.FasterRCNN, **keywords):
    settings = {
        "min_size": 96,
        "max_size": 140,
        "rpn_anchor_generator": anchor_generator(),
        "rpn_batch_size_per_image": EVERY_ANCHOR,
        "rpn_pre_nms_top_n_train": 50,
        "rpn_pre_nms_top_n_test": 40,
        "rpn_post_nms_top_n_train": 45,
        "rpn_post_nms_top_n_test": 30,
        "box_roi_pool": _pool(),
        "box_head": faster_rcnn.TwoMLPHead(WIDTH * 9, 16),
        "box_predictor": faster_rcnn.FastRCNNPredictor(16, CLASSES),
        "box_batch_size_per_image": EVERY_ANCHOR,
        "box_detections_per_img": 12,
    }
    return cls(Backbone(), **settings | keywords)


def _mask_rcnn(**keywords):
    predictor = mask_rcnn.MaskRCNNPredictor(WIDTH, WIDTH, CLASSES)
    branch = {"mask_roi_pool": _pool(), "mask_head": nn.Identity(), "mask_predictor": predictor}
    return _rcnn(detection.MaskRCNN, **branch | keywords)


def _keypoint_rcnn(**keywords):
    predictor = keypoint_rcnn.KeypointRCNNPredictor(WIDTH, 2)
    branch = {"keypoint_roi_pool": _pool(), "keypoint_head": nn.Identity(), "keypoint_predictor": predictor}
    return _rcnn(detection.KeypointRCNN, **branch | keywords)


def _pool():
    return MultiScaleRoIAlign(["0", "1"], 3, 2)


FAMILIES = {
    "retinanet": _retinanet,
    "retinanet-v2": _retinanet_v2,
    "fcos": _fcos,
    "ssd": _ssd,
    "ssdlite": partial(_ssd, partial(ssdlite.SSDLiteHead, norm_layer=nn.BatchNorm2d), steps=None),
    "faster-rcnn": _rcnn,
    "mask-rcnn": _mask_rcnn,
    "keypoint-rcnn": _keypoint_rcnn,
}
MAIN_FAMILIES = ["retinanet", "fcos", "ssd", "faster-rcnn"]


def build(family, **keywords):
    torch.manual_seed(0)
    return lively(FAMILIES[family](**keywords))


def lively(model):
    """Draw weights under which the untrained outputs vary enough to make distinct detections."""
    torch.manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, a=0.5)
    return model


def twins(family, **keywords):
    """Return a stock model and a patched copy of it."""
    stock = build(family, **keywords)
    patched = copy.deepcopy(stock)
    ak.patch(patched)
    return stock, patched


def batch(seed=0, counts=(5, 0, 3)):
    """Return images of different shapes, so that they are padded, and their targets with labels from 1."""
    generator = torch.Generator().manual_seed(seed)
    random = partial(torch.rand, generator=generator)
    images, targets = [], []
    for count, (height, width) in zip(counts, [(90, 120), (110, 70), (64, 150)], strict=False):
        extent = torch.tensor([width, height])
        near = random(count, 2) * 0.6 * extent
        far = near + (0.08 + 0.32 * random(count, 2)) * extent
        points = near[:, None] + random(count, 2, 2) * (far - near)[:, None]
        images.append(random(3, height, width))
        targets.append(
            {
                "boxes": torch.cat([near, far], dim=1),
                "labels": torch.randint(1, CLASSES, (count,), generator=generator),
                "iscrowd": torch.arange(count) % 2,
                "masks": (random(count, height, width) > 0.5).to(torch.uint8),
                "keypoints": torch.cat([points, torch.ones(count, 2, 1)], dim=2),
            }
        )
    return images, targets


def step(model, *inputs):
    """Return the losses and the gradients of one training step."""
    model.train().zero_grad()
    losses = model(*inputs)
    sum(losses.values()).backward()
    return losses, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_step(stock, patched, *inputs):
    (losses, gradients), (our_losses, our_gradients) = step(stock, *inputs), step(patched, *inputs)
    assert list(our_losses) == list(losses)
    torch.testing.assert_close(our_losses, losses, rtol=1e-5, atol=1e-7)
    assert our_gradients.keys() == gradients.keys()
    largest = max(float(gradient.abs().max()) for gradient in gradients.values())
    for name, gradient in gradients.items():
        # The floor is for weights whose true gradient is 0, such as a bias ahead of BatchNorm.
        tolerance = 1e-4 * float(gradient.abs().max()) + 1e-6 * largest
        torch.testing.assert_close(our_gradients[name], gradient, rtol=0, atol=tolerance)


@torch.no_grad()
def assert_same_detections(stock, patched, images):
    """Returns the patched model's detections."""
    expected, found = stock.eval()(images), patched.eval()(images)
    assert [list(image) for image in found] == [list(image) for image in expected]
    assert any(len(image["boxes"]) for image in expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours["scores"], theirs["scores"], rtol=0, atol=1e-5)
    return found


def assert_same(stock, patched):
    images, targets = batch()
    assert_same_step(stock, patched, images, targets)
    return assert_same_detections(stock, patched, images)


def train(model, batches):
    """Return the total loss at each optimiser step."""
    optimiser, totals = torch.optim.SGD(model.parameters(), lr=3e-3, momentum=0.9), []
    for inputs in batches:
        totals.append(sum(step(model, *inputs)[0].values()).detach())
        optimiser.step()
    return torch.stack(totals)
