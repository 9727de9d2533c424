"""Entry point of a converter: `python -P openvino_converter_main.py PARENT_PID OPTIONS_JSON`.

It is run by path and imports the package lazily, so that it already monitors its parent during the
seconds that importing torch takes.
"""

import gc
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

POLL_INTERVAL_SECONDS = 0.05


def terminate_when_orphaned(parent_pid: int) -> None:
    """Block while `parent_pid` is this process's parent, and then terminate this process."""
    while os.getppid() == parent_pid:
        time.sleep(POLL_INTERVAL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def run_converter(parent_pid: int, options: dict[str, str]) -> None:
    """Convert the network in the exchange file, which is stdin, with the compiler `options`."""
    # The exit status must show these signals, or the parent would treat them as a crash.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if os.name == "posix":  # Windows does not reparent orphans.
        threading.Thread(target=terminate_when_orphaned, args=[parent_pid], daemon=True).start()
    sys.path.insert(0, str(Path(__file__).parents[3]))  # On a Space the package is not installed.

    from ddim_demo.models.backends.openvino_export import export_and_check

    with os.fdopen(sys.stdin.fileno(), "r+b", closefd=False) as exchange_file:
        export_and_check(exchange_file, options)


if __name__ == "__main__":
    # Garbage collection and interpreter shutdown would take a fifth of this process's time.
    gc.disable()
    run_converter(int(sys.argv[1]), json.loads(sys.argv[2]))
    os._exit(0)
