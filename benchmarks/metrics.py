"""The quality metrics on real images with known corruptions."""

from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
import typer

import ddim_demo as dd
from benchmarks.common import print_table
from ddim_demo.evaluation.metrics import DEFAULT_REFERENCE_COUNT, PixelMoments, compute_pixel_std
from ddim_demo.evaluation.reference_images import ReferenceFiles
from ddim_demo.evaluation.sliced_wasserstein import SLICED_WASSERSTEIN
from ddim_demo.models.checkpoint.resolve import DEFAULT_MODEL

SAMPLES = 256


def main(
    directory: Path,
    model: str = DEFAULT_MODEL,
    summary: Annotated[Path | None, typer.Option(help="Write what the tests need here.")] = None,
) -> None:
    """DIRECTORY contains real images, of which 256 are compared with the rest."""
    loaded = dd.load(model, precision="float32")
    images = ReferenceFiles(directory, loaded.image_shape).read_images(DEFAULT_REFERENCE_COUNT)
    if summary:
        quantiles = SLICED_WASSERSTEIN.summarize_reference(
            SLICED_WASSERSTEIN.extract_features(images)
        ).half()
        np.savez(summary, quantiles=quantiles, spread=compute_pixel_std(images))
    test_images, reference_images = images[:SAMPLES], images[SAMPLES:]
    noise, features = (
        dd.noise(loaded, range(SAMPLES)).cpu(),
        SLICED_WASSERSTEIN.extract_features(reference_images),
    )
    corruptions = {
        "As they are": test_images,
        "Blurred by 3×3": F.avg_pool2d(test_images, 3, 1, 1, count_include_pad=False),
        "With noise of 4 grey levels": test_images + 4 / 127.5 * noise,
        "Four of them, repeated": test_images[:4].repeat(SAMPLES // 4, 1, 1, 1),
        "Pure noise": noise,
    }
    rows: list[list[object]] = [["Images", "Distance", "Diversity"]]
    for name, corrupted in corruptions.items():
        corrupted = torch.clamp(corrupted, -1, 1)
        moments = PixelMoments()
        moments.add_images(corrupted)
        scores = (
            SLICED_WASSERSTEIN.estimate_distance(
                SLICED_WASSERSTEIN.extract_features(corrupted),
                SLICED_WASSERSTEIN.summarize_reference(features),
            ),
            np.divide(moments.estimate_std(), compute_pixel_std(reference_images)),
        )
        rows.append([name, *("{:.3f} ± {:.3f}".format(*score) for score in scores)])
    print_table(
        "The floor is {:.3f} ± {:.3f}".format(
            *SLICED_WASSERSTEIN.estimate_noise_floor(features, SAMPLES)
        ),
        rows,
    )


if __name__ == "__main__":
    typer.run(main)
