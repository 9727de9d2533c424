"""Timing, table output and server start-up, shared by the benchmarks."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch

import ddim_demo as dd


def print_table(title: str, rows: Sequence[Sequence[object]]) -> None:
    header, *body = rows
    lines = [header, ["---"] * len(header), *body]
    print(f"\n{title}\n", *("| " + " | ".join(map(str, line)) + " |" for line in lines), sep="\n")
    sys.stdout.flush()


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def measure_interleaved(
    runs: dict[str, Callable[[int], object]], steps: int, repeats: int
) -> dict[str, list[float]]:
    """Return each run's seconds for `steps` steps, in each of `repeats` interleaved rounds."""
    for run in runs.values():
        run(2)  # Builds whatever is built on first use.
    rounds = [
        {name: measure_seconds(partial(run, steps)) for name, run in runs.items()}
        for _ in range(repeats)
    ]
    return {name: [times[name] for times in rounds] for name in runs}


def format_ratio(slow: Sequence[float], fast: Sequence[float]) -> str:
    """Format the median of the per-repeat ratios `slow / fast`."""
    return f"{median(a / b for a, b in zip(slow, fast, strict=True)):.2f}×"


def read_images(directory: Path, model: dd.Model, count: int | None = None) -> torch.Tensor:
    return torch.cat([dd.read_image(path, model) for path in sorted(directory.iterdir())[:count]])


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    seconds_to_answer: float


@contextmanager
def run_server(*arguments: str, **environment: str) -> Iterator[Server]:
    """Run the app in a subprocess on loopback, with extra flags and environment variables."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    address = {"GRADIO_SERVER_PORT": str(port)}
    inherited = {k: v for k, v in os.environ.items() if k != "GRADIO_SERVER_NAME"}
    url, start_time = f"http://127.0.0.1:{port}", time.perf_counter()
    command = [sys.executable, "-m", "ddim_demo", *arguments]
    process = psutil.Popen(
        command, env=inherited | address | environment, stdout=subprocess.DEVNULL
    )
    try:
        while not _is_responding(url):
            if process.poll() is not None or time.perf_counter() - start_time > 120:
                raise RuntimeError(f"The server at {url} exited, or did not respond within 120 s.")
            time.sleep(0.05)
        yield Server(url, process, time.perf_counter() - start_time)
    finally:
        if process.poll() is None:
            process.kill()
        process.wait()


def _is_responding(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=30):
            return True
    except OSError:
        return False
