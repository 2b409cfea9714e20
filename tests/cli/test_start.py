"""The commands that need no network start without torch. test_main.py shows the same of --help."""

import json
import subprocess
import sys

import pytest
from PIL import Image
from support.results import perfect, scattered, write_labels

SCRIPT = """
import json, sys
from anchorkit.cli import main
for command, unwanted in json.loads(sys.argv[1]):
    assert main(command.split()) == 0, command
    assert not set(unwanted) & set(sys.modules), (command, set(unwanted) & set(sys.modules))
"""


@pytest.mark.slow
def test_help_convert_and_eval_of_a_results_file_import_no_torch(tmp_path):
    images = scattered(6)
    (tmp_path / "data").mkdir()
    for image in images:
        Image.new("L", (1000, 1000)).save(tmp_path / f"data/photo_{image}.jpg")
    write_labels(tmp_path / "data/labels.json", images)
    (tmp_path / "results.json").write_text(json.dumps(perfect(images)[3:]))
    slow = ["torch", "numba", "scipy", "matplotlib", "jinja2"]
    evaluate = "eval results.json data"
    commands = [
        ("--help", slow),
        ("convert data --to yolo --out yolo", slow),
        (f"{evaluate} --json --boxes boxes.csv", slow),
        (f"{evaluate} --verbose", slow),
        (f"{evaluate} --against results.json --report eval.html --suspects suspects.csv", ["torch"]),
    ]
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, json.dumps(commands)], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
