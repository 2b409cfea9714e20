import ast
import warnings

import pytest
import torch
import yaml
from support.config_cases import FREE, YOLOV5_STRIDES, settings_of, yolov5_with_strides

import anchorkit as ak

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FITTED_YOLO = {
    "shapes": [[(3.25, 1e-5)], [(20, 30.125)], [(50, 40)], [(300, 200)]],
    "strides": [4, 8, 16, 32],
}


@pytest.mark.parametrize(
    ("name", "keywords", "target"),
    [
        *((name, keywords, "detectron2") for name in ("retinanet", "faster-rcnn") for keywords in ({}, FREE)),
        *((name, {}, "mmdet") for name in ("retinanet", "faster-rcnn", "ssd300", "ssd512", "yolov3")),
        ("retinanet", {**FREE, "offset": 0.5}, "mmdet"),
        *((name, {}, target) for name in ("yolov3", "yolov4", "yolov5") for target in ("yolov5", "darknet")),
        *(("yolov3", FITTED_YOLO, target) for target in ("yolov5", "darknet", "mmdet")),
    ],
)
def test_an_export_reads_back_with_equal_anchors(write, name, keywords, target):
    recipe = ak.preset(name, **keywords)
    back = ak.load_recipe(write("exported", ak.export_config(recipe, target)))
    assert torch.equal(back.anchors((256, 384)).boxes, recipe.anchors((256, 384)).boxes)


@pytest.mark.parametrize(
    ("name", "target"), [("yolov3", "darknet"), ("yolov4", "darknet"), ("yolov5", "yolov5")]
)
def test_a_yolo_reads_back_whole_and_without_a_warning(write, name, target):
    recipe = ak.preset(name, num_classes=3)
    with warnings.catch_warnings(action="error"):
        assert ak.load_recipe(write("exported", ak.export_config(recipe, target))) == recipe


def test_detectron2_gets_plain_lists():
    document = yaml.safe_load(ak.export_config(ak.preset("retinanet", **FREE), "Detectron2"))
    expected = {"SIZES": FREE["sizes"], "ASPECT_RATIOS": FREE["ratios"], "OFFSET": 0}
    assert document["MODEL"]["ANCHOR_GENERATOR"] == expected


def test_the_warning_gives_mmdetections_half_stride():
    with pytest.warns(UserWarning) as caught:
        ak.export_config(ak.preset("retinanet", **FREE), "mmdet")
    assert "up to 64.0 px" in str(caught[0].message) and "offset=0.5" in str(caught[1].message)


def test_rounded_sizes_keep_mmdetections_usual_generator():
    assert "type='AnchorGenerator'" in ak.export_config("retinanet-torchvision", "mmdet")


@pytest.mark.parametrize("strides", YOLOV5_STRIDES, ids=str)
def test_yolov5_gets_layers_that_give_its_strides(write, strides):
    recipe = yolov5_with_strides(strides)
    text = ak.export_config(recipe, "yolov5")
    assert "--cfg" in text and "anchors: line from the hyperparameter file" in text
    document = yaml.safe_load(text)
    assert ("head" in document) == (strides != (8, 16, 32))
    del document["strides"]
    assert ak.load_recipe(write("model.yaml", yaml.safe_dump(document))).generator == recipe.generator


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("retinanet", {"strides": [6, 12, 24, 48, 96]}),
        ("ssd300", {"strides": [4, 8, 16, 32, 64, 128]}),
        ("yolov3", {"strides": [4, 8, 16], "assigner": ak.GridAssigner()}),
    ],
)
def test_a_neck_that_the_export_cannot_set_is_a_warning(name, keywords):
    with pytest.warns(UserWarning, match="Make your backbone and neck give those maps"):
        ak.export_config(ak.preset(name, **keywords), "mmdet")


@pytest.mark.parametrize("resize", [ak.Letterbox((416, 416)), ak.Stretch((416, 416))])
@pytest.mark.parametrize("name", ["yolov3", "yolov4"])
def test_darknet_is_told_how_to_resize(write, name, resize):
    text = ak.export_config(ak.preset(name, resize=resize), "darknet")
    assert ("letter_box=1" in text) == isinstance(resize, ak.Letterbox)
    assert ak.load_recipe(write("a.cfg", text)).resize == resize


@pytest.mark.parametrize(
    ("name", "keywords", "target", "fix"),
    [
        ("retinanet", {}, "yolov5", "Fit the preset"),
        ("ssd300", {}, "darknet", "Fit the preset"),
        ("yolov5", {}, "torchvision", "fit the preset"),
        ("ssd300", {}, "detectron2", "fit the preset"),
        ("faster-rcnn-original", {}, "mmdet", "plus_one=False"),
        ("retinanet", {"offset": 0.5}, "torchvision", "offset=0"),
        ("retinanet", {"guarantee": True}, "detectron2", "guarantee=False"),
        ("retinanet", {"assigner": ak.ATSSAssigner()}, "torchvision", "Use an IoUAssigner"),
        ("retinanet", {"assigner": ak.WassersteinAssigner()}, "mmdet", "Use an IoUAssigner"),
        ("retinanet", {"border": ak.Border()}, "detectron2", "border=None"),
        ("faster-rcnn", {"border": ak.Border()}, "mmdet", "before_matching=True"),
        ("retinanet", {"sizes": [[8], [8, 9], [8], [8], [8]]}, "detectron2", "Make them equal"),
        ("retinanet", {"strides": [6, 12, 24, 48, 96]}, "detectron2", "Change strides"),
        ("retinanet", {"sizes": [0.5]}, "torchvision", "larger sizes"),
        ("ssd300", {"image_size": (300, 400)}, "torchvision", "square"),
        ("yolov5", {"shapes": [[(90, 90)], [(30, 30)], [(9, 9)]]}, "yolov5", "reverse"),
        ("yolov5", {"strides": [6, 12, 24]}, "yolov5", "Change strides"),
        ("retinanet", {"resize": ak.Rescale(0.5)}, "torchvision", "image_size"),
        ("yolov3", {"image_size": 600}, "darknet", "multiple"),
        ("yolov3", {}, "darknt", "Did you mean 'darknet'"),
    ],
)
def test_what_a_target_cannot_express_is_refused_with_the_fix(name, keywords, target, fix):
    with pytest.raises(ak.AnchorkitError, match=fix):
        ak.export_config(ak.preset(name, **keywords), target)


@pytest.mark.parametrize("target", ["detectron2", "torchvision", "mmdet", "yolov5", "darknet"])
def test_a_name_stays_text(target):
    recipe = ak.preset("yolov3" if target in ("yolov5", "darknet") else "retinanet")
    name = "细胞 coding: utf-7 {{{$HOME:}}} \x1b[31m'\"\n[net]\rx=1\u2028y: 2\x85\udc80"
    text = ak.export_config(recipe.replace(name=name), target)
    assert settings_of(text) == settings_of(ak.export_config(recipe, target))
    assert "细胞" in text and "{{" not in text and text.replace("\n", "").isprintable()
    assert "coding" not in "".join(text.splitlines()[:2])
    if target in ("torchvision", "mmdet"):
        ast.parse(text.encode())
