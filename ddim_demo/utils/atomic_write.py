"""Atomic file writes that never replace an input."""

import os
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol
from uuid import uuid4

from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr

TEMP_FILE_PREFIX = ".partial-"


class Input(Protocol):
    """A source of data that an output was computed from, and must not overwrite."""

    def includes(self, file: Path) -> bool:
        """Return whether the existing regular `file` is this input, or a part of it."""


class InputFile:
    """An `Input` that matches one file under any path, including symlinks and hard links."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = resolve_path(Path(path).expanduser())

    def includes(self, file: Path) -> bool:
        return self.path.exists() and file.samefile(self.path)


def write_atomically(path: Path, content: bytes, inputs: Iterable[Input] = ()) -> None:
    """Write `content` to `path` with `open_atomically`."""
    with open_atomically(path, inputs) as file:
        file.write(content)


@contextmanager
def open_atomically(path: Path, inputs: Iterable[Input] = ()) -> Iterator[BinaryIO]:
    """Open `path` for writing, so that a reader or a crash sees all of the content or none.

    A replaced file keeps its mode, and a symlink's target is written in place of the link.

    Raises:
        UserError: If `path` is one of `inputs`.
        OSError: If `path` cannot be written.
    """
    with _report_write_errors(path):
        if _is_stream(path):
            with path.open("wb") as stream:
                yield stream
            return
        target = _resolve_output(path, inputs)
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_file = target.with_name(f"{TEMP_FILE_PREFIX}{uuid4().hex[:8]}")
        try:
            with temporary_file.open("wb") as file:
                # Set the permissions before writing, since the content may be private.
                _copy_permissions(target, temporary_file)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_file.replace(target)
        finally:
            temporary_file.unlink(missing_ok=True)


def check_writable(path: Path, inputs: Iterable[Input] = ()) -> None:
    """Raise what `write_atomically` would for `path` and `inputs`, without writing anything."""
    with _report_write_errors(path):
        if _is_stream(path):
            return
        target = _resolve_output(path, inputs)
        if os.path.lexists(target):
            target.open("ab").close()
        directory = next(parent for parent in target.parents if parent.exists())
        tempfile.TemporaryFile(dir=directory).close()


def resolve_path(path: Path) -> Path:
    """Return the absolute path without symlinks or "..". It need not exist."""
    return Path(os.path.realpath(path))  # Path.resolve raises on a symlink loop in Python 3.12.


def _resolve_output(path: Path, inputs: Iterable[Input]) -> Path:
    """Return the file that writing to `path` would replace, unless it is one of `inputs`."""
    target = resolve_path(path)
    if target.is_file() and any(source.includes(target) for source in inputs):
        raise UserError(
            tr(
                "Writing {path} would replace the input stored there. Choose another name.",
                path=path,
            )
        )
    return target


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe or a device, which a rename would destroy."""
    return path.is_fifo() or path.is_char_device()


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode of `source`, if it exists, and its owner and group where that is permitted."""
    try:
        source_stat = source.stat()
    except FileNotFoundError:
        return
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(destination, -1, source_stat.st_gid)
            os.chown(destination, source_stat.st_uid, -1)
    # FAT and some network mounts reject chmod.
    if destination.stat().st_mode != source_stat.st_mode:
        destination.chmod(stat.S_IMODE(source_stat.st_mode))


@contextmanager
def _report_write_errors(path: Path) -> Iterator[None]:
    """Re-raise an `OSError` with a message that names `path` instead of the temporary file."""
    try:
        yield
    except OSError as error:
        raise OSError(
            tr("{path} cannot be written: {strerror}.", path=path, strerror=error.strerror)
        ) from error
