"""Ask the real mmdetection 3.3 about configs and assignments. mmcv-lite 2.0 is enough."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch

# mmdet imports mmcv's compiled operators, which mmcv-lite lacks and nothing here calls.
if importlib.util.find_spec("mmcv._ext") is None:
    sys.modules["mmcv._ext"] = MagicMock(__spec__=importlib.machinery.ModuleSpec("mmcv._ext", None))

import mmdet
from mmdet.models.task_modules import anchor_inside_flags
from mmdet.registry import MODELS, TASK_UTILS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.utils import register_all_modules
from mmengine import Config, build_from_cfg
from mmengine.dataset import Compose
from mmengine.structures import InstanceData

register_all_modules()
STOCK = Path(mmdet.__file__).parent / ".mim" / "configs"


def sample(boxes, labels, image_size):
    shapes = {"img_shape": image_size, "pad_shape": image_size, "batch_input_shape": image_size}
    return DetDataSample(metainfo=shapes, gt_instances=InstanceData(bboxes=boxes, labels=labels))


def exported(stock, text, image_size, folder):
    """Return each level's anchors, finest first, from a model that has just computed its losses."""
    path = folder / "exported.py"
    path.write_text(text.replace("# _base_ = 'your_config.py'", f"_base_ = {str(STOCK / stock)!r}"))
    model = MODELS.build(Config.fromfile(path).model).train()
    head = model.rpn_head if hasattr(model, "rpn_head") else model.bbox_head
    images = torch.rand(2, 3, *image_size)
    samples = [sample(torch.tensor([[10.0, 12, 70, 60]]), torch.tensor([0]), image_size) for _ in images]
    with torch.no_grad():
        _, log = model.parse_losses(model.loss(images, samples))
        assert log["loss"].isfinite(), log
        grids = [scores.shape[-2:] for scores in head(model.extract_feat(images))[0]]
    levels = head.prior_generator.grid_priors(grids, device="cpu")
    return torch.cat([level for _, level in sorted(zip(head.prior_generator.strides, levels, strict=True))])


def matched(assigner, allowed_border, anchors, boxes):
    """Return (A,) box indices, -1 for background and -2 for ignored, as an AnchorHead finds them."""
    everywhere = torch.ones(len(anchors), dtype=torch.bool)
    inside = anchor_inside_flags(anchors.boxes, everywhere, anchors.image_size, allowed_border)
    priors = InstanceData(priors=anchors.boxes[inside])
    truth = InstanceData(bboxes=boxes, labels=torch.zeros(len(boxes), dtype=torch.int64))
    counts = [int(inside[level.start : level.stop].sum()) for level in anchors.levels]
    arguments = (priors, counts, truth) if assigner["type"] == "ATSSAssigner" else (priors, truth)
    result = torch.full((len(anchors),), -2)
    result[inside] = TASK_UTILS.build(assigner).assign(*arguments).gt_inds - 1
    return result


def stock_anchors(config, image_size):
    """Return (A, 4) boxes or (A, 2) points, finest first."""
    model = config.model.get("detector", config.model)
    head = model.get("rpn_head") or model.bbox_head
    if listed := head.get("anchor_generator") or head.get("prior_generator"):
        generator = TASK_UTILS.build(listed)
    else:
        if head.pop("loss_pose", None):  # It would need mmpose. Its base class has the same points.
            head.type = "YOLOXHead"
        built = build_from_cfg(head, MODELS.parent.children[config.get("default_scope", "mmdet")])
        generator = getattr(built, "atss_prior_generator", built.prior_generator)
    levels = _priors(generator, image_size)
    if "YOLOX" in head.type:  # It moves its points to the middle of their cells when it assigns.
        levels = [level + stride / 2 for level, (stride, _) in zip(levels, generator.strides, strict=True)]
    return torch.cat([level for _, level in sorted(zip(generator.strides, levels, strict=True))])


def _priors(generator, image_size, **keywords):
    return generator.grid_priors(_grids(generator, image_size), device="cpu", **keywords)


def _grids(generator, image_size):
    return [[-(-side // stride) for side in image_size] for stride, _ in generator.strides]


def _head(model):
    return MODELS.build(Config({**model["bbox_head"], "train_cfg": model.get("train_cfg")})._cfg_dict)


def head_matched(model, boxes, image_size):
    """Return (A,) box indices, finest first, from the targets of a FCOSHead or a YOLOV3Head."""
    head = _head(model)
    truth = [InstanceData(bboxes=boxes, labels=torch.arange(len(boxes)))]
    priors = _priors(head.prior_generator, image_size)
    if model["bbox_head"]["type"] == "FCOSHead":
        labels = torch.cat(head.get_targets(priors, truth)[0])
        return labels.masked_fill(labels == head.num_classes, -1)
    flags = head.responsible_flags(_grids(head.prior_generator, image_size), boxes, "cpu")
    wanted, background = (
        torch.cat(maps[::-1], dim=1)[0] for maps in head.get_targets([priors], [flags], truth)
    )
    return torch.where(wanted[:, 4] > 0, wanted[:, 5:].argmax(dim=1), background.long() - 2)


def simota_preferred(model, boxes, image_size):
    """Return (G,): how many cells a YOLOXHead's assigner does not penalise, for each box."""
    head = _head(model)
    priors = torch.cat(_priors(head.prior_generator, image_size, with_stride=True))
    priors[:, :2] += priors[:, 2:] / 2
    return head.assigner.get_in_gt_and_in_center_info(priors, boxes)[1].sum(dim=0)


def resized(pipeline, image_size):
    """Return the image's height and width, as a box around all of it shows them, and then with padding."""
    box = HorizontalBoxes([[0, 0, *image_size[::-1]]], torch.float32)
    results = Compose(pipeline)(
        {"img": np.zeros((*image_size, 3), np.uint8), "img_shape": image_size, "gt_bboxes": box}
    )
    left, top, right, bottom = results["gt_bboxes"].tensor[0].tolist()
    return bottom - top, right - left, *results["img"].shape[:2]


def head_losses(config, logits, deltas, targets, image_size):
    """Return the class loss and the box loss of a one-stage head, given its per-level maps."""
    model = config.model
    head = MODELS.build({**model.bbox_head, "train_cfg": model.train_cfg, "test_cfg": model.test_cfg})
    samples = [sample(target["boxes"], target["labels"], image_size) for target in targets]
    losses = head.loss_by_feat(
        logits, deltas, [s.gt_instances for s in samples], [s.metainfo for s in samples]
    )
    return float(sum(losses["loss_cls"])), float(sum(losses["loss_bbox"]))
