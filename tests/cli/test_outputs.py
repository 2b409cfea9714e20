"""No command changes a byte that it did not write, wherever its outputs are pointed."""

import json
import random
import shutil
from pathlib import Path

import pytest
from support.commands import run
from support.darknet_files import cfg, conv, write_model
from support.shapes import write_shapes

import anchorkit as ak

STORED_RUN = Path(__file__).parents[1] / "fixtures" / "run-v1"
TINY = "--backbone test_resnet --no-pretrained --width 16 --image-size 64 --epochs 1 --device cpu"
# Each command that writes, up to the output under test.
COMMANDS = [
    "demo --out",
    "audit data --recipe recipe.yaml --no-advice --report",
    "audit yolo/data.yaml --recipe recipe.yaml --no-advice --boxes",
    "fit data --recipe recipe.yaml --out",
    "fit data --recipe recipe.yaml --out new.yaml --report",
    f"fit data --recipe recipe.yaml --out new.yaml --trial --minutes 0.001 --seeds 1 {TINY} --runs",
    "convert data --to coco --out",
    "convert yolo --to yolo --out",
    "export recipe.yaml --to yolov5 --out",
    "export child.yaml --to detectron2 --out",
    "export model/net.weights --to darknet --out",
    "export run --to onnx --out",
    f"train data --recipe recipe.yaml {TINY} --out",
    f"train data --recipe recipe.yaml {TINY} --resume --out",
    f"compare data --recipe recipe.yaml --recipe yolov8 --seeds 1 {TINY} --out",
    "eval results.json data --recipe recipe.yaml --report",
    "eval run data --against results.json --device cpu --boxes",
    "predict run data --device cpu --out",
    "predict model/net.weights data/shapes.json --device cpu --out",
]
# Folders that merely look like ours. The commands' own file names are in them, with other content.
LOOKALIKES = {
    "experiment": "run.json metrics.csv recipe.yaml images.json best.safetensors tensorboard/events.1",
    "pictures": "results.json 1.png.jpg 2.png.jpg",
    "study": "compare.json recipe-yaml-seed0/run.json yolov8-seed0/metrics.csv as-given-seed0/run.json",
    "showcase": "fitted.yaml report.html synthetic-harbour/annotations.json",
    "harbour": "synthetic-harbour/images/001.jpg",
    "converted": "data.yaml annotations.json skipped.log",
    "ultralytics": "args.yaml results.csv assignment.csv weights/best.pt",
}
FILES_PER_COMMAND = 12


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    root = tmp_path_factory.mktemp("workplace")
    labels = write_shapes(root / "data")
    assert run("convert", labels, "--to", "yolo", "--out", root / "yolo").code == 0
    next((root / "yolo").rglob("1.txt")).write_text("")
    shutil.copytree(STORED_RUN, root / "run")
    shutil.copytree(STORED_RUN, root / "best-only")
    (root / "best-only/weights.safetensors").rename(root / "best-only/best.safetensors")
    (root / "model").mkdir()
    write_model(root / "model", cfg(conv(8)))
    ak.save_recipe(ak.preset("yolov5", image_size=64), root / "recipe.yaml")
    (root / "base.yaml").write_text(ak.export_config("retinanet", "detectron2"))
    (root / "child.yaml").write_text("_BASE_: base.yaml\n")
    results = [box | {"score": 0.9} for box in json.loads(labels.read_text())["annotations"]]
    (root / "results.json").write_text(json.dumps(results))
    for folder, names in LOOKALIKES.items():
        for name in names.split():
            (root / folder / name).parent.mkdir(parents=True, exist_ok=True)
            (root / folder / name).write_text('{"mine": 1}')
    return root


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def targets(command, files):
    """Return every input of the command, every folder, and a seeded sample of the other files."""
    words = command.split()[1:]
    named = [Path(word) for word in words if Path(word).exists()]
    if "child.yaml" in words:
        named.append(Path("base.yaml"))
    inputs = [
        file for file in files if file in named or any(path.parent == file.parent != Path() for path in named)
    ]
    inputs += [file for file in files if any(path in file.parents for path in named)]
    if "yolo/data.yaml" in words:
        inputs += Path("yolo").rglob("*.txt")
    # A recipe file or a config that anchorkit wrote may be replaced, unless it is an input.
    others = sorted(set(files) - {Path("recipe.yaml"), Path("base.yaml")})
    folders = sorted(path for path in Path().iterdir() if path.is_dir())
    # These take seconds in any folder where their own names are free, so they get those where names clash.
    if command.startswith("demo"):
        folders = [Path("showcase"), Path("harbour"), Path("run")]
    elif "--seeds" in words:
        folders = [Path("study"), Path("experiment"), Path("ultralytics"), Path("run"), Path("data")]
    return dict.fromkeys([*inputs, *random.Random(command).sample(others, FILES_PER_COMMAND), *folders])


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_no_foreign_byte_changes(command, workplace, tmp_path, monkeypatch, quick_fits):
    monkeypatch.chdir(shutil.copytree(workplace, tmp_path / "copy"))
    monkeypatch.setattr("anchorkit.cli.demo_dataset._IMAGES", 4)
    before = contents()
    for target in targets(command, before):
        result = run(*command.split(), target)
        after = contents()
        assert [path for path in before if after.get(path) != before[path]] == [], f"{command} {target}"
        assert result.code in (0, 1), result.err
        if target.is_file():
            assert str(target) in result.err, "The command failed before it looked at its output."
