import pytest

import anchorkit as ak

YOLOV5 = """
model = dict(bbox_head=dict(
    type='YOLOv5Head', prior_match_thr=3.0, obj_level_weights=[2, 1], loss_obj=dict(loss_weight=0.7),
    head_module=dict(num_classes=3, featmap_strides=[16, 32]),
    prior_generator=dict(type='mmdet.YOLOAnchorGenerator',
                         base_sizes=[[(10, 20)], [(90, 60)]], strides=[16, 32])))
"""


def test_every_setting_of_a_yolov8_carries_over(sample):
    assert ak.load_recipe(sample("mmyolo.py")) == ak.preset(
        "yolov8",
        framework="mmdet",
        num_classes=7,
        image_size=(352, 608),
        strides=(4, 8),
        assigner=ak.TaskAlignedAssigner(9, 0.5, 5, "ciou", min_side=0),
        bins=12,
        box_loss=ak.IoULoss("giou"),
        criterion=ak.YoloV8Loss(5, 0.5, 1),
        selector=ak.TopPerImage(0.01, 900, multi_label=True),
        max_detections=50,
        nms=ak.NMS(0.6),
    )


def test_ppyoloe_has_one_bin_more_and_names_its_warm_up(sample):
    path = sample(
        "mmyolo.py", "YOLOv8Head", "PPYOLOEHead", "train_cfg=dict(", "train_cfg=dict(initial_epoch=4, "
    )
    with pytest.warns(UserWarning) as caught:
        assert ak.load_recipe(path).coder.bins == 13
    assert "4 epochs of ATSS" in str(caught[0].message) and "varifocal" in str(caught[1].message)


def test_yolov5_and_yolov7(write):
    recipe = ak.load_recipe(write("a.py", YOLOV5))
    assert recipe.generator == ak.ShapeAnchors([[(10, 20)], [(90, 60)]], [16, 32])
    assert recipe.assigner == ak.SideRatioAssigner(3)
    assert recipe.criterion == ak.YoloV5Loss(objectness_weight=0.7, level_weights=(2, 1))
    with pytest.warns(UserWarning, match="OTA"):
        assert ak.load_recipe(write("a.py", YOLOV5.replace("v5", "v7"))) == recipe


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("YOLOv5Head", "RTMDetHead", "RTMDetHead"),
        ("featmap_strides=[16, 32]", "featmap_strides=[8, 16]", "The anchors have [16, 32]"),
        ("prior_match_thr", "near_neighbor_thr", "near_neighbor_thr is 3.0"),
    ],
)
def test_refusals(write, refusal, old, new, named):
    assert named in refusal(write("a.py", YOLOV5.replace(old, new)))
