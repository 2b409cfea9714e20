"""AdamW and Muon, under a warm-up and a cosine decay. Both ignore a loss's scale, so one rate suits all."""

import math
import statistics
from itertools import product

import torch
from torch import Tensor, nn

from anchorkit.settings import Settings
from anchorkit.training import muon

_WARM_UP_SHARE, _MAX_WARM_UP_STEPS = 0.1, 500
_FINAL_RATE = 0.01
_FULL_RATE_SPREAD = 0.2
_PREFIX = "optimizer."
_BACKBONES = "backbone.", "network.trunk."


def backbone_share(model: nn.Module) -> float:
    """Return the share of the learning rate that suits a model's pretrained backbone.

    Adam's step has the same size whatever the weight's, and published weights differ tenfold in scale. The
    rate that timm's ResNets need, with a spread above 0.2, would wipe out what smaller weights have learnt.
    """
    weights = (weight for name, weight in model.named_parameters() if name.startswith(_BACKBONES))
    spreads = [weight.detach().std().item() for weight in weights if weight.requires_grad and weight.ndim > 1]
    return min(statistics.median(spreads or [1.0]) / _FULL_RATE_SPREAD, 1.0)


class Optimizer:
    """Updates a model's trainable weights, and keeps its state as named tensors for safetensors.

    Where objects are few, a new neck and head stall under AdamW, for a time that depends on the seed. Under
    Muon, which steps equally far in every direction of a layer's weights, they do not.
    """

    def __init__(self, model: nn.Module, settings: Settings, total_steps: int) -> None:
        self.peak_rate = settings.learning_rate
        self.total_steps = total_steps
        self.max_gradient_norm = settings.clip_gradients
        self.weight_decay = settings.weight_decay
        self.muon_dtype = torch.float32
        self.first_step = 0  # A finished run that is given more epochs warms up and decays once more.
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        groups = [
            {
                "params": [
                    weight
                    for name, weight in self.weights.items()
                    if name.startswith(_BACKBONES) == in_backbone and (weight.ndim > 1) == decays
                ],
                "in_backbone": in_backbone,
                "weight_decay": settings.weight_decay if decays else 0.0,  # Biases and norms do not decay.
            }
            for in_backbone, decays in product([True, False], repeat=2)
        ]
        self.adam = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
        # These stay in AdamW's groups, where the loss scaler sees all gradients at once.
        self.muon_weights = [
            layer.weight
            for name, layer in model.named_modules()
            if settings.optimizer == "muon" and _is_hidden(layer) and not name.startswith(_BACKBONES)
        ]

    def learning_rate(self, step: int) -> float:
        """Return the rate of a step: a linear warm-up, times a cosine decay to 1% of the peak."""
        step -= self.first_step
        steps = self.total_steps - self.first_step
        warm_up = min(math.ceil(_WARM_UP_SHARE * steps), _MAX_WARM_UP_STEPS)
        decay = (1 + math.cos(math.pi * step / steps)) / 2
        return self.peak_rate * min((step + 1) / warm_up, 1) * (_FINAL_RATE + (1 - _FINAL_RATE) * decay)

    def step(self, loss: Tensor, step: int, backbone_share: float, scaler: torch.amp.GradScaler) -> None:
        """Backpropagate the loss and update the weights, at the learning rate of step number `step`."""
        for group in self.adam.param_groups:
            group["lr"] = self.learning_rate(step) * (backbone_share if group["in_backbone"] else 1)
        scaler.scale(loss).backward()
        scaler.unscale_(self.adam)
        if self.max_gradient_norm:
            # A batch with few positives can have ten times the usual gradient. Adam would follow it for ten
            # steps, and then take short ones for a hundred.
            nn.utils.clip_grad_norm_(self.weights.values(), self.max_gradient_norm, foreach=True)
        momenta = {weight: self._momentum(weight) for weight in self.muon_weights if weight.grad is not None}
        muon.step(momenta, self.learning_rate(step), self.weight_decay, self.muon_dtype)
        scaler.step(self.adam)
        scaler.update()
        self.adam.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        """Return the optimiser's state, under the names that a checkpoint stores."""
        return {
            f"{_PREFIX}{name}.{key}": tensor
            for name, weight in self.weights.items()
            for key, tensor in self.adam.state.get(weight, {}).items()
        }

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Load the state that `tensors` returned."""
        for path, tensor in tensors.items():
            name, _, key = path.removeprefix(_PREFIX).rpartition(".")
            weight = self.weights[name]
            # The fused step reads a weight and its moments as flat memory, so their layouts must agree.
            restored = tensor.to(weight.device) if key == "step" else torch.empty_like(weight).copy_(tensor)
            self.adam.state[weight][key] = restored

    def _momentum(self, weight: Tensor) -> Tensor:
        state: dict[str, Tensor] = self.adam.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        return state["momentum"]


def _is_hidden(layer: nn.Module) -> bool:
    """Tell whether a layer is a hidden convolution. A norm follows those, so they have no bias."""
    return isinstance(layer, nn.Conv2d) and layer.bias is None
