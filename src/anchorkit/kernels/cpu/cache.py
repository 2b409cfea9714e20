"""Wraps Numba's cache on disk, so that any failure of it only costs a compilation."""

import contextlib
import pickle
import zlib
from typing import Any

from numba.core import serialize
from numba.core.caching import FunctionCache, IndexDataCacheFile


class ExpendableCache(FunctionCache):
    """A function cache that treats a damaged entry as missing, and ignores a failed write."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file.__class__ = _ChecksummedFiles

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Damaged bytes can unpickle to any error.
            with contextlib.suppress(OSError):
                self.flush()  # Otherwise saving would fail on the same index.
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, compiled)


class _ChecksummedFiles(IndexDataCacheFile):
    """Stores a checksum with the machine code, since damaged code would crash the process.

    The sum covers the key and the source's stamp too. Numba writes the index first, so if the disk then
    fills, the index names a file that holds another kernel.
    """

    def save(self, key: Any, data: Any) -> None:
        packed = serialize.dumps(data)
        super().save(key, (self._checksum(key, packed), packed))

    def load(self, key: Any) -> Any:
        checksum, packed = super().load(key) or (None, b"")
        return pickle.loads(packed) if checksum == self._checksum(key, packed) else None

    def _checksum(self, key: Any, packed: bytes) -> int:
        return zlib.crc32(packed, zlib.crc32(repr((key, self._source_stamp)).encode()))
