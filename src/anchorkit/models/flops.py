"""What a recipe costs to run: the multiply-adds of its default `Detector`, counted without running it."""

import torch
from torch import Tensor, nn
from torchvision.models import resnet18

from anchorkit.models.architectures import ARCHITECTURES, default_architecture
from anchorkit.models.heads import RegionHead
from anchorkit.recipes.recipe import Recipe
from anchorkit.settings import Settings

_STAGE_STRIDES = 2, 4, 8, 16, 32


@torch.no_grad()
def multiply_adds(recipe: Recipe) -> int:
    """Count those of the convolutions and linear layers, on one image of `recipe.resize.input_size`.

    torchvision's ResNet-18 has the layers of timm's, so this needs neither timm nor any weights.
    """
    size, total = recipe.resize.input_size, 0

    def count(layer: nn.Module, _: object, output: Tensor) -> None:
        nonlocal total
        total += output.numel() * layer.get_parameter("weight")[0].numel()

    def counted(module: nn.Module) -> nn.Module:
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.register_forward_hook(count)
        return module.eval()

    with torch.device("meta"):
        net = resnet18()
        counted(net)
        maps = [net.conv1(torch.empty(1, 3, *size))]
        for stage in (nn.Sequential(net.maxpool, net.layer1), net.layer2, net.layer3, net.layer4):
            maps.append(stage(maps[-1]))
        first = max(sum(stride <= min(recipe.generator.strides) for stride in _STAGE_STRIDES) - 1, 0)
        maps, channels = maps[first:], [level.shape[1] for level in maps[first:]]
        architecture = ARCHITECTURES[default_architecture(recipe)]
        neck, head = architecture.build(recipe, channels, _STAGE_STRIDES[first:], Settings.width)
        counted(head)(counted(neck)(maps, size))
        if recipe.box_head:
            second, regions = RegionHead(recipe, Settings.width), recipe.postprocess.max_detections or 1000
            counted(second)
            second.classify(torch.empty(regions, Settings.width * second.pooling.side**2))
    return total
