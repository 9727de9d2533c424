"""The throughput and the peak memory of `ddim-demo sample`."""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch
import typer

import ddim_demo as dd
from benchmarks.common import format_ratio, measure_interleaved, print_table
from benchmarks.peers import load_pipeline
from ddim_demo.cli.process import configure_allocators
from ddim_demo.evaluation.batch_sampling import BATCH_SIZE, split_seeds
from ddim_demo.evaluation.sample_writer import write_samples
from ddim_demo.models.checkpoint.resolve import locate_checkpoint

MODEL = "cartoon-64"  # It has no classes, which diffusers' pipeline cannot supply.
MEMORY_SAMPLE_COUNTS = (1000, 10_000)

LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""

app = typer.Typer(add_completion=False)


@app.command("throughput")
def measure_throughput(
    model: str = MODEL, count: int = 32, steps: int = 20, repeats: int = 3
) -> None:
    """Compare with the bare network and with diffusers, all in batches of 16, after loading."""
    configure_allocators()  # As the command does.
    loaded, seeds = dd.load(model), range(count)
    pipeline = load_pipeline(locate_checkpoint(model), loaded.device)
    x = dd.noise(loaded, range(BATCH_SIZE))

    def run_bare_network(step_count: int) -> None:
        for batch in split_seeds(seeds):
            for t in loaded.schedule.levels(step_count):
                loaded.backend.forward(x[: len(batch)], t, 0)

    def run_sample(step_count: int, name: str) -> None:
        output_path = Path(tempfile.mkdtemp(dir=work_directory), name)
        write_samples(loaded, dd.DDIM(step_count), seeds, output_path, progress_label=None)

    def run_pipeline(step_count: int) -> None:
        output_directory = Path(tempfile.mkdtemp(dir=work_directory))
        for batch in split_seeds(seeds):
            generators = [torch.Generator().manual_seed(seed) for seed in batch]
            images = pipeline(len(batch), generators, num_inference_steps=step_count).images
            for seed, image in zip(batch, images, strict=True):
                image.save(output_directory / f"{seed}.png")

    runs = {
        "The bare network, on our backend": run_bare_network,
        "sample, PNGs": lambda step_count: run_sample(step_count, "samples"),
        "sample, .npz": lambda step_count: run_sample(step_count, "samples.npz"),
        "diffusers' pipeline, PNGs": run_pipeline,
    }
    with tempfile.TemporaryDirectory() as work_directory:
        times = measure_interleaved(runs, steps, repeats)
    bare_seconds, *_, pipeline_seconds = times.values()
    rows = [["Run", "Images per second", "Relative to the bare network", "Relative to diffusers"]]
    for name, seconds in times.items():
        ratios = format_ratio(bare_seconds, seconds), format_ratio(pipeline_seconds, seconds)
        rows.append([name, f"{count / median(seconds):.2f}", *ratios])
    print_table(f"{count} samples of {steps} DDIM steps. {loaded}", rows)


@app.command("memory")
def measure_memory(model: str = MODEL, steps: int = 1, out: str = "samples.npz") -> None:
    """Compare the peak resident memory at 10,000 and at 1,000 samples. POSIX only."""
    flags = [f"--model={model}", f"--steps={steps}"]
    _measure_peak_megabytes([*flags, "--count=1"], out)  # Converts the network, if necessary.
    peaks = [
        _measure_peak_megabytes([*flags, f"--count={count}"], out) for count in MEMORY_SAMPLE_COUNTS
    ]
    rows = [["Samples", "Peak memory, MB", "Ratio"]]
    for count, peak in zip(MEMORY_SAMPLE_COUNTS, peaks, strict=True):
        rows.append([f"{count:,}", f"{peak:.0f}", f"{peak / peaks[0]:.3f}"])
    print_table(f"{model}, --steps {steps} --out {out}", rows)


def _measure_peak_megabytes(flags: list[str], output_name: str) -> float:
    # On Linux a child inherits its parent's peak, so a small launcher starts the command.
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, output_name)
        command = [sys.executable, "-m", "ddim_demo", "sample", *flags, f"--out={output_path}"]
        output = subprocess.check_output([sys.executable, "-c", LAUNCHER, *command], text=True)
    return int(output.split()[-1]) * (1 if sys.platform == "darwin" else 1024) / 1e6


if __name__ == "__main__":
    app()
