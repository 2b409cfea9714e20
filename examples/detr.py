"""Use Hugging Face's DETR in anchorkit. Any other detector can be wrapped in the same way.

pip install transformers
python examples/detr.py photos/          # prints its detections
python examples/detr.py photos/ DATA     # also evaluates it on a dataset that has some of COCO's classes
"""

import sys

from transformers import AutoImageProcessor, AutoModelForObjectDetection

import anchorkit as ak

NAME = "facebook/detr-resnet-50"


def load_detr(device="cpu"):
    """Return DETR as a model that can predict and be evaluated."""
    processor = AutoImageProcessor.from_pretrained(NAME)
    network = AutoModelForObjectDetection.from_pretrained(NAME, use_kernels=False).to(device).eval()

    def detect_in_one(image):
        outputs = network(**processor(images=image, return_tensors="pt").to(device))
        # Measuring AP needs all 100 queries, so there is no confidence threshold here.
        [found] = processor.post_process_object_detection(
            outputs, threshold=0, target_sizes=[image.shape[1:]]
        )
        return found  # It has "boxes" (xyxy in the image's pixels), "scores" and "labels".

    def detect(images):
        # In a batch, DETR would pad each image to the largest, and its results would depend on the others.
        return [detect_in_one(image) for image in images]

    return ak.load_model(detect, names=network.config.id2label)


if __name__ == "__main__":
    photos, *datasets = sys.argv[1:]
    model = load_detr()
    for found in model.predict(photos, score_threshold=0.9):
        print(found["path"], ", ".join(found["names"]))
    for dataset in datasets:
        print(ak.evaluate(model, dataset))
