"""Labels and COCO results, written from short lists."""

import json

import numpy as np


def write_labels(path, images, names=("cat", "dog"), ids=(1, 2), size=1000):
    """`images` maps each id to its (category id, x, y, width, height) boxes. A sixth value marks a crowd."""
    annotations = [
        {"image_id": image, "category_id": category, "bbox": box[:4], "iscrowd": len(box) - 4}
        for image, boxes in images.items()
        for category, *box in boxes
    ]
    document = {
        "images": [
            {"id": image, "file_name": f"photo_{image}.jpg", "height": size, "width": size}
            for image in images
        ],
        "annotations": [{"id": number, **one} for number, one in enumerate(annotations, 1)],
        "categories": [{"id": number, "name": name} for number, name in zip(ids, names, strict=True)],
    }
    path.write_text(json.dumps(document))
    return path


def detection(image, category, x, y, width, height, score=0.9):
    return {"image_id": image, "category_id": category, "bbox": [x, y, width, height], "score": score}


def scattered(images=30, sides=(40, 70), seed=0):
    """Return images of six boxes, of two classes, that do not touch."""
    rng = np.random.default_rng(seed)

    def box(cell):
        category, corner = (
            int(rng.integers(1, 3)),
            rng.integers(20, 120, 2) + np.multiply(divmod(cell, 3), 300),
        )
        return category, *corner.tolist(), *rng.integers(*sides, 2).tolist()

    return {image: [box(cell) for cell in range(6)] for image in range(1, images + 1)}


def perfect(images):
    return [detection(image, *box) for image, boxes in images.items() for box in boxes]
