"""Reads and writes a run folder. It holds JSON, YAML and safetensors, and every later release opens it."""

import csv
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import filelock
import msgspec
from torch import Tensor

from anchorkit.assign.account import ACCOUNT_FILE
from anchorkit.errors import AnchorkitError
from anchorkit.files import (
    StrPath,
    load_yaml,
    read_bytes,
    read_head,
    read_text,
    remove_drafts,
    write_atomically,
)
from anchorkit.interop.weights.graph import Blueprint
from anchorkit.limits import MAX_DATASET_BYTES, MAX_LABEL_BYTES
from anchorkit.models.detector import Detector
from anchorkit.recipes.file import recipe_from_document, recipe_to_yaml
from anchorkit.recipes.recipe import Recipe
from anchorkit.runs.images import ImageRecord, RunImages
from anchorkit.runs.manifest import FORMAT_VERSION, History, Manifest, State
from anchorkit.runs.migrations import ImagesBeforeFormat4, with_current_settings
from anchorkit.text import option

StoredImages = RunImages | ImagesBeforeFormat4
"""What a run knows of its images. `trained_on(dataset, split)` finds its training images in any dataset."""

Stage = Literal["none", "begun", "checkpointed", "finished", "weights-removed"]

_MODEL_PREFIX = "model."
_LOCK_FILE = ".anchorkit.lock"
_MAX_ANCESTORS = 10


class _Version(msgspec.Struct):
    anchorkit_run: int


class RunFolder:
    """A run's files. While it trains it has a checkpoint, which the final weights replace when it ends."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        self.manifest_file = self.path / "run.json"
        self.recipe_file = self.path / "recipe.yaml"
        self.network_file = self.path / "network.json"
        self.images_file = self.path / "images.json"
        self.checkpoint_file = self.path / "checkpoint.safetensors"
        self.weights_file = self.path / "weights.safetensors"
        self.best_file = self.path / "best.safetensors"
        self.metrics_file = self.path / "metrics.csv"
        self.account_file = self.path / ACCOUNT_FILE
        self.plot_file = self.path / "training.png"
        self.batch_picture = self.path / "batch.jpg"
        self.validation_picture = self.path / "validation.jpg"
        self.tensorboard_folder = self.path / "tensorboard"

    @property
    def stage(self) -> Stage:
        """How far the run has come. A folder whose run.json is another program's holds no run."""
        if b'"anchorkit_run"' not in read_head(self.manifest_file):
            return "none"
        if newest := self._newest_weights():
            return "checkpointed" if newest == self.checkpoint_file else "finished"
        return "weights-removed" if self.metrics_file.exists() else "begun"

    def _newest_weights(self) -> Path | None:
        return next(filter(Path.exists, (self.weights_file, self.checkpoint_file, self.best_file)), None)

    @property
    def _early_files(self) -> list[Path]:
        """What a run writes before its first checkpoint. The manifest is last, and so is removed last."""
        return [
            *(self.recipe_file, self.network_file, self.images_file, self.batch_picture),
            *(self.validation_picture, self.tensorboard_folder, self.account_file, self.manifest_file),
        ]

    def check_can_train(self, *, resume: bool, inputs: Iterable[StrPath] = ()) -> None:
        """Refuse the folder unless it is new or empty, or holds the run to resume.

        A run that was stopped before its first checkpoint has nothing to lose, so another may replace it,
        unless the folder also holds other files or one of the command's `inputs`.
        """
        stage = self.stage
        elsewhere = f"another {option('out')}"
        if stage == "weights-removed":
            raise AnchorkitError(
                f"{self.path}: holds the results of a run whose weights have been removed. Put them back, or "
                f"choose {elsewhere}."
            )
        if resume and stage != "none":
            return
        entries = set(self.path.glob("[!.]*"))
        if stage == "none":
            if entries or self.path.is_file():
                problem = "holds no run to resume, and is not" if resume else "is not"
                raise AnchorkitError(f"{self.path}: {problem} an empty folder. Choose {elsewhere}.")
            return
        holds_input = any(Path(path).resolve().is_relative_to(self.path.resolve()) for path in inputs)
        if stage != "begun" or holds_input or not entries <= set(self._early_files):
            raise AnchorkitError(
                f"{self.path}: already holds a run. Continue it with {option('resume', True)}, or choose "
                f"{elsewhere}."
            )
        self.read_manifest()  # A run of a later format is not ours to replace.

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other trainings out. The system frees the lock when its process ends, however it ends."""
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        lock = self.path / _LOCK_FILE
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(lock).acquire(blocking=False)
        except filelock.Timeout:
            raise AnchorkitError(
                f"{self.path}: another training is running in it. Wait for that one, or choose another "
                f"{option('out')}."
            ) from None
        with held:
            try:
                remove_drafts(self.path)
                yield
            finally:
                with suppress(OSError):
                    lock.unlink(missing_ok=True)
                    for folder in created:
                        folder.rmdir()  # This fails unless the folder is empty.

    def begin(
        self, manifest: Manifest, images: RunImages, recipe: Recipe, blueprint: Blueprint | None
    ) -> None:
        """Write the files that describe a run. The manifest is first, since it marks the folder as ours."""
        self.write_manifest(manifest)
        self.write_images(images)
        if blueprint is not None:
            write_atomically(self.network_file, msgspec.json.encode(blueprint) + b"\n")
        write_atomically(self.recipe_file, recipe_to_yaml(recipe, name_own_parts=True))

    def discard_if_begun(self) -> None:
        """Remove the files of a run that saved no checkpoint, and nothing else."""
        if self.stage != "begun":
            return
        for events in self.tensorboard_folder.glob("events.out.tfevents.*"):
            events.unlink()
        with suppress(OSError):
            self.tensorboard_folder.rmdir()
        for file in filter(Path.is_file, self._early_files):
            file.unlink()

    def write_manifest(self, manifest: Manifest) -> None:
        write_atomically(self.manifest_file, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")

    def write_images(self, images: RunImages) -> None:
        write_atomically(self.images_file, msgspec.json.encode(images))

    def read_manifest(self) -> Manifest:
        """Return run.json, with the settings that an older format did not name filled in."""
        if not self.manifest_file.is_file():
            raise AnchorkitError(f"{self.path}: holds no run.json. Give the folder that train wrote.")
        text = read_text(self.manifest_file, MAX_LABEL_BYTES)
        try:
            version = msgspec.json.decode(text, type=_Version).anchorkit_run
        except msgspec.ValidationError:
            raise AnchorkitError(
                f"{self.manifest_file}: was not written by anchorkit. Give the folder that train wrote."
            ) from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise _damaged(self.manifest_file, error) from None
        if not 1 <= version <= FORMAT_VERSION:
            raise AnchorkitError(
                f"{self.manifest_file}: has format {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade anchorkit."
            )
        manifest = _read_json(self.manifest_file, Manifest)
        return with_current_settings(manifest, self.read_recipe if self.recipe_file.exists() else None)

    def read_recipe(self, given: Recipe | None = None) -> Recipe:
        """Return the recipe that was trained. `given` supplies any parts of the user's own."""
        return recipe_from_document(load_yaml(self.recipe_file), self.recipe_file, given)

    def read_blueprint(self) -> Blueprint | None:
        """Return the layers of a network from darknet or YOLOv5. Other networks follow from the settings."""
        return _read_json(self.network_file, Blueprint)

    def read_images(self, ancestors: int = _MAX_ANCESTORS) -> StoredImages:
        """Return the run's record of its images.

        An older format does not list those of the run that it was fine-tuned from, so up to `ancestors` such
        runs are read too.
        """
        images = _read_json(self.images_file, RunImages | list[ImageRecord])
        if isinstance(images, RunImages):
            return images
        manifest = self.read_manifest()
        source = None
        if manifest.settings.weights and ancestors:
            path = Path(manifest.settings.weights)
            with suppress(AnchorkitError, OSError):
                source = RunFolder(path.parent if path.is_file() else path).read_images(ancestors - 1)
        return ImagesBeforeFormat4(manifest, images, source)

    def read_state(self, path: Path | None = None) -> State:
        """Return the state stored with a file of weights, by default the newest, without reading tensors."""
        path = path or self._newest_weights()
        if path is None:
            return State()
        with _opened(path) as file:
            return msgspec.json.decode((file.metadata() or {}).get("state", "{}"), type=State)

    def read_history(self) -> History:
        """Return the metrics of each epoch that has been saved. metrics.csv is only a copy of these."""
        return [] if self.stage == "none" else self.read_state().history

    def save_checkpoint(self, detector: Detector, optimizer_state: dict[str, Tensor], state: State) -> None:
        weights = {_MODEL_PREFIX + name: tensor for name, tensor in detector.state_dict().items()}
        _save(self.checkpoint_file, weights | optimizer_state, state)

    def save_best(self, detector: Detector, state: State) -> None:
        _save(self.best_file, detector.state_dict(), state)

    def finish(self, detector: Detector, state: State) -> None:
        """Save the final weights, and remove the files that they supersede."""
        _save(self.weights_file, detector.state_dict(), state)
        self.checkpoint_file.unlink(missing_ok=True)
        if state.last_epoch_is_best:
            self.best_file.unlink(missing_ok=True)

    def reopen(self) -> None:
        """Make a finished run unfinished, once it has a checkpoint again. Its best weights are kept."""
        if self.best_weights():
            self.weights_file.unlink(missing_ok=True)
        elif self.weights_file.exists():
            self.weights_file.replace(self.best_file)

    def best_weights(self) -> Path | None:
        """Return best.safetensors, if the run is finished and no other file has weights as good."""
        if self.stage != "finished" or not self.best_file.exists():
            return None
        with suppress(AnchorkitError):  # The best weights are still good if the last are damaged.
            # A kill can come between saving the last weights and removing those that they beat.
            if self.weights_file.exists() and self.read_state().last_epoch_is_best:
                return None
        return self.best_file

    def default_weights(self) -> Path | None:
        """Return the file that the run opens with: a finished run's best weights, or else the newest."""
        return self.best_weights() or self._newest_weights()

    def restore(self, detector: Detector, path: Path | None = None) -> tuple[dict[str, Tensor], State]:
        """Load a file's weights, by default the newest. Return any optimiser's tensors, and the state."""
        path = path or self._newest_weights()
        if path is None and self.stage == "begun":
            raise AnchorkitError(f"{self.path}: has no weights yet. Resume its training.")
        if path is None:
            raise AnchorkitError(f"{self.path}: has no weights. Put {self.weights_file.name} back in it.")
        with _opened(path) as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        prefix = _MODEL_PREFIX if any(name.startswith(_MODEL_PREFIX) for name in tensors) else ""
        names = [name for name in tensors if name.startswith(prefix)]
        try:
            detector.load_state_dict({name.removeprefix(prefix): tensors.pop(name) for name in names})
        except RuntimeError:
            raise AnchorkitError(
                f"{path}: does not fit the network that run.json and recipe.yaml describe. Undo any change "
                "to their backbone, architecture, width, classes, levels or anchors per cell."
            ) from None
        return tensors, self.read_state(path)

    def write_metrics(self, history: History) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list({name: None for row in history for name in row}))
        writer.writeheader()
        writer.writerows({name: f"{value:.6g}" for name, value in row.items()} for row in history)
        write_atomically(self.metrics_file, text.getvalue())

    def metrics_lag(self, history: History) -> bool:
        """Tell whether metrics.csv lacks an epoch, as it does after a stop right behind a checkpoint."""
        exists = self.metrics_file.exists()
        lines = read_bytes(self.metrics_file, MAX_DATASET_BYTES).splitlines() if exists else []
        return len(lines[1:]) < len(history)


def _save(path: Path, tensors: dict[str, Tensor], state: State) -> None:
    from safetensors.torch import save

    plain = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, save(plain, {"state": msgspec.json.encode(state).decode()}))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError, msgspec.DecodeError) as error:
        raise _damaged(path, error) from None


def _read_json(path: Path, kind: Any) -> Any:
    """Return a JSON file as this type, or None if there is no such file."""
    try:
        return msgspec.json.decode(read_text(path, MAX_DATASET_BYTES), type=kind) if path.exists() else None
    except (msgspec.DecodeError, RecursionError) as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, cause: Exception) -> AnchorkitError:
    return AnchorkitError(f"{path}: is damaged ({str(cause).rstrip('.')}). Copy the run folder again.")
