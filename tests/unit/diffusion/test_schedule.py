"""Tests of noise schedules, timestep spacing and the forward process."""

import diffusers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ddim_demo import Schedule
from ddim_demo.utils.errors import UserError

LINEAR_SCHEDULE = Schedule.linear()
SPACINGS = ["trailing", "leading", "quadratic"]


def test_linear_schedule_matches_known_alpha_bars():
    alpha_bars = [LINEAR_SCHEDULE.alpha_bar(t) for t in (-1, 0, 499, 999)]
    assert alpha_bars == pytest.approx([1, 0.9999, 0.0785872, 4.03583e-5], rel=1e-6)


@pytest.mark.parametrize("T", [10, 1000, 4000])
def test_schedules_match_diffusers(T):
    for schedule, beta_schedule in [
        (Schedule.linear(T), "linear"),
        (Schedule.cosine(T), "squaredcos_cap_v2"),
        (Schedule.scaled_linear(T, 1e-4, 0.02), "scaled_linear"),
    ]:
        expected = diffusers.DDPMScheduler(T, beta_schedule=beta_schedule).alphas_cumprod.tolist()
        assert [schedule.alpha_bar(t) for t in range(T)] == pytest.approx(expected, rel=2e-4)


@pytest.mark.parametrize(
    ("betas", "message"),
    [
        ([], "betas must contain at least one value"),
        ([0.1, 2.0], r"betas\[1\] must be in \(0, 1\), got 2\.0"),
        ([1.0, 0.1], r"betas\[0\] must be in \(0, 1\), got 1\.0"),
        ([1e-20, 0.1], r"alpha_bar\(0\) < 1, got 1e-20"),
        ([0.9] * 40, r"alpha_bar\(39\) >= 1e-30, got 1e-40"),
    ],
)
def test_invalid_betas_are_rejected(betas, message):
    with pytest.raises(UserError, match=message):
        Schedule(betas)


@pytest.mark.parametrize("spacing", SPACINGS)
def test_timestep_count_equals_step_count(spacing):
    for steps in range(1, 1001):
        timesteps = LINEAR_SCHEDULE.levels(steps, spacing)
        assert timesteps == sorted(set(timesteps), reverse=True)
        assert len(timesteps) == steps and timesteps[-1] >= 0 and timesteps[0] <= 999
        assert timesteps[0] == 999 or (spacing == "leading" and 999 - timesteps[0] <= 1000 / steps)


@given(st.integers(1, 300), st.data(), st.sampled_from(SPACINGS))
def test_timesteps_are_distinct_for_any_T(T, data, spacing):
    steps = data.draw(st.integers(1, T))
    timesteps = Schedule.cosine(T).levels(steps, spacing)
    assert len(set(timesteps)) == steps and set(timesteps) <= set(range(T))


def test_ten_step_spacings_match_documentation():
    assert LINEAR_SCHEDULE.levels(10) == list(range(999, 0, -100))
    assert LINEAR_SCHEDULE.levels(10, "leading") == list(range(900, -1, -100))
    assert LINEAR_SCHEDULE.levels(10, "quadratic") == [999, 789, 604, 444, 308, 197, 111, 49, 12, 0]


@given(st.integers(0, 999))
def test_x0_from_eps_and_eps_from_x0_invert_add_noise(t):
    x_0, eps = torch.randn(2, 50, dtype=torch.float64, generator=torch.manual_seed(t))
    x_t = LINEAR_SCHEDULE.add_noise(x_0, eps, t)
    torch.testing.assert_close(LINEAR_SCHEDULE.x0_from_eps(x_t, eps, t), x_0)
    torch.testing.assert_close(LINEAR_SCHEDULE.eps_from_x0(x_t, x_0, t), eps)


def test_add_noise_matches_markov_chain_in_distribution():
    generator = torch.manual_seed(0)
    x = x_0 = torch.full((40_000,), 0.7)
    for beta in LINEAR_SCHEDULE.betas[:301]:
        x = (1 - beta) ** 0.5 * x + beta**0.5 * torch.randn(x.shape, generator=generator)
    actual = LINEAR_SCHEDULE.add_noise(x_0, torch.randn(x.shape, generator=generator), 300)
    torch.testing.assert_close(torch.std_mean(actual), torch.std_mean(x), atol=0.015, rtol=0)
