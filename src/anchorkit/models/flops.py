"""Counts a network's multiply-adds on one image, without doing the arithmetic."""

import copy
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models import resnet18

from anchorkit.geometry.grid import Size
from anchorkit.models.architectures import ARCHITECTURES, default_architecture
from anchorkit.models.backbone import Backbone
from anchorkit.models.heads import RegionHead
from anchorkit.recipes.recipe import Recipe
from anchorkit.settings import Settings

_DEFAULT_PROPOSALS = 1000


def count_multiply_adds(network: nn.Module, size: Size) -> int:
    """Count the multiply-adds of any network's convolutions and matrix products on a (1, 3, *size) input.

    A copy runs in evaluation mode on PyTorch's meta device, so the network itself is not touched.
    """
    shapes_only = copy.deepcopy(network).float().to("meta").eval()
    return _count(lambda: shapes_only(torch.empty(1, 3, *size, device="meta")))


def multiply_adds(recipe: Recipe, size: Size | None = None, settings: Settings | None = None) -> int:
    """Count the multiply-adds of the `Detector` that the trainer builds for a recipe.

    Args:
        size: the padded input's (height, width). By default `recipe.resize.input_size`.
        settings: its backbone, width and architecture are counted. The default backbone needs no timm.
    """
    input_size = size or recipe.resize.input_size
    settings = settings or Settings()
    backbone = _backbone(settings.backbone, min(recipe.generator.strides))
    architecture = ARCHITECTURES[settings.architecture or default_architecture(recipe)]
    with torch.device("meta"):
        neck, head = architecture.build(recipe, backbone.channels, backbone.strides, settings.width)
        total = _count(lambda: head(neck(backbone(torch.empty(1, 3, *input_size)), input_size)))
        if recipe.box_head:
            second = RegionHead(recipe, settings.width)
            regions = recipe.postprocess.max_detections or _DEFAULT_PROPOSALS
            pooled = torch.empty(regions, settings.width * second.pooling.side**2)
            total += _count(lambda: second.classify(pooled))
    return total


def _count(forward: Callable[[], object]) -> int:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        forward()
    return counter.get_total_flops() // 2


class _ResNet18(nn.Module):
    """torchvision's ResNet-18, which has the same layers as timm's, with `Backbone`'s interface."""

    def __init__(self, finest_stride: int) -> None:
        super().__init__()
        net = resnet18()
        self.stages = nn.ModuleList(
            [net.conv1, nn.Sequential(net.maxpool, net.layer1), net.layer2, net.layer3, net.layer4]
        )
        strides = [2, 4, 8, 16, 32]
        self.first = max(sum(stride <= finest_stride for stride in strides) - 1, 0)
        self.strides = strides[self.first :]
        self.channels = [64, 64, 128, 256, 512][self.first :]

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1 + self.first :]


@functools.lru_cache(8)
def _backbone(name: str, finest_stride: int) -> Backbone | _ResNet18:
    if name == "resnet18":
        with torch.device("meta"):
            return _ResNet18(finest_stride).eval()
    with torch.random.fork_rng([]):  # Some of timm's constructors cannot run on the meta device.
        return Backbone(name, finest_stride, pretrained=False, freeze_stem=False).to("meta").eval()
