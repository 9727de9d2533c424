"""DDIM inversion: the reconstruction error, and whether the recovered x_T is Gaussian."""

from pathlib import Path
from statistics import mean, median

import typer
from torch import Tensor

import ddim_demo as dd
from benchmarks.common import print_table, read_images
from ddim_demo.diffusion.inversion import count_inversion_calls
from ddim_demo.diffusion.metrics import (
    compute_block_std_variation,
    compute_cosine_similarity,
    mse,
    psnr,
)
from ddim_demo.models.checkpoint.resolve import CIFAR_MODEL
from ddim_demo.tabs.invert_methods import PAPER_ERRORS

CASES = ((10, 0), (10, 1), (20, 0), (20, 1), (50, 0), (50, 1))  # (steps, refine)
STEPS, REFINE = 20, 3  # The Invert tab's defaults.
SEEDS = range(10_000, 10_016)


def evaluate_page_settings(model: dd.Model, images: Tensor) -> list[list[object]]:
    ddim = dd.DDIM(STEPS, spacing="quadratic")
    x_T = dd.final(dd.invert(model, images, STEPS, REFINE, "quadratic", range(len(images))))
    reconstructions = dd.final(dd.sample(model, x_T, ddim)).cpu()
    true_noise = dd.noise(model, SEEDS)
    samples = dd.final(dd.sample(model, true_noise, ddim))
    recovered_noise = dd.final(dd.invert(model, samples, STEPS, REFINE, "quadratic"))
    metrics = {
        "Std of x_T": [float(x.std()) for x in x_T],
        "Variation of local std": list(map(compute_block_std_variation, x_T)),
        "PSNR, dB": list(map(psnr, reconstructions, images)),
        f"Cosine with the seed's x_T, {len(SEEDS)} seeds": list(
            map(compute_cosine_similarity, true_noise, recovered_noise)
        ),
    }
    rows = [
        [name, *(f"{statistic(v):.3g}" for statistic in (median, min, max))]
        for name, v in metrics.items()
    ]
    return [["", "Median", "Least", "Most"], *rows]


def compare_with_paper(model: dd.Model, images: Tensor) -> list[list[object]]:
    rows: list[list[object]] = [
        ["Steps", "`refine`", "Inversion NFE", "Mean", "Median", "The paper's", "Std of x_T"]
    ]
    for steps, refine in CASES:
        x_T = dd.final(dd.invert(model, images, steps, refine))
        errors = list(map(mse, dd.final(dd.sample(model, x_T, dd.DDIM(steps))).cpu(), images))
        metrics = (f"{value:.1e}" for value in (mean(errors), median(errors), PAPER_ERRORS[steps]))
        rows.append(
            [steps, refine, count_inversion_calls(steps, refine), *metrics, f"{x_T.std():.2f}"]
        )
    return rows


def main(
    directory: Path,
    model: str = CIFAR_MODEL,
    float32: bool = True,
    count: int = 64,
    paper: bool = False,
) -> None:
    """DIRECTORY contains test images. --paper uses trailing timesteps, as Table 2 does."""
    loaded = dd.load(model).in_float32 if float32 else dd.load(model)
    images = read_images(directory, loaded, count)
    make_table = compare_with_paper if paper else evaluate_page_settings
    print_table(f"{len(images)} images, {loaded}", make_table(loaded, images))


if __name__ == "__main__":
    typer.run(main)
