import json

import pytest
from support.audits import write_coco
from support.commands import run

import anchorkit as ak


@pytest.fixture
def poles(tmp_path):
    images = [[[x, 20 + i, x + 8, 260 + i] for x in range(20 + i, 700, 97)] for i in range(24)]
    return write_coco(tmp_path / "poles.json", images)


@pytest.mark.usefixtures("quick_fits")
def test_fit_writes_a_recipe_that_audit_and_export_take(poles, tmp_path):
    out, report = tmp_path / "new" / "fitted.yaml", tmp_path / "fit.html"
    options = "--recipe", "yolov5", "--image-size", "800", "--anchors-per-cell", "2", "--scale-jitter", "0.1"
    result = run("fit", poles, "--out", out, "--report", report, *options, "--seed", "3")

    assert result.code == 0 and "Before and after" in result.out and "--to yolov5" in result.err
    recipe = ak.load_recipe(out)
    assert (recipe.generator.anchors_per_cell, recipe.resize.input_size) == ((2, 2, 2), (800, 800))
    audited = json.loads(run("audit", poles, "--recipe", out, "--no-advice", "--json").out)
    assert audited["covered"] == audited["boxes"]
    assert "anchors:" in run("export", out, "--to", "yolov5").out
    assert "Config for yolov5" in report.read_text()


@pytest.mark.usefixtures("quick_fits")
def test_fit_keeps_anchors_that_suit_the_data(tmp_path):
    images = [[[i, 50, i + 30, 111], [i + 200, 300, i + 316, 390]] for i in range(24)]
    data, out = write_coco(tmp_path / "a.json", images, size=(608, 608)), tmp_path / "out.yaml"
    result = run("fit", data, "--recipe", "yolov3", "--out", out, "--report", tmp_path / "r.html")
    assert "Keep the current anchors" in result.out
    assert ak.load_recipe(out).generator == ak.preset("yolov3").generator
    assert "Cell anchors" not in result.out
    assert "Cell anchors" in run("fit", data, "--recipe", "yolov3", "--out", out, "--verbose").out


@pytest.mark.parametrize("target", ["poles.json", "child.yaml", "base.yaml"])
def test_fit_overwrites_no_input(poles, tmp_path, target):
    (tmp_path / "base.yaml").write_text("MODEL:\n  META_ARCHITECTURE: RetinaNet\n")
    (tmp_path / "child.yaml").write_text("_BASE_: base.yaml\n")
    before = (tmp_path / target).read_bytes()
    result = run("fit", poles, "--recipe", tmp_path / "child.yaml", "--out", tmp_path / target)
    assert "Choose another name" in result.error
    assert (tmp_path / target).read_bytes() == before


def test_a_fit_that_fails_leaves_no_file(poles, tmp_path):
    assert run("fit", poles, "--out", tmp_path / "out.yaml", "--scale-jitter", "7").error
    assert list(tmp_path.iterdir()) == [poles]


@pytest.mark.slow
@pytest.mark.usefixtures("quick_fits")
def test_demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result, folder = run("demo"), tmp_path / "anchorkit-demo"
    assert result.code == 0 and result.out.startswith("This dataset is synthetic")
    page = (folder / "report.html").read_text()
    assert "synthetic" in page and "data:image/jpeg" in page

    dataset = ak.read_dataset(folder / "synthetic-harbour")
    before, after = (
        ak.audit(dataset, recipe, advice=False) for recipe in ("retinanet", folder / "fitted.yaml")
    )
    assert not dataset.skipped and before.missed > after.missed and after.covered > 1.5 * before.covered


def test_demo_refuses_a_file_as_its_folder(poles):
    assert "poles.json" in run("demo", "--out", poles).error
