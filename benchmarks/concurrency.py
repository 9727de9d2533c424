"""Throughput of multi-run tabs against diffusers' UNet, core scaling, and GIF export time."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import diffusers
import psutil
import torch
import typer

import ddim_demo as dd
from benchmarks import peers
from benchmarks.common import format_ratio, measure_seconds, print_table
from ddim_demo.models.checkpoint.resolve import DEFAULT_MODEL, locate_checkpoint
from ddim_demo.serving.job_queue import JobQueue
from ddim_demo.tabs import TABS

COMMANDS_BY_TITLE = {
    "Steps × η": "sweep",
    "Quality": "quality",
    "Interpolate": "interpolate",
    "Guidance": "beyond",
}
PEER_STEPS, PEER_BATCH = 100, 4


def measure_tab(model: dd.Model, command: str) -> float:
    """Return milliseconds per network evaluation, over all of the tab's default jobs."""
    tab, model = TABS[command].bind_model({}, model)
    jobs, results = tab.make_jobs(model), {}
    seconds = measure_seconds(lambda: results.update(JobQueue().run_jobs(model, jobs)))
    return 1000 * seconds / sum(run.network_call_count for run in results.values())


def measure_peer(forward: peers.Forward, x_T: torch.Tensor) -> float:
    scheduler = diffusers.DDIMScheduler.from_pretrained(
        locate_checkpoint(DEFAULT_MODEL) / "scheduler"
    )
    seconds = measure_seconds(lambda: peers.run_sampling_loop(forward, scheduler, x_T, PEER_STEPS))
    return 1000 * seconds / PEER_STEPS / len(x_T)


def compare_with_peer(model: dd.Model, repeats: int) -> None:
    unet = diffusers.UNet2DModel.from_pretrained(
        locate_checkpoint(DEFAULT_MODEL) / "unet", low_cpu_mem_usage=False
    )
    network, t = peers.PeerNetwork(unet).eval(), torch.tensor([999])
    x_T, x_T_batch = (
        dd.noise(model, [0]),
        dd.noise(model, range(2 * PEER_BATCH * psutil.cpu_count(False))),
    )
    timers: dict[str, Callable[[], float]] = {
        "The peer, one run at a time": partial(
            measure_peer, peers.compile_openvino(network, (x_T, t)), x_T
        ),
        f"The peer, a batch of {PEER_BATCH} on each core": partial(
            measure_peer,
            peers.compile_openvino_batched(network, (x_T_batch[:PEER_BATCH], t)),
            x_T_batch,
        ),
        **{
            name: partial(measure_tab, model, command)
            for name, command in COMMANDS_BY_TITLE.items()
        },
    }
    measure_tab(model, "beyond")  # Warm-up.
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(repeats)]
    unbatched, batched, *_ = times = [[timings[name] for timings in rounds] for name in timers]
    rows = [["Work", "ms per image per call", "Against one at a time", "Against batches"]]
    for name, milliseconds in zip(timers, times, strict=True):
        rows.append(
            [
                name,
                f"{median(milliseconds):.2f}",
                format_ratio(unbatched, milliseconds),
                format_ratio(batched, milliseconds),
            ]
        )
    print_table(f"Many runs at once: {model}", rows)


def measure_with_core_count(count: int) -> float:
    """Time the Steps × η tab in a process that is limited to `count` cores."""
    program = (
        f"import psutil; psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:{count}])\n"
        "from benchmarks.concurrency import dd, time_tab\n"
        "model = dd.load(device='cpu')\n"
        "time_tab(model, 'beyond'); print(time_tab(model, 'sweep'))"
    )
    return float(subprocess.check_output([sys.executable, "-c", program]))


def measure_core_scaling(repeats: int) -> None:
    single_core, dual_core = zip(
        *((measure_with_core_count(1), measure_with_core_count(2)) for _ in range(repeats)),
        strict=True,
    )
    print(
        f"\nSteps × η: {median(single_core):.2f} ms on one core, {median(dual_core):.2f} on two: "
        f"{format_ratio(single_core, dual_core)}"
    )


def compare_gif_with_png(repeats: int) -> None:
    rows = [["Command", "PNG, s", "GIF, s", "More, s", "Ratio"]]
    with tempfile.TemporaryDirectory() as directory:

        def measure_command(command: str, name: str) -> float:
            arguments = [sys.executable, "-m", "ddim_demo", command, "--out", Path(directory, name)]
            return measure_seconds(
                lambda: subprocess.run(arguments, check=True, capture_output=True)
            )

        for command in ("paths", "compare"):
            pairs = [
                (measure_command(command, "a.png"), measure_command(command, "a.gif"))
                for _ in range(repeats)
            ]
            png, gif = zip(*pairs, strict=True)
            medians = median(png), median(gif), median(b - a for a, b in pairs)
            rows.append([command, *(f"{value:.1f}" for value in medians), format_ratio(gif, png)])
    print_table("Whole commands", rows)


def main(repeats: int = 5) -> None:
    compare_with_peer(dd.load(device="cpu"), repeats)
    if hasattr(psutil.Process, "cpu_affinity"):  # macOS lacks it.
        measure_core_scaling(repeats // 2 + 1)
    compare_gif_with_png(repeats)


if __name__ == "__main__":
    typer.run(main)
