"""Process-wide settings. Only the command's `main` applies them, never the library."""

import ctypes
import logging
import os
import sys

from PIL import Image

from ddim_demo.cli.console import prepare_console
from ddim_demo.utils.proxy_environment import prepare_proxies

M_ARENA_MAX = -8  # The mallopt parameter, from glibc's malloc.h.


def configure_process() -> None:
    """Disable Hub telemetry, and configure the console, proxies, logging and allocators."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    prepare_console()
    prepare_proxies()
    logging.basicConfig(format="%(message)s")
    configure_allocators()


def configure_allocators() -> None:
    """Make freed memory return to the system, which bounds a server's resident size."""
    # malloc unmaps a freed block immediately only if it is larger than 32 MB.
    Image.core.set_block_size(64 * 2**20)
    if sys.platform == "linux":
        # glibc would keep eight arenas per core, each at its peak size.
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
