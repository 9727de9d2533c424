"""Held-out loss, novelty and size of a trained model."""

import math
from pathlib import Path
from statistics import geometric_mean

import torch
import typer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import ddim_demo as dd
from benchmarks.common import print_table, read_images
from ddim_demo.models.checkpoint.resolve import DEFAULT_MODEL

ALPHA_BARS = (0.99, 0.95, 0.8, 0.5, 0.2, 0.03)


def compute_losses(model: dd.Model, images: torch.Tensor, draws: int) -> list[float]:
    """Return the mean squared error of ε̂ at the timesteps nearest to `ALPHA_BARS`."""
    schedule, x_0, losses = model.schedule, images.repeat(draws, 1, 1, 1).to(model.device), []
    eps = dd.noise(model, range(len(x_0)))
    for alpha_bar in ALPHA_BARS:
        t = min(range(schedule.T), key=lambda t: abs(schedule.alpha_bar(t) - alpha_bar))
        losses.append(float((model(schedule.add_noise(x_0, eps, t), t) - eps).square().mean()))
    return losses


def compute_median_nearest_distance(images: torch.Tensor, training: torch.Tensor) -> float:
    """Return the median L2 distance to the nearest training image or its mirror image."""
    candidates = torch.cat([training, training.flip(3)]).flatten(1)
    return float(torch.cdist(images.flatten(1), candidates).min(1).values.median())


def count_gflop(model: dd.Model) -> float:
    x, t = dd.noise(model, [0]), torch.zeros(1, dtype=torch.long, device=model.device)
    with (
        FlopCounterMode(display=False) as counter,
        sdpa_kernel(SDPBackend.MATH),
    ):  # It counts only this backend.
        model.network(x, t, t)
    return counter.get_total_flops() / 1e9


def main(data: Path, model: str = DEFAULT_MODEL, samples: int = 100, draws: int = 4) -> None:
    """DATA contains the directories train and test."""
    reference_model, fast_model = dd.load(model, precision="float32"), dd.load(model)
    training, test = (read_images(data / part, reference_model) for part in ("train", "test"))
    losses = compute_losses(reference_model, test, draws)
    generated = (
        dd.final(dd.sample(fast_model, dd.noise(fast_model, range(samples)), dd.DDIM(50)))
        .clamp(-1, 1)
        .cpu()
    )
    novelty = compute_median_nearest_distance(
        generated, training
    ) / compute_median_nearest_distance(test, training)
    parameters = sum(math.prod(weight.shape) for weight in reference_model.network.parameters())
    rows = [
        ["Figure", "Value"],
        ["Held-out loss", f"{geometric_mean(losses):.4f}"],
        *([f"… at ᾱ = {a}", f"{loss:.4f}"] for a, loss in zip(ALPHA_BARS, losses, strict=True)),
        [
            "The same on training images",
            f"{geometric_mean(compute_losses(reference_model, training[: len(test)], draws)):.4f}",
        ],
        ["Novelty", f"{novelty:.2f}"],
        ["Parameters", f"{parameters / 1e6:.2f} M"],
        ["GFLOP a call", f"{count_gflop(reference_model):.2f}"],
    ]
    print_table(reference_model.name, rows)


if __name__ == "__main__":
    typer.run(main)
