"""Scenes and head outputs for the families with anchor points, and how their results are compared."""

import torch
from support.scenes import seeded

CLASSES = 3
CASES = "typical", "empty", "nothing", "crowded", "extreme", "overlapping"


def scene(case, size, seed=0):
    """Return two images' targets. Edges lie on sixteenths of a pixel, which every box format holds."""
    random, extent = seeded(seed), torch.tensor(size[::-1], dtype=torch.float32)

    def boxes(count, smallest, largest, spread=1.0):
        sides = (smallest * (largest / smallest) ** torch.rand(count, 2, generator=random)).minimum(extent)
        corners = (0.5 + spread * (torch.rand(count, 2, generator=random) - 0.5)) * (extent - sides)
        return (torch.cat([corners, corners + sides], dim=1) * 16).round() / 16

    nested = boxes(8, 30, 60, spread=0.2)
    images = {
        "typical": [boxes(4, 12, 90), boxes(6, 12, 90)],
        "empty": [boxes(0, 1, 1), boxes(3, 12, 90)],
        "nothing": [boxes(0, 1, 1), boxes(0, 1, 1)],
        "crowded": [boxes(120, 5, 40), boxes(40, 6, 20, spread=0.3)],
        "extreme": [boxes(12, 1, 9), torch.cat([boxes(5, 2, 2000), boxes(1, 2000, 2000)])],
        "overlapping": [torch.cat([nested, nested[:2]]), boxes(12, 20, 100, spread=0.3)],
    }[case]
    return [{"boxes": b, "labels": torch.randint(CLASSES, (len(b),), generator=random)} for b in images]


def outputs_for(recipe, anchors, seed=0):
    """Return flat leaves for two images: boxes of a few strides, and some scores above the threshold."""
    random, head, outputs = seeded(seed), recipe.head, {}
    for prefix in ("", "second_")[: 1 + head.one_to_one]:
        deltas = torch.randn(2, len(anchors), head.box_channels, generator=random)
        deltas = deltas * 0.8 + torch.tensor(recipe.coder.initial_deltas) * 0.8
        outputs[f"{prefix}logits"] = torch.randn(2, len(anchors), CLASSES, generator=random) * 1.5 - 3
        outputs[f"{prefix}deltas"] = deltas.relu() if head.confidence == "centerness" else deltas
    if head.confidence:
        outputs["objectness"] = torch.randn(2, len(anchors), generator=random)
    return {name: output.requires_grad_() for name, output in outputs.items()}


def gradients_of(terms, outputs):
    return dict(zip(outputs, torch.autograd.grad(sum(terms.values()), list(outputs.values())), strict=True))


def assert_same_training(terms, gradients, expected_terms, expected_gradients):
    """Losses agree within 1e-4, and each output's gradients within 1e-4 of its largest."""
    torch.testing.assert_close(terms, expected_terms, rtol=1e-4, atol=1e-7)
    for name, expected in expected_gradients.items():
        torch.testing.assert_close(gradients[name], expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


def assert_same_detections(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert len(theirs["labels"])
        assert torch.equal(ours["labels"], theirs["labels"])
        torch.testing.assert_close(ours["scores"], theirs["scores"], rtol=1e-5, atol=0)
        torch.testing.assert_close(ours["boxes"], theirs["boxes"], rtol=0, atol=1e-3)
