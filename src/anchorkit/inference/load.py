"""Opening a trained model: a run folder, darknet's weights, a YOLOv5 checkpoint, or a live model."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from anchorkit.data.text import filled_lines
from anchorkit.devices import choose_device
from anchorkit.errors import AnchorkitError
from anchorkit.extras import require_extra
from anchorkit.files import StrPath, read_text
from anchorkit.inference.model import Run
from anchorkit.interop.configs.darknet.cfg import is_weights
from anchorkit.interop.configs.pickled import is_checkpoint
from anchorkit.interop.weights import darknet, live, yolov5
from anchorkit.interop.weights.graph import Graph
from anchorkit.interop.weights.trained import Trained
from anchorkit.models.detector import Detector
from anchorkit.recipes.recipe import Recipe
from anchorkit.runs.folder import RunFolder
from anchorkit.settings import Settings

ModelSource = StrPath | nn.Module | Run
Names = Sequence[str] | StrPath | None


def load_model(
    source: ModelSource,
    *,
    config: StrPath | None = None,
    names: Names = None,
    device: str | torch.device | None = None,
) -> Run:
    """Open a trained model, to predict, evaluate, audit or export it. No code in a file is run.

    Args:
        source: a run folder, darknet's .weights, a YOLOv5 .pt, or a live torchvision or Ultralytics model,
            which is copied.
        config: darknet's cfg, if it does not lie beside the weights.
        names: the classes' names, or a file with one on each line. By default the source's own; for darknet,
            those of a .names file beside the weights.
        device: by default a GPU, if there is one.
    """
    require_extra()
    return open_model(source, config, names, device)


def open_model(
    source: ModelSource,
    config: StrPath | None,
    names: Names,
    device: str | torch.device | None,
    *,
    partial: bool = False,
) -> Run:
    """With `partial`, darknet's weights may be those of a backbone alone."""
    run = _opened(source, config, device, partial=partial, seeks_names=names is None)
    if names is None:
        return run
    listed = _read_names(Path(names)) if isinstance(names, str | Path) else tuple(map(str, names))  # type: ignore[arg-type]
    count = len(run.class_names)
    if len(listed) != count and not (len(listed) == count + 1 and run.category_ids[0] == 1):
        raise AnchorkitError(f"The model has {count:,} classes, but {len(listed):,} names were given.")
    return dataclasses.replace(run, class_names=listed[-count:])  # torchvision lists the background first.


def _opened(
    source: ModelSource,
    config: StrPath | None,
    device: str | torch.device | None,
    *,
    partial: bool,
    seeks_names: bool,
) -> Run:
    if isinstance(source, Run):
        return source
    if isinstance(source, nn.Module):
        trained = live.load(source)
        return _as_run(trained, trained.class_names or _coco_names(trained), None, device)
    if not isinstance(source, str | os.PathLike):
        raise AnchorkitError(f"A model is a path or a torch.nn.Module, not a {type(source).__name__}.")
    path = Path(source)
    if not path.is_file() or path.suffix.lower() == ".safetensors":
        if path.suffix and not path.exists():
            raise AnchorkitError(f"{path}: no such file or folder. Check the path.")
        return load_run(path, device=device)
    if is_checkpoint(path):
        trained = yolov5.load(path)
        return _as_run(trained, trained.class_names, path, device)
    if is_weights(path) or config is not None:
        trained = darknet.load(path, None if config is None else Path(config), partial=partial)
        names = _names_beside(path, config, trained.recipe.num_classes) if seeks_names else ()
        return _as_run(trained, names, path, device)
    raise AnchorkitError(f"{path}: is no model that we read. Give a run folder, a .weights or a YOLOv5 .pt.")


def load_run(
    folder: StrPath, *, device: str | torch.device | None = None, recipe: Recipe | None = None
) -> Run:
    """Open the folder that `anchorkit train` wrote, with its best epoch's weights.

    Args:
        folder: or one of the .safetensors files in it, to choose the weights.
        device: by default a GPU, if there is one.
        recipe: supplies any parts of your own that the run was trained with, since its files hold no code.
            To detect, it needs only those that are not an assigner, a box loss or a criterion.
    """
    require_extra()
    chosen = Path(folder) if Path(folder).is_file() and Path(folder).suffix == ".safetensors" else None
    files = RunFolder(chosen.parent if chosen else folder)
    manifest = files.read_manifest()
    recipe = files.read_recipe(recipe)
    settings = manifest.settings_for(recipe)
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
    _, state = files.restore(detector, chosen or files.best_weights())
    if files.stage != "finished":
        warnings.warn(
            f"{files.path} is unfinished: it has done {len(state.history)} of {settings.epochs} epochs.",
            stacklevel=2,
        )
    return Run(
        detector.to(choose_device(device)).eval(),
        manifest.class_names,
        manifest.category_ids,
        settings,
        source=Path(folder),
    )


def _as_run(
    trained: Trained, names: Sequence[str], source: Path | None, device: str | torch.device | None
) -> Run:
    ids = tuple(range(trained.first_id, trained.first_id + trained.recipe.num_classes))
    detector = Detector(trained.recipe, network=trained.network)
    detector.pixels = trained.pixels
    names = tuple(names) if len(names) == len(ids) else tuple(map(str, ids))
    return Run(
        detector.to(choose_device(device)).eval(),
        names,
        ids,
        Settings(),
        trainer=trained.trainer,
        source=source,
    )


def _coco_names(trained: Trained) -> Sequence[str]:
    """A torchvision model records no names, but COCO's 91 ids are a count that nothing else has."""
    from torchvision.models.detection import SSD300_VGG16_Weights

    names: Any = SSD300_VGG16_Weights.COCO_V1.meta["categories"][trained.first_id :]
    return names if len(names) == trained.recipe.num_classes else ()


def _names_beside(weights: Path, config: StrPath | None, count: int) -> Sequence[str]:
    folders = dict.fromkeys([weights.parent, Path(config or weights).parent])
    files = [
        file for folder in folders for file in sorted(folder.iterdir()) if file.suffix.lower() == ".names"
    ]
    own = [file for file in files if file.stem == weights.stem]
    fitting = {names for file in own or files if len(names := _read_names(file)) == count}
    if len(fitting) == 1:
        return fitting.pop()
    lack = "several .names files fit" if fitting else f"no .names file beside it has {count} lines"
    warnings.warn(f"{weights}: {lack}, so its classes go by number. Give one with --names.", stacklevel=4)
    return ()


def _read_names(path: Path) -> tuple[str, ...]:
    return tuple(filled_lines(read_text(path)))
