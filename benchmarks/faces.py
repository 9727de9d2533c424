"""Symmetry and class accuracy of a model of the cartoon faces."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

import ddim_demo as dd
from benchmarks.common import print_table, read_images
from ddim_demo.models.checkpoint.resolve import DEFAULT_MODEL

STEPS = 20
GLASSES = ("glasses", "no glasses")


def compute_iris_mismatch_rate(faces: Tensor) -> float:
    """Return the fraction of faces whose irises differ in hue by more than 8 of 255."""
    difference = (faces[:, :, 30:34, 21:26] - faces[:, :, 30:34, 38:43]).mean((2, 3)) * 127.5
    return float(((difference - difference.mean(1, keepdim=True)).norm(dim=1) > 8).float().mean())


def compute_asymmetry(faces: Tensor) -> float:
    """Return the median RMSE, on [0, 255], between the eye region and its mirror image."""
    eye_region = faces[:, :, 24:40, 14:50] * 127.5
    return float((eye_region - eye_region.flip(3)).square().mean((1, 2, 3)).sqrt().median())


def sample_images(model: dd.Model, seeds: range) -> Tensor:
    return dd.final(dd.sample(model, dd.noise(model, seeds), dd.DDIM(STEPS))).clamp(-1, 1).cpu()


def read_labeled_images(
    directory: Path, labels: Sequence[str], model: dd.Model
) -> tuple[Tensor, Tensor]:
    groups = [read_images(directory / label, model) for label in labels]
    return torch.cat(groups), torch.cat([torch.full([len(g)], i) for i, g in enumerate(groups)])


def train_classifier(images: Tensor, classes: Tensor, steps: int = 600) -> nn.Module:
    torch.manual_seed(0)
    network = nn.Sequential()
    for inputs, outputs in ((3, 16), (16, 32), (32, 64), (64, 64)):
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1)
        network.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU()])
    network.extend([nn.Flatten(), nn.Linear(64 * 4 * 4, int(classes.max()) + 1)])
    optimizer = torch.optim.AdamW(network.parameters())
    lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, steps)
    for _ in range(steps):
        indices = torch.randint(len(images), (32,))
        batch = images[indices] + 0.05 * torch.randn_like(images[indices])
        optimizer.zero_grad()
        F.cross_entropy(network(batch), classes[indices]).backward()
        optimizer.step()
        lr_scheduler.step()
    return network.eval().requires_grad_(False)


def measure_class_accuracy(
    model: dd.Model, data: Path, labels: Sequence[str], seeds: range, scale: float
) -> list[list[str]]:
    """Count a classifier's detections of each label in test images that have it, in unconditional
    samples, and in samples guided toward it."""
    classifier = train_classifier(*read_labeled_images(data / "train", labels, model))
    test, test_classes = read_labeled_images(data / "test", labels, model)
    unconditional, rows = sample_images(model, seeds), []
    for index, label in enumerate(labels):
        conditional = sample_images(dd.guided(model, label, scale), seeds)
        matches = (
            classifier(x).argmax(1) == index
            for x in (test[test_classes == index], unconditional, conditional)
        )
        rows.append([label, *(f"{int(hits.sum())} of {len(hits)}" for hits in matches)])
    return rows


def main(
    data: Path,
    model: str = DEFAULT_MODEL,
    first_seed: int = 10_000,
    samples: int = 256,
    samples_per_label: int = 100,
    scale: float = 3,
) -> None:
    """DATA contains the directories train and test, each with a subdirectory per class."""
    loaded = dd.load(model)
    reference_images, _ = read_labeled_images(data / "train", GLASSES, loaded)
    faces = {
        "The data": reference_images,
        loaded.name: sample_images(loaded, range(first_seed, first_seed + samples)),
    }
    rows = [
        [name, f"{compute_iris_mismatch_rate(x):.0%}", f"{compute_asymmetry(x):.1f}"]
        for name, x in faces.items()
    ]
    print_table(f"{STEPS} DDIM steps, no class", [["", "Mismatched irises", "Asymmetry"], *rows])

    if loaded.labels and samples_per_label:
        seeds = range(first_seed, first_seed + samples_per_label)
        hair = [label for label in loaded.labels if label not in GLASSES]
        rows = [
            row
            for label_group in (hair, GLASSES)
            for row in measure_class_accuracy(loaded, data, label_group, seeds, scale)
        ]
        names = ["Class", "Test images with it", "Samples, no class", f"Guided, scale {scale:g}"]
        print_table("Where a classifier finds each label", [names, *rows])


if __name__ == "__main__":
    typer.run(main)
