"""Opening a trained model, whether it is a folder, a file, a live module or a function."""

import dataclasses
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from anchorkit.data.text import filled_lines
from anchorkit.devices import choose_device
from anchorkit.errors import AnchorkitError
from anchorkit.extras import require_extra
from anchorkit.files import StrPath, read_text
from anchorkit.inference.function import DetectFunction, FunctionModel
from anchorkit.inference.model import Model, Run
from anchorkit.inference.onnx.model import load_onnx
from anchorkit.interop.configs.darknet.cfg import is_weights
from anchorkit.interop.configs.pickled import checkpoint_in, is_checkpoint
from anchorkit.interop.patching.models import refuse_report
from anchorkit.interop.ultralytics.checkpoint import find_checkpoint
from anchorkit.interop.weights import darknet, live, ultralytics, yolov5
from anchorkit.interop.weights.graph import Graph
from anchorkit.interop.weights.trained import Trained
from anchorkit.models.detector import Detector
from anchorkit.recipes.recipe import Recipe
from anchorkit.runs.folder import RunFolder
from anchorkit.settings import Settings
from anchorkit.text import counted, option

ModelSource = StrPath | nn.Module | Model | DetectFunction
Names = Sequence[str] | Mapping[int, str] | StrPath | None
Device = str | torch.device | None


def load_model(
    source: ModelSource,
    *,
    config: StrPath | None = None,
    names: Names = None,
    device: str | torch.device | None = None,
) -> Model:
    """Open a trained model, to predict, evaluate, audit or export it. No code in a file is run.

    Args:
        source: one of these:

            - a run folder of anchorkit, Ultralytics or YOLOv5;
            - an Ultralytics or YOLOv5 .pt, darknet's .weights, or a .onnx that anchorkit exported;
            - a live torchvision or Ultralytics model, which is copied;
            - a function that takes a list of (3, H, W) uint8 RGB tensors, each at its own size. It returns a
              dict for each: "boxes" (k, 4) xyxy in that image's pixels, "scores" (k,) and "labels" (k,).
              Oriented boxes are (k, 5): cx, cy, w, h and radians clockwise.
        config: darknet's cfg, if it does not lie beside the weights.
        names: the class names in order, a dict from label to name, or a file with one name on each line. A
            function needs them. By default they are the source's own, which for darknet are those of a .names
            file beside the weights.
        device: by default a GPU, if there is one. A function gets its images on the CPU.

    Returns:
        A `Run`, or for a function or a .onnx a `Model` whose `recipe` is None.
    """
    return open_model(source, config, names, device)


def open_model(
    source: ModelSource, config: StrPath | None, names: Names, device: Device, *, partial: bool = False
) -> Model:
    """Open a model as `load_model` does. With `partial`, darknet's weights may be a backbone's alone."""
    refuse_report(source)
    given = None if names is None else _listed_names(names)
    model: Model
    if isinstance(source, Model):
        model = source
    elif isinstance(source, nn.Module):
        model = _as_run(live.load(source), None, device)
    elif isinstance(source, str | os.PathLike):
        model = _open_path(Path(source), config, device, partial=partial, needs_names=given is None)
    elif not callable(source):
        raise AnchorkitError(
            f"A model must be a path, a torch.nn.Module or a function, not {type(source).__name__}."
        )
    elif given:
        return FunctionModel(source, given, tuple(range(len(given))))
    else:
        raise AnchorkitError(
            'A function needs the names of its classes: anchorkit.load_model(function, names=["car", "bus"]).'
        )
    return model if given is None else _renamed(model, given)


def load_run(
    folder: StrPath, *, device: str | torch.device | None = None, recipe: Recipe | None = None
) -> Run:
    """Open the folder that `anchorkit train` wrote, with its best epoch's weights.

    Args:
        folder: the run folder, or one of the .safetensors files in it to choose the weights.
        device: by default a GPU, if there is one.
        recipe: supplies any parts of your own that the run was trained with, since its files hold no code.
            To detect, the run needs only those that are not an assigner, a box loss or a criterion.
    """
    require_extra()
    source = Path(folder)
    chosen = source if source.is_file() and source.suffix.lower() == ".safetensors" else None
    files = RunFolder(chosen.parent if chosen else source)
    manifest = files.read_manifest()
    recipe = files.read_recipe(recipe)
    settings = manifest.settings
    if not len(manifest.class_names) == len(manifest.category_ids) == recipe.num_classes:
        raise AnchorkitError(
            f"{files.manifest_file}: needs a name and an id for each of the recipe's classes."
        )
    blueprint = files.read_blueprint()
    detector = Detector(
        recipe,
        settings.backbone,
        pretrained=False,
        width=settings.width,
        architecture=settings.architecture,
        network=Graph(blueprint, recipe) if blueprint else None,
    )
    _, state = files.restore(detector, chosen or files.default_weights())
    if files.stage != "finished":
        warnings.warn(
            f"{files.path} is unfinished: it has done {len(state.history)} of {settings.epochs} epochs.",
            stacklevel=2,
        )
    detector.to(choose_device(device)).eval()
    return Run(
        detector,
        manifest.class_names,
        manifest.category_ids,
        settings,
        source=source,
        images=files.read_images(),
    )


def _open_path(
    path: Path, config: StrPath | None, device: Device, *, partial: bool, needs_names: bool
) -> Model:
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long.
        raise AnchorkitError(f"{path}: no such file or folder. Check the path.")
    path = checkpoint_in(path) or path
    if path.is_dir() or path.suffix.lower() == ".safetensors":
        return load_run(path, device=device)
    if path.suffix.lower() == ".onnx":
        return load_onnx(path, choose_device(device))
    if is_checkpoint(path):
        trained = ultralytics.load(path) if find_checkpoint(path) else yolov5.load(path)
        return _as_run(trained, path, device)
    if is_weights(path) or config is not None:
        trained = darknet.load(path, None if config is None else Path(config), partial=partial)
        if needs_names:
            names = _names_beside(path, config, trained.recipe.num_classes)
            trained = dataclasses.replace(trained, class_names=names)
        return _as_run(trained, path, device)
    raise AnchorkitError(
        f"{path}: is not a model that anchorkit reads. Give a run folder, an Ultralytics or YOLOv5 .pt, "
        "darknet's .weights, or a .onnx that anchorkit exported."
    )


def _as_run(trained: Trained, source: Path | None, device: Device) -> Run:
    ids = tuple(range(trained.first_id, trained.first_id + trained.recipe.num_classes))
    names = trained.class_names if len(trained.class_names) == len(ids) else tuple(map(str, ids))
    detector = Detector(trained.recipe, network=trained.network)
    detector.pixels = trained.pixels
    detector.to(choose_device(device)).eval()
    return Run(
        detector,
        names,
        ids,
        Settings(),
        trainer=trained.trainer,
        source=source,
        merges_classes=trained.merges_classes,
    )


def _renamed(model: Model, names: tuple[str, ...]) -> Model:
    count = len(model.class_names)
    if len(names) == count + 1 and model.category_ids[0] == 1:  # torchvision lists the background first.
        names = names[1:]
    if len(names) != count:
        raise AnchorkitError(
            f"The model has {counted(count, 'class')}, but {option('names')} gives {len(names):,}."
        )
    return dataclasses.replace(model, class_names=names)  # type: ignore[type-var]


def _listed_names(names: Sequence[str] | Mapping[int, str] | StrPath) -> tuple[str, ...]:
    if isinstance(names, str | os.PathLike):
        return _read_names(Path(names))
    if not isinstance(names, Mapping):
        return tuple(map(str, names))
    by_label = {str(label): str(name) for label, name in names.items()}  # JSON makes the keys text.
    try:
        return tuple(by_label[str(label)] for label in range(len(names)))
    except KeyError as error:
        raise AnchorkitError(
            f"`names` has no name for label {error.args[0]}. Name every label, starting from 0."
        ) from None


def _names_beside(weights: Path, config: StrPath | None, count: int) -> tuple[str, ...]:
    """Return the names in the one .names file near darknet's weights that has a line for each class."""
    folders = dict.fromkeys([weights.parent, Path(config or weights).parent])
    files = [
        file for folder in folders for file in sorted(folder.iterdir()) if file.suffix.lower() == ".names"
    ]
    own = [file for file in files if file.stem == weights.stem]
    fitting = {names for names in map(_read_names, own or files) if len(names) == count}
    if len(fitting) == 1:
        return fitting.pop()
    problem = "several .names files fit" if fitting else f"no .names file beside it has {count} lines"
    warnings.warn(
        f"{weights}: {problem}, so its classes go by number. Give one with {option('names')}.", stacklevel=5
    )
    return ()


def _read_names(path: Path) -> tuple[str, ...]:
    return tuple(filled_lines(read_text(path)))
