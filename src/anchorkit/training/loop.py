"""The training loop: steps, validation and checkpoints."""

import math
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anchorkit.analysis.evaluation.matching import evaluation_caps
from anchorkit.assign.account import Account
from anchorkit.assign.screening import finish_target_checks
from anchorkit.data import Dataset
from anchorkit.data.splits import TrainingSplit
from anchorkit.detections import Detections
from anchorkit.devices import autocast, compute_dtype
from anchorkit.errors import AnchorkitError
from anchorkit.files import write_atomically
from anchorkit.inference.detect import DetectOptions
from anchorkit.inference.validate import detect_for_validation, validation_metrics
from anchorkit.losses.criterion import CriterionTraits
from anchorkit.models.detector import Detector
from anchorkit.part import declared
from anchorkit.progress import Progress
from anchorkit.runs.folder import RunFolder
from anchorkit.runs.manifest import State
from anchorkit.settings import Settings
from anchorkit.text import ap_points, counted, option
from anchorkit.tiling.plan import Tiling
from anchorkit.training import monitor
from anchorkit.training.dataloader import Batches, TrainingBatch, TrainingBatches, ValidationImages, loaded
from anchorkit.training.distributed import ProcessGroup
from anchorkit.training.optimizer import Optimizer, backbone_share
from anchorkit.training.plot import plot_history
from anchorkit.training.resources import gains_from_cpu_bfloat16, keeping_freed_memory, release_freed_memory
from anchorkit.training.resume import fine_tune_instead
from anchorkit.training.tile_batches import TileBatches

_STEPS_PER_CHECK = 10  # Reading a loss makes the CPU wait for the GPU.
_STEPS_PER_RELEASE = 50  # Inputs of changing sizes leave gaps in the heap, which must not pile up.
_CHECKPOINT_SECONDS = 600  # within an epoch; one is also saved at the end of each
_RECORDED_SCORES = "AP", "AP50", "AP75", "AP_probiou", "AP50_probiou"  # Only oriented runs have the last two.
_ADVERSARIAL_SHARE = 0.5
_ADVERSARIAL_STEP = 4 / 255

Log = Callable[[str], None]


class Diverged(AnchorkitError):
    """A loss or a weight stopped being finite. The last good checkpoint is left as it was."""


class Pause(NamedTuple):
    """When a single-process run stops early: after an epoch, which is then validated, or at a `time.time`."""

    epoch: float = math.inf
    deadline: float = math.inf

    def is_due(self, epochs_done: int) -> bool:
        return epochs_done >= self.epoch or time.time() >= self.deadline


def _ignore(*_: object) -> None:
    pass


class Reporter(NamedTuple):
    """The callbacks that follow a run. `on_step` is given the steps done in all, and the steps per epoch."""

    log: Log = _ignore
    progress: Progress = _ignore
    on_step: Callable[[int, int], None] = _ignore


class Loop:
    """Trains a detector to its last epoch, from the start or from its folder's checkpoint."""

    def __init__(
        self,
        detector: Detector,
        dataset: Dataset,
        split: TrainingSplit,
        settings: Settings,
        folder: RunFolder,
        group: ProcessGroup,
        reporter: Reporter,
    ) -> None:
        self.detector = detector.to(group.device).train()
        self.training = dataset.subset(split.training)
        self.validation = dataset.subset(split.validation)
        self.is_held_out = split.held_out
        self.settings = settings
        self.folder = folder
        self.group = group
        self.reporter = reporter
        self.tiling = Tiling.of_run(settings)
        self.batches: Batches
        if self.tiling:
            self.batches = TileBatches(
                self.training, detector.recipe, settings, self.tiling, group.rank, group.size
            )
        else:
            self.batches = TrainingBatches(self.training, detector.recipe, settings, group.rank, group.size)
        self.optimizer = Optimizer(detector, settings, len(self.batches))
        self.validation_dtype = compute_dtype(settings.precision, group.device)
        self.scaler = torch.amp.GradScaler(group.device.type, enabled=self.validation_dtype == torch.float16)
        narrowest = int(detector.recipe.resize.place(self.training.image_sizes).padded[:, 1].min())
        is_free = settings.precision == "auto" and group.device.type == "cpu"
        self._may_choose_bfloat16 = is_free and gains_from_cpu_bfloat16(detector, narrowest)
        self.state = State(
            backbone_share=backbone_share(detector) if settings.pretrained else 1.0,
            cpu_bfloat16=self._may_choose_bfloat16,
        )
        self.max_detections, self.max_per_tile = evaluation_caps(
            self.validation, self.tiling, settings.max_detections
        )
        self._per_image = declared(CriterionTraits, detector.recipe.criterion).per_image
        self._reported: set[str] = set()

    @property
    def finished(self) -> bool:
        return self.state.finished_with >= self.settings.epochs

    @property
    def dtype(self) -> torch.dtype:
        """The type that steps compute in. A run that began in float32 stays in it."""
        if self._may_choose_bfloat16 and self.state.cpu_bfloat16:
            return torch.bfloat16
        return self.validation_dtype

    def resume(self, *, new_training: bool, new_validation: bool) -> None:
        """Restore the newest weights and their state.

        Args:
            new_training: the training set has changed, so an unfinished epoch starts again.
            new_validation: the validation set has changed, so earlier epochs no longer compete for best.
        """
        tensors, self.state = self.folder.restore(self.detector)
        state = self.state
        per_epoch = self.batches.steps_per_epoch
        self.optimizer.restore(tensors)
        if state.loss_scaler:
            self.scaler.load_state_dict(state.loss_scaler)
        if self.folder.stage == "finished":
            self._resume_finished()
        if new_training or self.folder.stage == "finished":
            state.step = len(state.history) * per_epoch
            state.loss_sums = {}
            state.assigned = []
        if new_validation:
            state.incomparable_epochs = len(state.history)
        self.optimizer.first_step = state.first_epoch * per_epoch
        if self.finished:
            self.reporter.log(f"This run has already finished. Raise {option('epochs')} to train it further.")
        else:
            done = round(state.step / per_epoch, 2)
            self.reporter.log(f"Resuming after {done:g} of {self.settings.epochs} epochs.")

    def _resume_finished(self) -> None:
        state = self.state
        if not (self.folder.weights_file.exists() or state.finished_with):
            # Continuing from an earlier epoch would overwrite the record of the later ones.
            raise AnchorkitError(
                f"{self.folder.path}: has only the weights of its best epoch, so it cannot be resumed. To "
                f"train further, {fine_tune_instead(self.folder)}."
            )
        state.finished_with = state.finished_with or len(state.history)
        state.first_epoch = len(state.history)

    def repair_files(self) -> None:
        """Write the files that follow a checkpoint, in case the run was stopped before it wrote them."""
        state = self.state
        at_end_of_epoch = state.step == len(state.history) * self.batches.steps_per_epoch
        if not self.finished and at_end_of_epoch and len(state.history) in state.best_epochs():
            self.folder.save_best(self.detector, state)
        if self.folder.metrics_lag(state.history):
            self.folder.write_metrics(state.history)

    def run(self, workers: int, pause: Pause) -> None:
        """Train until the last epoch, an early stop or the pause."""
        if self.tiling:
            self.reporter.log(self._tiles_note(self.tiling))
        if self.dtype != self.validation_dtype:
            self.reporter.log(
                f"Training in bfloat16, which is faster on this CPU than {option('precision', 'float32')}."
            )
        self.reporter.log(f"Validation keeps up to {self.max_detections:,} detections per image.")
        if self.dtype == torch.bfloat16:
            self.optimizer.muon_dtype = torch.bfloat16
        self._validation_images = ValidationImages(self.validation, self.detector.recipe.resize, workers)
        device = self.group.device.type
        loader = loaded(
            self.batches, range(self.state.step, len(self.batches)), workers, pinned=device == "cuda"
        )
        with keeping_freed_memory() if device == "cpu" else nullcontext():
            self._train_on(loader, pause)

    def _train_on(self, loader: Iterable[TrainingBatch], pause: Pause) -> None:
        state = self.state
        per_epoch = self.batches.steps_per_epoch
        model = self.group.parallel(self.detector)
        self._started = time.monotonic() - state.seconds
        self._saved = time.monotonic()
        unread: list[dict[str, Tensor]] = []
        for batch in loader:
            if batch.images is None:
                raise AnchorkitError(f"No training image can be read. {batch.problems[0]}")
            self._warn_of(batch.problems)
            if state.step == 0 and self.group.is_main:
                monitor.show_batch(self.folder, batch, self.training.class_names)
            unread.append(self._step(model, batch, batch.images))
            epoch, done = divmod(state.step, per_epoch)
            state.step += 1
            if state.step % _STEPS_PER_RELEASE == 0:
                release_freed_memory()
            self.reporter.progress(f"Epoch {epoch + 1} of {self.settings.epochs}", done + 1, per_epoch)
            self.reporter.on_step(state.step, per_epoch)
            pausing = pause.is_due(state.step // per_epoch)
            if done + 1 == per_epoch or len(unread) == _STEPS_PER_CHECK or pausing:
                overdue = self._read_losses(unread)
                unread.clear()
                if done + 1 == per_epoch:
                    self._end_epoch(epoch + 1, always_validate=epoch + 1 == pause.epoch)
                elif overdue or pausing:
                    self._collect_account()
                    self._save()
            if self.finished or pausing:
                break

    def _tiles_note(self, tiling: Tiling) -> str:
        steps = counted(self.batches.steps_per_epoch, "step")
        whole = ", and on whole images for the large boxes" if tiling.whole_image else ""
        return (
            f"Training on {tiling}{whole}. An epoch has {steps} ({option('tiles_per_epoch')} changes that), "
            f"and up to {self.settings.empty_tiles:.0%} of its tiles are empty."
        )

    def _step(self, model: Any, batch: TrainingBatch, images: Tensor) -> dict[str, Tensor]:
        # Samplers and dropout draw from this seed, so the step's number stands for the whole random state.
        random = np.random.default_rng([self.settings.seed, self.state.step, self.group.rank, 2])
        torch.manual_seed(random.integers(2**63).item())
        images = images.to(self.group.device, non_blocking=True)
        if self.settings.self_adversarial and random.random() < _ADVERSARIAL_SHARE:
            images = self._adversarial(images)
        epoch = self.state.step // self.batches.steps_per_epoch
        with autocast(self.group.device, self.dtype):
            losses = model(images, batch.targets, progress=epoch / max(self.settings.epochs - 1, 1))
        if self._per_image:
            losses = self._per_image(losses, len(images), (images.shape[2], images.shape[3]))
        self.optimizer.step(_total(losses), self.state.step, self.state.backbone_share, self.scaler)
        return {name: loss.detach() for name, loss in losses.items()}

    def _adversarial(self, images: Tensor) -> Tensor:
        """Take YOLOv4's self-adversarial step: change the pixels so that the network sees fewer objects."""
        pixels = (images / 255).requires_grad_()
        with autocast(self.group.device, self.dtype):
            losses = self.detector.eval()(pixels, [{"boxes": []}] * len(images))
        self.detector.train()
        [gradient] = torch.autograd.grad(_total(losses), pixels)
        return (pixels.detach() - _ADVERSARIAL_STEP * gradient.nan_to_num().sign()).clamp(0, 1)

    def _read_losses(self, unread: list[dict[str, Tensor]]) -> bool:
        """Add the steps' losses to the epoch's. Return whether a checkpoint is due on any rank."""
        sums = torch.stack([torch.stack(list(losses.values())) for losses in unread]).sum(dim=0)
        late = time.monotonic() - self._saved > _CHECKPOINT_SECONDS
        *terms, overdue = self.group.mean(torch.nn.functional.pad(sums, (0, 1), value=late)).tolist()
        for name, term in zip(unread[0], terms, strict=True):
            if not math.isfinite(term):
                raise self._diverged(f"The {name} loss became {term}")
            self.state.loss_sums[name] = self.state.loss_sums.get(name, 0.0) + term
        return bool(overdue)

    def _end_epoch(self, epoch: int, *, always_validate: bool) -> None:
        state = self.state
        is_last = epoch == self.settings.epochs
        self._check_last_steps()
        means = {
            f"loss_{name}": total / self.batches.steps_per_epoch for name, total in state.loss_sums.items()
        }
        row = {"epoch": epoch, "learning_rate": self.optimizer.learning_rate(state.step - 1)}
        row |= {"loss": sum(means.values()), **means}
        scores = {}
        if always_validate or is_last or epoch % self.settings.validate_every == 0:
            scores = self._validate()
        state.history.append(row | {"seconds": time.monotonic() - self._started} | scores)
        account = self._collect_account()
        if self.group.is_main:
            account.write_epoch(self.folder.account_file, epoch)
            monitor.log_epoch(self.folder, state.history[-1])
        state.loss_sums = {}
        state.assigned = []
        if is_last or (scores and self._has_stalled(epoch)):
            state.finished_with = self.settings.epochs
        self._save(with_plot=bool(scores) or self.finished, is_best=epoch in state.best_epochs())
        accuracy = f", {self._accuracy(scores)}" if scores else ""
        self.reporter.log(f"Epoch {epoch}: loss {row['loss']:.4g}{accuracy}, {state.seconds:.0f} s")
        if self.finished:
            self._summarise(epoch, account)

    def _has_stalled(self, epoch: int) -> bool:
        patience = self.settings.patience
        last_rise = max([*self.state.best_epochs()[:1], self.state.first_epoch])
        return patience is not None and epoch - last_rise >= patience

    def _accuracy(self, scores: dict[str, float]) -> str:
        text = f"mAP50-95 {ap_points(scores.get('AP'))}, mAP50 {ap_points(scores.get('AP50'))}"
        return text if self.is_held_out else f"{text} on training images"

    def _summarise(self, epoch: int, account: Account) -> None:
        log = self.reporter.log
        headline = str(account).splitlines()[0]
        log(f"In the last epoch: {headline} {self.folder.account_file.name} has them by class and size.")
        best = self.state.best_epochs()
        if epoch < self.settings.epochs:
            log(f"Stopped early: AP has not risen since epoch {best[0]}.")
        if best:
            accuracy = self._accuracy(self.state.history[best[-1] - 1])
            log(f"Epoch {best[-1]} was the best, with {accuracy}. The run opens with its weights.")

    def _collect_account(self) -> Account:
        """Move every rank's assignment counts into the state, and return those of the epoch so far."""
        live = self.detector.account
        total = Account(self.training.class_names)
        live.class_names = total.class_names
        total.add_counts(self.group.sum(live.counts.to(self.group.device, copy=True)).cpu())
        if self.state.assigned:
            total.add_counts(torch.tensor(self.state.assigned))
        live.reset()
        self.state.assigned = total.counts.tolist()
        return total

    def _validate(self) -> dict[str, float]:
        group = self.group
        group.broadcast_buffers(self.detector)  # All ranks must score the statistics that will be saved.
        own_images = range(group.rank, len(self.validation), group.size)
        options = DetectOptions(
            max_detections=self.max_detections,
            for_evaluation=True,
            tiling=self.tiling,
            max_per_tile=self.max_per_tile,
        )
        # Tiles need an image at its full size, and share the cost of decoding it.
        read = None if self.tiling else self._validation_images.read
        own = detect_for_validation(
            self.detector.eval(), self.validation, own_images, options, self.validation_dtype, read
        )
        self.detector.train()
        gathered = group.gather(own)
        detections = Detections.concatenate(found for found, _ in gathered)
        unreadable = {index: why for _, problems in gathered for index, why in problems.items()}
        self._warn_of(unreadable.values())
        if len(unreadable) == len(self.validation):
            return {}
        if group.is_main:
            monitor.show_validation(self.folder, self.validation, detections)
        scores = validation_metrics(self.validation, detections, unreadable, self.max_detections)
        return {name: scores[name] for name in _RECORDED_SCORES if scores.get(name) is not None}

    def save_checkpoint(self) -> None:
        self.folder.save_checkpoint(self.detector, self.optimizer.tensors(), self.state)

    def _save(self, with_plot: bool = False, is_best: bool = False) -> None:
        self._check_last_steps()
        state = self.state
        state.seconds = time.monotonic() - self._started
        state.loss_scaler = self.scaler.state_dict()
        if self.group.is_main:
            # The weights are written first, since the other files can be rebuilt from them.
            if self.finished:
                self.folder.finish(self.detector, state)
            else:
                self.save_checkpoint()
                if is_best:
                    self.folder.save_best(self.detector, state)
            self.folder.write_metrics(state.history)
            if with_plot:
                write_atomically(self.folder.plot_file, plot_history(state.history))
        self._saved = time.monotonic()

    def _check_last_steps(self) -> None:
        """Stop if the last batches had an invalid label, or if a weight is not finite."""
        finish_target_checks(self.detector)
        # A finite loss can still have had an infinite gradient.
        if not torch.stack([weight.detach().sum() for weight in self.detector.parameters()]).isfinite().all():
            raise self._diverged("The weights stopped being finite")

    def _warn_of(self, problems: Iterable[str]) -> None:
        for problem in problems:
            if problem not in self._reported:
                self._reported.add(problem)
                warnings.warn(f"Skipping an image. {problem}", stacklevel=2)

    def _diverged(self, what: str) -> Diverged:
        epoch = (self.state.step - 1) // self.batches.steps_per_epoch + 1
        kept = "Nothing was saved"
        if self.folder.stage == "checkpointed":
            kept = f"The last good checkpoint is {self.folder.checkpoint_file}"
        return Diverged(
            f"{what} in epoch {epoch}, so training stopped. {kept}. Start a run with a lower "
            f"{option('learning_rate')}, or with {option('precision', 'float32')}."
        )


def _total(losses: dict[str, Tensor]) -> Tensor:
    return torch.stack(list(losses.values())).sum()
