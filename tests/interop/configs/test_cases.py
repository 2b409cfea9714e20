"""Small files modelled on users' own, each with its right result."""

import csv
import json
from pathlib import Path

import pytest
from support.commands import run

import anchorkit as ak

CASES = Path(__file__).with_name("cases")
pytestmark = pytest.mark.filterwarnings("default::UserWarning")


@pytest.fixture
def case(tmp_path, monkeypatch):
    """Move to a copy of the case, and return its command's arguments and what is expected."""

    def case(name):
        for path in (CASES / name).iterdir():
            (tmp_path / path.name.replace(".py.txt", ".py")).write_bytes(path.read_bytes())
        monkeypatch.chdir(tmp_path)
        expected = json.loads(Path("expected.json").read_text())
        return expected["command"].split()[1:], expected

    return case


@pytest.mark.parametrize(
    ("name", "assigner", "warning"),
    [
        ("mmdet_yolov3_dump", ak.GridAssigner(), "darknet's box loss"),
        ("mmdet2_yolov3_dump", ak.GridAssigner(), "darknet's box loss"),
        ("mmyolo_yolov5_head", ak.SideRatioAssigner(4), ""),
        ("yolov5_autoanchor_line", ak.SideRatioAssigner(4), "names no model"),
        ("yolov7_idetect", ak.SideRatioAssigner(4), "OTA"),
    ],
)
def test_the_anchors_are_the_files(case, recwarn, name, assigner, warning):
    arguments, expected = case(name)
    recipe = ak.load_recipe(arguments[1])
    levels = zip(recipe.generator.strides, recipe.generator.shapes, strict=True)
    assert {str(stride): list(map(list, shapes)) for stride, shapes in levels} == expected["anchors"]
    assert (recipe.num_classes, recipe.assigner) == (expected.get("num_classes", 80), assigner)

    shown = run(*arguments)
    assert shown.code == 0 and "370" in shown.out and warning in shown.err


@pytest.mark.parametrize(
    "name",
    ["ultralytics_attention", pytest.param("ultralytics_torchvision_backbone", marks=pytest.mark.slow)],
)
def test_the_strides_of_a_custom_ultralytics_network(case, name):
    arguments, expected = case(name)
    recipe = ak.load_recipe(arguments[1])
    assert (list(recipe.generator.strides), recipe.num_classes) == (
        expected["strides"],
        expected["num_classes"],
    )
    assert f"{expected['anchors_at_512']:,} anchor" in run(*arguments, "--image-size", "512").out


@pytest.mark.slow
def test_a_box_between_cell_centres(case):
    arguments, expected = case("yolov8_between_centres")
    assert run(*arguments, "--boxes", "out.csv").code == 0
    rows = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    assert [row["verdict"] for row in rows] == expected["verdicts"]
    assert [int(row["cell_centres"]) for row in rows] == expected["cell_centres_inside"]

    ak.save_recipe(ak.load_recipe("model.yaml").replace(min_side=0), "older.yaml")
    assert run("audit", "boxes.csv", "--recipe", "older.yaml", "--boxes", "older.csv").code == 0
    rows = csv.DictReader(Path("older.csv").read_text("utf-8-sig").splitlines())
    assert [row["verdict"] for row in rows] == expected["verdicts_without_min_side"]
