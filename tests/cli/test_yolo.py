"""`anchorkit yolo`: Ultralytics' command, patched, running none of a checkpoint's code."""

import pickle
from pathlib import Path

import pytest
import torch
import yaml
from interop.patching.ultralytics.tiny_yolo import (
    NO_AUGMENTATION,
    TRAINING,
    account_rows,
    tiny_config,
    write_checkpoint,
    write_dataset,
)
from ultralytics.engine.model import Model
from ultralytics.engine.trainer import BaseTrainer

from anchorkit.cli import main
from anchorkit.interop.patching.swap import PatchOptions
from anchorkit.interop.patching.ultralytics.command import _split_arguments


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)
    folders = {"data": write_dataset(tmp_path / "my data"), "project": tmp_path, "name": "run"}
    return [f"{key}={value}" for key, value in (TRAINING | NO_AUGMENTATION | folders).items()]


class WritesAFile:
    def __reduce__(self):
        return open, ("written", "w")


@pytest.mark.slow
def test_it_trains_patched_resumes_and_puts_ultralytics_back(tmp_path, settings, monkeypatch, capsys):
    def interrupt(trainer):
        save_model(trainer)
        raise KeyboardInterrupt

    before, save_model = (torch.load, Model.train), BaseTrainer.save_model
    write_checkpoint(tmp_path / "p2.pt", grown=True)
    with monkeypatch.context() as patches:
        patches.setattr(BaseTrainer, "save_model", interrupt)
        assert main(["yolo", "train", "model=p2.pt", "epochs=2", "ignore=ignored-region", *settings]) == 130
    assert main(["yolo", "train", "resume", "model=run/weights/last.pt"]) == 0
    assert [row["boxes"] for row in account_rows(tmp_path / "run", "all")] == ["8", "8"]
    assert (torch.load, Model.train) == before

    assert "anchorkit eval" not in capsys.readouterr().err
    assert main(["yolo", "train", "model=run/weights/best.pt", "epochs=1", *settings, "name=second"]) == 0
    assert (
        f"anchorkit eval {tmp_path}/second/weights/best.pt '{tmp_path}/my data/data.yaml' --split val"
        in capsys.readouterr().err
    )


@pytest.mark.slow
def test_validation_ignores_regions(tmp_path, settings, monkeypatch):
    counts = []
    monkeypatch.setattr(
        "ultralytics.models.yolo.detect.DetectionValidator.print_results",
        lambda validator: counts.append(validator.metrics.nt_per_class.tolist()),
    )
    write_checkpoint(tmp_path / "best.pt")
    for extra in ([], ["ignore=[2]"]):
        assert main(["yolo", "val", "model=best.pt", *settings, *extra]) == 0
    description = tmp_path / "my data" / "data.yaml"
    description.write_text(description.read_text() + "ignore: [ignored-region]\n")
    for extra in ([], ["ignore=[]"]):
        assert main(["yolo", "val", "model=best.pt", *settings, *extra]) == 0
    assert counts == [[4, 4, 4], [4, 4, 0], [4, 4, 0], [4, 4, 4]]


@pytest.mark.parametrize("route", ["pickle", "old pickle", "activation", "YAML", "pretrained", "SAM"])
def test_a_file_that_would_run_code_is_refused(tmp_path, settings, capsys, route):
    content = torch.load(write_checkpoint(tmp_path / "good.pt"), weights_only=False)
    code, file = "open('written', 'w')", "sam_b.pt" if route == "SAM" else "bad.pt"
    arguments = [f"model={file}"]
    if route == "activation":
        content["model"].yaml["activation"] = code
    else:
        content["note"] = WritesAFile()
    torch.save(content, file)
    if route == "old pickle":
        Path(file).write_bytes(pickle.dumps(WritesAFile(), protocol=2))
    elif route == "YAML":
        Path("bad.yaml").write_text(yaml.safe_dump(tiny_config() | {"activation": code}))
        arguments = ["model=bad.yaml"]
    elif route == "pretrained":
        arguments = ["model=good.pt", "pretrained=bad.pt"]
    assert main(["yolo", "train", *arguments, *settings]) == 1
    assert "code" in capsys.readouterr().err
    assert not Path("written").exists()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["train", "epoch=1"], "'epoch' is not a valid YOLO argument"),
        (["train", "data=absent.yaml"], "absent.yaml"),
        (["train", "steer=maybe"], "steer must be True or False"),
        (["train", "ignore=ignored"], "Did you mean 'ignored-region'"),
        (["predict", "ignore=2"], "ignore= has no effect on predict"),
    ],
)
def test_bad_arguments_get_one_line(tmp_path, settings, capsys, arguments, complaint):
    write_checkpoint(tmp_path / "best.pt")
    assert main(["yolo", "model=best.pt", *settings, *arguments]) == 1
    assert complaint in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (["ignore=dont care"], PatchOptions(("dont care",))),
        (["ignore=[crowd,", "3]", "steer=false"], PatchOptions(("crowd", 3), False)),
        (["--ignore=['a,b','3']"], PatchOptions(("a,b", "3"))),
        (["ignore", "=", "0", "steer"], PatchOptions((0,), True)),
        (["ignore=[]"], PatchOptions(())),
        (["ignore=None", "steer=None"], PatchOptions()),
    ],
)
def test_our_arguments_are_read_as_ultralytics_reads_its_own(arguments, options):
    assert _split_arguments(["train", *arguments, "epochs=1"]) == (["train", "epochs=1"], options)
