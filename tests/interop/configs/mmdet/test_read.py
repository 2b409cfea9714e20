import pytest

import anchorkit as ak
from anchorkit.interop.configs.mmdet.python_config import read_python_config

SSD = """
model = dict(bbox_head=dict(type='SSDHead', anchor_generator=dict(
    type='SSDAnchorGenerator', scale_major=False, input_size=300, basesize_ratio_range=({}, 0.9),
    strides=[8, 16, 32, 64, 100, 300], ratios=[[2], [2, 3], [2, 3], [2, 3], [2], [2]])))
"""
YOLO = """
model = dict(train_cfg={}, bbox_head=dict(type='YOLOV3Head', anchor_generator=dict(
    type='YOLOAnchorGenerator', base_sizes=[[(90, 60)], [(10, 20)]], strides=[32, 16])))
"""
TWO_STAGE = """
model = dict(
    rpn_head=dict(type='RPNHead', loss_bbox=dict(type='L1Loss'), anchor_generator=dict(
        type='AnchorGenerator', scales=[8], ratios=[1.0], strides=[4, 8], center_offset=0.5)),
    roi_head=dict(bbox_head=dict(num_classes=3, loss_bbox=dict(type='L1Loss'))),
    train_cfg=dict(
        rpn=dict(sampler=dict(type='RandomSampler', num=128, pos_fraction=0.25)),
        rpn_proposal=dict(nms_pre=3000, max_per_img=500),
        rcnn=dict(assigner=dict(
            type='MaxIoUAssigner', pos_iou_thr=0.6, neg_iou_thr=0.4, match_low_quality=False))))
"""


def test_every_setting_of_a_retinanet_carries_over(sample):
    assert ak.load_recipe(sample("mmdet.py")) == ak.Recipe(
        framework="mmdet",
        num_classes=7,
        resize=ak.ShortSide(600, 1000, pad_multiple=64),
        generator=ak.SizeRatioAnchors(
            [[24, 24 * 2**0.5], [48, 48 * 2**0.5]], [0.5, 2], [8, 16], order="ratio-first"
        ),
        assigner=ak.IoUAssigner(0.3, 0.6, "claim-ties", min_promoted_iou=0.2),
        border=ak.Border(4, before_matching=True),
        coder=ak.DeltaCoder((10, 10, 5, 5)),
        box_loss=ak.SmoothL1Loss(0.11),
        criterion=ak.AnchorLoss(ak.FocalLoss(0.3, 1.5), class_weight=2, box_weight=3),
        selector=ak.TopPerLevel(0.1, 500),
        postprocess=ak.Postprocess(min_side=0, max_detections=50),
        nms=ak.NMS(0.6),
    )


def test_two_stages(write):
    recipe = ak.load_recipe(write("a.py", TWO_STAGE))
    assert recipe.generator == ak.SizeRatioAnchors([[32], [64]], [1], [4, 8], 0.5, "ratio-first")
    assert recipe.criterion == ak.AnchorLoss(ak.FocalLoss(None, 0), ak.BalancedSampler(128, 0.25), "sampled")
    assert recipe.training_proposals == ak.TrainingProposals(3000, None, 500)
    assert (recipe.num_classes, recipe.box_head) == (3, ak.BoxHead(0.6, (0, 0.4)))


@pytest.mark.parametrize(("smallest", "preset"), [(0.2, "ssd300"), (0.15, "ssd300-torchvision")])
def test_ssd_sizes_are_those_of_the_voc_and_coco_models(write, smallest, preset):
    recipe = ak.load_recipe(write("a.py", SSD.format(smallest)))
    assert recipe.generator.sizes == ak.preset(preset).generator.sizes
    assert (recipe.assigner.promotion, recipe.resize) == ("claim-first", ak.Stretch((300, 300)))


def test_atss_by_a_child_that_deletes_the_assigner(sample, write):
    sample("mmdet.py")
    text = """_base_ = 'mmdet.py'
model = dict(bbox_head=dict(type='ATSSHead'),
             train_cfg=dict(assigner=dict(_delete_=True, type='ATSSAssigner', topk=7)))"""
    with pytest.warns(UserWarning, match="centerness"):
        recipe = ak.load_recipe(write("atss.py", text))
    assert (recipe.assigner, recipe.num_classes) == (ak.ATSSAssigner(7), 7)


GRID = "dict(assigner=dict(type='GridAssigner', pos_iou_thr=0.6, neg_iou_thr=0.4))"


@pytest.mark.filterwarnings("ignore:.*darknet's box loss")
def test_yolo_has_mmdetections_assigner_or_without_one_darknets(write):
    recipe = ak.load_recipe(write("a.py", YOLO.format(GRID)))
    assert recipe.generator == ak.ShapeAnchors([[(10, 20)], [(90, 60)]], [16, 32])
    assert recipe.assigner == ak.GridAssigner(0.4, 0.6)
    ak.save_recipe(recipe, stored := write("stored.yaml", ""))
    assert ak.load_recipe(stored) == recipe
    with pytest.warns(UserWarning, match="darknet's assignment"):
        assert ak.load_recipe(write("a.py", YOLO.format(None))).assigner == ak.ShapeAssigner()


@pytest.mark.filterwarnings("ignore:.*darknet's box loss")
def test_an_early_config_keeps_its_stages_beside_the_model(write):
    text = YOLO.replace("train_cfg={}, ", "") + f"train_cfg = {GRID}\ntest_cfg = dict(nms=dict(iou_thr=0.3))"
    recipe = ak.load_recipe(write("a.py", text))
    assert (recipe.assigner, recipe.nms) == (ak.GridAssigner(0.4, 0.6), ak.NMS(0.3))


@pytest.mark.parametrize(
    ("head", "warning"),
    [("GFLHead", "RetinaNet's coder"), ("PISARetinaHead", "weigh the samples"), ("PAAHead", "candidates")],
)
def test_other_heads_on_the_same_rules_say_what_is_left_out(sample, head, warning):
    plain = ak.load_recipe(sample("mmdet.py"))
    with pytest.warns(UserWarning, match=warning):
        recipe = ak.load_recipe(sample("mmdet.py", "RetinaHead", head))
    assert (recipe.generator, recipe.assigner) == (plain.generator, plain.assigner)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_heads_whose_own_settings_choose_the_rule(write):
    def read(head, train=""):
        return ak.load_recipe(write("a.py", f"model = dict(bbox_head=dict({head}), train_cfg=dict({train}))"))

    vfnet = read("type='VFNetHead'")
    assert (vfnet.assigner, vfnet.generator.sizes[0]) == (ak.ATSSAssigner(9), (64,))
    assert read("type='VFNetHead', use_atss=False").generator == ak.AnchorPoints((8, 16, 32, 64, 128))
    anchors = "anchor_generator=dict(type='AnchorGenerator', scales=[8], ratios=[1], strides=[8])"
    tood = read(f"type='TOODHead', {anchors}", "alpha=2, assigner=dict(type='TaskAlignedAssigner', topk=11)")
    assert tood.assigner == ak.TaskAlignedAssigner(11, 2, 6, "iou", min_side=0)
    yolox = read("type='YOLOXHead'", "assigner=dict(type='SimOTAAssigner', candidate_topk=7, cls_weight=2)")
    assert yolox.assigner == ak.SimOTAAssigner(2.5, 7, 1.5)


def test_an_unknown_head_with_a_plain_generator_and_assigner_gives_its_geometry(sample, write):
    plain = ak.load_recipe(sample("mmdet.py"))
    edits = (
        "RetinaHead",
        "MyHead",
        "target_stds",
        "type='MyCoder', stds",
        "allowed_border",
        "own=1, allowed_border",
    )
    with pytest.warns(UserWarning, match="'MyHead'. anchorkit does not know that head"):
        recipe = ak.load_recipe(sample("mmdet.py", *edits))
    for part in ("generator", "assigner", "border", "resize", "num_classes"):
        assert getattr(recipe, part) == getattr(plain, part)

    rule = "rpn=dict(assigner=dict(type='MaxIoUAssigner', pos_iou_thr=0.8, neg_iou_thr=0.2), "
    with pytest.warns(UserWarning, match="'MyRPNHead'"):
        recipe = ak.load_recipe(write("a.py", TWO_STAGE.replace("'RPN", "'MyRPN").replace("rpn=dict(", rule)))
    assert (recipe.generator.strides, recipe.assigner.positive_iou, recipe.num_classes) == ((4, 8), 0.8, 3)


def test_an_unknown_head_with_another_assigner_is_refused(sample, refusal):
    assert "'MyHead'" in refusal(sample("mmdet.py", "RetinaHead", "MyHead", "MaxIoUAssigner", "MyAssigner"))


def test_a_trackers_detector_is_read(sample):
    plain = ak.load_recipe(sample("mmdet.py"))
    wrapped = sample("mmdet.py")
    wrapped.write_text(wrapped.read_text() + "\nmodel = dict(type='ByteTrack', detector=model)")
    assert ak.load_recipe(wrapped) == plain


@pytest.mark.parametrize(
    ("step", "resize"),
    [
        ("type='Resize', scale=(640, 448)", ak.Stretch((448, 640))),
        ("type='Resize', scale=(640, 480)", ak.PaddedStretch((480, 640), 64)),
        (
            "type='MultiScaleFlipAug', img_scale=(900, 500), "
            "transforms=[dict(type='Resize', keep_ratio=True)]",
            ak.ShortSide(500, 900, pad_multiple=64),
        ),
    ],
)
def test_resize(sample, step, resize):
    path = sample("mmdet.py", "type='Resize', scale=(1000, size), keep_ratio=True", step)
    assert ak.load_recipe(path).resize == resize


@pytest.mark.parametrize(
    "step",
    [
        "type='RandomResize', scale=[(1000, 480), (1000, 800)], keep_ratio=True",
        "type='RandomResize', scale=(1024, 1024), ratio_range=(0.1, 2.0), keep_ratio=True",
        "type='RandomChoiceResize', scales=[480, 600], resize_type='ResizeShortestEdge', max_size=1000",
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_test_size_among_trainings_stands(sample, step):
    path = sample("mmdet.py", "size =", f"train_pipeline = [dict({step})]\nsize =")
    assert ak.load_recipe(path).resize == ak.ShortSide(600, 1000, pad_multiple=64)


def test_an_unknown_resize_is_not_taken_for_none(sample):
    with pytest.warns(UserWarning, match="MyResize"):
        recipe = ak.load_recipe(
            sample("mmdet.py", "size =", "train_pipeline = [dict(type='MyResize')]\nsize =")
        )
    assert recipe.resize.short_side == 600


def test_a_test_size_that_training_never_uses_gives_way(sample):
    training = "train_pipeline = [dict(type='Resize', scale=(2000, 1200), keep_ratio=True)]\nsize ="
    with pytest.warns(UserWarning, match="training's"):
        assert ak.load_recipe(sample("mmdet.py", "size =", training)).resize.short_side == 1200


@pytest.mark.parametrize(("old", "new"), [("'nms'", "'soft_nms'"), ("'FocalLoss'", "'GHMC'")])
def test_another_loss_or_nms_is_a_warning(sample, old, new):
    with pytest.warns(UserWarning, match=new):
        assert ak.load_recipe(sample("mmdet.py", old, new)).assigner.positive_iou == 0.6


def test_the_syntax_of_inheritance(write):
    write("base.py", "a = dict(b=dict(c=1, d=2), e=[1, 2])\ngone = 1")
    text = """'''A docstring.'''
copy = {{_base_.a.e}}
_base_ = ['base.py']
_base_.a.update(b=dict(c=5))
_base_.a.e[0] = 7
del _base_.gone
x, y = 2, 3
copy.append(x * y)
a = dict(f=f'{x}.json')
"""
    assert read_python_config(write("child.py", text)) == {
        "a": {"b": {"c": 5, "d": 2}, "e": [7, 2], "f": "2.json"},
        "copy": [1, 2, 6],
        "x": 2,
        "y": 3,
    }


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("'RetinaHead'", "'FSAFHead'", "bbox_head.type is 'FSAFHead'"),
        ("'RetinaHead'", "'FreeAnchorRetinaHead'", "bbox_head.type is 'FreeAnchorRetinaHead'"),
        ("'RetinaHead'", "'FCOSHead', strides=[8, 16]", "regress_ranges is not set"),
        ("'RetinaHead'", "'YOLOXHead'", "assigner.type is 'MaxIoUAssigner'"),
        ("[8, 16]", "[7.97, 16]", "whole pixels"),
        ("scale=(1000, size)", "scale_factor=(1.0, 2.0)", "one factor for both axes"),
        ("'AnchorGenerator'", "'LegacyAnchorGenerator'", "LegacyAnchorGenerator"),
        ("'MaxIoUAssigner'", "'HungarianAssigner'", "HungarianAssigner"),
        ("min_pos_iou=0.2", "ignore_iof_thr=0.5", "ignore_iof_thr is 0.5"),
        ("min_pos_iou=0.2", "iou_calculator=dict(type='Wasserstein')", "iou_calculator"),
        ("min_pos_iou", "min_pos_io", "Did you mean 'min_pos_iou'?"),
        ("neg_iou_thr=0.3", "neg_iou_thr=(0.1, 0.3)", "neg_iou_thr is (0.1, 0.3)"),
        ("[8, 16]", "[(8, 4), 16]", "one stride for both axes"),
        ("[8, 16]", "[8, 16], base_sizes=[1, 2, 3]", "3 entries for 2 strides"),
        ("[8, 16]", "[8, 16], centers=[(4, 4), (4, 4)]", "centers"),
        ("[8, 16]", "[8, 16], scales=[8]", "octave_base_scale is set too"),
        ("size = 600", "import os", "line 1: 'import os'"),
        ("size = 600", "size = open('x')", "line 1: \"open('x')\""),
        ("size = 600", "while True: pass", "line 1: 'while True:'"),
        ("size = 600", "size = 600\nloop = {}\nloop['a'] = loop", "nested past the limit"),
        ("size = 600", "size = [0] * 999\n" + "size = [size, size]\n" * 40, "steps and values"),
        ("(1000, size)", "(1000, side)", "'side' has no value"),
        ("max_per_img=50))", "max_per_img=50)", "line 2"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(sample, refusal, old, new, named):
    assert named in refusal(sample("mmdet.py", old, new))


def test_two_bases_may_not_set_one_variable(write, refusal):
    write("a.py", "model = dict()")
    assert "two of its bases set 'model'" in refusal(write("b.py", "_base_ = ['a.py', 'a.py']"))
