"""Follows the files that a config inherits from, within limits."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anchorkit.errors import AnchorkitError
from anchorkit.files import read_text
from anchorkit.limits import MAX_BASE_DEPTH, MAX_BASE_FILES, MAX_CONFIG_BYTES


class Bases:
    """Walks over one config's ancestors. A file counts towards the limits each time it is named."""

    def __init__(self, key: str, root: Path) -> None:
        self._key = key
        self._chain = [root.resolve()]
        self._files = 0
        self._characters = 0

    def of(self, child: Path, names: Any) -> Iterator[Path]:
        """Yield the files that `child` names. Read each, with its own bases, before taking the next."""
        if names is None:
            return
        listed = names if isinstance(names, list | tuple) else [names]
        for name in listed:
            if not isinstance(name, str):
                raise AnchorkitError(f"{child}: {self._key} must be a file's path, or a list of paths.")
            where = f"{child}: {self._key} names {name!r}"
            base = child.parent / os.path.expanduser(name)  # noqa: PTH111 - Path's raises on an unknown user.
            if "://" in name or "::" in name:
                raise AnchorkitError(f"{where}, which is not a local path. Give the path of a copy of it.")
            if not os.path.isfile(base):  # noqa: PTH113 - Path.is_file raises on a name that is too long.
                raise AnchorkitError(f"{where}, which is not a file. The path is relative to this file.")
            if base.resolve() in self._chain:
                raise AnchorkitError(f"{where}, which leads back to this file. Break the cycle.")
            self._files += 1
            self._characters += len(read_text(base))
            for used, limit, unit in (
                (len(self._chain), MAX_BASE_DEPTH, "generations of bases"),
                (self._files, MAX_BASE_FILES, "base files"),
                (self._characters, MAX_CONFIG_BYTES, "characters in all bases"),
            ):
                if used > limit:
                    raise AnchorkitError(f"{where}, past the limit of {limit:,} {unit}. Merge some of them.")
            self._chain.append(base.resolve())
            yield base
            self._chain.pop()
