"""A live torchvision model, opened by `load_model`, predicts what torchvision does."""

import numpy as np
import pytest
import torch
from support import hosts
from support.detections import assert_same_detections

import anchorkit as ak

PHOTO = np.random.default_rng(0).integers(0, 256, (150, 200, 3), np.uint8)


@pytest.mark.parametrize("name", ["retinanet", "fcos", "ssd", "faster-rcnn"])
def test_the_detections_are_torchvisions(name):
    model = hosts.build(name)
    ak.patch(model)
    loaded = ak.load_model(model)
    assert model.training
    ak.unpatch(model)
    with torch.no_grad():
        [theirs] = model.eval()([torch.from_numpy(PHOTO).permute(2, 0, 1) / 255])
    [ours] = loaded.predict(PHOTO)
    seen = (theirs["boxes"][:, 2:] > theirs["boxes"][:, :2]).all(dim=1)
    assert seen.sum() > 5
    ids = torch.tensor(list(map(int, ours["names"])))
    expected = {key: values[seen] for key, values in theirs.items()}
    assert_same_detections(ours | {"labels": ids}, expected, pixels=0.02, score=1e-4, capped=True)
