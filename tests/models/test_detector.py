import pytest
import timm
import torch
from support.scenes import OTHER_TERMS

import anchorkit as ak

TARGETS = [
    {"boxes": torch.tensor([[8.0, 6, 40, 44], [50, 20, 70, 50]]), "labels": torch.tensor([0, 2])},
    {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)},
]
ORIENTED_TARGETS = [
    TARGETS[0] | {"boxes": torch.tensor([[24.0, 25, 38, 20, 1], [60, 35, 30, 20, -0.5]])},
    TARGETS[1] | {"boxes": torch.zeros(0, 5)},
]
ORIENTED_TERMS = {"yolov8-obb": {"dfl", "angle"}, "yolo26-obb": {"l1", "angle"}}


def tiny(recipe, backbone="test_resnet", **keywords):
    return ak.Detector(recipe, backbone, pretrained=False, width=8, **keywords)


def check_trains_and_detects(detector, size=(75, 101)):
    images = torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0))
    losses = detector(images, ORIENTED_TARGETS if detector.recipe.oriented else TARGETS)
    sum(losses.values()).backward()
    assert all(loss.isfinite() for loss in losses.values())
    # DDP waits for ever on a trainable weight that gets no gradient.
    assert [name for name, w in detector.named_parameters() if w.requires_grad and w.grad is None] == []
    with torch.no_grad():
        found = detector.eval()(images)
    assert [image["boxes"].shape[1:] for image in found] == [(5 if detector.recipe.oriented else 4,)] * 2
    return losses


@pytest.mark.parametrize("name", ak.presets())
def test_every_preset_has_a_network_at_any_size(name):
    recipe = ak.preset(name, num_classes=3)
    extra = {"roi_cls", "roi_box"} if recipe.box_head else (OTHER_TERMS | ORIENTED_TERMS).get(name, set())
    assert set(check_trains_and_detects(tiny(recipe))) == {"cls", "box"} | extra


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("retinanet", {"strides": (4, 8, 16, 32, 64, 128), "sizes": (16, 20)}),
        ("retinanet", {"strides": (1, 12), "sizes": ((8,), (20, 30, 40))}),
        ("retinanet", {"strides": (64,), "sizes": (40,)}),
        (
            "yolov5",
            {"strides": (4, 16), "shapes": (((8, 8),), ((20, 30), (30, 20))), "level_weights": (1, 1)},
        ),
    ],
)
def test_levels_and_anchor_counts_follow_the_recipe(name, changes):
    check_trains_and_detects(tiny(ak.preset(name, num_classes=3, **changes)))


@pytest.mark.parametrize("backbone", ["test_convnext", "test_vit", "test_mambaout"])
def test_other_kinds_of_backbone(backbone):
    check_trains_and_detects(
        tiny(ak.preset("retinanet", num_classes=3), backbone, freeze_stem=True), (64, 96)
    )


def test_a_backbone_whose_strided_projection_is_narrow_computes_what_timms_does():
    backbone, images = tiny("retinanet", "mobileone_s0").backbone.eval(), torch.rand(2, 3, 64, 96)
    original = timm.create_model("mobileone_s0", features_only=True).eval()
    original.load_state_dict(backbone.network.state_dict())
    ours, theirs = backbone(images)[-1], original((images - backbone.mean) / backbone.std)[-1]
    assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()
    ours.sum().backward()  # This is what crashed.


def test_an_input_too_small_for_the_backbone_is_explained():
    with pytest.raises(ak.AnchorkitError, match="'inception_v3' cannot take 64 × 64"):
        tiny("retinanet", "inception_v3").eval()(torch.rand(1, 3, 64, 64))


def test_a_frozen_stem_keeps_its_weights_and_statistics():
    detector = tiny(ak.preset("retinanet", num_classes=3), freeze_stem=True).train()
    network = detector.backbone.network
    frozen = {name.split(".")[0] for name, weight in network.named_parameters() if not weight.requires_grad}
    assert frozen == {"conv1", "bn1", "layer1"}
    detector(torch.rand(2, 3, 64, 64), TARGETS)
    assert (network.bn1.num_batches_tracked, network.layer2[0].bn1.num_batches_tracked) == (0, 1)


@pytest.mark.parametrize("name", ["retinanet", "ssd300", "yolov3"])
def test_an_untrained_head_expects_one_object_in_a_hundred_anchors(name):
    predictions = tiny(ak.preset(name, num_classes=1)).predictions(torch.rand(2, 3, 64, 64))
    if name == "ssd300":
        scores = predictions.logits.softmax(-1)[..., 1]
    else:
        scores = (predictions.objectness if name == "yolov3" else predictions.logits).sigmoid()
    assert scores.median().item() == pytest.approx(0.01, rel=0.2)


def test_bad_arguments_are_explained():
    with pytest.raises(ak.AnchorkitError, match="Did you mean 'resnet18'"):
        ak.Detector("retinanet", "resnett18")
    with pytest.raises(ak.AnchorkitError, match="width cannot be 12"):
        ak.Detector("retinanet", width=12)
    with pytest.raises(ak.AnchorkitError, match=r"\(B, 3, H, W\) tensor, not list"):
        tiny("retinanet")([torch.rand(3, 64, 64)])


@pytest.mark.parametrize(
    ("name", "architecture"), [("yolov5", "decoupled"), ("yolo26", "retinanet"), ("yolox", "yolov3")]
)
def test_the_architecture_is_a_setting_of_its_own(name, architecture):
    check_trains_and_detects(tiny(ak.preset(name, num_classes=3), architecture=architecture))


def test_an_architecture_that_cannot_give_the_head_is_refused():
    with pytest.raises(ak.AnchorkitError, match="Use architecture='decoupled'"):
        tiny("yolov8", architecture="yolov5")


def test_a_network_of_your_own():
    class OneLayer(torch.nn.Conv2d):
        def forward(self, images):
            return ak.Predictions.from_maps([super().forward(images)], num_classes=3)

    check_trains_and_detects(
        ak.Detector(ak.preset("yolox", num_classes=3, strides=[8]), network=OneLayer(3, 8, 3, 8, 1))
    )
    with pytest.raises(ak.AnchorkitError, match="must return Predictions, not Tensor"):
        ak.Detector("yolox", network=torch.nn.Identity())(torch.rand(1, 3, 64, 64))


def test_a_tall_narrow_input_gives_finite_losses_in_bfloat16():
    detector = ak.Detector(ak.preset("retinanet", num_classes=1), "test_resnet", pretrained=False, width=64)
    with torch.autocast("cpu", torch.bfloat16):
        losses = detector(torch.rand(2, 3, 640, 128), [{"boxes": [[9, 9, 50, 50]], "labels": [0]}] * 2)
    assert all(loss.isfinite() for loss in losses.values())
