"""Patched detectron2 models beside stock ones. docs/patch.md says how to install what this needs."""

import copy
import pickle

import pytest
import torch
from support import hosts
from torch import nn

import anchorkit as ak

pytest.importorskip("detectron2")
pytestmark = pytest.mark.filterwarnings("ignore:A detectron2 model does not know")

from detectron2 import model_zoo, modeling  # noqa: E402
from detectron2.modeling.anchor_generator import RotatedAnchorGenerator  # noqa: E402
from detectron2.modeling.matcher import Matcher  # noqa: E402
from detectron2.modeling.meta_arch import retinanet  # noqa: E402
from detectron2.modeling.proposal_generator import RPN, rpn  # noqa: E402
from detectron2.structures import Boxes, ImageList, Instances  # noqa: E402
from detectron2.utils.events import EventStorage  # noqa: E402

CONFIGS = {
    "retinanet": "COCO-Detection/retinanet_R_50_FPN_1x.yaml",
    "rpn": "COCO-Detection/rpn_R_50_FPN_1x.yaml",
    "faster-rcnn": "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml",
}
SMALL = {
    "BACKBONE.NAME": "TinyBackbone",
    "PIXEL_MEAN": [0.5] * 3,
    "PIXEL_STD": [0.25] * 3,
    "ANCHOR_GENERATOR.SIZES": [[14, 20.5], [30, 44], [60, 85]],
    "RETINANET.IN_FEATURES": ["0", "1", "2"],
    "RETINANET.NUM_CLASSES": hosts.CLASSES,
    "RETINANET.TOPK_CANDIDATES_TEST": 60,
    "RPN.IN_FEATURES": ["0", "1", "2"],
    "RPN.BATCH_SIZE_PER_IMAGE": 4000,  # every anchor
    "RPN.PRE_NMS_TOPK_TRAIN": 50,
    "RPN.PRE_NMS_TOPK_TEST": 40,
    "RPN.POST_NMS_TOPK_TRAIN": 45,
    "RPN.POST_NMS_TOPK_TEST": 30,
    "ROI_HEADS.IN_FEATURES": ["0", "1"],
    "ROI_HEADS.NUM_CLASSES": hosts.CLASSES,
    "ROI_BOX_HEAD.FC_DIM": 16,
}


@modeling.BACKBONE_REGISTRY.register()
class TinyBackbone(hosts.Backbone, modeling.Backbone):
    size_divisibility = 32

    def __init__(self, *_):
        super().__init__()
        self._out_features = ["0", "1", "2"]
        self._out_feature_strides = {"0": 8, "1": 16, "2": 32}
        self._out_feature_channels = dict.fromkeys("012", hosts.WIDTH)


@pytest.fixture(autouse=True)
def storage():
    with EventStorage() as events:
        yield events


def build(family, settings):
    config = model_zoo.get_config(CONFIGS[family])
    config.merge_from_list([item for key, value in settings.items() for item in (f"MODEL.{key}", value)])
    config.MODEL.DEVICE = "cpu"
    torch.manual_seed(0)
    return modeling.build_model(config)


def twins(family, settings=None):
    stock = hosts.lively(build(family, SMALL | (settings or {})))
    patched = copy.deepcopy(stock)
    ak.patch(patched)
    return stock, patched


def batch(*arguments, **keywords):
    inputs = []
    for image, target in zip(*hosts.batch(*arguments, **keywords), strict=True):
        height, width = image.shape[-2:]
        instances = Instances((height, width), gt_boxes=Boxes(target["boxes"]), gt_classes=target["labels"])
        inputs.append({"image": image, "instances": instances, "height": 2 * height, "width": 2 * width})
    return inputs


def fields(instances):
    columns = {name: getattr(column, "tensor", column) for name, column in instances.get_fields().items()}
    return columns | {"size": instances.image_size}


def assert_same(stock, patched):
    inputs = batch()
    with EventStorage() as events:
        hosts.assert_same_step(stock, patched, inputs)
    assert events.histories()
    for history in events.histories().values():
        (theirs, _), (ours, _) = history.values()
        assert ours == theirs
    with torch.no_grad():
        expected, found = (
            [fields(*image.values()) for image in model.eval()(inputs)] for model in (stock, patched)
        )
    assert len(next(iter(expected[0].values())))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *[(family, {}) for family in CONFIGS],
        ("retinanet", {"RETINANET.FOCAL_LOSS_ALPHA": -1.0, "RETINANET.FOCAL_LOSS_GAMMA": 1.5}),
        ("retinanet", {"RETINANET.SMOOTH_L1_LOSS_BETA": 0.1, "RETINANET.BBOX_REG_WEIGHTS": (4, 3, 2, 1)}),
        *[("retinanet", {"RETINANET.BBOX_REG_LOSS_TYPE": kind}) for kind in ("giou", "diou", "ciou")],
        ("retinanet", {"RETINANET.IOU_THRESHOLDS": [0.45], "RETINANET.IOU_LABELS": [0, 1]}),
        ("retinanet", {"ANCHOR_GENERATOR.OFFSET": 0.5, "ANCHOR_GENERATOR.ASPECT_RATIOS": [[1 / 3, 2.5]]}),
        ("rpn", {"RPN.BOUNDARY_THRESH": 0}),
        ("rpn", {"RPN.BOUNDARY_THRESH": 6, "PROPOSAL_GENERATOR.MIN_SIZE": 12}),
        ("rpn", {"RPN.LOSS_WEIGHT": 2.0, "RPN.BBOX_REG_LOSS_WEIGHT": 3.0, "RPN.BBOX_REG_LOSS_TYPE": "giou"}),
    ],
    ids=str,
)
def test_losses_gradients_logs_and_detections_on_a_padded_batch(family, settings):
    assert_same(*twins(family, settings))


@pytest.mark.parametrize("family", CONFIGS)
def test_twenty_optimiser_steps_stay_together(family):
    batches = [[batch(seed % 2, counts=(4, 2))] for seed in range(20)]
    expected, found = (hosts.train(model, batches) for model in twins(family))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    assert abs(expected[-2] / expected[0] - 1) > 0.01  # RetinaNet's rises, as its normaliser falls from 100


def test_the_running_normaliser_carries_across_patch_and_unpatch():
    stock, patched = twins("retinanet")
    for seed, change in enumerate([ak.unpatch, ak.patch, ak.patch, ak.unpatch]):
        change(patched)
        hosts.assert_same_step(stock, patched, batch(seed, counts=(0, 0) if seed == 2 else (4, 2)))
        assert patched.loss_normalizer == stock.loss_normalizer != 100


def test_changes_after_patching_take_effect():
    stock, patched = twins("retinanet")
    assert_same(stock, patched)
    for model in (stock, patched):
        model.test_score_thresh, model.test_nms_thresh, model.max_detections_per_image = 0.02, 0.2, 7
        model.anchor_matcher = Matcher([0.2, 0.3], [0, -1, 1])
        next(iter(model.anchor_generator.cell_anchors)).mul_(1.2)
    assert_same(stock, patched)


def test_a_small_budget_logs_the_frameworks_counts(storage):
    for model in twins("rpn", {"RPN.BATCH_SIZE_PER_IMAGE": 10}):
        model(batch())
    positives, negatives = (storage.history(f"rpn/num_{kind}_anchors").values() for kind in ("pos", "neg"))
    assert (positives[1], negatives[1]) == (positives[0], negatives[0])
    assert positives[1][0] + negatives[1][0] == pytest.approx(10)


@pytest.mark.parametrize("label", [-1, hosts.CLASSES])
def test_labels_outside_the_classes_mean_what_they_mean_to_the_framework(label):
    inputs = batch()
    inputs[0]["instances"].gt_classes[0] = label
    hosts.assert_same_step(*twins("retinanet"), inputs)


def test_divergence_still_raises():
    _, patched = twins("rpn")
    nn.init.constant_(patched.proposal_generator.rpn_head.anchor_deltas.bias, torch.nan)
    with pytest.raises(FloatingPointError, match="diverged"):
        patched(batch())


def test_a_bare_rpn():
    model, inputs = twins("rpn")[0], batch()
    stock, patched = model.proposal_generator, copy.deepcopy(model.proposal_generator)
    assert ak.patch(patched).startswith("model (RPN) patched")
    images = ImageList.from_tensors([image["image"] for image in inputs], 32)
    arguments = images, model.backbone(images.tensor), [image["instances"] for image in inputs]
    (expected, losses), (found, ours) = stock(*arguments), patched(*arguments)
    torch.testing.assert_close(ours, losses, rtol=1e-5, atol=0)
    torch.testing.assert_close(list(map(fields, found)), list(map(fields, expected)), rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", ["retinanet", "rpn"])
def test_pickling_autocast_and_the_state_dict(family):
    stock, patched = twins(family)
    patched.backbone = nn.Identity()  # pickle cannot import this file by name
    patched = pickle.loads(pickle.dumps(patched))
    patched.backbone = copy.deepcopy(stock.backbone)
    assert "already patched" in ak.patch(patched)
    assert list(patched.state_dict()) == list(stock.state_dict())
    with torch.autocast("cpu", torch.bfloat16):
        losses = patched(batch())
    torch.testing.assert_close(losses, stock(batch()), rtol=0.03, atol=0)


class OwnLosses(RPN):
    def losses(self, *arguments):
        return {}


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("__class__", OwnLosses, "OwnLosses.losses is not detectron2's own"),
        ("anchor_matcher", Matcher([0.3, 0.7], [-1, 0, 1]), r"labels are \[-1, 0, 1\]"),
        (
            "anchor_generator",
            RotatedAnchorGenerator(sizes=[8], aspect_ratios=[1], strides=[8], angles=[0]),
            "RotatedAnchorGenerator in the place of",
        ),
    ],
)
def test_what_we_cannot_reproduce_is_refused(name, value, reason):
    model = build("rpn", SMALL)
    setattr(model.proposal_generator, name, value)
    before = type(model.proposal_generator)
    with pytest.raises(ak.AnchorkitError, match=reason):
        ak.patch(model)
    assert type(model.proposal_generator) is before


@pytest.mark.parametrize(
    ("family", "owner", "name"),
    [
        ("retinanet", retinanet, "sigmoid_focal_loss_jit"),
        ("retinanet", retinanet, "pairwise_iou"),
        ("retinanet", retinanet, "batched_nms"),
        ("retinanet", retinanet.RetinaNet, "forward_training"),
        ("retinanet", modeling.box_regression, "smooth_l1_loss"),
        ("rpn", rpn, "subsample_labels"),
        ("rpn", modeling.proposal_generator.proposal_utils, "batched_nms"),
        ("rpn", RPN, "forward"),
    ],
)
def test_a_monkeypatch_is_refused_before_and_after_patching(monkeypatch, family, owner, name):
    stock, patched = twins(family)
    monkeypatch.setattr(owner, name, lambda *_, **__: None)
    for call in lambda: ak.patch(stock), lambda: patched(batch()):
        with pytest.raises(ak.AnchorkitError, match=f"{name} (has been replaced|is not detectron2's own)"):
            call()


@pytest.mark.parametrize("family", ["retinanet", "rpn"])
def test_a_hook_on_the_anchor_generator_still_runs(family):
    models = twins(family)
    for model in models:
        generator = getattr(model, "proposal_generator", model).anchor_generator
        generator.register_forward_hook(lambda _, __, levels: [Boxes(level.tensor + 3) for level in levels])
    assert_same(*models)


@pytest.mark.parametrize("family", ["retinanet", "faster-rcnn"])
def test_stock_models_give_their_presets(family):
    with pytest.warns(UserWarning, match="assumes 800 and 1333"):
        recipe = ak.recipe_from_model(build(family, {}))
    preset = ak.preset(family)
    assert torch.equal(recipe.anchors().boxes, preset.anchors().boxes)
    assert recipe.generator.ratios == (0.5, 1, 2)
    assert recipe.generator.sizes[0][0] == 32
    assert recipe.replace(sizes=preset.generator.sizes) == preset


def test_custom_sizes_and_ratios_are_worked_out():
    model = build("rpn", SMALL | {"ANCHOR_GENERATOR.ASPECT_RATIOS": [[0.33, 1 / 7, 4]]})
    expected = ak.SizeRatioAnchors(SMALL["ANCHOR_GENERATOR.SIZES"], (0.33, 1 / 7, 4), (8, 16, 32))
    assert ak.recipe_from_model(model).generator == expected
