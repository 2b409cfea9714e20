"""A whole detector: a timm backbone, the neck and head of the recipe's family, and the recipe."""

import os
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from anchorkit.assign.account import Account
from anchorkit.assign.targets import TargetDicts
from anchorkit.detect.postprocess import DetectionDicts
from anchorkit.errors import AnchorkitError
from anchorkit.extras import require_extra
from anchorkit.geometry.grid import AnchorGrid, Size
from anchorkit.interop.configs import load_recipe
from anchorkit.interop.weights.trained import LiveNetwork, Pixels
from anchorkit.models.architectures import ARCHITECTURES, default_architecture
from anchorkit.models.backbone import Backbone
from anchorkit.models.heads import RegionHead
from anchorkit.predictions import Predictions
from anchorkit.recipes.recipe import Recipe
from anchorkit.settings import ArchitectureName, Settings


@runtime_checkable
class TwoStageNetwork(Protocol):
    """A network from another framework that brings its own second stage."""

    def first_stage(self, images: Tensor) -> tuple[list[Tensor], Predictions]:
        """Return the feature maps and the RPN's raw outputs."""

    def classify(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class logits and box deltas of pooled regions."""


class Detector(nn.Module):
    """A network for any recipe, with the recipe's levels, anchors per cell and classes.

    It follows the family's anchors, losses and decoding. Its layers are small stand-ins for the papers'.

    Args:
        recipe: a `Recipe`, or anything that `load_recipe` takes.
        backbone: the name of a timm model.
        pretrained: download the backbone's weights.
        freeze_stem: do not train the backbone's layers up to stride 4. By default, if they are pretrained.
        width: the channels of the neck and the heads, a multiple of 8. The papers' is about 256.
        architecture: the neck and the head, by name. By default those of the recipe's family.
        network: your own module, in place of all those, for a one-stage recipe. It takes (B, 3, H, W)
            float RGB from 0 to 1, and returns `Predictions`.

    Attributes:
        account: counts the positive anchors of each box, over the steps taken in training mode.
        pixels: how images are resized and padded for it.
    """

    def __init__(
        self,
        recipe: Recipe | str | os.PathLike[str],
        backbone: str = Settings.backbone,
        *,
        pretrained: bool = Settings.pretrained,
        freeze_stem: bool | None = None,
        width: int = Settings.width,
        architecture: ArchitectureName | None = None,
        network: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.recipe = recipe = load_recipe(recipe)
        self.account = Account()
        self.pixels = Pixels()
        self.network = network
        self.region_head: RegionHead | None = None
        if network is not None:
            if recipe.box_head and not isinstance(network, TwoStageNetwork):
                raise AnchorkitError("A network of your own needs a one-stage recipe. Set box_head=None.")
            return

        require_extra()
        Settings(backbone=backbone, width=width, architecture=architecture)  # Raises if one is invalid.
        layers = ARCHITECTURES[architecture or default_architecture(recipe)]
        finest = min(recipe.generator.strides)
        frozen = pretrained if freeze_stem is None else freeze_stem
        # Stored weights are named after these attributes, so they cannot be renamed or nested.
        self.backbone = Backbone(backbone, finest, pretrained=pretrained, freeze_stem=frozen)
        self.neck, self.head = layers.build(recipe, self.backbone.channels, self.backbone.strides, width)
        self.region_head = RegionHead(recipe, width) if recipe.box_head else None
        self.to(memory_format=torch.channels_last)

    def forward(
        self,
        images: Tensor,
        targets: TargetDicts | None = None,
        *,
        image_sizes: Sequence[Size] | None = None,
        progress: float = 0.0,
    ) -> Any:
        """Return the losses if there are targets, and otherwise the detections.

        Args:
            images: (B, 3, H, W) RGB, resized and padded: uint8, or floating point from 0 to 1.
            targets: as for `Recipe.loss`.
            image_sizes: each image's unpadded (height, width), for clipping detections.
            progress: as for `Recipe.loss`.

        Returns:
            The recipe's loss terms, and for two stages "roi_cls" and "roi_box" too; train on their sum. Or
            each image's "boxes" in input pixels, (k, 4) xyxy or (k, 5) oriented, and (k,) "scores" and
            "labels".
        """
        if targets is None:
            return self.detect_under(images, image_sizes, [self.recipe])[0]
        levels, predictions, anchors = self.first_stage(images)
        losses = self.recipe.loss(
            predictions, anchors, targets, progress=progress, account=self.account if self.training else None
        )
        if self.recipe.box_head:
            sizes = [target.get("image_size", anchors.image_size) for target in targets]
            regions = self.recipe.box_head.sample(self.recipe.propose(predictions, anchors, sizes), targets)
            logits, deltas = self._classify_regions(levels, regions.boxes)
            second = self.recipe.box_head.loss(logits, deltas, regions)
            losses |= {f"roi_{name}": loss for name, loss in second.items()}
        return losses

    def predictions(self, images: Tensor) -> Predictions:
        """Return the first stage's raw outputs for the images that `forward` takes."""
        return self.first_stage(images)[1]

    def live_network(self) -> LiveNetwork:
        """Return what an audit needs in order to run the network."""
        return LiveNetwork(self.recipe, self, self.predictions, self.pixels)

    def detect_under(
        self, images: Tensor, image_sizes: Sequence[Size] | None, recipes: Sequence[Recipe]
    ) -> list[DetectionDicts]:
        """Run the network once, and return the detections under each of several recipes.

        The recipes may differ from the detector's own only in their thresholds and caps.
        """
        levels, predictions, anchors = self.first_stage(images)
        sizes = [anchors.image_size] * len(images) if image_sizes is None else image_sizes
        if not recipes[0].box_head:
            return [recipe.detect(predictions, anchors, sizes) for recipe in recipes]
        proposals = [image["boxes"] for image in recipes[0].detect(predictions, anchors, sizes)]
        logits, deltas = self._classify_regions(levels, proposals)
        return [head.detect(logits, deltas, proposals, sizes) for one in recipes if (head := one.box_head)]

    @property
    def second_stage(self) -> Any:
        """The module that holds a two-stage detector's `pooling` and `classify`."""
        return self.network if self.region_head is None else self.region_head

    def _classify_regions(self, levels: list[Tensor], regions: Sequence[Tensor]) -> Any:
        return self.second_stage.classify(self.second_stage.pooling.pool(levels, regions))

    def first_stage(self, images: Tensor) -> tuple[list[Tensor], Predictions, AnchorGrid]:
        """Return the neck's feature maps, the head's raw outputs, and their anchors."""
        if not isinstance(images, Tensor) or images.ndim != 4 or images.shape[1] != 3:
            found = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
            raise AnchorkitError(f"images must be one (B, 3, H, W) tensor, not {found}.")
        size = images.shape[2], images.shape[3]
        levels, predictions = self.run_network(images / 255 if images.dtype == torch.uint8 else images)
        anchors = self.recipe.anchors(size, grid_sizes=predictions.grid_sizes, device=images.device)
        return levels, predictions, anchors

    def run_network(self, images: Tensor) -> tuple[list[Tensor], Predictions]:
        """Return the neck's feature maps and the head's raw outputs, for (B, 3, H, W) RGB from 0 to 1."""
        if self.network is None:
            levels = self.neck(self.backbone(images), (images.shape[2], images.shape[3]))
            return levels, self.head(levels)
        if self.recipe.box_head:
            return self.network.first_stage(images)  # type: ignore[operator]
        predictions = self.network(images)
        if not isinstance(predictions, Predictions):
            raise AnchorkitError(f"The network must return Predictions, not {type(predictions).__name__}.")
        return [], predictions
