"""Tests of Python API arguments that have an unexpected type."""

import diffusers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ddim_demo as dd
from ddim_demo.utils.errors import UserError

SCHEDULE = dd.Schedule.linear()
BATCH = torch.zeros(2, 3, 4, 4)


@pytest.mark.parametrize("network", [torch.nn.Identity(), lambda x, t: x, None])
@pytest.mark.parametrize(
    "call",
    [
        lambda network: dd.sample(network, BATCH, dd.DDIM(2)),
        lambda network: dd.invert(network, BATCH),
        lambda network: dd.edit(network, BATCH, torch.ones(4, 4, dtype=torch.bool)),
        lambda network: dd.guided(network, 0),
        dd.load,
        lambda network: dd.noise(network, [0]),
        lambda network: dd.read_image("image.png", network),
    ],
    ids=["sample", "invert", "edit", "guided", "load", "noise", "read_image"],
)
def test_unwrapped_network_error_suggests_wrap(call, network):
    with pytest.raises(UserError, match=rf"{type(network).__name__}\. .* dd\.wrap\("):
        call(network)


@pytest.mark.parametrize("t", [499.5, "499", None, torch.tensor(499.5), torch.tensor([1, 2])])
def test_alpha_bar_rejects_non_integer_timestep(t):
    with pytest.raises(UserError, match=r"t must be an integer in \[-1, 999\]"):
        SCHEDULE.alpha_bar(t)


@given(st.lists(st.integers(0, 999), min_size=1, max_size=5))
def test_per_element_timesteps_match_diffusers(timesteps):
    generator, t = torch.Generator().manual_seed(0), torch.tensor(timesteps)
    x_0, eps = torch.randn(2, len(t), 3, 4, 4, generator=generator, dtype=torch.float64)
    x_t = SCHEDULE.add_noise(x_0, eps, t)
    expected = diffusers.DDPMScheduler().add_noise(x_0, eps, t)
    torch.testing.assert_close(x_t, expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(SCHEDULE.x0_from_eps(x_t, eps, t), x_0)
    torch.testing.assert_close(SCHEDULE.eps_from_x0(x_t, x_0, t), eps)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SCHEDULE.add_noise(BATCH, BATCH, torch.tensor([1, 2, 3])), r"\(2,\).*\(3,\)"),
        (lambda: SCHEDULE.add_noise(BATCH, BATCH, torch.tensor([1.5, 2])), r"got 1\.5"),
        (lambda: SCHEDULE.add_noise(BATCH, BATCH, torch.tensor([1, 1000])), "got 1000"),
        (lambda: dd.Schedule(1000), "betas must be a list of numbers, got 1000"),
        (lambda: dd.Schedule.linear(1000.0), r"T must be .*, got 1000\.0"),
        (lambda: dd.Schedule.cosine(0), r"T must be .*, got 0"),
        (lambda: dd.load(schedule=[0.1, None]), "betas must be a list of numbers"),
        (lambda: dd.slerp([1.0], BATCH, 0.5), "a must be a floating-point tensor"),
    ],
)
def test_error_names_invalid_argument(call, message):
    with pytest.raises(UserError, match=message):
        call()
