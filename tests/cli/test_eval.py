import csv
import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from support.commands import run
from support.results import perfect, scattered, write_labels
from support.shapes import write_shapes

import anchorkit as ak

RUN = Path(__file__).parents[1] / "fixtures" / "run-v1"
NAMES = "=<script>alert(1)</script>", "[bold]dog\x1b[2J"


@pytest.fixture
def files(tmp_path):
    """Results with misses, wrong classes and a stray box; and their labels, with no images."""
    images = scattered()
    results = perfect(images)[20:]
    results[:30] = [one | {"category_id": 3 - one["category_id"]} for one in results[:30]]
    results.append(results[-1] | {"bbox": [900, 900, 50, 50]})
    (tmp_path / "results.json").write_text(json.dumps(results))
    return tmp_path / "results.json", write_labels(tmp_path / "labels.json", images, NAMES)


def test_results_need_no_images_and_names_stay_text(files, tmp_path):
    page, table = tmp_path / "eval.html", tmp_path / "boxes.csv"
    code, out, _ = run(
        "eval", *files, "--recipe", "retinanet", "--report", page, "--boxes", table, "--verbose"
    )
    assert code == 0 and "it detects 130 of 180 boxes" in out
    assert "[bold]dog" in out and "\x1b" not in out

    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed(page.read_text())
    assert "script" not in tags and {"svg", "table", "figure"} <= set(tags)
    assert "&lt;script&gt;" in page.read_text()

    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert [row["outcome"] for row in rows] == ["nothing"] * 20 + ["wrong-class"] * 30 + ["found"] * 130
    assert not any(row["class"].startswith("=") for row in rows)
    assert {row["verdict"] for row in rows} <= {"covered", "fallback"}


def test_the_answer_and_the_next_step_come_first_and_the_tables_only_on_request(files):
    brief, verbose = run("eval", *files).out, run("eval", *files, "--verbose").out
    assert brief.startswith("mAP50-95 is ") and "What to change" in brief
    assert "By class" in verbose and "By class" not in brief
    assert len(brief.splitlines()) < 25


def test_a_report_on_two_sources_names_both(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("old", "new"):
        Path(folder).mkdir()
    files[0].rename("old/results.json")
    Path("new/results.json").write_text(json.dumps(perfect(scattered())))
    out = run("eval", "new/results.json", files[1], "--against", "old/results.json", "--report", "a.html").out
    for text in (out, Path("a.html").read_text()):
        assert "new/results.json is better than old/results.json" in text
        assert "the other" not in text


def test_a_model_is_compared_with_its_own_predictions(tmp_path):
    shapes, results = write_shapes(tmp_path / "shapes"), tmp_path / "found" / "results.json"
    assert run("predict", RUN, shapes.parent, "--out", results.parent, "--device", "cpu").code == 0
    page = tmp_path / "eval.html"
    code, out, _ = run("eval", RUN, shapes, "--against", results, "--json", "--report", page)
    data = json.loads(out)
    assert (code, data["found"], data["AP50"], data["against"]["AP50"]) == (0, 8, 1, 1)
    assert data["against"]["within_noise"] and "within noise" in page.read_text()


def test_the_best_limits_are_what_a_second_pass_with_them_gives(tmp_path):
    shapes = write_shapes(tmp_path / "shapes", count=8, seed=5)
    limits = json.loads(run("eval", RUN, shapes, "--json", "--max-detections", 1).out)["limits"]
    best = limits["best"]
    options = "--nms-threshold", best["nms_threshold"], "--max-detections", best["max_detections"]
    assert best["AP"] > limits["current"]["AP"]
    assert json.loads(run("eval", RUN, shapes, "--json", *options).out)["AP"] == pytest.approx(best["AP"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--nms-threshold", "0.5"], "through NMS already"),
        (["--score-threshold", "-1"], "must be a confidence"),
        (["--set", "assigner=atss"], "give one"),
        (["--image-size", "320"], "give the --recipe"),
        (["--against", "absent.json"], "absent.json"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, message, files):
    assert message in run("eval", *files, *options).error


def test_suspects_name_a_missing_label_and_not_a_difficult_box(tmp_path):
    images = scattered()
    results = [one | {"score": 0.99 if number == 6 else 0.9} for number, one in enumerate(perfect(images))]
    (tmp_path / "results.json").write_text(json.dumps(results))
    _, x, y, *_ = images[2].pop(0)
    words = "eval", tmp_path / "results.json", write_labels(tmp_path / "labels.json", images)
    assert run(*words, "--suspects", tmp_path / "a.csv", "--report", tmp_path / "a.html").code == 0
    first = next(csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines()))
    assert [first[key] for key in ("image", "kind")] == ["photo_2.jpg", "missing"]
    assert (float(first["box_x1"]), float(first["box_y1"])) == (x, y)
    assert "Suspected label errors: missing" in (tmp_path / "a.html").read_text()

    dataset = ak.read_dataset(write_labels(tmp_path / "labels.json", scattered()))
    dataset.difficult[6] = True
    assert len(ak.evaluate(results, dataset).suspects) == 0
