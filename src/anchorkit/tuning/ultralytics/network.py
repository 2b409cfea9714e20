"""A user's Ultralytics model as a network whose levels and input size can change."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from anchorkit.interop.ultralytics.checkpoint import Checkpoint
from anchorkit.interop.ultralytics.levels import with_strides
from anchorkit.models.flops import count_multiply_adds
from anchorkit.recipes.recipe import Recipe
from anchorkit.tuning.compute import Sizes, mean_cost

_Strides = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class UltralyticsNetwork:
    """A trained model, and the name by which the user gave it."""

    checkpoint: Checkpoint
    source: str
    _changed: dict[_Strides, Checkpoint] = field(default_factory=dict, init=False)
    _counts: dict[tuple[_Strides, tuple[int, int]], int] = field(default_factory=dict, init=False)

    @property
    def description(self) -> str:
        return f"the {self.checkpoint.name} of {self.source}"

    def multiply_adds(self, recipe: Recipe, image_sizes: Sizes) -> float:
        strides = tuple(recipe.generator.strides)
        # `YOLO.predict` pads an image only to a multiple of the largest stride, and not to a square.
        multiple = max(strides[-1], 32)
        input_sizes = -(-recipe.resize.place(image_sizes).resized // multiple) * multiple
        return mean_cost(lambda size: self._count(strides, size), input_sizes)

    def with_strides(self, strides: _Strides) -> Checkpoint:
        """Return the model with these levels, and with all of its trained weights that they use."""
        if strides not in self._changed:
            self._changed[strides] = with_strides(self.checkpoint, strides)
        return self._changed[strides]

    def _count(self, strides: _Strides, size: tuple[int, int]) -> int:
        if (strides, size) not in self._counts:
            model = self.with_strides(strides).model
            self._counts[strides, size] = count_multiply_adds(_Deployed(model), size)
        return self._counts[strides, size]


class _Deployed(nn.Module):
    """The layers that run in prediction, up to the head's raw outputs. Running it changes the model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        head = self.model.model[-1]
        head.training = True  # On the head alone, this only skips the decoding.
        if getattr(head, "one2one_cv2", None) is not None and head.cv2 is not None:
            head.one2one_cv2 = None  # Only one of the two equal heads is deployed.
            head.end2end = False
        return self.model(images[:, : self.model.yaml.get("channels", 3)])
