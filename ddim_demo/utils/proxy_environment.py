"""Proxy environment variables that route downloads through a proxy, but not loopback requests."""

import os
import re
import threading
from collections.abc import Callable
from ipaddress import ip_network
from urllib.request import getproxies

# A host name or IPv4 address, with the optional scheme, wildcard and port that httpx understands.
HOST_PATTERN = re.compile(r"(\w+://)?[\w.*-]+(:\d+)?", re.ASCII)

_override_lock = threading.Lock()
_override_tokens: set[object] = set()  # One for each `override_proxies` call not yet restored.
_original_values: dict[str, str | None] = {}  # None for a variable that was unset.
_assigned_values: dict[str, str] = {}


def prepare_proxies(server_host: str | None = None) -> None:
    """Permanently exempt the server from the proxy, and normalize the proxy variables for httpx.

    Gradio requests its own server on launch, which must bypass the proxy. Downloads still use it.
    Only the command line calls this. The library calls `override_proxies`.

    Args:
        server_host: The address that the server binds to. Defaults to GRADIO_SERVER_NAME.
    """
    os.environ.update(_compute_proxy_variables(server_host))


def override_proxies() -> Callable[[], None]:
    """Set the variables as `prepare_proxies` does, and return an idempotent function to undo it.

    Overrides may overlap, as when two pages are running, so the variables are restored when the
    last override ends. A variable that the caller has changed since then keeps its new value.

    This is not a context manager because a page outlives `dd.launch`, and garbage collection of a
    suspended generator would end the override while the page is running.
    """
    token = object()
    with _override_lock:
        for name, value in _compute_proxy_variables(None).items():
            if not _is_overridden(name):
                _original_values[name] = os.environ.get(name)
            os.environ[name] = _assigned_values[name] = value
        _override_tokens.add(token)

    def restore_proxies() -> None:
        with _override_lock:
            _override_tokens.discard(token)
            if _override_tokens:
                return
            for name in filter(_is_overridden, _assigned_values):
                if (original_value := _original_values[name]) is None:
                    del os.environ[name]
                else:
                    os.environ[name] = original_value
            _assigned_values.clear()
            _original_values.clear()

    return restore_proxies


def _is_overridden(name: str) -> bool:
    """Return whether the variable `name` still has the value that `override_proxies` assigned."""
    return name in _assigned_values and os.environ.get(name) == _assigned_values[name]


def _compute_proxy_variables(server_host: str | None) -> dict[str, str]:
    # On Windows and macOS, this falls back to the system settings if no proxy variable is set.
    proxies = getproxies()
    if not proxies:
        return {}
    entries = re.findall(r"[^,\s]+", proxies.pop("no", ""))
    # GNOME writes socks://, which httpx rejects.
    variables = {
        f"{scheme}_proxy": url.replace("socks://", "socks5://") for scheme, url in proxies.items()
    }
    if entries != ["*"]:
        entries += ["localhost", "127.0.0.1", server_host or os.getenv("GRADIO_SERVER_NAME", "")]
    normalized_entries = filter(None, map(_normalize_no_proxy_entry, entries))
    return variables | {"no_proxy": ",".join(dict.fromkeys(normalized_entries))}


def _normalize_no_proxy_entry(entry: str) -> str | None:
    """Return `entry` in a form that httpx parses, or None if it has no such form.

    httpx raises on the whole list if one entry is invalid, even when no proxy is set.
    """
    try:
        network = ip_network(re.sub(r"[\[\]]|%[^/]*", "", entry), strict=False)
    except ValueError:
        return entry if HOST_PATTERN.fullmatch(entry) else None
    if network.num_addresses == 1:
        return str(network.network_address)
    return str(network) if network.version == 4 else None
