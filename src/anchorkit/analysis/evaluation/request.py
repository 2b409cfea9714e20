"""What the user asked to evaluate, from which the report builds commands that run as printed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class EvaluationRequest:
    """The arguments of an evaluation. A path is None where Python gave an object instead.

    Attributes:
        source, against, data, recipe: the paths or names, as given.
        is_results: whether the source is a results file rather than a model.
        trainer: the trainer that the model belongs to, as in `Model.trainer`.
        knows_training_images: false for a model that does not record which images it was trained on.
        has_training_images: whether the data has images beyond its val and test splits.
        settings: the keywords of `evaluate` that were given, such as `split`.
        recipe_changes: the NAME=VALUE changes to `recipe`.
        data_options, model_options: the keywords with which the data and the model were read.
        outputs: the kinds of file that this evaluation writes: "report", "boxes" and "suspects".
    """

    source: str | None = None
    against: str | None = None
    data: str | None = None
    recipe: str | None = None
    is_results: bool = False
    trainer: str | None = None
    knows_training_images: bool = True
    has_training_images: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    recipe_changes: tuple[str, ...] = ()
    data_options: Mapping[str, Any] = field(default_factory=dict)
    model_options: Mapping[str, Any] = field(default_factory=dict)
    outputs: frozenset[str] = frozenset()

    @property
    def has_paths(self) -> bool:
        """Whether the source and the data are files, so that a shell command can name them."""
        return self.source is not None and self.data is not None
