"""anchorkit convert"""

import re
import shlex
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from anchorkit.cli.options import (
    AS_FOUND,
    RECIPE_HELP,
    Changes,
    Data,
    DataOptions,
    ImageSize,
    Overlap,
    open_recipe,
    parse_tile,
)
from anchorkit.errors import AnchorkitError
from anchorkit.outputs import check_new_folder, new_folder
from anchorkit.progress import Progress, terminal_progress
from anchorkit.report.steps import tile_flags
from anchorkit.text import counted, printable

if TYPE_CHECKING:
    from anchorkit.data import Dataset
    from anchorkit.recipes.recipe import Recipe
    from anchorkit.tiling.plan import TileSize, Tiling

Format = Literal["coco", "yolo", "yolo-obb", "dota"]

_NAMES = {"coco": "COCO", "yolo": "YOLO's detection format", "yolo-obb": "YOLO OBB", "dota": "DOTA"}
_YOLO = ("yolo", "yolo-obb")
_ORIENTED = ("yolo-obb", "dota")
_SKIPPED_FILE = "skipped.log"
_SKIPPED_SHOWN = 10


def convert(
    data: Data,
    /,
    *,
    to: Format,
    out: Path,
    ignore_class: str | None = None,
    tile: str | None = None,
    overlap: Overlap = None,
    recipe: Annotated[
        str | None,
        Parameter(
            help=f"The detector that --tile auto chooses for. {RECIPE_HELP} [default: yolov8 or yolov8-obb]"
        ),
    ] = None,
    image_size: ImageSize = None,
    changes: Changes = None,
    reading: DataOptions = AS_FOUND,
) -> None:
    """Write a dataset as COCO, YOLO or DOTA, with its images, and list the records that were skipped.

    Args:
        to: The format to write. yolo-obb and dota keep the angles of oriented boxes.
        out: A new or empty folder.
        ignore_class: For YOLO, write the ignore regions as boxes of one more class of this name, for
            `anchorkit yolo train ... ignore=NAME`.
        tile: N or auto: write tiles of N pixels instead of the images. A piece with under half of its box
            becomes an ignore region.
    """
    from anchorkit.data.screen import Reason

    if ignore_class is not None and to not in _YOLO:
        raise AnchorkitError(f"{_NAMES[to]} has ignore regions of its own, so leave --ignore-class out.")
    recipe = recipe or ("yolov8-obb" if to in _ORIENTED else "yolov8")
    side = parse_tile(tile, overlap)
    check_new_folder(out)
    with terminal_progress() as progress:
        progress("Reading", 0, 0)
        dataset = _with_boxes_for(to, reading.read(data))
        trainers_get_regions = to not in _YOLO or ignore_class is not None
        skipped = [
            one for one in dataset.skipped if not (one.reason == Reason.CROWD and trainers_get_regions)
        ]
        lines = [printable(f"{record.location}: {record.reason}: {record.detail}") for record in skipped]
        tiling = None
        input_size = None
        if side is not None or overlap is not None:
            tiling, input_size = _choose_tiles(
                dataset, side, overlap, open_recipe(recipe, image_size, changes), progress
            )
        with new_folder(out) as folder, TemporaryDirectory(dir=folder) as scratch:
            if tiling:
                from anchorkit.tiling.write import write_tiles

                if tiling.counts(dataset.image_sizes).max(initial=0) == 1:
                    warnings.warn(
                        f"Every image fits in one tile of {tiling.size:,} px, so none is cut. To cut them, "
                        "give a smaller --tile.",
                        stacklevel=1,
                    )
                dataset = write_tiles(dataset, tiling, Path(scratch), progress)
            progress("Writing", 0, 0)
            findings = _write(to, dataset, folder, ignore_class)
            if lines:
                (folder / _SKIPPED_FILE).write_text("\n".join([*lines, ""]), encoding="utf-8")
    for finding in findings:
        warnings.warn(finding, stacklevel=1)

    regions = len(dataset.crowd_boxes)
    boxes = counted(len(dataset.boxes), "oriented box" if to in _ORIENTED else "box")
    written = [counted(len(dataset), "tile" if tiling else "image"), boxes]
    if regions and trainers_get_regions:
        written.append(counted(regions, "ignore region"))
    print(printable(f"Wrote {', '.join(written)} to {out}"))
    if ignore_class is not None:
        print("Train with this command. Other trainers would learn to detect the ignore regions as objects.")
        print(f"  {printable(_training_command(out, to, recipe, ignore_class, input_size))}")
    elif regions and to in _YOLO:
        print(
            f"YOLO trainers will take its {counted(regions, 'ignore region')} for background. To prevent "
            "that, convert into a new folder with --ignore-class ignored-region."
        )
    if tiling:
        print(f"To predict or evaluate on whole images afterwards, give {' '.join(tile_flags(tiling))}.")
    if skipped:
        reasons = Counter(record.reason for record in skipped).most_common()
        summary = ", ".join(f"{reason} {count:,}" for reason, count in reasons)
        log = out / _SKIPPED_FILE
        print(printable(f"Skipped {counted(len(skipped), 'record')} ({summary}), all listed in {log}:"))
        print(*(f"  {line}" for line in lines[:_SKIPPED_SHOWN]), sep="\n")


def _with_boxes_for(to: Format, dataset: "Dataset") -> "Dataset":
    """Return the dataset with the kind of box that a format holds, and warn if the labels are the other."""
    from anchorkit.data.oriented import enclosing_notice

    if to not in _ORIENTED:
        if notice := enclosing_notice(dataset, _NAMES[to]):
            warnings.warn(f"{notice} To keep the angles, give --to yolo-obb or --to dota.", stacklevel=1)
        return replace(dataset, oriented_boxes=None)
    if dataset.oriented_boxes is None and len(dataset.boxes):
        notice = "The labels have no angles, so every box is written upright."
        if dataset.label_files:
            notice += " If they are polygons, --format yolo-obb fits a rectangle to each."
        warnings.warn(notice, stacklevel=1)
    return dataset


def _write(to: Format, dataset: "Dataset", folder: Path, ignore_class: str | None) -> list[str]:
    from anchorkit.data.write import write_coco, write_dota, write_yolo

    if to in _YOLO:
        return write_yolo(dataset, folder, oriented=to in _ORIENTED, ignore_class=ignore_class)
    return write_dota(dataset, folder) if to == "dota" else write_coco(dataset, folder)


def _choose_tiles(
    dataset: "Dataset", tile: "TileSize | None", overlap: float | None, recipe: "Recipe", progress: Progress
) -> tuple["Tiling | None", int]:
    """Return the tiles, and the input size that they are meant for."""
    from anchorkit.analysis.audit.tiles import tiling_for, training_labels

    tiling = tiling_for(training_labels(dataset), recipe, tile, overlap, recipe.framework, progress)
    return tiling, max(recipe.resize.input_size)


def _training_command(
    folder: Path, to: Format, recipe: str, ignore_class: str, input_size: int | None
) -> str:
    """Return the command that trains the user's own checkpoint, if `recipe` is one, or else a YOLO11n."""
    from anchorkit.interop.ultralytics.checkpoint import find_checkpoint

    usual = "yolo11n-obb.pt" if to in _ORIENTED else "yolo11n.pt"
    arguments = [f"model={find_checkpoint(recipe) or usual}", f"data={folder / 'data.yaml'}"]
    if input_size:
        arguments.append(f"imgsz={input_size}")
    # Another name might be parsed as a list or a number. The trainer also finds it in data.yaml.
    if re.fullmatch(r"[^\W\d][\w -]*", ignore_class):
        arguments.append(f"ignore={ignore_class}")
    return shlex.join(["anchorkit", "yolo", "train", *arguments])
