"""The reader of DOTA: rows of four corners, a class and a difficulty."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from anchorkit.data.builder import Builder
from anchorkit.data.layout import is_about_dataset, suffix_of
from anchorkit.data.readers.label_files import find_label_files, read_label_files
from anchorkit.data.readers.records import Record
from anchorkit.data.readers.side_tables import stated_sizes
from anchorkit.data.readers.source import Source
from anchorkit.data.readers.yolo_config import CONFIG_SUFFIXES, find_configs, read_config
from anchorkit.data.readers.yolo_layout import has_label_rows
from anchorkit.data.shapes import around
from anchorkit.data.text import is_number, number

SUFFIXES = (".txt",)

_HEADING = re.compile(r"(?i)\W*(imagesource|gsd|acquisition ?dates?)\W")
_DIFFICULT = 1
CUT_BY_TILING = 2
"""The difficulty that the development kit gives an object when a tile holds little of it."""


def find(source: Source) -> list[Path]:
    """Return the text files of the folders that have DOTA's rows, and the data.yaml that goes with them.

    Roboflow's oriented export for YOLOv5 is a data.yaml, with such files in folders called labelTxt.
    """
    is_config = not source.is_folder and source.path in find_configs(source)
    folder = source
    if is_config:
        if not any(any(source.path.parent.glob(f"{part}[lL]abel[tT]xt")) for part in ("", "*/")):
            return []
        folder = Source(source.path.parent, None, None)
    files = find_label_files(folder, _is_row)
    # In a folder of that name, files may all be empty, and classes may be numbers.
    named = [
        path for path in folder.files(*SUFFIXES) if _is_in_label_txt(path) and not is_about_dataset(path)
    ]
    if named and (files or not set(named).isdisjoint(find_label_files(folder, lambda row: len(row) == 10))):
        files = sorted({*files, *named})
    has_yolo_labels = bool(files) and any(map(has_label_rows, set(folder.files(*SUFFIXES)) - set(files)))
    if files and not has_yolo_labels and all(map(_is_in_label_txt, files)):
        return files + find_configs(source)[:1]
    return [] if is_config else files


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add each file's image, and the box of each row's four corners."""
    configs = [path for path in files if suffix_of(path) in CONFIG_SUFFIXES]
    declared = read_config(configs, source, builder).class_names if configs else []
    for name in declared:
        builder.label_of(name)
    parse = partial(_parse, dict(zip(class_words(declared), declared, strict=True)))
    sizes = stated_sizes(configs[0].parent if configs else None, builder)
    labels = _without_upright_copies([path for path in files if path not in configs])
    read_label_files(labels, source, builder, parse, _HEADING, sizes)
    if not declared:
        builder.sort_classes()


def class_words(names: Sequence[str]) -> list[str]:
    """Return a distinct word for each class, since DOTA's values are separated by spaces."""
    words = []
    taken = set(names)
    for name in names:
        word = re.sub(r'[\s,;#"]+', "-", name)
        if not word or is_number(word):
            word = f"class-{word}"
        while word != name and word in taken:
            word += "-"
        taken.add(word)
        words.append(word)
    return words


def _without_upright_copies(files: list[Path]) -> list[Path]:
    """Leave out DOTA-v1.5_train_hbb and the like, which hold the enclosing boxes of the same labels."""
    copies = {f"{path.parent}_hbb" for path in files}
    return [path for path in files if str(path.parent) not in copies]


def _is_in_label_txt(path: Path) -> bool:
    return path.parent.name.lower() == "labeltxt"


def _is_row(fields: list[str]) -> bool:
    return len(fields) in (9, 10) and all(map(is_number, fields[:8])) and not is_number(fields[8])


def _parse(names_of_words: dict[str, str], fields: list[str]) -> Record:
    if len(fields) < 9:
        raise ValueError(f"{len(fields)} values, where DOTA has 8 coordinates, a class and a difficulty")
    words = fields[8:]
    difficulty = number(words.pop()) if len(words) > 1 and is_number(words[-1]) else 0
    if len(words) > 1 and is_number(words[0]):
        raise ValueError("more than 8 coordinates")
    corners = [number(field) for field in fields[:8]]
    name = " ".join(words)
    return Record(
        names_of_words.get(name, name),
        around(corners),
        ignore=difficulty == CUT_BY_TILING,
        difficult=difficulty == _DIFFICULT,
        oriented=corners,
    )
