import pytest
import torch
from torch import nn

import anchorkit as ak
from anchorkit.models.flops import count_multiply_adds, multiply_adds
from anchorkit.settings import Settings


def test_any_network_is_counted_without_being_changed():
    network = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1, groups=2))
    assert count_multiply_adds(network, (20, 40)) == 10 * 20 * (8 * 3 * 9 + 8 * 4)
    assert network.training
    assert network[0].weight.device == torch.device("cpu")


@pytest.mark.parametrize("backbone", ["resnet18", "test_efficientnet"])
def test_a_recipes_count_is_that_of_the_detector_that_is_trained(backbone):
    recipe = ak.preset("yolov8", num_classes=3)
    detector = ak.Detector(recipe, backbone, pretrained=False, width=16).eval()
    counts = []
    for layer in detector.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_hook(
                lambda conv, _, out: counts.append(out.numel() * conv.weight[0].numel())
            )
    detector.predictions(torch.zeros(1, 3, 64, 96))
    assert multiply_adds(recipe, (64, 96), Settings(backbone=backbone, width=16)) == sum(counts)
