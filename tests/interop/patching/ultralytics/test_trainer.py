"""A patched model in Ultralytics' own trainer and validator."""

import pickle
import pickletools
import subprocess
import zipfile
from types import SimpleNamespace

import pytest
import torch
from interop.patching.ultralytics.tiny_yolo import (
    NO_AUGMENTATION,
    TRAINING,
    account_rows,
    write_checkpoint,
    write_dataset,
)
from ultralytics import YOLO
from ultralytics.engine import trainer as stock_trainer
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.nn.tasks import DetectionModel

import anchorkit as ak
from anchorkit.interop.patching.ultralytics import candidates
from anchorkit.interop.patching.ultralytics.trainer import patched_trainer

pytestmark = pytest.mark.slow


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)
    data = write_dataset(tmp_path / "data")
    return TRAINING | NO_AUGMENTATION | {"data": str(data), "project": str(tmp_path), "name": "run"}


@pytest.fixture
def steered_steps(monkeypatch):
    """A list that grows by one whenever a step is steered."""
    steps, steered = [], candidates._steered
    monkeypatch.setattr(candidates, "_steered", lambda *inputs: steps.append(1) or steered(*inputs))
    return steps


def patched(checkpoint, **options):
    model = YOLO(checkpoint)
    ak.patch(model, **options)
    return model


def train_until(epoch, model, **settings):
    def interrupt(trainer):
        if trainer.epoch == epoch:
            raise KeyboardInterrupt

    model.add_callback("on_train_epoch_start", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.train(**settings)


def test_a_resumed_run_goes_on_steering_and_ignoring_and_its_result_does_not(
    tmp_path, settings, steered_steps, monkeypatch
):
    run = tmp_path / "run"
    logged = []
    monkeypatch.setattr("anchorkit.interop.patching.ultralytics.trainer._log", logged.append)
    model = patched(write_checkpoint(tmp_path / "p2.pt", grown=True), ignore=["ignored-region"])
    train_until(1, model, epochs=3, **settings)
    assert len(steered_steps) == 1
    assert "steers boxes under 16 px to the new stride-4 level through epoch 2 of 3" in logged[-1]
    assert type(model.trainer.model) is type(model.trainer.ema.ema) is not DetectionModel
    with zipfile.ZipFile(run / "weights" / "last.pt") as archive:
        stored = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    imported = {name for code, name, _ in pickletools.genops(stored) if code.name == "GLOBAL"}
    assert [name for name in imported if name.startswith(("anchorkit", "copy"))] == []
    assert pickle.loads(pickle.dumps(type(model.trainer))) is type(model.trainer)  # as DDP sends it

    model = patched(run / "weights" / "last.pt")
    model.train(resume=True)
    assert len(steered_steps) == 2
    assert [(row["epoch"], row["boxes"]) for row in account_rows(run, "all")] == [
        ("1", "8"),
        ("2", "8"),
        ("3", "8"),
    ]
    assert {row["name"] for row in account_rows(run, "class")} == {"red", "'=blue"}
    assert ak.account(model).by_class["red"].boxes == 8
    assert model.metrics.nt_per_class.tolist() == [4, 4, 0]

    model = patched(run / "weights" / "best.pt")
    model.train(**settings | {"name": "again", "epochs": 1})
    assert len(steered_steps) == 2
    assert ak.account(model).overall.boxes == 12


def test_steer_false_holds_on_resume(tmp_path, settings, steered_steps):
    train_until(
        1, patched(write_checkpoint(tmp_path / "p2.pt", grown=True), steer=False), epochs=4, **settings
    )
    train_until(2, patched(tmp_path / "run" / "weights" / "last.pt"), resume=True)
    assert not steered_steps


def test_a_callback_that_changes_the_criterion_trains_as_it_does_unpatched(tmp_path, settings):
    def weigh_a_class(trainer):
        trainer.model.criterion = trainer.model.init_criterion()
        trainer.model.criterion.bce.pos_weight = torch.tensor([1.0, 50, 1])

    checkpoint, losses = write_checkpoint(tmp_path / "base.pt"), []
    for model in (YOLO(checkpoint), patched(checkpoint)):
        model.add_callback("on_train_start", weigh_a_class)
        train_until(1, model, epochs=2, val=False, **settings)
        losses.append(model.trainer.loss)
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)


@pytest.mark.skipif(
    not hasattr(DetectionTrainer, "_handle_nan_recovery"), reason="This release has no recovery"
)
def test_an_epoch_that_is_run_again_after_a_nan_counts_once(tmp_path, settings):
    epochs = []

    def spoil_the_second_epoch(trainer):
        epochs.append(trainer.epoch)
        if epochs == [0, 1]:
            trainer.loss = torch.tensor(torch.nan)
            trainer.validate = lambda: (vars(trainer).pop("validate") and trainer.metrics, torch.nan)

    model = patched(write_checkpoint(tmp_path / "base.pt"), ignore=[2])
    model.add_callback("on_train_epoch_end", spoil_the_second_epoch)
    model.train(epochs=2, **settings)
    assert epochs == [0, 1, 1]
    assert [row["boxes"] for row in account_rows(tmp_path / "run", "all")] == ["8", "8"]
    assert ak.account(model).overall.boxes == 16
    assert type(model.trainer.ema.ema) is not DetectionModel


def test_the_datasets_regions_pass_through_mosaic_and_a_filter_of_classes(tmp_path, settings):
    labels = []

    class Recording(DetectionTrainer):
        def preprocess_batch(self, batch):
            labels.extend(batch["cls"].flatten().tolist())
            return super().preprocess_batch(batch)

    description = tmp_path / "data" / "data.yaml"
    description.write_text(description.read_text() + "ignore: [ignored-region]\n")
    model = patched(write_checkpoint(tmp_path / "base.pt"))
    train_until(1, model, trainer=Recording, **settings | {"mosaic": 1, "close_mosaic": 0, "classes": [1]})
    assert set(labels) == {1, 2}
    assert {name: count.boxes for name, count in ak.account(model).by_class.items()} == {
        "=blue": labels.count(1)
    }


@pytest.mark.parametrize(("change", "reserved_boxes"), [("none", 0), ("box loss", 1), ("assigner", 12)])
def test_autobatch_reserves_memory_only_for_what_stays_dense(
    tmp_path, settings, monkeypatch, change, reserved_boxes
):
    def stop(**keywords):
        raise KeyboardInterrupt(keywords["max_num_obj"])

    monkeypatch.setattr(stock_trainer, "check_train_batch_size", stop)
    if change != "none":
        module = "loss" if change == "box loss" else "tal"
        monkeypatch.setattr(f"ultralytics.utils.{module}.bbox_iou", lambda *boxes, **kinds: 0)
    with pytest.raises(KeyboardInterrupt, match=f"^{reserved_boxes}$"):
        patched(write_checkpoint(tmp_path / "base.pt")).train(**settings | {"batch": -1})


def test_ddp_hands_the_options_to_the_ranks_and_the_account_back(
    tmp_path, settings, monkeypatch, steered_steps
):
    kind = patched_trainer(DetectionTrainer)
    checkpoint = str(write_checkpoint(tmp_path / "p2.pt", grown=True))

    def start_a_rank(launcher):
        # Like Ultralytics' script, this has only the trainer's class and arguments.
        overrides = pickle.loads(pickle.dumps(vars(launcher.args)))
        pickle.loads(pickle.dumps(kind))(overrides=overrides).train()
        return ["true"], None

    monkeypatch.setattr(stock_trainer, "generate_ddp_command", start_a_rank)
    monkeypatch.setattr(stock_trainer, "ddp_cleanup", lambda *_: None)
    launcher = kind(overrides=settings | {"model": checkpoint, "epochs": 1, "ignore": [2]})
    launcher.ddp = True
    launcher.train()
    assert len(steered_steps) == 1
    assert launcher.anchorkit_account.overall.boxes == 8
    assert "ignore" not in (tmp_path / "run" / "args.yaml").read_text().replace(str(tmp_path), "")


def test_the_tuners_processes_train_patched(tmp_path, settings, monkeypatch):
    def run_here(command, **_):
        assert command[1] == "-c"
        monkeypatch.setattr("sys.argv", ["-c", *command[3:]])
        exec(command[2], {})
        return subprocess.CompletedProcess(command, 0)

    model = patched(write_checkpoint(tmp_path / "base.pt"), ignore=["ignored-region"])
    monkeypatch.setattr(
        "anchorkit.interop.patching.ultralytics.yolo.subprocess", SimpleNamespace(run=run_here)
    )
    monkeypatch.setattr("ultralytics.engine.tuner.plot_tune_results", lambda *_: None)
    model.tune(iterations=1, epochs=1, space={"lr0": (1e-4, 1e-2)}, **settings)
    [file] = tmp_path.rglob("assignment.csv")
    assert [row["boxes"] for row in account_rows(file.parent, "all")] == ["8"]
