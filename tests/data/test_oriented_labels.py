"""Oriented labels: every format that has angles, and the writers that keep them."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from anchorkit import AnchorkitError, Dataset, read_dataset
from anchorkit.data.images import ImagePaths
from anchorkit.data.oriented import boxes_for, enclosing_notice
from anchorkit.data.write import write_coco, write_dota, write_yolo
from anchorkit.geometry.oriented import iou

SIZE = (100, 200)
# A box of 50 × 20 px about (100, 50), turned clockwise by the angle whose cosine is 0.8 and sine 0.6.
RADIANS = math.atan2(3, 4)
DEGREES = math.degrees(RADIANS)
BOX = [100, 50, 50, 20, RADIANS]
CORNERS = [86, 27, 126, 57, 114, 73, 74, 43]
ENCLOSING = [74, 27, 126, 73]
UPRIGHT = [20, 30, 20, 40, 0]  # From (10, 10) to (30, 50).

FRACTIONS = "0.43 0.27 0.63 0.57 0.57 0.73 0.37 0.43"
DOTA_ROWS = "86 27 126 57 114 73 74 43 ship 0\n10 10 30 10 30 50 10 50 ship 0\n"
CVAT_BOXES = (
    f'<box label="ship" frame="0" xtl="75" ytl="40" xbr="125" ybr="60" rotation="{DEGREES}"/>',
    '<box label="ship" frame="0" xtl="10" ytl="10" xbr="30" ybr="50"/>',
)


def tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def voc(**shape):
    upright = tags(name="ship", bndbox=tags(xmin=10, ymin=10, xmax=30, ymax=50))
    return tags(annotation=tags(filename="a", object=tags(name="ship", **shape)) + tags(object=upright))


def label_studio(*values):
    results = [{"from_name": "label", "value": value | {"rectanglelabels": ["ship"]}} for value in values]
    return [{"data": {"image": "a.png"}, "annotations": [{"result": results}]}]


def table(heading, angle):
    return f"filename,class,cx,cy,w,h,{heading}\na.png,ship,100,50,50,20,{angle}\na.png,ship,20,30,20,40,\n"


FILES = {
    "yolo": {"a.txt": f"0 {FRACTIONS}\n0 0.05 0.1 0.15 0.1 0.15 0.5 0.05 0.5\n"},
    "yolo, mixed": {"a.txt": f"0 {FRACTIONS}\n0 0.1 0.3 0.1 0.4\n"},
    "yolo, tracked": {"a.txt": f"0 {FRACTIONS} 7\n0 0.05 0.1 0.15 0.1 0.15 0.5 0.05 0.5 8\n"},
    "dota": {"a.txt": f"imagesource:GoogleEarth\ngsd:0.1\n{DOTA_ROWS}"},
    "roboflow": {"data.yaml": "names: [ship]", "labelTxt/a.txt": DOTA_ROWS},
    "roboflow, numbered": {"labelTxt/a.txt": DOTA_ROWS.replace("ship", "3")},
    "rolabelimg": {"a.xml": voc(robndbox=tags(cx=100, cy=50, w=50, h=20, angle=RADIANS))},
    "dior": {
        "a.xml": voc(
            robndbox=tags(x_left_top=86, y_left_top=27, x_right_top=126, y_right_top=57)
            + tags(x_right_bottom=114, y_right_bottom=73, x_left_bottom=74, y_left_bottom=43)
        )
    },
    "cvat": {"a.xml": f'<annotations><image name="a.png">{"".join(CVAT_BOXES)}</image></annotations>'},
    "cvat video": {
        "a.xml": tags(
            annotations=tags(meta=tags(original_size=tags(height=100, width=200)))
            + "".join(f'<track label="ship">{box}</track>' for box in CVAT_BOXES)
        )
    },
    "cvat as voc": {
        "a.xml": voc(
            bndbox=tags(xmin=75, ymin=40, xmax=125, ymax=60),
            attributes=tags(attribute=tags(name="rotation", value=DEGREES)),
        )
    },
    "cvat as coco": {
        "a.json": {
            "images": [{"id": 1, "file_name": "a.png"}],
            "categories": [{"id": 1, "name": "ship"}],
            "annotations": [
                {"image_id": 1, "category_id": 1, "bbox": bbox, "attributes": {"rotation": degrees}}
                for bbox, degrees in (([75, 40, 50, 20], DEGREES), ([10, 10, 20, 40], 0))
            ],
        }
    },
    "label studio": {
        "a.json": label_studio(
            {"x": 43, "y": 27, "width": 25, "height": 20, "rotation": DEGREES},
            {"x": 5, "y": 10, "width": 10, "height": 40, "rotation": 0},
        )
    },
    "labelme": {
        "a.json": {
            "shapes": [
                {"label": "ship", "shape_type": "rotation", "points": np.reshape(CORNERS, (4, 2)).tolist()},
                {"label": "ship", "shape_type": "rectangle", "points": [[10, 10], [30, 50]]},
            ]
        }
    },
    "ndjson": {
        "a.ndjson": '{"type": "dataset", "task": "obb"}\n'
        + json.dumps(
            {
                "file": "a.png",
                "annotations": {
                    "obb": [[0, *FRACTIONS.split()], [0, 0.05, 0.1, 0.15, 0.1, 0.15, 0.5, 0.05, 0.5]]
                },
            }
        )
    },
    "csv, degrees by value": {"a.csv": table("angle", DEGREES)},
    "csv, radians": {"a.csv": table("Theta (rad)", RADIANS)},
    "csv, counter-clockwise": {"a.csv": table("angle_deg_ccw", -DEGREES)},
    "csv, corners": {"a.csv": "".join(f"a.png,{row[:-2]}\n" for row in DOTA_ROWS.replace(" ", ",").split())},
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_keeps_its_angles(tree, name):
    dataset = read_dataset(tree({**FILES[name], "a.png": SIZE}))
    assert not dataset.skipped
    np.testing.assert_allclose(dataset.boxes, [ENCLOSING, [10, 10, 30, 50]], atol=1e-4)
    np.testing.assert_allclose(dataset.oriented_boxes[0], BOX, atol=1e-4)
    assert iou(dataset.oriented_boxes[1], UPRIGHT) == pytest.approx(1, abs=1e-5)


def test_fractions_are_of_the_image_after_its_exif_rotation(tree):
    image = Image.new("RGB", SIZE)  # It is stored on its side.
    exif = image.getexif()
    exif[0x0112] = 6
    folder = tree({"a.txt": f"0 {FRACTIONS}"})
    image.save(folder / "a.jpg", exif=exif)
    np.testing.assert_allclose(read_dataset(folder).oriented_boxes, [BOX], atol=1e-4)


def test_polygons_are_oriented_boxes_only_on_request(tree):
    folder = tree({"a.txt": f"0 {FRACTIONS}\n0 {FRACTIONS} 0.4 0.35\n", "a.png": SIZE})
    assert read_dataset(folder).oriented_boxes is None
    np.testing.assert_allclose(read_dataset(folder, format="YOLO_OBB").oriented_boxes, [BOX, BOX], atol=1e-4)

    trapezoids = read_dataset(tree({"a.txt": "0 0.85 0.6 0.9 0.6 1 0.9 0.7 0.9\n"}))
    assert trapezoids.oriented_boxes is None
    assert "yolo-obb" in trapezoids.warnings[0]


def test_a_polygon_among_rotated_boxes_gets_its_least_rectangle(tree):
    polygon = '<polygon label="ship" points="86,27;126,57;114,73;100,55;74,43"/>'
    for others, expected in (("", None), (CVAT_BOXES[0], [BOX, BOX])):
        text = f'<annotations><image name="a.png">{polygon}{others}</image></annotations>'
        boxes = read_dataset(tree({"a.xml": text, "a.png": SIZE})).oriented_boxes
        assert boxes is None if expected is None else np.allclose(boxes, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": table("angle", 0.6)}, "no known unit"),
        ({"a.csv": table("angle", "#N/A")}, "no known unit"),
        ({"a.csv": "filename,xmin,ymin,xmax,ymax,angle\na.png,75,40,125,60,37\n"}, "no known unit"),
        ({"a.txt": "0 0.5 0.5 0.25 0.2 37\n0 0.2 0.2 0.1 0.1 37\n"}, "If it is an angle"),
    ],
)
def test_an_angle_that_is_not_read_is_reported(tree, files, message):
    dataset = read_dataset(tree({**files, "a.png": SIZE}))
    assert dataset.oriented_boxes is None
    assert dataset.boxes[0].tolist() == [75, 40, 125, 60]
    assert message in dataset.warnings[0]


def test_degrees_in_a_robndbox_and_scored_corners_are_not_taken_for_labels(tree):
    folder = tree({"x/a.xml": voc(robndbox=tags(cx=100, cy=50, w=50, h=20, angle=37)), "x/a.png": SIZE})
    assert "radians" in read_dataset(folder / "x").skipped[0].detail
    tree({"y/a.txt": f"0 {FRACTIONS} 0.9", "y/a.png": SIZE})
    with pytest.raises(AnchorkitError, match="have a score"):
        read_dataset(folder / "y")


def test_bad_oriented_boxes_are_skipped_as_upright_ones_are(tree):
    beside_a_corner = [-10, -10, 60, 4, -math.pi / 4]
    rows = [
        [50, 50, 0, 9, 1],
        [50, 50, -4, 9, 1],
        [50, 50, 9, 9, math.inf],
        beside_a_corner,
        [-2, 9, 9, 9, 1],
    ]
    dataset = Dataset.from_arrays([rows], SIZE)
    assert [one.reason for one in dataset.skipped] == ["zero size", "reversed", "non-finite", "outside image"]
    assert dataset.oriented_boxes.tolist() == [rows[-1]]

    diagonal_line = "0 0 10 10 20 20 30 30 ship 0\n"
    dataset = read_dataset(tree({"a.txt": DOTA_ROWS + diagonal_line, "a.png": SIZE}))
    assert dataset.skipped_counts == {"zero size": 1}


def test_arrays_of_four_and_five_columns_do_not_mix():
    with pytest.raises(AnchorkitError, match=r"boxes\[2\] has four columns.*boxes\[0\] has five"):
        Dataset.from_arrays([[BOX], [], [ENCLOSING]], SIZE)


def test_every_selection_keeps_the_angles():
    dataset = Dataset.from_arrays([[UPRIGHT], [], [UPRIGHT, BOX]], SIZE, image_splits=["train", "val", "val"])
    for part in (
        dataset.split("val"),
        dataset.subset([2]),
        dataset.with_boxes(np.array([False, True, True])),
    ):
        np.testing.assert_allclose(part.oriented_boxes, [UPRIGHT, BOX])
        np.testing.assert_allclose(part.boxes[1], ENCLOSING)
    assert "taken for 1 rotated box." in enclosing_notice(dataset, "COCO")
    assert enclosing_notice(dataset.split("train"), "COCO") == ""
    assert boxes_for(Dataset.from_arrays([[[10, 10, 30, 50]]], SIZE), oriented=True).tolist() == [UPRIGHT]


@pytest.fixture
def harbour(tree):
    """Boxes that are rotated, difficult, ignored and partly outside, in classes with awkward names."""
    rows = "86 27 126 57 114 73 74 43 oil tanker 1\n10 10 30 10 30 50 10 50 tug 2"
    partly_outside = "-4 7 36 37 24 53 -16 23 tug 0"
    names = "names: [tug, '7', oil tanker]"
    files = {"in/data.yaml": names, "in/train/labelTxt/a.txt": rows, "in/val/labelTxt/b.txt": partly_outside}
    return read_dataset(tree({**files, "in/train/images/a.png": SIZE, "in/val/images/b.png": SIZE}) / "in")


@pytest.mark.parametrize("write", [write_dota, lambda dataset, out: write_yolo(dataset, out, oriented=True)])
@pytest.mark.parametrize("has_images", [True, False])
def test_oriented_formats_round_trip(harbour, tmp_path, write, has_images):
    if not has_images:
        harbour = replace(harbour, image_paths=ImagePaths(harbour.image_names, (None, None)))
    (out := tmp_path / "out").mkdir()
    write(harbour, out)
    for again in (read_dataset(out), read_dataset(out / "data.yaml")):
        np.testing.assert_allclose(again.oriented_boxes, [BOX, [10, 30, 50, 20, RADIANS]], atol=1e-3)
        assert again.class_names == ("tug", "7", "oil tanker")
        assert again.labels.tolist() == [2, 0]
        assert again.difficult.tolist() == [True, False]
        assert again.image_splits == ("train", "val")
        np.testing.assert_allclose(again.crowd_boxes, [[10, 10, 30, 50]], atol=1e-3)


def test_a_dota_split_may_have_only_empty_files(tree):
    files = {"train/labelTxt/a.txt": DOTA_ROWS, "val/labelTxt/b.txt": ""}
    assert read_dataset(tree(files), default_image_size=SIZE).image_splits == ("train", "val")


def test_dotas_rows_have_ten_values(harbour, tmp_path):
    write_dota(harbour, tmp_path)
    first = (tmp_path / "train/labelTxt/a.txt").read_text().splitlines()[0].split()
    assert first == [*(f"{value}.0" for value in CORNERS), "oil-tanker", "1"]


@pytest.mark.parametrize("write", [write_coco, write_yolo])
def test_upright_formats_say_that_they_took_the_enclosing_boxes(harbour, tmp_path, write):
    (out := tmp_path / "out").mkdir()
    assert any("enclosing upright box was taken for 2 rotated" in text for text in write(harbour, out))
    np.testing.assert_allclose(read_dataset(out).boxes, harbour.boxes, atol=1e-3)


@pytest.mark.slow
def test_ultralytics_reads_the_written_boxes_and_drops_no_image(tree, ultralytics):
    from ultralytics.utils.ops import xyxyxyxy2xywhr

    folder = tree({"a.png": SIZE})
    mostly_outside = [-5, 50, 60, 20, 0.3]
    larger_than_the_image = [100, 50, 300, 90, 0.7]
    boxes = [BOX, [5, 50, 60, 20, 0.3], mostly_outside, larger_than_the_image]
    dataset = Dataset.from_arrays([boxes], SIZE, image_paths=[folder / "a.png"])
    warnings = write_yolo(dataset, folder, oriented=True)
    assert any("clipped" in text and "row 2, boxes[0], row 3." in text for text in warnings)

    files = str(folder / "images/train/a.png"), str(folder / "labels/train/a.txt")
    _, _, _, outlines, *_, message = ultralytics.verify_image_label((*files, "", False, 1, 0, 0, False))
    assert message == ""
    theirs = xyxyxyxy2xywhr(np.array(outlines) * SIZE[::-1])
    np.testing.assert_allclose(theirs[:2], boxes[:2], atol=1e-3)
    assert theirs[2, 4] == pytest.approx(0.3, abs=1e-4)
