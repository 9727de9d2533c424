"""Locks and hooks for `os.fork()`, whose child process inherits only the calling thread."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

CAN_FORK = hasattr(os, "register_at_fork")  # False on Windows.


def register_after_fork(callback: Callable[[], object]) -> None:
    """Call `callback` in the child process after every fork."""
    if CAN_FORK:
        os.register_at_fork(after_in_child=callback)


def make_fork_safe_lock() -> AbstractContextManager[object]:
    """Return a reentrant lock that `os.fork()` acquires before it forks.

    A child that inherited the lock from another thread would deadlock, since that thread does not
    exist in the child.
    """
    lock = threading.RLock()
    if CAN_FORK:
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock
