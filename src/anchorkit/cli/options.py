"""Defines the arguments that several commands share. Nothing here loads torch until a command runs."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

from anchorkit import outputs
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath

if TYPE_CHECKING:
    from anchorkit.data import Dataset
    from anchorkit.inference.model import Model
    from anchorkit.recipes.recipe import Recipe
    from anchorkit.tiling.plan import TileSize

RECIPE_HELP = "A preset's name, a recipe file, a framework's config, a YOLO .pt or a run folder."

Data = Annotated[
    Path, Parameter(help="A file or folder of annotations, such as COCO, Pascal VOC, YOLO or CSV.")
]
RecipeOption = Annotated[str, Parameter(help=RECIPE_HELP)]
OnByDefault = Annotated[bool | None, Parameter(negative_bool="no-", negative=None)]
Changes = Annotated[
    list[str] | None,
    Parameter(
        name="--set",
        json_list=False,
        help="NAME=VALUE: change the recipe, as in assigner=atss, offset=0.5, finer_level=true, "
        "coarser_level=true or drop_level=32. Repeat it for more. `anchorkit show --parts` lists the names.",
    ),
]
ImageSize = Annotated[
    str | None,
    Parameter(
        help="N or HxW: the input's size. N is the short side where the recipe keeps the aspect and pads."
    ),
]
Tile = Annotated[
    str | None,
    Parameter(
        help="N, auto or none: cut each image into tiles of N of its own pixels. By default only a run that "
        "was trained on tiles has any."
    ),
]
Overlap = Annotated[
    float | None,
    Parameter(
        help="The share of a tile that it has in common with its neighbour. By default 0.2, or with auto "
        "what the boxes need."
    ),
]


@Parameter(name="*", group=Group("Reading DATA", sort_key=1))
@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How to read a dataset.

    Attributes:
        format: The format's name, such as coco, voc, yolo or csv. By default it is recognised.
        split: Read only this split, such as train or val.
        images: The folder of the images, if they are not near the annotations.
        default_image_size: N or HxW: the size of images that have neither a stated size nor a file.
        box_format: xyxy, xywh or cxcywh: what a box's values mean, in a CSV or metadata.jsonl that does not
            show it.
    """

    format: str | None = None
    split: str | None = None
    images: Path | None = None
    default_image_size: str | None = None
    box_format: str | None = None

    def read(self, path: Path) -> "Dataset":
        """Read the dataset, and pass its warnings on."""
        from anchorkit.data import read_dataset

        size = parse_size(self.default_image_size, "--default-image-size")
        dataset = read_dataset(
            path,
            format=self.format,
            split=self.split,
            images=self.images,
            default_image_size=(size, size) if isinstance(size, int) else size,
            box_format=self.box_format,
        )
        for warning in dataset.warnings:
            warnings.warn(warning, stacklevel=2)
        return dataset


AS_FOUND = DataOptions()

ModelArgument = Annotated[
    Path,
    Parameter(
        help="An Ultralytics .pt or run folder, the folder that train wrote, a YOLOv5 .pt, "
        "darknet's .weights, or an .onnx that anchorkit exported."
    ),
]
Device = Annotated[
    str | None, Parameter(help="cpu, or a GPU such as cuda:1. By default a GPU if there is one.")
]
Devices = Annotated[
    list[str] | None,
    Parameter(
        name="--device",
        help="cpu, or a GPU such as cuda:1. Repeat it to train several runs at once. By default every GPU.",
    ),
]
NmsThreshold = Annotated[
    float | None,
    Parameter(help="The IoU threshold of NMS. By default the model's."),
]


@Parameter(name="*", group=Group("Reading darknet's weights", sort_key=2))
@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The files that go with darknet's weights.

    Attributes:
        config: The cfg, if it does not lie beside the weights.
        names: A file with a class's name on each line. By default a .names file beside the weights.
    """

    config: Path | None = None
    names: Path | None = None

    def open(self, path: Path, device: str | None) -> "Model":
        """Load the model onto the device."""
        from anchorkit.inference.load import load_model

        return load_model(path, config=self.config, names=self.names, device=device)


BESIDE_IT = ModelOptions()


def parse_size(text: str | None, flag: str = "--image-size") -> int | tuple[int, int] | None:
    """Return N from "N", and (height, width) from "HxW"."""
    if text is None:
        return None
    found = re.fullmatch(r"\s*(\d{1,9})\s*(?:[x×,]\s*(\d{1,9})\s*)?", text, re.IGNORECASE)
    if not found or not all(int(side) for side in found.groups("1")):
        raise AnchorkitError(
            f"{flag} is {text!r}. Give pixels as N or as height x width, such as 640 or 480x640."
        )
    return (int(found[1]), int(found[2])) if found[2] else int(found[1])


def parse_tile(text: str | None, overlap: float | None) -> "TileSize | None":
    """Return what --tile says, after checking it and --overlap."""
    if text is None and overlap is None:
        return None
    from anchorkit.tiling.plan import check_tile_options

    tile: Any = text and text.strip().lower()
    if tile and re.fullmatch(r"-?\d{1,18}", tile):
        tile = int(tile)
    check_tile_options(tile, overlap)
    return tile


def open_recipe(source: str, image_size: str | None = None, changes: list[str] | None = None) -> "Recipe":
    """Return the recipe that --recipe, --image-size and --set describe."""
    size = parse_size(image_size)
    from anchorkit.interop.configs import load_recipe
    from anchorkit.recipes.changes import with_changes

    recipe = with_changes(load_recipe(source), changes or ())
    return recipe if size is None else recipe.replace(image_size=size)


def check_outputs(
    named: Iterable[Path | None],
    inputs: Iterable[StrPath],
    dataset: "Dataset | None" = None,
    originals: Sequence[Path] = (),
) -> None:
    """Refuse the outputs that the command may not write, given its inputs and any dataset that it read."""
    paths = [path for path in named if path]
    inputs = list(inputs)
    if dataset is not None:
        inputs += [
            file for path in paths if path.exists() for file in _files_of(dataset, path.resolve().name)
        ]
    outputs.check_outputs(paths, inputs, originals)


def _files_of(dataset: "Dataset", name: str) -> Iterator[Path]:
    """Yield the annotation files, and the images that may have this name: finding all of them is slow."""
    yield from dataset.sources
    stem = Path(name).stem
    yield from filter(
        None, (dataset.image_paths[i] for i, image in enumerate(dataset.image_names) if stem in image)
    )
