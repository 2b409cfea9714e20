"""anchorkit convert"""

import re
import shlex
import warnings
from collections import Counter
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

_SKIPPED_FILE = "skipped.log"
_SKIPPED_SHOWN = 10


def convert(
    data: Data,
    /,
    *,
    to: Literal["coco", "yolo"],
    out: Path,
    ignore_class: str | None = None,
    tile: str | None = None,
    overlap: Overlap = None,
    recipe: Annotated[
        str, Parameter(help=f"The detector that --tile auto chooses for. {RECIPE_HELP}")
    ] = "yolov8",
    image_size: ImageSize = None,
    changes: Changes = None,
    reading: DataOptions = AS_FOUND,
) -> None:
    """Write a dataset as COCO or YOLO, with its images, and list the records that were skipped.

    Args:
        to: The format to write.
        out: A new or empty folder.
        ignore_class: With --to yolo, write the ignore regions as boxes of one more class of this name, for
            `anchorkit yolo train ... ignore=NAME`.
        tile: N or auto: write tiles of N pixels instead of the images. A piece with under half of its box
            becomes an ignore region.
    """
    from anchorkit.data.screen import Reason
    from anchorkit.data.write import write_coco, write_yolo

    if ignore_class is not None and to != "yolo":
        raise AnchorkitError("COCO has ignore regions of its own, so leave --ignore-class out.")
    side = parse_tile(tile, overlap)
    check_new_folder(out)
    with terminal_progress() as progress:
        progress("Reading", 0, 0)
        dataset = reading.read(data)
        trainers_get_regions = to == "coco" or ignore_class is not None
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
            if to == "coco":
                findings = write_coco(dataset, folder)
            else:
                findings = write_yolo(dataset, folder, ignore_class=ignore_class)
            if lines:
                (folder / _SKIPPED_FILE).write_text("\n".join([*lines, ""]), encoding="utf-8")
    for finding in findings:
        warnings.warn(finding, stacklevel=1)

    regions = len(dataset.crowd_boxes)
    written = [counted(len(dataset), "tile" if tiling else "image"), counted(len(dataset.boxes), "box")]
    if regions and trainers_get_regions:
        written.append(counted(regions, "ignore region"))
    print(printable(f"Wrote {', '.join(written)} to {out}"))
    if ignore_class is not None:
        print("Train with this command. Other trainers would learn to detect the ignore regions as objects.")
        print(f"  {printable(_training_command(out, recipe, ignore_class, input_size))}")
    elif regions and to == "yolo":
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


def _choose_tiles(
    dataset: "Dataset", tile: "TileSize | None", overlap: float | None, recipe: "Recipe", progress: Progress
) -> tuple["Tiling | None", int]:
    """Return the tiles, and the input size that they are meant for."""
    from anchorkit.analysis.audit.tiles import tiling_for, training_labels

    tiling = tiling_for(training_labels(dataset), recipe, tile, overlap, recipe.framework, progress)
    return tiling, max(recipe.resize.input_size)


def _training_command(folder: Path, recipe: str, ignore_class: str, input_size: int | None) -> str:
    """Return the command that trains the user's own checkpoint, if `recipe` is one, or else a YOLO11n."""
    from anchorkit.interop.ultralytics.checkpoint import find_checkpoint

    arguments = [f"model={find_checkpoint(recipe) or 'yolo11n.pt'}", f"data={folder / 'data.yaml'}"]
    if input_size:
        arguments.append(f"imgsz={input_size}")
    # Another name might be parsed as a list or a number. The trainer also finds it in data.yaml.
    if re.fullmatch(r"[^\W\d][\w -]*", ignore_class):
        arguments.append(f"ignore={ignore_class}")
    return shlex.join(["anchorkit", "yolo", "train", *arguments])
