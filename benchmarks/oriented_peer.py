"""The loss of Ultralytics' YOLO11n-obb and YOLO26n-obb, on head outputs that we choose.

The outputs are flat (B, A, ·) tensors, as in `point_peers`, with the angle's output last among the deltas.
Nothing here goes online.
"""

import math
import os

import torch

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")

MODELS = {"yolov8-obb": "yolo11n-obb.yaml", "yolo26-obb": "yolo26n-obb.yaml"}


class UltralyticsObb:
    """The criterion of the model that a preset follows."""

    def __init__(self, preset, classes, device="cpu"):
        from ultralytics.cfg import get_cfg
        from ultralytics.nn.tasks import OBBModel

        self.model = OBBModel(MODELS[preset], nc=classes, verbose=False).to(device)
        self.model.args = get_cfg()
        self.criterion = self.model.init_criterion()
        self.end2end = preset == "yolo26-obb"

    def loss(self, outputs, targets, size):
        heads = self._head(outputs, "", size)
        if self.end2end:
            heads = {"one2many": heads, "one2one": self._head(outputs, "second_", size)}
        return self.loss_of_heads(heads, targets, size)

    def loss_of_heads(self, heads, targets, size):
        """Return the terms for what the model's head returns in training."""
        boxes = torch.cat([target["boxes"] for target in targets])
        images = [torch.full_like(target["labels"], image) for image, target in enumerate(targets)]
        batch = {
            "batch_idx": torch.cat(images).float(),
            "cls": torch.cat([target["labels"] for target in targets])[:, None].float(),
            "bboxes": boxes / boxes.new_tensor([*size[::-1] * 2, 1]),
        }
        box, cls, distance, angle = self.criterion(heads, batch)[0]
        return {"cls": cls, "box": box, "l1" if self.end2end else "dfl": distance, "angle": angle}

    def head_of(self, logits, distances, radians, size):
        """Return one head's training output, of (B, A, C) logits, (B, A, ·) distances and (B, A) radians."""
        maps = [
            logits.new_empty(len(logits), 0, size[0] // stride, size[1] // stride) for stride in (8, 16, 32)
        ]
        return {"scores": logits.mT, "boxes": distances.mT, "angle": radians[:, None], "feats": maps}

    def _head(self, outputs, prefix, size):
        deltas = outputs[f"{prefix}deltas"]
        radians = deltas[..., -1] if self.end2end else (deltas[..., -1].sigmoid() - 0.25) * math.pi
        return self.head_of(outputs[f"{prefix}logits"], deltas[..., :-1], radians, size)
