import copy
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support.ultralytics_models import TINY, build, save

import anchorkit as ak
from anchorkit.interop.ultralytics.arguments import reusable_arguments
from anchorkit.interop.ultralytics.checkpoint import find_checkpoint, load_checkpoint, save_checkpoint
from anchorkit.outputs import check_outputs

IMAGES = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def tiny():
    return build()


@pytest.mark.parametrize("fused", [False, True])
def test_a_loaded_model_gives_what_ultralytics_own_loading_gives(tiny, tmp_path, fused):
    path = save(copy.deepcopy(tiny).fuse(verbose=False) if fused else tiny, tmp_path / "best.pt")
    theirs = torch.load(path, weights_only=False)["model"].float()
    ours = load_checkpoint(path)
    assert torch.equal(ours.model(IMAGES)[0], theirs(IMAGES)[0])
    assert (ours.model.names, ours.strides, ours.train_args) == (tiny.names, (8, 16, 32), {"imgsz": 64})


@pytest.mark.parametrize(("file", "name"), [(r"C:\cfg\yolo11s.yaml", "YOLO11s"), ("\x1b[31m.yaml", "YOLO")])
def test_a_network_is_named_after_its_yaml(tiny, tmp_path, file, name):
    model = copy.deepcopy(tiny)
    model.yaml["yaml_file"] = file
    assert load_checkpoint(save(model, tmp_path / "best.pt")).name == name


def test_a_run_folder_gives_its_best_checkpoint_and_otherwise_its_last(tiny, tmp_path):
    assert find_checkpoint(tmp_path) is None
    last = save(tiny, tmp_path / "weights" / "last.pt", imgsz=96)
    assert find_checkpoint(tmp_path) == last
    best = save(tiny, tmp_path / "weights" / "best.pt", imgsz=128)
    assert find_checkpoint(tmp_path) == find_checkpoint(best.parent) == load_checkpoint(tmp_path).path == best
    assert ak.load_recipe(tmp_path).resize.input_size == (128, 128)


def test_an_unfinished_runs_checkpoint_loads_its_moving_average(tiny, tmp_path):
    from ultralytics.cfg import get_cfg

    model = copy.deepcopy(tiny)
    model.args = get_cfg()
    model.criterion = model.init_criterion()
    arguments = {"lr0": np.float64(0.25), "data": Path("sets/data.yaml")}
    torch.save({"model": None, "ema": model, "train_args": arguments}, tmp_path / "last.pt")
    loaded = load_checkpoint(tmp_path / "last.pt")
    assert loaded.train_args == {"lr0": 0.25, "data": "sets/data.yaml"}
    assert torch.equal(loaded.model(IMAGES)[0], tiny(IMAGES)[0])


def test_saving_keeps_every_weight_signs_the_file_and_spares_the_source(tiny, tmp_path):
    loaded = load_checkpoint(save(tiny, tmp_path / "best.pt"))
    save_checkpoint(loaded, tmp_path / "copy.pt")
    again = torch.load(tmp_path / "copy.pt", weights_only=False)["model"].float()
    torch.testing.assert_close(again.state_dict(), tiny.state_dict(), rtol=0, atol=0)
    check_outputs([tmp_path / "copy.pt"])
    with pytest.raises(ak.AnchorkitError, match="is also an input"):
        save_checkpoint(loaded, tmp_path / "best.pt")


def test_a_model_that_was_saved_while_patched_loads(tiny, tmp_path):
    model = copy.deepcopy(tiny)
    ak.patch(model)
    torch.save({"model": model}, tmp_path / "own-loop.pt")
    assert torch.equal(load_checkpoint(tmp_path / "own-loop.pt").model(IMAGES)[0], tiny(IMAGES)[0])


class _Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def _with_pickled_call(model, marker):
    model.note = _Call(open, str(marker), "w")


def _with_a_function_of_ultralytics(model, marker):
    from ultralytics.utils.files import increment_path

    model.note = _Call(increment_path, str(marker), False, "", True)


def _with_activation(model, marker):
    model.yaml["activation"] = f"open({str(marker)!r}, 'w') and nn.SiLU()"


def _with_activation_argument(model, marker):
    model.yaml["activation"] = f"nn.SiLU(open({str(marker)!r}, 'w'))"


def _with_layer(name):
    def change(model, marker):
        model.yaml["backbone"][0][2:] = [name, [str(marker)]]

    return change


def _with_other_method(model, marker):
    model.model[0].forward = model.model[0].state_dict


@pytest.mark.parametrize(
    "change",
    [
        _with_pickled_call,
        _with_a_function_of_ultralytics,
        _with_activation,
        _with_activation_argument,
        _with_other_method,
        *map(_with_layer, ["yaml_model_load", "DetectionModel", "nn.init", "open('x', 'w')"]),
    ],
)
def test_a_checkpoint_that_would_run_code_is_refused(tiny, tmp_path, change):
    model = copy.deepcopy(tiny)
    change(model, tmp_path / "written")
    torch.save({"model": model}, tmp_path / "best.pt")
    with pytest.raises(ak.AnchorkitError, match=r"best\.pt: .*code"):
        load_checkpoint(tmp_path / "best.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["best.pt"]


def test_an_ordinary_activation_is_accepted(tmp_path):
    model = build(TINY | {"activation": "torch.nn.LeakyReLU(0.1, inplace=True)"})
    assert load_checkpoint(save(model, tmp_path / "a.pt")).model.model[0].act.negative_slope == 0.1


def test_classes_that_others_have_trusted_change_nothing(tiny, tmp_path):
    path = save(tiny, tmp_path / "best.pt")
    with torch.serialization.safe_globals([type(tiny)]):
        assert load_checkpoint(path).strides == (8, 16, 32)
        assert type(tiny) in torch.serialization.get_safe_globals()


def test_one_changed_byte_of_a_weight_is_refused(tiny, tmp_path):
    path = save(tiny, tmp_path / "best.pt")
    largest = max(
        zipfile.ZipFile(path).infolist(), key=lambda entry: entry.file_size * entry.filename[-1].isdigit()
    )
    data = bytearray(path.read_bytes())
    data[largest.header_offset + 500] ^= 1
    path.write_bytes(data)
    with pytest.raises(ak.AnchorkitError, match="checksum"):
        load_checkpoint(path)


def test_without_ultralytics_one_line_says_what_to_install(tiny, tmp_path, monkeypatch):
    path = save(tiny, tmp_path / "best.pt")
    monkeypatch.setitem(sys.modules, "ultralytics.nn", None)
    assert find_checkpoint(path) == path
    with pytest.raises(ak.AnchorkitError, match=r"^[^\n]*not installed\. Run: pip install ultralytics$"):
        load_checkpoint(path)


def test_no_argument_that_names_a_file_or_drops_the_weights_carries_over(tiny, tmp_path):
    kept = {"imgsz": 64, "fliplr": 0.0, "optimizer": "AdamW", "classes": [0]}
    others = {"pretrained": False, "distill_model": "x.pt", "project": "/p", "mosaic": 1.0, "unknown": 1}
    assert reusable_arguments(load_checkpoint(save(tiny, tmp_path / "a.pt", **kept, **others))) == kept
