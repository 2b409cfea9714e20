"""What holds for every preset of upright boxes. test_oriented.py has the others."""

import copy
import pickle

import pytest
import torch
from support.scenes import (
    OTHER_TERMS,
    POINT_PRESETS,
    UPRIGHT_PRESETS,
    as_maps,
    awkward_targets,
    for_each_head,
    head_outputs,
    one_image,
    seeded,
    small_preset,
)

import anchorkit as ak

pytestmark = pytest.mark.parametrize("name", UPRIGHT_PRESETS)

BOXES = [[10.0, 12, 52, 60], [70, 30, 121, 85]]


def boxes_for(size):
    return (torch.tensor(BOXES) * (2 if size[0] > 200 else 1)).tolist()


def test_decoding_undoes_encoding(name):
    recipe, size = small_preset(name)
    anchors = recipe.anchors(size)
    targets = one_image(*boxes_for(size))
    _, indices, boxes = recipe.assign(anchors, targets).pairs.T
    wanted, chosen = targets[0]["boxes"][boxes], anchors.take(indices)
    assert len(wanted)
    torch.testing.assert_close(
        recipe.coder.decode(recipe.coder.encode(wanted, chosen), chosen), wanted, rtol=0, atol=1e-3
    )


@pytest.mark.slow
def test_a_batch_without_boxes_gives_finite_gradients_to_every_output(name, device):
    recipe, size = small_preset(name)
    anchors = recipe.anchors(size, device=device)
    outputs, targets = head_outputs(recipe, anchors, 2), one_image() * 2
    losses = recipe.loss(for_each_head(recipe, ak.Predictions(**outputs)), anchors, targets)
    gradients = torch.autograd.grad(sum(losses.values()), list(outputs.values()))
    assert set(losses) == {"cls", "box"} | OTHER_TERMS.get(name, set())
    assert losses["box"] == 0
    assert all(value.isfinite().all() for value in (*losses.values(), *gradients))
    assert recipe.assign(anchors, targets).matched.max() == -1


@pytest.mark.slow
def test_free_outputs_trained_under_loss_come_back_from_detect(name):
    recipe, size = small_preset(name)
    anchors, targets = recipe.anchors(size), one_image(*boxes_for(size), labels=[2, 0])
    outputs = head_outputs(recipe, anchors, 1)
    with torch.no_grad():
        outputs["deltas"][:] = torch.tensor(getattr(recipe.coder, "initial_deltas", 0))
        # Ignored anchors never learn, so they start where a trained head would leave them: at background.
        outputs["logits"].fill_(-4)[..., 0] = 4 if recipe.num_logits in (2, 4) else -4
        if recipe.has_objectness:
            outputs["objectness"].fill_(-4)
    optimiser = torch.optim.Adam(outputs.values(), lr=0.4, betas=(0.8, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 120)
    for _ in range(120):
        optimiser.zero_grad()
        sum(
            recipe.loss(
                for_each_head(recipe, ak.Predictions(**outputs)), anchors, targets, generator=seeded(0)
            ).values()
        ).backward()
        optimiser.step()
        schedule.step()

    found = recipe.detect(ak.Predictions(**outputs), anchors)[0]
    confident = found["scores"] > 0.5
    order = found["boxes"][confident][:, 0].argsort()
    torch.testing.assert_close(found["boxes"][confident][order], targets[0]["boxes"], rtol=0, atol=1.0)
    assert found["labels"][confident][order].tolist() == ([0, 0] if recipe.box_head else [2, 0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        (torch.float32, torch.contiguous_format),
        (torch.bfloat16, torch.channels_last),
        (torch.float16, torch.contiguous_format),
    ],
    ids=str,
)
def test_maps_give_what_flat_float32_outputs_give(name, dtype, layout):
    recipe, size = small_preset(name)
    recipe.eval()
    anchors, targets = recipe.anchors(size), awkward_targets((6, 2), size, 0)
    outputs = head_outputs(recipe, anchors, 2, dtype=dtype)
    heads = list(outputs.values())
    whole = recipe.head.confidence == "objectness"
    if whole:
        heads = [torch.cat([outputs["deltas"], outputs["objectness"][..., None], outputs["logits"]], dim=2)]
    maps = [[level.contiguous(memory_format=layout) for level in as_maps(head, anchors)] for head in heads]
    keywords = {
        "box_channels": recipe.head.box_channels,
        "objectness": maps.pop() if len(maps) == 3 else None,
    }

    results = []
    flat = ak.Predictions(**{key: output.float() for key, output in outputs.items()})
    for predictions, backend in (
        (ak.Predictions.from_maps(*maps, num_classes=3, **keywords), "auto"),
        (flat, "reference"),
    ):
        with ak.backend(backend):
            losses = recipe.loss(for_each_head(recipe, predictions), anchors, targets, generator=seeded(0))
            gradients = torch.autograd.grad(1024 * sum(losses.values()), list(outputs.values()))
        results.append((losses, gradients, recipe.detect(predictions, anchors)))
    (losses, gradients, found), (expected_losses, expected_gradients, expected) = results
    torch.testing.assert_close(losses, expected_losses, rtol=1e-5, atol=0)
    for gradient, wanted in zip(gradients, expected_gradients, strict=True):
        torch.testing.assert_close(
            gradient, wanted, rtol=0, atol=max(1e-5, torch.finfo(dtype).eps) * float(wanted.abs().max())
        )
    torch.testing.assert_close(found, expected)


def test_a_box_outside_the_image_takes_no_anchor(name, device):
    recipe, size = small_preset(name)
    anchors = recipe.anchors(size, device=device)
    good = boxes_for(size)[0]
    alone = recipe.assign(anchors, one_image(good)).matched
    assert (alone == 0).any()
    assert torch.equal(
        recipe.assign(anchors, one_image(good, [3000, 3000, 3050, 3050], [-40, 0, 0, 40])).matched, alone
    )


@pytest.mark.parametrize(
    ("box", "label", "complaint"),
    [
        ([10, 10, 10, 50], 0, "no area"),
        ([50, 50, 10, 10], 0, "no area"),
        ([0, float("nan"), 9, 9], 0, "not a finite box"),
        ([0, 0, float("inf"), 9], 0, "not a finite box"),
        ([10, 10, 50, 50], 3, "label 3 is outside 0 to 2"),
        ([10, 10, 50, 50], -1, "label -1"),
    ],
)
@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_a_bad_box_is_named_on_the_cpu(name, box, label, complaint, backend):
    recipe, size = small_preset(name)
    targets = one_image(BOXES[0]) + one_image(*BOXES, box, labels=[0, 0, label])
    with ak.backend(backend), pytest.raises(ak.AnchorkitError, match=f"Image 1, box 2: .*{complaint}"):
        recipe.assign(recipe.anchors(size), targets)


@pytest.mark.slow
@pytest.mark.parametrize("fast_device", ["triton"], indirect=True)
def test_bad_boxes_are_left_out_on_a_gpu(name, fast_device, monkeypatch):
    # As when the targets are on the device already. tests/assign/test_targets.py has the errors.
    monkeypatch.setattr("anchorkit.assign.targets.check_targets", lambda *arguments: arguments[3])
    recipe, size = small_preset(name)
    recipe.eval()
    anchors, good = recipe.anchors(size, device=fast_device), boxes_for(size)[0]
    outputs = head_outputs(recipe, anchors, 1)
    results = []
    bad = [10, 10, 10, 50], [50, 50, 10, 10], [0, float("nan"), 9, 9], BOXES[1]
    for targets in (one_image(good), one_image(good, *bad, labels=[0, 0, 0, 0, 99])):
        losses = recipe.loss(
            for_each_head(recipe, ak.Predictions(**outputs)), anchors, targets, generator=seeded(0)
        )
        results.append((losses, torch.autograd.grad(sum(losses.values()), list(outputs.values()))))
    torch.testing.assert_close(*results)


def test_detections_stay_finite_whatever_the_head_gives(name):
    recipe, size = small_preset(name)
    anchors = recipe.anchors(size)
    outputs = {key: output.detach() * 3 for key, output in head_outputs(recipe, anchors, 1).items()}
    for output in outputs.values():
        # One NaN spoils a whole box, however many bins it has.
        values = output.view(-1)[:: max(output.shape[-1] // 4, 1) if output is outputs["deltas"] else 1]
        values[::7], values[::11], values[::13] = torch.nan, torch.inf, -1e30
    found = recipe.detect(ak.Predictions(**outputs), anchors)[0]
    assert len(found["boxes"])
    assert found["boxes"].isfinite().all()
    assert not found["scores"].isnan().any()


def test_near_identical_large_boxes_from_a_float16_head_suppress_each_other(name, device):
    recipe = ak.preset(name, num_classes=1, **{"nms": ak.NMS()} if name == "yolo26" else {})
    anchors = recipe.anchors((416, 416), device=device)
    box = torch.tensor([8.0, 8, 408, 408], device=device)
    level = anchors.levels[-1 if recipe.has_objectness else len(anchors.levels) // 2]
    pair = level.start + ak.box_iou(box[None], level.boxes)[0].topk(2).indices
    if name in POINT_PRESETS:  # Every cell ties, so take two from the middle.
        pair = level.start + len(level) // 2 + torch.arange(2, device=device)
    outputs = {key: torch.full_like(output, -30) for key, output in head_outputs(recipe, anchors, 1).items()}
    outputs["logits"][..., :-1] = 0
    outputs["logits"][0, pair, -1] = 9
    outputs["deltas"].zero_()[0, pair] = recipe.coder.encode(box.expand(2, 4), anchors.take(pair))
    if recipe.has_objectness:
        outputs["objectness"][0, pair] = 9
    few = {"score_threshold": 0.5} if recipe.box_head else {}
    found = recipe.replace(**few).detect(
        ak.Predictions(**{key: value.half() for key, value in outputs.items()}), anchors
    )
    assert len(found[0]["boxes"]) == 1


def test_a_half_precision_model_keeps_float32_geometry(name):
    expected = ak.preset(name).anchors((800, 1344)).boxes.clone()
    recipe = ak.preset(name).to(torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(
            recipe.anchors(
                (800, 1344), grid_sizes=[level.grid_size for level in recipe.anchors((800, 1344)).levels]
            ).boxes,
            expected,
        )
    assert all(buffer.dtype == torch.float32 for buffer in recipe.buffers())


def test_any_recipe_can_ignore_anchors_that_cross_the_border(name):
    recipe, size = small_preset(name, border=ak.Border(margin=2))
    anchors = recipe.anchors(size)
    assignment = recipe.assign(anchors, one_image(*BOXES, [0, 0, 20, 90], image_size=(90, 120)))
    left, top, right, bottom = anchors.boxes.T
    crossing = (left < -2) | (top < -2) | (right >= 122) | (bottom >= 92)
    assert (assignment.matched[0, crossing] == -2).all()
    assert not crossing[assignment.pairs[:, 1]].any()
    free = recipe.replace(border=None).assign(anchors, one_image(*BOXES, [0, 0, 20, 90]))
    assert torch.equal(assignment.matched[0, ~crossing], free.matched[0, ~crossing])


def test_crowd_regions_take_no_anchors_and_hide_background(name):
    recipe, size = small_preset(name, border=None)
    anchors, crowd = recipe.anchors(size), [0, 0, size[1] - 30, size[0]]
    matched = recipe.assign(anchors, one_image(crowd, iscrowd=torch.tensor([1]))).matched[0]
    boxes = anchors.take().boxes
    corner = torch.tensor(crowd[2:]) + recipe.plus_one
    inside = (boxes[:, 2:].minimum(corner) - boxes[:, :2].clamp(min=0)).clamp(min=0).prod(dim=1)
    hidden = inside > (boxes[:, 2:] - boxes[:, :2]).prod(dim=1) / 2
    assert hidden.any()
    assert torch.equal(matched, torch.where(hidden, -2, -1).int())


def test_a_recipe_survives_copying(name):
    recipe = ak.preset(name)
    assert recipe == copy.deepcopy(recipe) == pickle.loads(pickle.dumps(recipe))
    assert recipe != recipe.replace(num_classes=7)
    assert recipe.name == name
