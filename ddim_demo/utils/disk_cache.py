"""A persistent cache of results that are slow to compute. It is safe to delete at any time."""

import hashlib
import logging
import os
from contextlib import suppress
from functools import cache
from itertools import accumulate
from pathlib import Path

from platformdirs import user_cache_path

from ddim_demo.utils.atomic_write import write_atomically

log = logging.getLogger(__name__)

DIGEST_BYTES = 32
# Eviction lists every entry, so it is repeated only after this fraction of the capacity is written.
EVICTION_INTERVAL = 0.02
PACKAGE_DIRECTORY = Path(__file__).parents[1]


class DiskCache:
    """A size-limited LRU cache of bytes, with one checksummed file for each key.

    Args:
        name: The subdirectory of the user's ddim-demo cache directory.
        megabytes: The capacity. The latest entry is retained even if it exceeds this.
    """

    def __init__(self, name: str, megabytes: float) -> None:
        self._directory = user_cache_path("ddim-demo") / name
        self._max_bytes = 1e6 * megabytes
        self._bytes_until_eviction = 0.0

    def read(self, key: str) -> bytes | None:
        """Return the content stored under `key`, or None if it is missing or corrupt."""
        entry_path = self._get_entry_path(key)
        try:
            with entry_path.open("rb") as file:
                digest, content = file.read(DIGEST_BYTES), file.read()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(entry_path)  # The modification time is the eviction order.
        return content if digest == hashlib.sha256(content).digest() else None

    def write(self, key: str, content: bytes) -> None:
        """Store `content` under `key` and evict old entries. A failed write is only logged."""
        entry_path = self._get_entry_path(key)
        try:
            write_atomically(entry_path, hashlib.sha256(content).digest() + content)
        except OSError as error:
            log.warning("Caching failed, so the next launch will recompute this result. %s", error)
        self._bytes_until_eviction -= len(content)
        if self._bytes_until_eviction <= 0:
            self._bytes_until_eviction = EVICTION_INTERVAL * self._max_bytes
            self._evict_entries(entry_path)

    def _evict_entries(self, latest_path: Path) -> None:
        with suppress(OSError):  # Another process may be evicting the same files.
            newest_first = sorted(self._directory.iterdir(), key=lambda path: -path.stat().st_mtime)
            cumulative_sizes = accumulate(path.stat().st_size for path in newest_first)
            for path, cumulative_size in zip(newest_first, cumulative_sizes, strict=True):
                if cumulative_size > self._max_bytes and path != latest_path:
                    path.unlink()

    def _get_entry_path(self, key: str) -> Path:
        return self._directory / hashlib.sha256(key.encode()).hexdigest()[:24]


def hash_sources(*patterns: str) -> str:
    """Return the SHA-256 of the package's files that match the glob `patterns`.

    Raises:
        FileNotFoundError: If a pattern matches no file, since the digest would omit moved code.
    """
    sources: list[Path] = []
    for pattern in patterns:
        matches = list(PACKAGE_DIRECTORY.glob(pattern))
        if not matches:
            raise FileNotFoundError(f"pattern {pattern!r} matches no file in {PACKAGE_DIRECTORY}")
        sources += matches
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()


@cache
def hash_package() -> str:
    """Return the digest of all of the package's Python source, for a cache key."""
    return hash_sources("**/*.py")
