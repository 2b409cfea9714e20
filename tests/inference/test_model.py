"""What a loaded model predicts."""

import pytest
import torch
from PIL import ExifTags, Image
from support.detections import assert_same_detections

import anchorkit as ak
from anchorkit.inference.detect import DetectOptions
from anchorkit.preprocess import SourceImage


def test_a_run_of_format_1_still_finds_its_objects(run, shapes):
    dataset = ak.read_dataset(shapes)
    found = run.predict(shapes.parent, score_threshold=0.5)
    assert [image["path"].name for image in found] == ["1.png", "2.png", "3.png", "4.png"]
    for index, image in enumerate(found):
        own = slice(*dataset.offsets[index : index + 2])
        order = image["boxes"][:, 0].argsort()
        assert [image["names"][i] for i in order] == [dataset.class_names[i] for i in dataset.labels[own]]
        torch.testing.assert_close(image["boxes"][order], torch.tensor(dataset.boxes[own]), atol=3, rtol=0)


def test_an_images_detections_do_not_depend_on_its_form_or_its_company(run, shapes):
    path = shapes.with_name("1.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(path).transpose(Image.Transpose.ROTATE_90).save(
        turned := path.with_name("turned.png"), exif=exif
    )
    [alone] = run.predict(str(path))
    together = run.predict(
        [Image.open(path).convert("RGBA"), Image.new("L", (3, 500)), turned, Image.open(turned)]
    )
    for image in (together[0], *together[2:]):
        assert_same_detections(image, alone, pixels=0.05, score=1e-4)
    assert len(run.predict(path, max_detections=1)[0]["boxes"]) == 1


def test_the_input_size_and_the_nms_threshold(run, shapes):
    usual, lax, larger = (
        run.predict(shapes.with_name("1.png"), **options)[0]
        for options in ({}, {"nms_threshold": 0.95}, {"image_size": 96})
    )
    assert len(lax["boxes"]) > len(usual["boxes"]) and not torch.equal(larger["boxes"][0], usual["boxes"][0])
    assert run.evaluate(shapes, image_size=256)["AP"] < run.evaluate(shapes)["AP"]


def test_a_window_gives_the_detections_of_its_crop_in_the_whole_images_pixels(run, shapes):
    photo = Image.open(shapes.with_name("1.png"))
    large = Image.new("RGB", (400, 300))
    large.paste(photo, (100, 30))
    [[found]] = run.detect(
        [SourceImage(large, window=(100, 30, 100 + photo.width, 30 + photo.height))], [DetectOptions()]
    )
    [alone] = run.predict(photo)
    assert_same_detections(found, alone | {"boxes": alone["boxes"] + torch.tensor([100, 30] * 2)})


@pytest.mark.parametrize(
    "options",
    [
        {"score_threshold": float("nan")},
        {"max_detections": 0},
        {"max_detections": 2.5},
        {"nms_threshold": 45},
    ],
)
def test_a_bad_setting_is_named(run, options):
    with pytest.raises(ak.AnchorkitError, match=f"{next(iter(options))} must be"):
        run.predict([], **options)
