import json

import numpy as np
import pytest
from PIL import Image
from support.ultralytics_models import build, save

SIDE = 64


def write_dots(folder, counts):
    """Write a COCO folder for each split, of red dogs and blue cats that are 6 px wide."""
    random = np.random.default_rng(0)
    for split, count in counts.items():
        (folder / split).mkdir(parents=True)
        images, annotations = [], []
        for number in range(count):
            pixels = random.integers(0, 40, (SIDE, SIDE, 3), np.uint8)
            for cell in random.permutation(16)[:8]:
                x, y = (16 * np.array(divmod(cell, 4)) + random.integers(0, 10, 2)).tolist()
                category = int(random.integers(1, 3))
                pixels[y : y + 6, x : x + 6, 2 * (category - 1)] = 255
                box = {"image_id": number, "category_id": category, "bbox": [x, y, 6, 6]}
                annotations.append({"id": len(annotations), **box})
            Image.fromarray(pixels).save(folder / split / f"{split}{number}.png")
            images.append({"id": number, "file_name": f"{split}{number}.png", "height": SIDE, "width": SIDE})
        categories = [{"id": 1, "name": "dog"}, {"id": 2, "name": "cat"}]  # The model has them the other way.
        labels = {"images": images, "annotations": annotations, "categories": categories}
        (folder / split / "labels.json").write_text(json.dumps(labels))
    return folder


@pytest.fixture(scope="package")
def dots(tmp_path_factory):
    return write_dots(tmp_path_factory.mktemp("dots"), {"train": 16, "val": 6, "test": 6})


@pytest.fixture
def best(tmp_path, monkeypatch):
    """A checkpoint in the working folder, whose arguments include some that must not carry over."""
    monkeypatch.chdir(tmp_path)
    carried = {"batch": 8, "nbs": 8, "optimizer": "AdamW", "lr0": 0.003, "mosaic": 0.25}
    left_behind = {"pretrained": False, "resume": "gone.pt", "time": 5, "device": "3", "split": "test"}
    places = {"project": str(tmp_path / "theirs"), "name": "train", "data": "gone.yaml"}
    return save(build(), tmp_path / "best.pt", epochs=300, patience=1, **carried, **left_behind, **places)
