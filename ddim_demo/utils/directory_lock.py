"""Exclusive access to an output directory, across processes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ddim_demo.utils.errors import UserError


@contextmanager
def lock_directory(lock_path: Path, busy_message: str) -> Iterator[None]:
    """Lock the directory that contains `lock_path`, creating it if necessary.

    On exit, the lock file is removed, and so is each directory created here that is still empty.

    Raises:
        UserError: With `busy_message`, if another process holds the lock.
    """
    created_directories = [parent for parent in lock_path.parents if not parent.exists()]
    lock = FileLock(lock_path, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(busy_message) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file; there, release() deletes it.
            lock_path.unlink()
        lock.release()
        with suppress(OSError):
            for directory in created_directories:
                directory.rmdir()
