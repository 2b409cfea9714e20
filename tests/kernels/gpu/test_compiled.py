"""What the interpreter cannot show: the code that a GPU gets, and what the CPU does around it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from anchorkit.errors import AnchorkitError
from anchorkit.kernels import dispatch, gpu
from anchorkit.kernels.gpu import launch, softmax

# The kernels of these operators decide integers from floats, so each rounding must be the reference's.
EXACT = {
    "screen_rows",
    "match_iou",
    "claim_anchors",
    "ignore_crowds",
    "best_anchors",
    "best_boxes",
    "nearest_anchors",
    "pair_cells",
    "centre_windows",
    "match_smallest",
    "nms",
}


@pytest.fixture(scope="module")
def report():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    # The tests read the PTX. The assembler only has to accept it, and optimising takes it most of its time.
    environment |= {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
    script = Path(__file__).with_name("compile_for_gpu.py")
    result = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
def test_every_operator_and_kernel_compiles(report):
    assert {call["operator"] for call in report["runs"][0]} == set(dispatch.REFERENCES)
    declared = {
        f"anchorkit.kernels.gpu.{path.stem}.{name}"
        for path in Path(gpu.__file__).parent.glob("*.py")
        for name in re.findall(r"^@kernel\ndef (\w+)", path.read_text(encoding="utf-8"), re.MULTILINE)
    }
    assert declared == {kernel.partition(":")[0] for kernel in report["ptx"]}


def test_matching_rounds_every_operation_as_the_reference_does(report):
    kernels = {
        kernel for call in report["runs"][0] if call["operator"] in EXACT for kernel in call["kernels"]
    }
    arithmetic = set()
    for kernel in kernels:
        pattern = r"\b(?:add|sub|mul|div|rcp|fma|mad|min|max)\.[\w.]*f(?:32|64)\b"
        arithmetic.update(re.findall(pattern, report["ptx"][kernel]))
    # Without `.rn`, the assembler would be free to fuse a product with a sum.
    division = "div.rn.ftz.f32" if launch.TRITON_VERSION < (3, 6) else "div.rn.f32"  # docs/gpu.md says so
    assert arithmetic == {"add.rn.f32", "sub.rn.f32", "mul.rn.f32", division, "min.f32", "max.f32"}


def test_no_float_is_added_atomically(report):
    atomics = {name for ptx in report["ptx"].values() for name in re.findall(r"\b(?:atom|red)\.[\w.:]+", ptx)}
    assert atomics
    assert all(re.search(r"\.[bsu](32|64)$", name) for name in atomics)


@pytest.mark.parametrize(("operator", "run_of_memory"), [("focal_loss", 128), ("softmax_loss", 16)])
def test_neighbouring_threads_read_neighbouring_logits(report, operator, run_of_memory):
    # The first reads planes, in tiles of 128 anchors. The second reads rows, 16 columns at a time.
    (kernel,) = next(call["kernels"] for call in report["runs"][0] if call["operator"] == operator)
    code = report["ttgir"][kernel]
    *shape, layout = re.findall(r"tt\.load .*tensor<(\d\d+)x(\d\d+)x!tt\.ptr<b?f16>, (#\w+)>", code)[0]
    fastest_axis = re.search(rf"^{layout} = .*order = \[(\d)", code, re.MULTILINE)[1]
    assert int(shape[int(fastest_axis)]) == run_of_memory


def test_new_counts_sizes_and_alignments_compile_nothing(report):
    first, *others = [[(call["operator"], set(call["kernels"])) for call in run] for run in report["runs"]]
    assert others == [first, first]


def test_only_inference_waits_for_the_device_and_then_once(report):
    # Nothing is uploaded either. Of the two calls of NMS, only the one with a high limit waits.
    for run in report["runs"]:
        assert [(call["operator"], call["host"]) for call in run if call["host"]] == [
            ("select_top", ["aten._to_copy.default"]),
            ("select_per_class", ["aten._to_copy.default"]),
            ("nms", ["aten._local_scalar_dense.default"]),
        ]


def test_anchor_points_take_few_operations_fills_and_sums_included(report):
    counts = {call["operator"]: len(call["kernels"]) + len(call["torch"]) for call in report["runs"][0]}
    expected = {
        "centre_windows": 1,
        "mark_windows": 2,
        "decode_distances": 1,
        "match_aligned": 4,
        "quality_loss": 2,
        "distance_loss": 3,
        "quality_loss_backward": 1,
        "distance_loss_backward": 1,
        "match_simota": 5,
        "match_smallest": 3,
    }
    assert {name: counts[name] for name in expected} == expected


def test_a_step_takes_few_launches_however_many_levels(report):
    launches = {call["operator"]: len(call["kernels"]) for call in report["runs"][0]}
    step = "screen_boxes", "match_iou", "focal_loss", "box_loss", "focal_loss_backward", "box_loss_backward"
    assert [launches[name] for name in step] == [1, 3, 1, 1, 1, 1]


def test_cpu_tensors_without_the_interpreter_get_a_clear_error(monkeypatch):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    with pytest.raises(AnchorkitError, match="needs CUDA tensors"):
        softmax.background_loss([torch.zeros(1, 1, 1, 2)])
