import re
import warnings

import pytest
import torch
from support import hosts
from support.config_cases import FREE
from torch import nn
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RPNHead

import anchorkit as ak

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Pyramid(nn.Module):
    out_channels = 4

    def __init__(self, strides):
        super().__init__()
        self.strides, self.mix = strides, nn.Conv2d(3, 4, 1)

    def forward(self, images):
        pooled = (nn.functional.max_pool2d(images, stride, ceil_mode=True) for stride in self.strides)
        return {str(level): self.mix(maps) for level, maps in enumerate(pooled)}


def run(code, names):
    exec(code, names)
    return names


def commented_code(text):
    """Return the snippet's two ways to use the generator: in a constructor, and on a ready-made model."""
    return [re.sub(r"(?m)^#   ", "", code) for code in re.findall(r"(?m)(?:^#   .*\n)+", text)]


def torchvision_anchors(text, recipe, size):
    maps = [torch.empty(1, 1, *level.grid_size) for level in recipe.anchors(size).levels]
    return run(text, {})["anchor_generator"](ImageList(torch.empty(1, 3, *size), [size]), maps)[0]


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("retinanet-torchvision", FREE),
        ("faster-rcnn-torchvision", {}),
        ("ssd300-torchvision", {}),
        ("ssd512", {}),
    ],
)
def test_torchvision_generates_our_anchors(name, keywords):
    recipe = ak.preset(name, **keywords)
    with warnings.catch_warnings(action="error"):
        text = ak.export_config(recipe, "torchvision")
    size = recipe.resize.input_size
    torch.testing.assert_close(
        torchvision_anchors(text, recipe, size), recipe.anchors(size).boxes, rtol=0, atol=1e-4
    )


def test_the_warning_gives_torchvisions_real_differences():
    recipe, size = ak.preset("retinanet", **FREE), (800, 1344)
    with pytest.warns(UserWarning) as caught:
        text = ak.export_config(recipe, "torchvision")
    edge, centre = map(float, re.findall(r"([\d.]+) px", str(caught[0].message)))
    theirs = torchvision_anchors(text, recipe, size).view(-1, 3, 3, 4).transpose(1, 2).reshape(-1, 4)
    start, end = (theirs - recipe.anchors(size).boxes).split(2, dim=1)
    assert edge == pytest.approx(float((end - start).abs().max() / 2), abs=0.01)
    assert centre == pytest.approx(float((end + start).abs().max() / 2), abs=0.1)


@pytest.mark.parametrize("name", ["retinanet", "faster-rcnn", "ssd300"])
def test_the_comments_build_a_working_torchvision_model(name):
    poles = {} if name == "ssd300" else {"ratios": [30, 20]}
    recipe = ak.preset(name, **poles)
    text, backbone = ak.export_config(recipe, "torchvision"), Pyramid(recipe.generator.strides)
    if name == "ssd300":
        backbone.out_channels = [4] * 6
    names = run(text, {"backbone": backbone, "num_classes": 2})
    targets = [{"boxes": torch.tensor([[20.0, 4, 22, 60]]), "labels": torch.tensor([1])}]
    constructor, ready_made = commented_code(text)
    for code in (constructor, ready_made):
        model = run(code, names)["model"]
        model.transform.min_size = (64,)
        assert sum(model([torch.rand(3, 64, 64)], targets).values()).isfinite()


@pytest.mark.parametrize("name", ["retinanet", "faster-rcnn"])
@pytest.mark.parametrize(
    ("resize", "expected"),
    [
        (ak.ShortSide(60, 999), (60, 120, 64, 128)),
        (ak.ShortSide(40, 999, pad_multiple=128), (40, 80, 128, 128)),
        (ak.Stretch((70, 96)), (70, 96, 70, 96)),
        (ak.PaddedStretch((70, 96)), (70, 96, 96, 96)),
        (ak.Rescale(), (100, 200, 128, 224)),
        (ak.Letterbox((96, 96)), (48, 96, 64, 96)),
    ],
)
def test_the_torchvision_model_scales_images_as_the_recipe_does(name, resize, expected):
    recipe = ak.preset(name, resize=resize)
    text = ak.export_config(recipe, "torchvision")
    names = run(text, {"backbone": Pyramid(recipe.generator.strides), "num_classes": 2})
    constructor, ready_made = commented_code(text)
    stock = hosts.build(name, fixed_size=(50, 50))
    for model in (run(constructor, names)["model"], run(ready_made, names | {"model": stock})["model"]):
        images, _ = model.transform([torch.rand(3, 100, 200)])
        assert (*images.image_sizes[0], *images.tensors.shape[2:]) == expected


@pytest.mark.parametrize("family", ["retinanet-v2", "faster-rcnn", "ssd", "ssdlite"])
def test_a_ready_made_model_takes_the_thresholds_and_keeps_its_kind_of_head(family):
    model = hosts.build(family)
    if family == "faster-rcnn":
        model.rpn.head = RPNHead(hosts.WIDTH, 6, conv_depth=2)
    low, ratios = (0.35, [[2, 3]] * 3) if family.startswith("ssd") else (0.2, [0.25, 1, 2, 4])
    recipe = ak.recipe_from_model(model).replace(ratios=ratios, background_iou=low, positive_iou=0.35)
    layers = [type(layer) for layer in model.modules()]
    names = run(ak.export_config(recipe, "torchvision"), {"model": model, "num_classes": hosts.CLASSES})
    run(commented_code(ak.export_config(recipe, "torchvision"))[1], names)
    assert ak.recipe_from_model(model) == recipe
    assert [type(layer) for layer in model.modules()] == layers
    assert sum(model(*hosts.batch()).values()).isfinite()
