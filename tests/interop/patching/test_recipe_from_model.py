import copy

import pytest
import torch
from support import hosts
from support.hosts import CLASSES, FAMILIES, batch, build
from torch import nn
from torchvision.models import detection

import anchorkit as ak


def assert_same_anchors(recipe, model, image):
    images, _ = model.transform([image])
    placed = recipe.resize.place([image.shape[-2:]])
    assert placed.resized.tolist() == [list(images.image_sizes[0])]
    assert placed.padded.tolist() == [list(images.tensors.shape[-2:])]
    generator = getattr(model, "rpn", model).anchor_generator
    expected = generator(images, list(model.backbone(images.tensors).values()))[0]
    assert torch.equal(recipe.anchors(placed.padded[0].tolist()).boxes, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_recipe_resizes_and_lays_anchors_as_the_model_does(family, tmp_path):
    model = build(family)
    recipe = ak.recipe_from_model(model)
    assert recipe.generator.strides == (8, 16, 32)
    assert recipe.num_classes == (CLASSES if family.startswith(("retinanet", "fcos")) else CLASSES - 1)
    for image in batch()[0]:
        assert_same_anchors(recipe, model, image)

    ak.save_recipe(recipe, tmp_path / "recipe.yaml")
    assert ak.load_recipe(tmp_path / "recipe.yaml") == recipe
    ak.patch(model)
    assert ak.recipe_from_model(nn.Sequential(model)) == recipe


@pytest.mark.parametrize(
    ("make", "preset", "classes"),
    [
        (detection.retinanet_resnet50_fpn, "retinanet-torchvision", 91),
        (detection.fcos_resnet50_fpn, "fcos", 91),
        (detection.fasterrcnn_resnet50_fpn, "faster-rcnn-torchvision", 90),
        (detection.ssd300_vgg16, "ssd300-torchvision", 90),
    ],
)
def test_stock_models_give_their_presets(make, preset, classes):
    with torch.device("meta"):  # only shapes matter here, and real weights take seconds
        model = make(weights_backbone=None)
    generator = getattr(model, "rpn", model).anchor_generator
    if preset != "ssd300-torchvision":  # its anchors, unlike its weights, need their values
        generator.__init__(generator.sizes, generator.aspect_ratios)
    if preset == "faster-rcnn-torchvision":
        model.roi_heads.box_roi_pool.forward = lambda *_: torch.empty(1, 256, 7, 7, device="meta")
    assert ak.recipe_from_model(model) == ak.preset(preset, num_classes=classes)


@pytest.mark.parametrize("family", ["ssdlite", "faster-rcnn"])
def test_modes_statistics_and_random_numbers_are_undisturbed(family):
    model = build(family).train()
    model.backbone.stages.eval()
    modes, state = [module.training for module in model.modules()], copy.deepcopy(model.state_dict())
    random = torch.get_rng_state()
    ak.recipe_from_model(model)
    assert [module.training for module in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)


def test_a_fixed_size_is_padded_as_torchvision_pads_it(tmp_path):
    model = build("retinanet", fixed_size=(100, 70))
    recipe = ak.recipe_from_model(model)
    assert recipe.resize.input_size == (96, 128)
    assert_same_anchors(recipe, model, batch()[0][0])
    ak.save_recipe(recipe, tmp_path / "recipe.yaml")
    assert ak.load_recipe(tmp_path / "recipe.yaml") == recipe


def test_a_model_that_skips_the_resize_trains_on_the_images_own_sizes(tmp_path):
    model = build("faster-rcnn", _skip_resize=True)
    with pytest.warns(UserWarning, match="Testing uses ShortSide"):
        recipe = ak.recipe_from_model(model)
    assert_same_anchors(recipe, model, batch()[0][1])
    assert recipe.replace(image_size=(64, 90)).resize == ak.ShortSide(64, 90)
    ak.save_recipe(recipe, tmp_path / "recipe.yaml")
    assert ak.load_recipe(tmp_path / "recipe.yaml") == recipe


def test_custom_settings_arrive():
    model = build("faster-rcnn", min_size=(64, 80), rpn_fg_iou_thresh=0.6, box_nms_thresh=0.4)
    recipe = ak.recipe_from_model(model)
    assert recipe.resize == ak.ShortSide(80, 140, "down", 32)
    assert recipe.generator.sizes == ((14, 20), (30, 44), (60, 85))
    assert recipe.assigner == ak.IoUAssigner(0.3, 0.6)
    assert recipe.training_proposals == ak.TrainingProposals(50, None, 45)
    assert (recipe.box_head.nms.iou_threshold, recipe.box_head.postprocess.max_detections) == (0.4, 12)
    assert ak.recipe_from_model(model) is not recipe


def test_cell_anchors_set_by_hand_become_shapes():
    model = build("retinanet")
    generator = model.anchor_generator
    generator.cell_anchors = [level * torch.tensor([1.5, 1, 1.5, 1]) for level in generator.cell_anchors]
    recipe = ak.recipe_from_model(model)
    assert isinstance(recipe.generator, ak.ShapeAnchors)
    assert_same_anchors(recipe, model, batch()[0][0])

    generator.cell_anchors[0] += 1
    with pytest.raises(ak.AnchorkitError, match="not centred"):
        ak.recipe_from_model(model)


def test_fcos_anchors_that_are_not_their_strides_keep_their_sizes():
    model = build("fcos", anchor_generator=hosts.anchor_generator(((4,), (10,), (32,)), (1.0,)))
    recipe = ak.recipe_from_model(model)
    assert recipe.generator.sizes == ((4,), (10,), (32,))
    assert_same_anchors(recipe, model, batch()[0][0])


def test_steps_that_do_not_fit_the_maps_get_a_warning():
    with pytest.warns(UserWarning, match="its steps make"):
        ak.recipe_from_model(build("ssd", steps=(8, 16, 64)))


def test_a_recipe_is_of_one_whole_detector():
    with pytest.raises(ak.AnchorkitError, match=r"model\.0, model\.1"):
        ak.recipe_from_model(nn.Sequential(build("ssd"), build("retinanet")))
    with pytest.raises(ak.AnchorkitError, match="whole R-CNN"):
        ak.recipe_from_model(hosts.build("faster-rcnn").rpn)
