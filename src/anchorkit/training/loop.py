"""The training loop: steps, validation and checkpoints."""

import json
import math
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anchorkit.assign.account import Account
from anchorkit.data import Dataset
from anchorkit.devices import Team, autocast, compute_dtype
from anchorkit.errors import AnchorkitError
from anchorkit.files import write_atomically
from anchorkit.inference import validate as evaluation
from anchorkit.models.detector import Detector
from anchorkit.progress import Progress
from anchorkit.runs.folder import RunFolder, State
from anchorkit.settings import Settings
from anchorkit.training import monitor
from anchorkit.training.dataloader import Batch, Batches
from anchorkit.training.optimizer import Optimizer, backbone_share
from anchorkit.training.plot import plot_history

_STEPS_PER_CHECK = 10  # Reading a loss makes the host wait for the GPU.
_CHECKPOINT_SECONDS = 600  # within an epoch; the end of each has one too
_ADVERSARIAL_SHARE, _ADVERSARIAL_STEP = 0.5, 4 / 255


class Pause(NamedTuple):
    """Stops one process's run short: after an epoch, which is validated, or at a `time.time`."""

    epoch: float = math.inf
    deadline: float = math.inf

    def is_due(self, epochs_done: int) -> bool:
        return epochs_done >= self.epoch or time.time() >= self.deadline


@dataclass(eq=False)
class Loop:
    """Trains a detector from its folder's checkpoint, or from the start, to its last epoch."""

    detector: Detector
    training: Dataset
    validation: Dataset
    settings: Settings
    folder: RunFolder
    team: Team
    log: Callable[[str], None]
    progress: Progress

    def __post_init__(self) -> None:
        device = self.team.device
        self.detector.to(device).train()
        self.batches = Batches(
            self.training, self.detector.recipe, self.settings, self.team.rank, self.team.size
        )
        self.optimizer = Optimizer(self.detector, self.settings, len(self.batches))
        self.dtype = compute_dtype(self.settings.precision, device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.state = State(backbone_share=backbone_share(self.detector) if self.settings.pretrained else 1.0)
        self._reported: set[str] = set()

    @property
    def finished(self) -> bool:
        return self.state.finished_with >= self.settings.epochs

    def resume(self, *, new_data: bool) -> None:
        """Restore the newest weights. With `new_data`, an epoch under way starts again."""
        tensors, self.state = self.folder.restore(self.detector)
        state, per_epoch = self.state, self.batches.steps_per_epoch
        self.optimizer.restore(tensors)
        if state.loss_scaler:
            self.scaler.load_state_dict(state.loss_scaler)
        if self.folder.stage == "finished":
            state.finished_with, state.first_epoch = (
                state.finished_with or len(state.history),
                len(state.history),
            )
        if new_data:
            state.step, state.loss_sums, state.assigned = len(state.history) * per_epoch, {}, []
        self.optimizer.first_step = state.first_epoch * per_epoch
        resuming = f"Resuming after {round(state.step / per_epoch, 2):g} of {self.settings.epochs} epochs."
        self.log(
            "This run has already finished. A higher --epochs trains it further."
            if self.finished
            else resuming
        )

    def run(self, workers: int, pause: Pause) -> None:
        state, per_epoch = self.state, self.batches.steps_per_epoch
        model = self.team.parallel(self.detector)
        loader = torch.utils.data.DataLoader(
            self.batches,
            batch_size=None,
            sampler=range(state.step, len(self.batches)),
            collate_fn=_unchanged,
            num_workers=workers,
            pin_memory=self.team.device.type == "cuda",
        )
        self._started = time.monotonic() - state.seconds
        self._saved = time.monotonic()
        unread: list[dict[str, Tensor]] = []
        for batch in loader:
            if batch.images is None:
                raise AnchorkitError(f"No training image can be read. {batch.problems[0]}")
            self._report(batch.problems)
            if state.step == 0 and self.team.leads:
                monitor.show_batch(self.folder, batch, self.training.class_names)
            unread.append(self._step(model, batch, batch.images))
            epoch, done = divmod(state.step, per_epoch)
            state.step += 1
            self.progress(f"Epoch {epoch + 1} of {self.settings.epochs}", done + 1, per_epoch)
            pausing = pause.is_due(state.step // per_epoch)
            if done + 1 == per_epoch or len(unread) == _STEPS_PER_CHECK or pausing:
                overdue = self._read(unread)
                unread.clear()
                if done + 1 == per_epoch:
                    self._end_epoch(epoch + 1, is_awaited=epoch + 1 == pause.epoch)
                elif overdue or pausing:
                    self._epoch_account()
                    self._save()
            if self.finished or pausing:
                break

    def _step(self, model: Any, batch: Batch, images: Tensor) -> dict[str, Tensor]:
        # Samplers and dropout draw from here, so the step's number stands for the whole random state.
        random = np.random.default_rng([self.settings.seed, self.state.step, self.team.rank, 2])
        torch.manual_seed(random.integers(2**63).item())
        images = images.to(self.team.device, non_blocking=True)
        if self.settings.self_adversarial and random.random() < _ADVERSARIAL_SHARE:
            images = self._adversarial(images)
        criterion, epoch = self.detector.recipe.criterion, self.state.step // self.batches.steps_per_epoch
        with autocast(self.team.device, self.dtype):
            losses = model(images, batch.targets, progress=epoch / max(self.settings.epochs - 1, 1))
        if hasattr(criterion, "per_image"):
            losses = criterion.per_image(losses, len(images), images.shape[2:])
        self.optimizer.descend(_total(losses), self.state.step, self.state.backbone_share, self.scaler)
        return {name: loss.detach() for name, loss in losses.items()}

    def _adversarial(self, images: Tensor) -> Tensor:
        """YOLOv4's self-adversarial step: nudge the pixels towards the network seeing no object in them."""
        pixels = (images / 255).requires_grad_()
        with autocast(self.team.device, self.dtype):
            losses = self.detector.eval()(pixels, [{"boxes": []}] * len(images))
        self.detector.train()
        [gradient] = torch.autograd.grad(_total(losses), pixels)
        return (pixels.detach() - _ADVERSARIAL_STEP * gradient.nan_to_num().sign()).clamp(0, 1)

    def _read(self, unread: list[dict[str, Tensor]]) -> bool:
        """Add the steps' losses to the epoch's. Return whether any process finds a checkpoint due."""
        sums = torch.stack([torch.stack(list(losses.values())) for losses in unread]).sum(dim=0)
        late = time.monotonic() - self._saved > _CHECKPOINT_SECONDS
        *terms, overdue = self.team.mean(torch.nn.functional.pad(sums, (0, 1), value=late)).tolist()
        for name, term in zip(unread[0], terms, strict=True):
            if not math.isfinite(term):
                raise self._diverged(f"The {name} loss became {term}")
            self.state.loss_sums[name] = self.state.loss_sums.get(name, 0.0) + term
        return bool(overdue)

    def _end_epoch(self, epoch: int, *, is_awaited: bool) -> None:
        state, epochs = self.state, self.settings.epochs
        means = {
            f"loss_{name}": total / self.batches.steps_per_epoch for name, total in state.loss_sums.items()
        }
        row = {"epoch": epoch, "learning_rate": self.optimizer.learning_rate(state.step - 1)}
        row |= {"loss": sum(means.values()), **means}
        scores = (
            self._validate()
            if is_awaited or epoch % self.settings.validate_every == 0 or epoch == epochs
            else {}
        )
        state.history.append(row | {"seconds": time.monotonic() - self._started} | scores)
        account = self._epoch_account()
        if self.team.leads:
            account.write_epoch(self.folder.account_file, epoch)
            monitor.log_epoch(self.folder, state.history[-1])
        state.loss_sums, state.assigned = {}, []
        best, patience = state.best_epochs(), self.settings.patience
        stalled = bool(scores and patience and epoch - max([*best[:1], state.first_epoch]) >= patience)
        if stalled or epoch == epochs:
            state.finished_with = epochs
        self._save(with_plot=bool(scores) or self.finished, is_best=epoch in best)
        accuracy = "".join(f", {name} {score:.3f}" for name, score in scores.items())
        self.log(f"Epoch {epoch}: loss {row['loss']:.4g}{accuracy}, {state.seconds:.0f} s")
        if self.finished:
            for line in f"In the last epoch: {account}".splitlines():
                self.log(line)
            if epoch < epochs:
                self.log(f"Stopped early: AP has not risen since epoch {best[0]}.")
            if best and best[-1] < epoch:
                top = state.history[best[-1] - 1]["AP"]
                self.log(f"Epoch {best[-1]} was the best, with AP {top:.3f}. The run opens with its weights.")

    def _epoch_account(self) -> Account:
        """Move every process's counts into the state, and return those of the epoch so far."""
        live, total = self.detector.account, Account(self.training.class_names)
        live.class_names = total.class_names
        total.add_counts(self.team.sum(live.counts.to(self.team.device, copy=True)).cpu())
        if self.state.assigned:
            total.add_counts(torch.tensor(self.state.assigned))
        live.reset()
        self.state.assigned = total.counts.tolist()
        return total

    def _validate(self) -> dict[str, float]:
        team, cap = self.team, self.settings.max_detections
        for buffer in self.detector.buffers() if team.size > 1 else ():
            torch.distributed.broadcast(buffer, 0)  # Judge the statistics that will be saved.
        labels = np.arange(self.detector.recipe.num_classes)
        share = range(team.rank, len(self.validation), team.size)
        recipe = evaluation.scoring_recipe(self.detector.recipe, cap)
        [rows], problems = evaluation.detect_in_dataset(
            self.detector.eval(), [recipe], self.validation, share, labels, self.dtype
        )
        self.detector.train()
        if team.size > 1:
            shares = [json.loads(text) for text in team.gather(json.dumps([rows.tolist(), problems]))]
            rows = np.concatenate([np.reshape(found, (-1, 7)) for found, _ in shares])
            problems = {int(index): text for _, unread in shares for index, text in unread.items()}
        self._report(problems.values())
        if len(problems) == len(self.validation):
            return {}
        if team.leads:
            monitor.show_validation(self.folder, self.validation, rows)
        scores = evaluation.average_precision(self.validation, rows, labels, problems, cap)
        return {name: scores[name] for name in ("AP", "AP50", "AP75") if scores[name] is not None}

    def _save(self, with_plot: bool = False, is_best: bool = False) -> None:
        # A finite loss can still have had an infinite gradient.
        if not torch.stack([weight.detach().sum() for weight in self.detector.parameters()]).isfinite().all():
            raise self._diverged("The weights stopped being finite")
        state, folder = self.state, self.folder
        state.seconds, state.loss_scaler = time.monotonic() - self._started, self.scaler.state_dict()
        if self.team.leads:
            if with_plot:
                write_atomically(folder.plot_file, plot_history(state.history))
            if not self.finished:
                if is_best:
                    folder.save_best(self.detector, state)
                folder.save_checkpoint(self.detector, self.optimizer.tensors(), state)
                folder.write_metrics(state.history)
            else:  # The weights come last, since they mark the run as finished.
                folder.write_metrics(state.history)
                folder.finish(self.detector, state)
        self._saved = time.monotonic()

    def _report(self, problems: Iterable[str]) -> None:
        for problem in problems:
            if problem not in self._reported:
                self._reported.add(problem)
                warnings.warn(f"Skipping an image. {problem}", stacklevel=2)

    def _diverged(self, what: str) -> AnchorkitError:
        epoch = (self.state.step - 1) // self.batches.steps_per_epoch + 1
        kept = self.folder.stage == "checkpointed"
        checkpoint = (
            f"The last good checkpoint is {self.folder.checkpoint_file}" if kept else "Nothing was saved"
        )
        return AnchorkitError(
            f"{what} in epoch {epoch}, so training stopped. {checkpoint}. "
            "Start a run with a lower --learning-rate, or with --precision float32."
        )


def _total(losses: dict[str, Tensor]) -> Tensor:
    return torch.stack(list(losses.values())).sum()


def _unchanged(batch: Any) -> Any:
    return batch
