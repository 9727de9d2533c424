"""Exiting the interpreter while a daemon thread loads a model.

Python stops daemon threads at an arbitrary point. Inside torch or OpenVINO that can abort the
process, so exit first makes those threads unwind, and waits for them.
"""

import atexit
import threading
from collections.abc import Iterator
from contextlib import contextmanager

JOIN_TIMEOUT_SECONDS = 30

_is_exiting = threading.Event()
_guarded_threads: list[threading.Thread] = []


@contextmanager
def guard_against_exit() -> Iterator[None]:
    """Delay interpreter exit until the block ends or calls `raise_if_exiting`."""
    thread = threading.current_thread()
    _guarded_threads.append(thread)
    try:
        raise_if_exiting()
        yield
    finally:
        _guarded_threads.remove(thread)
        raise_if_exiting()


def raise_if_exiting() -> None:
    """In a daemon thread, raise `SystemExit` once the interpreter is exiting."""
    if _is_exiting.is_set() and threading.current_thread().daemon:
        raise SystemExit


@atexit.register
def _join_guarded_threads() -> None:
    _is_exiting.set()
    for thread in _guarded_threads.copy():
        thread.join(JOIN_TIMEOUT_SECONDS)
