"""The losses and detections of torchvision's FCOS, YOLOX and Ultralytics, on head outputs that we choose.

Each peer takes flat (B, A, ·) tensors by the names of `Predictions`, and `recipe.loss`'s targets. YOLO26's
one-to-one outputs have the prefix "second_". Nothing here goes online.
"""

import functools
import os
from types import SimpleNamespace

import torch
from torchvision.models import detection
from torchvision.models.detection.image_list import ImageList

import anchorkit as ak

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")


def predictions_of(outputs):
    second = {
        key.removeprefix("second_"): value for key, value in outputs.items() if key.startswith("second_")
    }
    first = {key: value for key, value in outputs.items() if not key.startswith("second_")}
    return ak.Predictions(**first, one_to_one=ak.Predictions(**second) if second else None)


def _blank_maps(size, strides, like):
    return [like.new_empty(len(like), 0, -(-size[0] // stride), -(-size[1] // stride)) for stride in strides]


class Fcos:
    strides = 8, 16, 32, 64, 128

    def __init__(self, classes, size, device="cpu"):
        backbone = torch.nn.Identity()
        backbone.out_channels = 32
        self.model, self.size = detection.FCOS(backbone, classes).to(device), size

    def loss(self, outputs, targets):
        heads, anchors, counts = self._inputs(outputs)
        terms = self.model.compute_loss(targets, heads, anchors, counts)
        return {"cls": terms["classification"], "box": terms["bbox_regression"], "ctr": terms["bbox_ctrness"]}

    def detect(self, outputs):
        heads, anchors, counts = self._inputs(outputs)
        heads = {name: output.split(counts, dim=1) for name, output in heads.items()}
        anchors = [image.split(counts) for image in anchors]
        return self.model.postprocess_detections(heads, anchors, [self.size] * len(anchors))

    def _inputs(self, outputs):
        logits = outputs["logits"]
        maps = _blank_maps(self.size, self.strides, logits.float())
        images = ImageList(logits.new_empty(len(logits), 0, *self.size), [self.size] * len(logits))
        heads = {
            "cls_logits": logits,
            "bbox_regression": outputs["deltas"],
            "bbox_ctrness": outputs["objectness"][..., None],
        }
        return (
            heads,
            self.model.anchor_generator(images, maps),
            [level.shape[2] * level.shape[3] for level in maps],
        )


class YoloX:
    strides = 8, 16, 32

    def __init__(self, classes, size, use_l1=False, device="cpu"):
        from yolox.models import YoloxHead

        self.head, self.size = YoloxHead(classes, width=0.125).to(device), size
        self.head.use_l1 = use_l1

    def maps(self, outputs):
        """Return the (B, 5 + C, H, W) maps that the head's convolutions would have written."""
        whole = torch.cat([outputs["deltas"], outputs["objectness"][..., None], outputs["logits"]], dim=2)
        grids = [level.shape[2:] for level in _blank_maps(self.size, self.strides, whole)]
        levels = whole.split([rows * columns for rows, columns in grids], dim=1)
        return [level.mT.unflatten(2, grid).contiguous() for level, grid in zip(levels, grids, strict=True)]

    def loss(self, outputs, targets):
        return self.loss_of_maps(self.maps(outputs), targets)

    def loss_of_maps(self, maps, targets):
        labels = maps[0].new_zeros(len(targets), max(len(target["labels"]) for target in targets), 5).float()
        for rows, target in zip(labels, targets, strict=True):
            boxes = ak.convert_boxes(target["boxes"], "xyxy", "cxcywh")
            rows[: len(boxes)] = torch.cat([target["labels"][:, None], boxes], dim=1)
        decoded, grids = zip(
            *(
                self.head.get_output_and_grid(level.clone(), index, stride, level.type())
                for index, (level, stride) in enumerate(zip(maps, self.strides, strict=True))
            ),
            strict=True,
        )
        strides = [
            torch.full_like(grid[..., 0], stride) for grid, stride in zip(grids, self.strides, strict=True)
        ]
        raw = [level[:, :4].flatten(2).mT for level in maps]
        shifts = [[grid[..., axis] for grid in grids] for axis in (0, 1)]
        _, box, obj, cls, l1, _ = self.head.get_losses(
            None, *shifts, strides, labels, torch.cat(decoded, dim=1), raw, maps[0].dtype
        )
        return {"cls": cls, "box": box, "obj": obj} | ({"l1": l1} if self.head.use_l1 else {})

    def detect(self, outputs):
        from yolox.utils import postprocess

        self.head.hw = [level.shape[2:] for level in self.maps(outputs)]
        scores = torch.cat([outputs["objectness"][..., None], outputs["logits"]], dim=2).sigmoid()
        decoded = self.head.decode_outputs(torch.cat([outputs["deltas"], scores], dim=2), scores.type())
        found = (
            scores.new_zeros(0, 7) if rows is None else rows
            for rows in postprocess(decoded, self.head.num_classes, 0.25, 0.45)
        )
        return [{"boxes": r[:, :4], "scores": r[:, 4] * r[:, 5], "labels": r[:, 6].long()} for r in found]


def ultralytics_batch(targets, size):
    boxes = ak.convert_boxes(torch.cat([target["boxes"] for target in targets]), "xyxy", "cxcywh")
    return {
        "batch_idx": torch.cat(
            [torch.full_like(target["labels"], i) for i, target in enumerate(targets)]
        ).float(),
        "cls": torch.cat([target["labels"] for target in targets])[:, None].float(),
        "bboxes": boxes / boxes.new_tensor(size[::-1] * 2),
    }


class Ultralytics:
    def __init__(self, classes, size, end2end=False, strides=(8, 16, 32), device="cpu"):
        from ultralytics.nn.modules import Detect
        from ultralytics.utils.loss import E2ELoss, v8DetectionLoss

        self.size, self.strides, self.end2end = size, strides, end2end
        self.head = Detect(classes, 1 if end2end else 16, end2end, [16] * len(strides)).to(device)
        self.head.stride = torch.tensor(strides, dtype=torch.float32, device=device)
        gains = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5, epochs=5)
        model = SimpleNamespace(model=[self.head], args=gains, parameters=self.head.parameters)
        self.criterion = (E2ELoss if end2end else v8DetectionLoss)(model)

    def loss(self, outputs, targets):
        heads = self._head(outputs, "")
        heads = {"one2many": heads, "one2one": self._head(outputs, "second_")} if self.end2end else heads
        box, cls, distance = self.criterion(heads, ultralytics_batch(targets, self.size))[0]
        return {"cls": cls, "box": box, "l1" if self.end2end else "dfl": distance}

    def detect(self, outputs):
        from ultralytics.utils.nms import non_max_suppression

        self.head.end2end = self.end2end
        decoded = self.head._inference(self._head(outputs, "second_" if self.end2end else ""))
        decoded = self.head.postprocess(decoded.mT) if self.end2end else decoded
        found = non_max_suppression(decoded, 0.25, 0.7, end2end=self.end2end, max_time_img=100)
        return [{"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5].long()} for rows in found]

    def _head(self, outputs, prefix):
        logits = outputs[f"{prefix}logits"]
        maps = _blank_maps(self.size, self.strides, logits)
        return {"scores": logits.mT, "boxes": outputs[f"{prefix}deltas"].mT, "feats": maps}


PEERS = {
    "fcos": Fcos,
    "yolox": YoloX,
    "yolov8": Ultralytics,
    "yolo26": functools.partial(Ultralytics, end2end=True),
}
