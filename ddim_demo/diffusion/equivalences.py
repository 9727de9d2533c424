"""The DDIM step at η = 0 in the score, ODE and flow-matching notations. All are exactly equal."""

from math import sqrt
from typing import Literal

from torch import Tensor

from ddim_demo.diffusion.samplers import StepInput

Coordinates = Literal["x", "y", "u"]  # The state of diffusion, of the ODE and of flow matching.


def compute_score(eps: Tensor, alpha_bar: float) -> Tensor:
    """Return the score ∇ log p_t(x) = −ε̂ / √(1 − ᾱ)."""
    return -eps / sqrt(1 - alpha_bar)


def compute_rho(alpha_bar: float) -> float:
    """Return the ODE's time variable ρ = √((1 − ᾱ) / ᾱ), which is σ in Karras et al. 2022."""
    return sqrt((1 - alpha_bar) / alpha_bar)


def take_ode_step(step_input: StepInput) -> Tensor:
    """Return x_s from an Euler step on the probability-flow ODE dy/dρ = ε̂, where y = x / √ᾱ."""
    alpha_bar_t, alpha_bar_s = step_input.alpha_bar_t, step_input.alpha_bar_s
    y_t = step_input.x_t / sqrt(alpha_bar_t)
    y_s = y_t + (compute_rho(alpha_bar_s) - compute_rho(alpha_bar_t)) * step_input.eps
    return sqrt(alpha_bar_s) * y_s


def compute_tau(alpha_bar: float) -> float:
    """Return the flow-matching time τ = √(1 − ᾱ) / (√ᾱ + √(1 − ᾱ)): 0 for data and 1 for noise."""
    return sqrt(1 - alpha_bar) / _compute_flow_scale(alpha_bar)


def take_flow_step(step_input: StepInput) -> Tensor:
    """Return x_s from an Euler step on du/dτ = ε̂ − x̂₀, where u = (1 − τ) · x₀ + τ · ε."""
    alpha_bar_t, alpha_bar_s = step_input.alpha_bar_t, step_input.alpha_bar_s
    velocity = step_input.eps - step_input.x0_hat
    u_t = step_input.x_t / _compute_flow_scale(alpha_bar_t)
    u_s = u_t + (compute_tau(alpha_bar_s) - compute_tau(alpha_bar_t)) * velocity
    return _compute_flow_scale(alpha_bar_s) * u_s


def compute_coordinate_scale(coordinates: Coordinates, alpha_bar: float) -> float:
    """Return the divisor that converts x_t to `coordinates`. It is 1 for clean data (ᾱ = 1)."""
    return {"x": 1.0, "y": sqrt(alpha_bar), "u": _compute_flow_scale(alpha_bar)}[coordinates]


def _compute_flow_scale(alpha_bar: float) -> float:
    """Return the ratio x / u."""
    return sqrt(alpha_bar) + sqrt(1 - alpha_bar)
