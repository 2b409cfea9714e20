"""Record Ultralytics' oriented losses into tests/vectors/oriented. Run it from the project's root."""

import sys
from pathlib import Path

import numpy as np
import torch

sys.path[:0] = "tests", "benchmarks"

from oriented_peer import UltralyticsObb  # noqa: E402
from support.oriented_scenes import PRESETS, RECORDED_CASES, scene  # noqa: E402
from support.point_scenes import CLASSES, gradients_of, outputs_for  # noqa: E402

import anchorkit as ak  # noqa: E402

SIZE = 64, 64
FOLDER = Path("tests/vectors/oriented")

FOLDER.mkdir(exist_ok=True)
for name in PRESETS:
    recipe, peer = ak.preset(name, num_classes=CLASSES), UltralyticsObb(name, CLASSES)
    # Stored as float16, the outputs take half the room. The peer computes in float32.
    stored = {key: value.detach().half() for key, value in outputs_for(recipe, recipe.anchors(SIZE)).items()}
    outputs = {key: value.float().requires_grad_() for key, value in stored.items()}
    record = {f"output/{key}": value for key, value in stored.items()} | {"image_size": torch.tensor(SIZE)}
    for case in RECORDED_CASES:
        targets = scene(case, SIZE)
        terms = peer.loss(outputs, targets, SIZE)
        record |= {f"{case}/loss/{key}": term for key, term in terms.items()}
        record |= {f"{case}/gradient/{key}": value for key, value in gradients_of(terms, outputs).items()}
        for image, target in enumerate(targets):
            record |= {f"{case}/{image}/{key}": value for key, value in target.items()}
    arrays = {key: value.detach().numpy() for key, value in record.items()}
    np.savez_compressed(FOLDER / f"{name}.npz", **arrays)
