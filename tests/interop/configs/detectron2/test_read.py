import pytest

import anchorkit as ak

FPN = """
MODEL:
  ANCHOR_GENERATOR: {SIZES: [[32], [64], [128], [256], [512]]}
  RPN:
    IN_FEATURES: ["p2", "p3", "p4", "p5", "p6"]
    PRE_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 1000
"""


def test_the_stock_settings_give_the_presets(sample, write):
    assert ak.load_recipe(sample("detectron2.yaml")) == ak.preset("retinanet", num_classes=7)
    assert ak.load_recipe(write("fpn.yaml", FPN)) == ak.preset("faster-rcnn")


@pytest.mark.parametrize(
    "text", ["MODEL: {}", "MODEL: {RESNETS: {RES5_DILATION: 2}, RPN: {IN_FEATURES: [res5]}}"]
)
def test_c4_and_dc5_have_one_level_and_no_padding(write, text):
    recipe = ak.load_recipe(write("a.yaml", text))
    assert (recipe.generator.strides, recipe.generator.anchors_per_cell) == ((16,), (15,))
    assert (recipe.resize.pad_multiple, recipe.selector.top_k) == (1, 6000)


def test_a_child_overrides_its_base(write):
    write("fpn.yaml", FPN)
    text = """
_BASE_: fpn.yaml
MODEL:
  ANCHOR_GENERATOR:
  RPN:
    IOU_THRESHOLDS: [0.6]
    IOU_LABELS: [0, 1]
    BOUNDARY_THRESH: 0
    BBOX_REG_WEIGHTS: (2.0, 2.0, 1.0, 1.0)
    BBOX_REG_LOSS_TYPE: giou
    BBOX_REG_LOSS_WEIGHT: 3.0
    LOSS_WEIGHT: 2.0
    NMS_THRESH: 0.8
  ROI_HEADS: {NUM_CLASSES: 3, BATCH_SIZE_PER_IMAGE: 64}
INPUT: {MIN_SIZE_TRAIN: !!python/tuple [500, 700], MIN_SIZE_TEST: 600, MAX_SIZE_TRAIN: 900}
TEST: {DETECTIONS_PER_IMAGE: 9}
"""
    assert ak.load_recipe(write("child.yaml", text)) == ak.preset(
        "faster-rcnn",
        assigner=ak.IoUAssigner(0.6, 0.6),
        border=ak.Border(0),
        weights=(2, 2, 1, 1),
        box_loss=ak.IoULoss("giou"),
        class_weight=2,
        box_weight=6,
        iou_threshold=0.8,
        num_classes=3,
        resize=ak.ShortSide(600, 900),
        box_head=ak.BoxHead(
            sampler=ak.BalancedSampler(64, 0.25), postprocess=ak.Postprocess(max_detections=9)
        ),
    )


def test_a_test_size_that_training_never_uses_gives_way(sample):
    with pytest.warns(UserWarning, match="takes its 1200"):
        assert ak.load_recipe(sample("detectron2.yaml", "(640, 800)", "(1200,)")).resize.short_side == 1200


def test_a_cascade_keeps_its_rpn_with_a_warning(write):
    with pytest.warns(UserWarning, match="CascadeROIHeads"):
        recipe = ak.load_recipe(write("a.yaml", FPN + "  ROI_HEADS: {NAME: CascadeROIHeads}"))
    assert recipe == ak.preset("faster-rcnn")


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("512 ]", "512, 1024]", "SIZES has 6 lists but MODEL.RETINANET.IN_FEATURES has 5 levels"),
        ("ASPECT_RATIOS", "ASPECT_RATIO", "Did you mean 'ASPECT_RATIOS'?"),
        ("ANCHOR_GENERATOR", "ANCHOR_GENERATORS", "Did you mean 'ANCHOR_GENERATOR'?"),
        ("  RETINANET:", "RETINANET:", "Indent it under MODEL"),
        ('"RetinaNet"', "FCOS", "META_ARCHITECTURE is 'FCOS'"),
        ("    ASPECT", "    NAME: RotatedAnchorGenerator\n    ASPECT", "RotatedAnchorGenerator"),
        ("NUM_CLASSES: 7", "IOU_LABELS: [-1, 0, 1]", "IOU_LABELS is [-1, 0, 1]"),
        ("NUM_CLASSES: 7", "IN_FEATURES: [stage3]", "IN_FEATURES is ['stage3']"),
        ("NUM_CLASSES: 7", "NUM_CLASSES: many", "NUM_CLASSES is 'many'"),
        ("[0.4, 0.5]", "[0,4, 0,5]", "IOU_THRESHOLDS is [0, 4, 0, 5]"),
        ("(640, 800)", "(640; 800)", "MIN_SIZE_TRAIN is '(640; 800)'"),
        ("2**(1.0/3)", "pow(2, 1/3)", "line 4: under the eval tag, 'pow(2, 1 / 3)'"),
        ("2**(1.0/3)", "9**9**9", "limit"),
        pytest.param("CLASSES: 7", "CLASSES: 0x" + "f" * 6000, "line 7: not a valid int", id="long-number"),
        ("apply:eval", "apply:print", "python/object/apply:print"),
    ],
)
def test_refusals(sample, refusal, old, new, named):
    assert named in refusal(sample("detectron2.yaml", old, new))


def test_nothing_is_executed(sample, refusal, tmp_path):
    mark = tmp_path / "mark"
    assert "never executed" in refusal(sample("detectron2.yaml", "2**(1.0/3)", f"open('{mark}', 'w')"))
    assert not mark.exists()
