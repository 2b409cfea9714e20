"""Ignore regions in Ultralytics' validator."""

import pytest
import torch
from interop.patching.ultralytics.tiny_yolo import TRAINING, write_checkpoint, write_dataset
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionValidator

import anchorkit as ak

# Corners, confidence and class. The region is everything right of x = 40.
DETECTIONS = [
    (44, 10, 60, 30, 0.95, 0),  # inside the region
    (36, 34, 52, 50, 0.94, 1),  # three quarters inside
    (0, 0, 30, 30, 0.93, 2),  # of the ignored class
    (28, 2, 44, 18, 0.92, 0),  # a quarter inside, and so a false positive
    (8, 8, 20, 20, 0.9, 0),
    (8, 32, 32, 56, 0.9, 1),
    (44, 52, 60, 62, 0.9, 1),  # an object inside the region
]


class Scripted(DetectionValidator):
    def postprocess(self, preds):
        rows = torch.tensor(DETECTIONS)
        return [{"bboxes": rows[:, :4], "conf": rows[:, 4], "cls": rows[:, 5]} for _ in range(4)]

    def get_stats(self):
        self.metrics.kept = [
            (conf.tolist(), tp[:, 0].tolist())
            for conf, tp in zip(self.metrics.stats["conf"], self.metrics.stats["tp"], strict=True)
        ]
        return super().get_stats()


def test_a_detection_in_a_region_is_not_false_and_an_object_there_still_counts(tmp_path, monkeypatch):
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)
    data = write_dataset(tmp_path / "data")
    for file in (tmp_path / "data" / "labels").iterdir():
        file.write_text(file.read_text() + f"\n1 {52 / 64} {57 / 64} {16 / 64} {10 / 64}")
    model = YOLO(write_checkpoint(tmp_path / "base.pt"))
    ak.patch(model, ignore=["ignored-region"])
    metrics = model.val(Scripted, data=data, project=tmp_path, rect=False, classes=[0, 1], **TRAINING)
    assert metrics.kept == [(pytest.approx([0.92, 0.9, 0.9, 0.9]), [False, True, True, True])] * 4
    assert metrics.nt_per_class.tolist() == [4, 8, 0]
    with pytest.raises(ak.AnchorkitError, match="single_cls=True gives every box one class"):
        model.val(data=data, project=tmp_path, single_cls=True, **TRAINING)
