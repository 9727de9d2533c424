"""Tests of seeded initial noise and per-step noise."""

import diffusers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ddim_demo as dd
from ddim_demo.diffusion.noise import make_step_noise
from tests.support.helpers import compute_relative_error, make_ring_mixture, sample_final


def test_seeded_noise_matches_diffusers(tiny):
    generators = [torch.Generator().manual_seed(seed) for seed in (0, 41)]
    expected = diffusers.utils.torch_utils.randn_tensor((2, *tiny.shape), generators)
    assert torch.equal(dd.noise(tiny, [0, 41]), expected)


@pytest.mark.parametrize("sampler", [dd.DDPM(10), dd.DDIM(10, 0.5)])
def test_seeded_sample_is_independent_of_batch(tiny, sampler):
    batched = sample_final(tiny, dd.noise(tiny, [4, 5, 6]), sampler, [4, 5, 6])
    unbatched = sample_final(tiny, dd.noise(tiny, [5]), sampler, [5])
    assert compute_relative_error(unbatched[0], batched[1]) < 1e-4


@given(st.integers(0, 2**32 - 1))
def test_step_noise_is_independent_of_x_T(seed):
    x_T = dd.noise(make_ring_mixture(1, 5000), [seed])
    draw_noise = make_step_noise(x_T, [seed])
    samples = torch.cat([x_T, draw_noise(), draw_noise()]).flatten(1)
    assert (torch.corrcoef(samples) - torch.eye(3)).abs().max() < 0.05
