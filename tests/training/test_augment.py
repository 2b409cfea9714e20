import math

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional

import anchorkit as ak
from anchorkit.geometry import oriented
from anchorkit.preprocess import as_tensor
from anchorkit.settings import Settings
from anchorkit.tiling.plan import Tiling
from anchorkit.training import augment
from anchorkit.training.augment import Pasted, Sample
from anchorkit.training.dataloader import TrainingBatches
from anchorkit.training.tile_batches import TileBatches

BARS = np.array([[50, 40, 64, 18, 0.5], [140, 50, 56, 20, 2.0], [90, 115, 70, 16, -0.3]], np.float32)


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    """An image with a red, a green and a blue bar, whose labels are their channels."""
    image = Image.fromarray(np.dstack([inside(bar, (150, 200)) for bar in BARS]).astype(np.uint8) * 255)
    file = tmp_path_factory.mktemp("bars") / "0.png"
    image.save(file)
    return ak.Dataset.from_arrays([BARS], (150, 200), labels=[[0, 1, 2]], image_paths=[file])


def inside(box, size, margin=0.0):
    """Return the mask of the pixels whose centres lie in the box, once it is widened by the margin."""
    x, y = np.meshgrid(np.arange(size[1]) + 0.5 - box[0], np.arange(size[0]) + 0.5 - box[1])
    along = x * math.cos(box[4]) + y * math.sin(box[4])
    across = y * math.cos(box[4]) - x * math.sin(box[4])
    return (abs(along) <= box[2] / 2 + margin) & (abs(across) <= box[3] / 2 + margin)


@pytest.mark.parametrize("rotation", [0, 180])
@pytest.mark.parametrize("tiling", [None, Tiling(100, whole_image=False)])
@pytest.mark.parametrize(("resize", "margin"), [(ak.Letterbox((128, 128)), 2), (ak.Stretch((96, 96)), 3)])
def test_oriented_boxes_stay_on_their_objects(bars, resize, margin, tiling, rotation):
    settings = Settings(flip="both", rotation=rotation, scale_jitter=0.5, colour_jitter=0, batch_size=1)
    arguments = bars, ak.preset("yolov8-obb", num_classes=3, resize=resize), settings
    batches = TileBatches(*arguments, tiling) if tiling else TrainingBatches(*arguments)
    regions = 0
    for step in range(16):
        [image], [target], _ = batches[step]
        boxes = target["boxes"]
        assert (boxes[:, 2] >= boxes[:, 3]).all() and (abs(boxes[:, 4] - math.pi / 4) < 1.571).all()
        ignored = np.zeros(len(boxes), bool) if target["iscrowd"] is None else target["iscrowd"]
        coloured = image.numpy() > 170
        unlabelled = coloured.copy()
        for box, label, is_ignored in zip(boxes, target["labels"], ignored, strict=True):
            unlabelled[label] &= ~inside(box, image.shape[1:], margin)
            if not is_ignored:
                assert coloured[label][inside(box, image.shape[1:], 1)].sum() > 0.55 * box[2] * box[3]
        assert not unlabelled.any()
        regions += ignored.sum()
    assert regions


@pytest.mark.parametrize(
    ("box", "piece", "ignored"),
    [
        ([30, 20, 40, 10, 0], [25, 20, 30, 10, 0], False),  # A straight cut leaves a rectangle.
        ([52, 20, 40, 10, 0], [36, 20, 8, 10, 0], True),  # A fifth is too little.
        ([40, 20, 14, 14, math.pi / 4], [40, 20, 14, 14, math.pi / 4], True),  # Half is a wedge.
        ([0, 20, 14, 14, math.pi / 4], [0, 20, 14, 14, math.pi / 4], False),  # It was labelled over the edge.
    ],
)
def test_a_badly_cut_box_is_an_ignore_region(box, piece, ignored):
    sample = Sample(Image.new("RGB", (80, 40)), (40, 80), np.float32([box]), np.array([0]), np.array([False]))
    cut = augment.collage([Pasted(sample, 0, 0, (0, 0, 40, 40))], (40, 40))
    assert oriented.iou(cut.boxes, piece) == pytest.approx([1], abs=1e-4)
    assert cut.iscrowd.tolist() == [ignored]


def test_colours_change_as_under_torchvisions_three_steps():
    image = Image.fromarray(np.random.default_rng(0).integers(60, 170, (8, 8, 3), np.uint8))
    sample = Sample(image, (8, 8), np.zeros((0, 4), np.float32), np.zeros(0, int), np.zeros(0, bool))
    brightness, contrast, saturation = np.random.default_rng(1).uniform(0.7, 1.3, 3)
    expected = functional.adjust_brightness(as_tensor(image) / 255, brightness)
    expected = functional.adjust_saturation(functional.adjust_contrast(expected, contrast), saturation)
    ours = as_tensor(augment.recoloured(sample, 0.3, np.random.default_rng(1)).image)
    torch.testing.assert_close(ours.float(), 255 * expected, rtol=0, atol=1)
