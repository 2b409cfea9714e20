"""`patch` on YOLOX's head, beside the stock one."""

import copy

import pytest
import torch
from support.point_scenes import CLASSES, scene
from support.shapes import write_shapes
from yolox.models import IouLoss, YoloPafpn, YoloxHead, YoloxModule

import anchorkit as ak

pytestmark = pytest.mark.filterwarnings("ignore:.*autocast.*:FutureWarning")
SIZE = 128, 192


@pytest.fixture
def model():
    torch.manual_seed(0)
    head = YoloxHead(CLASSES, width=0.125)
    for layer in head.reg_preds:
        layer.bias.data = torch.tensor([0.5, 0.5, 1, 1])
    return YoloxModule(YoloPafpn(0.33, 0.125), head)


def labels_of(case):
    labels = torch.zeros(2, 130, 5)
    for rows, target in zip(labels, scene(case, SIZE), strict=True):
        boxes = ak.convert_boxes(target["boxes"], "xyxy", "cxcywh")
        rows[: len(boxes)] = torch.cat([target["labels"][:, None], boxes], dim=1)
    return labels


@pytest.mark.parametrize(("case", "use_l1"), [("crowded", False), ("extreme", True), ("nothing", True)])
def test_a_step_is_the_same(model, case, use_l1):
    patched, images, labels = copy.deepcopy(model), torch.rand(2, 3, *SIZE), labels_of(case)
    ak.patch(patched)
    results = []
    for each in (patched, model):
        each.head.use_l1 = use_l1  # as YOLOX's trainer sets it, long after the patch
        terms = each(images, labels)
        gradients = torch.autograd.grad(terms["total_loss"], list(each.head.parameters()))
        results.append(
            (
                {name: float(torch.as_tensor(term).detach()) for name, term in terms.items()},
                torch.cat([g.flatten() for g in gradients]),
            )
        )
    (terms, gradient), (expected, expected_gradient) = results
    assert terms == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(
        gradient, expected_gradient, rtol=0, atol=1e-4 * float(expected_gradient.abs().max())
    )
    count, boxes = ak.account(patched).overall, int((labels.sum(dim=2) > 0).sum())
    assert (count.boxes, count.positives) == (boxes, round(expected["num_fg"] * boxes))


def test_another_iou_loss_is_refused(model):
    model.head.iou_loss = IouLoss(loss_type="giou")
    with pytest.raises(ak.AnchorkitError, match="On a small scene its IoU loss is"):
        ak.patch(model)
    assert type(model.head) is YoloxHead


def test_its_recipe_and_its_audit(model, tmp_path):
    assert ak.recipe_from_model(model) == ak.preset("yolox", num_classes=CLASSES)
    with pytest.warns(UserWarning, match="does not know 2"):
        audit = ak.audit(write_shapes(tmp_path, count=1), model, advice=False)
    # An untrained head's boxes are so much smaller than these that their IoUs add up to a k of 1.
    assert (audit.counted, audit.positives.tolist()) == ("positives", [1, 1])
