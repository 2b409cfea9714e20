"""A tiny synthetic dataset that any detector can learn in seconds: red and blue rectangles on dark noise."""

import json

import numpy as np
from PIL import Image

import anchorkit as ak

SIZE = 96, 128  # twice the input's, so that a slip between the two kinds of pixels shows
COLOURS = {"red": (230, 40, 40), "blue": (50, 90, 240)}
CATEGORY_IDS = {"red": 3, "blue": 7}
TINY = {"backbone": "test_efficientnet", "pretrained": False, "width": 16, "batch_size": 4, "device": "cpu"}
STILL = {"flip": "none", "scale_jitter": 0, "colour_jitter": 0, "mosaic": 0}


def write_shapes(folder, count=4, seed=0):
    """Write `count` images of two rectangles each, and their COCO file. Return that file."""
    rng, (height, width) = np.random.default_rng(seed), SIZE
    folder.mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for number in range(1, count + 1):
        pixels = rng.integers(0, 50, (height, width, 3), np.uint8)
        for half, name in enumerate(rng.permutation(list(COLOURS))):
            w, h = rng.integers(36, 56, 2).tolist()
            x, y = half * 64 + int(rng.integers(64 - w)), int(rng.integers(height - h))
            pixels[y : y + h, x : x + w] = COLOURS[name]
            box = {"bbox": [x, y, w, h], "area": w * h, "iscrowd": 0, "category_id": CATEGORY_IDS[name]}
            annotations.append({"id": len(annotations) + 1, "image_id": number, **box})
        Image.fromarray(pixels).save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "height": height, "width": width})
    categories = [{"id": number, "name": name} for name, number in CATEGORY_IDS.items()]
    file = folder / "shapes.json"
    file.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return file


def small_recipe(name, **keywords):
    """Return a preset for a 48 × 64 picture."""
    recipe = ak.preset(name, num_classes=2, image_size=(48, 64), **keywords)
    return recipe.replace(max_detections=50, training_max_proposals=20) if recipe.box_head else recipe


def register_micro_backbone():
    """Give timm a ResNet of eight channels, whose checkpoints are small enough to commit. Return its name."""
    import timm

    def micro_resnet(pretrained=False, **keywords):
        return timm.create_model("test_resnet", channels=(8, 8, 8, 8), stem_width=8, **keywords)

    if not timm.is_model("micro_resnet"):
        timm.models.register_model(micro_resnet)
    return "micro_resnet"


def skip_plots(monkeypatch):
    """Keep a run from drawing training.png, which takes longer than a tiny run's epochs."""
    monkeypatch.setattr("anchorkit.training.loop.plot_history", lambda _: b"")


def micro_settings(**changes):
    """Return the keywords of the quickest training that there is: one epoch of the smallest network."""
    return TINY | {"backbone": register_micro_backbone(), "width": 8, "epochs": 1} | changes
