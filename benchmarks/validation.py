"""Time the NMS of Ultralytics' validator, stock and patched, on a trained model's own outputs.

    python benchmarks/validation.py best.pt PATH/TO/data.yaml [--image-size 128 320] [--confidence 0.001]

Each size is validated twice, for the mAP. Both validators then post-process the same batches in turns.
The stock NMS has its clock stopped, or on a busy machine its time limit would skip images and lower its mAP.
Ultralytics writes a cache beside the dataset's labels, so give it a copy.
"""

import argparse
import statistics
import tempfile
import time
from types import SimpleNamespace

import point_peers  # noqa: F401 - keeps Ultralytics offline
import torch
import ultralytics.data.utils
from measure import hardware
from ultralytics import YOLO
from ultralytics.utils import nms, torch_utils

import anchorkit as ak

ROUNDS = 3


def validate(options, size, patched):
    """Return the validator once it has run, and the network's decoded outputs for each batch."""
    model = YOLO(options.checkpoint)
    if patched:
        ak.patch(model)
    validators, outputs = [], []

    def record(validator):
        postprocess = validator.postprocess
        validators.append((validator, postprocess))

        def recording(preds):
            outputs.append(preds[0].clone())
            return postprocess(preds)

        validator.postprocess = recording

    model.add_callback("on_val_start", record)
    with tempfile.TemporaryDirectory() as folder:
        model.val(
            data=options.data, imgsz=size, conf=options.confidence, device="cpu", plots=False, project=folder
        )
    validator, postprocess = validators[0]
    validator.postprocess = postprocess
    return validator, outputs


@torch.inference_mode()
def seconds(validator, outputs):
    batches = [batch.clone() for batch in outputs]  # Older releases write to them.
    start = time.process_time()
    for batch in batches:
        validator.postprocess(batch)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint")
    parser.add_argument("data")
    parser.add_argument("--image-size", type=int, nargs="+", default=[128, 320])
    parser.add_argument("--confidence", type=float, default=0.001)
    options = parser.parse_args()
    ultralytics.data.utils.check_font = lambda *_: None
    nms.time = SimpleNamespace(time=lambda: 0.0)
    torch_utils.NUM_THREADS = 1
    torch.set_num_threads(1)

    print(hardware(torch.device("cpu")), "\n")
    print(
        "| Input | Candidates an image | Network, ms | Stock NMS, ms | Patched, ms | Speed-up "
        "| mAP50-95, stock | Patched |"
    )
    print("|---|" + "--:|" * 7)
    for size in options.image_size:
        stock, outputs = validate(options, size, patched=False)
        patched, _ = validate(options, size, patched=True)
        images = sum(map(len, outputs))
        candidates = sum(int((batch[:, 4 : 4 + stock.nc] > options.confidence).sum()) for batch in outputs)
        rounds = [(seconds(stock, outputs), seconds(patched, outputs)) for _ in range(ROUNDS)]
        theirs, ours = (1000 * statistics.median(times) / images for times in zip(*rounds, strict=True))
        print(
            f"| {size} px | {candidates / images:,.0f} | {stock.speed['inference']:.1f} | {theirs:.2f} "
            f"| {ours:.2f} | {theirs / ours:.1f}× | {100 * stock.metrics.box.map:.4f} "
            f"| {100 * patched.metrics.box.map:.4f} |"
        )


if __name__ == "__main__":
    main()
