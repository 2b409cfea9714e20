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


def read_rgb(file):
    """Return an image file as upright 8-bit RGB."""
    image = Image.open(file)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = Image.fromarray((np.asarray(ImageOps.exif_transpose(image)) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        sys.exit(f"{file}: has signed, 32-bit or floating-point pixels. Convert it to unsigned 8 or 16 bits.")
    return ImageOps.exif_transpose(image).convert("RGB")


def placed(size, rule):
    """Return the resized and the padded (height, width), and the image's (top, left) in the input."""
    if rule["mode"] == "stretch":
        return np.array(rule["size"]), np.array(rule["padded"]), (0, 0)
    if rule["mode"] == "scale":
        scale = rule.get("factor") or min(rule["short_side"] / min(size), rule["max_long_side"] / max(size))
        resized = (size * scale + (0 if rule.get("round_sides") == "down" else 0.5)).astype(int).clip(min=1)
        return resized, -(-resized // rule["pad_multiple"]) * rule["pad_multiple"], (0, 0)
    padded = np.array(rule["padded"])
    exact = size * min(padded / size)
    if not rule["centred"]:
        return exact.astype(int).clip(min=1), padded, (0, 0)
    resized = (np.floor(exact + 1e-9) if rule.get("round_down") else np.round(exact)).astype(int).clip(min=1)
    if "trim_to" in rule:
        padded = resized + (padded - resized) % rule["trim_to"]
    return resized, padded, (padded - resized) // 2


def resize(photo, height, width, interpolation):
    """Return (height, width, 3) pixels from 0 to 255, as the model's own framework computes them."""
    if interpolation == "pillow":
        return photo.resize((width, height), Image.Resampling.BILINEAR)
    if interpolation == "opencv":
        return cv2.resize(np.asarray(photo), (width, height))
    pixels = np.asarray(photo, np.float32)
    if interpolation == "torch":
        return cv2.resize(pixels, (width, height))
    for length in (height, width):  # darknet aligns the corner pixels. Each pass also swaps the two axes.
        weights, before = np.modf(np.linspace(0, len(pixels) - 1, length))
        first, second = (pixels.take(before.astype(int) + step, axis=0, mode="clip") for step in (0, 1))
        pixels = (first + weights[:, None, None] * (second - first)).swapaxes(0, 1)
    return pixels


def corners(boxes):
    """Return the (k, 4, 2) corners of (k, 5) oriented boxes: cx, cy, w, h and radians clockwise."""
    x, y, width, height, angle = boxes.T[..., None]
    along, across = width * [-0.5, 0.5, 0.5, -0.5], height * [-0.5, -0.5, 0.5, 0.5]
    cos, sin = np.cos(angle), np.sin(angle)
    return np.stack([x + along * cos - across * sin, y + along * sin + across * cos], axis=2)


def detect(session, photo):
    """Return boxes in the RGB photo's pixels, their scores, and their classes' names.

    Boxes are (k, 4) xyxy or, from an oriented model, (k, 4, 2) corners.
    """
    metadata = session.get_modelmeta().custom_metadata_map
    rule = json.loads(metadata["resize"])
    interpolation = rule.get("interpolation", "pillow" if rule["antialias"] else "torch")
    (height, width), padded, (top, left) = placed(np.array(photo.size[::-1]), rule)
    canvas = np.full((*padded, 3), rule["fill"], np.float32)
    canvas[top : top + height, left : left + width] = resize(photo, height, width, interpolation)
    inputs = {"image": canvas.transpose(2, 0, 1)[None] / 255}
    if session.get_overridable_initializers():
        inputs["image_size"] = np.float32([[top + height, left + width]])

    outputs = session.run(None, inputs)
    if len(outputs) == 2:
        sys.exit("This model was exported with --no-nms, and this script applies no NMS of its own.")
    boxes, scores, labels, *counts = outputs
    if counts:  # It was exported with --free-batch.
        boxes, scores, labels = boxes[0], scores[0], labels[0]
    scale = np.array([photo.width / width, photo.height / height])
    if boxes.shape[1] == 5:
        boxes = (corners(boxes) - [left, top]) * scale
        inside = ((boxes.max(axis=1) > 0) & (boxes.min(axis=1) < photo.size)).all(axis=1)
    else:
        boxes = ((boxes - [left, top] * 2) * np.tile(scale, 2)).clip(0, photo.size * 2)
        inside = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)  # The others lie wholly in the padding.
    names = json.loads(metadata["class_names"])
    return boxes[inside], scores[inside], [names[label] for label in labels[inside]]


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(3)
    model, file = sys.argv[1:]
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    for box, score, name in zip(*detect(session, read_rgb(file)), strict=True):
        print(f"{name} {score:.2f}", box.round().astype(int).tolist())
