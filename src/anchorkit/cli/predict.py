"""anchorkit predict"""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from anchorkit.cli.console import progress_bar, say
from anchorkit.cli.options import (
    AS_FOUND,
    BESIDE_IT,
    DataOptions,
    Device,
    ImageSize,
    ModelArgument,
    ModelOptions,
    NmsThreshold,
    parse_size,
)
from anchorkit.errors import AnchorkitError
from anchorkit.text import counted, printable

if TYPE_CHECKING:
    from anchorkit.data import Dataset

_ANNOTATIONS = ".json", ".gz", ".jsonl", ".odgt", ".xml", ".yaml", ".yml", ".data", ".txt", ".csv", ".tsv"


def predict(
    run: ModelArgument,
    images: Path,
    /,
    *,
    out: Path,
    score_threshold: float | None = None,
    draw_above: Annotated[float, Parameter(validator=validators.Number(gte=0, lte=1))] = 0.3,
    max_detections: int | None = None,
    image_size: ImageSize = None,
    nms_threshold: NmsThreshold = None,
    device: Device = None,
    split: str | None = None,
    image_folder: Path | None = None,
    model: ModelOptions = BESIDE_IT,
) -> None:
    """Detect in images or a video, and write drawn copies and COCO results.

    Args:
        images: An image, a video, a folder, a quoted glob, or a dataset, whose ids the results then take.
        out: The folder for the pictures and results.json.
        score_threshold: Detections must score above this. By default the recipe's.
        draw_above: The pictures show only those that score this or more.
        max_detections: The most that an image gives. By default the recipe's.
        split: Take only this split of a dataset.
        image_folder: A dataset's images, if they are not near its annotations.
    """
    size, opened = parse_size(image_size), model.open(run, device)
    from anchorkit.inference.detect import for_inference
    from anchorkit.inference.write import RESULTS_NAME, write_results

    recipe = for_inference(opened.recipe, score_threshold, max_detections, size, nms_threshold)
    files, root, dataset = _inputs(images, DataOptions(split=split, images=image_folder))
    with progress_bar() as progress:
        written = write_results(opened, recipe, files, root, dataset, out, draw_above, progress)

    kinds = {"picture": written.pictures, "video": written.videos}
    drawn = " and ".join(counted(count, kind) for kind, count in kinds.items() if count)
    print(
        printable(f"Wrote {drawn}, and {counted(len(written.results), 'detection')} in {out / RESULTS_NAME}.")
    )
    if not written.best_score:
        say("Nothing was drawn: the model sees no object here. Check its classes and --image-size.")
    elif not written.results:
        lower = "--score-threshold" + " and --draw-above" * (written.best_score < draw_above)
        say(f"Nothing was drawn: the first images' best score is {written.best_score:.3f}. Lower {lower}.")
    elif written.best_score < draw_above:
        say(f"Nothing was drawn: the best score is {written.best_score:.3f}. Lower --draw-above.")


def _inputs(path: Path, reading: DataOptions) -> tuple[list[Path], Path | None, "Dataset | None"]:
    """Return the files, the folder that their names start from if it was given, and any dataset."""
    from anchorkit.inference.sources import files_at

    if reading != AS_FOUND or (path.is_file() and path.suffix.lower() in _ANNOTATIONS):
        dataset = reading.read(path)
        if not (files := [file for file in dataset.image_paths if file]):
            raise AnchorkitError(f"{path}: none of its images was found. Give --image-folder.")
        if absent := len(dataset) - len(files):
            warnings.warn(f"{counted(absent, 'image')} of the dataset not found.", stacklevel=2)
        return list(dict.fromkeys(files)), None, dataset
    files = files_at(path)
    if not path.is_dir():
        return files, None, None
    if any(path.rglob("*.json*")):  # Only COCO's files have ids, and most folders are no dataset at all.
        with suppress(AnchorkitError), warnings.catch_warnings(action="ignore"):
            return files, path, DataOptions(format="coco").read(path)
    return files, path, None
