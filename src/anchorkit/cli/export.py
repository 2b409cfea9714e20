"""anchorkit export"""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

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
from anchorkit.files import write_atomically
from anchorkit.text import printable


def export(
    recipe: Annotated[str, Parameter(help=f"{RECIPE_HELP} For ONNX, a model as predict takes it.")],
    /,
    *,
    to: Literal["detectron2", "torchvision", "mmdet", "yolov5", "ultralytics", "darknet", "onnx"],
    image_size: ImageSize = None,
    changes: Changes = None,
    out: Path | None = None,
    free_batch: bool = False,
    model: ModelOptions = BESIDE_IT,
) -> None:
    """Print a recipe's anchors as a framework's config, or write a trained model as ONNX.

    Args:
        to: The framework.
        out: The file to write. ONNX needs one.
        free_batch: The ONNX model takes any number of images at once.
    """
    check_outputs([out], [recipe, *filter(None, [model.config, model.names])])
    if to == "onnx":
        if out is None:
            raise AnchorkitError("--to onnx writes a file. Name it, as in --out model.onnx.")
        if changes:
            raise AnchorkitError("--set changes a recipe, and a trained model keeps its own. Leave it out.")
        size = parse_size(image_size)
        model.open(Path(recipe), "cpu").export_onnx(out, size, free_batch=free_batch)
    else:
        from anchorkit.interop.configs import export_config

        text = export_config(open_recipe(str(model.config or recipe), image_size, changes), to).rstrip("\n")
        if out is None:
            return print(text)
        write_atomically(out, f"{text}\n")
    return print(printable(f"Wrote {out}"))
