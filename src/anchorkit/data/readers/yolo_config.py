"""A YOLO dataset's config: Ultralytics' data.yaml, darknet's obj.data, or a bare list of classes."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

from anchorkit.data.builder import Builder
from anchorkit.data.layout import SPLITS, canonical_split, examples, is_class_list, locate, suffix_of, walk
from anchorkit.data.readers.source import Source
from anchorkit.data.text import filled_lines
from anchorkit.errors import AnchorkitError
from anchorkit.files import YamlLoader, load_yaml, read_head, read_text
from anchorkit.limits import MAX_CLASSES, MAX_LABEL_BYTES

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")


@dataclass(frozen=True)
class Config:
    """What a config says about a dataset."""

    class_names: list[str]
    """Empty if nothing declares the classes."""
    path: Path | None = None
    entries: list[tuple[str, str]] = field(default_factory=list)
    """A split, and a folder of its images or a file that lists them, as written."""
    prefix: str = ""
    """What the entries are relative to, as written."""
    has_keypoints: bool = False
    keypoint_values: int = 0
    """How many values follow each box, according to kpt_shape."""
    ignored_labels: frozenset[int] = frozenset()
    """The classes that `ignore` lists. Their boxes are ignore regions, for every class."""
    folder: Path | None = None
    """The config's folder. It is kept when only a part of the dataset is read, for which `path` is None."""


class _TextLoader(YamlLoader):
    """Leaves every value as text, so that classes called no, null or 010 keep their names."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


def find_configs(source: Source) -> list[Path]:
    """Return the dataset configs nearest to the top of a folder."""
    configs = list(filter(_is_config, source.files(*CONFIG_SUFFIXES)))
    top = min((len(path.parts) for path in configs), default=0)
    configs = [path for path in configs if len(path.parts) == top]
    usual = [path for path in configs if path.name.lower() == "data.yaml"]
    return usual if len(usual) == 1 else configs


def read_config(files: list[Path], source: Source, builder: Builder) -> Config:
    """Read the config among `files`; without one, only look for the names of the classes."""
    configs = [path for path in files if suffix_of(path) in CONFIG_SUFFIXES]
    if len(configs) > 1:
        raise AnchorkitError(
            f"{source.path}: {examples(configs)} could each be the config. Give one of the files."
        )
    if configs:
        return _read(configs[0], builder)
    source.warn_of_unread(CONFIG_SUFFIXES, [], builder)
    return _nearby_classes(source, builder)


def _is_config(path: Path) -> bool:
    if suffix_of(path) not in CONFIG_SUFFIXES:
        return False
    head = read_head(path).decode("utf-8-sig", "replace").lower().replace("\r", "\n")
    keys = set(re.findall(r"""(?m)^["']?(\w+)["']?[ \t]*[:=]""", head))
    return "names" in keys or ("train" in keys and not keys.isdisjoint({"nc", "classes"}))


def _read(path: Path, builder: Builder) -> Config:
    builder.sources.append(path)
    if suffix_of(path) == ".data":
        pairs = (line.partition("=") for line in filled_lines(read_text(path)))
        content = {key: value.strip() for key, _, value in pairs}
    else:
        content = load_yaml(path, _TextLoader)
    items = content.items() if isinstance(content, dict) else ()
    settings = {str(key).strip().lower(): value for key, value in items if value not in ("", "null", "~")}
    entries = [
        (canonical_split(key), str(entry).strip())
        for key, value in settings.items()
        if key in SPLITS
        for entry in (value if isinstance(value, list) else [value])
    ]
    if not entries and "names" not in settings:
        raise AnchorkitError(
            f"{path}: has no train, val or names. Give the dataset's data.yaml, or its folder."
        )

    names = class_names_of(path, settings.get("names", []), builder)
    count = _class_number(path, settings.get("nc", settings.get("classes", len(names))))
    if names and count != len(names):
        builder.warn(
            "The number of names differs from the declared number of classes, and the names are used",
            f"{path} says {count}",
        )
    names = names or [str(label) for label in range(count)]
    shape = [int(side) for side in re.findall(r"[0-9]{1,9}", str(settings.get("kpt_shape", "")))]
    keypoint_values = shape[0] * shape[1] if len(shape) == 2 else 0
    ignored: object = settings.get("ignore", [])
    ignored_names = set(map(str, ignored if isinstance(ignored, list) else [ignored]))
    return Config(
        names,
        path,
        entries,
        prefix=str(settings.get("path", "")),
        has_keypoints="kpt_shape" in settings,
        keypoint_values=keypoint_values,
        ignored_labels=frozenset(label for label, name in enumerate(names) if name in ignored_names),
        folder=path.parent,
    )


def class_names_of(path: Path, names: object, builder: Builder) -> list[str]:
    """Return the class names that the config `path` gives as a list, a dict by label or a file's path."""
    if isinstance(names, str):
        if file := locate(PurePosixPath(names.replace("\\", "/")), path.parent, Path.is_file):
            return _read_class_list(file, builder)
        builder.warn(
            "The file of class names was not found, so classes go by number", f"{path} names {names}"
        )
        return []
    if isinstance(names, dict):
        by_label = {_class_number(path, key): name for key, name in names.items()}
        names = [by_label.get(label, str(label)) for label in range(max(by_label, default=-1) + 1)]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise AnchorkitError(f"{path}: names is not a list of names. Write it as names: [cat, dog].")
    return [name.strip() or str(label) for label, name in enumerate(names)]


def _class_number(path: Path, value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,9}(\.0*)?", str(value).strip()) or float(str(value)) > MAX_CLASSES:
        raise AnchorkitError(
            f"{path}: {value!r} is not a class number. Use 0 to the limit of {MAX_CLASSES:,}."
        )
    return int(float(str(value)))


def _read_class_list(path: Path, builder: Builder) -> list[str]:
    builder.sources.append(path)
    return filled_lines(read_text(path, MAX_LABEL_BYTES))


def _nearby_classes(source: Source, builder: Builder) -> Config:
    """Take the classes from lists in the folder, or from around it if it is one part of a dataset."""
    files = source.files(".txt", ".names", ".labels") if source.is_folder else []
    folder = source.path if source.is_folder else source.path.parent
    while not any(map(is_class_list, files)):
        files = list(walk(folder, depth=0))
        if configs := list(filter(_is_config, files)):
            config = _read(configs[0], builder)
            return replace(config, path=None, entries=[], prefix="")
        if canonical_split(folder.resolve().name) not in (*SPLITS, "images", "labels"):
            break
        folder = folder.resolve().parent
    lists = {path: _read_class_list(path, builder) for path in files if is_class_list(path)}
    longest = max(lists.values(), key=len, default=[])
    if any(names != longest[: len(names)] for names in lists.values()):
        raise AnchorkitError(f"{examples(lists)}: these lists of classes disagree. Keep the right one.")
    return Config(longest)
