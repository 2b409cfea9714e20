"""Turns any timm network into a source of feature maps."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from anchorkit.errors import AnchorkitError, suggest
from anchorkit.text import option

_STEM_STRIDE = 4
_WRONG_SIZE = r"Kernel size can't|size is too small|must match|is invalid for input|divisible|per channel"
# Transformers are built for one input size unless told otherwise, and each kind has its own word for it.
_ANY_INPUT_SIZE: tuple[dict[str, Any], ...] = (
    {},
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
)


class Backbone(nn.Module):
    """Normalises images as the network expects, and gives its last map at each stride, finest first.

    Args:
        finest_stride: the stride of the recipe's finest level. Maps that it does not need are left out.
        freeze_stem: do not train the layers up to stride 4. Their backward pass is a third of a ResNet's.

    Attributes:
        strides, channels: of each map.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, finest_stride: int, *, pretrained: bool, freeze_stem: bool) -> None:
        super().__init__()
        self.name = name
        self.network = _create(name, pretrained)
        _unstride_narrow_projections(self.network)
        config = self.network.pretrained_cfg
        info = self.network.feature_info
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(config[key]).view(3, 1, 1))

        stage_at = {stride: stage for stage, stride in enumerate(info.reduction())}
        start = max((stride for stride in stage_at if stride <= finest_stride), default=min(stage_at))
        self.strides = [stride for stride in stage_at if stride >= start]
        self._stages = [stage_at[stride] for stride in self.strides]
        self.channels = [info.channels()[stage] for stage in self._stages]
        self._channels_last = getattr(self.network, "output_fmt", None) == "NHWC"

        # Autograd knows which weights lie behind a map, whatever the architecture calls its layers.
        with torch.inference_mode(False), torch.enable_grad():
            maps = self.eval()._run(torch.zeros(1, *_probe_size(config)))
            trained = _weights_behind([maps[stage] for stage in self._stages])
            if freeze_stem and _STEM_STRIDE in stage_at:
                trained -= _weights_behind([maps[stage_at[_STEM_STRIDE]]])
        for weight in self.network.parameters():
            weight.requires_grad_(weight in trained)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Keep the statistics of frozen batch norms as they are."""
        super().train(mode)
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d) and layer.affine and not layer.weight.requires_grad:
                layer.eval()
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        """Turn (B, 3, H, W) RGB from 0 to 1 into (B, channels, about H / stride, about W / stride) maps."""
        maps = self._run(((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last))
        chosen = [maps[stage] for stage in self._stages]
        return [level.permute(0, 3, 1, 2) for level in chosen] if self._channels_last else chosen

    def _run(self, images: Tensor) -> Any:
        try:
            return self.network(images)
        except (RuntimeError, AssertionError, ValueError) as error:
            if not re.search(_WRONG_SIZE, str(error)):
                raise
            height, width = images.shape[2:]
            raise AnchorkitError(
                f"The backbone {self.name!r} cannot take {height} × {width} pixels. Try a larger "
                f"{option('image_size')}, or another {option('backbone')}."
            ) from error


def _unstride_narrow_projections(network: nn.Module) -> None:
    """Make a strided 1 × 1 convolution pick its pixels first, which gives the same result.

    In channels-last layout, oneDNN's backward pass of one with few channels writes out of bounds.
    """
    for layer in network.modules():
        if (
            isinstance(layer, nn.Conv2d)
            and (layer.kernel_size, layer.padding) == ((1, 1), (0, 0))
            and layer.stride != (1, 1)
            and layer.in_channels // layer.groups % 16
        ):
            layer.register_forward_pre_hook(partial(_subsample, layer.stride))
            layer.stride = 1, 1


def _subsample(stride: tuple[int, ...], _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :, :: stride[0], :: stride[1]]


def _create(name: str, pretrained: bool) -> Any:
    import timm

    if ":" not in name and not timm.is_model(name):
        raise AnchorkitError(f"timm has no backbone {name!r}. {suggest(name, timm.list_models())[:200]}")
    for options in _ANY_INPUT_SIZE:
        try:
            network: Any = timm.create_model(name, pretrained=pretrained, features_only=True, **options)
        except TypeError:
            continue
        except Exception as error:  # A hub client's errors share no base class.
            advice = f"Check the name and your connection, or train with {option('pretrained', False)}."
            cause = str(error).partition("\n")[0].rstrip(".")
            raise AnchorkitError(f"The backbone {name!r} cannot be loaded ({cause}). {advice}") from error
        if options or not network.pretrained_cfg.get("fixed_input_size"):
            return network
    raise AnchorkitError(f"The backbone {name!r} takes only one input size. Choose another.")


def _probe_size(config: dict[str, Any]) -> Sequence[int]:
    if config.get("fixed_input_size"):
        return config["input_size"]
    return config.get("min_input_size", (3, 128, 128))  # Inception pads nothing, and needs 75 pixels.


def _weights_behind(maps: list[Tensor]) -> set[Tensor]:
    """Return the weights that these feature maps depend on, from their autograd graph."""
    waiting: list[Any] = [level.grad_fn for level in maps]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
