import importlib.util
import json
from pathlib import Path

import pytest
from support.config_cases import as_ultralytics_builds

import anchorkit as ak

BUILT = json.loads((Path(__file__).with_name("recorded") / "ultralytics.json").read_text())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_shipped_yaml_reads_as_ultralytics_builds_it():
    spec = importlib.util.find_spec("ultralytics") or pytest.skip("Ultralytics is not installed")
    for name, built in BUILT.items():
        path = Path(spec.origin).parent / "cfg" / "models" / name
        if built:
            assert as_ultralytics_builds(ak.load_recipe(path)) == built, name
        else:
            with pytest.raises(ak.AnchorkitError, match=r"rotated boxes|no boxes|no anchors"):
                ak.load_recipe(path)


def test_small_boxes_are_widened_to_the_second_stride(sample):
    expected = ak.preset("yolov8", num_classes=7, strides=(4, 8, 16), min_side=8)
    assert ak.load_recipe(sample("ultralytics.yaml")) == expected


@pytest.mark.parametrize(("sources", "min_side"), [("[6, 4, 2]", 16), ("[4]", 16), ("[4, 2]", 4)])
def test_the_second_stride_is_counted_in_the_heads_own_order(sample, sources, min_side):
    recipe = ak.load_recipe(sample("ultralytics.yaml", "[2, 6, 4]", sources))
    assert recipe.assigner.min_side == min_side
    assert list(recipe.generator.strides) == sorted(recipe.generator.strides)


@pytest.mark.parametrize(("head", "bins"), [("Detect", 4), ("v10Detect", 16)])
def test_two_heads(sample, head, bins):
    keys = "end2end: True\nreg_max: 4\nnc:" if head == "Detect" else "reg_max: 4\nnc:"
    recipe = ak.load_recipe(sample("ultralytics.yaml", "nc:", keys, "Detect", head))
    assert (recipe.coder.bins, recipe.nms) == (bins, None)
    assert recipe.one_to_one.assigner == ak.TaskAlignedAssigner(7, min_side=8, keep_best=True)


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [("Detect, [nc]", "Pose, [nc, kpt_shape]", "no keypoints"), ("nc:", "anchors: 3\nnc:", "not given them")],
)
def test_what_the_recipe_leaves_out_is_named(sample, old, new, warning):
    with pytest.warns(UserWarning, match=warning):
        assert ak.load_recipe(sample("ultralytics.yaml", old, new)).generator == ak.AnchorPoints((4, 8, 16))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("Detect", "OBB", "rotated boxes"),
        ("Detect", "RTDETRDecoder", "no anchors"),
        ("Detect", "Classify", "predicts no boxes"),
        ("Detect", "DualDDetect", "may assign otherwise"),
        ("C3k2", "MyBlock", "layer 2 is 'MyBlock'"),
        ("[2, 6, 4]", "[3, 6, 4]", "its own stride"),
        ("[nc]", "[3]", "arguments with nc"),
        ("nc:", "reg_max: 0\nnc:", "reg_max is 0"),
    ],
)
def test_refusals(sample, refusal, old, new, named):
    assert named in refusal(sample("ultralytics.yaml", old, new))
