"""The reader of plain arrays, behind `Dataset.from_arrays`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anchorkit.data.builder import Builder, kind_of
from anchorkit.data.layout import canonical_split
from anchorkit.data.screen import Reason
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
    for i, entry in enumerate(boxes):
        corners = _numbers(f"boxes[{i}]", entry)
        if corners.size and corners.shape[1:] != (4,):
            raise AnchorkitError(
                f"boxes[{i}] has shape {corners.shape}. Give one (n, 4) array for each image."
            )
        count = corners.size // 4
        classes = _per_box("labels", labels, i, count)
        crowds = _per_box("iscrowd", iscrowd, i, count)
        path = None if image_paths is None else image_paths[i]
        default_name = Path(path).name if path else f"image {i}"
        name = default_name if image_names is None else str(image_names[i])
        split = "" if image_splits is None else canonical_split(image_splits[i])
        height, width = sizes if sizes.ndim == 1 else sizes[i]
        builder.add_image(name, height, width, Path(path) if path else None, split)
        origin = builder.add_origin(f"boxes[{i}], row")
        for row, (box, label, crowd) in enumerate(zip(corners.tolist(), classes, crowds, strict=False)):
            if label.is_integer() and int(label) in known:
                builder.add_box(i, int(label), box, origin, row, kind_of(ignore=bool(crowd)))
                class_count = max(class_count, int(label) + 1)
            else:
                builder.skip(Reason.UNKNOWN_CLASS, f"label {label:g}", origin, row, i)
    builder.class_names = list(map(str, range(class_count) if class_names is None else class_names))
    return builder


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
