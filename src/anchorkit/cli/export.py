"""The export command."""

import dataclasses
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Group, Parameter

from anchorkit.cli.options import (
    BESIDE_IT,
    RECIPE_HELP,
    Changes,
    ImageSize,
    ModelOptions,
    check_outputs,
    open_recipe,
    parse_size,
)
from anchorkit.errors import AnchorkitError
from anchorkit.outputs import write_output
from anchorkit.text import percent, printable

if TYPE_CHECKING:
    from anchorkit.interop.ultralytics.checkpoint import Checkpoint
    from anchorkit.recipes.recipe import Recipe

_NO_DATA = "YOUR_DATA.yaml"


@Parameter(name="*", group=Group("Writing ONNX", sort_key=1))
@dataclasses.dataclass(frozen=True, kw_only=True)
class OnnxOptions:
    """Holds the settings of an ONNX graph.

    Attributes:
        free_batch: Let the graph take any number of images at once.
        score_threshold: Keep only detections whose confidence is above this. By default the model's own.
        nms_threshold: NMS drops a box whose IoU with a better one is above this. By default the model's own.
        max_detections: The most detections that an image gives. By default the model's own.
        nms: With --no-nms, the graph ends after decoding, and gives every anchor's box and class scores.
    """

    free_batch: bool = False
    score_threshold: float | None = None
    nms_threshold: float | None = None
    max_detections: int | None = None
    nms: Annotated[bool, Parameter(negative="--no-nms")] = True


_AS_THE_MODEL_DETECTS = OnnxOptions()


def export(
    recipe: Annotated[str, Parameter(help=f"{RECIPE_HELP} For ONNX, a model as predict takes it.")],
    /,
    *,
    to: Literal["detectron2", "torchvision", "mmdet", "yolov5", "ultralytics", "darknet", "onnx"],
    image_size: ImageSize = None,
    changes: Changes = None,
    out: Path | None = None,
    model: str | None = None,
    onnx: OnnxOptions = _AS_THE_MODEL_DETECTS,
    beside: ModelOptions = BESIDE_IT,
) -> None:
    """Write a recipe as a framework's config, an Ultralytics model with other levels, or a model as ONNX.

    Args:
        to: The framework or format.
        out: The file to write. By default a config is printed. For Ultralytics, a name that ends in .pt gives
            a checkpoint that keeps the trained weights.
        model: For Ultralytics: the checkpoint, run folder or model YAML to change, if RECIPE is not one.
    """
    check_outputs([out], filter(None, [recipe, model, beside.config, beside.names]))
    if to != "onnx" and onnx != _AS_THE_MODEL_DETECTS:
        raise AnchorkitError(f"The options for ONNX do not apply to --to {to}. Leave them out.")
    if to != "ultralytics" and model is not None:
        raise AnchorkitError("--model is only for --to ultralytics. Leave it out.")
    writes_checkpoint = out is not None and out.suffix.lower() in (".pt", ".pth")
    if to != "ultralytics" and writes_checkpoint:
        raise AnchorkitError(f"{out}: only --to ultralytics writes a checkpoint. Choose another name.")

    if to == "onnx":
        if out is None:
            raise AnchorkitError("--to onnx writes a file. Name it, as in --out model.onnx.")
        if changes:
            raise AnchorkitError("--set changes a recipe, and a trained model keeps its own. Leave it out.")
        size = parse_size(image_size)
        beside.open(Path(recipe), "cpu").export_onnx(out, size, **dataclasses.asdict(onnx))
        print(printable(f"Wrote {out}"))
        return

    from anchorkit.interop.configs.export import export_config
    from anchorkit.interop.configs.load import load_network

    changed = open_recipe(str(beside.config or recipe), image_size, changes)
    if to == "ultralytics" and model is None and load_network(recipe):
        model = recipe
    if out is None:
        print(export_config(changed, to, model=model).rstrip("\n"))
    elif to != "ultralytics":
        write_output(out, export_config(changed, to).rstrip("\n") + "\n")
        print(printable(f"Wrote {out}"))
    elif writes_checkpoint:
        _write_checkpoint(changed, model or recipe, out)
    else:
        _write_model_yaml(changed, model, out)


def _write_checkpoint(recipe: "Recipe", source: str, out: Path) -> None:
    from anchorkit.interop.ultralytics.arguments import ignored_classes, reusable_arguments
    from anchorkit.interop.ultralytics.checkpoint import find_checkpoint, load_checkpoint, save_checkpoint
    from anchorkit.interop.ultralytics.levels import with_recipe

    if out.suffix != ".pt":
        raise AnchorkitError(f"{out}: Ultralytics opens a checkpoint only if its name ends in .pt.")
    if (file := find_checkpoint(source)) is None:
        raise AnchorkitError(
            f"{source}: has no Ultralytics weights to keep. Add --model with your best.pt or its run folder, "
            f"or write only the network with --out {out.with_suffix('.yaml')}."
        )
    original = load_checkpoint(file)
    changed = with_recipe(original, recipe)
    save_checkpoint(changed, out)
    print(printable(f"Wrote {out}: {_describe_change(original, changed)}"))
    arguments = reusable_arguments(changed) | {"ignore": ignored_classes(original.model.yaml)}
    _print_next_step(out, _dataset_of(changed.train_args, file), arguments)


def _write_model_yaml(recipe: "Recipe", source: str | None, out: Path) -> None:
    from anchorkit.interop.configs.export import export_config, network_for
    from anchorkit.interop.configs.pickled import read_checkpoint
    from anchorkit.interop.configs.ultralytics.export import training_size
    from anchorkit.interop.configs.ultralytics.network import scale_in_name
    from anchorkit.interop.ultralytics.arguments import ignored_classes
    from anchorkit.interop.ultralytics.checkpoint import find_checkpoint

    text = export_config(recipe, "ultralytics", model=source)
    network = network_for(recipe, source)
    named_scale = scale_in_name(out.stem)
    if network and network.scale and named_scale not in ("", network.scale):
        raise AnchorkitError(
            f"{out}: Ultralytics would read the scale {named_scale!r} from this name, and the model's scale "
            f"is {network.scale!r}. Choose another name."
        )
    if out.suffix not in (".yaml", ".yml"):
        warnings.warn(f"{out}: Ultralytics opens a model YAML only if its name ends in .yaml.", stacklevel=1)
    write_output(out, text)
    print(printable(f"Wrote {out}, which detects at strides {_listed(recipe.generator.strides)}."))
    arguments: dict[str, Any] = {"imgsz": training_size(recipe)}
    data = None
    if source is not None and (file := find_checkpoint(source)):
        record, train_args = read_checkpoint(file)
        data = _dataset_of(train_args, file)
        arguments |= {"pretrained": file, "ignore": ignored_classes(record["yaml"])}
        print("A YAML holds no weights, and Ultralytics matches pretrained ones by layer number.")
        print(printable(f"To keep all that the model has learnt, use --out {out.with_suffix('.pt')}."))
    _print_next_step(out, data, arguments)


def _describe_change(original: "Checkpoint", changed: "Checkpoint") -> str:
    summary = f"{changed.name} with strides {_listed(changed.strides)}"
    if changed.strides == original.strides:
        return f"{summary} and the same weights."
    summary += (
        f" (before: {_listed(original.strides)}). The levels that stay give the same outputs as before."
    )
    before, after = (sum(weight.numel() for weight in one.model.parameters()) for one in (original, changed))
    direction = "more" if after > before else "fewer"
    return f"{summary} It has {percent(abs(after - before), before)} {direction} parameters."


def _dataset_of(train_args: dict[str, Any], checkpoint: Path) -> Path | None:
    """Return the data.yaml that a model was trained on, if it is still there."""
    if not isinstance(data := train_args.get("data"), str):
        return None
    # A relative path counts from where the training ran, which is usually above the run's folder.
    places = (folder / data for folder in (Path(), *checkpoint.resolve().parents))
    return next(filter(os.path.isfile, places), None)


def _print_next_step(model: Path, data: Path | None, arguments: dict[str, Any]) -> None:
    from anchorkit.report.steps import command

    words = [f"model={model}", f"data={data or _NO_DATA}"]
    words += [f"{key}={value}" for key, value in arguments.items() if value != []]
    if data:
        print("Next, train it on the dataset that its checkpoint names, or on another:")
    else:
        print(f"Next, train it, with your dataset in place of {_NO_DATA}:")
    print(printable(f"  {command('yolo', 'train', *words)}"))


def _listed(strides: tuple[int, ...]) -> str:
    return ", ".join(map(str, strides))
