"""`patch` on YOLOX's head, beside the stock one."""

import copy

import pytest
import torch
from support.point_scenes import CLASSES, scene
from support.shapes import write_shapes
from yolox.models import IouLoss, YoloPafpn, YoloxHead, YoloxModule, yolo_head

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


@pytest.mark.parametrize(
    "change",
    [
        lambda head: setattr(head.iou_loss, "loss_type", "giou"),
        lambda head: head.bcewithlog_loss.register_forward_hook(lambda _, __, loss: 3 * loss),
    ],
    ids=["giou", "hook"],
)
@pytest.mark.slow
def test_a_change_after_patching_is_followed(model, change):
    patched = copy.deepcopy(model)
    ak.patch(patched)
    batch = torch.rand(2, 3, *SIZE), labels_of("typical")
    before = model(*batch)["total_loss"]
    change(model.head)
    change(patched.head)
    expected = model(*batch)["total_loss"]
    assert not torch.isclose(expected, before, rtol=1e-3)
    torch.testing.assert_close(patched(*batch)["total_loss"], expected, rtol=1e-4, atol=0)


class OwnIouLoss(IouLoss):
    def forward(self, predicted, wanted):
        return super().forward(predicted, wanted).sqrt()


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        ("head", "iou_loss", OwnIouLoss(), "OwnIouLoss.forward is not yolox's own"),
        ("head", "l1_loss", torch.nn.SmoothL1Loss(), "SmoothL1Loss in the place of torch's L1Loss"),
        ("head.bcewithlog_loss", "pos_weight", torch.tensor(20.0), "has a weight or a pos_weight"),
        ("head.iou_loss", "reduction", "mean", "reduction 'mean'"),
        ("head", "simota_matching", print, "YoloxHead.simota_matching is not"),
        (YoloxHead, "get_losses", lambda *_, **__: None, "YoloxHead.get_losses is not"),
        (yolo_head, "bboxes_iou", lambda *_: None, "bboxes_iou has been replaced"),
    ],
)
def test_a_change_that_would_be_dropped_is_refused_before_and_after_patching(
    model, monkeypatch, owner, name, value, reason
):
    ak.patch(model)
    monkeypatch.setattr(model.get_submodule(owner) if isinstance(owner, str) else owner, name, value)
    with pytest.raises(ak.AnchorkitError, match=reason):
        model(torch.rand(2, 3, *SIZE), labels_of("nothing"))
    ak.unpatch(model)
    with pytest.raises(ak.AnchorkitError, match=reason):
        ak.patch(model)
    assert type(model.head) is YoloxHead


def test_a_head_whose_source_was_edited_is_refused(model, monkeypatch):
    code = YoloxHead.get_losses.__code__  # Its 5.0 is the weight of the IoU loss.
    edited = code.replace(co_consts=tuple(2.0 if repr(value) == "5.0" else value for value in code.co_consts))
    monkeypatch.setattr(YoloxHead.get_losses, "__code__", edited)
    with pytest.raises(ak.AnchorkitError, match="On a small scene its IoU loss is"):
        ak.patch(model)


@pytest.mark.slow
def test_its_recipe_and_its_audit(model, tmp_path):
    assert ak.recipe_from_model(model) == ak.preset("yolox", num_classes=CLASSES)
    with pytest.warns(UserWarning, match="does not know 2"):
        audit = ak.audit(write_shapes(tmp_path, count=1), model, advice=False)
    # An untrained head's boxes are so much smaller than these that their IoUs add up to a k of 1.
    assert (audit.counted, audit.positives.tolist()) == ("positives", [1, 1])
