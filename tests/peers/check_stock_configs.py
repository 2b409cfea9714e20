"""Load every config that ships with detectron2, mmdetection and mmyolo, and compare it with theirs.

    python tests/peers/check_stock_configs.py DETECTRON2_PYTHON

mmdetection and mmyolo must be importable. CONTRIBUTING.md says how to install them.
"""

import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import mmdet_answers
import mmyolo.registry
import mmyolo.utils
import torch

import anchorkit as ak
from anchorkit.interop.configs.mmdet.python_config import read_python_config

IMAGE_SIZE = 96, 160
MMYOLO = Path(mmyolo.__file__).parent / ".mim" / "configs"


def loaded(paths):
    """Yield each path that loads, with its recipe. Any other must get a one-line refusal."""
    reasons = Counter()
    for path in paths:
        try:
            recipe = ak.load_recipe(path)
        except ak.AnchorkitError as error:
            assert "\n" not in str(error), path
            reasons[re.sub(r".*\.(?:py|yaml)[:,] (?:line \d+: )?", "", str(error), count=1)[:60]] += 1
        else:
            yield path, recipe
    print(f"{len(paths) - reasons.total()} of {len(paths)} load and agree. The rest are refused in one line:")
    for reason, count in reasons.most_common():
        print(f"{count:5} {reason}")


def check_detectron2(python):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [python, "-I", Path(__file__).with_name("detectron2_answers.py"), "stock", folder], check=True
        )
        answers = torch.load(Path(folder) / "answers.pt", weights_only=True)
    for path, recipe in loaded(answers):
        answer = answers[path]
        assert torch.equal(recipe.anchors(IMAGE_SIZE).boxes, answer["anchors"]), path
        assert [recipe.assigner.background_iou, recipe.assigner.positive_iou] == answer["thresholds"], path
        assert recipe.resize.pad_multiple == answer["pad_multiple"], path


def plain(value):
    """Drop the merge marker, which mmengine leaves behind where there was nothing to delete."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if key != "_delete_"}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def check_mmdet(stock):
    worst = 0
    for path, recipe in loaded(sorted(stock.rglob("*.py"))):
        config = mmdet_answers.Config.fromfile(path, import_custom_modules=False)
        assert plain(read_python_config(path)) == plain(config.to_dict()), path
        size = recipe.resize.input_size if isinstance(recipe.generator, ak.SSDPriors) else IMAGE_SIZE
        ours = recipe.anchors(size).boxes
        theirs = mmdet_answers.stock_anchors(config, size)
        if theirs.shape[1] == 2:
            ours = (ours[:, :2] + ours[:, 2:]) / 2
        worst = max(worst, (ours - theirs).abs().max())
        assert worst < 1e-3, path
    print(f"the anchors differ by at most {worst:.1e} px")


def check_mmdet_losses(name, size):
    path = mmdet_answers.STOCK / name
    recipe = ak.load_recipe(path)
    anchors = recipe.anchors(size)
    torch.manual_seed(0)
    logits, deltas = (
        [torch.randn(2, level.anchors_per_cell * width, *level.grid_size) for level in anchors.levels]
        for width in (recipe.num_logits, 4)
    )
    corners = torch.rand(2, 6, 2) * 150
    boxes = torch.cat([corners, corners + 30 + torch.rand(2, 6, 2) * 100], dim=2)
    targets = [{"boxes": image, "labels": torch.randint(80, (6,))} for image in boxes]
    theirs = mmdet_answers.head_losses(mmdet_answers.Config.fromfile(path), logits, deltas, targets, size)

    logits, deltas = (
        torch.cat([level.permute(0, 2, 3, 1).reshape(2, -1, width) for level in maps], dim=1)
        for maps, width in ((logits, recipe.num_logits), (deltas, 4))
    )
    if recipe.num_logits > recipe.num_classes:
        logits = logits.roll(1, dims=2)  # mmdetection keeps background last
    losses = recipe.loss(ak.Predictions(logits=logits, deltas=deltas), anchors, targets)
    ours = float(losses["cls"]), float(losses["box"])
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
    print(f"{name}: the losses are {ours}, and {theirs} in mmdetection")


def check_mmyolo_losses(name, size=(192, 256)):
    path = MMYOLO / name
    recipe = ak.load_recipe(path)
    model = mmdet_answers.Config.fromfile(path).model
    head = mmyolo.registry.MODELS.build({**model.bbox_head, "train_cfg": model.get("train_cfg")}).train()
    torch.manual_seed(0)
    corners = torch.rand(2, 6, 2) * 100
    boxes = torch.cat([corners, corners + 6 + torch.rand(2, 6, 2) * 80], dim=2)
    labels, anchors = torch.randint(80, (2, 6)), recipe.anchors(size)
    module = head.head_module
    outputs = head(
        [
            torch.randn(2, n, *level.grid_size)
            for n, level in zip(module.in_channels, anchors.levels, strict=True)
        ]
    )
    rows = torch.cat(
        [torch.arange(2).repeat_interleave(6)[:, None], labels.view(-1, 1), boxes.view(-1, 4)], dim=1
    )
    theirs = sum(head.loss_by_feat(*outputs, rows, [{"batch_input_shape": size}] * 2).values())

    if recipe.has_objectness:
        predictions = ak.Predictions.from_maps(*outputs[:2], objectness=outputs[2])
    else:
        logits = torch.cat([level.flatten(2) for level in outputs[0]], dim=2).transpose(1, 2)
        predictions = ak.Predictions(logits, torch.cat(outputs[2], dim=1).flatten(2))
    targets = [{"boxes": b, "labels": c} for b, c in zip(boxes, labels, strict=True)]
    ours = sum(recipe.loss(predictions, anchors, targets).values())
    torch.testing.assert_close(float(ours), float(theirs), rtol=1e-4, atol=0)
    print(f"{name}: the loss is {ours:.5f}, and {float(theirs):.5f} in mmyolo")


def check_mmyolo_resize(name):
    steps = mmdet_answers.Config.fromfile(MMYOLO / name).test_pipeline
    for photo in (480, 640), (1000, 600):
        placed = ak.load_recipe(MMYOLO / name).resize.place([photo])
        theirs = mmdet_answers.resized([step for step in steps if "Resize" in step.type], photo)
        assert theirs[2:] == tuple(placed.padded[0]), (theirs, placed)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    check_mmdet_losses("retinanet/retinanet_r50_fpn_1x_coco.py", (288, 320))
    check_mmdet_losses("ssd/ssd300_coco.py", (300, 300))
    check_detectron2(sys.argv[1])
    check_mmdet(mmdet_answers.STOCK)
    mmyolo.utils.register_all_modules()
    check_mmyolo_losses("yolov5/yolov5_n-v61_syncbn_fast_8xb16-300e_coco.py")
    check_mmyolo_losses("yolov8/yolov8_n_syncbn_fast_8xb16-500e_coco.py")
    check_mmyolo_resize("yolov5/yolov5_s-v61_fast_1xb12-40e_608x352_cat.py")
    check_mmdet(MMYOLO)
