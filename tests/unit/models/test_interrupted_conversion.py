"""Signals and interpreter exit during the first OpenVINO conversion."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

import ddim_demo as dd
from tests.support.helpers import wait_until
from tests.support.models import requires_openvino

pytestmark = [pytest.mark.slow, requires_openvino]

LOAD_IN_MAIN_THREAD = (
    "import sys, ddim_demo as dd; print(dd.load(sys.argv[1], 'cpu').backend.runtime)"
)
LOAD_IN_DAEMON_THREAD = """
import sys, threading, ddim_demo as dd
threading.Thread(target=dd.load, args=(sys.argv[1], "cpu"), daemon=True).start()
sys.stdin.read()
"""


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def list_converters(process):
    """Return the children that run Python with other arguments than `process`."""
    parent, converters = psutil.Process(process.pid), []
    for child in parent.children():
        with suppress(psutil.NoSuchProcess):
            if child.cmdline()[:1] == [sys.executable] and child.cmdline() != parent.cmdline():
                converters.append(child)
    return converters


@contextmanager
def start_loading(program, checkpoint_directory, work_directory):
    """Run `program` with an empty cache. Yield its process and converters once those start."""
    (work_directory / "tmp").mkdir()
    environment = {
        "XDG_CACHE_HOME": str(work_directory / "cache"),
        "TMPDIR": str(work_directory / "tmp"),
    }
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    prologue = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    with subprocess.Popen(
        [sys.executable, "-c", prologue + program, checkpoint_directory],
        env=os.environ | environment,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        text=True,
        start_new_session=True,
    ) as process:
        try:
            wait_until(lambda: list_converters(process), timeout=120)
            yield process, list_converters(process)
        finally:
            process.kill()


def assert_no_processes_or_files_remain(converters, work_directory):
    wait_until(lambda: not any(map(is_running, converters)))
    assert [path for path in work_directory.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("send_signal", [os.killpg, os.kill], ids=["group", "parent only"])
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM], ids=["INT", "TERM"])
def test_signal_stops_conversion_and_leaves_no_files(
    tiny_directory, tmp_path, send_signal, signal_number
):
    with start_loading(LOAD_IN_MAIN_THREAD, tiny_directory, tmp_path) as (process, converters):
        send_signal(process.pid, signal_number)
        stdout, stderr = process.communicate(timeout=120)
    assert (process.returncode, stdout) == (-signal_number, ""), stderr
    assert_no_processes_or_files_remain(converters, tmp_path)


def test_orphaned_converter_terminates_itself():
    from ddim_demo.models.backends.openvino_conversion import CONVERTER_SCRIPT

    wrong_parent_pid = os.getppid()
    command = [sys.executable, "-P", CONVERTER_SCRIPT, str(wrong_parent_pid), "{}"]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, timeout=120)
    assert process.returncode == -signal.SIGTERM


def test_exit_during_background_load_is_clean(tiny_directory, tmp_path):
    with start_loading(LOAD_IN_DAEMON_THREAD, tiny_directory, tmp_path) as (process, converters):
        _, stderr = process.communicate(timeout=120)  # Closing stdin ends the main thread.
    assert (process.returncode, stderr) == (0, "")
    assert not any(map(is_running, converters))
    assert_no_processes_or_files_remain(converters, tmp_path)


def test_killed_converter_is_not_retried_with_fallback_options(tiny_directory, tmp_path):
    with start_loading(LOAD_IN_MAIN_THREAD, tiny_directory, tmp_path) as (process, converters):
        for converter in converters:
            converter.kill()  # As the kernel does when it is out of memory.
        stdout, stderr = process.communicate(timeout=240)
    assert stdout.split() == ["PyTorch"] and "status -9" in stderr
    assert_no_processes_or_files_remain(converters, tmp_path)


def test_compiler_failure_is_retried_with_next_options(tiny_directory, tmp_path, monkeypatch):
    from ddim_demo.models.backends import openvino_conversion, selection

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(selection, "has_fast_bfloat16", lambda device: False)
    fallback_options = openvino_conversion.COMPILER_OPTIONS[-1]
    monkeypatch.setattr(
        openvino_conversion, "COMPILER_OPTIONS", ({"NO_SUCH_OPTION": "1"}, fallback_options)
    )
    assert dd.load(tiny_directory, "cpu").backend.runtime == "OpenVINO"
    (entry,) = tmp_path.glob("ddim-demo/networks/*")
    assert b"SNIPPETS_MODE" in entry.read_bytes()[:100]
