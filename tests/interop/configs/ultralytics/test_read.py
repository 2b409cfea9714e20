import importlib.util
import json
from pathlib import Path

import pytest
import yaml
from support.config_cases import as_ultralytics_builds

import anchorkit as ak
from anchorkit.interop.configs.load import load_network
from anchorkit.interop.configs.ultralytics import read

BUILT = json.loads((Path(__file__).parents[1] / "recorded" / "ultralytics.json").read_text())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_shipped_yaml_reads_as_ultralytics_builds_it():
    spec = importlib.util.find_spec("ultralytics") or pytest.skip("Ultralytics is not installed")
    for name, built in BUILT.items():
        path = Path(spec.origin).parent / "cfg" / "models" / name
        if built:
            assert as_ultralytics_builds(ak.load_recipe(path)) == built, name
        else:
            with pytest.raises(ak.AnchorkitError, match=r"no boxes|no anchors"):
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


@pytest.mark.parametrize("module", ["MyAttention, [32]", "SpaceToDepth, []"])
def test_a_later_concat_settles_an_unknown_modules_stride(sample, module):
    before_the_concat = sample("ultralytics.yaml", 'nn.Upsample, [None, 2, "nearest"]', module)
    assert ak.load_recipe(before_the_concat).generator.strides == (4, 8, 16)


def test_an_installed_release_before_8_4_widens_no_boxes(sample, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "8.3.100")
    monkeypatch.setattr(read, "widens_small_boxes", read.widens_small_boxes.__wrapped__)
    assert ak.load_recipe(sample("ultralytics.yaml")).assigner.min_side == 0


@pytest.mark.parametrize(
    ("name", "preset", "called"),
    [
        ("yolo11", "yolov8", "yolo11"),
        (" YOLO12s", "yolov8", "yolo12s"),
        ("yolo26n.yaml", "yolo26", "yolo26n"),
        ("yolo11n-obb", "yolov8-obb", "yolo11n-obb"),
        ("yolo26s-obb.yaml", "yolo26-obb", "yolo26s-obb"),
    ],
)
def test_a_familys_name_needs_no_file(name, preset, called):
    recipe = ak.load_recipe(name)
    assert (recipe, recipe.name) == (ak.preset(preset), called)


@pytest.mark.parametrize("family", ["v8/yolov8", "11/yolo11", "12/yolo12", "26/yolo26"])
@pytest.mark.parametrize("task", ["", "-obb"])
def test_a_familys_name_gives_the_network_that_ultralytics_ships(family, task):
    family += task
    spec = importlib.util.find_spec("ultralytics") or pytest.skip("Ultralytics is not installed")
    shipped = yaml.safe_load((Path(spec.origin).parent / "cfg" / "models" / f"{family}.yaml").read_text())
    ours = load_network(Path(family).name).values
    assert {key: ours[key] for key in shipped} == shipped


def test_other_names_are_found_as_ultralytics_finds_them(sample, tmp_path):
    sample("ultralytics.yaml").rename(tmp_path / "yolo11-mine.yaml")
    assert ak.load_recipe(tmp_path / "yolo11s-mine.yaml").num_classes == 7
    importlib.util.find_spec("ultralytics") or pytest.skip("Ultralytics is not installed")
    assert ak.load_recipe("yolov8s-p2.yaml").generator.strides == (4, 8, 16, 32)
    assert load_network("yolov8s-p2.yaml").scale == "s"
    with pytest.warns(UserWarning, match="Ultralytics' remake"):
        assert ak.load_recipe("yolov5s.yaml").has_points
    for unclear in ("yolov5s", "missing/yolo11n.yaml", "yolo11n.pt"):
        with pytest.raises(ak.AnchorkitError, match="neither a preset nor a file"):
            ak.load_recipe(unclear)
