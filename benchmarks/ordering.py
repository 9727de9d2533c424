"""Whether measured curves have the order of the DDIM paper's Table 1: η = 0, η = 1, then σ̂."""

import csv
import math
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import typer

from benchmarks.common import print_table
from ddim_demo.evaluation.metrics import Estimate
from ddim_demo.evaluation.significance import CONFIDENCE_Z_SCORE

PAPER_ORDER = ("DDIM η = 0", "DDIM η = 1", "DDPM σ̂")  # The best first.


def compare_estimates(first: Estimate, second: Estimate) -> str:
    """Say whether `first` is significantly lower than `second`."""
    z_score = (second.value - first.value) / math.hypot(first.error, second.error)
    outcome = "yes" if z_score > 0 else "no"
    return f"{outcome if abs(z_score) > CONFIDENCE_Z_SCORE else 'inconclusive'} (z = {z_score:.1f})"


def main(curves: Path) -> None:
    """CURVES is the English CSV of `ddim-demo quality --etas 0,1 --curves-of sigma_hat`."""
    with curves.open(encoding="utf-8-sig", newline="") as file:
        points = [
            row
            for row in csv.DictReader(file)
            if row["metric"] != "Diversity" and row["sampler"].startswith(("DDIM", "DDPM"))
        ]
    estimates_by_steps: dict[str, dict[str, Estimate]] = defaultdict(dict)
    for point in points:
        estimate = Estimate(float(point["value"]), float(point["standard_error"]))
        estimates_by_steps[point["steps"]][point["sampler"]] = estimate
    titles, pairs = dict.fromkeys(point["sampler"] for point in points), list(pairwise(PAPER_ORDER))
    rows = [["Steps", *titles, *(f"{first} < {second}" for first, second in pairs)]]
    for steps, estimates in estimates_by_steps.items():
        cells = ["{:.3g} ± {:.2g}".format(*estimates[title]) for title in titles]
        outcomes = [compare_estimates(estimates[a], estimates[b]) for a, b in pairs]
        rows.append([steps, *cells, *outcomes])
    print_table(f"{points[0]['metric']}, N = {points[0]['n']}", rows)


if __name__ == "__main__":
    typer.run(main)
