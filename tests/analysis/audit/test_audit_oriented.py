"""The audit of oriented boxes. Images are 640 × 640, so that input pixels are the image's own."""

import csv
import io
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.commands import run

import anchorkit as ak
from anchorkit.report.audit.boxes import boxes_csv
from anchorkit.report.audit.findings import details, remarks
from anchorkit.report.audit.pictures import worst_images

DIAGONAL = math.pi / 4
# Stride 8 has centres at 4 + 8k, so x − y is a multiple of 8 for them, as it is for the coarser levels.
ON_CENTRES = [100, 100, 200, 3, DIAGONAL]
BETWEEN_CENTRES = [104, 100, 200, 3, DIAGONAL]
HAIR = [300, 300, 200, 1.5, DIAGONAL]


def audited(*boxes, recipe="yolov8-obb"):
    dataset = ak.Dataset.from_arrays([boxes], (640, 640))
    return ak.audit(dataset, recipe, advice=False)


def test_verdicts_and_sizes_are_those_of_the_rotated_box():
    audit = audited(ON_CENTRES, BETWEEN_CENTRES, HAIR)
    assert audit.verdicts.tolist() == ["covered", "fallback", "missed"]
    assert audit.causes.tolist() == ["", "thin", "dropped"]
    np.testing.assert_allclose(audit.sides, [[200, 3], [200, 3], [200, 1.5]], rtol=1e-5)
    # The diagonal runs from 29.3 to 170.7, which passes 17, 9 and 4 centres of the three levels.
    assert audit.cell_centres[:2].tolist() == [30, 0]
    assert "Ultralytics drops 1 box as too thin" in " ".join(remarks(audit))
    assert audit.to_dict()["missed_examples"][0]["oriented_box"] == pytest.approx(HAIR)


def test_rotated_labels_are_audited_as_such_by_default_and_no_model_is_claimed():
    audit = audited(ON_CENTRES, recipe=None)
    assert audit.recipe.name == "yolov8-obb"
    assert "model was run" not in " ".join(details(audit))


@pytest.mark.parametrize(("trainer", "height", "dropped"), [(None, 103, False), ("anchorkit", 102, True)])
def test_ultralytics_loader_rounds_the_shorter_side_up(trainer, height, dropped):
    # At 128 px, 512 rows become 102.4. The rounding decides whether a side of 10 px reaches 2.
    dataset = ak.Dataset.from_arrays([[[300, 240, 100, 10, 0]]], (512, 640))
    audit = ak.audit(dataset, ak.preset("yolov8-obb", image_size=128), advice=False, trainer=trainer)
    assert audit.sides[0] == pytest.approx([20, 10 * height / 512])
    assert (audit.causes[0] == "dropped") == dropped


def test_an_upright_recipe_says_that_it_took_the_enclosing_boxes():
    with pytest.warns(UserWarning, match="enclosing upright box was taken for 2 rotated boxes.*yolov8-obb"):
        audit = audited(BETWEEN_CENTRES, HAIR, recipe="yolov8")
    assert audit.covered == 2
    assert "enclosing" in audit.to_dict()["warnings"][0]


def test_an_oriented_recipe_takes_upright_labels_and_ignore_regions():
    dataset = ak.Dataset.from_arrays([[[1, 1, 31, 63], [99, 99, 200, 200]]], (640, 640), iscrowd=[[0, 1]])
    with pytest.warns(UserWarning, match="no angles"):
        audit = ak.audit(dataset, "yolov8-obb", advice=False)
    assert audit.positives.tolist() == [4 * 8 + 2 * 4 + 1 * 2]


def test_crowding_counts_only_the_centres_in_the_rotated_boxes():
    box = [100, 100, 40, 16, DIAGONAL]
    candidates = int(audited(box).positives[0])
    assert audited(*[box] * (candidates + 2)).crowded_out == 2


def test_reach_is_measured_along_the_boxs_own_axes():
    # The bins reach 15 strides, or 480 px on the coarsest level. Both enclosing boxes are within that.
    boxes = [[320, 320, 900, 60, DIAGONAL], [320, 320, 1000, 60, DIAGONAL]]
    assert audited(*boxes).too_large.tolist() == [False, True]


def test_boxes_that_cross_are_not_merged():
    cross = [320, 320, 900, 20, DIAGONAL], [320, 320, 900, 20, -DIAGONAL]
    same_as_the_second = [320, 320, 20, 900, DIAGONAL]
    audit = audited(*cross, same_as_the_second)
    assert audit.ceiling.nms_merged == 1


def test_a_true_iou_is_not_offered_as_ultralytics_probiou():
    text = " ".join(remarks(audited([320, 320, 200, 40, DIAGONAL], [330, 330, 200, 40, DIAGONAL])))
    assert "--nms-threshold 0.9" in text and "iou=" not in text


def test_pictures_and_tables_show_the_rotated_box():
    audit = audited([100, 50, 50, 1, math.atan2(3, 4)])
    [picture] = worst_images([audit], 1)
    assert picture.drawings[0]["missed"].path == "M80.3 34.6L120.3 64.6L119.7 65.4L79.7 35.4z"
    [row] = csv.DictReader(io.StringIO(boxes_csv([audit]).decode("utf-8-sig")))
    assert (row["oriented_width"], row["oriented_angle"]) == ("50.0", "0.6435")
    assert audit.table()["angle"] == pytest.approx([0.6435], abs=1e-4)


@pytest.mark.slow
def test_candidates_are_ultralytics():
    tal = pytest.importorskip("ultralytics.utils.tal")
    rng = np.random.default_rng(0)
    sides = np.sort(np.exp(rng.uniform(1, 5, (200, 2))))[:, ::-1]
    boxes = np.column_stack([rng.uniform(0, 640, (200, 2)), sides, rng.uniform(-0.78, 2.35, 200)])
    strides = [8, 16, 32]
    points, scales = tal.make_anchors([torch.zeros(1, 1, 640 // s, 640 // s) for s in strides], strides)
    inside = tal.RotatedTaskAlignedAssigner(stride=strides).select_candidates_in_gts(
        points * scales, torch.tensor(boxes, dtype=torch.float32)[None], torch.ones(1, 200, 1)
    )
    assert audited(*boxes).positives.tolist() == inside[0].sum(dim=1).tolist()


def test_the_command_audits_oriented_labels_as_such_and_converts_them_for_ultralytics(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    Path("set/a.txt").write_text("0 0.43 0.27 0.63 0.57 0.57 0.73 0.37 0.43\n0 0.1 0.3 0.1 0.4\n")
    Image.new("RGB", (200, 100)).save("set/a.png")
    printed = run("audit", "set", "--no-advice").out
    assert printed.startswith("yolov8-obb on set")
    assert "anchorkit convert set --to yolo-obb --out obb" in printed

    run("convert", "set", "--to", "yolo-obb", "--out", "obb")
    again = run("audit", "obb", "--no-advice").out
    assert "2 boxes" in again and "anchorkit convert" not in again and "drops" not in again
