"""Detect with an exported model, without anchorkit or PyTorch.

pip install onnxruntime opencv-python-headless pillow
python examples/run_onnx.py model.onnx photo.jpg
"""

import json
import sys

import cv2
import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def placed(size, rule):
    """Return the resized and the padded (height, width), and the image's (top, left) in the input."""
    if rule["mode"] == "stretch":
        return np.array(rule["size"]), np.array(rule["padded"]), (0, 0)
    if rule["mode"] == "letterbox":
        padded, whole = np.array(rule["padded"]), np.round if rule["centred"] else np.floor
        resized = whole(size * min(padded / size) + 1e-9).astype(int)
        return resized, padded, (padded - resized) // 2 * rule["centred"]
    scale = rule.get("factor") or min(rule["short_side"] / min(size), rule["max_long_side"] / max(size))
    resized = (size * scale + (1e-9 if rule.get("round_sides") == "down" else 0.5)).astype(int)
    return resized, -(-resized // rule["pad_multiple"]) * rule["pad_multiple"], (0, 0)


def detect(session, photo):
    """Return (k, 4) xyxy boxes in the RGB photo's pixels, their scores, and their classes' names."""
    metadata = session.get_modelmeta().custom_metadata_map
    rule, names = json.loads(metadata["resize"]), json.loads(metadata["class_names"])
    (height, width), padded, (top, left) = placed(np.array(photo.size[::-1]), rule)
    canvas = np.full((*padded, 3), rule["fill"], np.float32)
    canvas[top : top + height, left : left + width] = (
        photo.resize((width, height), Image.Resampling.BILINEAR)
        if rule["antialias"]
        else cv2.resize(np.asarray(photo, np.float32), (width, height))
    )
    inputs = {"image": canvas.transpose(2, 0, 1)[None] / 255}
    if rule["mode"] == "scale":
        inputs["image_size"] = np.float32([[height, width]])

    boxes, scores, labels, *counts = session.run(None, inputs)
    if counts:  # It was exported with a free batch size.
        boxes, scores, labels = boxes[0], scores[0], labels[0]
    boxes = (boxes - [left, top] * 2) * ([photo.width / width, photo.height / height] * 2)
    return boxes.clip(0, photo.size * 2), scores, [names[label] for label in labels]


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(3)
    model, file = sys.argv[1:]
    found = detect(
        onnxruntime.InferenceSession(model), ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    )
    for box, score, name in zip(*found, strict=True):
        print(f"{name} {score:.2f}", box.round().astype(int).tolist())
