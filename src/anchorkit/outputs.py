"""The one rule for what a command may write: it replaces only files that anchorkit wrote, and never an input.

- A file that the user names, such as `--out` or `--report`, goes through `check_outputs` and `write_output`.
- A folder that a command fills, and may fill again, is an `OutputFolder`.
- A folder that is written whole or not at all comes from `new_folder`.
"""

import filecmp
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from anchorkit.errors import AnchorkitError
from anchorkit.files import (
    DRAFTS,
    StrPath,
    check_output,
    draft_of,
    files_read,
    new_draft,
    read_head,
    unwritable,
    write_atomically,
)

CHECKPOINT_SIGNATURE = b"written by anchorkit"
"""The zip comment of a .pt that can be made again. One that holds the result of a training never has it."""

# How each kind of file that a user can name shows that anchorkit wrote it, within its first or last 64 KiB.
_SIGNATURES_AT_START = re.compile(
    rb"(?m:^anchorkit_recipe:)"  # a recipe file
    rb"|\A# [^\n]*written by anchorkit"  # a framework's config
    rb"|\A\xef\xbb\xbf(recipe,)?image,location,"  # a table of boxes
)
_SIGNATURES_AT_END = re.compile(
    rb"<footer>\s*anchorkit \d"  # a report
    rb"|\n\x06resize\x12"  # an ONNX model's metadata
    rb"|\x00" + CHECKPOINT_SIGNATURE + rb"\Z"
)
_SIGNATURE_BYTES = 2**16

# Each of these changes what a run folder holds, even where the run does not have that file yet.
_RUN_FILES = re.compile(
    r"(run|network|images)\.json|recipe\.yaml|(metrics|assignment)\.csv|.*\.safetensors"
    r"|training\.png|(batch|validation)\.jpg",
    re.IGNORECASE,
)

_JOURNAL = ".anchorkit-files"


def check_outputs(
    outputs: Iterable[StrPath | None], inputs: Iterable[StrPath] = (), originals: Sequence[Path] = ()
) -> None:
    """Refuse the outputs that a command may not write. Call this before the work, so that none is lost.

    An output is refused if it is one of `inputs` or a file that the command has read, a file of a run folder,
    an existing file that anchorkit did not write, trained weights, or another of the outputs. A mere copy of
    one of the `originals` may be replaced, since nothing is lost.
    """
    inputs = list(inputs)
    seen = set()
    for path in filter(None, outputs):
        _protect(path, inputs)
        target = Path(path).resolve()
        if target.exists() and not _is_replaceable(target, originals):
            reason = "may hold trained weights" if target.suffix == ".pt" else "anchorkit did not write it"
            raise AnchorkitError(f"{path}: exists, and {reason}. Choose another name, or remove the file.")
        if target in seen:
            raise AnchorkitError(f"{path}: is named for two outputs. Give each its own file.")
        seen.add(target)


def write_output(path: StrPath, data: str | bytes, *, inputs: Iterable[StrPath] = ()) -> None:
    """Write a file that the user named, unless it is an input or a file of a run folder."""
    _protect(path, inputs)
    write_atomically(path, data)


def _protect(path: StrPath, inputs: Iterable[StrPath]) -> None:
    check_output(path, [*inputs, *files_read()])
    target = Path(path).resolve()
    if _RUN_FILES.fullmatch(target.name) and b'"anchorkit_run"' in read_head(target.with_name("run.json")):
        raise AnchorkitError(f"{path}: belongs to the run in that folder. Choose another name or place.")


def _is_replaceable(path: Path, originals: Sequence[Path]) -> bool:
    if not path.stat().st_size or _is_signed(path):
        return True
    if any(path.samefile(original) for original in originals):
        return False
    return any(filecmp.cmp(path, original, shallow=False) for original in originals)


def _is_signed(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        start = file.read(_SIGNATURE_BYTES)
        file.seek(max(path.stat().st_size - _SIGNATURE_BYTES, 0))
        return bool(_SIGNATURES_AT_START.search(start) or _SIGNATURES_AT_END.search(file.read()))
    return False


class OutputFolder:
    """A folder that one command fills, and that the same command may fill again.

    A hidden journal lists each file's name and digest before the file appears. So a file is replaced only if
    it still holds what the command wrote, however an earlier attempt ended.

    Args:
        path: a new or empty folder, or one that this command has written to before.
        command: the command's name. One command's folder is foreign to another.
    """

    def __init__(self, path: StrPath, command: str) -> None:
        self.path = Path(path)
        self._command = command
        self._journal = self.path / _JOURNAL
        self._written = {(name, digest) for by, name, digest in _entries(self._journal) if by == command}
        check_output(self._journal)

    def require_own(self) -> None:
        """Refuse a folder that holds files, unless this command has written to it before."""
        # An attempt that was interrupted early may have left empty folders and hidden drafts.
        if not self._written and any(not entry.is_dir() for entry in self.path.rglob("[!.]*")):
            raise AnchorkitError(
                f"{self.path}: holds files that {self._command} did not write. Choose a new or empty folder."
            )

    def check(self, names: Iterable[StrPath], inputs: Iterable[Path] = ()) -> None:
        """Refuse any name, relative to the folder, whose file is an input or is not this command's own."""
        sources = {source.resolve() for source in inputs}
        for name in names:
            path = self.path / name
            _protect(path, [path] if path.resolve() in sources else [])
            if path.exists() and (Path(name).as_posix(), _digest(path)) not in self._written:
                raise AnchorkitError(
                    f"{path}: is not the file that {self._command} wrote there. Move it, or write elsewhere."
                )

    def write(self, name: StrPath, data: str | bytes) -> None:
        """Write one file whole, with text as UTF-8. A file that already holds this data is left alone."""
        content = data.encode(errors="backslashreplace") if isinstance(data, str) else data
        path = self.path / name
        if path.is_file() and _digest(path) == hashlib.sha256(content).hexdigest():
            return
        with self.open(name) as file:
            file.write(content)

    @contextmanager
    def open(self, name: StrPath) -> Iterator[BinaryIO]:
        """Yield a file to fill, which appears under `name` once it is whole."""
        self.check([name])
        with draft_of(self.path / name) as file:
            yield file
            file.flush()
            entry = Path(name).as_posix(), _digest(Path(file.name))
            _append(self._journal, [(self._command, *entry)])
            self._written.add(entry)


def check_new_folder(path: Path) -> None:
    """Refuse a path that holds anything, other than what an interrupted `new_folder` left there."""
    for draft in path.glob(DRAFTS):
        _take_back(draft)
    if path.exists() and (not path.is_dir() or any(not entry.match(DRAFTS) for entry in path.iterdir())):
        raise AnchorkitError(f"{path}: exists, and is not an empty folder. Give a new one.")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a draft folder to fill. Once whole, its content moves to `path`, which must be new or empty."""
    check_new_folder(path)
    is_new = not path.exists()
    draft = new_draft(path)
    try:
        draft.mkdir(parents=True)
        yield draft
        entries = list(draft.iterdir())
        for entry in entries:
            if (path / entry.name).exists():
                raise AnchorkitError(f"{path / entry.name}: appeared meanwhile. Give a new folder.")
        files = [file for file in draft.rglob("*") if file.is_file()]
        _append(draft / _JOURNAL, [("", file.relative_to(draft).as_posix(), _stamp(file)) for file in files])
        for entry in entries:
            entry.rename(path / entry.name)
        (draft / _JOURNAL).unlink()
    except OSError as error:
        raise unwritable(path, f"{error.strerror}: {Path(error.filename or path).name}") from None
    finally:
        _take_back(draft)
        shutil.rmtree(draft, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                path.rmdir()  # It goes only if it is empty.


def _take_back(draft: Path) -> None:
    """Remove the unchanged files that had left a draft when it was interrupted, and their empty folders."""
    for _, name, stamp in _entries(draft / _JOURNAL):
        file = draft.parent / name
        with suppress(OSError):
            if file.resolve().is_relative_to(draft.parent.resolve()) and _stamp(file) == stamp:
                file.unlink()
                for folder in Path(name).parents[:-1]:
                    (draft.parent / folder).rmdir()


def _append(journal: Path, entries: Iterable[tuple[str, str, str]]) -> None:
    with journal.open("a", encoding="ascii") as file:
        # The line break comes first, so that a line that was cut short cannot spoil the next one.
        file.writelines(f"\n{json.dumps(entry)}" for entry in entries)


def _entries(journal: Path) -> Iterator[tuple[str, str, str]]:
    with suppress(OSError), journal.open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError):
                command, name, digest = map(str, json.loads(line))
                yield command, name, digest


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamp(path: Path) -> str:
    status = os.lstat(path)
    return f"{status.st_size} {status.st_mtime_ns}"
