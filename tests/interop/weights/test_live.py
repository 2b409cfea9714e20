"""A live model, opened by `load_model`, predicts what its own framework does."""

import numpy as np
import pytest
import torch
from support import hosts

import anchorkit as ak

PHOTO = np.random.default_rng(0).integers(0, 256, (150, 200, 3), np.uint8)


@pytest.mark.parametrize("name", ["retinanet", "fcos", "ssd", "faster-rcnn"])
def test_torchvision(name):
    model = hosts.build(name)
    ak.patch(model)
    loaded = ak.load_model(model)
    assert model.training
    ak.unpatch(model)
    with torch.no_grad():
        [theirs] = model.eval()([torch.from_numpy(PHOTO).permute(2, 0, 1) / 255])
    [ours] = loaded.predict(PHOTO)
    seen = (theirs["boxes"][:, 2:] > theirs["boxes"][:, :2]).all(dim=1)
    assert ours["names"] == [str(label) for label in theirs["labels"][seen].tolist()] and seen.sum() > 5
    torch.testing.assert_close(ours["boxes"], theirs["boxes"][seen], atol=0.02, rtol=0)
    torch.testing.assert_close(ours["scores"], theirs["scores"][seen], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "nms"), [("yolo11n.yaml", None), ("yolo26n.yaml", None), ("yolo26n.yaml", False)]
)
def test_ultralytics(name, nms):
    torch.manual_seed(0)
    model = pytest.importorskip("ultralytics").YOLO(name)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    model.model.train()(torch.rand(4, 3, 160, 224))
    model.model.end2end = nms is False
    before = ak.load_model(model)
    # No resize, whose rounding a random network would amplify. The letterbox is cut down to 160 × 224.
    photo = np.pad(PHOTO, ((0, 0), (0, 24), (0, 0)), "reflect")
    [theirs] = model.predict(photo[..., ::-1], imgsz=224, conf=1e-3, max_det=10, nms=nms)
    for loaded in (before, ak.load_model(model)):  # Predicting has fused it.
        [ours] = loaded.predict(photo, image_size=224, score_threshold=1e-3, max_detections=10)
        assert ours["labels"].tolist() == theirs.boxes.cls.tolist() and len(ours["labels"]) > 3
        torch.testing.assert_close(ours["boxes"], theirs.boxes.xyxy, atol=0.2, rtol=0)
    with pytest.raises(ak.AnchorkitError, match="multiples of 32"):
        before.predict(photo, image_size=200)
