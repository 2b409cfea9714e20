"""Decides what one training run ignores and steers, and notes that in its checkpoints for resuming."""

from typing import Any, NamedTuple

from anchorkit.interop.patching.swap import PatchOptions
from anchorkit.interop.patching.ultralytics.validation import dataset_regions

# A key of the model's YAML, which survives when the trainer builds the model again. Under it, a grown model
# has "new_stride". A run's checkpoints have "resume" instead, which only a resumed run reads.
_NOTE = "anchorkit"


class RunOptions(NamedTuple):
    """What a run does besides Ultralytics' own training.

    Attributes:
        ignore: the classes whose boxes are ignore regions, or None if nobody has named any.
        steered_stride: the stride of the new level that small boxes are steered to at first, or None.
    """

    ignore: tuple[str | int, ...] | None = None
    steered_stride: int | None = None

    @classmethod
    def of(cls, trainer: Any, model: Any, given: PatchOptions) -> "RunOptions":
        """Return a run's options. The user's come first, then a resumed run's own, and then the dataset's."""
        note = _mapping(model.yaml.get(_NOTE))
        resumed = _mapping(note.get("resume")) if trainer.resume else {}
        options = given.over(PatchOptions.parse(resumed.get("ignore")))
        options = options.over(PatchOptions(dataset_regions(trainer.data)))
        stride = note.get("new_stride", resumed.get("steered_stride"))
        if options.steer is False or stride not in model.stride.tolist():
            stride = None
        return cls(options.ignore, stride)

    def noted_in(self, yaml: dict[str, Any]) -> dict[str, Any]:
        """Return a model's YAML as this run's checkpoints hold it. Its level is then no longer new."""
        yaml = {key: value for key, value in yaml.items() if key != _NOTE}
        if self != RunOptions():
            ignore = None if self.ignore is None else list(self.ignore)
            yaml[_NOTE] = {"resume": {"ignore": ignore, "steered_stride": self.steered_stride}}
        return yaml


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
