"""Label Studio's three kinds of export, brought to one form: tasks that have regions."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from anchorkit.data.builder import Builder
from anchorkit.data.readers.json_files import load_json, typed
from anchorkit.data.readers.records import BAD_VALUE
from anchorkit.data.readers.table_layout import is_table, named_rows
from anchorkit.data.screen import Reason
from anchorkit.limits import MAX_EXPORT_BYTES

_GEOMETRY = {"x", "y", "points", "rle", "sequence", "vertices"}
_JSON_CELL = re.compile(r'^\[\s*[{"]|"original_width"|labels"\s*:')
_SEVERAL_ANNOTATIONS = "These tasks have several annotations, of which one is read"


@dataclass
class Region:
    """A shape, with whatever was said about it."""

    value: dict[str, Any]
    target: str
    """The name of the image's tag or, in JSON-MIN and CSV, of the region's own tag."""
    page: int
    """The image's index, if the tag shows a list of images."""
    size: tuple[object, object]
    """The image's height and width, as stated."""
    choices: dict[str, str] = field(default_factory=dict)
    """The option that was chosen in each Choices or Taxonomy tag."""

    @property
    def label(self) -> str | None:
        """The region's first label, or None if its tool has no labels."""
        names = next((value for key, value in self.value.items() if key.endswith("labels")), None)
        if names is None:
            return None
        return str(names[0]) if isinstance(names, list) and names else str(names or "")


class LabellingTask(NamedTuple):
    """One or more images, and the regions of one annotation of them."""

    data: dict[str, Any]
    regions: list[Region] | None
    """None if nobody has annotated the task."""
    is_flat: bool
    """Whether it is from JSON-MIN or CSV, which do not say what image a region is on."""
    place: str
    origin: int
    number: int


class _Result(msgspec.Struct):
    value: dict[str, Any] = {}
    id: str | int | None = None
    from_name: str | None = None
    to_name: str | None = None
    item_index: int | None = None
    original_height: Any = None
    original_width: Any = None


class _Annotation(msgspec.Struct):
    result: list[_Result] = []
    was_cancelled: bool | None = None
    ground_truth: bool | None = None


class _FullTask(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] = []
    completions: list[_Annotation] = []  # Their name before version 1.


def read_tasks(path: Path, split: str, builder: Builder) -> list[LabellingTask]:
    """Return the tasks of an export. One that is malformed becomes a skipped record."""
    is_json = not is_table(path)
    prefix = f"{path}, task number" if is_json else f"{path}, line"
    origin = builder.add_origin(prefix)
    tasks = []
    seen = set()
    for number, raw in (
        _json_tasks(path) if is_json else named_rows(path, MAX_EXPORT_BYTES, ["id", "image", "annotation_id"])
    ):
        place = f"{prefix} {number}"
        try:
            data = typed(raw, dict) if is_json else _decode_cells(raw)
            task_id = data.get("id", number)
            is_flat = not isinstance(data.get("data"), dict)
            if is_flat:
                regions = _flat_regions(data, place, builder)
            else:
                full = typed(data, _FullTask)
                data = full.data
                regions = _full_regions(full, place, builder)
        except BAD_VALUE as error:
            builder.skip(Reason.MALFORMED, str(error), origin, number, None, split)
            continue
        # JSON-MIN and CSV repeat a task for each of its annotations.
        names = (
            value for value in data.values() if isinstance(value, str) and re.search(r"\.[a-zA-Z]", value)
        )
        key = str(task_id), data["image"] if isinstance(data.get("image"), str) else next(names, "")
        if regions is not None and key in seen:
            builder.warn(_SEVERAL_ANNOTATIONS, place)
            continue
        if regions is not None:
            seen.add(key)
        tasks.append(LabellingTask(data, regions, is_flat, place, origin, number))
    return tasks


def _json_tasks(path: Path) -> Iterator[tuple[int, Any]]:
    content = load_json(path, MAX_EXPORT_BYTES)
    return enumerate(content if isinstance(content, list) else [content], 1)


def _decode_cells(row: dict[str, str]) -> dict[str, Any]:
    """Return a row of the CSV as JSON-MIN has it. Lists of regions and of images are JSON in a cell."""
    return {key: json.loads(cell) if _JSON_CELL.search(cell) else cell for key, cell in row.items()}


def _flat_regions(task: dict[str, Any], place: str, builder: Builder) -> list[Region] | None:
    regions = [
        Region(value, key, 0, (value.get("original_height"), value.get("original_width")))
        for key, values in task.items()
        if isinstance(values, list)
        for value in values
        if isinstance(value, dict) and _GEOMETRY & value.keys()
    ]
    if not regions and task.get("annotationid") == "":
        return None
    # A template with separate tags for shapes and labels lists each region under both.
    if labelled := [region for region in regions if region.label]:
        return labelled
    if regions:
        builder.warn(
            "These tasks' regions have no labels. If their classes are choices, export as JSON", place
        )
    return regions


def _full_regions(task: _FullTask, place: str, builder: Builder) -> list[Region] | None:
    annotations = [one for one in task.annotations or task.completions if not one.was_cancelled]
    if not annotations:
        return None
    if len(annotations) > 1:
        builder.warn(_SEVERAL_ANNOTATIONS, place)
    results = next((one for one in annotations if one.ground_truth), annotations[-1]).result

    # A region's shape, label, text and choices may be separate results of one id.
    regions: dict[object, Region] = {}
    by_id: dict[object, Region] = {}
    for position, result in enumerate(results):
        if _GEOMETRY & result.value.keys():
            size = result.original_height, result.original_width
            region = Region({}, result.to_name or "", result.item_index or 0, size)
            corner = str(result.value.get("x")), str(result.value.get("y"))
            region = regions.setdefault((result.id or position, region.target, region.page, corner), region)
            region.value.update(result.value)
            by_id[result.id, region.target] = region
    for result in results:
        owner = by_id.get((result.id, result.to_name or "")) if result.id else None
        if owner and (chosen := _chosen_option(result.value)):
            owner.choices[result.from_name or ""] = chosen
    return list(regions.values())


def _chosen_option(value: dict[str, Any]) -> str:
    """Return the first option that was chosen. For a path through a taxonomy, return its last step."""
    options = value.get("choices") or value.get("taxonomy")
    first = options[0] if isinstance(options, list) else options
    return str((first[-1] if isinstance(first, list) and first else first) or "")
