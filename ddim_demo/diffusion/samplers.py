"""Samplers: update rules from timestep t to a lower timestep s, each as its paper writes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import exp, log, sqrt
from typing import TYPE_CHECKING, Literal, Protocol, Self, get_args

if TYPE_CHECKING:
    from torch import Tensor

from ddim_demo.diffusion.denoiser import Denoiser, predict_eps_and_x0
from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP, Spacing
from ddim_demo.utils.validation import check_choice, check_number

# Heun's correction grows with ρ_t. The paper starts at ρ = 80, and the linear schedule at 157. The
# cosine schedule reaches 20,000 and a flow 1,000, where the correction would swamp the sample.
MIN_HEUN_ALPHA_BAR = 1e-5

Variance = Literal["small", "large"]
type DrawNoise = Callable[[], Tensor]  # Each call draws a new z ~ N(0, I) with the shape of x_t.


@dataclass(frozen=True)
class StepInput:
    """The inputs of one sampler step from timestep t to timestep s.

    Attributes:
        x_t: Noisy batch at timestep t, of shape (N, *model.shape).
        eps: ε̂, the predicted noise in `x_t`.
        x0_hat: x̂₀, the clean batch that `x_t` and `eps` imply.
        alpha_bar_t: ᾱ at timestep t.
        alpha_bar_s: ᾱ at timestep s, which is 1 on the last step.
        t: Current timestep.
        s: Next timestep, which is `CLEAN_TIMESTEP` (−1) on the last step.
        model: Noise predictor, for samplers that evaluate it more than once per step.
    """

    x_t: Tensor
    eps: Tensor
    x0_hat: Tensor
    alpha_bar_t: float
    alpha_bar_s: float
    t: int
    s: int
    model: Denoiser

    @classmethod
    def from_timesteps(
        cls, x_t: Tensor, eps: Tensor, x0_hat: Tensor, t: int, s: int, model: Denoiser
    ) -> Self:
        """Create a step input with ᾱ_t and ᾱ_s from the schedule of `model`."""
        alpha_bar = model.schedule.alpha_bar
        return cls(x_t, eps, x0_hat, alpha_bar(t), alpha_bar(s), t, s, model)


@dataclass(frozen=True)
class DDIM:
    """The DDIM sampler (Song, Meng and Ermon 2021). The paper's α is ᾱ here.

    Args:
        steps: Number of steps, in [1, T].
        eta: Noise scale η, in [0, 1]. 0 is deterministic, and 1 equals `DDPM(variance="small")`.
        spacing: Timestep spacing; see `Schedule.levels`.
        clip: Whether to clamp x̂₀ to [−1, 1] and recompute ε̂ from it.
    """

    steps: int = 50
    eta: float = 0.0
    spacing: Spacing = "trailing"
    clip: bool = False

    def __post_init__(self) -> None:
        check_number("eta", self.eta, 0, 1)

    def step(
        self, step_input: StepInput, draw_noise: DrawNoise, previous: StepInput | None = None
    ) -> Tensor:
        """Apply equation 12: x_s = √ᾱ_s · x̂₀ + √(1 − ᾱ_s − σ²) · ε̂ + σ · z."""
        alpha_bar_t, alpha_bar_s = step_input.alpha_bar_t, step_input.alpha_bar_s
        x0_coefficient, eps_coefficient, sigma = self.get_coefficients(alpha_bar_t, alpha_bar_s)

        scaled_predicted_x0 = x0_coefficient * step_input.x0_hat
        direction_to_x_t = eps_coefficient * step_input.eps
        random_noise = sigma * draw_noise() if sigma else 0
        return scaled_predicted_x0 + direction_to_x_t + random_noise

    def get_coefficients(
        self, alpha_bar_t: float, alpha_bar_s: float
    ) -> tuple[float, float, float]:
        """Return the coefficients of x̂₀, ε̂ and z in equation 12."""
        sigma = self.sigma(alpha_bar_t, alpha_bar_s)
        x0_coefficient = sqrt(alpha_bar_s)
        # At η = 1, rounding can make 1 − ᾱ_s − σ² slightly negative.
        eps_coefficient = sqrt(max(1 - alpha_bar_s - sigma**2, 0))
        return x0_coefficient, eps_coefficient, sigma

    def sigma(self, alpha_bar_t: float, alpha_bar_s: float) -> float:
        """Return equation 16: σ = η · √((1 − ᾱ_s) / (1 − ᾱ_t)) · √(1 − ᾱ_t / ᾱ_s)."""
        posterior_variance = (1 - alpha_bar_s) / (1 - alpha_bar_t) * (1 - alpha_bar_t / alpha_bar_s)
        return self.eta * sqrt(posterior_variance)


@dataclass(frozen=True)
class DDPM:
    """The ancestral sampler of DDPM (Ho, Jain and Abbeel 2020).

    Args:
        steps: Number of steps, in [1, T]. None uses every timestep, as the paper does.
        variance: σ² of the added noise: "small" is the posterior variance β̃, and "large" is β.
        spacing: Timestep spacing; see `Schedule.levels`.
        clip: Whether to clamp x̂₀ to [−1, 1] and recompute ε̂ from it.
    """

    steps: int | None = None
    variance: Variance = "small"
    spacing: Spacing = "trailing"
    clip: bool = False

    def __post_init__(self) -> None:
        check_choice("variance", self.variance, get_args(Variance))

    def step(
        self, step_input: StepInput, draw_noise: DrawNoise, previous: StepInput | None = None
    ) -> Tensor:
        """Apply algorithm 2, line 4: x_s = (x_t − β / √(1 − ᾱ_t) · ε̂) / √α + σ · z."""
        alpha_bar_t, alpha_bar_s = step_input.alpha_bar_t, step_input.alpha_bar_s
        alpha = alpha_bar_t / alpha_bar_s  # This is the paper's α_t when s = t − 1.
        beta = 1 - alpha

        mean = (step_input.x_t - beta / sqrt(1 - alpha_bar_t) * step_input.eps) / sqrt(alpha)
        if step_input.s == CLEAN_TIMESTEP:
            return mean  # No later step would remove added noise.
        posterior_variance = beta * (1 - alpha_bar_s) / (1 - alpha_bar_t)
        sigma = sqrt(posterior_variance if self.variance == "small" else beta)
        return mean + sigma * draw_noise()


@dataclass(frozen=True)
class DPMSolver:
    """DPM-Solver++(2M) (Lu et al. 2022): DDIM at η = 0, with x̂₀ extrapolated from two steps.

    Args:
        steps: Number of steps, in [1, T].
        spacing: Timestep spacing. With "trailing", the error can exceed DDIM's.
        clip: Whether to clamp x̂₀ to [−1, 1] and recompute ε̂ from it.
    """

    steps: int = 20
    spacing: Spacing = "quadratic"
    clip: bool = False

    def step(
        self, step_input: StepInput, draw_noise: DrawNoise, previous: StepInput | None = None
    ) -> Tensor:
        """Apply algorithm 2: x_s = √((1 − ᾱ_s) / (1 − ᾱ_t)) · x_t + √ᾱ_s · (1 − e^−h) · D."""
        if step_input.s == CLEAN_TIMESTEP:
            return step_input.x0_hat  # This is the first-order step's limit as h → ∞.
        alpha_bar_t, alpha_bar_s = step_input.alpha_bar_t, step_input.alpha_bar_s
        h = _compute_lambda_step(step_input)

        D = step_input.x0_hat
        if previous is not None:
            r = _compute_lambda_step(previous) / h
            D = D + (step_input.x0_hat - previous.x0_hat) / (2 * r)
        noise_std_ratio = sqrt((1 - alpha_bar_s) / (1 - alpha_bar_t))
        return noise_std_ratio * step_input.x_t + sqrt(alpha_bar_s) * (1 - exp(-h)) * D


def _compute_lambda_step(step_input: StepInput) -> float:
    """Return the step size h = λ_s − λ_t, where λ = ½ log(ᾱ / (1 − ᾱ)) is half the log-SNR."""
    lambda_t = log(step_input.alpha_bar_t / (1 - step_input.alpha_bar_t)) / 2
    lambda_s = log(step_input.alpha_bar_s / (1 - step_input.alpha_bar_s)) / 2
    return lambda_s - lambda_t


@dataclass(frozen=True)
class Heun:
    """Heun's second-order method (Karras et al. 2022, algorithm 1).

    With y = x / √ᾱ and ρ = √((1 − ᾱ) / ᾱ), which are x and σ in that paper, DDIM at η = 0 is
    Euler's method on dy/dρ = ε̂. Heun's method repeats the step with the mean of ε̂ at t and at s.
    A step from ᾱ below 10⁻⁵ is not repeated.

    Args:
        steps: Number of steps, in [1, T]. They take up to 2 · steps − 1 network evaluations.
        spacing: Timestep spacing. With "trailing", the long last step limits it to first order.
        clip: Whether to clamp x̂₀ to [−1, 1] and recompute ε̂ from it, in both evaluations.
    """

    steps: int = 10
    spacing: Spacing = "quadratic"
    clip: bool = False

    def step(
        self, step_input: StepInput, draw_noise: DrawNoise, previous: StepInput | None = None
    ) -> Tensor:
        """Apply the trapezoidal rule: y_s = y_t + (ρ_s − ρ_t) · (ε̂_t + ε̂_s) / 2."""
        x_s_euler = DDIM().step(step_input, draw_noise)
        if step_input.s == CLEAN_TIMESTEP:
            return x_s_euler  # ε̂ is undefined at ᾱ = 1.
        if step_input.alpha_bar_t < MIN_HEUN_ALPHA_BAR:
            return x_s_euler
        eps_s, _ = predict_eps_and_x0(step_input.model, x_s_euler, step_input.s, self.clip)

        alpha_bar_t, alpha_bar_s = step_input.alpha_bar_t, step_input.alpha_bar_s
        rho_t = sqrt((1 - alpha_bar_t) / alpha_bar_t)
        rho_s = sqrt((1 - alpha_bar_s) / alpha_bar_s)
        y_t = step_input.x_t / sqrt(alpha_bar_t)
        y_s = y_t + (rho_s - rho_t) * (step_input.eps + eps_s) / 2
        return sqrt(alpha_bar_s) * y_s


class Sampler(Protocol):
    """The interface that `sampling.sample` requires of a sampler."""

    @property
    def steps(self) -> int | None: ...
    @property
    def spacing(self) -> Spacing: ...
    @property
    def clip(self) -> bool: ...

    def step(
        self, step_input: StepInput, draw_noise: DrawNoise, previous: StepInput | None, /
    ) -> Tensor:
        """Compute one step from timestep t to timestep s.

        Args:
            step_input: x_t and the model's predictions. Its tensors may be modified in place.
            draw_noise: Source of z ~ N(0, I), which is seeded if the run is.
            previous: The preceding step's `step_input`, or None on the first step.

        Returns:
            x_s, with the shape of `step_input.x_t`.
        """


# The samplers of the page and the command line. Maps a key, as used in links and flags, to a
# display name and a frozen dataclass.
SAMPLERS: dict[str, tuple[str, type]] = {
    "ddim": ("DDIM", DDIM),
    "ddpm": ("DDPM", DDPM),
    "dpm_solver": ("DPM-Solver++(2M)", DPMSolver),
    "heun": ("Heun", Heun),
}
