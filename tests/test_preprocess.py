"""From an image to a network's input."""

import numpy as np
import pytest
import torch
from PIL import Image

import anchorkit as ak
from anchorkit.interop.weights.trained import Pixels
from anchorkit.preprocess import SourceImage, input_batch, place, prepare, resized_pixels, to_rgb


def grey(rows):
    return Image.fromarray(np.uint8(rows)).convert("RGB")


def test_opencvs_fixed_point_rounding():
    """The expected rows were recorded from cv2.resize. Rounding the exact values gives others."""
    resized = resized_pixels(grey([[3, 200, 77], [250, 11, 130]]), (3, 5), "opencv")
    assert resized[0].tolist() == [[3, 82, 200, 126, 77], [127, 118, 106, 104, 104], [250, 154, 11, 82, 130]]


@pytest.mark.parametrize("size", [(13, 90), (20, 30), (97, 7), (40, 60), (1, 1)])
def test_opencvs_resize_beside_opencv(size):
    cv2 = pytest.importorskip("cv2")
    image = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
    ours = resized_pixels(Image.fromarray(image), size, "opencv").permute(1, 2, 0).numpy()
    # OpenCV's builds for ARM round differently from its own portable code.
    np.testing.assert_allclose(ours.astype(int), cv2.resize(image, size[::-1]), atol=1, rtol=0)


def test_darknets_resize_aligns_the_corners():
    assert resized_pixels(grey([[0, 90]]), (1, 4), "darknet")[0, 0].tolist() == pytest.approx([0, 30, 60, 90])
    assert resized_pixels(grey([[0, 90]]), (1, 4), "torch")[0, 0].tolist() == [0, 22.5, 67.5, 90]


@pytest.mark.parametrize(
    ("pixels", "resized", "padded", "origin"),
    [
        (Pixels(), [44, 128], [128, 128], [42, 0]),
        (Pixels(trim_to=32), [44, 128], [64, 128], [10, 0]),
        (Pixels(round_down=True), [43, 128], [128, 128], [42, 0]),
    ],
)
def test_each_frameworks_letterbox(pixels, resized, padded, origin):
    placement = place(ak.Letterbox((128, 128)), (34, 100), pixels)  # 34 · 1.28 = 43.52
    assert [field[0].tolist() for field in placement[1:]] == [resized, padded, origin]


def test_a_window_is_cut_out_and_its_boxes_are_moved_back_and_clipped():
    image = Image.new("RGB", (50, 40))
    image.paste((255, 0, 0), (10, 5, 30, 15))
    source = SourceImage(image, stated_size=(80, 100), window=(20, 10, 60, 30))
    pixels = Pixels(fill=(0, 0, 255))
    placement = place(ak.Letterbox((8, 8)), source.size, pixels)
    [canvas] = input_batch([prepare(source, placement, pixels)], pixels)
    assert canvas[0, :, 0].tolist() == [0, 0, 1, 1, 1, 1, 0, 0] and (canvas[0] + canvas[2] == 1).all()
    found = {"boxes": torch.tensor([[1.0, 1, 4, 4], [0, 0, 8, 2]]), "scores": torch.tensor([0.75, 0.5])}
    restored = source.restore(found, placement)
    assert (restored["boxes"].tolist(), restored["scores"].tolist()) == ([[25, 10, 40, 20]], [0.75])


def test_every_form_of_a_sixteen_bit_image_gives_the_same_pixels(tmp_path):
    expected = np.arange(0, 256, 8, dtype=np.uint8).reshape(2, 16)
    deep = expected.astype(np.uint16) * 257
    Image.fromarray(deep).save(tmp_path / "a.png")
    forms = [
        tmp_path / "a.png",
        Image.open(tmp_path / "a.png"),
        Image.fromarray(deep),
        deep,
        deep.astype(">u2"),
    ]
    forms += [
        np.dstack([deep] * 3),
        torch.from_numpy(deep)[None],
        deep.astype(np.uint32) * 65537,
        deep / 65535,
    ]
    for form in forms:
        assert to_rgb(form) == grey(expected)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.full((4, 4), 200, np.int16), "int16 from 200"),
        (np.full((4, 4), 200.0), "float64 from 200"),
        (np.full((4, 4), np.nan), "nan"),
        (Image.new("F", (4, 4)), "floating-point"),
        (Image.new("I", (4, 4)), "signed"),
    ],
)
def test_pixels_with_no_right_scale_are_refused(source, cause):
    with pytest.raises(ak.AnchorkitError, match=cause):
        to_rgb(source)
