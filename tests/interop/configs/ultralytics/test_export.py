import importlib.util

import pytest
import torch
import yaml

import anchorkit as ak
from anchorkit.interop.configs.load import load_network
from anchorkit.interop.configs.ultralytics.levels import rewire
from anchorkit.recipes.levels import add_finer_level


def exported(source):
    finer = add_finer_level(ak.load_recipe(source))
    return yaml.safe_load(ak.export_config(finer, "ultralytics", model=source))


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("yolov8", [3, "C2f", [256]]),
        ("yolo11", [2, "C3k2", [256, False]]),
        ("yolo12", [2, "A2C2f", [256, False, -1]]),
        ("yolo26", [2, "C3k2", [256, True]]),
    ],
)
def test_a_finer_level_is_a_side_branch_of_the_familys_own_block(name, block):
    stock, new = load_network(name).values, exported(name)
    *neck, upsample, concat, last, head = new["head"]
    assert (new["backbone"], neck) == (stock["backbone"], stock["head"][:-1])
    assert (upsample[2], concat[0], last[1:]) == ("nn.Upsample", [-1, 2], block)
    assert head[0] == [len(new["backbone"]) + len(new["head"]) - 2, *stock["head"][-1][0]]


def test_the_scale_holds_under_any_file_name():
    assert exported("yolo11s")["scales"] == {"s": [0.5, 0.5, 1024]}
    assert list(exported("yolo11")["scales"]) == list("nsmlx")


def test_a_recipe_named_after_no_family_is_not_given_one():
    with pytest.raises(ak.AnchorkitError, match=r"which network.*model='best\.pt'"):
        ak.export_config(ak.preset("yolov8", name="mine"), "ultralytics")
    with pytest.raises(ak.AnchorkitError, match="is not an Ultralytics"):
        ak.export_config("yolov8", "ultralytics", model="yolov5")
    with pytest.raises(ak.AnchorkitError, match="second head"):
        ak.export_config("yolov8", "ultralytics", model="yolo26n")


def test_a_module_of_ones_own_survives_and_the_export_reads_back(sample, write):
    source = sample("ultralytics.yaml", "C3k2", "MyBlock", "nc: 7", "nc: 7\nstrides: [4, 8, 16]")
    coarser = ak.load_recipe(source).replace(strides=(4, 8, 16, 32))
    text = ak.export_config(coarser, "ultralytics", model=source)
    assert "MyBlock" in text and ak.load_recipe(write("new.yaml", text)) == coarser


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_ultralytics_builds_other_families_with_two_more_levels():
    importlib.util.find_spec("ultralytics") or pytest.skip("Ultralytics is not installed")
    from ultralytics.nn.tasks import parse_model

    for name in ("yolov3-tiny", "yolov5", "yolov6", "yolov8-ghost", "yolov8-p2", "yolov9t", "yolov10n"):
        network = load_network(f"{name}.yaml")
        strides = [network.strides[0] // 2, *network.strides, 2 * network.strides[-1]]
        config = yaml.safe_load(rewire(network, strides).network.to_text())
        with torch.device("meta"):
            head = parse_model(config, 3, verbose=False)[0][-1]
        widths = [branch[0].conv.in_channels for branch in head.cv2]
        assert len(widths) == len(strides) and (widths[0], widths[-1]) == (widths[1], widths[-2]), name
