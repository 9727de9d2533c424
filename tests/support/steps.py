"""Helpers that run a single sampler step on known inputs."""

import math

from hypothesis import strategies as st

import ddim_demo as dd
from ddim_demo.diffusion.samplers import StepInput

LINEAR_SCHEDULE = dd.Schedule.linear()
# A Hypothesis strategy for an iterator over three timesteps t > u > s.
descending_timesteps = (
    st.lists(st.integers(0, 999), min_size=3, max_size=3, unique=True).map(sorted).map(reversed)
)


def take_step(sampler, x_0, eps, alpha_bar_t, alpha_bar_s, z):
    """Noise `x_0` with `eps`, and return one step's x_s given exact predictions and noise `z`."""
    x_t = math.sqrt(alpha_bar_t) * x_0 + math.sqrt(1 - alpha_bar_t) * eps
    return sampler.step(StepInput(x_t, eps, x_0, alpha_bar_t, alpha_bar_s, 1, 0, None), lambda: z)
