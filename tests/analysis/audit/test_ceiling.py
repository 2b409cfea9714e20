import pytest
import torch
from support.results import write_labels
from torchvision.ops import batched_nms

import anchorkit as ak


@pytest.fixture
def crowded(tmp_path):
    """130 boxes that do not touch; then a pair at IoU 0.54, and a box of another class on it."""
    spread = [(1, 30 * (n % 20), 30 * (n // 20), 20, 20) for n in range(130)]
    stacked = [(1, 100, 100, 100, 100), (1, 130, 100, 100, 100), (2, 100, 100, 100, 100)]
    return ak.read_dataset(write_labels(tmp_path / "labels.json", {1: spread, 2: stacked}))


@pytest.mark.parametrize("advice", [False, True])
def test_the_audit_counts_what_the_cap_and_nms_lose(advice, crowded):
    audit = ak.audit(crowded, ak.preset("retinanet", max_detections=100), advice=advice)
    assert (audit.to_dict()["over_cap"], audit.to_dict()["nms_merged"]) == (30, 1)
    assert (audit.ceiling.freeing_cap, audit.ceiling.freeing_threshold) == (300, 0.6)


def test_without_nms_nothing_is_merged(crowded):
    data = ak.audit(crowded, "yolo26", advice=False).to_dict()
    assert (data["over_cap"], data["nms_merged"]) == (0, 0)


def test_the_merged_are_those_that_torchvision_drops(tmp_path):
    rows = torch.randint(40, 120, (5, 200, 5), generator=torch.Generator().manual_seed(0))
    rows[..., 0] = rows[..., 0] % 2 + 1
    labels = write_labels(tmp_path / "labels.json", dict(enumerate(rows.tolist())))
    boxes = torch.cat([rows[..., 1:3], rows[..., 1:3] + rows[..., 3:]], dim=-1).float()
    kept = sum(
        len(batched_nms(own, -torch.arange(200.0), classes, 0.5))
        for own, classes in zip(boxes, rows[..., 0], strict=True)
    )
    assert ak.audit(labels, "retinanet", advice=False).ceiling.nms_merged == 1000 - kept
