import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from anchorkit.data import images, open_image, read_dataset
from anchorkit.data.images import ImageFinder, ImageFolder
from anchorkit.data.pixels import read_image_size, upright_rgb
from anchorkit.errors import AnchorkitError
from anchorkit.limits import MAX_IMAGE_PIXELS

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)


def save_turned(path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(PIXELS).save(path, exif=exif)
    return path


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_open_upright(tmp_path, suffix, orientation):
    path = save_turned(tmp_path / f"a.{suffix}", orientation)
    with Image.open(path) as stored:
        expected = np.asarray(ImageOps.exif_transpose(stored))
    assert np.array_equal(ImageOps.exif_transpose(open_image(path)), expected)
    assert read_image_size(path) == expected.shape[:2] == ((24, 16) if orientation > 4 else (16, 24))


def test_yolo_boxes_are_fractions_of_the_upright_image(tree):
    root = tree({"a.txt": "0 0.5 0.5 1 0.5"})
    save_turned(root / "a.jpg", 6)
    assert read_dataset(root).boxes.tolist() == [[0, 6, 16, 18]]


def write_tiff(path, pixels, bits, sample_format=1, photometric=1, bands=1):
    """Write one uncompressed row of two pixels."""
    tags = {
        256: 2,
        257: 1,
        258: bits,
        259: 1,
        262: photometric,
        273: 122,
        277: bands,
        279: len(pixels),
        339: sample_format,
    }
    entries = b"".join(struct.pack("<HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + pixels)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: Image.fromarray(np.uint16([[0x4040, 0xFFFF]])).save(path, "PNG"),
        lambda path: path.write_bytes(b"P5 2 1 65535 " + struct.pack(">2H", 0x4040, 0xFFFF)),
        lambda path: path.write_bytes(b"P5 2 1 4095 " + struct.pack(">2H", 1028, 4095)),
        lambda path: path.write_bytes(b"P2 2 1 100 25 100"),
        lambda path: write_tiff(path, bytes.fromhex("404fff"), 12),
        lambda path: write_tiff(path, struct.pack("<2H", 0xBFBF, 0), 16, photometric=0),
        lambda path: write_tiff(path, struct.pack("<2I", 0x40404040, 0xFFFFFFFF), 32),
    ],
    ids=[
        "16-bit PNG",
        "16-bit PGM",
        "12-bit PGM",
        "PGM to 100",
        "12-bit TIFF",
        "white is zero",
        "32-bit TIFF",
    ],
)
def test_unsigned_pixels_are_scaled_by_their_maximum(write, tmp_path):
    write(tmp_path / "a")
    for image in (open_image(tmp_path / "a"), upright_rgb(Image.open(tmp_path / "a"))):
        assert np.asarray(image).tolist() == [[[64] * 3, [255] * 3]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bits": 8, "sample_format": 2}, "signed integer"),
        ({"bits": 16, "sample_format": 2}, "signed integer"),
        ({"bits": 32, "sample_format": 3}, "floating-point"),
        ({"bits": 32, "sample_format": 3, "bands": 3, "photometric": 2}, "floating-point"),
        ({"bits": 16, "bands": 5}, "5 bands"),
    ],
)
def test_pixels_with_no_right_scale_are_refused_with_the_cause(options, cause, tmp_path):
    write_tiff(tmp_path / "a.tif", bytes(24), **options)
    with pytest.raises(AnchorkitError, match=f"a.tif: has {cause}"):
        open_image(tmp_path / "a.tif")


def test_damaged_exif_is_passed_over(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png", exif=b"Exif\0\0nonsense")
    assert np.array_equal(open_image(tmp_path / "a.png"), PIXELS)


def test_bad_images(tree):
    root = tree({"text.jpg": "hello", "huge.ppm": "P6 13100 13100 255 ", "vast.ppm": "P6 99999 99999 255 "})
    (root / "cut.png").write_bytes(save_turned(root / "whole.png", 1).read_bytes()[:300])
    limit = f"limit of {MAX_IMAGE_PIXELS:,} pixels"
    causes = {
        "text.jpg": "damaged",
        "cut.png": "damaged",
        "gone.jpg": "No such",
        "huge.ppm": limit,
        "vast.ppm": limit,
    }
    for name, cause in causes.items():
        with pytest.raises(AnchorkitError, match=f"{name}: .*{cause}"):
            open_image(root / name)


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("C:\\me\\two\\1.jpg", "x/two/1.jpg"),
        ("1.jpg", None),
        ("CAFE\u0301", "x/caf\u00e9.PNG"),
        ("2.jpg", "x/2.jpg"),
        ("y" * 5000 + "\0", None),
    ],
    ids=["foreign path", "ambiguous", "other spelling", "extension", "impossible"],
)
def test_finding_an_image(tree, name, found):
    root = tree(dict.fromkeys(["x/one/1.jpg", "x/two/1.jpg", "x/caf\u00e9.PNG", "x/2.jpg", "x/2.png"], ""))
    assert ImageFinder(root, ImageFolder(root)).find(name) == (found and root / found)


def test_an_image_of_another_split_is_not_borrowed(tree):
    root = tree({"test/1.jpg": ""})
    assert ImageFinder(root / "train", ImageFolder(root), "train").find("1.jpg") is None


def test_namesakes_are_told_apart_in_work_that_grows_with_their_number(tree, monkeypatch):
    root = tree({f"clip_{n}/img1/1.jpg": "" for n in range(100)})
    folder, calls, folded = ImageFolder(root), [], images._folded
    monkeypatch.setattr(images, "_folded", lambda name: calls.append(name) or folded(name))
    for n in range(100):
        expected = root / f"clip_{n}/img1/1.jpg"
        assert ImageFinder(root, folder).find(f"D:/old/clip_{n}/img1/1.jpg") == expected
        assert ImageFinder(root / f"clip_{n}/gt", folder).find("1.jpg") == expected
    assert len(calls) < 100 * 10 * len(expected.parts)  # Comparing each with each would take ten times that.
