"""The patch for Ultralytics' `YOLO` object, which holds a model and makes its trainer and validator."""

from typing import Any

from ultralytics.engine.model import Model
from ultralytics.nn.tasks import DetectionModel

from anchorkit.errors import AnchorkitError
from anchorkit.interop.patching.swap import (
    Patch,
    PatchOptions,
    Portable,
    account_for,
    adopt,
    host_class,
    options_for,
    patched_class,
    set_options,
    unpatched,
)
from anchorkit.interop.patching.ultralytics.model import ModelPatch
from anchorkit.interop.patching.ultralytics.trainer import patched_trainer
from anchorkit.interop.patching.ultralytics.validation import ignoring_regions


class YoloPatch(Portable, Patch, Model):
    """Its trainer builds a model of its own, and it loads another when training ends. Both get patched."""

    host = Model
    replaces = "its trainer patches the model that it builds, and writes assignment.csv"
    has_anchors = False

    @staticmethod
    def check(module: Any) -> None:
        if not isinstance(module.model, DetectionModel):
            kind = "an exported file" if isinstance(module.model, str) else f"a {type(module.model).__name__}"
            raise AnchorkitError(f"It holds {kind}, and not a detection, segmentation or pose model.")
        ModelPatch.check(module.model)

    @staticmethod
    def check_options(module: Any, options: PatchOptions, owner: Any) -> None:
        """Leave the options to the patch of the model that it holds."""

    def save(self, *arguments: Any, **keywords: Any) -> None:
        with unpatched(self.model):
            super().save(*arguments, **keywords)

    def train(self, trainer: Any = None, **keywords: Any) -> Any:
        options = _take_options(self, keywords)
        account = account_for(self.model)
        trainer = patched_trainer(trainer or self._smart_load("trainer"))
        try:
            return super().train(trainer, ignore=options.ignore, steer=options.steer, **keywords)
        finally:
            self.model.__class__ = patched_class(host_class(self.model))
            set_options(self.model, options_for(self))
            adopt(self.model, getattr(self.trainer, "anchorkit_account", account))

    def val(self, validator: Any = None, **keywords: Any) -> Any:
        options = _take_options(self, keywords)
        ModelPatch.check_options(self.model, options, self)
        kind = validator or self._smart_load("validator")

        def make_validator(**arguments: Any) -> Any:
            return ignoring_regions(kind(**arguments), options.ignore or ())

        return super().val(make_validator, **keywords)


def _take_options(yolo: Any, keywords: dict[str, Any]) -> PatchOptions:
    """Remove `ignore` and `steer` from a call's keywords, and return them over those given to `patch`."""
    given = PatchOptions.parse(keywords.pop("ignore", None), keywords.pop("steer", None))
    return given.over(options_for(yolo))
