"""Conversion of a UNet to a verified OpenVINO graph, which is cached on disk.

Conversion runs in a subprocess, because `torch.export` temporarily patches every module, holds the
GIL for seconds and never releases its memory, and because OpenVINO's compiler can crash. Data is
exchanged through unnamed temporary files, which the OS deletes even if the processes are killed.
"""

import hashlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import torch

from ddim_demo.models.backends.openvino_runtime import OpenVinoNetwork, ov
from ddim_demo.models.unet.network import UNet
from ddim_demo.utils.disk_cache import DiskCache, hash_sources
from ddim_demo.utils.shutdown import raise_if_exiting

CACHE_MEGABYTES = 2000
# The source files that determine a graph. Their hash is part of its cache key.
GRAPH_SOURCE_PATTERNS = ("models/unet/*.py", "models/backends/*.py")
# Tried in order. Snippets fuse small operations and save 20% of the inference time, but compiling
# them crashes on some graphs.
COMPILER_OPTIONS: tuple[dict[str, str], ...] = ({}, {"SNIPPETS_MODE": "DISABLE"})
CONVERTER_SCRIPT = Path(__file__).with_name("openvino_converter_main.py")
# SIGHUP, SIGINT, SIGQUIT, SIGKILL and SIGTERM come from outside, so they are not compiler crashes.
INTERRUPTED_STATUSES = (-1, -2, -3, -9, -15)
POLL_INTERVAL_SECONDS = 0.02


def convert_networks(fused_network: UNet, dtypes: Sequence[torch.dtype]) -> list[OpenVinoNetwork]:
    """Return a compiled network for each of `dtypes`. Graphs that are not cached are converted.

    The calling thread waits for the converters, so a `KeyboardInterrupt` terminates them.

    Raises:
        RuntimeError: If a converter is killed, or fails with all of `COMPILER_OPTIONS`.
    """
    cache = DiskCache("networks", CACHE_MEGABYTES)
    keys = {dtype: _make_cache_key(fused_network, dtype) for dtype in dtypes}
    entries = {dtype: entry for dtype in dtypes if (entry := cache.read(keys[dtype]))}
    missing_dtypes = [dtype for dtype in dtypes if dtype not in entries]
    for dtype, entry in _convert_in_subprocesses(fused_network, missing_dtypes).items():
        cache.write(keys[dtype], entry)
        entries[dtype] = entry
    raise_if_exiting()  # An executor cannot start during exit.
    with ThreadPoolExecutor() as executor:
        return list(executor.map(_compile_entry, [entries[dtype] for dtype in dtypes]))


def _compile_entry(entry: bytes) -> OpenVinoNetwork:
    options, xml, weights = entry.split(b"\0", 2)
    return OpenVinoNetwork(xml, weights, json.loads(options))


def _make_cache_key(fused_network: UNet, dtype: torch.dtype) -> str:
    """Return the cache key of a graph, which covers the weights, the code and the CPU."""
    weights_hash = hashlib.sha256()
    for weight in fused_network.state_dict().values():
        weights_hash.update(weight.flatten().view(torch.uint8).numpy().data)
    # A graph that runs on one CPU may crash on another model, or with another core count.
    cpu_properties = [
        ov.Core().get_property("CPU", name)
        for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES", "RANGE_FOR_STREAMS")
    ]
    code_version = hash_sources(*GRAPH_SOURCE_PATTERNS), ov.get_version()
    return repr(
        (weights_hash.hexdigest(), fused_network.config, dtype, code_version, cpu_properties)
    )


def _convert_in_subprocesses(
    fused_network: UNet, dtypes: Sequence[torch.dtype]
) -> dict[torch.dtype, bytes]:
    """Return a cache entry for each dtype: compiler options, XML and weights, joined by NUL."""
    entries: dict[torch.dtype, bytes] = {}
    with ExitStack() as cleanup:
        exchange_files = {dtype: cleanup.enter_context(TemporaryFile()) for dtype in dtypes}
        for dtype, exchange_file in exchange_files.items():
            torch.save((fused_network, dtype), exchange_file)
            exchange_file.flush()
        for options in COMPILER_OPTIONS:
            converters = {
                dtype: cleanup.enter_context(_start_converter(exchange_file, options))
                for dtype, exchange_file in exchange_files.items()
                if dtype not in entries
            }
            for dtype, (process, log_file) in converters.items():
                status = _wait_for_exit(process)
                if status == 0:
                    entries[dtype] = _read_entry(exchange_files[dtype], options)
                elif status in INTERRUPTED_STATUSES or options is COMPILER_OPTIONS[-1]:
                    log_file.seek(0)
                    log_tail = log_file.read().decode(errors="replace").strip()[-300:]
                    raise RuntimeError(
                        f"OpenVINO conversion exited with status {status}. {log_tail}"
                    )
    return entries


@contextmanager
def _start_converter(
    exchange_file: IO[bytes], options: dict[str, str]
) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    """Yield a converter process and its log file, and terminate the process afterwards.

    It has its own session, so the terminal's Ctrl-C reaches only this process.
    """
    command = [sys.executable, "-P", str(CONVERTER_SCRIPT), str(os.getpid()), json.dumps(options)]
    with TemporaryFile() as log_file:
        process = subprocess.Popen(
            command, stdin=exchange_file, stdout=log_file, stderr=log_file, start_new_session=True
        )
        try:
            yield process, log_file
        finally:
            process.terminate()
            process.wait()


def _wait_for_exit(process: subprocess.Popen[bytes]) -> int:
    while process.poll() is None:
        raise_if_exiting()
        time.sleep(POLL_INTERVAL_SECONDS)
    return process.returncode


def _read_entry(exchange_file: IO[bytes], options: dict[str, str]) -> bytes:
    exchange_file.seek(0)
    graph = torch.load(exchange_file, weights_only=False)  # Written by the converter process.
    return b"\0".join([json.dumps(options).encode(), graph.xml, graph.weights])
