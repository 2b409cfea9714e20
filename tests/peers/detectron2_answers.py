"""Ask the real detectron2 about configs. It runs in detectron2's own environment, without anchorkit.

python detectron2_answers.py exports FOLDER   FOLDER/jobs.json is {case: stock config}; reads FOLDER/CASE.yaml
python detectron2_answers.py stock FOLDER     answers for every stock YAML config

Both write FOLDER/answers.pt.
"""

import json
import sys
from pathlib import Path

import torch
from detectron2 import model_zoo
from detectron2.config import get_cfg
from detectron2.modeling import build_backbone, build_model
from detectron2.modeling.anchor_generator import build_anchor_generator
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

IMAGE_SIZE = 96, 160


def config(*paths):
    cfg = get_cfg()
    for path in paths:
        cfg.merge_from_file(str(path))
    cfg.MODEL.DEVICE = "cpu"
    return cfg


def head_of(cfg):
    return cfg.MODEL.RETINANET if cfg.MODEL.META_ARCHITECTURE == "RetinaNet" else cfg.MODEL.RPN


def exported(stock, path):
    """Return the anchors that the model makes in one training step."""
    model = build_model(config(model_zoo.get_config_file(stock), path)).train()
    seen = []
    generator = getattr(model, "proposal_generator", model).anchor_generator
    generator.register_forward_hook(lambda module, inputs, levels: seen.append(Boxes.cat(levels).tensor))
    boxes = Boxes(torch.tensor([[10.0, 12, 70, 60]]))
    instances = Instances(IMAGE_SIZE, gt_boxes=boxes, gt_classes=torch.tensor([0]))
    with EventStorage(), torch.no_grad():
        image = torch.tensor(model.pixel_mean.tolist()).expand(3, *IMAGE_SIZE)
        losses = model([{"image": image, "instances": instances}])
    assert all(loss.isfinite() for loss in losses.values()), losses
    return seen[0]


def stock_answer(path):
    cfg = config(path)
    with torch.device("meta"):
        backbone = build_backbone(cfg)
    shapes = [backbone.output_shape()[name] for name in head_of(cfg).IN_FEATURES]
    maps = [torch.empty(1, 1, *(-(-side // shape.stride) for side in IMAGE_SIZE)) for shape in shapes]
    return {
        "anchors": Boxes.cat(build_anchor_generator(cfg, shapes)(maps)).tensor,
        "thresholds": list(head_of(cfg).IOU_THRESHOLDS),
        "pad_multiple": backbone.size_divisibility or 1,
    }


if __name__ == "__main__":
    job = sys.argv[1]
    folder = Path(sys.argv[2])
    if job == "exports":
        jobs = json.loads((folder / "jobs.json").read_text())
        answers = {case: exported(stock, folder / f"{case}.yaml") for case, stock in jobs.items()}
    else:
        paths = sorted((Path(model_zoo.__file__).parent / "configs").rglob("*.yaml"))
        answers = {str(path): stock_answer(path) for path in paths}
    torch.save(answers, folder / "answers.pt")
