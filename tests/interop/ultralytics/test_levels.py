import copy
from pathlib import Path

import pytest
import torch
from support.ultralytics_models import TINY, build

import anchorkit as ak
from anchorkit.interop.ultralytics.checkpoint import Checkpoint
from anchorkit.interop.ultralytics.levels import with_strides

IMAGES = torch.rand(1, 3, 128, 128, generator=torch.Generator().manual_seed(1))
ATTENTION = TINY | {"head": [[3, 1, "CBAM", [16]], [[-1, 4, 5], 1, "Detect", ["nc"]]]}
TORCHVISION = {
    "nc": 2,
    "width_multiple": 0.5,
    "backbone": [
        [-1, 1, "TorchVision", [576, "mobilenet_v3_small", None, True, 2, True]],
        *([0, 1, "Index", [width, place]] for width, place in ((24, 4), (48, 9), (576, 13))),
    ],
    "head": [[[1, 2, 3], 1, "Detect", ["nc"]]],
}


def as_checkpoint(model):
    return Checkpoint(model, {}, Path("best.pt"), torch.float16)


def by_level(model):
    """Return the class logits, and then the box outputs, of each level and each head."""
    found = {}
    strides = model.stride.int().tolist()
    with torch.no_grad():
        outputs = model(IMAGES)[1]
        for name, raw in (outputs if "one2one" in outputs else {"only": outputs}).items():
            joined = torch.cat([raw["scores"], raw["boxes"], raw.get("kpts", raw["boxes"])], dim=1)
            pieces = joined.split([(128 // stride) ** 2 for stride in strides], dim=2)
            found |= {(name, stride): piece for stride, piece in zip(strides, pieces, strict=True)}
    return found


def as_the_trainer_rebuilds(model):
    rebuilt = type(model)(copy.deepcopy(model.yaml), verbose=False)
    rebuilt.load(model, verbose=False)
    return rebuilt.eval()


def check_change(model, strides, exact=True):
    changed = with_strides(as_checkpoint(model), strides).model
    before, after, rebuilt = by_level(model), by_level(changed), by_level(as_the_trainer_rebuilds(changed))
    assert changed.stride.tolist() == list(strides) and changed.names == model.names
    torch.testing.assert_close(rebuilt, after, rtol=0, atol=0)
    assert changed(IMAGES)[0].shape[2] == sum((128 // stride) ** 2 for stride in strides)
    for key, outputs in after.items():
        if key in before:
            tolerance = 0 if exact else 1e-3
            torch.testing.assert_close(outputs, before[key], rtol=tolerance, atol=tolerance)
        else:
            assert outputs[:, :2].sigmoid().max() < 0.001, "an untrained level detects nothing"
    return changed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov8n", "yolo11n", "yolo12n", "yolo26n"])
def test_each_family_keeps_its_outputs_and_its_own_block(name):
    model = build(f"{name}.yaml")
    changed = check_change(model, (4, 8, 16, 32, 64))
    finest = changed.model[changed.model[-1].f[0]]
    assert type(finest) is type(model.model[model.model[-1].f[0]])
    assert (changed.yaml["scale"], changed.yaml["yaml_file"]) == ("n", f"{name}.yaml")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "strides", "layers"), [("yolo11n", (8, 16), 21), ("yolo26n-pose", (16, 32), 24)]
)
def test_a_dropped_level_takes_with_it_only_the_layers_that_nothing_else_needs(name, strides, layers):
    assert len(check_change(build(f"{name}.yaml"), strides, exact=8 in strides).model) == layers


@pytest.mark.parametrize("strides", [(4, 8, 16, 32), (2, 4, 8, 16), (8, 16, 32, 64), (8, 32), (16, 32), (4,)])
def test_any_reachable_levels(strides):
    check_change(build(), strides, exact=min(strides) <= 8)


def test_an_attention_module_survives(monkeypatch):
    modules, tasks = (pytest.importorskip(f"ultralytics.nn.{name}") for name in ("modules", "tasks"))
    with monkeypatch.context() as patched:
        patched.setattr(tasks, "CBAM", modules.CBAM, raising=False)
        model = build(ATTENTION)
        check_change(model, (4, 8, 16, 32))
    assert with_strides(as_checkpoint(model), (4, 8, 16, 32)).strides == (4, 8, 16, 32)
    assert "CBAM" not in vars(tasks)


@pytest.mark.slow
def test_a_torchvision_backbone_gives_up_its_stride_4_map():
    changed = check_change(build(TORCHVISION), (4, 8, 16, 32))
    assert changed.yaml["head"][0] == [0, 1, "Index", [16, 2]]


def test_a_class_branch_left_wide_by_fine_tuning_from_coco_is_kept():
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    model = build()
    model.load(tasks.DetectionModel(copy.deepcopy(TINY), nc=80, verbose=False), verbose=False)
    assert model.model[-1].cv3[0][-1].in_channels == 80
    check_change(model.half().float().eval(), (4, 8, 16, 32))


def test_the_same_call_gives_the_same_weights_and_changes_nothing_else():
    original = as_checkpoint(build())
    state = torch.get_rng_state()
    first = with_strides(original, (4, 8, 16, 32))
    assert torch.equal(state, torch.get_rng_state()) and original.strides == (8, 16, 32)
    torch.rand(1)
    second = with_strides(original, (4, 8, 16, 32))
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)


def test_only_a_new_finer_level_is_noted_for_steering():
    original = as_checkpoint(build())
    grown = with_strides(original, (4, 8, 16, 32))
    assert grown.model.yaml["anchorkit"] == {"new_stride": 4}
    assert with_strides(grown, (4, 8, 16)).model.yaml["anchorkit"] == {"new_stride": 4}
    assert with_strides(grown, (8, 16, 32)).model.yaml == original.model.yaml
    assert "anchorkit" not in with_strides(original, (8, 16, 32, 64)).model.yaml


def _pruned():
    model = build()
    model.yaml["backbone"][0][3][0] = 16
    return model


def _with_head(row, *neck):
    return lambda: build(TINY | {"head": [*neck, row]})


@pytest.mark.parametrize(
    ("make", "strides", "reason"),
    [
        (lambda: build().fuse(verbose=False), (4, 8, 16, 32), "fused"),
        (_pruned, (4, 8, 16, 32), "pruning"),
        (build, (8, 12, 16), "cannot have stride 12"),
        (_with_head([[3, 4, 5], 1, "Segment", ["nc", 4, 8]]), (4, 8, 16, 32), "masks"),
        (
            _with_head(
                [[3, 7, 6], 1, "Detect", ["nc"]],
                [-1, 1, "Conv", [8, 3, 2]],
                [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
            ),
            (8, 32),
            "multiple of 64",
        ),
    ],
)
def test_a_change_that_would_lose_weights_or_not_run_is_refused(make, strides, reason):
    with pytest.raises(ak.AnchorkitError, match=rf"^best\.pt: .*{reason}"):
        with_strides(as_checkpoint(make()), strides)
