"""The reader of plain arrays, behind `Dataset.from_arrays`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anchorkit.data.builder import Builder, kind_of
from anchorkit.data.layout import canonical_split
from anchorkit.data.screen import Reason
from anchorkit.data.shapes import around_oriented
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.limits import MAX_CLASSES


def read_arrays(
    boxes: Sequence[ArrayLike],
    image_sizes: ArrayLike,
    labels: Sequence[ArrayLike] | None,
    class_names: Sequence[str] | None,
    iscrowd: Sequence[ArrayLike] | None,
    image_names: Sequence[str] | None,
    image_paths: Sequence[StrPath | None] | None,
    image_splits: Sequence[str] | None,
) -> Builder:
    """Check the arguments of `Dataset.from_arrays`, and return a builder that holds their boxes."""
    columns = {
        "labels": labels,
        "iscrowd": iscrowd,
        "image_names": image_names,
        "image_paths": image_paths,
        "image_splits": image_splits,
    }
    for name, column in columns.items():
        if column is not None and len(column) != len(boxes):
            raise AnchorkitError(f"{name} has {len(column)} entries for {len(boxes)} images. Give one each.")
    sizes = _numbers("image_sizes", image_sizes)
    if sizes.shape not in ((2,), (len(boxes), 2)) and (sizes.size or len(boxes)):
        raise AnchorkitError(
            f"image_sizes has shape {sizes.shape}. Give (height, width) once or for each image."
        )

    builder = Builder()
    known = range(MAX_CLASSES if class_names is None else len(class_names))
    class_count = 0
    for i, rows in enumerate(_checked_boxes(boxes)):
        count = len(rows)
        classes = _per_box("labels", labels, i, count)
        crowds = _per_box("iscrowd", iscrowd, i, count)
        path = None if image_paths is None else image_paths[i]
        default_name = Path(path).name if path else f"image {i}"
        name = default_name if image_names is None else str(image_names[i])
        split = "" if image_splits is None else canonical_split(image_splits[i])
        height, width = sizes if sizes.ndim == 1 else sizes[i]
        builder.add_image(name, height, width, Path(path) if path else None, split)
        origin = builder.add_origin(f"boxes[{i}], row")
        for row, (values, label, crowd) in enumerate(zip(rows.tolist(), classes, crowds, strict=True)):
            if label.is_integer() and int(label) in known:
                oriented = values if len(values) == 5 else ()
                box = around_oriented(*oriented) if oriented else values
                kind = kind_of(ignore=bool(crowd))
                builder.add_box(i, int(label), box, origin, row, kind, oriented=oriented)
                class_count = max(class_count, int(label) + 1)
            else:
                builder.skip(Reason.UNKNOWN_CLASS, f"label {label:g}", origin, row, i)
    builder.class_names = list(map(str, range(class_count) if class_names is None else class_names))
    return builder


def _checked_boxes(boxes: Sequence[ArrayLike]) -> Iterator[NDArray[np.float64]]:
    """Yield each image's boxes, which have four columns in every image or else five."""
    first_with: dict[int, int] = {}
    for i, entry in enumerate(boxes):
        rows = _numbers(f"boxes[{i}]", entry)
        if not rows.size:
            yield rows.reshape(0, 4)
            continue
        if rows.shape[1:] not in ((4,), (5,)):
            raise AnchorkitError(
                f"boxes[{i}] has shape {rows.shape}. Give one (n, 4) array for each image, or (n, 5) for "
                "oriented boxes."
            )
        first_with.setdefault(rows.shape[1], i)
        if len(first_with) > 1:
            raise AnchorkitError(
                f"boxes[{first_with[4]}] has four columns (upright, xyxy) and boxes[{first_with[5]}] has "
                "five (oriented: cx, cy, w, h, angle). Give one kind for all images."
            )
        yield rows


def _per_box(name: str, column: Sequence[ArrayLike] | None, image: int, count: int) -> list[float]:
    values = np.zeros(count) if column is None else _numbers(f"{name}[{image}]", column[image])
    if values.size != count:
        raise AnchorkitError(f"{name}[{image}] has {values.size} values for {count} boxes. Give one each.")
    return values.ravel().tolist()


def _numbers(name: str, values: ArrayLike) -> NDArray[np.float64]:
    try:
        return np.asarray(values, np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise AnchorkitError(f"{name} is not an array of numbers ({error}).") from None
