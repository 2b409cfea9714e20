"""Ultralytics' trainers, patching the model that they build and writing its account.

Under DDP, Ultralytics starts a script that imports the trainer's class by name. So a patched class's name
spells out where its base is, and this module makes the class again when asked for that name.
"""

import functools
import importlib
from typing import Any

import torch
from ultralytics.utils import LOGGER, RANK

from anchorkit.assign.account import ACCOUNT_FILE, Account
from anchorkit.interop.patching.models import patch
from anchorkit.interop.patching.swap import Patch, account_for, leave_to_host, unpatched

_PREFIX, _DOT = "Patched_", "_DOT_"


class _Patching:
    """Put in front of a trainer's class."""

    anchorkit_account: Account  # of the whole run
    anchorkit_epoch: Account  # of the last epoch

    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.anchorkit_account, self.anchorkit_epoch = Account(), Account()

    def save_model(self: Any) -> Any:
        with unpatched(self.ema.ema):
            return super().save_model()  # type: ignore[misc]

    def run_callbacks(self: Any, event: str) -> None:
        # Registered callbacks would stay with the user's model, and not all releases send them through DDP.
        if handle := _HANDLERS.get(event):
            handle(self)
        super().run_callbacks(event)  # type: ignore[misc]


@functools.cache
def patched_trainer(base: type) -> type:
    if issubclass(base, _Patching):
        return base
    name = _PREFIX + f"{base.__module__}.{base.__name__}".replace(".", _DOT)
    return type(name, (_Patching, base), {"__module__": __name__})


def __getattr__(name: str) -> type:
    module, _, base = name.removeprefix(_PREFIX).replace(_DOT, ".").rpartition(".")
    # A class from the user's own script cannot be found by name in another process.
    if not name.startswith(_PREFIX) or module in ("", "__main__"):
        raise AttributeError(name)
    return patched_trainer(getattr(importlib.import_module(module), base))


def _start(trainer: Any) -> None:
    patch(trainer.model)
    if trainer.ema:
        patch(trainer.ema.ema)
    _epoch_account(trainer).reset()
    if RANK <= 0:
        works = not leave_to_host(trainer.device)
        LOGGER.info(
            f"anchorkit: {'assigning' if works else 'no kernels, so Ultralytics assigns'} on {trainer.device}"
        )


def _end_epoch(trainer: Any) -> None:
    live = _epoch_account(trainer)
    counts = live.counts.to(trainer.device, copy=True)
    live.reset()
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.all_reduce(counts)
    trainer.anchorkit_epoch = epoch = Account(live.class_names)
    trainer.anchorkit_account.class_names = live.class_names
    for account in (epoch, trainer.anchorkit_account):
        account.add_counts(counts)
    if RANK <= 0 and epoch.overall.boxes:
        epoch.write_epoch(trainer.save_dir / ACCOUNT_FILE, trainer.epoch + 1)


def _finish(trainer: Any) -> None:
    if RANK <= 0 and trainer.anchorkit_epoch.overall.boxes:
        where = trainer.save_dir / ACCOUNT_FILE
        LOGGER.info(
            f"\nanchorkit, on the last epoch: {trainer.anchorkit_epoch}\nEvery epoch and class: {where}"
        )


def _epoch_account(trainer: Any) -> Account:
    # Under distillation, the teacher is patched too, but does not train.
    patched: list[Any] = [module for module in trainer.model.modules() if isinstance(module, Patch)]
    return account_for(next(m for m in patched if any(weight.requires_grad for weight in m.parameters())))


_HANDLERS = {"on_pretrain_routine_end": _start, "on_train_epoch_end": _end_epoch, "on_train_end": _finish}
