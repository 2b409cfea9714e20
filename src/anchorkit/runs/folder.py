"""The run folder. It holds JSON, YAML and safetensors, and every later release must open it."""

import csv
import dataclasses
import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import filelock
import msgspec
from torch import Tensor

from anchorkit.assign.account import ACCOUNT_FILE
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath, load_yaml, read_text, remove_drafts, write_atomically
from anchorkit.interop.weights.graph import Blueprint
from anchorkit.limits import MAX_DATASET_BYTES, MAX_LABEL_BYTES
from anchorkit.models.architectures import architecture_of_format_1
from anchorkit.models.detector import Detector
from anchorkit.recipes.file import recipe_from_document, recipe_to_yaml
from anchorkit.recipes.recipe import Recipe
from anchorkit.runs.fingerprint import Listing
from anchorkit.settings import Settings

FORMAT_VERSION = 3
_MODEL = "model."


class _Versioned(msgspec.Struct):
    anchorkit_run: int


class Manifest(_Versioned, kw_only=True):
    """run.json. The digests let `resume` refuse other data or another recipe."""

    anchorkit_run: int = FORMAT_VERSION
    class_names: tuple[str, ...]
    category_ids: tuple[int, ...]
    settings: Settings
    data_digest: str
    recipe_digest: str  # of the recipe as it was given, before any fitting

    def settings_for(self, recipe: Recipe) -> Settings:
        """Return the settings, with those that older formats did not name as those runs had them."""
        settings = self.settings
        if self.anchorkit_run < 2:
            settings = dataclasses.replace(settings, architecture=architecture_of_format_1(recipe))
        if self.anchorkit_run < 3:
            settings = dataclasses.replace(settings, optimizer="adamw", clip_gradients=0.0)
        return settings


class State(msgspec.Struct):
    """How far a run has come. The learning rate and all randomness are functions of `step`."""

    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, int | float]] = []  # a row of metrics.csv for each finished epoch
    loss_sums: dict[str, float] = {}  # over the epoch under way
    assigned: list[list[list[int]]] = []  # the `Account.counts` of the epoch under way
    backbone_share: float = 1.0  # of the learning rate, decided from the first weights
    loss_scaler: dict[str, int | float] = {}  # float16's
    first_epoch: int = 0  # the epochs that were done when the learning rate's schedule began
    finished_with: int = 0  # the --epochs under which the run finished, perhaps early

    def best_epochs(self) -> list[int]:
        """Return the epochs that share the highest validation AP."""
        best = max((row.get("AP", -1) for row in self.history), default=-1)
        return [int(row["epoch"]) for row in self.history if row.get("AP") == best]


class RunFolder:
    """A run's files. While it trains it has a checkpoint, which gives way to the weights when it ends."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.manifest_file = self.path / "run.json"
        self.recipe_file = self.path / "recipe.yaml"
        self.checkpoint_file = self.path / "checkpoint.safetensors"
        self.weights_file = self.path / "weights.safetensors"
        self.metrics_file = self.path / "metrics.csv"
        self.account_file = self.path / ACCOUNT_FILE
        self.plot_file = self.path / "training.png"
        self.best_file = self.path / "best.safetensors"
        self.network_file = self.path / "network.json"
        self.listing_file = self.path / "images.json"
        self.batch_picture = self.path / "batch.jpg"
        self.validation_picture = self.path / "validation.jpg"
        self.tensorboard_folder = self.path / "tensorboard"

    @property
    def stage(self) -> Literal["none", "begun", "checkpointed", "finished"]:
        if not self.manifest_file.is_file():
            return "none"
        if self.weights_file.exists():
            return "finished"
        return "checkpointed" if self.checkpoint_file.exists() else "begun"

    def refuse_if_used(self) -> None:
        """A run that never saved any weights leaves nothing to lose, so its folder is free."""
        if self.stage in ("checkpointed", "finished"):
            raise AnchorkitError(
                f"{self.path}: already holds a run. Continue it with --resume, or choose another --out."
            )
        if self.stage == "none" and (self.path.is_file() or any(self.path.glob("[!.]*"))):
            raise AnchorkitError(f"{self.path}: is not an empty folder. Choose another --out.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other trainings out. The system frees the lock when its process ends, however it ends."""
        is_new, lock = not self.path.exists(), self.path / ".lock"
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(lock).acquire(blocking=False)
        except filelock.Timeout:
            raise AnchorkitError(
                f"{self.path}: another training is running in it. Wait for that one, or choose another --out."
            ) from None
        with held:
            try:
                remove_drafts(self.path)
                yield
            finally:
                with suppress(OSError):
                    lock.unlink()
                    if is_new:
                        self.path.rmdir()  # only if nothing was written

    def begin(
        self, manifest: Manifest, listing: Listing, recipe: Recipe, blueprint: Blueprint | None
    ) -> None:
        self.describe(manifest, listing)
        if blueprint is not None:
            write_atomically(self.network_file, msgspec.json.encode(blueprint) + b"\n")
        write_atomically(self.recipe_file, recipe_to_yaml(recipe, name_own_parts=True))

    def describe(self, manifest: Manifest, listing: Listing) -> None:
        write_atomically(self.manifest_file, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
        write_atomically(self.listing_file, msgspec.json.encode(listing))

    def abandon_if_empty(self) -> None:
        """Undo `begin` if no checkpoint was saved, so that a corrected command can use the same folder."""
        if self.stage == "begun":
            shutil.rmtree(self.tensorboard_folder, ignore_errors=True)
            for file in (
                *(self.recipe_file, self.network_file, self.listing_file, self.best_file, self.metrics_file),
                *(self.account_file, self.plot_file, self.batch_picture, self.validation_picture),
                self.manifest_file,
            ):
                file.unlink(missing_ok=True)

    def read_listing(self) -> Listing | None:
        return _decoded(self.listing_file, Listing)

    def read_blueprint(self) -> Blueprint | None:
        """Return the layers of a network from darknet or YOLOv5. Others follow from the settings."""
        return _decoded(self.network_file, Blueprint)

    def read_manifest(self) -> Manifest:
        if self.stage == "none":
            raise AnchorkitError(f"{self.path}: holds no run.json. Give the folder that train's --out made.")
        text = read_text(self.manifest_file, MAX_LABEL_BYTES)
        try:
            version = msgspec.json.decode(text, type=_Versioned).anchorkit_run
            if 1 <= version <= FORMAT_VERSION:
                return msgspec.json.decode(text, type=Manifest)
        except (msgspec.DecodeError, RecursionError) as error:
            raise _damaged(self.manifest_file, error) from None
        raise AnchorkitError(
            f"{self.manifest_file}: is format {version}, and we read up to {FORMAT_VERSION}. Upgrade "
            f"anchorkit."
        )

    def read_recipe(self, given: Recipe | None = None) -> Recipe:
        """`given` supplies any parts of the user's own."""
        return recipe_from_document(load_yaml(self.recipe_file), self.recipe_file, given)

    def save_checkpoint(self, detector: Detector, optimizer_state: dict[str, Tensor], state: State) -> None:
        weights = {_MODEL + name: tensor for name, tensor in detector.state_dict().items()}
        _save(self.checkpoint_file, weights | optimizer_state, state)

    def save_best(self, detector: Detector, state: State) -> None:
        _save(self.best_file, detector.state_dict(), state)

    def finish(self, detector: Detector, state: State) -> None:
        _save(self.weights_file, detector.state_dict(), state)
        self.checkpoint_file.unlink(missing_ok=True)
        if state.best_epochs()[-1:] == [len(state.history)]:
            self.best_file.unlink(missing_ok=True)

    def reopen(self) -> None:
        """Make a finished run unfinished, once it has a checkpoint again. Its best weights are kept."""
        if self.stage == "finished":
            self.weights_file.unlink() if self.best_file.exists() else self.weights_file.rename(
                self.best_file
            )

    def best_weights(self) -> Path | None:
        """Return the file of a finished run's best epoch, if that is not its last."""
        return self.best_file if self.stage == "finished" and self.best_file.exists() else None

    def restore(self, detector: Detector, path: Path | None = None) -> tuple[dict[str, Tensor], State]:
        """Load a file's weights, or else the newest. Return any optimiser's tensors, and the state."""
        from safetensors import SafetensorError, safe_open

        if self.stage == "begun":
            raise AnchorkitError(f"{self.path}: has no weights yet. Continue the run with train --resume.")
        path = path or (self.weights_file if self.stage == "finished" else self.checkpoint_file)
        prefix = _MODEL if path == self.checkpoint_file else ""
        try:
            with safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                state = msgspec.json.decode((file.metadata() or {}).get("state", "{}"), type=State)
        except (SafetensorError, OSError, msgspec.DecodeError) as error:
            raise _damaged(path, error) from None
        names = [name for name in tensors if name.startswith(prefix)]
        try:
            detector.load_state_dict({name.removeprefix(prefix): tensors.pop(name) for name in names})
        except RuntimeError:
            raise AnchorkitError(
                f"{path}: does not fit the network that run.json and recipe.yaml describe. Undo any change "
                "to their backbone, architecture, width, classes, levels or anchors per cell."
            ) from None
        return tensors, state

    def write_metrics(self, history: list[dict[str, Any]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list({name: None for row in history for name in row}))
        writer.writeheader()
        writer.writerows({name: f"{value:.6g}" for name, value in row.items()} for row in history)
        write_atomically(self.metrics_file, text.getvalue())


def _save(path: Path, tensors: dict[str, Tensor], state: State) -> None:
    from safetensors.torch import save

    plain = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, save(plain, {"state": msgspec.json.encode(state).decode()}))


def _decoded(path: Path, kind: Any) -> Any:
    try:
        return msgspec.json.decode(read_text(path, MAX_DATASET_BYTES), type=kind) if path.exists() else None
    except (msgspec.DecodeError, RecursionError) as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, cause: Exception) -> AnchorkitError:
    return AnchorkitError(f"{path}: is damaged ({str(cause).rstrip('.')}). Copy the run folder again.")
