"""The patch for Ultralytics' `YOLO` object, which holds a model and makes its trainer and validator."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from ultralytics.engine import trainer as stock_trainer
from ultralytics.engine.model import Model
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils import LOGGER

from anchorkit.errors import AnchorkitError
from anchorkit.interop.patching.swap import (
    Patch,
    PatchOptions,
    Portable,
    account_for,
    adopt,
    options_for,
    patched_class,
    set_options,
    shadowed,
    unpatched,
    unpatched_class,
)
from anchorkit.interop.patching.ultralytics.model import ModelPatch
from anchorkit.interop.patching.ultralytics.suppression import with_our_nms
from anchorkit.interop.patching.ultralytics.trainer import patched_trainer
from anchorkit.interop.patching.ultralytics.validation import ignoring_regions

_STOCK_COMMAND = ["-m", "ultralytics.cfg.__init__"]
_PATCHED_COMMAND = (
    "import sys; from anchorkit.interop.patching.ultralytics.command import run_yolo; "
    "run_yolo(sys.argv[1:], trust_files=True)"
)


class YoloPatch(Portable, Patch, Model):
    """Its trainer builds a model of its own, and it loads another when training ends. Both get patched."""

    stock_class = Model
    replaces = "its trainer patches the model that it builds, and writes assignment.csv"
    has_anchors = False

    @staticmethod
    def check(module: Any) -> None:
        if not isinstance(module.model, DetectionModel):
            kind = "an exported file" if isinstance(module.model, str) else f"a {type(module.model).__name__}"
            raise AnchorkitError(f"It holds {kind}, and not a detection, OBB, segmentation or pose model.")

    @staticmethod
    def check_options(module: Any, options: PatchOptions, owner: Any) -> None:
        """Leave the options to the patch of the model that it holds."""

    def save(self, *arguments: Any, **keywords: Any) -> None:
        with unpatched(self.model):
            super().save(*arguments, **keywords)

    def train(self, trainer: Any = None, **keywords: Any) -> Any:  # type: ignore[override]
        options = _take_options(self, keywords)
        account = account_for(self.model)
        trainer = patched_trainer(trainer or self._smart_load("trainer"))
        try:
            # `Patch.train` is for modules, whose method of that name only sets the mode.
            return super(Patch, self).train(trainer, ignore=options.ignore, steer=options.steer, **keywords)
        finally:
            self.model.__class__ = patched_class(unpatched_class(self.model))
            set_options(self.model, options_for(self))
            adopt(self.model, getattr(self.trainer, "anchorkit_account", account))

    def val(self, validator: Any = None, **keywords: Any) -> Any:
        options = _take_options(self, keywords)
        ModelPatch.check_options(self.model, options, self)
        kind = validator or self._smart_load("validator")

        def make_validator(**arguments: Any) -> Any:
            return with_our_nms(ignoring_regions(kind(**arguments), options.ignore))

        return super().val(make_validator, **keywords)

    def tune(self, use_ray: bool = False, *arguments: Any, **keywords: Any) -> Any:
        options = _take_options(self, keywords)
        if use_ray and options.ignore:
            raise AnchorkitError("Ray Tune's workers train unpatched, so they cannot follow ignore=.")
        if use_ray:
            LOGGER.warning("Ray Tune's workers train unpatched. Ultralytics' own tuner keeps the patch.")
        with unpatched(self.model), _patched_subprocesses(options):
            return super().tune(use_ray, *arguments, **keywords)


@contextlib.contextmanager
def _patched_subprocesses(options: PatchOptions) -> Iterator[None]:
    """Make the `yolo train` processes that the tuner starts train patched."""
    from ultralytics.engine import tuner  # This imports a plotting library.

    ours = [f"ignore={options.ignore!r}", f"steer={options.steer}"]

    def run(command: list[str], **keywords: Any) -> Any:
        if list(command[1:3]) == _STOCK_COMMAND:
            command = [sys.executable, "-c", _PATCHED_COMMAND, *command[3:], *ours]
        return subprocess.run(command, **keywords)

    stand_in = SimpleNamespace(**vars(subprocess) | {"run": run})
    # Which of the two modules starts them depends on the release.
    with shadowed(tuner, "subprocess", stand_in), shadowed(stock_trainer, "subprocess", stand_in):
        yield


def _take_options(yolo: Any, keywords: dict[str, Any]) -> PatchOptions:
    """Remove `ignore` and `steer` from a call's keywords, and return them over those given to `patch`."""
    given = PatchOptions.parse(keywords.pop("ignore", None), keywords.pop("steer", None))
    return given.over(options_for(yolo))
