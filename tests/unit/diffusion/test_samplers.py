"""Tests of the samplers and the sampling loop, against diffusers and analytic solutions."""

import math
from dataclasses import dataclass
from itertools import pairwise

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ddim_demo as dd
from tests.support.helpers import (
    RecordingModel,
    compute_relative_error,
    make_ring_mixture,
    sample_final,
    save_random_checkpoint,
)


@pytest.fixture(scope="module", params=["epsilon", "v_prediction"])
def checkpoint(request, tmp_path_factory):
    """One random checkpoint as (our model, diffusers' UNet, the scheduler config)."""
    directory = tmp_path_factory.mktemp("checkpoint")
    scheduler_config = {"prediction_type": request.param}
    unet = save_random_checkpoint(directory, scheduler_config)
    return dd.load(directory, "cpu", "float32"), unet, scheduler_config


def sample_with_diffusers(unet, scheduler, x, **step_kwargs):
    for t in scheduler.timesteps:
        x = scheduler.step(unet(x, t).sample, t, x, **step_kwargs).prev_sample
    return x


def make_step_noise_generator(seed):
    """Create the per-step noise generator that docs/python.md specifies for `seed`."""
    derived_seed = int(np.random.SeedSequence([1, seed]).generate_state(1)[0])
    return torch.Generator().manual_seed(derived_seed)


@pytest.mark.parametrize("spacing", ["leading", "trailing"])
@pytest.mark.parametrize(("eta", "clip"), [(0, False), (0.4, False), (1, True)])
def test_ddim_matches_diffusers(checkpoint, spacing, eta, clip):
    model, unet, config = checkpoint
    scheduler = diffusers.DDIMScheduler(clip_sample=clip, timestep_spacing=spacing, **config)
    scheduler.set_timesteps(10)
    x_T, generator = dd.noise(model, [3]), make_step_noise_generator(5)
    expected = sample_with_diffusers(
        unet, scheduler, x_T, eta=eta, generator=generator, use_clipped_model_output=clip
    )
    actual = sample_final(model, x_T, dd.DDIM(10, eta, spacing, clip), [5])
    assert compute_relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize(
    ("variance", "spacing", "clip"),
    [("small", "trailing", False), ("small", "quadratic", True), ("large", "leading", False)],
)
def test_ddpm_matches_diffusers(checkpoint, variance, spacing, clip):
    model, unet, config = checkpoint
    scheduler = diffusers.DDPMScheduler(
        variance_type=f"fixed_{variance}", clip_sample=clip, **config
    )
    scheduler.set_timesteps(timesteps=model.schedule.levels(13, spacing))
    x_T = dd.noise(model, [3])
    expected = sample_with_diffusers(unet, scheduler, x_T, generator=make_step_noise_generator(5))
    actual = sample_final(model, x_T, dd.DDPM(13, variance, spacing, clip), [5])
    assert compute_relative_error(actual, expected) < 2e-4


def test_dpm_solver_matches_diffusers(checkpoint):
    model, unet, config = checkpoint
    scheduler = diffusers.DPMSolverMultistepScheduler(**config)
    scheduler.set_timesteps(timesteps=model.schedule.levels(20, "quadratic"))
    x_T = dd.noise(model, [3])
    expected = sample_with_diffusers(unet, scheduler, x_T)
    assert compute_relative_error(sample_final(model, x_T, dd.DPMSolver(20)), expected) < 1e-4


def test_heun_matches_diffusers(checkpoint):
    model, unet, config = checkpoint
    scheduler = diffusers.HeunDiscreteScheduler(beta_start=1e-4, beta_end=0.02, **config)
    scheduler.set_timesteps(timesteps=model.schedule.levels(9, "quadratic"))
    x_T = dd.noise(model, [3])
    y = x_T / math.sqrt(model.schedule.alpha_bar(999))  # The scheduler's state is y = x / √ᾱ.
    for t in scheduler.timesteps:
        y = scheduler.step(unet(scheduler.scale_model_input(y, t), t).sample, t, y).prev_sample
    recording_model = RecordingModel(model)
    assert compute_relative_error(sample_final(recording_model, x_T, dd.Heun(9)), y) < 1e-4
    assert recording_model.timesteps == scheduler.timesteps.tolist()
    assert len(recording_model.timesteps) == 17


@pytest.mark.parametrize("schedule", [dd.Schedule.cosine(), dd.Schedule.flow()])
@pytest.mark.parametrize("steps", [10, 20, 50])
def test_heun_samples_a_gaussian_from_a_start_with_no_signal(schedule, steps):
    def predict_optimal_v(x, t):  # For data from N(0, 0.5²).
        alpha_bar = schedule.alpha_bar(int(t[0]))
        return math.sqrt(alpha_bar * (1 - alpha_bar)) * 0.75 * x / (1 - 0.75 * alpha_bar)

    model = dd.wrap(predict_optimal_v, schedule, (1, 4, 4), "v")
    x_T = dd.noise(model, [0])
    assert compute_relative_error(sample_final(model, x_T, dd.Heun(steps)), 0.5 * x_T) < 1 / steps


def test_heun_clips_both_predictions():
    model = make_ring_mixture(0.05)
    x_t = model.schedule.add_noise(torch.full((1, 200, 2), 1.41), dd.noise(model, [0]), 20)
    step = next(dd.sample(model, x_t, dd.Heun(clip=True), levels=[20, 10]))
    # Both evaluations clamp x̂₀ to 1, so they give the same ε̂, and the step equals Euler's.
    torch.testing.assert_close(step.x_next, model.schedule.add_noise(step.x0_hat, step.eps, 10))


@given(st.lists(st.integers(0, 999), min_size=1, max_size=8, unique=True), st.integers(0, 7))
def test_sampling_follows_custom_timesteps_and_resumes_from_any_step(timesteps, start_index):
    model, timesteps = make_ring_mixture(0.3, 20), sorted(timesteps, reverse=True)
    steps = list(dd.sample(model, dd.noise(model, [0]), dd.DDIM(), levels=torch.tensor(timesteps)))
    assert [(step.t, step.s) for step in steps] == list(pairwise([*timesteps, -1]))
    start_index %= len(timesteps)
    remaining_timesteps = np.array(timesteps[start_index:])
    resumed = dd.sample(model, steps[start_index].x_t, dd.DDIM(), levels=remaining_timesteps)
    assert torch.equal(dd.final(resumed), steps[-1].x_next)


def test_sampling_from_intermediate_timestep_matches_diffusers(checkpoint):
    model, unet, config = checkpoint
    scheduler = diffusers.DDPMScheduler(clip_sample=False, **config)
    scheduler.set_timesteps(timesteps=[600, 300, 50])
    x_t = dd.noise(model, [3])
    expected = sample_with_diffusers(unet, scheduler, x_t, generator=make_step_noise_generator(5))
    actual = dd.final(dd.sample(model, x_t, dd.DDPM(), [5], levels=[600, 300, 50]))
    assert compute_relative_error(actual, expected) < 1e-4


def test_sampler_written_for_version_0_1_is_supported(tiny):
    @dataclass(frozen=True)
    class LegacySampler:
        steps: int = 5
        spacing: str = "trailing"
        clip: bool = False

        # Version 0.1 used these parameter names, so `sample` must call `step` positionally.
        def step(self, hop, z, before):
            assert before is None or before.alpha_bar_s == hop.alpha_bar_t
            assert hop.x_t.shape == z().shape
            return hop.alpha_bar_s**0.5 * hop.x0_hat + (1 - hop.alpha_bar_s) ** 0.5 * hop.eps

    x_T = dd.noise(tiny, [0])
    expected = sample_final(tiny, x_T, dd.DDIM(5))
    torch.testing.assert_close(sample_final(tiny, x_T, LegacySampler()), expected)


def test_to_image_accepts_batch_size_one(tiny):
    x = dd.noise(tiny, [0])
    assert dd.to_image(x) == dd.to_image(x[0])


@pytest.mark.slow
def test_ddim_and_ddpm_match_diffusers_on_cifar_weights(cifar, cifar_directory):
    unet = diffusers.UNet2DModel.from_pretrained(cifar_directory).requires_grad_(False)
    ddim_scheduler = diffusers.DDIMScheduler(clip_sample=False, timestep_spacing="trailing")
    ddim_scheduler.set_timesteps(10)
    ddpm_scheduler = diffusers.DDPMScheduler(clip_sample=False)
    ddpm_scheduler.set_timesteps(timesteps=cifar.schedule.levels(10))
    x_T = dd.noise(cifar, [0])
    for sampler, scheduler in ((dd.DDIM(10), ddim_scheduler), (dd.DDPM(10), ddpm_scheduler)):
        generator = make_step_noise_generator(1)
        expected = sample_with_diffusers(unet, scheduler, x_T, generator=generator)
        assert compute_relative_error(sample_final(cifar, x_T, sampler, [1]), expected) < 1e-3


@given(
    st.integers(1, 60),
    st.sampled_from(["trailing", "leading", "quadratic"]),
    st.booleans(),
    st.booleans(),
)
def test_ddim_eta_one_matches_ddpm(steps, spacing, clip, use_cosine_schedule):
    model = make_ring_mixture(0.3, 20, dd.Schedule.cosine() if use_cosine_schedule else None)
    x_T = dd.noise(model, [0]).double()
    ddim_output = sample_final(model, x_T, dd.DDIM(steps, 1, spacing, clip), [1])
    ddpm_output = sample_final(model, x_T, dd.DDPM(steps, "small", spacing, clip), [1])
    torch.testing.assert_close(ddim_output, ddpm_output, atol=1e-6, rtol=0)


@pytest.mark.parametrize("steps", range(1, 9))
def test_ddim_eta_one_is_finite_on_cosine_schedule(steps):
    model = make_ring_mixture(0.3, 20, dd.Schedule.cosine())
    assert sample_final(model, dd.noise(model, [0]), dd.DDIM(steps, 1), [0]).isfinite().all()


@pytest.mark.parametrize(
    "sampler", [dd.DDPM(10, "large"), dd.DDPM(10), dd.DDIM(10, 1), dd.DPMSolver(10)]
)
def test_last_step_adds_no_noise(sampler):
    model = make_ring_mixture(0.3)
    *_, last_step = dd.sample(model, dd.noise(model, [0]), sampler, [0])
    torch.testing.assert_close(last_step.x_next, last_step.x0_hat)


def test_steps_are_consecutive_and_evaluate_network_once_each():
    model = RecordingModel(make_ring_mixture(0.3))
    steps = list(dd.sample(model, dd.noise(model, [0]), dd.DDIM(13)))
    expected_timesteps = [1000 * i // 13 - 1 for i in range(13, 0, -1)]
    assert model.timesteps == [step.t for step in steps] == expected_timesteps
    for step, next_step in pairwise(steps):
        assert step.s == next_step.t and step.x_next is next_step.x_t
        # At η = 0, x_s is the forward process at timestep s with the same x̂₀ and ε̂.
        expected = model.schedule.add_noise(step.x0_hat, step.eps, step.s)
        torch.testing.assert_close(step.x_next, expected)


def test_clip_clamps_x0_prediction_but_not_x_t():
    model = make_ring_mixture(0.3)
    steps = list(dd.sample(model, dd.noise(model, [0]), dd.DDIM(10, clip=True)))
    assert max(step.x0_hat.abs().max() for step in steps) == 1 < steps[1].x_t.abs().max()


@pytest.mark.parametrize(
    "sampler",
    [dd.DDPM(), dd.DDPM(variance="large"), dd.DDIM(500), dd.DDIM(500, 0.5), dd.DPMSolver(40)],
)
def test_samples_match_gaussian_mixture_distribution(sampler):
    model = make_ring_mixture(0.15, 4000)
    points = sample_final(model, dd.noise(model, [0]), sampler, [0])[0].double()
    distances, cluster_indices = torch.cdist(points, model.means).min(1)
    # The cluster counts are uniform: χ² test with 7 degrees of freedom, p = 0.001.
    assert ((cluster_indices.bincount() - 500) ** 2 / 500).sum() < 24.3
    # The distance from a cluster's center is Rayleigh: Kolmogorov–Smirnov test, p = 0.001.
    cdf_values = 1 - torch.exp(-(distances.sort().values ** 2) / (2 * 0.15**2))
    assert (cdf_values - torch.linspace(0, 1, 4000)).abs().max() < 1.95 / math.sqrt(4000) + 0.015


@given(st.integers(0, 999))
def test_gaussian_mixture_eps_matches_score_of_density(t):
    model = make_ring_mixture(0.4, 5)
    x = dd.noise(model, [t]).double().requires_grad_()
    alpha_bar = model.schedule.alpha_bar(t)
    std = math.sqrt(alpha_bar * 0.4**2 + 1 - alpha_bar)
    clusters = torch.distributions.Normal(math.sqrt(alpha_bar) * model.means, std)
    log_density = clusters.log_prob(x[0, :, None]).sum(2).logsumexp(1) - math.log(8)
    (score,) = torch.autograd.grad(log_density.sum(), x)
    torch.testing.assert_close(model(x, t), -math.sqrt(1 - alpha_bar) * score)
    torch.testing.assert_close(model.compute_density(x[0, 0], t)[1, 0], log_density[0].exp())


def solve_probability_flow_ode(model, x_T):
    """Integrate with fourth-order Runge–Kutta, independently of our samplers and our ε̂."""

    def compute_derivative(y, log_sigma):
        """Return dy / d(log σ), where y = x / √ᾱ is the data plus noise of std σ."""
        sigma_squared = math.exp(2 * log_sigma)
        variance = model.spread**2 + sigma_squared
        weights = torch.softmax(-(torch.cdist(y, model.means) ** 2) / (2 * variance), 1)
        return sigma_squared * (y - weights @ model.means) / variance

    alpha_bar_T = model.schedule.alpha_bar(999)
    y, log_sigma = x_T[0] / math.sqrt(alpha_bar_T), math.log(1 / alpha_bar_T - 1) / 2
    h = (-12 - log_sigma) / 1500
    for _ in range(1500):
        k1 = compute_derivative(y, log_sigma)
        k2 = compute_derivative(y + h / 2 * k1, log_sigma + h / 2)
        k3 = compute_derivative(y + h / 2 * k2, log_sigma + h / 2)
        k4 = compute_derivative(y + h * k3, log_sigma + h)
        y, log_sigma = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4), log_sigma + h
    return y


def test_ddim_is_first_order_and_dpm_solver_and_heun_are_second_order():
    model = make_ring_mixture(0.5)
    x_T = dd.noise(model, [0]).double()
    reference = solve_probability_flow_ode(model, x_T)

    def estimate_order(sampler_class):
        coarse_error, fine_error = (
            (sample_final(model, x_T, sampler_class(steps))[0] - reference).norm()
            for steps in (20, 160)
        )
        return math.log(coarse_error / fine_error, 8)

    assert estimate_order(dd.DDIM) == pytest.approx(1, abs=0.1)
    assert estimate_order(dd.DPMSolver) > 1.9
    assert estimate_order(dd.Heun) == pytest.approx(2, abs=0.2)
    assert compute_relative_error(sample_final(model, x_T, dd.Heun(160))[0], reference) < 1e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_x_T_is_sampled_in_float32(tiny, dtype):
    x_T, sampler = dd.noise(tiny, [0]).to(dtype), dd.DDIM(10, 1, "quadratic")
    expected = sample_final(tiny, x_T.float(), sampler, [0])
    assert torch.equal(sample_final(tiny, x_T, sampler, [0]), expected)
