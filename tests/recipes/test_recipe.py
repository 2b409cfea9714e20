"""Swapping parts, the running normaliser, and what a recipe refuses."""

import dataclasses

import pytest
import torch
from support.scenes import as_maps, awkward_targets, head_outputs, one_image, small_preset
from torchvision import tv_tensors

import anchorkit as ak
from anchorkit.part import Part


def test_keywords_reach_parts_and_their_settings():
    recipe = ak.preset("faster-rcnn", nms=ak.NMS(0.6), samples_per_image=64, sizes=[16, 24], image_size=400)
    assert (recipe.nms.iou_threshold, recipe.criterion.sampler.samples_per_image) == (0.6, 64)
    assert recipe.generator.sizes_by_level == ((16, 24),) * 5
    assert (recipe.resize.short_side, recipe.resize.max_long_side) == (400, 666)
    assert recipe.box_head == ak.preset("faster-rcnn").box_head


@pytest.mark.parametrize("name", ak.presets())
def test_no_keyword_could_mean_two_settings(name):
    def names(owner):
        for field in dataclasses.fields(owner):
            yield field.name
            if isinstance(part := getattr(owner, field.name), Part) and field.name not in (
                "box_head",
                "one_to_one",
            ):
                yield from names(part)

    every = list(names(ak.preset(name)))
    if name.startswith(("yolov8", "yolo26")):  # The manual names this one exception: the assigner gets it.
        changed = ak.preset(name, min_side=3)
        assert (changed.assigner.min_side, changed.postprocess.min_side) == (3, None)
        every.remove("min_side")
    assert len(every) == len(set(every))


@pytest.mark.parametrize(
    ("name", "keywords", "complaint"),
    [
        ("retinanett", {}, "Did you mean 'retinanet'"),
        ("retinanet", {"num_class": 3}, "no setting 'num_class'. Did you mean 'num_classes'"),
        ("retinanet", {"num_classes": 0}, "num_classes cannot be 0"),
        ("retinanet", {"sizes": [[32]] * 6}, "sizes has 6 entries but there are 5 levels"),
        ("retinanet", {"ratios": [1, float("nan")]}, "ratios cannot be"),
        ("retinanet", {"promotion": "tie"}, "Did you mean 'ties'"),
        ("retinanet", {"background_iou": 0.6}, "above positive_iou"),
        ("retinanet", {"assigner": "atss"}, "must be an instance of Assigner"),
        ("retinanet", {"assigner": ak.ATSSAssigner}, "must be an instance of Assigner"),
        ("retinanet", {"box_loss": ak.DarknetBoxLoss()}, "CellCoder"),
        ("retinanet", {"classification": ak.SoftmaxLoss()}, "disagree about softmax"),
        ("retinanet", {"selector": ak.ObjectnessGate()}, "objectness"),
        ("retinanet", {"normalizer": "budget"}, "needs a BalancedSampler"),
        ("retinanet", {"guarantee": True, "border": ak.Border()}, "before_matching"),
        ("retinanet-torchvision", {"sizes": [0.5]}, "rounds to no area"),
        ("ssd300", {"sizes": [30, 60]}, "Give 7"),
        ("yolov5", {"assigner": ak.ATSSAssigner()}, "cannot reach"),
        ("yolov5", {"level_weights": [1, 1]}, "level_weights has 2 entries"),
        ("yolov3", {"assigner": ak.SideRatioAssigner()}, "scale_xy=2"),
        ("ssd300", {"assigner": ak.TaskAlignedAssigner()}, "reads each class's sigmoid"),
        ("fcos", {"selector": ak.ObjectnessGate()}, "trains centerness but the selector reads objectness"),
        ("fcos", {"ranges": [(0, 64), (64, 128)]}, "ranges has 2 entries"),
        ("fcos", {"ranges": [(64, 8)] * 5}, "from low to high"),
        ("faster-rcnn", {"coder": ak.DistanceCoder(16)}, "one head of four deltas"),
        (
            "yolov8",
            {"coder": ak.OrientedCoder()},
            "oriented boxes, but this TaskAlignedAssigner is for upright",
        ),
        ("yolov8", {"box_loss": ak.ProbIoULoss()}, "upright boxes, but this ProbIoULoss is for oriented"),
        ("yolov8", {"drop_below": 2}, "drop_below is for oriented boxes"),
        ("yolov8-obb", {"criterion": ak.YoloV8Loss()}, "this YoloV8Loss is for upright"),
        ("yolov8-obb", {"plus_one": True}, "plus_one is for the corners of upright boxes"),
        ("yolo26-obb", {"one_to_one": ak.OneToOne()}, "this TaskAlignedAssigner is for upright"),
    ],
)
def test_nonsense_is_refused_when_the_recipe_is_built(name, keywords, complaint):
    with pytest.raises(ak.AnchorkitError, match=complaint):
        ak.preset(name, **keywords)


@pytest.mark.parametrize(
    "assigner", [ak.ATSSAssigner(), ak.WassersteinAssigner()], ids=["atss", "wasserstein"]
)
@pytest.mark.parametrize("name", [name for name in ak.presets() if "yolo" not in name])
def test_the_ranking_assigners_fit_every_recipe_with_iou_assignment(name, assigner):
    recipe, size = small_preset(name, assigner=assigner)
    anchors, targets = recipe.anchors(size), awkward_targets((20, 0), size, 0)
    with ak.backend("reference"):
        expected = recipe.assign(anchors, targets).matched
    assert torch.equal(recipe.assign(anchors, targets).matched, expected)
    assert recipe.loss(ak.Predictions(**head_outputs(recipe, anchors, 2)), anchors, targets)["box"] > 0


class CornerCoder:
    def encode(self, boxes, anchors):
        return boxes - anchors.boxes

    def decode(self, deltas, anchors):
        return anchors.boxes + deltas


class EveryAnchorTakes:
    def __init__(self, box):
        self.box = box

    def assign(self, anchors, targets, predictions, coder):
        return ak.Assignment(torch.full((targets.batch_size, len(anchors)), self.box))


def test_a_users_own_assigner_and_coder():
    shape = ak.ShapeAnchors([[(8, 8)]], (8,))
    recipe = ak.preset(
        "retinanet-torchvision",
        num_classes=1,
        generator=shape,
        coder=CornerCoder(),
        assigner=EveryAnchorTakes(0),
    )
    anchors, predictions = recipe.anchors((8, 16)), ak.Predictions(torch.zeros(1, 2, 1), torch.zeros(1, 2, 4))
    assert float(recipe.loss(predictions, anchors, one_image([1, 0, 8, 8]))["box"]) == (1 + 7 + 8) / 2
    assert recipe.detect(predictions, anchors)[0]["boxes"].tolist() == [[0, 0, 8, 8], [8, 0, 16, 8]]
    with pytest.raises(ak.AnchorkitError, match="anchor 0 of image 0 to box 1"):
        recipe.replace(assigner=EveryAnchorTakes(1)).loss(predictions, anchors, one_image([1, 0, 8, 8]))


def test_the_running_normaliser_moves_only_in_training_and_is_saved():
    recipe, size = small_preset("retinanet")
    anchors = recipe.anchors(size)
    arguments = ak.Predictions(**head_outputs(recipe, anchors, 1)), anchors, one_image()
    at_start = recipe.eval().loss(*arguments)["cls"].detach()
    assert recipe.running_positives == 100
    first, second = (recipe.train().loss(*arguments)["cls"] for _ in range(2))
    (first + second).backward()
    assert [float(at_start / loss) for loss in (first.detach(), second.detach())] == pytest.approx(
        [0.901, 0.8119]
    )
    fresh = ak.preset("retinanet")
    fresh.load_state_dict(recipe.state_dict())
    assert float(fresh.running_positives) == pytest.approx(81.19)


def test_anchors_first_made_in_inference_mode_serve_training():
    recipe, _ = small_preset("retinanet", coder=CornerCoder())
    with torch.inference_mode():
        assert len(recipe.anchors((71, 73)).boxes)
    anchors = recipe.anchors((71, 73))
    outputs = head_outputs(recipe, anchors, 1)
    sum(recipe.loss(ak.Predictions(**outputs), anchors, one_image([5, 5, 45, 45])).values()).backward()
    assert outputs["deltas"].grad.any()


def test_from_maps_copies_nothing():
    logits, deltas = (
        torch.zeros(1, 18, 2, 3),
        torch.zeros(1, 36, 2, 3).contiguous(memory_format=torch.channels_last),
    )
    predictions = ak.Predictions.from_maps([logits], [deltas])
    logits[0, 2 * 4 + 1, 1, 2], deltas[0, 4 * 4 + 3, 1, 2] = 5, 7
    assert (predictions.logits[0, 5 * 9 + 4, 1], predictions.deltas[0, 5 * 9 + 4, 3]) == (5, 7)


def test_from_maps_takes_yolos_native_layouts():
    anchors = ak.preset("yolov5").anchors((64, 96))
    whole = torch.arange(len(anchors) * 7.0).view(1, -1, 7)
    darknet = as_maps(whole, anchors)
    yolov5 = [level.unflatten(1, (3, 7)).permute(0, 1, 3, 4, 2).contiguous() for level in darknet]
    for predictions in (
        ak.Predictions.from_maps(darknet[::-1], num_classes=2),
        ak.Predictions.from_maps(yolov5),
    ):
        assert predictions.grid_sizes == [(8, 12), (4, 6), (2, 3)]
        assert torch.equal(
            torch.cat([predictions.deltas, predictions.objectness[..., None], predictions.logits], 2), whole
        )


def test_mismatched_inputs_are_named():
    recipe, size = small_preset("retinanet")
    anchors, targets = recipe.anchors(size), one_image([5, 5, 45, 45])
    logits, deltas = head_outputs(recipe, anchors, 1).values()
    turned = [[level.transpose(2, 3) for level in as_maps(head, anchors)] for head in (logits, deltas)]
    good = ak.Predictions(logits, deltas)
    cases = {
        "for 9 anchors but the grid has": lambda: recipe.detect(
            ak.Predictions(logits[:, :9], deltas[:, :9]), anchors
        ),
        "2 logits per anchor but the recipe needs 3": lambda: recipe.detect(
            ak.Predictions(logits[..., :2], deltas), anchors
        ),
        "takes no objectness": lambda: recipe.detect(ak.Predictions(logits, deltas, logits[..., 0]), anchors),
        r"have \(rows, columns": lambda: recipe.detect(ak.Predictions.from_maps(*turned), anchors),
        "are on meta": lambda: recipe.detect(ak.Predictions(logits.to("meta"), deltas.to("meta")), anchors),
        "deltas is": lambda: ak.Predictions(logits, deltas[..., :3]),
        "floating-point": lambda: ak.Predictions(logits.long(), deltas),
        "there are 2 targets": lambda: recipe.loss(good, anchors, targets * 2),
        "there are 2 image_sizes": lambda: recipe.detect(good, anchors, [size, size]),
        "Targets are a list": lambda: recipe.assign(anchors, targets[0]),
        'no "labels"': lambda: recipe.assign(anchors, [{"boxes": targets[0]["boxes"]}]),
        "must be integers": lambda: recipe.assign(anchors, [targets[0] | {"labels": torch.tensor([0.5])}]),
        "1 boxes but labels of shape": lambda: recipe.assign(anchors, [targets[0] | {"labels": [0, 1]}]),
        r"must be \(G, 4\)": lambda: recipe.assign(anchors, [targets[0] | {"boxes": torch.ones(4)}]),
        "makes no proposals": lambda: recipe.propose(good, anchors),
        "past the limit": lambda: recipe.anchors((100_000, 100_000)),
        "grid_sizes has 1 entries": lambda: recipe.anchors(size, grid_sizes=[(4, 4)]),
    }
    for complaint, call in cases.items():
        with pytest.raises(ak.AnchorkitError, match=complaint):
            call()


def test_targets_in_other_types_give_the_same_result():
    recipe, size = small_preset("retinanet")
    anchors, (target,) = recipe.anchors(size), one_image([5, 5, 45, 45], [40, 8, 90, 70])
    boxes = target["boxes"]
    expected = recipe.assign(anchors, [target]).matched
    wrapped = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size)
    for other in (
        boxes.long(),
        boxes.double().numpy(),
        boxes.tolist(),
        boxes.T.contiguous().T,
        boxes.clone().requires_grad_(),
        wrapped,
    ):
        changed = {
            "boxes": other,
            "labels": target["labels"].to(torch.uint8),
            "image_size": torch.tensor(size),
        }
        assert torch.equal(recipe.assign(anchors, [changed]).matched, expected)
