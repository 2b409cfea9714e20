"""Scenes of oriented boxes."""

import math

import torch
from support import point_scenes
from support.scenes import seeded

PRESETS = "yolov8-obb", "yolo26-obb"
CASES = *point_scenes.CASES, "squares", "range-ends", "on-centres"
RECORDED_CASES = "empty", "crowded", "squares", "range-ends"


def scene(case, size, seed=0):
    """Return two images' targets: those of `point_scenes` at any angle, or one of three cases of angles."""
    random = seeded(seed)
    targets = point_scenes.scene(case if case in point_scenes.CASES else "typical", size, seed)
    for target in targets:
        near, far = target["boxes"].split(2, dim=1)
        centres, sides = (near + far) / 2, far - near
        angles = (torch.rand(len(sides), generator=random) - 0.25) * math.pi
        if case == "squares":
            sides = sides[:, :1].expand(-1, 2)
        elif case == "range-ends":
            angles = torch.tensor([-0.25, 0.75, -0.2499, 0.7499, -0.25, 0.75])[: len(sides)] * math.pi
        elif case == "on-centres":  # Their edges pass through the centres of the finest cells.
            centres, sides = (centres / 8).round() * 8 + 4, (sides / 16).ceil() * 16
            angles = torch.arange(len(sides)) % 2 * math.pi / 2
        target["boxes"] = torch.cat([centres, sides, angles[:, None]], dim=1)
    return targets
