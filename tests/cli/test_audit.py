import csv
import json

import pytest
from PIL import Image
from support.audits import HOSTILE, write_coco
from support.commands import run

import anchorkit as ak

NESTED = [[112, 112, 120, 120], [100, 100, 132, 132]]


@pytest.fixture
def data(tmp_path):
    return write_coco(tmp_path / "data.json", [NESTED, [[10, 10, 10, 50], [300, 300, 310, 310]], []])


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_json_is_what_python_returns_and_nothing_vanishes(data):
    result = run("audit", data, "--json")
    printed = json.loads(result.out)
    assert printed == ak.audit(data).to_dict()
    counts = {key: printed[key] for key in ("images", "boxes", "covered", "fallback", "missed", "skipped")}
    assert counts == {
        "images": 3,
        "boxes": 3,
        "covered": 1,
        "fallback": 1,
        "missed": 1,
        "skipped": {"zero size": 1},
    }
    assert "Auditing" in result.err


@pytest.mark.slow
def test_the_terminal_names_the_neighbour_and_leads_with_the_next_step(data):
    shown = run("audit", data, "--verbose").out
    assert "Training never sees 1 of 3 boxes (33.3%)" in shown
    assert "its anchors went to the thing of 32.0×32.0 px at data.json, annotation id 2" in shown
    assert "Level 4 (stride 128) never matches." in shown
    assert shown.index("anchorkit fit ") < shown.index("What would help") < shown.index("By size")
    assert "never matches" not in run("audit", data).out
    assert "What would help" not in run("audit", data, "--no-advice").out


def test_a_ranking_assigners_verdicts_do_not_stand_alone(data, tmp_path):
    ak.save_recipe(ak.preset("retinanet", assigner=ak.WassersteinAssigner()), tmp_path / "ranked.yaml")
    shown = " ".join(run("audit", data, "--recipe", tmp_path / "ranked.yaml", "--no-advice").out.split())
    assert "33.3% of the boxes have an anchor at IoU ≥ 0.5" in shown


def test_the_csv_lists_every_box_and_skipped_record(data, tmp_path):
    run("audit", data, "--no-advice", "--boxes", tmp_path / "boxes.csv")
    rows = read_csv(tmp_path / "boxes.csv")
    assert [(row["location"][-1], row["verdict"], row["cause"], row["neighbour"]) for row in rows] == [
        ("1", "missed", "neighbour", "data.json, annotation id 2"),
        ("2", "covered", "", ""),
        ("4", "fallback", "too-small", ""),
        ("3", "skipped", "zero size", ""),
    ]
    assert [float(rows[0][key]) for key in ("box_x1", "box_y2", "input_width", "best_iou")] == [
        112,
        120,
        8,
        64 / 1024,
    ]


def test_a_csv_saved_in_the_datasets_folder_is_no_annotation_file(data, tmp_path):
    first, second = (run("audit", tmp_path, "--no-advice", "--boxes", tmp_path / "b.csv") for _ in range(2))
    assert (second.code, second.out) == (0, first.out)


def test_a_few_bad_labels_among_many_are_each_located(tmp_path):
    boxes = [[[10, 10, 90, 90]] * 200 for _ in range(50)]
    bad = [1, 777, 2500, 6001, 9000, 10000]
    for number in bad:
        boxes[(number - 1) // 200][(number - 1) % 200] = [50, 50, 20, 20]
    shown = run("audit", write_coco(tmp_path / "many.json", boxes), "--no-advice").out
    skipped = shown[shown.index("Skipped records") :]
    assert all(f"many.json, annotation id {number} " in skipped for number in bad)


def test_several_recipes_make_one_table(data, tmp_path):
    options = ["--recipe", "retinanet", "--recipe", "yolov5", "--recipe", "ssd300"]
    shown = run("audit", data, *options, "--boxes", tmp_path / "b.csv", "--report", tmp_path / "r.html").out
    assert [line.split()[0] for line in shown.splitlines() if "%" in line] == options[1::2]
    assert len(read_csv(tmp_path / "b.csv")) == 3 * 3 + 1
    assert "By recipe" in (tmp_path / "r.html").read_text()
    assert [one["recipe"] for one in json.loads(run("audit", data, *options, "--json").out)] == options[1::2]


def test_hostile_names_stay_text(tmp_path):
    files = [f"{name}.jpg" for name in HOSTILE]
    data = write_coco(
        tmp_path / "[bold].json",
        [[*NESTED, [5, 5, 5, 5], NESTED[1], NESTED[1]]] * 6,
        HOSTILE,
        file_names=files,
    )
    result = run("audit", data, "--no-advice", "--boxes", tmp_path / "boxes.csv")
    assert all(name in result.out for name in [*HOSTILE[:-1], r"a\x1b[31m\nb", "[bold].json"])
    assert "\x1b" not in result.out + result.err
    rows = read_csv(tmp_path / "boxes.csv")
    assert {"<script>", "[/red]", "$x{$", "'=1+1", "细胞"} <= {row["class"] for row in rows}
    assert not any(cell.startswith("=") or "\x1b" in cell for row in rows for cell in row.values())


@pytest.mark.parametrize("columns", ["60", "80", "200"])
def test_a_terminal_of_any_width_loses_no_figure(data, monkeypatch, columns):
    for name, value in {
        "FORCE_COLOR": "1",
        "TTY_COMPATIBLE": "1",
        "TERM": "xterm",
        "COLUMNS": columns,
    }.items():
        monkeypatch.setenv(name, value)
    result = run("audit", data, "--no-advice")
    assert "\x1b[" in result.out and "…" not in result.out


def test_the_options_for_reading(tmp_path):
    (tmp_path / "boxes.txt").write_text("a.jpg,64,64,96,96,cat\n")
    options = "audit", tmp_path / "boxes.txt", "--format", "csv", "--json", "--no-advice"
    assert "--default-image-size" in run(*options).error
    result = run(*options, "--default-image-size", "400x500", "--image-size", "400")
    assert list(json.loads(result.out)["by_size"]) == ["32-64"]
    assert "no split" in run(*options, "--default-image-size", "400", "--split", "val").error


@pytest.mark.parametrize("content", [None, "", "{", "[1, 2]"])
def test_a_file_that_cannot_be_read_is_one_line(tmp_path, content):
    if content is not None:
        (tmp_path / "bad.json").write_text(content)
    assert "bad.json" in run("audit", tmp_path / "bad.json").error


@pytest.mark.parametrize("option", ["--report", "--boxes"])
@pytest.mark.parametrize("target", ["data.json", "link", "0.jpg", "recipe.yaml", "."])
def test_no_output_overwrites_an_input(data, tmp_path, option, target):
    (tmp_path / "link").symlink_to(data)
    Image.new("RGB", (800, 800)).save(tmp_path / "0.jpg")
    ak.save_recipe(ak.preset("yolov5"), tmp_path / "recipe.yaml")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run("audit", tmp_path, "--recipe", tmp_path / "recipe.yaml", option, tmp_path / target)
    assert result.error and "Auditing" not in result.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("option", ["--report", "--boxes"])
def test_no_output_overwrites_a_configs_base(data, tmp_path, option):
    base, child, text = (
        tmp_path / "base.yaml",
        tmp_path / "child.yaml",
        "MODEL: {META_ARCHITECTURE: RetinaNet}",
    )
    base.write_text(text)
    child.write_text("\ufeff_BASE_: base.yaml", encoding="utf-8")
    assert "did not write it" in run("audit", data, "--recipe", child, option, base).error
    assert base.read_text() == text


def test_two_outputs_need_two_files(data, tmp_path):
    assert "two outputs" in run("audit", data, "--report", tmp_path / "a", "--boxes", tmp_path / "a").error
