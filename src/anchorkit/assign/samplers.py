"""Samplers, which choose the assigned anchors that a step trains on. The rest are ignored."""

from dataclasses import dataclass

import torch
from torch import Tensor

from anchorkit.kernels import operators
from anchorkit.kernels.types import Maps
from anchorkit.part import Count, Fraction, Part, Positive


@dataclass(frozen=True)
class BalancedSampler(Part):
    """Samples positives up to their share of a budget, and fills it with background, as in Faster R-CNN."""

    samples_per_image: Count = 256
    positive_fraction: Fraction = 0.5

    needs_softmax = False

    @property
    def budget(self) -> int | None:
        return self.samples_per_image

    def keep(self, matched: Tensor, logits: Maps, generator: torch.Generator | None) -> Tensor:
        """Call `sample`, taking the arguments that every sampler is given."""
        return self.sample(matched, generator)

    def sample(self, matched: Tensor, generator: torch.Generator | None) -> Tensor:
        """Return `matched` (B, A) int32, with the anchors that were not drawn ignored."""
        positives = (matched >= 0).sum(dim=1).clamp(max=int(self.samples_per_image * self.positive_fraction))
        if generator is None:
            priorities = torch.rand(matched.shape, device=matched.device, dtype=torch.float32)
        else:
            priorities = torch.rand(
                matched.shape, generator=generator, device=generator.device, dtype=torch.float32
            )
        quotas = torch.stack([positives, self.samples_per_image - positives], dim=1)
        return operators.subsample(matched, priorities.to(matched.device), quotas)


@dataclass(frozen=True)
class HardNegativeMiner(Part):
    """Keeps every positive and the background anchors with the highest softmax loss, as SSD does."""

    negatives_per_positive: Positive = 3.0

    needs_softmax = True
    budget = None

    def keep(self, matched: Tensor, logits: Maps, generator: torch.Generator | None) -> Tensor:
        """Call `sample`, taking the arguments that every sampler is given."""
        return self.sample(matched, logits)

    def sample(self, matched: Tensor, logits: Maps) -> Tensor:
        """Return `matched` (B, A) int32, with the easy background ignored."""
        positives = (matched >= 0).sum(dim=1)
        quotas = torch.stack([positives, (positives * self.negatives_per_positive).ceil().long()], dim=1)
        return operators.subsample(
            matched, operators.background_loss([view.detach() for view in logits]), quotas
        )
