"""Finding the detectors within a model, to patch them, restore them or describe them."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import nn

from anchorkit.assign.account import Account
from anchorkit.errors import AnchorkitError
from anchorkit.interop.patching.swap import (
    Network,
    Patch,
    PatchOptions,
    account_for,
    host_class,
    options_for,
    patch_for,
    patched_class,
    set_options,
)
from anchorkit.recipes.recipe import Recipe

_IN_PLACE = "patch changes the model in place, and returns text. Write `ak.patch(model)`, without `model =`."


class _NotTheModel(AnchorkitError, AttributeError):
    pass


class Report(str):
    """What `patch` did, as text. It is often taken for the model, since `torch.compile` returns one."""

    def __getattr__(self, name: str) -> NoReturn:
        raise _NotTheModel(f"This is text, which has no {name!r}. {_IN_PLACE}")

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise AnchorkitError(f"This is text, which cannot be called. {_IN_PLACE}")


def refuse_report(model: Any) -> None:
    if isinstance(model, Report):
        raise AnchorkitError(_IN_PLACE)


def patch(model: nn.Module, *, ignore: Sequence[str | int] | None = None, steer: bool | None = None) -> str:
    """Move a model's anchors, assignment, losses and post-processing to anchorkit, in place.

    The model's settings stay where they are, and are read again at every call. Patching again is harmless,
    and keeps the options that it does not give.

    Args:
        model: a torchvision, detectron2, Ultralytics or YOLOX detector, or any module that holds one.
        ignore: for Ultralytics' detection models, the names or numbers of classes whose boxes are ignore
            regions. They are neither objects nor background, in the loss and in validation.
        steer: False stops Ultralytics' trainer from steering small boxes to a level that anchorkit added.

    Returns:
        A line of text for each module that is now patched.

    Raises:
        AnchorkitError: if anchorkit cannot reproduce the model's results. Nothing is changed then.
    """
    given = PatchOptions.parse(ignore, steer)
    found = _detectors(model)
    for path, module, kind in found:
        try:
            kind.check(module)
            kind.check_options(module, given, _owner(model, module))
        except AnchorkitError as error:
            raise AnchorkitError(f"Cannot patch {path}, so nothing was changed. {error}") from None
    lines = []
    for path, module, kind in found:
        state = "already patched" if isinstance(module, Patch) else "patched"
        set_options(module, given.over(options_for(module)))
        lines.append(f"{path} ({host_class(module).__name__}) {state}: {kind.summary(module)}")
        if not isinstance(module, Patch):
            module.__class__ = patched_class(host_class(module))
    return Report("\n".join(lines))


def unpatch(model: nn.Module) -> None:
    """Undo `patch`, in place. A model that is not patched stays as it is."""
    patched = [(path, module) for path, module in _modules(model) if isinstance(module, Patch)]
    for path, module in patched:
        if type(module) is not patched_class(host_class(module)):
            raise AnchorkitError(
                f"Cannot unpatch {path}: its class has since become {type(module).__name__}. Undo that first."
            )
    for _, module in patched:
        module.__class__ = host_class(module)
        set_options(module, PatchOptions())


def account(model: nn.Module) -> Account:
    """Return the running count of what a patched model, or a `Detector`, has assigned in training mode."""
    for _, module in _modules(model):
        if isinstance(own := vars(module).get("account"), Account):
            return own
    path, module, _, _ = _only_stage(model)
    if not isinstance(module, Patch):
        raise AnchorkitError(
            f"{path} is not patched, so nothing is counted. Call anchorkit.patch(model) first."
        )
    return account_for(module)


def recipe_from_model(model: nn.Module) -> Recipe:
    """Return the recipe that a detector follows, whether it is patched or not. It is left as it was.

    torchvision does not record strides, so its backbone runs once on a blank image, in evaluation mode.
    """
    path, module, kind, owner = _only_stage(model)
    try:
        kind.check(module)
        return kind.describe(module, owner)
    except AnchorkitError as error:
        raise AnchorkitError(f"Cannot make a recipe of {path}. {error}") from None


def network_from_model(model: nn.Module) -> tuple[Network | None, tuple[str, ...]]:
    """Return what gives a detector's raw outputs, if its assigner reads them, and its classes' names."""
    _, module, kind, owner = _only_stage(model)
    return kind.network(module, owner), kind.class_names(module)


def _only_stage(model: nn.Module) -> tuple[str, Any, type[Patch], Any]:
    """Return the path of the one module with anchors, the module, its patch, and the module that holds it."""
    stages = [(path, module, kind) for path, module, kind in _detectors(model) if kind.has_anchors]
    if len(stages) != 1:
        paths = ", ".join(path for path, _, _ in stages) or "none"
        raise AnchorkitError(f"A recipe describes one detector with anchors, but this model has: {paths}.")
    path, module, kind = stages[0]
    return path, module, kind, _owner(model, module)


def _owner(model: nn.Module, module: nn.Module) -> nn.Module | None:
    """Return the module within `model` whose child `module` is, if there is one."""
    return next((other for other in model.modules() if module in other.children()), None)


def _modules(model: Any) -> list[tuple[str, Any]]:
    refuse_report(model)
    if not isinstance(model, nn.Module):
        raise AnchorkitError(f"Pass the model itself, a torch.nn.Module, not a {type(model).__name__}.")
    return list(model.named_modules(prefix="model"))


def _detectors(model: nn.Module) -> list[tuple[str, Any, type[Patch]]]:
    found = [(path, module, kind) for path, module in _modules(model) if (kind := patch_for(type(module)))]
    if not found:
        raise AnchorkitError(
            f"{type(model).__name__} holds no detector that anchorkit knows. It knows torchvision's "
            "RetinaNet, FCOS, SSD, SSDlite and Faster, Mask and Keypoint R-CNN; detectron2's RetinaNet and "
            "RPN; Ultralytics' YOLO; and YOLOX. For YOLOv5 7.0, import ComputeLoss and non_max_suppression "
            "from anchorkit.interop.yolov5."
        )
    return found
