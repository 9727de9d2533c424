"""FID and KID. Their network, weights and values are torch-fidelity's, which is optional.

torch-fidelity gives no standard error, so that is computed here.
"""

import hashlib
import io
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddim_demo.evaluation.kernel_distance import compute_kernel_distance, estimate_sample_terms
from ddim_demo.evaluation.metrics import (
    DistanceMetric,
    Estimate,
    assign_jackknife_groups,
    compute_jackknife_error,
    estimate_floor_from_halves,
)
from ddim_demo.images.conversion import to_uint8
from ddim_demo.models.device import lock_device, use_ieee_float32
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.validation import reraise_as_parameter_error

FEATURE_LAYER = "2048"  # The last pooling layer, which papers use.
MIN_COMPARABLE_FID_SAMPLE_COUNT = 10_000
MAX_REFERENCE_COUNT = 250_000  # 2 GB of features. It covers CelebA's 202,599 images.
KID_SUBSET_COUNT, KID_SUBSET_SIZE = 100, 1000  # torch-fidelity's defaults.
RANK_TOLERANCE = 1e-12  # A smaller eigenvalue, relative to the largest, is rounding error.


class InceptionMetric(DistanceMetric):
    """A distance between Inception-v3 features. The constructor loads the network.

    Args:
        device: The device that the network runs on.
        weights_path: A state dict for torch-fidelity's network. None downloads the standard one.

    Raises:
        UserError: If torch-fidelity is missing, or the weights cannot be downloaded or read.
    """

    def __init__(self, device: torch.device, weights_path: Path | None) -> None:
        if weights_path is None:
            network = _download_network()
        else:
            with reraise_as_parameter_error("inception_weights", weights_path):
                network = _read_network(weights_path)
            with weights_path.open("rb") as file:
                self.weights_digest = hashlib.file_digest(file, "sha256").hexdigest()[:8]
        self._network, self._device = network.to(device), device

    def get_max_reference_count(self, sample_count: int) -> int:
        return MAX_REFERENCE_COUNT

    @torch.no_grad()
    def extract_features(self, images: Tensor) -> Tensor:
        pixels = to_uint8(images).expand(-1, 3, -1, -1)  # A gray image has one channel.
        with lock_device(self._device), use_ieee_float32(self._device):
            features: Tensor = self._network(pixels.to(self._device))[0].cpu()
        return features


class _GaussianFit(NamedTuple):
    statistics: dict[str, Any]  # torch-fidelity's "mu" and "sigma".
    covariance_factor: Tensor  # R, of shape (d, rank), with R·Rᵀ = "sigma".


class FrechetInceptionDistance(InceptionMetric):
    """FID (Heusel et al. 2017). It has no noise floor, since its bias has no known scaling law."""

    title = "FID"

    def summarize_reference(self, features: Tensor) -> _GaussianFit:
        from torch_fidelity.metric_fid import fid_features_to_statistics

        statistics = fid_features_to_statistics(features)
        eigenvalues, eigenvectors = torch.linalg.eigh(torch.from_numpy(statistics["sigma"]))
        is_positive = eigenvalues > RANK_TOLERANCE * eigenvalues[-1]
        return _GaussianFit(
            statistics, eigenvectors[:, is_positive] * eigenvalues[is_positive].sqrt()
        )

    def estimate_distance(self, features: Tensor, reference: _GaussianFit) -> Estimate:
        from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric

        statistics = fid_features_to_statistics(features)
        (value,) = fid_statistics_to_metric(statistics, reference.statistics, False).values()
        return Estimate(
            value, compute_jackknife_error(_compute_fid_replicates(features, reference))
        )


def _compute_fid_replicates(features: Tensor, reference: _GaussianFit) -> list[float]:
    """Return the FID without each jackknife group, less the constant tr Σ of the reference.

    tr √(Σ·R·Rᵀ) is the sum of the square roots of the eigenvalues of the symmetric Rᵀ·Σ·R. With
    fewer samples than features, their Gram matrix is smaller and has the same nonzero eigenvalues.
    """
    projections = features.double() @ reference.covariance_factor
    reference_mean = torch.from_numpy(reference.statistics["mu"])
    group_indices = assign_jackknife_groups(len(features))
    replicates = []
    for group_index in group_indices.unique():
        is_kept = group_indices != group_index
        variances, means = torch.var_mean(features[is_kept].double(), dim=0)
        centered = projections[is_kept]
        centered -= centered.mean(0)
        gram = centered @ centered.T if len(centered) < centered.shape[1] else centered.T @ centered
        eigenvalues = torch.linalg.eigvalsh(gram / (len(centered) - 1)).clamp(min=0)
        mean_term = (means - reference_mean).square().sum()
        replicates.append(float(mean_term + variances.sum() - 2 * eigenvalues.sqrt().sum()))
    return replicates


class KernelInceptionDistance(InceptionMetric):
    """KID (Bińkowski et al. 2018): the mean of the squared MMD over random subsets."""

    title = "KID"

    def estimate_distance(self, features: Tensor, reference: Tensor) -> Estimate:
        from torch_fidelity import KEY_METRIC_KID_MEAN, KEY_METRIC_KID_STD
        from torch_fidelity.metric_kid import kid_features_to_metric

        result = kid_features_to_metric(
            features,
            reference,
            kid_subsets=KID_SUBSET_COUNT,
            kid_subset_size=min(KID_SUBSET_SIZE, len(features), len(reference)),
            verbose=False,
        )
        # The value varies with the samples, and independently with the choice of subsets.
        sample_error = estimate_sample_terms(features, reference).error
        subset_error = result[KEY_METRIC_KID_STD] / math.sqrt(KID_SUBSET_COUNT)
        return Estimate(result[KEY_METRIC_KID_MEAN], math.hypot(sample_error, subset_error))

    def estimate_noise_floor(self, reference_features: Tensor, sample_count: int) -> Estimate:
        return estimate_floor_from_halves(
            compute_kernel_distance, reference_features, sample_count, exponent=1
        )


def _import_network_class() -> Any:
    try:
        from torch_fidelity import FeatureExtractorInceptionV3
    except ImportError as error:
        raise UserError(
            tr(
                "FID and KID require the torch-fidelity package, which is in the extra "
                "ddim-demo[fid]. Run pip install torch-fidelity. {error}",
                error=str(error),
            )
        ) from None
    return FeatureExtractorInceptionV3


def _download_network() -> Any:
    network_class = _import_network_class()
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3

    try:
        return network_class("inception-v3-compat", [FEATURE_LAYER])
    except OSError as error:
        raise UserError(
            tr(
                "The Inception weights could not be downloaded ({error}). Fetch {url}, and give "
                "its path as --inception-weights or, in Python, inception_weights=.",
                error=str(error),
                url=URL_INCEPTION_V3,
            )
        ) from error


def _read_network(weights_path: Path) -> Any:
    network_class = _import_network_class()
    try:
        # torch-fidelity would unpickle the file without restriction, which can run code.
        torch.save(torch.load(weights_path, "cpu", weights_only=True), buffer := io.BytesIO())
        buffer.seek(0)
        return network_class("inception-v3-compat", [FEATURE_LAYER], buffer)
    except Exception as error:  # torch.load raises many exception types on a corrupt file.
        raise UserError(
            tr(
                "{path} is not a state dict of torch-fidelity's Inception-v3 ({error_type}).",
                path=weights_path,
                error_type=type(error).__name__,
            )
        ) from error
