"""The reader of MOTChallenge's gt/gt.txt, which has rows of frame,track,x,y,w,h,active,class,visibility."""

import os
import re
from functools import partial
from itertools import islice
from pathlib import Path

from anchorkit.data.builder import Builder
from anchorkit.data.images import IMAGE_SUFFIXES
from anchorkit.data.layout import spelt_as_on_disk, split_of, walk
from anchorkit.data.readers.records import Record, UnusableRecord, add_record
from anchorkit.data.readers.source import Source, check_frame_count
from anchorkit.data.screen import Reason
from anchorkit.data.shapes import from_xywh
from anchorkit.data.text import file_lines, filled_lines, is_number, lines, number, split_row
from anchorkit.files import read_head, read_text
from anchorkit.limits import MAX_DATASET_BYTES, MAX_LABEL_BYTES

SUFFIXES = (".txt",)

_CLASSES = (  # Numbered from 1.
    "pedestrian",
    "person on vehicle",
    "car",
    "bicycle",
    "motorbike",
    "non motorized vehicle",
    "static person",
    "distractor",
    "occluder",
    "occluder on the ground",
    "occluder full",
    "reflection",
    "crowd",
)
# The benchmark neither rewards nor penalises a pedestrian that is detected on one of these.
_DISTRACTORS = {"person on vehicle", "static person", "distractor", "reflection", "crowd"}
_WHOLE = re.compile(r"-?[0-9]+(\.0*)?")
_DETECTOR = re.compile(r"-(DPM|FRCNN|SDP)$")  # MOT17 has a copy of each sequence for each of these.


def find(source: Source) -> list[Path]:
    """Return each sequence's gt.txt, and then the other text files of its gt and det folders.

    Those others are not read. They are returned so that no other reader takes them for labels.
    """
    texts = source.files(*SUFFIXES)
    files = [path for path in texts if path.name.lower() == "gt.txt" and _has_rows(path)]
    others = [
        path for path in texts if path.parent.name.lower() in ("gt", "det") and path.name.lower() != "gt.txt"
    ]
    return files + others if files else []


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add every frame of each sequence, with its boxes. Corners are taken as written."""
    sequences: dict[str, Path] = {}
    for path in [path for path in files if path.name.lower() == "gt.txt"] or files:
        if sequences.setdefault(_DETECTOR.sub("", str(_sequence_folder(path))), path) != path:
            builder.warn("These sequences are copies of another, and are left out", _sequence_folder(path))
    has_own_classes = [_read_sequence(path, source, builder) for path in sequences.values()]
    if not any(has_own_classes):
        builder.sort_classes()


def _sequence_folder(path: Path) -> Path:
    return path.parent.parent if path.parent.name.lower() == "gt" else path.parent


def _has_rows(path: Path) -> bool:
    head = read_head(path).decode("utf-8-sig", "replace")
    rows = [row for line in islice(lines(head), 20) if (row := split_row(line))]
    fitting = [row for row in rows if len(row) >= 6 and all(map(is_number, row)) and _WHOLE.fullmatch(row[1])]
    return 2 * len(fitting) > len(rows)


def _read_sequence(path: Path, source: Source, builder: Builder) -> bool:
    """Add one sequence, and return whether it has a labels.txt of its own classes, as CVAT writes."""
    builder.sources.append(path)
    folder = _sequence_folder(path)
    own_classes = _side_file(path.with_name("labels.txt"), builder)
    for name in own_classes:
        builder.label_of(name)
    pairs = (line.partition("=") for line in _side_file(folder / "seqinfo.ini", builder))
    info = {key.strip().lower(): value.strip() for key, _, value in pairs}
    image_folder = source.images or spelt_as_on_disk(folder / info.get("imdir", "img1"))
    files = _frame_files(image_folder)
    split = split_of(folder, source.root) or split_of(folder.parent, folder.parent)

    def add_frame(frame: int) -> int:
        file = files.get(frame)
        name = file.name if file else f"{frame:06}{info.get('imext', '.jpg')}"
        name = f"{folder.name}/{image_folder.name}/{name}"
        return builder.add_image(name, info.get("imheight"), info.get("imwidth"), file, split)

    stated_length = info.get("seqlength", "")
    length = int(stated_length) if stated_length.isdecimal() and len(stated_length) < 19 else 0
    check_frame_count(folder / "seqinfo.ini", len(builder.images) + length)
    images = {frame: add_frame(frame) for frame in sorted(files) or range(1, length + 1)}

    origin = builder.add_origin(f"{path}, line")
    parse = partial(_parse, own_classes)
    for line, text in enumerate(file_lines(path, MAX_DATASET_BYTES), 1):
        if not (fields := split_row(text)):
            continue
        frame = float(fields[0]) if is_number(fields[0]) and "," not in fields[0] else 0.0
        if not frame.is_integer() or frame < 1:
            problem = f"frame {fields[0]!r}, where frames count from 1"
            builder.skip(Reason.MALFORMED, problem, origin, line, None, split)
            if fields[0] == "0":
                builder.warn("These files have a frame 0, so their boxes may all be one frame early", path)
            continue
        if int(frame) not in images:
            images[int(frame)] = add_frame(int(frame))
        add_record(builder, parse, fields, images[int(frame)], origin, line)
    return bool(own_classes)


def _side_file(path: Path, builder: Builder) -> list[str]:
    """Return the lines of a file that a sequence may lack."""
    path = spelt_as_on_disk(path)
    if not path.is_file():
        return []
    builder.sources.append(path)
    return filled_lines(read_text(path, MAX_LABEL_BYTES))


def _frame_files(folder: Path) -> dict[int, Path]:
    """Return each frame's file: by the number that names it, or else in order of name."""
    if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises for an overlong name)
        return {}
    files = [path for path in walk(folder, depth=0) if path.suffix.lower() in IMAGE_SUFFIXES]
    if all(path.stem.isdecimal() and int(path.stem) > 0 for path in files):
        return {int(path.stem): path for path in files}
    return dict(enumerate(files, 1))


def _parse(own_classes: list[str], fields: list[str]) -> Record:
    if len(fields) < 6:
        raise ValueError(f"{len(fields)} values, where MOT has at least a frame, a track and a box")
    track, x, y, width, height, *rest = map(number, fields[1:9])
    confidence = rest[0] if rest else 1
    if track == -1 and confidence not in (-1, 0, 1):
        raise UnusableRecord(Reason.PREDICTION, f"no track, and score {confidence:g}")
    # The ten columns of MOT15 end in world coordinates, and have no class.
    has_class = len(rest) > 1 and rest[1] != -1 and (len(fields) != 10 or own_classes)
    class_id = rest[1] if has_class else 1
    classes = own_classes or _CLASSES
    if not (float(class_id).is_integer() and 1 <= class_id <= len(classes)):
        raise UnusableRecord(Reason.UNKNOWN_CLASS, f"class {class_id:g}")
    name = classes[int(class_id) - 1]
    if confidence == 0 and name in _DISTRACTORS and not own_classes:
        name = "pedestrian"
    return Record(name, from_xywh(x, y, width, height), ignore=confidence == 0)
