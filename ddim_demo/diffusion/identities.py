"""Identities from the derivation of DDIM, which the theory tabs evaluate numerically."""

from dataclasses import dataclass
from math import sqrt

from torch import Tensor

from ddim_demo.diffusion.samplers import DDIM, DDPM, StepInput


def solve_mean_coefficients(
    alpha_bar_t: float, alpha_bar_s: float, sigma: float
) -> tuple[float, float]:
    """Return the k and m for which x_s = k·x_0 + m·x_t + σ·z has the marginal q(x_s | x_0).

    That marginal is N(√ᾱ_s·x_0, (1 − ᾱ_s)·I), on which the network is trained.
    """
    m = sqrt(max(1 - alpha_bar_s - sigma**2, 0) / (1 - alpha_bar_t))
    k = sqrt(alpha_bar_s) - m * sqrt(alpha_bar_t)
    return k, m


def compute_marginal(alpha_bar_t: float, k: float, m: float, sigma: float) -> tuple[float, float]:
    """Compute the distribution of x_s = k·x_0 + m·x_t + σ·z, given x_0.

    Returns:
        The coefficient of x_0 in the mean, and the variance.
    """
    return k + m * sqrt(alpha_bar_t), m**2 * (1 - alpha_bar_t) + sigma**2


@dataclass(frozen=True)
class ComposedStep:
    """Two DDIM steps t → u → s, written as one step.

    Attributes:
        eps_coefficient: Coefficient of the ε in x_t.
        sigma: Standard deviation of the combined noise of both steps.
        single_step_sigma: σ of a single step t → s with the same η, for comparison.
    """

    eps_coefficient: float
    sigma: float
    single_step_sigma: float


def compose_two_steps(
    eta: float, alpha_bar_t: float, alpha_bar_u: float, alpha_bar_s: float
) -> ComposedStep:
    """Compose the DDIM steps t → u and u → s, with x_0 fixed."""
    ddim = DDIM(eta=eta)
    _, eps_coefficient_1, sigma_1 = ddim.get_coefficients(alpha_bar_t, alpha_bar_u)
    _, eps_coefficient_2, sigma_2 = ddim.get_coefficients(alpha_bar_u, alpha_bar_s)
    # The second step multiplies the variance of the noise in x_u by this factor.
    variance_gain = eps_coefficient_2**2 / (1 - alpha_bar_u)
    return ComposedStep(
        sqrt(variance_gain) * eps_coefficient_1,
        sqrt(sigma_2**2 + variance_gain * sigma_1**2),
        ddim.sigma(alpha_bar_t, alpha_bar_s),
    )


def compute_max_error_to_ddpm(eta: float, step_input: StepInput, z: Tensor) -> float:
    """Return the max abs difference between a DDIM and a DDPM step with the same x_t, ε̂ and z."""
    x_s_ddim = DDIM(eta=eta).step(step_input, lambda: z)
    x_s_ddpm = DDPM().step(step_input, lambda: z)
    return float((x_s_ddim - x_s_ddpm).abs().max())


def split_ddim_step(eta: float, step_input: StepInput, z: Tensor) -> list[tuple[float, Tensor]]:
    """Split equation 12 into its terms.

    Returns:
        A pair (coefficient, coefficient · tensor) for each of x̂₀, ε̂ and z.
    """
    coefficients = DDIM(eta=eta).get_coefficients(step_input.alpha_bar_t, step_input.alpha_bar_s)
    tensors = step_input.x0_hat, step_input.eps, z
    return [
        (coefficient, coefficient * tensor)
        for coefficient, tensor in zip(coefficients, tensors, strict=True)
    ]


def compute_forward_coefficients(
    eta: float, alpha_bar_t: float, alpha_bar_s: float
) -> tuple[float, float]:
    """Return the a and b for which the forward step q(x_t | x_s, x_0) has the mean a·x_s + b·x_0.

    The forward process is Markovian only if b = 0.
    """
    _, eps_coefficient, _ = DDIM(eta=eta).get_coefficients(alpha_bar_t, alpha_bar_s)
    a = eps_coefficient * sqrt(1 - alpha_bar_t) / (1 - alpha_bar_s)
    b = sqrt(alpha_bar_t) - a * sqrt(alpha_bar_s)
    return a, b
