"""Whole DDIM runs against diffusers and its tuned forms, then all the other timings.

The contenders are interleaved, and each ratio is the median of the per-repeat ratios.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import diffusers
import torch
import typer
from huggingface_hub.constants import HF_HUB_CACHE

import ddim_demo as dd
from benchmarks import classroom, concurrency, features, interfaces, page, peers, startup
from benchmarks.client import PageClient
from benchmarks.common import format_ratio, measure_interleaved, print_table, run_server
from benchmarks.random_checkpoints import save_random_checkpoint
from ddim_demo.diffusion.metrics import psnr
from ddim_demo.models.backends import selection
from ddim_demo.models.checkpoint.resolve import CIFAR_MODEL, DEFAULT_MODEL, locate_checkpoint

STEPS = 50
# As large as the default model, but without classes, which diffusers' pipeline cannot supply.
UNCONDITIONAL_MODEL = "cartoon-64"


def sample_batch(model: dd.Model, batch: int, steps: int) -> torch.Tensor:
    return dd.final(dd.sample(model, dd.noise(model, range(batch)), dd.DDIM(steps))).cpu()


def load_without_bfloat16(name: str) -> dd.Model:
    """Load the model as on a CPU without bfloat16 support."""
    original_check, selection.has_fast_bfloat16 = selection.has_fast_bfloat16, lambda device: False
    try:
        return dd.load(name)
    finally:
        selection.has_fast_bfloat16 = original_check


def measure_single_image(name: str, repeats: int, compiled: bool) -> None:
    model, reference_model = dd.load(name), dd.load(name, precision="float32")
    pipeline, x_T = peers.load_pipeline(locate_checkpoint(name), model.device), dd.noise(model, [0])
    runs: dict[str, Callable[[int], object]] = {
        "diffusers' pipeline": lambda steps: pipeline(num_inference_steps=steps, output_type="np"),
        "ours": partial(sample_batch, model, 1),
    }
    is_cpu = model.device.type == "cpu"
    if is_cpu and model.execution.compute_dtype != "float32":
        runs["ours, without bfloat16"] = partial(sample_batch, load_without_bfloat16(name), 1)
    peer_compilers = (peers.CPU_PEERS if is_cpu else {}) | (
        peers.COMPILED_PEERS if compiled else {}
    )
    for peer, compile_peer in peer_compilers.items():
        forward = compile_peer(
            peers.PeerNetwork(pipeline.unet).eval(), (x_T, torch.tensor([999], device=model.device))
        )
        runs[f"diffusers' UNet, {peer}"] = partial(
            peers.run_sampling_loop, forward, pipeline.scheduler, x_T
        )
    times = measure_interleaved(runs, STEPS, repeats)
    rows = [["Contender", "ms a step", "Against the pipeline", "Ours against it"]]
    for contender, seconds in times.items():
        ratios = (
            format_ratio(times["diffusers' pipeline"], seconds),
            format_ratio(seconds, times["ours"]),
        )
        rows.append([contender, f"{1000 * median(seconds) / STEPS:.1f}", *ratios])
    print_table(f"{model}: one image, {STEPS} steps", rows)
    fast = torch.cat(
        [dd.final(dd.sample(model, dd.noise(model, [seed]), dd.DDIM(STEPS))) for seed in range(8)]
    )
    median_psnr = median(map(psnr, fast.cpu(), sample_batch(reference_model, 8, STEPS)))
    print(f"Median PSNR against float32 over 8 seeds: {median_psnr:.1f} dB")


def measure_batches(random_256: Path) -> None:
    rows = [["Model", "Batch", "Steps", "diffusers, s", "Ours, s", "Ratio"]]
    for name, cases in (
        (UNCONDITIONAL_MODEL, ((8, 20), (64, 4))),
        (CIFAR_MODEL, ((8, 10), (64, 2))),
        (random_256, ((1, 2),)),
    ):
        model = dd.load(name)
        pipeline = peers.load_pipeline(locate_checkpoint(name), model.device)
        for batch, steps in cases:
            runs = {
                "diffusers": lambda steps, b=batch, p=pipeline: p(
                    b, num_inference_steps=steps, output_type="np"
                ),
                "ours": partial(sample_batch, model, batch),
            }
            times = measure_interleaved(runs, steps, repeats=1 if model.device.type == "cpu" else 5)
            seconds = (f"{median(timings):.2f}" for timings in times.values())
            rows.append(
                [model.name, str(batch), str(steps), *seconds, format_ratio(*times.values())]
            )
    print_table("Batches, and large images", rows)


def measure_peak_memory(cache: str) -> float:
    """Return the peak GB of a server that runs 1000 steps on the default model and on CIFAR-10."""
    with run_server(XDG_CACHE_HOME=cache, HF_HUB_CACHE=HF_HUB_CACHE) as server:
        client = PageClient(server.url)
        states = [client.run_tab("compare", name)["state"] for name in (DEFAULT_MODEL, CIFAR_MODEL)]
        assert states == ["done", "done"]
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0]) / 1e9


def main(repeats: int = 3, compiled: bool = True, browser: bool = True) -> None:
    """--no-compiled leaves out torch.compile, which needs a C++ compiler and a minute."""
    print(f"{os.cpu_count()} cores, torch {torch.__version__}, diffusers {diffusers.__version__}")
    for name in (UNCONDITIONAL_MODEL, CIFAR_MODEL):
        measure_single_image(name, repeats, compiled)
    with tempfile.TemporaryDirectory() as directory:
        measure_batches(save_random_checkpoint("random-256", Path(directory)))
    if sys.platform == "linux":  # Only Linux reports a process's peak memory.
        with tempfile.TemporaryDirectory() as cache:
            gigabytes = measure_peak_memory(cache)
        print(f"\nPeak memory of the server, on its first launch: {gigabytes:.2f} GB")
    concurrency.main()
    classroom.main()
    features.main()
    startup.main()
    interfaces.main()
    if browser:
        page.main()


if __name__ == "__main__":
    typer.run(main)
