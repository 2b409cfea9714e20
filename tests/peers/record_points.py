"""Record the peers with anchor points into tests/vectors/points. Run it from the project's root."""

import sys
from pathlib import Path

import numpy as np
import torch

sys.path[:0] = "tests", "benchmarks"

from point_peers import PEERS  # noqa: E402
from support.point_scenes import CLASSES, gradients_of, outputs_for, scene  # noqa: E402

import anchorkit as ak  # noqa: E402

SIZE = 64, 128
FOLDER = Path("tests/vectors/points")

FOLDER.mkdir(exist_ok=True)
for name, make_peer in PEERS.items():
    recipe, peer = ak.preset(name, num_classes=CLASSES), make_peer(CLASSES, SIZE)
    # Stored as float16, the outputs take half the room. The peers compute in float32.
    stored = {key: value.detach().half() for key, value in outputs_for(recipe, recipe.anchors(SIZE)).items()}
    outputs = {key: value.float().requires_grad_() for key, value in stored.items()}
    record = {f"output/{key}": value for key, value in stored.items()} | {"image_size": torch.tensor(SIZE)}
    for case in ("empty", "crowded", "extreme", "overlapping"):
        targets = scene(case, SIZE)
        terms = peer.loss(outputs, targets)
        record |= {f"{case}/loss/{key}": term for key, term in terms.items()}
        record |= {f"{case}/gradient/{key}": value for key, value in gradients_of(terms, outputs).items()}
        record |= {
            f"{case}/{i}/{key}": value for i, target in enumerate(targets) for key, value in target.items()
        }
    with torch.no_grad():
        found = peer.detect(outputs)
    record |= {
        f"detections/{i}/{key}": value for i, image in enumerate(found) for key, value in image.items()
    }
    np.savez_compressed(
        FOLDER / f"{name}.npz", **{key: value.detach().numpy() for key, value in record.items()}
    )
