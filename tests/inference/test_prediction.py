import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import anchorkit as ak

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-v1"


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
        torch.testing.assert_close(image["boxes"], alone["boxes"], atol=0.05, rtol=0)
    assert len(run.predict(path, max_detections=1)[0]["boxes"]) == 1


def test_bad_images_are_explained(run, tmp_path):
    for message, images in [
        ("no such file", tmp_path / "a.jpg"),
        ("no images", tmp_path),
        ("RGB array", np.zeros((5, 5, 5))),
    ]:
        with pytest.raises(ak.AnchorkitError, match=message):
            run.predict(images)


def edited_manifest(**changes):
    return lambda text: json.dumps(json.loads(text) | changes).encode()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("run.json", edited_manifest(anchorkit_run=4, settings=None), "is format 4.*Upgrade"),
        ("run.json", edited_manifest(class_names=["red"]), "a name and an id for each"),
        ("run.json", lambda text: text[:40], "run.json: is damaged"),
        ("run.json", lambda text: text.replace(b'"width": 16', b'"width": 8'), "does not fit"),
        (
            "run.json",
            lambda text: text.replace(b'"width": 16', b'"width": -1'),
            "run.json: is damaged.*width",
        ),
        ("run.json", None, "holds no run.json"),
        ("weights.safetensors", lambda content: content[:-9], "weights.safetensors: is damaged"),
        ("weights.safetensors", None, "no weights yet"),
    ],
)
def test_a_damaged_run_is_explained(name, damage, message, tmp_path):
    file = shutil.copytree(FIXTURE, tmp_path / "run") / name
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    with pytest.raises(ak.AnchorkitError, match=message):
        ak.load_run(file.parent)
