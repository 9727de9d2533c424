"""The quality metrics, on inputs for which the expected value is known."""

import sys
from itertools import permutations, product
from statistics import mean, stdev
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st

import ddim_demo as dd
from ddim_demo.evaluation import kernel_distance
from ddim_demo.evaluation.dinov2 import Dinov2Distance
from ddim_demo.evaluation.kernel_distance import compute_kernel_distance, estimate_sample_terms
from ddim_demo.evaluation.metrics import PixelMoments, compute_pixel_std, estimate_with_jackknife
from ddim_demo.evaluation.sliced_wasserstein import SLICED_WASSERSTEIN
from tests.support.helpers import estimate_diversity, sample_final
from tests.support.images import make_disc_images

SAMPLE_COUNT = 128
CORRUPTIONS = {
    "blur": lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    "noise": lambda x: x + 0.1 * torch.randn(x.shape, generator=torch.manual_seed(0)),
    "mode_collapse": lambda x: x[:2].repeat(len(x) // 2, 1, 1, 1),
    "shrink_to_mean": lambda x: x.mean(0).lerp(x, 0.5),
}


@pytest.fixture(scope="module")
def reference_images():
    return make_disc_images(600, 0)


def summarize_images(images):
    return SLICED_WASSERSTEIN.summarize_reference(SLICED_WASSERSTEIN.extract_features(images))


def estimate_distance(images, reference_images):
    features = SLICED_WASSERSTEIN.extract_features(images)
    return SLICED_WASSERSTEIN.estimate_distance(features, summarize_images(reference_images))


def estimate_noise_floor(reference_images):
    return SLICED_WASSERSTEIN.estimate_noise_floor(
        SLICED_WASSERSTEIN.extract_features(reference_images), SAMPLE_COUNT
    )


def test_held_out_images_match_noise_floor_and_standard_error(reference_images):
    held_out_sets = [make_disc_images(SAMPLE_COUNT, seed) for seed in range(1, 13)]
    distances = [estimate_distance(images, reference_images) for images in held_out_sets]
    values, errors = zip(*distances, strict=True)
    assert mean(values) == pytest.approx(estimate_noise_floor(reference_images).value, rel=0.15)
    assert 0.7 * stdev(values) < mean(errors) < 3 * stdev(values)
    diversity = estimate_diversity(held_out_sets[0], compute_pixel_std(reference_images))
    assert diversity.value == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_distance_detects_coarse_and_fine_corruptions(reference_images, corruption):
    images = make_disc_images(SAMPLE_COUNT, 1)
    clean_distance = estimate_distance(images, reference_images)
    corrupted_distance = estimate_distance(CORRUPTIONS[corruption](images), reference_images)
    assert corrupted_distance.value > clean_distance.value + SLICED_WASSERSTEIN.margin


def test_untrained_model_distance_exceeds_noise_floor(tiny):
    reference_images = make_disc_images(600, 0, size=16)
    samples = sample_final(tiny, dd.noise(tiny, range(SAMPLE_COUNT)), dd.DDIM(3)).clamp(-1, 1)
    distance = estimate_distance(samples, reference_images)
    assert distance.value > 5 * estimate_noise_floor(reference_images).value


def test_metrics_match_closed_forms_on_gaussians():
    reference_images, noise = torch.randn(2, 3000, 1, 8, 8, generator=torch.manual_seed(0))
    samples = noise / 2
    # In every direction, the quantiles of N(0, 1) and N(0, ¼) differ by ½·E|z| on average. The
    # last row of a summary is not a linear projection.
    quantiles = summarize_images(samples)[:-1]
    reference_quantiles = summarize_images(reference_images)[:-1]
    distance = (quantiles - reference_quantiles).abs().mean() / reference_quantiles.std(1).mean()
    assert float(distance) == pytest.approx(0.5 * (2 / np.pi) ** 0.5, rel=0.03)

    reference_std = compute_pixel_std(reference_images)
    assert estimate_diversity(samples, reference_std).value == pytest.approx(0.5, rel=0.01)
    assert estimate_diversity(noise[:1].expand(16, -1, -1, -1), reference_std).value < 1e-6


@given(st.lists(st.floats(-9, 9), min_size=2, max_size=16))
def test_jackknife_error_of_mean_equals_standard_error(values):
    observations = torch.tensor(values, dtype=torch.float64)
    estimate = estimate_with_jackknife(lambda subset: float(subset.mean()), observations)
    assert estimate.error == pytest.approx(stdev(values) / len(values) ** 0.5, abs=1e-9)


def test_kernel_distance_matches_pairwise_definition():
    a, b = torch.randn(9, 3, generator=torch.manual_seed(0)).double().split([4, 5])

    def compute_mean_kernel(pairs):
        return mean(float(x @ y / 3 + 1) ** 3 for x, y in pairs)

    within_set_term = sum(compute_mean_kernel(permutations(features, 2)) for features in (a, b))
    expected = within_set_term - 2 * compute_mean_kernel(product(a, b))
    assert compute_kernel_distance(a, b) == pytest.approx(expected)


@given(st.integers(3, 40), st.integers(2, 20), st.integers(1, 9))
def test_blockwise_kernel_jackknife_equals_direct_jackknife(count, reference_count, block_size):
    generator = torch.Generator().manual_seed(count)
    x, y = torch.randn(count + reference_count, 3, generator=generator).split(
        [count, reference_count]
    )

    def compute_sample_terms(subset):
        within, cross = ((subset.double() @ z.double().T / 3 + 1) ** 3 for z in (subset, y))
        return float(within[~torch.eye(len(subset), dtype=bool)].mean() - 2 * cross.mean())

    with patch.object(kernel_distance, "BLOCK_SIZE", block_size):
        actual = estimate_sample_terms(x, y)
    assert actual == pytest.approx(estimate_with_jackknife(compute_sample_terms, x))


@given(st.integers(3, 70), st.integers(1, 40))
def test_accumulated_pixel_std_is_independent_of_batch_size(count, batch_size):
    images = torch.rand(count, 3, 4, 4, generator=torch.Generator().manual_seed(count))
    moments = PixelMoments()
    for batch in images.split(batch_size):
        moments.add_images(batch)
    expected = estimate_with_jackknife(lambda subset: float(subset.double().std(0).mean()), images)
    assert moments.estimate_std() == pytest.approx(expected)


def test_noise_floor_of_large_reference_set_matches_held_out_distance():
    images = torch.randn(10_000 + 8 * 500, 1, 4, 4, generator=torch.manual_seed(0))
    features = SLICED_WASSERSTEIN.extract_features(images)
    summary = SLICED_WASSERSTEIN.summarize_reference(features[:10_000])
    held_out_distance = mean(
        SLICED_WASSERSTEIN.estimate_distance(subset, summary).value
        for subset in features[10_000:].split(500)
    )
    floor = SLICED_WASSERSTEIN.estimate_noise_floor(features[:10_000], 500)
    assert floor.value == pytest.approx(held_out_distance, rel=0.2)


def test_dinov2_download_disables_telemetry(monkeypatch):
    flags_during_download = []

    def from_pretrained(_):
        flags_during_download.append(constants.HF_HUB_DISABLE_TELEMETRY)
        return torch.nn.Identity()

    transformers = SimpleNamespace(AutoModel=SimpleNamespace(from_pretrained=from_pretrained))
    monkeypatch.setitem(sys.modules, "transformers", transformers)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    Dinov2Distance(torch.device("cpu"))
    assert flags_during_download == [True] and not constants.HF_HUB_DISABLE_TELEMETRY
