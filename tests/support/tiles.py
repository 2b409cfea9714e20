"""Large images of small coloured squares, and a detector that finds exactly what it is shown."""

import numpy as np
from PIL import Image
from scipy import ndimage

import anchorkit as ak

NAMES = ["red", "green"]


def paint(size, boxes, labels):
    """Return a black (H, W, 3) image in which each box lights the channel of its label."""
    pixels = np.zeros((*size, 3), np.uint8)
    for (x1, y1, x2, y2), label in zip(np.asarray(boxes, int).tolist(), labels, strict=True):
        pixels[y1:y2, x1:x2, label] = 255
    return pixels


def find_squares(images):
    """Detect every lit region of each (3, H, W) image."""
    outputs = []
    for image in images:
        found = [
            ([columns.start, rows.start, columns.stop, rows.stop], label)
            for label in range(len(NAMES))
            for rows, columns in ndimage.find_objects(ndimage.label(image[label].numpy() > 127)[0])
        ]
        boxes, labels = zip(*found, strict=True) if found else ([], [])
        outputs.append({"boxes": boxes, "scores": [0.9] * len(boxes), "labels": labels})
    return outputs


def scattered(size, count, seed, sides=(6, 12), cell=20):
    """Return `count` boxes that do not touch, and their labels."""
    random = np.random.default_rng(seed)
    rows, columns = np.divmod(
        random.permutation((size[0] // cell) * (size[1] // cell))[:count], size[1] // cell
    )
    extents = random.integers(*sides, (count, 2))
    corners = np.stack([columns, rows], axis=1) * cell + random.integers(cell - extents)
    return np.concatenate([corners, corners + extents], axis=1), random.integers(len(NAMES), size=count)


def write_squares(folder, splits=("train",) * 3 + ("val",), size=(200, 260), count=20):
    """Write an image for each of `splits`, and return them as a dataset."""
    folder.mkdir(parents=True, exist_ok=True)
    scenes = [scattered(size, count, seed) for seed in range(len(splits))]
    paths = [folder / f"{number}.png" for number in range(len(splits))]
    for path, scene in zip(paths, scenes, strict=True):
        Image.fromarray(paint(size, *scene)).save(path)
    boxes, labels = zip(*scenes, strict=True)
    return ak.Dataset.from_arrays(
        boxes, size, labels, class_names=NAMES, image_paths=paths, image_splits=splits
    )


def as_coco(dataset, folder):
    """Write the dataset for the command line, and return its folder."""
    from anchorkit.data.write import write_coco

    folder.mkdir()
    write_coco(dataset, folder)
    return folder


def as_set(boxes):
    return sorted(map(tuple, np.round(np.asarray(boxes, float), 2).tolist()))
