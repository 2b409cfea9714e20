import json
import shutil
from pathlib import Path

import pytest

import anchorkit as ak

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-v1"


def edited_manifest(**changes):
    return lambda text: json.dumps(json.loads(text) | changes).encode()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("run.json", edited_manifest(anchorkit_run=99, settings=None), "format 99.*Upgrade"),
        ("run.json", edited_manifest(class_names=["red"]), "a name and an id for each"),
        ("run.json", lambda text: text[:40], "run.json: is damaged"),
        ("run.json", lambda text: text.replace(b'"width": 16', b'"width": 8'), "does not fit"),
        (
            "run.json",
            lambda text: text.replace(b'"width": 16', b'"width": -1'),
            "run.json: is damaged.*width",
        ),
        ("run.json", None, "holds no run.json"),
        ("weights.safetensors", lambda content: content[:-9], "weights.safetensors: is damaged"),
        ("weights.safetensors", None, "has no weights"),
    ],
)
def test_a_damaged_run_is_explained(name, damage, message, tmp_path):
    file = shutil.copytree(FIXTURE, tmp_path / "run") / name
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    with pytest.raises(ak.AnchorkitError, match=message):
        ak.load_run(file.parent)
