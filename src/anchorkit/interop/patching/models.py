"""Finds the detectors within a model, and patches, restores or describes them."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import nn

from anchorkit.assign.account import Account
from anchorkit.assign.screening import finish_target_checks
from anchorkit.errors import AnchorkitError
from anchorkit.interop.patching.swap import (
    Network,
    Patch,
    PatchOptions,
    account_for,
    options_for,
    patch_for,
    patched_class,
    set_options,
    unpatched_class,
)
from anchorkit.recipes.recipe import Recipe

_IN_PLACE = "patch changes the model in place, and returns text. Write `ak.patch(model)`, without `model =`."


class _NotTheModel(AnchorkitError, AttributeError):
    """Is also an `AttributeError`, so that `hasattr` and `copy` still work on the text."""


class PatchReport(str):
    """The text that `patch` returns. It explains itself if it is mistaken for the model."""

    def __getattr__(self, name: str) -> NoReturn:
        raise _NotTheModel(f"This is text, which has no {name!r}. {_IN_PLACE}")

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise AnchorkitError(f"This is text, which cannot be called. {_IN_PLACE}")


def refuse_report(model: Any) -> None:
    """Raise an error if `model` is the text that `patch` returned."""
    if isinstance(model, PatchReport):
        raise AnchorkitError(_IN_PLACE)


def patch(model: nn.Module, *, ignore: Sequence[str | int] | None = None, steer: bool | None = None) -> str:
    """Move a model's anchors, assignment, losses and post-processing to anchorkit, in place.

    Only the class of each patched module changes, to a subclass. The state dict is the same, other models are
    not affected, and the settings are read from the model at every call. `deepcopy`, `.to()`, autocast and
    DDP work as before. A pickled torchvision or detectron2 model needs anchorkit to load while it is patched.
    Patching again is harmless, and keeps the options that it does not give.

    What is replaced:

    - Ultralytics: assignment, the class, box, distance and angle losses, and the validator's NMS, as far as
      they are the stock ones.
    - YOLOX's head: SimOTA and all four losses.
    - torchvision's RetinaNet, FCOS, SSD and SSDlite, and detectron2's RetinaNet: anchors, assignment, hard
      negative mining, losses and post-processing. A head with its own `forward` or with hooks is still
      called. A stock one is read before it joins its maps, which saves a copy of the logits.
    - The RPN of either framework: anchors, assignment, sampling, losses and proposals.
    - The box head of torchvision's Faster, Mask and Keypoint R-CNN: matching, sampling and post-processing.

    Losses and detections keep their keys and types. SSD and R-CNN still count labels from 1, and `iscrowd` is
    still ignored. detectron2 keeps its `loss_normalizer`, its logged anchor counts and its error on
    divergence. Where a batch has labels that the framework reads in its own way (0 in SSD and R-CNN's box
    head; -1 or `num_classes` in detectron2's RetinaNet), the framework's code runs that part.

    Where results differ from the framework's:

    - R-CNN's random sampling has the same counts and distribution, but other draws from the same seed.
    - Equal scores are ordered by index. In Ultralytics, an anchor whose alignment is 0 is never a positive.
    - A box that is outside the input or overlaps no anchor takes no anchor. The frameworks may make every
      anchor positive for it, or give it prior 0. In detectron2, a box with no area is an error.
    - If an image has too few negatives to mine, SSD counts each positive once and not twice.
    - Anchors, losses, boxes and scores are computed in float32, also under autocast, where torchvision rounds
      anchors by up to 8 pixels. A float64 torchvision or detectron2 model gets its results as float64.
    - A predicted box that is not finite is dropped.

    Args:
        model: a torchvision, detectron2, Ultralytics or YOLOX detector, or any module that holds one.
        ignore: for Ultralytics' detection and OBB models, the names or numbers of classes whose boxes are
            ignore regions. They are neither objects nor background, in the loss and in validation. Its
            trainer and validator default to the `ignore` list of the dataset's YAML.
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
        lines.append(f"{path} ({unpatched_class(module).__name__}) {state}: {kind.summary(module)}")
        if not isinstance(module, Patch):
            module.__class__ = patched_class(unpatched_class(module))
    return PatchReport("\n".join(lines))


def unpatch(model: nn.Module) -> None:
    """Undo `patch`, in place. A model that is not patched stays as it is."""
    patched = [(path, module) for path, module in _modules(model) if isinstance(module, Patch)]
    for path, module in patched:
        if type(module) is not patched_class(unpatched_class(module)):
            raise AnchorkitError(
                f"Cannot unpatch {path}: its class has since become {type(module).__name__}. Undo that first."
            )
    for _, module in patched:
        module.__class__ = unpatched_class(module)
        set_options(module, PatchOptions())
    finish_target_checks(model)


def account(model: nn.Module) -> Account:
    """Return the running count of the positives that a patched model, or a `Detector`, has had in training.

    Which boxes get no positive anchor depends on augmentation and on the predictions of the moment, so only
    training itself can tell. A box counts once for each step that sees it, and its size is its √area in input
    pixels. Positives are counted before any sampling. For YOLO26 they are those of the one-to-many head.
    After Ultralytics' trainer has run, the count covers the epochs of that call, on all GPUs.
    """
    for _, module in _modules(model):
        if isinstance(own := vars(module).get("account"), Account):
            return own
    path, module, _, _ = _only_detector(model)
    if not isinstance(module, Patch):
        raise AnchorkitError(
            f"{path} is not patched, so nothing is counted. Call anchorkit.patch(model) first."
        )
    return account_for(module)


def recipe_from_model(model: nn.Module) -> Recipe:
    """Return the recipe that a detector follows, whether it is patched or not.

    torchvision does not record strides, so its backbone runs once on a blank image. The model's mode and
    BatchNorm statistics do not change. Of several `min_size` values, the recipe takes the last. A detectron2
    model does not know its resize rule, so the recipe assumes 800 and 1333 pixels and warns;
    `load_recipe("config.yaml")` reads the real rule.
    """
    path, module, kind, owner = _only_detector(model)
    try:
        kind.check(module)
        return kind.describe(module, owner)
    except AnchorkitError as error:
        raise AnchorkitError(f"Cannot make a recipe of {path}. {error}") from None


def network_from_model(model: nn.Module) -> tuple[Network | None, tuple[str, ...]]:
    """Return a function that gives a detector's raw outputs, if its assigner reads them, and its classes."""
    _, module, kind, owner = _only_detector(model)
    return kind.network(module, owner), kind.class_names(module)


def _only_detector(model: nn.Module) -> tuple[str, Any, type[Patch], Any]:
    """Return the path of the one module with anchors, the module, its patch, and the module that holds it."""
    detectors = [(path, module, kind) for path, module, kind in _detectors(model) if kind.has_anchors]
    if len(detectors) != 1:
        paths = ", ".join(path for path, _, _ in detectors) or "none"
        raise AnchorkitError(f"A recipe describes one detector with anchors, but this model has: {paths}.")
    path, module, kind = detectors[0]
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
