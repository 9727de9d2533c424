"""Tests of DDIM inversion, fixed-point inversion and Anderson acceleration."""

from statistics import mean

import diffusers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ddim_demo as dd
from ddim_demo.diffusion.fixed_point import solve_fixed_point
from ddim_demo.diffusion.inversion import count_inversion_calls
from ddim_demo.diffusion.metrics import compute_block_std_variation, mse, psnr
from ddim_demo.diffusion.noise import make_step_noise
from ddim_demo.images.sources import SHAPE_LABELS
from ddim_demo.jobs.image_loading import ShapeJob
from tests.support.helpers import (
    RecordingModel,
    compute_relative_error,
    make_ring_mixture,
    sample_final,
    save_random_checkpoint,
)


def reconstruct_image(model, x_0, steps, refine):
    """Invert `x_0`, and sample from the resulting x_T with DDIM."""
    return sample_final(model, dd.final(dd.invert(model, x_0, steps, refine)), dd.DDIM(steps))


@pytest.mark.parametrize("spacing", ["leading", "trailing"])
def test_ddim_inversion_matches_diffusers_and_ignores_clip_sample(tmp_path, spacing):
    unet = save_random_checkpoint(tmp_path, {"clip_sample": True})
    model = dd.load(tmp_path, "cpu", "float32")
    scheduler = diffusers.DDIMInverseScheduler(clip_sample=False, timestep_spacing=spacing)
    scheduler.set_timesteps(10)
    x = x_0 = dd.noise(model, [0])
    for t in scheduler.timesteps:
        x = scheduler.step(unet(x, t).sample, t, x).prev_sample
    assert compute_relative_error(dd.final(dd.invert(model, x_0, 10, 0, spacing)), x) < 1e-4


@given(st.integers(1, 30), st.integers(0, 4))
def test_inversion_uses_sampling_timesteps_and_documented_call_count(steps, refine):
    model = RecordingModel(make_ring_mixture(0.5, 3))
    trajectory = list(dd.invert(model, dd.noise(model, [0]), steps, refine))
    expected_count = refine * steps + 1 if refine else steps
    assert len(model.timesteps) == count_inversion_calls(steps, refine) == expected_count
    assert [step.s for step in trajectory] == model.schedule.levels(steps)[::-1]


@given(st.integers(1, 12), st.integers(0, 4))
def test_seeded_first_step_adds_noise_without_network_call(steps, refine):
    model = RecordingModel(make_ring_mixture(0.5, 3))
    x_0 = dd.noise(model, [0, 1])
    first_step, *_ = dd.invert(model, x_0, steps, refine, "quadratic", seeds=[4, 5])
    alpha_bar = model.schedule.alpha_bar(first_step.s)
    z = make_step_noise(x_0, [4, 5])()
    torch.testing.assert_close(first_step.x_next, alpha_bar**0.5 * x_0 + (1 - alpha_bar) ** 0.5 * z)
    expected_count = max(refine, 1) * (steps - 1)
    assert len(model.timesteps) == count_inversion_calls(steps, refine, True) == expected_count


def test_iterations_are_reallocated_from_low_to_high_timesteps():
    model = RecordingModel(make_ring_mixture(0.5, 3))
    dd.final(dd.invert(model, dd.noise(model, [0]), 6, 3, "leading", [0]))
    assert [model.timesteps.count(t) for t in (166, 333, 500, 666, 833)] == [3, 2, 2, 4, 4]


def test_fixed_point_inversion_converges_to_exact_inverse():
    model = make_ring_mixture(0.5)
    x_T = dd.noise(model, [0]).double()
    x_0 = sample_final(model, x_T, dd.DDIM(20))
    errors = [
        compute_relative_error(dd.final(dd.invert(model, x_0, 20, refine)), x_T)
        for refine in (0, 1, 3, 30)
    ]
    assert errors == sorted(errors, reverse=True) and errors[-1] < 1e-8


def test_inversion_supports_v_prediction(cartoon):
    x_0 = sample_final(cartoon, dd.noise(cartoon, [0]), dd.DDPM(20), [0]).clamp(-1, 1)
    ddim_mse, fixed_point_mse = (
        mse(reconstruct_image(cartoon, x_0, 20, refine), x_0) for refine in (0, 2)
    )
    assert cartoon.prediction == "v_prediction" and fixed_point_mse < min(ddim_mse / 5, 5e-4)


@pytest.mark.slow
def test_reconstruction_is_accurate_with_cifar_scheduler_config(cifar):
    x_0 = sample_final(cifar, dd.noise(cifar, [0]), dd.DDPM(10), [0]).clamp(-1, 1)
    assert mse(reconstruct_image(cifar, x_0, 20, 1), x_0) < 1e-3


@pytest.mark.parametrize("shape", SHAPE_LABELS)
def test_more_iterations_never_reduce_psnr_by_3_db(cartoon, shape):
    x_0 = ShapeJob(shape).compute_tensor(cartoon)
    psnrs = [psnr(reconstruct_image(cartoon, x_0, 20, refine), x_0) for refine in (0, 1, 2, 3, 5)]
    for index in range(1, len(psnrs)):
        # Above 45 dB, the remaining error is the accelerated backend's rounding.
        assert psnrs[index] > min(max(psnrs[:index]), 45) - 3, psnrs


@pytest.mark.slow
def test_recovered_x_T_has_unit_std_and_low_block_std_variation(faces):
    x_0 = sample_final(faces, dd.noise(faces, range(4)), dd.DDPM(20), range(4)).clamp(-1, 1)
    x_0 = (x_0 * 127.5).round() / 127.5
    x_T = dd.final(dd.invert(faces, x_0, 20, 3, "quadratic", range(4)))
    assert float(x_T.std()) == pytest.approx(1, abs=0.05)

    # The bound is relative, because 20-step samples give more variation than the real images that
    # benchmarks/inversion.py uses.
    trailing_x_T = dd.final(dd.invert(faces, x_0, 20, 2))
    trailing_variation = mean(map(compute_block_std_variation, trailing_x_T))
    assert mean(map(compute_block_std_variation, x_T)) < trailing_variation / 3

    gaussian_variation = compute_block_std_variation(dd.noise(faces, [0]))
    assert gaussian_variation == pytest.approx((2 * 192) ** -0.5, rel=0.2)
    assert compute_block_std_variation(x_T[0] * torch.linspace(0, 1, 64)) > 0.4


def test_inversion_is_unaffected_by_caller_autocast(tiny):
    x_0 = dd.noise(tiny, [0]).tanh()
    with torch.autocast("cpu", torch.bfloat16):
        actual = dd.final(dd.invert(tiny, x_0, 4, 3))
    assert torch.equal(actual, dd.final(dd.invert(tiny, x_0, 4, 3)))


def test_anderson_acceleration_solves_non_contractive_map_per_batch_element():
    slopes = torch.tensor([[-1.5, 0.9, -1.5], [0.2, -3.0, 0.2]], dtype=torch.float64)
    batched = solve_fixed_point(lambda x: slopes * x + 1, torch.zeros_like(slopes), 12)
    torch.testing.assert_close(batched, 1 / (1 - slopes), atol=1e-4, rtol=0)
    unbatched = solve_fixed_point(lambda x: slopes[:1] * x + 1, torch.zeros_like(slopes[:1]), 12)
    torch.testing.assert_close(batched[:1], unbatched)
    # The identity function has zero residuals.
    assert torch.equal(solve_fixed_point(lambda x: x, slopes, 3).round(decimals=9), slopes)
