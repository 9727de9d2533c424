"""Blob storage in one anonymous temporary file."""

import sqlite3
import threading
import weakref


class BlobFile:
    """A thread-safe store that the operating system deletes even if the process is killed.

    It uses one file descriptor for all blobs, because macOS limits a process to 256.
    """

    def __init__(self) -> None:
        # An empty name gives a temporary database on disk, which SQLite unlinks when it opens it.
        self._database = sqlite3.connect("", check_same_thread=False, autocommit=True)
        weakref.finalize(self, self._database.close).atexit = False
        self._lock = threading.RLock()  # Reentrant, since a finalizer may call `delete_blob`.
        self._database.executescript(
            "PRAGMA secure_delete = ON;"
            "CREATE TABLE blobs (id INTEGER PRIMARY KEY AUTOINCREMENT, content BLOB);"
        )

    def add_blob(self, content: bytes) -> int:
        """Store `content`, and return its id."""
        with self._lock:
            cursor = self._database.execute("INSERT INTO blobs (content) VALUES (?)", [content])
            assert cursor.lastrowid is not None
            return cursor.lastrowid

    def read_blob(self, blob_id: int) -> bytes:
        """Return the content of `blob_id`, or raise `KeyError` if it was deleted."""
        with self._lock:
            query = "SELECT content FROM blobs WHERE id = ?"
            rows: list[tuple[bytes]] = self._database.execute(query, [blob_id]).fetchall()
        if not rows:
            raise KeyError(blob_id)
        return rows[0][0]

    def delete_blob(self, blob_id: int) -> None:
        with self._lock:
            self._database.execute("DELETE FROM blobs WHERE id = ?", [blob_id])
