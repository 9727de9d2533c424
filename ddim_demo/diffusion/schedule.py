"""Noise schedules, the forward process, and timestep spacing."""

import copy
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor

from ddim_demo.utils.errors import UserError
from ddim_demo.utils.validation import check_choice, check_integer, quote_value

Spacing = Literal["trailing", "leading", "quadratic"]

CLEAN_TIMESTEP = -1  # The timestep of x_0, where ᾱ = 1.
MAX_NUM_TIMESTEPS = 100_000
MIN_ALPHA_BAR = 1e-30  # x̂₀ is computed by dividing by √ᾱ.
# If betas[-1] > TERMINAL_BETA_THRESHOLD, an ε-prediction model starts at the largest t with
# ᾱ_t >= MIN_START_ALPHA_BAR. A lower value leaves residual noise; a higher one desaturates.
TERMINAL_BETA_THRESHOLD = 0.9
MIN_START_ALPHA_BAR = 0.003


class Schedule:
    """A noise schedule: β_t and ᾱ_t = ∏ (1 − β) for t = 0 … T − 1.

    The values are Python floats, so they keep float64 precision for any network dtype.

    Args:
        betas: One β per timestep, in (0, 1). The last may be 1, for a zero terminal SNR.

    Attributes:
        T: Number of training timesteps.
        top: Largest timestep at which sampling starts. It is T − 1 unless the terminal SNR is
            zero or `limit_start_timestep` lowers it.

    Raises:
        UserError: If `betas` is empty, or a β or the resulting ᾱ is out of range.
    """

    def __init__(self, betas: Sequence[float]) -> None:
        try:
            self.betas = tuple(float(beta) for beta in betas)
        except (TypeError, ValueError, OverflowError):
            raise UserError(f"betas must be a list of numbers, got {quote_value(betas)}.") from None
        self.T = len(self.betas)
        self._alpha_bars = tuple(accumulate((1 - beta for beta in self.betas), operator.mul))
        # With a zero terminal SNR, ᾱ = 0 at the last timestep, so ε̂ does not determine x̂₀ there.
        has_zero_terminal_snr = self.T > 1 and self.betas[-1] == 1
        self.top = self.T - 2 if has_zero_terminal_snr else self.T - 1
        self._check_betas()

    def _check_betas(self) -> None:
        if not self.betas:
            raise UserError("betas must contain at least one value, got an empty sequence.")
        for t, beta in enumerate(self.betas[: self.top + 1]):
            if not 0 < beta < 1:
                raise UserError(
                    f"betas[{t}] must be in (0, 1), got {beta}. Only the last of several values "
                    "may equal 1."
                )
        if self._alpha_bars[0] == 1:
            raise UserError(
                f"betas[0] must be large enough that alpha_bar(0) < 1, got {self.betas[0]}."
            )
        if self._alpha_bars[self.top] < MIN_ALPHA_BAR:
            raise UserError(
                f"betas must be small enough that alpha_bar({self.top}) >= {MIN_ALPHA_BAR:g}, "
                f"got {self._alpha_bars[self.top]:.3g}."
            )

    @classmethod
    def linear(cls, T: int = 1000, start: float = 1e-4, end: float = 0.02) -> Self:
        """Create the schedule of Ho et al. 2020, with β linear from `start` to `end`."""
        return cls(_make_linspace(start, end, T))

    @classmethod
    def scaled_linear(cls, T: int = 1000, start: float = 0.00085, end: float = 0.012) -> Self:
        """Create Stable Diffusion's schedule, with √β linear from √`start` to √`end`."""
        sqrt_betas = _make_linspace(math.sqrt(start), math.sqrt(end), T)
        return cls([sqrt_beta**2 for sqrt_beta in sqrt_betas])

    @classmethod
    def cosine(cls, T: int = 1000) -> Self:
        """Create the schedule of Nichol and Dhariwal 2021, equation 17."""
        _check_timestep_count(T)
        f = [math.cos((t / T + 0.008) / 1.008 * math.pi / 2) ** 2 for t in range(T + 1)]
        return cls(_compute_betas(f, max_beta=0.999))

    @classmethod
    def sigmoid(cls, T: int = 1000, start: float = 1e-4, end: float = 0.02) -> Self:
        """Create a schedule whose β follows a sigmoid between `start` and `end`."""
        return cls([start + (end - start) / (1 + math.exp(-x)) for x in _make_linspace(-6, 6, T)])

    @classmethod
    def laplace(cls, T: int = 1000) -> Self:
        """Create the schedule of Hang et al. 2024, as diffusers implements it."""
        _check_timestep_count(T)
        offsets = (0.5 - t / T for t in range(T + 1))
        snrs = ((1 - 2 * abs(offset) + 1e-6) ** -math.copysign(0.5, offset) for offset in offsets)
        return cls(_compute_betas([math.sqrt(snr / (1 + snr)) for snr in snrs], max_beta=0.999))

    @classmethod
    def flow(cls, T: int = 1000) -> Self:
        """Create flow matching's schedule, in which timestep t is at flow time τ = (t + 1) / T.

        The last timestep is pure noise, so sampling starts at the one before it.
        """
        check_integer("T", T, 2, MAX_NUM_TIMESTEPS)
        taus = [t / T for t in range(T + 1)]
        return cls(_compute_betas([(1 - tau) ** 2 / ((1 - tau) ** 2 + tau**2) for tau in taus]))

    def rescale_zero_terminal_snr(self) -> Self:
        """Return a schedule with √ᾱ shifted and scaled to keep its first value and end at 0.

        This is algorithm 1 of Lin et al. 2023.
        """
        sqrt_alpha_bars = [math.sqrt(alpha_bar) for alpha_bar in self._alpha_bars]
        first, *_, last = sqrt_alpha_bars
        alpha_bars = [(first * (value - last) / (first - last)) ** 2 for value in sqrt_alpha_bars]
        return type(self)(_compute_betas([1, *alpha_bars]))

    def limit_start_timestep(self) -> Self:
        """Return a copy with a `top` from which an ε-prediction model can start sampling.

        A step multiplies the error in ε̂ by about √(ᾱ_s / ᾱ_t). If ᾱ drops to nearly zero at the
        last timesteps, as in the cosine schedule, that factor is in the hundreds and sampling
        diverges.

        Raises:
            UserError: If the terminal SNR is zero.
        """
        if self.betas[-1] == 1:
            raise UserError(
                "With a zero terminal SNR (betas[-1] = 1), the network must predict v, x₀ or a "
                "flow's velocity, not ε."
            )
        schedule = copy.copy(self)
        if self.betas[-1] > TERMINAL_BETA_THRESHOLD:
            candidates = (t for t in range(self.T) if self.alpha_bar(t) >= MIN_START_ALPHA_BAR)
            schedule.top = max(candidates, default=0)
        return schedule

    def alpha_bar(self, t: int | Tensor) -> float:
        """Return ᾱ_t, for an integer or a one-element integer tensor `t` in [−1, T − 1]."""
        try:
            t = operator.index(t)
        except TypeError:
            raise self._make_timestep_error(t) from None
        if not CLEAN_TIMESTEP <= t < self.T:
            raise self._make_timestep_error(t)
        return 1.0 if t == CLEAN_TIMESTEP else self._alpha_bars[t]

    def _make_timestep_error(self, t: object) -> UserError:
        return UserError(
            f"t must be an integer in [{CLEAN_TIMESTEP}, {self.T - 1}], got {quote_value(t)}."
        )

    def snr(self, t: int) -> float:
        """Return the signal-to-noise ratio ᾱ_t / (1 − ᾱ_t), which is infinite at t = −1."""
        alpha_bar = self.alpha_bar(t)
        return math.inf if alpha_bar == 1 else alpha_bar / (1 - alpha_bar)

    def add_noise(self, x_0: Tensor, eps: Tensor, t: int | Tensor) -> Tensor:
        """Apply the forward process: x_t = √ᾱ_t · x_0 + √(1 − ᾱ_t) · ε.

        Args:
            x_0: Clean batch of shape (N, ...).
            eps: Noise that broadcasts with `x_0`.
            t: Timestep in [−1, T − 1], or an integer tensor (N,) with one per batch element.

        Returns:
            x_t, with the broadcast shape.
        """
        if _has_row_timesteps(t):
            return _map_rows(self.add_noise, x_0, eps, t)
        alpha_bar = self.alpha_bar(t)
        return math.sqrt(alpha_bar) * x_0 + math.sqrt(1 - alpha_bar) * eps

    def x0_from_eps(self, x_t: Tensor, eps: Tensor, t: int | Tensor) -> Tensor:
        """Solve `add_noise` for x_0: (x_t − √(1 − ᾱ_t) · ε) / √ᾱ_t.

        Raises:
            UserError: If ᾱ_t = 0.
        """
        if _has_row_timesteps(t):
            return _map_rows(self.x0_from_eps, x_t, eps, t)
        alpha_bar = self.alpha_bar(t)
        if alpha_bar == 0:
            raise UserError(
                f"t must be at most {self.top}, got {t}, where alpha_bar is 0 and eps does not "
                "determine x_0."
            )
        return (x_t - math.sqrt(1 - alpha_bar) * eps) / math.sqrt(alpha_bar)

    def eps_from_x0(self, x_t: Tensor, x_0: Tensor, t: int | Tensor) -> Tensor:
        """Solve `add_noise` for ε: (x_t − √ᾱ_t · x_0) / √(1 − ᾱ_t)."""
        if _has_row_timesteps(t):
            return _map_rows(self.eps_from_x0, x_t, x_0, t)
        alpha_bar = self.alpha_bar(t)
        return (x_t - math.sqrt(alpha_bar) * x_0) / math.sqrt(1 - alpha_bar)

    def levels(self, steps: int, spacing: Spacing = "trailing") -> list[int]:
        """Select the timesteps of a sampling run.

        Args:
            steps: Number of steps, in [1, T].
            spacing: "trailing" is uniform and includes `top`. "leading" is uniform and includes 0.
                "quadratic" includes both, and is densest near 0.

        Returns:
            min(steps, top + 1) strictly decreasing timesteps in [0, top].
        """
        check_integer("steps", steps, 1, self.T)
        check_choice("spacing", spacing, get_args(Spacing))
        T = self.top + 1
        steps = min(steps, T)
        # The arithmetic uses integers, because floating-point rounding can change the step count.
        if spacing == "leading":
            ascending_timesteps = [i * T // steps for i in range(steps)]
        elif spacing == "trailing" or steps == 1:
            ascending_timesteps = [(i + 1) * T // steps - 1 for i in range(steps)]
        else:
            squares = ((T - 1) * i**2 // (steps - 1) ** 2 for i in range(steps))
            # The first squares can round to the same timestep, so each must exceed the previous.
            ascending_timesteps = list(
                accumulate(squares, lambda previous, t: max(t, previous + 1))
            )
        return ascending_timesteps[::-1]

    def validate_timesteps(self, levels: Iterable[int]) -> list[int]:
        """Return the `levels` argument of `dd.sample` as a list of Python integers.

        Raises:
            UserError: Unless it is a non-empty, strictly decreasing sequence in [0, T − 1].
        """
        values = levels.tolist() if isinstance(levels, Tensor) else levels
        timesteps = list(values) if isinstance(values, Iterable) else []
        if not timesteps:
            raise UserError(
                "levels must be a non-empty list of timesteps, such as [600, 300, 50], "
                f"got {quote_value(levels)}."
            )
        for index, t in enumerate(timesteps):
            check_integer(f"levels[{index}]", t, 0, self.T - 1)
        for t, s in pairwise(timesteps):
            if s >= t:
                raise UserError(f"levels must be strictly decreasing, got {s} after {t}.")
        return [int(t) for t in timesteps]


def _check_timestep_count(T: int) -> None:
    check_integer("T", T, 1, MAX_NUM_TIMESTEPS)


def _has_row_timesteps(t: object) -> bool:
    return isinstance(t, Tensor) and t.numel() > 1


def _map_rows(
    formula: Callable[[Tensor, Tensor, int], Tensor], first: Tensor, second: Tensor, t: Any
) -> Tensor:
    """Apply `formula` to each row of `first` and `second`, with that row's timestep in `t`."""
    first, second = torch.broadcast_tensors(first, second)
    if t.shape != first.shape[:1]:
        raise UserError(
            f"t must be one timestep, or a tensor of shape {tuple(first.shape[:1])} with one per "
            f"batch element, got shape {tuple(t.shape)}."
        )
    return torch.stack([formula(*row) for row in zip(first, second, t.tolist(), strict=True)])


def _compute_betas(alpha_bars: Sequence[float], max_beta: float = 1) -> list[float]:
    """Return β_t = 1 − ᾱ_t / ᾱ_{t−1} for each consecutive pair, limited to `max_beta`."""
    return [min(1 - current / previous, max_beta) for previous, current in pairwise(alpha_bars)]


def _make_linspace(start: float, end: float, T: int) -> list[float]:
    """Return `T` evenly spaced values from `start` to `end`, inclusive."""
    _check_timestep_count(T)
    return [start + (end - start) * t / max(T - 1, 1) for t in range(T)]
