"""Record what the real detectron2 and mmdetection make of our exports, and mmdetection's assignments.

    PYTHONPATH=tests python tests/peers/record_configs.py DETECTRON2_PYTHON

mmdetection must be importable. CONTRIBUTING.md says how to install both.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import mmdet_answers
import numpy as np
import torch
from support import config_cases as cases

import anchorkit as ak

HERE = Path(__file__).parent
RECORDED = HERE.parent / "interop" / "configs" / "recorded"


def exports(framework):
    return {
        case: ak.export_config(cases.export_recipe(framework, case), framework)
        for case in cases.EXPORTS[framework]
    }


def save(framework, texts, anchors):
    settings = {f"{case}.settings": cases.settings_of(text) for case, text in texts.items()}
    boxes = {f"{case}.anchors": boxes.numpy() for case, boxes in anchors.items()}
    np.savez_compressed(RECORDED / f"{framework}-exports.npz", **settings, **boxes)


def record_detectron2(python, folder):
    texts = exports("detectron2")
    for case, text in texts.items():
        (folder / f"{case}.yaml").write_text(text)
    jobs = {case: stock for case, (stock, *_) in cases.EXPORTS["detectron2"].items()}
    (folder / "jobs.json").write_text(json.dumps(jobs))
    subprocess.run([python, "-I", HERE / "detectron2_answers.py", "exports", folder], check=True)
    save("detectron2", texts, torch.load(folder / "answers.pt", weights_only=True))


def record_mmdet(folder):
    texts = exports("mmdet")
    anchors = {}
    for case, (stock, *_) in cases.EXPORTS["mmdet"].items():
        size = cases.export_image_size(cases.export_recipe("mmdet", case))
        anchors[case] = mmdet_answers.exported(stock, texts[case], size, folder)
    save("mmdet", texts, anchors)

    boxes = cases.assigner_boxes()
    matches = {}
    for case, (assigner, border, keywords) in cases.ASSIGNERS.items():
        grid = ak.preset("retinanet", **keywords).anchors(cases.ASSIGNER_IMAGE_SIZE)
        rows = [mmdet_answers.matched(assigner, border, grid, image) for image in boxes]
        matches[case] = torch.stack(rows).to(torch.int8).numpy()
    np.savez_compressed(RECORDED / "mmdet-assigners.npz", boxes=boxes.numpy(), **matches)


def record_mmdet_heads_and_resizes():
    boxes = cases.head_boxes()
    size = cases.ASSIGNER_IMAGE_SIZE
    answers = {
        case: torch.stack([mmdet_answers.head_matched(model, image, size) for image in boxes]).to(torch.int8)
        for case, model in cases.HEADS.items()
    }
    answers["yolox"] = torch.stack(
        [mmdet_answers.simota_preferred(cases.YOLOX, image, size) for image in boxes]
    )
    np.savez_compressed(RECORDED / "mmdet-heads.npz", boxes=boxes, **answers)
    sizes = {
        case: [mmdet_answers.resized(steps, photo) for photo in cases.PHOTOS]
        for case, steps in cases.RESIZES.items()
    }
    np.savez_compressed(RECORDED / "mmdet-resizes.npz", **sizes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record_detectron2(sys.argv[1], Path(scratch))
        record_mmdet(Path(scratch))
    record_mmdet_heads_and_resizes()
