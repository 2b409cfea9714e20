"""The tiles of an evaluation, which are chosen from the training labels at most once, and only if needed."""

from functools import cached_property

from anchorkit.analysis.audit.tiles import are_images_large, tiling_for, training_labels
from anchorkit.data import Dataset
from anchorkit.progress import Progress
from anchorkit.recipes.own_parts import OwnPart
from anchorkit.recipes.recipe import Recipe
from anchorkit.tiling.plan import TileSize, Tiling


class TileChooser:
    """Chooses tiles from the training labels of a dataset, and remembers each choice."""

    def __init__(self, dataset: Dataset, progress: Progress | None) -> None:
        self._dataset = dataset
        self._progress = progress
        self._choices: list[tuple[object, Tiling | None]] = []

    @cached_property
    def training(self) -> Dataset:
        """The labels that tiles are chosen from."""
        return training_labels(self._dataset)

    def choose(
        self, recipe: Recipe | None, tile: TileSize | None, overlap: float | None, trainer: str | None
    ) -> Tiling | None:
        """Return the tiles that `tile` and `overlap` mean, or None for whole images."""
        if tile in (None, "none") and overlap is None:
            return None
        question = recipe, tile, overlap, trainer
        for asked, tiling in self._choices:
            if asked == question:
                return tiling
        tiling = tiling_for(self.training, recipe, tile, overlap, trainer, self._progress)
        self._choices.append((question, tiling))
        return tiling

    def suggest(self, images: Dataset, recipe: Recipe, trainer: str | None) -> Tiling | None:
        """Return the tiles of `tile="auto"` if these images are large enough to gain by them."""
        # Choosing needs the assigner, and a run folder only names a user's own.
        if isinstance(recipe.assigner, OwnPart) or not are_images_large(images, recipe):
            return None
        return self.choose(recipe, "auto", None, trainer)
