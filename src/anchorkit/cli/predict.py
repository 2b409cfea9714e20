"""anchorkit predict"""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter, validators

from anchorkit.cli.console import say
from anchorkit.cli.options import (
    AS_FOUND,
    BESIDE_IT,
    DataOptions,
    Device,
    ImageSize,
    ModelArgument,
    ModelOptions,
    NmsThreshold,
    Overlap,
    Tile,
    parse_size,
    parse_tile,
)
from anchorkit.errors import AnchorkitError
from anchorkit.progress import terminal_progress
from anchorkit.text import counted, printable

if TYPE_CHECKING:
    from anchorkit.inference.write import PredictInputs


def predict(
    run: ModelArgument,
    images: Path,
    /,
    *,
    out: Path,
    save: Annotated[list[Literal["csv", "yolo"]] | None, Parameter(consume_multiple=True)] = None,
    score_threshold: float | None = None,
    draw_above: Annotated[float, Parameter(validator=validators.Number(gte=0, lte=1))] = 0.3,
    max_detections: int | None = None,
    image_size: ImageSize = None,
    tile: Tile = None,
    overlap: Overlap = None,
    nms_threshold: NmsThreshold = None,
    device: Device = None,
    split: str | None = None,
    image_folder: Path | None = None,
    model: ModelOptions = BESIDE_IT,
) -> None:
    """Detect objects in images or videos, and write drawn copies and COCO results.

    Args:
        images: An image, a video, a folder, a quoted glob, or a dataset, whose ids the results then take.
        out: The folder for the pictures and results.json.
        save: Also write the detections as results.csv, or as YOLO's text files with a confidence in labels/.
        score_threshold: Keep detections whose confidence is above this. By default the model's.
        draw_above: Draw only the detections whose confidence is at least this.
        max_detections: The maximum number of detections per image. By default the model's, which on tiles
            is for each tile.
        split: Use only this split of a dataset.
        image_folder: The folder of a dataset's images, if they are not near its annotations.
    """
    size = parse_size(image_size)
    side = parse_tile(tile, overlap)
    loaded = model.open(run, device)
    from anchorkit.inference.detect import DetectOptions
    from anchorkit.inference.write import RESULTS_NAME, write_results

    tiling = loaded.tiling_under(side, overlap)
    if tiling:
        say(f"Detecting in {tiling}.")
    options = DetectOptions(score_threshold, max_detections, size, nms_threshold, tiling=tiling)
    inputs = _inputs(images, DataOptions(split=split, images=image_folder))
    with terminal_progress() as progress:
        written = write_results(loaded, options, inputs, out, draw_above, progress, save or ())

    kinds = {"picture": written.pictures, "video": written.videos}
    drawn = " and ".join(counted(count, kind) for kind, count in kinds.items() if count)
    print(
        printable(f"Wrote {drawn}, and {counted(written.detections, 'detection')} in {out / RESULTS_NAME}.")
    )
    if not written.best_score:
        say("Nothing was drawn: the model sees no object here. Check its classes and --image-size.")
    elif not written.detections:
        flags = (
            "--score-threshold and --draw-above" if written.best_score < draw_above else "--score-threshold"
        )
        say(f"Nothing was drawn: the first images' best score is {written.best_score:.3f}. Lower {flags}.")
    elif written.best_score < draw_above:
        say(f"Nothing was drawn: the best score is {written.best_score:.3f}. Lower --draw-above.")


def _inputs(path: Path, reading: DataOptions) -> "PredictInputs":
    from anchorkit.data import ANNOTATION_SUFFIXES
    from anchorkit.inference.sources import files_at
    from anchorkit.inference.write import PredictInputs

    if reading != AS_FOUND or (path.is_file() and path.suffix.lower() in ANNOTATION_SUFFIXES):
        dataset = reading.read(path)
        files = [file for file in dataset.image_paths if file]
        if not files:
            raise AnchorkitError(f"{path}: none of its images was found. Give --image-folder.")
        if absent := len(dataset) - len(files):
            warnings.warn(f"Skipping {counted(absent, 'image')} that could not be found.", stacklevel=2)
        return PredictInputs(list(dict.fromkeys(files)), dataset=dataset)
    files = files_at(path)
    if not path.is_dir():
        return PredictInputs(files)
    # Labels in the folder supply ids and stated sizes. Most folders have none, which is no fault.
    with suppress(AnchorkitError), warnings.catch_warnings(action="ignore"):
        return PredictInputs(files, path, reading.read(path))
    return PredictInputs(files, path)
