"""A function from images to detections, as a model."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import masks_to_boxes

import anchorkit as ak
from anchorkit.inference.detect import DetectOptions
from anchorkit.preprocess import SourceImage

PHOTO = Image.new("RGB", (40, 30), (200, 100, 0))
GOOD = {"boxes": [[1, 2, 11, 12], [5, 5, 50, 20]], "scores": [0.2, 0.8], "labels": [0, 1]}


def constant(output):
    return ak.load_model(lambda images: [output] * len(images), names=["car", "bus"])


def find_colours(images):
    """A perfect detector of the red and the blue rectangle in `shapes`."""
    masks = [image[[0, 2]] > 150 for image in images]
    return [
        {"boxes": masks_to_boxes(mask) + torch.tensor([0, 0, 1, 1]), "scores": np.ones(2), "labels": [0, 1]}
        for mask in masks
    ]


def test_it_gets_uint8_rgb_at_each_images_own_size():
    seen = []

    def function(images):
        seen.extend(images)
        return [{"boxes": [], "scores": [], "labels": []} for _ in images]

    found = ak.load_model(function, names={"1": "bus", "0": "car"}).predict(
        [PHOTO, Image.new("L", (5, 9))] * 5
    )
    assert [(image.shape, image.dtype) for image in seen[:2]] == [
        ((3, 30, 40), torch.uint8),
        ((3, 9, 5), torch.uint8),
    ]
    assert seen[0][:, 0, 0].tolist() == [200, 100, 0]
    assert [one["boxes"].shape for one in found] == [(0, 4)] * 10


def test_its_detections_are_sorted_and_filtered_and_are_otherwise_its_own():
    model = constant(GOOD)
    [found] = model.predict(PHOTO)
    assert (found["names"], found["boxes"].tolist()) == (["bus", "car"], GOOD["boxes"][::-1])
    for options in ({"score_threshold": 0.5}, {"max_detections": 1}):
        assert model.predict(PHOTO, **options)[0]["names"] == ["bus"]


def test_a_stray_inverted_box_is_dropped_and_a_box_of_one_pixel_is_kept():
    output = {"boxes": [[0, 0, 1, 1]] * 4 + [[1, 0, 0, 1]], "scores": [0.5] * 5, "labels": [0] * 5}
    assert constant(output).predict(PHOTO)[0]["boxes"].tolist() == [[0, 0, 1, 1]] * 4


def test_boxes_in_a_window_of_a_halved_image_come_back_in_the_stated_pixels():
    [[found]] = constant(GOOD).detect([SourceImage(PHOTO, (60, 80), (20, 10, 60, 50))], [DetectOptions()])
    assert found["boxes"][1].tolist() == [22, 14, 42, 34]


def test_a_perfect_function_scores_perfectly_whatever_the_order_of_its_names(shapes):
    assert ak.load_model(find_colours, names=["Red", "Blue"]).evaluate(shapes)["AP"] == pytest.approx(1)
    assert ak.evaluate(ak.load_model(find_colours, names=["blue", "red"]), shapes).to_dict()["AP"] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [0, 2]}, "labels from 0 to 1.*one is 2"),
        ({"labels": [0, -1]}, "one is -1"),
        ({"labels": ["car", "bus"]}, 'numbers under "labels"'),
        ({"scores": [0.5]}, r"\(2, 4\), \(1,\), \(2,\)"),
        ({"scores": [0.5, float("nan")]}, "finite"),
        ({"boxes": [[1, 2, 11, 12], [20, 5, 4, 4]]}, "from xywh"),
        ({"boxes": [[0.1, 0.1, 0.5, 1.01]] * 2}, "fractions"),
    ],
)
def test_output_that_breaks_the_contract_is_explained(change, message):
    with pytest.raises(ak.AnchorkitError, match=message):
        constant(GOOD | change).predict(PHOTO)


def test_what_needs_names_or_a_recipe_is_refused(shapes, tmp_path):
    model = constant(GOOD)
    for call, message in [
        (lambda: ak.load_model(find_colours), "names="),
        (lambda: ak.load_model(find_colours, names={1: "car"}), "no name for label 0"),
        (lambda: ak.load_model(lambda images: GOOD, names=["a"]).predict(PHOTO), "a list with a dict"),
        (lambda: ak.load_model(lambda images: [], names=["a"]).predict(PHOTO), "returned 0 for 1"),
        (lambda: constant({"boxes": []}).predict(PHOTO), r"the keys \['boxes'\]"),
        (lambda: model.predict(PHOTO, image_size=64), "its own resizing"),
        (lambda: model.export_onnx(tmp_path / "a.onnx"), "no recipe"),
        (lambda: ak.audit(shapes, model), "no recipe"),
    ]:
        with pytest.raises(ak.AnchorkitError, match=message):
            call()


def test_five_columns_are_oriented_boxes_and_follow_their_window():
    model = constant(GOOD | {"boxes": [[9, 8, 6, 2, 0.5], [5, 5, 4, -1, 0]]})
    source = SourceImage(PHOTO, stated_size=(60, 80), window=(20, 10, 60, 50))
    [[found]] = model.detect([source], [DetectOptions()])
    assert found["boxes"].tolist() == [pytest.approx([38, 26, 12, 4, 0.5])]


@pytest.mark.parametrize(("fifth", "cause"), [([0.2, 0.8], "holds the scores"), ([30, 0], "from degrees")])
def test_a_fifth_column_that_is_not_radians_is_refused(fifth, cause):
    with pytest.raises(ak.AnchorkitError, match=cause):
        constant(GOOD | {"boxes": np.column_stack([GOOD["boxes"], fifth])}).predict(PHOTO)


def test_four_and_five_columns_do_not_mix():
    outputs = [GOOD, GOOD | {"boxes": [[9, 8, 6, 2, 0.5]] * 2}]
    with pytest.raises(ak.AnchorkitError, match="one kind of box"):
        ak.load_model(lambda _: outputs, names=["car", "bus"]).predict([PHOTO] * 2)
