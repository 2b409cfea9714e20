"""The audit of anchor points. Centres lie at 4, 12, 20, … on the finest level, and 8, 24, … on the next."""

import csv
import io

import numpy as np
import pytest
from support.audits import one_image, scattered

import anchorkit as ak
from anchorkit.report.audit.boxes import boxes_csv
from anchorkit.report.audit.findings import remarks
from anchorkit.report.audit.page import audit_page

BETWEEN, ON_CENTRE, THIN, LARGE = (
    [93, 93, 99, 99],
    [97, 97, 103, 103],
    [10, 301, 200, 303],
    [200, 200, 260, 260],
)


def audited(*boxes, name="yolov8", size=640, **keywords):
    """Audit the assigner alone. test_loader.py covers what Ultralytics' loader deletes first."""
    recipe = ak.preset(name, image_size=size, **keywords)
    return ak.audit(one_image(*boxes, size=(size, size)), recipe, advice=False, trainer="anchorkit")


def test_verdicts_causes_and_counts_by_hand():
    audit = audited(BETWEEN, ON_CENTRE, THIN, LARGE)
    assert audit.verdicts.tolist() == ["fallback", "covered", "fallback", "covered"]
    assert audit.causes.tolist() == ["between-centres", "", "thin", ""]
    assert audit.cell_centres.tolist() == [0, 1, 0, 7 * 7 + 3 * 3 + 2 * 2]
    # Widened to 88–104, the first holds 92 and 100 on each axis. The centres 88 and 104 lie on its edges.
    assert audit.positives[[0, 3]].tolist() == [4, 62]
    assert audit.counted == audit.to_dict()["counted"] == "candidates"
    assert audited(BETWEEN, ON_CENTRE, min_side=0).verdicts.tolist() == ["missed", "covered"]


def test_yolox_falls_back_on_its_centre_radius():
    audit = audited(BETWEEN, LARGE, name="yolox")
    # About 96, a radius of 1.5 strides holds 2 centres on each axis of each level. About 230 it holds 3.
    assert (audit.verdicts.tolist(), audit.positives.tolist()) == (["fallback", "covered"], [12, 27])


def test_fcos_counts_its_real_positives():
    # Its points lie at multiples of the stride. The long box belongs to stride 32, and holds centres of 8
    # alone.
    twin, long, speck = [92, 92, 108, 108], [100, 197, 500, 203], [1, 1, 7, 7]
    audit = audited(twin, twin, long, speck, name="fcos")
    assert audit.counted == "positives"
    assert audit.positives.tolist() == [4, 0, 0, 0]
    assert audit.causes.tolist() == ["", "neighbour", "level", "between-centres"]
    assert audit.neighbours.tolist() == [-1, 0, -1, -1]


def test_a_cluster_with_more_boxes_than_cells():
    audit = audited(*[BETWEEN] * 6, LARGE)
    assert (audit.crowded.tolist(), audit.crowded_out) == ([True] * 6 + [False], 6 - 4)
    assert any("at least 2 (28.6% of all) get no positive" in remark for remark in remarks(audit))


@pytest.mark.parametrize("seed", range(4))
def test_crowded_out_is_what_a_maximum_matching_leaves(seed):
    nx = pytest.importorskip("networkx")  # comes with torch
    corners = np.random.default_rng(seed).uniform(40, 80, (70, 2))
    boxes = np.hstack([corners, corners + 5])
    recipe = ak.preset("yolov8")
    pairs = recipe.assign(recipe.anchors(), [{"boxes": boxes, "labels": [0] * 70}]).pairs
    graph = nx.Graph((("box", box), anchor) for _, anchor, box in pairs.tolist())
    matched = len(nx.bipartite.maximum_matching(graph, [("box", box) for box in range(70)])) // 2
    assert 0 < audited(*boxes).crowded_out == 70 - matched


@pytest.mark.parametrize("keywords", [{}, {"assigner": ak.ATSSAssigner()}])
def test_a_box_too_large_for_the_bins(keywords):
    # Fifteen strides of 32 px each way make 960 px.
    audit = audited([10, 400, 1100, 700], [150, 800, 1050, 1200], size=1280, **keywords)
    assert audit.too_large.tolist() == [True, False]
    assert not audited([10, 400, 1100, 700], name="yolo26", size=1280).too_large.any()


def test_remedies_are_a_finer_level_and_a_larger_input():
    advice = ak.audit(one_image(BETWEEN, size=(640, 640)), "yolo26").advice
    finer, larger = advice.remedies
    assert finer.recipe.generator.strides == (4, 8, 16, 32)
    assert finer.recipe.assigner.min_side == finer.recipe.one_to_one.assigner.min_side == 8
    assert (advice.current.tally.covered, finer.tally.covered, larger.tally.covered) == (0, 1, 1)
    assert larger.options == "--image-size 960"


def test_the_reports_call_candidates_by_their_name():
    audit = audited(BETWEEN, LARGE)
    page = audit_page([audit], "data")
    assert "Candidates by level" in page and "best IoU" not in page
    row = next(csv.DictReader(io.StringIO(boxes_csv([audit]).decode("utf-8-sig"))))
    assert (row["positives"], row["candidates"], row["cell_centres"]) == ("", "4", "0")


@pytest.mark.slow
def test_points_have_no_anchors_to_count():
    with pytest.raises(ak.AnchorkitError, match="has anchor points"):
        ak.fit(scattered([(120, 200)] * 2), "yolov8", anchors_per_cell=3)


@pytest.mark.parametrize(
    ("name", "assigner", "trained"),
    [("yolov5", ak.ShapeAssigner(), [1, 1]), ("yolov3", ak.ShapeAssigner(), [0, 1])],
)
def test_the_audit_counts_the_pairs_that_the_criterion_trains(name, assigner, trained):
    # Both boxes pick one anchor. YOLOv5's criterion trains every pair, and darknet's only the last.
    assert (
        audited([100, 100, 110, 113], [101, 101, 111, 114], name=name, assigner=assigner).positives.tolist()
        == trained
    )
