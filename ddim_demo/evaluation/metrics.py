"""The interface of a metric, standard errors, and pixel diversity.

Image sets have shape (N, C, H, W) and values in [-1, 1].
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

CHUNK_SIZE = 64  # Images are processed in chunks to bound the size of temporary tensors.
JACKKNIFE_GROUP_COUNT = 16
NOISE_FLOOR_SPLIT_COUNT = 12
DEFAULT_REFERENCE_COUNT = 4096  # Also the most images that the noise floor is computed from.


class Estimate(NamedTuple):
    """A statistic and its standard error, which is NaN if it is unknown."""

    value: float
    error: float


class DistanceMetric:
    """A distance between two image sets.

    It has three stages, so that features are computed once per image, and the reference set is
    summarized once for all points.

    Attributes:
        title: The name that figures display.
        margin: The largest negligible difference in distance. None omits non-inferiority tests.
        is_custom: Whether it is the user's function, of which nothing is known.
        weights_digest: Identifies the feature network's weights, if they came from a user's file.
    """

    title: str
    margin: float | None = None
    is_custom = False
    weights_digest: str | None = None

    def get_max_reference_count(self, sample_count: int) -> int:
        """Return the size of the fixed random subset that is read from a larger dataset."""
        return max(DEFAULT_REFERENCE_COUNT, sample_count)

    def extract_features(self, images: Tensor) -> Tensor:
        """Map a batch of images to features on the CPU, with one row per image."""
        raise NotImplementedError

    def summarize_reference(self, features: Tensor) -> Any:
        """Reduce the reference set's features to the `reference` of `estimate_distance`."""
        return features

    def estimate_distance(self, features: Tensor, reference: Any) -> Estimate:
        """Estimate the distance from the samples with `features` to a summarized reference set."""
        raise NotImplementedError

    def estimate_noise_floor(
        self, reference_features: Tensor, sample_count: int
    ) -> Estimate | None:
        """Estimate the distance of `sample_count` images from the reference distribution itself.

        Returns:
            None if the metric has no such estimate.
        """
        return None


def estimate_floor_from_halves(
    compute_distance: Callable[[Tensor, Tensor], float],
    reference_features: Tensor,
    sample_count: int,
    exponent: float,
) -> Estimate:
    """Compare random halves of the reference set, and rescale the distance to the actual sizes.

    Args:
        compute_distance: Maps the features of two sets to their distance.
        reference_features: The features of the reference images.
        sample_count: The size of the sample sets whose distances are compared with the floor.
        exponent: The distance between n and m images from one distribution scales as (1/n + 1/m)
            to this power.

    Returns:
        The mean and the standard deviation over the random splits.
    """
    reference_count = len(reference_features)
    subset_size = min(reference_count, DEFAULT_REFERENCE_COUNT)
    generator = torch.Generator().manual_seed(0)
    distances = []
    for _ in range(NOISE_FLOOR_SPLIT_COUNT):
        indices = torch.randperm(reference_count, generator=generator)[:subset_size]
        distances.append(compute_distance(*reference_features[indices].chunk(2)))
    scale = ((1 / sample_count + 1 / reference_count) / (4 / subset_size)) ** exponent
    return Estimate(scale * float(np.mean(distances)), scale * float(np.std(distances, ddof=1)))


def assign_jackknife_groups(count: int, start: int = 0) -> Tensor:
    """Return the group index of each of `count` observations, from the observation `start`."""
    return torch.arange(start, start + count) % JACKKNIFE_GROUP_COUNT


def compute_jackknife_error(replicates: Sequence[float]) -> float:
    """Return the standard error from the values of a statistic without each group."""
    return math.sqrt((len(replicates) - 1) * np.var(replicates))


def estimate_with_jackknife(statistic: Callable[[Tensor], float], observations: Tensor) -> Estimate:
    """Return `statistic(observations)` and its standard error by the delete-a-group jackknife.

    Args:
        statistic: A function of any subset of the observations.
        observations: Independent observations along the first dimension.
    """
    group_indices = assign_jackknife_groups(len(observations))
    replicates = [statistic(observations[group_indices != i]) for i in group_indices.unique()]
    return Estimate(statistic(observations), compute_jackknife_error(replicates))


def compute_pixel_std(images: Tensor) -> float:
    """Return the standard deviation across `images`, averaged over pixels and channels."""
    mean_image = images.mean(0)
    squared_deviation_sum = torch.zeros_like(mean_image)
    for chunk in images.split(CHUNK_SIZE):
        squared_deviation_sum += (chunk - mean_image).square().sum(0)
    return float((squared_deviation_sum / (len(images) - 1)).sqrt().mean())


class PixelMoments:
    """Each pixel's sum and sum of squares in each jackknife group, whatever the image count."""

    def __init__(self) -> None:
        self._counts = torch.zeros(JACKKNIFE_GROUP_COUNT, dtype=torch.long)

    def add_images(self, images: Tensor) -> None:
        if not self._counts.any():
            # Sums are relative to the first image, so identical images have a std of exactly 0.
            self._origin = images[0].double()
            self._sums = self._origin.new_zeros(JACKKNIFE_GROUP_COUNT, *self._origin.shape)
            self._squared_sums = torch.zeros_like(self._sums)
        group_indices = assign_jackknife_groups(len(images), int(self._counts.sum()))
        deviations = images - self._origin
        self._sums.index_add_(0, group_indices, deviations)
        self._squared_sums.index_add_(0, group_indices, deviations.square_())
        self._counts += group_indices.bincount(minlength=JACKKNIFE_GROUP_COUNT)

    def estimate_std(self) -> Estimate:
        """Estimate `compute_pixel_std` of the images, of which there must be at least three."""

        def compute_std(group_indices: Tensor) -> float:
            count = self._counts[group_indices].sum()
            sums = self._sums[group_indices].sum(0)
            squared_deviations = self._squared_sums[group_indices].sum(0) - sums.square() / count
            return float((squared_deviations.clamp(min=0) / (count - 1)).sqrt().mean())

        return estimate_with_jackknife(compute_std, self._counts.nonzero()[:, 0])
