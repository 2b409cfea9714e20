"""What a run stores about itself: run.json, and the state that is saved with its weights."""

import msgspec

from anchorkit.settings import Settings

FORMAT_VERSION = 4

History = list[dict[str, int | float]]
"""A row of metrics.csv for each finished epoch."""


class Manifest(msgspec.Struct, kw_only=True):
    """run.json. Its digests let a resumed run refuse other data, another recipe or other starting weights."""

    anchorkit_run: int = FORMAT_VERSION
    class_names: tuple[str, ...]
    category_ids: tuple[int, ...]
    settings: Settings
    data_digest: str  # of the training images and their labels
    recipe_digest: str  # of the recipe as it was given, before any fitting
    validation_digest: str | None = None
    weights_digest: str | None = None  # of the model that the run was fine-tuned from


class State(msgspec.Struct):
    """How far a run has come. The learning rate and all randomness are functions of `step`."""

    step: int = 0
    seconds: float = 0.0
    history: History = []
    loss_sums: dict[str, float] = {}  # over the current epoch
    assigned: list[list[list[int]]] = []  # the `Account.counts` of the current epoch
    backbone_share: float = 1.0  # of the learning rate, decided from the starting weights
    loss_scaler: dict[str, int | float] = {}  # the state of float16's GradScaler
    first_epoch: int = 0  # how many epochs were done when the learning rate's schedule began
    finished_with: int = 0  # the `epochs` setting under which the run finished, perhaps early
    incomparable_epochs: int = 0  # how many epochs were done when the validation set last changed
    cpu_bfloat16: bool = False  # whether precision "auto" chose bfloat16 on the CPU that began the run

    def best_epochs(self) -> list[int]:
        """Return the epochs that share the highest AP on the current validation set."""
        rows = self.history[self.incomparable_epochs :]
        best = max((row.get("AP", -1) for row in rows), default=-1)
        return [int(row["epoch"]) for row in rows if row.get("AP") == best]

    @property
    def last_epoch_is_best(self) -> bool:
        """Whether no earlier epoch is known to be better than the last finished one."""
        return self.best_epochs()[-1:] in ([], [len(self.history)])
