"""Reading files within limits, and writing them whole or not at all."""

import functools
import gzip
import hashlib
import io
import os
import re
import secrets
import shutil
import stat
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from anchorkit.errors import AnchorkitError
from anchorkit.limits import MAX_CONFIG_BYTES, MAX_GZIP_RATIO, MAX_YAML_DEPTH, MAX_YAML_NODES

StrPath = str | os.PathLike[str]

DRAFTS = ".anchorkit-*.tmp"
"""The names of files and folders that are still being written."""

_CHUNK_BYTES = 2**20
_ABANDONED_SECONDS = 600
_RATIO_EXEMPT_BYTES = 32 * 2**20  # A small file does no harm, however well it packs.

_files_read: ContextVar[set[Path] | None] = ContextVar("files_read", default=None)


@contextmanager
def recording_reads() -> Iterator[None]:
    """Record the files that a command reads, so that none of its outputs can replace one."""
    token = _files_read.set(set())
    try:
        yield
    finally:
        _files_read.reset(token)


def files_read() -> set[Path]:
    """Return the configs and other small files that the current command has read."""
    return _files_read.get() or set()


def read_bytes(path: StrPath, limit: int) -> bytes:
    """Return a file's content, unpacked if it is gzipped. `limit` caps both sizes, in bytes."""
    try:
        with Path(path).open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size > limit:
                raise _too_large(path, limit)
            packed = file.peek(2).startswith(b"\x1f\x8b")
            if stat.S_ISREG(status.st_mode) and not packed:
                file.raw.seek(0, os.SEEK_SET)  # Bypassing the buffer saves a copy of the whole file.
                return file.raw.read()
            stream = gzip.GzipFile(fileobj=file) if packed else file
            content = io.BytesIO()
            while content.write(stream.read(_CHUNK_BYTES)):
                if content.tell() > limit:
                    raise _too_large(path, limit)
                if content.tell() > _RATIO_EXEMPT_BYTES and content.tell() > MAX_GZIP_RATIO * file.tell():
                    raise AnchorkitError(
                        f"{path}: unpacks to over {MAX_GZIP_RATIO} times its size, which is the limit. "
                        "If the file is sound, unpack it first."
                    )
            return content.getvalue()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise AnchorkitError(f"{path}: the gzip data is damaged ({error}). Copy the file again.") from None
    except OSError as error:
        raise AnchorkitError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None


def read_head(path: Path) -> bytes:
    """Return a file's first 64 KiB, unpacked, to recognise it by; or nothing, if it cannot be read."""
    with suppress(OSError, EOFError, zlib.error):
        if path.is_file():
            with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
                return file.read(2**16)
    return b""


def file_digest(path: Path | None) -> str:
    """Return a short digest of a file's bytes, or "" if it cannot be read. Run folders store these."""
    try:
        if path is None or not path.is_file():
            return ""
        status = path.stat()
        return _read_digest(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ino)
    except OSError:
        return ""


@functools.lru_cache(2**18)
def _read_digest(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _too_large(path: StrPath, limit: int) -> AnchorkitError:
    return AnchorkitError(
        f"{path}: holds more than the limit of {limit / 2**20:g} MiB. Check the path, or split the file."
    )


def read_text(path: StrPath, limit: int = MAX_CONFIG_BYTES) -> str:
    """Return a UTF-8 file's text, without its BOM."""
    # Label files are too many to record, and no output can be taken for one.
    if limit <= MAX_CONFIG_BYTES and (recorded := _files_read.get()) is not None:
        recorded.add(Path(path))
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise AnchorkitError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None


class YamlLoader(yaml.composer.Composer, yaml.CSafeLoader):
    """A safe loader that bounds nesting and aliases, refuses repeated keys and has YAML 1.2's numbers.

    So 1e-3 is a float, 0100 is a hundred and not octal, and 1:2 is text and not base 60.

    libyaml parses, for speed, and the composer is Python's, so that it can count.
    To accept another tag, subclass it and call `add_constructor` on the subclass.
    """

    def __init__(self, stream: str) -> None:
        yaml.CSafeLoader.__init__(self, stream)
        yaml.composer.Composer.__init__(self)
        self._depth = 0
        self._nodes = 0
        self._expanded_sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        event = self.peek_event()
        nodes_before = self._nodes
        if self._depth >= MAX_YAML_DEPTH:
            raise _refusal(f"nested deeper than the limit of {MAX_YAML_DEPTH} levels", event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            # An alias inside its own anchor has no size yet, and would expand for ever.
            self._nodes += self._expanded_sizes.get(node, MAX_YAML_NODES)
        else:
            self._nodes += 1
            self._expanded_sizes[node] = self._nodes - nodes_before
        if self._nodes > MAX_YAML_NODES:
            raise _refusal(f"over the limit of {MAX_YAML_NODES:,} values, with aliases expanded", event)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise _refusal(f"the key {key.value!r} is given twice", key)
                seen.add(key.value)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except AnchorkitError:
            raise
        except (ValueError, LookupError, AttributeError, OverflowError):  # As for 2024-13-45 or !!int x.
            raise _refusal(f"not a valid {node.tag.rpartition(':')[2]}", node) from None

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        if ":" in node.value:
            return node.value
        return int(node.value) if node.value.lstrip("+-").isdecimal() else self.construct_yaml_int(node)

    def construct_float(self, node: yaml.ScalarNode) -> float | str:
        return node.value if ":" in node.value else self.construct_yaml_float(node)


YamlLoader.add_constructor("tag:yaml.org,2002:int", YamlLoader.construct_integer)
YamlLoader.add_constructor("tag:yaml.org,2002:float", YamlLoader.construct_float)
YamlLoader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"[-+]?[0-9]+$"), list("-+0"))
YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def _refusal(problem: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)


def load_yaml(path: StrPath, loader: type[YamlLoader] = YamlLoader) -> Any:
    """Return the plain data in a YAML file."""
    text = read_text(path)
    try:
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise AnchorkitError(f"{path}, line {line}: {problem}. Correct the YAML there.") from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise AnchorkitError(f"{path}, line {line}: holds a control character. Remove it.") from None


def check_output(path: StrPath, inputs: Iterable[StrPath] = ()) -> None:
    """Refuse a path that is one of `inputs`, under any name, or where no file can be written."""
    target = Path(os.path.realpath(path))
    try:
        if target.is_dir():
            raise AnchorkitError(f"{path}: is a folder. Give a file name.")
        if target.exists():
            for source in inputs:
                with suppress(OSError):
                    if target.samefile(source):
                        raise AnchorkitError(f"{path}: is also an input. Choose another name for the output.")
            if not target.is_file():
                raise AnchorkitError(f"{path}: is not an ordinary file. Give a file name.")
        folder = next(parent for parent in target.parents if parent.exists())
    except OSError as error:
        raise unwritable(path, error.strerror) from None
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise unwritable(path, f"{folder} is not a writable folder")


def write_atomically(path: StrPath, data: str | bytes, *, inputs: Iterable[StrPath] = ()) -> None:
    """Write `data` (text as UTF-8), so that `path` holds either all of it or what it held before."""
    check_output(path, inputs)
    with draft_of(path) as file:
        file.write(data.encode(errors="backslashreplace") if isinstance(data, str) else data)


@contextmanager
def draft_of(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a file to fill. Once whole, it takes the place of `path`."""
    target = Path(os.path.realpath(path))
    draft = new_draft(target.parent)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise unwritable(path, error.strerror) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def remove_drafts(folder: Path, idle_seconds: float = 0) -> None:
    """Remove the drafts that killed processes left, if nothing has been written to them for this long."""
    with suppress(OSError):
        for draft in folder.glob(DRAFTS):
            if all(time.time() - path.stat().st_mtime >= idle_seconds for path in [draft, *draft.rglob("*")]):
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def new_draft(folder: Path) -> Path:
    """Return an unused name for a draft in `folder`."""
    _tidy_once(folder)
    return folder / DRAFTS.replace("*", secrets.token_hex(8))


@functools.cache
def _tidy_once(folder: Path) -> None:
    remove_drafts(folder, _ABANDONED_SECONDS)


def unwritable(path: StrPath, cause: str | None) -> AnchorkitError:
    """Return the error for an output that the system will not let us write."""
    return AnchorkitError(f"{path}: cannot be written ({cause}). Choose another place.")
