"""The sliced Wasserstein distance, which is the default metric because it needs no download.

Image sets have shape (N, C, H, W) and values in [-1, 1].
"""

import math
from statistics import mean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ddim_demo.evaluation.metrics import (
    CHUNK_SIZE,
    DistanceMetric,
    Estimate,
    estimate_floor_from_halves,
    estimate_with_jackknife,
)

POOLED_SIZE = 16
POOLED_DIRECTION_COUNT = 128
PATCH_SIZE = 4
MAX_PATCHES_PER_AXIS = 12
PATCH_DIRECTION_COUNT = 32
QUANTILE_COUNT = 32
# Added to a patch's RMS before the logarithm, so that noise below 4 gray levels has little effect.
PATCH_RMS_OFFSET = 4 / 127.5


def _project_chunk(images: Tensor) -> Tensor:
    """Project each pooled image, and patches of its high-pass residual, onto random directions.

    Returns:
        Shape (N, POOLED_DIRECTION_COUNT + PATCH_DIRECTION_COUNT * patch_count).
    """
    image_count, channels, height, width = images.shape
    pooled = F.adaptive_avg_pool2d(images, (min(POOLED_SIZE, height), min(POOLED_SIZE, width)))
    pooled_directions = _sample_unit_directions(POOLED_DIRECTION_COUNT, *pooled.shape[1:])
    pooled_projections = F.conv2d(pooled, pooled_directions).view(image_count, -1)

    high_pass = images - F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
    size = min(PATCH_SIZE, height, width)
    stride = [math.ceil(length / MAX_PATCHES_PER_AXIS) for length in (height, width)]
    patch_directions = _sample_unit_directions(PATCH_DIRECTION_COUNT, channels, size, size)
    patch_projections = F.conv2d(high_pass, patch_directions, stride=stride)
    return torch.cat([pooled_projections, patch_projections.reshape(image_count, -1)], dim=1)


def _sample_unit_directions(*shape: int) -> Tensor:
    """Return unit-norm convolution filters of shape (count, C, H, W), from a fixed seed."""
    directions = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return F.normalize(directions, dim=(1, 2, 3))  # type: ignore[arg-type]


def _compute_quantiles(projections: Tensor) -> Tensor:
    """Return the quantiles along each direction, treating all images' patches as one population.

    Returns:
        Shape (POOLED_DIRECTION_COUNT + PATCH_DIRECTION_COUNT + 1, QUANTILE_COUNT). The last row
        is for the logarithm of the patches' RMS.
    """
    pooled = projections[:, :POOLED_DIRECTION_COUNT].T
    patches = projections[:, POOLED_DIRECTION_COUNT:]
    patches = patches.unflatten(1, (PATCH_DIRECTION_COUNT, -1)).transpose(0, 1).flatten(1)
    # Edges dominate the linear projections. The logarithm exposes weak noise in flat regions.
    log_rms = (patches.square().mean(0, keepdim=True).sqrt() + PATCH_RMS_OFFSET).log()
    probabilities = (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT
    quantiles = [
        np.sort(values.numpy())[:, (probabilities * values.shape[1]).astype(int)]
        for values in (pooled, patches, log_rms)
    ]
    return torch.tensor(np.concatenate(quantiles))


def _compute_wasserstein_distance(quantiles: Tensor, reference_quantiles: Tensor) -> float:
    """Average the pooled, patch and log-RMS distances, each divided by its reference std.

    In one dimension, the 1-Wasserstein distance is the mean absolute difference of quantiles.
    """
    row_counts = [POOLED_DIRECTION_COUNT, PATCH_DIRECTION_COUNT, 1]
    distance_groups = (quantiles - reference_quantiles).abs().mean(1).split(row_counts)
    std_groups = reference_quantiles.std(1).split(row_counts)
    return mean(
        float(distances.sum() / stds.sum().clamp(min=1e-3))
        for distances, stds in zip(distance_groups, std_groups, strict=True)
    )


class SlicedWassersteinDistance(DistanceMetric):
    """The default metric.

    Pooling alone would hide residual noise, so high-pass patches are compared too, as in the sliced
    Wasserstein distance of Karras et al. 2018.
    """

    title = "sliced Wasserstein"
    margin = 0.05

    def extract_features(self, images: Tensor) -> Tensor:
        return torch.cat([_project_chunk(chunk) for chunk in images.split(CHUNK_SIZE)])

    def summarize_reference(self, features: Tensor) -> Tensor:
        return _compute_quantiles(features)

    def estimate_distance(self, features: Tensor, reference: Tensor) -> Estimate:
        return estimate_with_jackknife(
            lambda subset: _compute_wasserstein_distance(_compute_quantiles(subset), reference),
            features,
        )

    def estimate_noise_floor(self, reference_features: Tensor, sample_count: int) -> Estimate:
        def compute_distance(first: Tensor, second: Tensor) -> float:
            return _compute_wasserstein_distance(*map(_compute_quantiles, (first, second)))

        return estimate_floor_from_halves(
            compute_distance, reference_features, sample_count, exponent=0.5
        )


SLICED_WASSERSTEIN = SlicedWassersteinDistance()
