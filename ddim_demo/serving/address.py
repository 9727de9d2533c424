"""The address that the server listens on."""

import errno
import socket

from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr


def format_url_host(host: str) -> str:
    """Return `host` in URL syntax, with an IPv6 address in brackets."""
    return f"[{host.strip('[]')}]" if ":" in host else host


def check_bindable(host: str, port: int | None) -> None:
    """Raise `UserError` unless a server can listen on `host` and `port`, or any port if None.

    Gradio reports every such failure as "Cannot find empty port".
    """
    try:
        family, *_, address = socket.getaddrinfo(
            host.strip("[]"), port or 0, type=socket.SOCK_STREAM
        )[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EADDRINUSE, errno.EACCES):
            message = tr(
                "--port {port} is in use or reserved. Choose another, or omit --port to use the "
                "first free one.",
                port=port,
            )
        else:
            message = tr(
                "--host {host!r} is not an address of this machine. Use 127.0.0.1 for this machine "
                "only, or 0.0.0.0 for all interfaces.",
                host=host,
            )
        raise UserError(message) from error
