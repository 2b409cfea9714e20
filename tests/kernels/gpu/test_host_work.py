"""What `loss` and its backward pass ask of the CPU."""

import pytest
import torch
from support.host_work import META, counted, warm_step
from support.scenes import one_image

import anchorkit as ak

ONE_STAGE = [name for name in ak.presets() if "rcnn" not in name]


@pytest.mark.parametrize("from_maps", [False, True])
@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("retinanet", 20),
        ("retinanet-torchvision", 20),
        ("yolov3", 40),
        ("yolov4", 40),
        ("yolov5", 40),
        ("yolov8", 40),
        ("fcos", 40),
        ("yolox", 40),
    ],
)
def test_a_step_takes_few_operations_and_one_upload(name, most, from_maps):
    work = warm_step(name, from_maps)
    assert "launch _screen" in work.operations
    assert len(work.operations) <= most, work.operations
    assert work.uploads == [("_to_copy.default", True)]


@pytest.mark.parametrize("from_maps", [False, True])
@pytest.mark.parametrize("name", ONE_STAGE)
def test_with_packed_targets_a_step_neither_uploads_nor_waits(name, from_maps):
    assert warm_step(name, from_maps, packed=True).uploads == []


def test_targets_on_the_cpu_travel_in_one_upload():
    recipe = ak.preset("retinanet")
    anchors = recipe.anchors((64, 64), device=META)
    with counted() as work:
        recipe.pack(anchors, one_image([1, 1, 9, 9], iscrowd=torch.tensor([0]), image_size=(50, 60)) * 3)
    assert work.uploads == [("_to_copy.default", True)]
