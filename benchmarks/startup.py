"""The time of `--help`, and of a first command against a later one."""

import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from statistics import median

import typer

from benchmarks.common import format_ratio, measure_seconds, print_table

COMPARISONS = {"compare": [], "compare --ddpm-steps 50": ["--ddpm-steps=50"]}


def measure_subprocess_seconds(*arguments: str, **environment: str) -> float:
    options = {"env": os.environ | environment, "check": True, "capture_output": True}
    return measure_seconds(partial(subprocess.run, [sys.executable, *arguments], **options))


def main(repeats: int = 3) -> None:
    """A first run has an empty cache directory. Linux only, where XDG_CACHE_HOME selects it."""
    pairs = defaultdict(list)
    for _ in range(repeats):
        pairs["--help", "import torch"].append(
            (
                measure_subprocess_seconds("-m", "ddim_demo", "--help"),
                measure_subprocess_seconds("-c", "import torch"),
            )
        )
        for name, flags in COMPARISONS.items():
            with tempfile.TemporaryDirectory() as directory:
                command = ["-m", "ddim_demo", "compare", *flags, f"--out={directory}/figure.png"]
                first, later = (
                    measure_subprocess_seconds(*command, XDG_CACHE_HOME=directory) for _ in range(2)
                )
            pairs[f"The first {name}", "A later one"].append((first, later))
    rows = [["Command", "Seconds", "Baseline", "Seconds", "Ratio"]]
    for (name, baseline_name), times in pairs.items():
        seconds, baseline_seconds = zip(*times, strict=True)
        row = [name, f"{median(seconds):.2f}", baseline_name, f"{median(baseline_seconds):.2f}"]
        rows.append([*row, format_ratio(seconds, baseline_seconds)])
    print_table("Start-up", rows)


if __name__ == "__main__":
    typer.run(main)
