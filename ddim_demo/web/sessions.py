"""Server-side state of each open page."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import gradio as gr
from cachetools import LRUCache

from ddim_demo.serving.context import LOOPBACK_HOSTS

MAX_SESSION_COUNT = 10_000
PROXY_HEADER_PREFIXES = ("forwarded", "x-forwarded-", "x-real-ip", "via")


@dataclass
class ClientSession:
    """The state of one page, which has at most one active run per tab.

    Requests can arrive out of order, so the run with the highest sequence number is the active one.
    """

    is_local: bool
    export_lock: threading.Lock = field(default_factory=threading.Lock)
    # The sequence number and a unique token of each tab's active run.
    _active_runs: dict[str, tuple[int, object]] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def replace_run(self, command: str, sequence_number: int) -> Callable[[], bool]:
        """Register a run in the tab `command`, and cancel that tab's run unless it is newer.

        Returns:
            A function that returns whether the registered run is still the active one.
        """
        entry = sequence_number, object()
        with self._lock:
            active_sequence_number, _ = self._active_runs.get(command, entry)
            if sequence_number >= active_sequence_number:
                self._active_runs[command] = entry
        return lambda: self._active_runs.get(command) is entry

    def cancel_runs(self) -> None:
        """Cancel the active run of every tab."""
        self._active_runs.clear()


class SessionRegistry:
    """A thread-safe LRU cache of client sessions.

    Args:
        has_tunnel: Whether a public tunnel is open. Its clients connect from loopback, so no client
            then counts as local.
    """

    def __init__(self, has_tunnel: bool = False) -> None:
        self._has_tunnel = has_tunnel
        self._sessions = LRUCache[tuple[str | None, bool], ClientSession](MAX_SESSION_COUNT)
        self._lock = threading.Lock()

    def get_session(self, request: gr.Request) -> ClientSession:
        """Return the session that sent `request`, creating it if necessary."""
        is_local = not self._has_tunnel and _is_local(request)
        with self._lock:
            return self._sessions.setdefault(
                (request.session_hash, is_local), ClientSession(is_local)
            )


def _is_local(request: gr.Request) -> bool:
    """Return whether `request` comes from this machine, and not through a reverse proxy on it.

    A proxy that rewrites Host and adds no header still forwards the browser's Origin and Referer.
    """
    headers = request.headers
    if any(name.lower().startswith(PROXY_HEADER_PREFIXES) for name in headers):
        return False
    urls = [f"//{headers.get('host', '')}"]
    urls += [headers[name] for name in ("origin", "referer") if name in headers]
    return all(
        host in LOOPBACK_HOSTS for host in (request.client.host, *map(_parse_hostname, urls))
    )


def _parse_hostname(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None
