"""Comparisons and trials that fine-tune an Ultralytics model in Ultralytics' trainer."""

import json
import os
import shlex
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image
from support.commands import run
from support.ultralytics_models import TINY_OBB, build, save
from torch.utils.flop_counter import FlopCounterMode

import anchorkit as ak
from anchorkit.interop.ultralytics.checkpoint import load_checkpoint
from anchorkit.interop.ultralytics.levels import with_strides
from anchorkit.tuning.ultralytics.dataset import as_ignore_regions

ARMS = "--recipe", "best.pt", "--recipe", "best.pt finer_level=true"


def files_in(*folders):
    return {
        file: file.read_bytes() for folder in folders for file in Path(folder).rglob("*") if file.is_file()
    }


def printed(result, command):
    """Return the arguments of the one `anchorkit COMMAND` that a command printed."""
    [line] = {line for line in (result.out + result.err).splitlines() if f"anchorkit {command} " in line}
    return shlex.split(line[line.index(f"anchorkit {command} ") :])[1:]


@pytest.mark.slow
def test_compare_fine_tunes_the_model_with_its_own_arguments_and_scores_it_as_eval_does(dots, best):
    before = files_in(dots, ".")
    command = "compare", dots, *ARMS, "--epochs", 2, "--seeds", 1, "--set", "fliplr=0", "--out", "runs"
    result = run(*command, "--json")
    assert result.code == 0 and "Ultralytics' trainer" in result.err and " left." in result.err
    assert all(file.read_bytes() == content for file, content in before.items())
    assert files_in(dots).keys() <= before.keys() and not Path("theirs").exists()

    unchanged, grown = json.loads(result.out)["arms"]
    for arm, strides in ((unchanged, (8, 16, 32)), (grown, (4, 8, 16, 32))):
        folder = Path(arm["runs"][0])
        used = yaml.safe_load((folder / "args.yaml").read_text())
        assert (arm["trainer"], arm["epochs"], used["epochs"], used["imgsz"]) == ("ultralytics", 2, 2, 64)
        assert (used["lr0"], used["mosaic"], used["batch"], used["fliplr"]) == (0.003, 0.25, 8, 0)
        assert (used["pretrained"], used["time"], used["split"], used["patience"]) == (True, None, "val", 0)
        assert ("steers" in (folder / "train.log").read_text()) == (arm is grown)

        trained = load_checkpoint(folder)
        assert (trained.strides, trained.model.names) == (strides, {0: "cat", 1: "dog"})
        first, start = (model.model[0].conv.weight for model in (trained.model, build()))
        assert not first.equal(start) and first.allclose(start, atol=0.03)
        assert arm["AP"] == ak.evaluate(folder, dots, split="val").to_dict()["AP"]

    again = run(*command)
    assert again.code == 0 and "seed 0" not in again.err and run(*printed(again, "eval")).code == 0
    assert (
        "fliplr 0, not 0.5" in run(*(word if word != "fliplr=0" else "fliplr=0.5" for word in command)).error
    )
    save(load_checkpoint(unchanged["runs"][0]).model, best, **load_checkpoint(best).train_args)
    assert "other starting weights" in run(*command).error


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("last.pt", 2), ("best.pt", 1)])
def test_an_interrupted_run_goes_on_from_its_last_whole_epoch(dots, best, monkeypatch, name, count):
    seen = []

    def interrupt(source, target, replace=os.replace):
        seen.append(Path(target).name)
        if seen.count(name) == count:
            raise KeyboardInterrupt
        replace(source, target)

    command = "fit", dots, "--recipe", "best.pt", "--trial", "--epochs", 3, "--seeds", 1, "--budget", 0.93
    with monkeypatch.context() as patches:
        patches.setattr(os, "replace", interrupt)
        assert run(*command, "--out", "better.pt").code == 130
    assert "time limit" in run(*command, "--out", "better.pt", "--minutes", 1e-9).err
    assert not Path("better.pt").exists()

    assert run(*command, "--out", "better.pt").code == 0 and Path("better.pt").exists()
    log = Path("better-trial/as-given-seed0/train.log").read_text()
    assert f"from epoch {2 if name == 'last.pt' else 3} to 3" in log


@pytest.mark.slow
def test_an_arm_that_diverges_does_not_end_the_comparison(dots, best):
    broken = build()
    broken.model[0].bn.bias.data[0] = torch.inf
    save(broken, Path("broken.pt"))
    recipes = ["broken.pt", ak.preset("yolov8", image_size=64)]
    tiny = {"backbone": "test_efficientnet", "pretrained": False, "width": 16}
    diverged, own = ak.compare(dots, recipes, out="runs", seeds=1, epochs=1, **tiny).arms
    assert (diverged.trainer, diverged.diverged, diverged.ap) == ("ultralytics", (0,), ())
    assert (own.trainer, len(own.ap)) == ("anchorkit", 1) and "test_efficientnet" in own.network


@pytest.mark.slow
def test_a_live_model_is_fine_tuned_as_a_copy(dots, best):
    from ultralytics import YOLO

    model = YOLO(best)
    weight = model.model.model[0].conv.weight.clone()
    with pytest.warns(UserWarning, match="no val split"):
        fit = ak.fit(dots / "train", model, trial="trial", budget=0.93, epochs=1, seeds=1)
    assert {arm.trainer for arm in fit.trial.arms} == {"ultralytics"}
    assert YOLO(fit.checkpoint).names == model.names and model.model.model[0].conv.weight.equal(weight)


@pytest.mark.slow
def test_a_pruned_model_keeps_its_weights_and_a_fused_one_is_refused(dots, best):
    pruned = build()
    pruned.yaml["backbone"][0][3][0] = 16  # Built again, its first layer would be twice as wide.
    save(pruned, Path("pruned.pt"))
    options = {"trial": "trial", "budget": 0.93, "epochs": 1, "seeds": 1}
    trained = load_checkpoint(ak.fit(dots, "pruned.pt", **options).checkpoint).model
    assert trained.model[0].conv.weight.allclose(pruned.model[0].conv.weight, atol=0.01)
    with pytest.raises(ak.AnchorkitError, match="fused"):
        ak.fit(dots, save(build().fuse(verbose=False), Path("fused.pt")), **options)


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "names"), [({}, ["dog", "cat"]), ({"single_cls": True}, ["item"])])
def test_a_model_of_other_classes_takes_the_datasets(dots, best, arguments, names, recwarn):
    model = build()
    model.names = {0: "cat", 1: "bird"}
    other = save(model, Path("other.pt"), **arguments)
    fit = ak.fit(dots, other, trial="trial", budget=0.93, epochs=1, seeds=1)
    assert list(load_checkpoint(fit.checkpoint).model.names.values()) == names
    assert any("does not know 'dog'" in str(warning.message) for warning in recwarn) == (not arguments)


@pytest.mark.slow
def test_compute_is_counted_on_the_users_network_and_the_shape_of_their_images(best):
    wide = ak.Dataset.from_arrays([[[x, 50, x + 6, 56] for x in range(10, 600, 7)]], (160, 640))
    fit = ak.fit(wide, "best.pt image_size=256", budget=6)

    def operations(recipe):
        model, side = (
            with_strides(load_checkpoint(best), recipe.generator.strides).model,
            recipe.resize.input_size[0],
        )
        with FlopCounterMode(display=False) as counter:
            model.train()(torch.zeros(1, 3, -(-side // 128) * 32, side))
        return counter.get_total_flops()

    assert len(fit.candidates) >= 2 and any("of best.pt" in note for note in fit.notes)
    for candidate in fit.candidates:
        assert candidate.compute == pytest.approx(
            operations(candidate.recipe) / operations(fit.before.recipe)
        )


def test_ignored_classes_are_scored_as_ignore_regions():
    boxes = [[[0, 0, 9, 9], [1, 1, 8, 8]], [[2, 2, 7, 7], [3, 3, 6, 6]]]
    dataset = ak.Dataset.from_arrays(
        boxes, (9, 9), [[1, 0], [0, 1]], class_names=["car", "blur"], iscrowd=[[0, 0], [1, 0]]
    )
    scored = as_ignore_regions(dataset, ["blur"])
    assert (scored.boxes[:, 0].tolist(), scored.crowd_boxes[:, 0].tolist()) == ([1], [0, 2, 3])
    assert (scored.crowd_labels.tolist(), scored.crowd_offsets.tolist()) == ([-1, 0, -1], [0, 1, 3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "assigner=atss"], "only the levels and the input size"),
        (["--set", "mosiac=0"], "mosaic"),
        (["--set", "mosaic=7"], "mosaic"),
        (["--set", "resume=true"], "sets Ultralytics' resume itself"),
        (["--recipe", "best.pt epochs=5"], "equally long"),
        (["--recipe", "best.pt single_cls=true"], "would mean different things"),
        (["--backbone", "resnet50"], "--backbone is for anchorkit's trainer"),
        (["--image-size", "64x128"], "square"),
        (["--weights", "best.pt"], "give it as the recipe"),
    ],
)
def test_what_their_trainer_cannot_honour_is_refused(dots, best, options, message):
    assert message in run("compare", dots, *ARMS, *options, "--out", "runs").error
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--trial", "--out", "run/weights/best.pt"], "best.pt"),
        (["--trial", "--out", "better.pt", "--runs", "run"], "is a file or a run"),
        (["--out", "better.pt"], "add --trial"),
    ],
)
def test_fit_spares_the_users_run(dots, best, options, message):
    save(build(), Path("run/weights/best.pt"))
    before = files_in(".")
    assert message in run("fit", dots, "--recipe", "run", *options).error
    assert files_in(".") == before


@pytest.mark.slow
def test_a_trial_fine_tunes_on_tiles_and_scores_whole_images(dots, best):
    fit = ak.fit(dots, best, tile=40, budget=1, trial="runs", epochs=1, seeds=1)
    given, tiled, *_ = fit.trial.arms
    assert given.tiling is None and tiled.compute == pytest.approx(4)
    data = Path(yaml.safe_load((tiled.runs[0] / "args.yaml").read_text())["data"])
    assert (ak.read_dataset(data).image_sizes == 40).all()
    assert tiled.mean == ak.evaluate(tiled.runs[0], dots, split="val", tile=40, advice=False).metrics["AP"]


@pytest.fixture
def diagonals(tmp_path):
    """Eight images in YOLO's OBB layout, each with a diagonal dog."""
    for number in range(8):
        split = "train" if number < 6 else "val"
        for kind in ("images", "labels"):
            (tmp_path / "data" / kind / split).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (64, 64), (30 * number, 0, 0)).save(tmp_path / f"data/images/{split}/{number}.png")
        (tmp_path / f"data/labels/{split}/{number}.txt").write_text("1 0.3 0.2 0.8 0.7 0.7 0.8 0.2 0.3")
    (tmp_path / "data/data.yaml").write_text("train: images/train\nval: images/val\nnames: [cat, dog]")
    return tmp_path / "data/data.yaml"


@pytest.mark.slow
def test_an_obb_model_is_fine_tuned_on_oriented_labels(diagonals, tmp_path):
    file = str(save(build(TINY_OBB), tmp_path / "obb.pt", task="obb", batch=6))
    comparison = ak.compare(
        diagonals, [file, f"{file} finer_level=true"], out=tmp_path / "runs", seeds=1, epochs=1
    )
    for arm in comparison.arms:
        assert ak.load_model(arm.best_run).recipe.oriented
    [written] = (tmp_path / "runs").glob(".dataset-*/data.yaml")
    expected = ak.read_dataset(diagonals).oriented_boxes
    assert ak.read_dataset(written).oriented_boxes == pytest.approx(expected, abs=1e-3)


def test_angles_are_never_dropped_silently(diagonals, best, tmp_path):
    with pytest.raises(ak.AnchorkitError, match="Some arms detect oriented boxes and others upright ones"):
        ak.compare(diagonals, ["yolov8", "yolov8-obb"], out=tmp_path / "runs")
    with pytest.warns(UserWarning, match="the enclosing upright box was taken for 8 rotated boxes"):
        ak.fit(diagonals, best)
