"""An in-memory cache with timed expiry, for data that may include a client's uploaded image."""

import threading
import time
from collections.abc import Callable, Hashable
from weakref import ref

from cachetools import TTLCache

EXPIRY_CHECKS_PER_TTL = 60


class ThreadSafeTTLCache[Value]:
    """A size-limited, thread-safe cache whose expired entries a background thread removes.

    A plain `TTLCache` frees expired entries only when it is accessed.

    Args:
        max_size: The capacity, in the unit of `get_size`.
        ttl_seconds: The time from `put` until an entry expires.
        get_size: Returns the size of a value.
    """

    def __init__(self, max_size: int, ttl_seconds: float, get_size: Callable[[Value], int]) -> None:
        self._entries: TTLCache[Hashable, Value] = TTLCache(
            max_size, ttl_seconds, getsizeof=get_size
        )
        self._lock = threading.Lock()
        interval_seconds = ttl_seconds / EXPIRY_CHECKS_PER_TTL
        threading.Thread(
            target=_run_expiry_loop, args=(ref(self), interval_seconds), daemon=True
        ).start()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            return self._entries.get(key)

    def put(self, key: Hashable, value: Value) -> None:
        """Store `value` and reset its TTL. A value larger than `max_size` is not stored."""
        with self._lock:
            if self._entries.getsizeof(value) <= self._entries.maxsize:
                self._entries[key] = value

    def remove(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def list_items(self) -> list[tuple[Hashable, Value]]:
        """Return the unexpired entries, in the order in which they expire."""
        with self._lock, self._entries.timer:  # The timer is frozen, so none expires meanwhile.
            return list(self._entries.items())

    def expire(self) -> None:
        """Remove the expired entries."""
        with self._lock:
            self._entries.expire()


def _run_expiry_loop[Value](
    cache_ref: Callable[[], ThreadSafeTTLCache[Value] | None], interval_seconds: float
) -> None:
    """Remove expired entries periodically, until the cache is garbage collected."""
    while (cache := cache_ref()) is not None:
        cache.expire()
        del cache  # A strong reference during the sleep would keep the cache alive.
        time.sleep(interval_seconds)
