"""Ultralytics' trainers, extended to patch the model that they build, steer it, and write its account.

For DDP, Ultralytics gives each new process the trainer's class and its arguments. The class goes by name,
in a pickle or, in older releases, in a script. So a patched class's name spells out where its base is, and
this module makes the class again when it is asked for that name. Our options travel among the arguments.
"""

import contextlib
import functools
import importlib
import inspect
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from ultralytics.engine import trainer as stock_trainer
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils import LOGGER, RANK

from anchorkit.assign.account import ACCOUNT_FILE, Account
from anchorkit.assign.screening import finish_target_checks
from anchorkit.errors import AnchorkitError
from anchorkit.interop.patching.models import patch
from anchorkit.interop.patching.swap import Patch, PatchOptions, account_for, options_for, shadowed, unpatched
from anchorkit.interop.patching.ultralytics.candidates import STEERED_STRIDES
from anchorkit.interop.patching.ultralytics.model import ModelPatch, current_plan, steer
from anchorkit.interop.patching.ultralytics.plan import Share
from anchorkit.interop.patching.ultralytics.run_options import RunOptions
from anchorkit.interop.patching.ultralytics.safe_loading import is_loading_safely, safe_loading, writing_own
from anchorkit.interop.patching.ultralytics.suppression import with_our_nms
from anchorkit.interop.patching.ultralytics.validation import dataset_regions, ignoring_regions, load_regions

_PREFIX = "Patched_"
_DOT = "_DOT_"

_OUR_OVERRIDES = "ignore", "steer", "anchorkit_counts_file", "anchorkit_safe_loading"


class FinishedRun(NamedTuple):
    """What a patched trainer produced."""

    checkpoint: Path
    data: str  # the dataset's YAML
    ignore: tuple[str | int, ...]  # the ignored classes that the dataset does not name itself


class _Patching:
    """Goes in front of a trainer's class. The trainer then also takes `ignore` and `steer` as overrides."""

    anchorkit_account: Account
    """The counts of all the epochs that this trainer ran."""
    _anchorkit_epochs: dict[int, torch.Tensor]  # the counts of each

    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        arguments, keywords, ours = _without_our_overrides(arguments, keywords)
        self._anchorkit_counts_file = ours.pop("anchorkit_counts_file", None)
        self._anchorkit_contexts = contextlib.ExitStack()
        if ours.pop("anchorkit_safe_loading", False):  # This is a rank, whose process ends with the run.
            self._anchorkit_contexts.enter_context(safe_loading())
        self._anchorkit_options = PatchOptions.parse(**ours)
        self._anchorkit_run = RunOptions()
        self._anchorkit_epochs = {}
        self.anchorkit_account = Account()
        super().__init__(*arguments, **keywords)

    def train(self: Any) -> Any:
        # Under DDP this process only launches the ranks, and rank 0 hands the account back in a file.
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "counts.pt")
            command = functools.partial(_ddp_command, stock_trainer.generate_ddp_command, file)
            with shadowed(stock_trainer, "generate_ddp_command", command):
                result = super().train()  # type: ignore[misc]
            if file.exists():
                self.anchorkit_account = _account_of(*torch.load(file, weights_only=True))
        return result

    def set_model_attributes(self: Any) -> None:
        # The model now has its classes, and is not yet compiled, wrapped, measured or copied for the EMA.
        super().set_model_attributes()  # type: ignore[misc]
        model = _trained_model(self)
        run = self._anchorkit_run = RunOptions.of(
            self, model, self._anchorkit_options.over(options_for(model))
        )
        if run.ignore:
            load_regions(self.args, run.ignore, ModelPatch.class_names(model))
        _patch_models(self, self.model)

    def get_validator(self: Any) -> Any:
        validator = super().get_validator()  # type: ignore[misc]
        return with_our_nms(ignoring_regions(validator, self._anchorkit_run.ignore))

    def validate(self: Any) -> Any:
        result = super().validate()  # type: ignore[misc]
        if self.ema:
            finish_target_checks(self.ema.ema)
        return result

    def save_model(self: Any) -> Any:
        model = _student(self.ema.ema)
        yaml = self._anchorkit_run.noted_in(model.yaml)
        with unpatched(model), shadowed(model, "yaml", yaml), writing_own(self.last, self.best):
            return super().save_model()  # type: ignore[misc]

    def run_callbacks(self: Any, event: str) -> None:
        # Registered callbacks would stay with the user's model, and older releases drop them under DDP.
        if event == "on_train_start":
            _tell_of_lost_angles(self)
        elif event == "on_train_epoch_end":
            _end_epoch(self)
        elif event == "on_train_end":
            _end_training(self)
        super().run_callbacks(event)  # type: ignore[misc]
        if event == "on_train_epoch_start":  # The user's callbacks may have replaced the model by now.
            _start_epoch(self)


class _AutoBatching(BaseTrainer):
    """Goes behind a task's trainer, which tells `BaseTrainer` how many boxes its most crowded image has."""

    def auto_batch(self: Any, max_num_obj: int = 0, *arguments: Any, **keywords: Any) -> Any:
        # For each anchor, Ultralytics reserves memory for every box and, given any box, for every class.
        share = current_plan(_trained_model(self)).share
        if share is Share.EVERYTHING and not getattr(self.args, "cls_pw", 0):
            max_num_obj = 0
        elif share is not Share.NOTHING:
            max_num_obj = min(max_num_obj, 1)
        return super().auto_batch(max_num_obj, *arguments, **keywords)


@functools.cache
def patched_trainer(base: type) -> type:
    """Return a subclass of an Ultralytics trainer that trains patched."""
    if not inspect.isclass(base) or not issubclass(base, BaseTrainer):
        raise AnchorkitError(f"A patched model's trainer must be a subclass of BaseTrainer, not {base!r}.")
    if issubclass(base, _Patching):
        return base
    name = _PREFIX + f"{base.__module__}.{base.__name__}".replace(".", _DOT)
    return type(name, (_Patching, base, _AutoBatching), {"__module__": __name__})


def finished_run(trainer: Any) -> FinishedRun | None:
    """Return what a patched trainer produced, or None if this is not one or it saved no best checkpoint."""
    if not isinstance(trainer, _Patching):
        return None
    run: Any = trainer
    if not run.best.exists():
        return None
    ignore = run._anchorkit_options.ignore or run._anchorkit_run.ignore or ()
    undeclared = tuple(name for name in ignore if name not in (dataset_regions(run.data) or ()))
    return FinishedRun(run.best, str(run.args.data), undeclared)


def __getattr__(name: str) -> type:
    module, _, base = name.removeprefix(_PREFIX).replace(_DOT, ".").rpartition(".")
    # Another process cannot find a class of the user's script by name. cloudpickle then sends it by value.
    if not name.startswith(_PREFIX) or module in ("", "__main__"):
        raise AttributeError(name)
    return patched_trainer(getattr(importlib.import_module(module), base))


def _without_our_overrides(
    arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]:
    """Take our keys out of a trainer's `overrides`, its second parameter, and return them last."""
    is_positional = len(arguments) > 1
    overrides = dict((arguments[1] if is_positional else keywords.get("overrides")) or {})
    ours = {key: overrides.pop(key) for key in _OUR_OVERRIDES if key in overrides}
    if not ours:
        return arguments, keywords, ours
    if is_positional:
        return (arguments[0], overrides, *arguments[2:]), keywords, ours
    return arguments, keywords | {"overrides": overrides}, ours


def _ddp_command(stock_command: Callable[..., Any], counts_file: Path, *arguments: Any) -> Any:
    """Write DDP's launch files, with our options among the arguments that the ranks get."""
    trainer = arguments[-1]  # Older releases pass the number of ranks first.
    options = trainer._anchorkit_options
    values = options.ignore, options.steer, str(counts_file), is_loading_safely()
    with contextlib.ExitStack() as stack:
        for name, value in zip(_OUR_OVERRIDES, values, strict=True):
            stack.enter_context(shadowed(trainer.args, name, value))
        return stock_command(*arguments)


def _patch_models(trainer: Any, root: Any) -> None:
    """Patch the model that trains within `root`, unless it is already patched with this run's options."""
    model = _student(root)
    run = trainer._anchorkit_run
    # A `loss` on the instance hides ours. That is harmless unless ours has to ignore or steer.
    is_hidden = any(run) and "loss" in vars(model)
    if not isinstance(model, Patch) or options_for(model).ignore != run.ignore or is_hidden:
        report = patch(model, ignore=run.ignore)
        if root is trainer.model:
            _log(f"anchorkit runs {report.partition(': ')[2].rstrip('.')}.")


def _tell_of_lost_angles(trainer: Any) -> None:
    """Say so if a detection model is given oriented labels, which Ultralytics takes without a word."""
    if trainer.args.task != "detect":
        return
    images = getattr(trainer.train_loader.dataset, "labels", ())
    outlines = (
        outline for image in images if isinstance(image, dict) for outline in image.get("segments", ())
    )
    if {len(outline) for outline in outlines} == {4}:
        _log(
            "anchorkit: every label has four corners, and a detection model takes the upright box around "
            "them. To learn their angles, train an OBB model, such as yolo11n-obb."
        )


def _start_epoch(trainer: Any) -> None:
    _patch_models(trainer, trainer.model)
    if trainer.ema:
        _patch_models(trainer, trainer.ema.ema)
    model = _trained_model(trainer)
    account_for(model).reset()  # After running out of memory, Ultralytics starts the epoch again.

    stride = trainer._anchorkit_run.steered_stride
    last_steered = math.ceil(trainer.epochs / 2)
    is_steered = trainer.epoch < last_steered
    steer(model, stride if is_steered else None)
    if stride is not None and is_steered and trainer.epoch == trainer.start_epoch:
        _log(
            f"anchorkit steers boxes under {STEERED_STRIDES * stride} px to the new stride-{stride} level "
            f"through epoch {last_steered} of {trainer.epochs}, so that it learns them. "
            "steer=False stops this."
        )


def _end_epoch(trainer: Any) -> None:
    model = _trained_model(trainer)
    finish_target_checks(model)
    steer(model, None)
    live = account_for(model)
    counts = live.counts.to(trainer.device, copy=True)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.all_reduce(counts)
    # After a NaN, Ultralytics runs the epoch again, and its counts then replace these.
    epochs = trainer._anchorkit_epochs
    epochs[trainer.epoch] = counts.cpu()
    trainer.anchorkit_account = _account_of(live.class_names, *epochs.values())
    this_epoch = _account_of(live.class_names, epochs[trainer.epoch])
    if RANK <= 0 and this_epoch.overall.boxes:
        this_epoch.write_epoch(trainer.save_dir / ACCOUNT_FILE, trainer.epoch + 1)


def _end_training(trainer: Any) -> None:
    whole, epochs = trainer.anchorkit_account, trainer._anchorkit_epochs
    if RANK > 0 or not whole.overall.boxes:
        return
    if trainer._anchorkit_counts_file:
        torch.save((whole.class_names, whole.counts), trainer._anchorkit_counts_file)
    last_epoch = _account_of(whole.class_names, epochs[max(epochs)])
    _log(f"\nanchorkit, in the last epoch: {last_epoch}")
    _log(f"Every epoch and class: {trainer.save_dir / ACCOUNT_FILE}")


def _trained_model(trainer: Any) -> Any:
    return _student(trainer.model)


def _student(root: Any) -> Any:
    """Return the detector within DDP's or `torch.compile`'s wrapper. Under distillation, skip the teacher."""
    for name, module in root.named_modules():
        if isinstance(module, DetectionModel) and "teacher" not in name:
            return module
    raise AnchorkitError(
        f"The trainer holds a {type(root).__name__}, and not a detector that can be patched."
    )


def _account_of(class_names: tuple[str, ...], *counts: torch.Tensor) -> Account:
    account = Account(class_names)
    for table in counts:
        account.add_counts(table)
    return account


def _log(message: str) -> None:
    if RANK <= 0:
        LOGGER.info(message)
