"""Check and time the CUDA path: its tests, a figure of each tab, and whole sampling steps.

It runs offline, and needs neither Gradio nor OpenVINO. Each part has a process of its own, so
that all compilation runs concurrently. Timing starts when all of it is done, one case at a time.
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import diffusers
import torch
import typer

import ddim_demo as dd
from benchmarks import peers
from benchmarks.common import format_ratio, measure_interleaved, print_table
from benchmarks.random_checkpoints import CONFIGS, save_random_checkpoint
from ddim_demo.models.checkpoint.resolve import locate_checkpoint
from ddim_demo.tabs import TABS

BATCH_SIZES = {"cartoon-64": (1, 64), "random-cifar": (1, 64), "random-256": (1, 8)}
CPU_BATCH_SIZES = {"cartoon-64": (1,), "random-cifar": (2,)}
SAMPLERS = {
    "DDIM": (dd.DDIM, diffusers.DDIMPipeline, diffusers.DDIMScheduler),
    "DDPM": (dd.DDPM, diffusers.DDPMPipeline, diffusers.DDPMScheduler),
}
TEST_FILE = "tests/unit/models/test_cuda.py"
COLUMNS = ["Model", "Batch", "Sampler", "Ours, ms a step", "Pipeline, ms", "Ratio"]
COLUMNS += ["Compiled, ms", "Ratio"]

Runs = dict[str, Callable[[int], object]]


def run_tests() -> None:
    command = [sys.executable, "-m", "pytest", "--noconftest", "-q", "-n2", "--dist=load"]
    subprocess.run([*command, TEST_FILE], cwd=Path(__file__).parents[1], check=True)


def save_figures(output_directory: Path, device: str) -> None:
    model = dd.load(device=device)
    for command, tab in TABS.items():
        figure = dd.figure(command, model if tab.uses_network else None, progress=False)
        figure.save(output_directory / f"{command}.png")


def sample_batch(model: dd.Model, sampler_class: type, batch_size: int, steps: int) -> object:
    seeds = range(batch_size)
    return dd.final(dd.sample(model, dd.noise(model, seeds), sampler_class(steps), seeds)).cpu()


def run_pipeline(pipeline: Any, batch_size: int, steps: int) -> object:
    return pipeline(batch_size, num_inference_steps=steps, output_type="np")


def prepare_runs(checkpoint: Path, batch_size: int, device: str) -> dict[str, Runs]:
    """Return our run and the two peers' for each sampler, with all compilation done."""
    model = dd.load(checkpoint, device)
    if device == "cuda" and model.backend.runtime != "CUDA graphs":
        raise RuntimeError(
            f"{checkpoint.name} runs on {model.backend.runtime}, not on CUDA graphs."
        )
    loaded, x_T = peers.load_pipeline(checkpoint, model.device), dd.noise(model, range(batch_size))
    network = peers.PeerNetwork(loaded.unet).eval()
    if device == "cuda":
        network = peers.compile_torch(network.half(), (x_T, torch.tensor([0])))
    runs_by_sampler = {}
    for name, (sampler_class, pipeline_class, scheduler_class) in SAMPLERS.items():
        scheduler = scheduler_class.from_config(loaded.scheduler.config)
        pipeline = pipeline_class(loaded.unet, scheduler)
        pipeline.set_progress_bar_config(disable=True)
        runs_by_sampler[name] = runs = {
            "ours": partial(sample_batch, model, sampler_class, batch_size),
            "pipeline": partial(run_pipeline, pipeline, batch_size),
            "compiled": partial(peers.run_sampling_loop, network, scheduler, x_T),
        }
        measure_interleaved(runs, steps=2, repeats=1)
    return runs_by_sampler


def measure_case(
    checkpoint: Path, batch_size: int, device: str, barrier: Any, lock: Any
) -> list[list[object]]:
    try:
        runs_by_sampler = prepare_runs(checkpoint, batch_size, device)
    finally:
        barrier.wait()
    rows, (steps, repeats) = [], (50, 3) if device == "cuda" else (2, 1)
    for sampler_name, runs in runs_by_sampler.items():
        with lock:
            times = measure_interleaved(runs, steps, repeats)
        ms = {name: f"{1000 * median(seconds) / steps:.2f}" for name, seconds in times.items()}
        row = [checkpoint.name, batch_size, sampler_name, ms["ours"]]
        for peer in ("pipeline", "compiled"):
            row += [ms[peer], format_ratio(times[peer], times["ours"])]
        rows.append(row)
    return rows


def main(out: Path = Path("build/gpu"), device: str = "cuda") -> None:
    """Write the figures to OUT. `--device cpu` is a short rehearsal, with no torch.compile."""
    start_time, context = time.monotonic(), multiprocessing.get_context("spawn")
    batch_sizes = BATCH_SIZES if device == "cuda" else CPU_BATCH_SIZES
    case_count = sum(map(len, batch_sizes.values()))
    with (
        tempfile.TemporaryDirectory() as directory,
        context.Manager() as manager,
        ProcessPoolExecutor(case_count + 2, context) as executor,
    ):
        checks = [executor.submit(run_tests), executor.submit(save_figures, out, device)]
        barrier, lock, cases = manager.Barrier(case_count + 1), manager.Lock(), []
        for name, sizes in batch_sizes.items():
            path = (
                save_random_checkpoint(name, Path(directory))
                if name in CONFIGS
                else locate_checkpoint(name)
            )
            cases += [executor.submit(measure_case, path, n, device, barrier, lock) for n in sizes]
        errors = [check.exception() for check in checks]
        barrier.wait()
        errors += [case.exception() for case in cases]
    rows = [row for case in cases if not case.exception() for row in case.result()]
    hardware = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    versions = f"torch {torch.__version__}, diffusers {diffusers.__version__}"
    print_table(f"{hardware}, {versions}, {time.monotonic() - start_time:.0f} s", [COLUMNS, *rows])
    if failures := [error for error in errors if error]:
        raise BaseExceptionGroup("Some parts failed.", failures)


if __name__ == "__main__":
    typer.run(main)
