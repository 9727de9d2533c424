"""Accumulation of an image set's statistics in batches, so that its pixels are never all held."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ddim_demo.evaluation.metrics import PixelMoments
from ddim_demo.evaluation.results import SAMPLE_GRID_SIZE


@dataclass(frozen=True)
class ImageStatistics:
    """What an evaluation retains of a set of images.

    Attributes:
        features: The metric's features, with one row per image.
        pixel_moments: The sums from which the diversity is computed.
        first_images: Up to `SAMPLE_GRID_SIZE` images, in [-1, 1].
        fingerprint: A digest of the pixels that does not depend on the order of the images.
    """

    features: Tensor
    pixel_moments: PixelMoments
    first_images: Tensor
    fingerprint: str


def accumulate_statistics(
    batches: Iterable[Tensor], max_count: int, extract_features: Callable[[Tensor], Tensor]
) -> ImageStatistics:
    """Reduce batches of images to their statistics.

    Args:
        batches: At least one batch of shape (N, C, H, W), in [-1, 1].
        max_count: An upper bound on the total number of images.
        extract_features: Maps a batch to its features.

    Returns:
        The statistics of all the images.
    """
    features = torch.empty(0)
    pixel_moments = PixelMoments()
    first_images: list[Tensor] = []
    digests: list[bytes] = []
    for images in batches:
        batch_features, start = extract_features(images), len(digests)
        if start == 0:  # Concatenating the batches would double the peak memory.
            features = batch_features.new_empty(max_count, *batch_features.shape[1:])
        features[start : start + len(images)] = batch_features
        pixel_moments.add_images(images)
        first_images += images[: SAMPLE_GRID_SIZE - len(first_images)]
        digests += (hashlib.sha256(image.numpy().tobytes()).digest() for image in images)
    fingerprint = hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]
    return ImageStatistics(
        features[: len(digests)], pixel_moments, torch.stack(first_images), fingerprint
    )
