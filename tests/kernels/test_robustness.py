"""The CPU kernels among threads, processes, read-only installs and very large inputs."""

import os
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support.scenes import awkward_targets, head_outputs, one_image
from torch.utils.data import DataLoader

import anchorkit as ak
from anchorkit.kernels import operators
from anchorkit.kernels.cpu import threads

SIZE = (256, 320)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)


def train_step(seed):
    recipe = ak.preset("retinanet-torchvision", num_classes=20)
    anchors = recipe.anchors(SIZE)
    outputs = head_outputs(recipe, anchors, 2, seed)
    losses = recipe.loss(ak.Predictions(**outputs), anchors, awkward_targets((300, 200), SIZE, seed))
    gradient = torch.autograd.grad(sum(losses.values()), outputs["logits"])[0]
    return [loss.item() for loss in losses.values()], gradient[:, ::97].tolist()


def test_several_threads_call_at_once(two_threads):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train_step, range(8))) == [train_step(seed) for seed in range(8)]


def test_results_do_not_depend_on_the_thread_count(two_threads):
    shared = train_step(0)
    torch.set_num_threads(1)
    assert train_step(0) == shared
    torch.set_num_threads(2)


@pytest.mark.parametrize("borrowed", [True, False], ids=["openmp", "pool"])
def test_every_unit_runs_once_and_a_failure_comes_back(two_threads, borrowed, monkeypatch):
    if not borrowed:
        monkeypatch.setattr(threads, "_openmp", None)
    done = []
    threads.run(threads.KernelJob(lambda start, stop: done.extend(range(start, stop)), 100, 1e9, ()))
    assert sorted(done) == list(range(100))
    with pytest.raises(ZeroDivisionError):
        threads.run(threads.KernelJob(lambda start, stop: 1 / start, 100, 1e9, ()))


def assign_in_worker(seed):
    torch.set_num_threads(2)  # workers start with one, which would not touch the pool
    recipe = ak.preset("retinanet")
    return (
        recipe.assign(recipe.anchors(SIZE), awkward_targets((300, 200), SIZE, seed)).matched.numpy().tobytes()
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_dataloader_workers(two_threads):
    expected = [assign_in_worker(seed) for seed in range(2)]  # the parent now has threads
    loader = DataLoader(
        range(2),
        None,
        num_workers=1,
        collate_fn=assign_in_worker,
        multiprocessing_context="fork",
        timeout=120,
    )
    assert list(loader) == expected


SPAWNED = """
import torch, anchorkit as ak

def count(_):
    recipe = ak.preset("retinanet")
    targets = [{"boxes": torch.tensor([[16.0, 16, 48, 48]]), "labels": torch.tensor([0])}]
    return int((recipe.assign(recipe.anchors(64), targets).matched >= 0).sum())

if __name__ == "__main__":
    options = {"num_workers": 1, "collate_fn": count, "multiprocessing_context": "spawn"}
    print(*torch.utils.data.DataLoader([0], None, **options))
"""


@pytest.mark.slow
def test_spawned_dataloader_workers(tmp_path):
    (tmp_path / "program.py").write_text(SPAWNED)
    printed = subprocess.run(
        [sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    recipe = ak.preset("retinanet")
    with ak.backend("reference"):
        assert int(printed.stdout) == len(
            recipe.assign(recipe.anchors(64), one_image([16, 16, 48, 48])).pairs
        )


@pytest.mark.slow
def test_an_install_with_no_writable_cache(tmp_path):
    package = shutil.copytree(
        Path(ak.__file__).parent, tmp_path / "anchorkit", ignore=shutil.ignore_patterns("__pycache__")
    )
    blocked = package / "kernels" / "cpu" / "__pycache__"
    blocked.touch()  # a file in the folder's place stops even root
    environment = os.environ | {
        "HOME": str(blocked),
        "XDG_CACHE_HOME": str(blocked),
        "NUMBA_CACHE_DIR": str(blocked),
    }
    program = "import torch, anchorkit as ak; boxes = torch.tensor([[0., 0, 9, 9]] * 2)\n"
    program += "print(ak.__file__, ak.nms(boxes, torch.ones(2), 0.5))"
    printed = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert printed.stdout.split() == [str(package / "__init__.py"), "tensor([0])"], printed.stderr
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.slow
def test_more_than_two_billion_logits():
    """Untouched pages cost no memory, so the 4.3 GB of zeros are only address space."""
    images, anchors, classes = 33, 2**16, 1000
    logits = torch.from_numpy(np.zeros((images, anchors, 1, classes), np.int16)).view(torch.bfloat16)
    logits[-1, -1, 0, -1] = 5
    assert logits.numel() > 2**31
    selected = operators.select_top([logits], 1.0, 10)
    assert [column.tolist() for column in selected] == [[images - 1], [anchors * classes - 1], [5.0]]

    recipe = ak.preset("retinanet")
    targets = recipe.pack(recipe.anchors(64), one_image() * images)
    loss = operators.focal_loss(
        [logits], torch.full((images, anchors), -1, dtype=torch.int32), targets, -1.0, 0.0, None
    )
    torch.testing.assert_close(
        loss, torch.full((images,), anchors * classes * np.log(2), dtype=torch.float32), rtol=1e-5, atol=0
    )
    rows, _ = operators.gather_rows([logits], torch.tensor([images - 1]), torch.tensor([anchors - 1]), -1)
    assert rows[0, -1] == 5


@pytest.mark.slow
def test_two_thousand_boxes_and_a_million_anchors():
    size = (2304, 2336)
    recipe = ak.preset("retinanet")
    anchors, targets = recipe.anchors(size), awkward_targets((2000,), size, 0)
    recipe.assign(anchors, targets)  # compiles
    tracemalloc.start()  # sees NumPy's and Numba's arrays
    matched = recipe.assign(anchors, targets).matched[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(anchors) > 1_000_000
    assert 4 * len(anchors) <= peak < 20_000_000

    # The dense result on a sample of anchors, with every box's highest IoU taken over all of them.
    packed = recipe.pack(anchors, targets)
    sample = torch.cat([(matched >= 0).nonzero()[::20, 0], torch.arange(0, len(anchors), 200)])
    iou = ak.box_iou(packed.boxes, anchors.boxes[sample]) * packed.usable[:, None]
    highest = operators.best_anchors(anchors.tables, packed)[0]
    assert torch.equal(
        highest[:8], ak.box_iou(packed.boxes[:8], anchors.boxes).amax(dim=1) * packed.usable[:8]
    )
    best, box = iou.max(dim=0)
    promoted = ((iou == highest[:, None]) & (iou > 0)).any(dim=0)
    assert torch.equal(
        matched[sample].long(), torch.where((best >= 0.5) | promoted, box, torch.where(best >= 0.4, -2, -1))
    )
