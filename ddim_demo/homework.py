"""Checks for the exercises in `notebooks/homework.ipynb`.

Each check prints a confirmation, or raises `WrongAnswer` with a hint. The checks use Gaussian data,
whose ε̂ has a closed form, in float64, so network rounding cannot fail a correct answer.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from ddim_demo.diffusion.denoiser import Denoiser, predict_eps_and_x0
from ddim_demo.diffusion.inversion import invert
from ddim_demo.diffusion.noise import sample_gaussian
from ddim_demo.diffusion.samplers import DDIM, Heun, StepInput
from ddim_demo.diffusion.sampling import final, sample
from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP
from ddim_demo.jobs.custom_samplers import SamplerFactory
from ddim_demo.models.gaussian_mixture import GaussianMixture
from ddim_demo.utils.errors import UserError

TOLERANCE = 1e-4  # This is far above float32 rounding, since an answer may compute in float32.
TIMESTEP_PAIRS = ((600, 400), (999, 899), (51, 50), (100, CLEAN_TIMESTEP))  # Each is (t, s).
# In `check_levels`, the data's std, and the fraction of it that the samples must have.
DATA_STD = 0.5
MIN_STD_RATIO = 0.87

_MEANS = torch.tensor([[-1.0, 0.5], [1.0, -0.5]], dtype=torch.float64)
_MODEL = GaussianMixture(_MEANS, spread=0.4, points=50)
_X, _Z = sample_gaussian(_MODEL.shape, [0, 1]).double().split(1)


class WrongAnswer(UserError):
    """An incorrect answer to an exercise. The message is a hint."""

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython shows instead of a traceback."""
        return [f"Incorrect. {self}"]


class _RecordingModel(GaussianMixture):
    """A copy of `_MODEL` that records the `timesteps` at which it is evaluated."""

    def __init__(self) -> None:
        super().__init__(_MEANS, _MODEL.spread, _MODEL.shape[0])
        self.timesteps: list[int] = []

    def __call__(self, x: Tensor, t: int) -> Tensor:
        self.timesteps.append(int(t))
        return super().__call__(x, t)


class _HeunExerciseModel(_RecordingModel):
    """A `_RecordingModel` that rejects an evaluation at the clean timestep."""

    def __call__(self, x: Tensor, t: int) -> Tensor:
        if t == CLEAN_TIMESTEP:
            raise WrongAnswer(
                "ε̂ is undefined at timestep −1. When step_input.s is −1, return the DDIM step."
            )
        return super().__call__(x, t)


def check_ddim(sampler_factory: SamplerFactory) -> None:
    """Check that a sampler's `step` implements equation 12 of the DDIM paper.

    Args:
        sampler_factory: Sampler class or function, called as `sampler_factory(steps=…, eta=…)`.

    Raises:
        WrongAnswer: If a step differs from `DDIM.step` at η = 0, 0.5 or 1.
    """
    for eta, (t, s) in product((0.0, 0.5, 1.0), TIMESTEP_PAIRS):
        sampler, ddim = sampler_factory(steps=10, eta=eta), DDIM(eta=eta)
        x_s = _validate_answer(sampler.step(_make_step_input(t, s), _Z.clone, None))
        step_input = _make_step_input(t, s)  # The answer may have modified its input in place.
        if _is_close(x_s, ddim.step(step_input, _Z.clone)):
            continue

        # Least squares recovers the answer's coefficients of x̂₀, ε̂ and z.
        context = f"From t = {t} to s = {s} at η = {eta:g}"
        basis = torch.stack([step_input.x0_hat, step_input.eps, _Z]).flatten(1).T
        actual_coefficients = torch.linalg.lstsq(basis, x_s.flatten()).solution
        if not _is_close(basis @ actual_coefficients, x_s.flatten()):
            raise WrongAnswer(
                f"{context}, your x_s is not a linear combination of x̂₀, ε̂ and z. Get z only from "
                "draw_noise()."
            )
        terms = ("x̂₀", "√ᾱ_s"), ("ε̂", "√(1 − ᾱ_s − σ²)"), ("z", "σ of equation 16")
        expected_coefficients = ddim.get_coefficients(
            step_input.alpha_bar_t, step_input.alpha_bar_s
        )
        mismatches = [
            f"the coefficient of {symbol} is {actual:.4f}, but {formula} is {expected:.4f}"
            for (symbol, formula), actual, expected in zip(
                terms, actual_coefficients, expected_coefficients, strict=True
            )
            if abs(actual - expected) > TOLERANCE / 10
        ]
        raise WrongAnswer(f"{context}, {'; '.join(mismatches)}.")
    print("Correct: your step matches equation 12 at η = 0, 0.5 and 1.")


def check_heun(sampler_factory: SamplerFactory) -> None:
    """Check that a sampler's `step` implements Heun's method.

    Args:
        sampler_factory: Sampler class or function, called as `sampler_factory(steps=…)`.

    Raises:
        WrongAnswer: If a step differs from `Heun.step`.
    """
    for t, s in TIMESTEP_PAIRS:
        model = _HeunExerciseModel()
        answer_input = replace(_make_step_input(t, s), model=model)
        x_s = _validate_answer(sampler_factory(steps=10).step(answer_input, _Z.clone, None))
        step_input = _make_step_input(t, s)
        x_s_euler, x_s_heun = DDIM().step(step_input, _Z.clone), Heun().step(step_input, _Z.clone)
        if _is_close(x_s, x_s_heun):
            continue

        context = f"From t = {t} to s = {s}"
        if s == CLEAN_TIMESTEP:
            raise WrongAnswer("On the last step, where step_input.s is −1, return the DDIM step.")
        if s not in model.timesteps:
            raise WrongAnswer(
                f"{context}, your step never evaluates the model at timestep {s} (evaluated "
                f"timesteps: {model.timesteps or 'none'}). Heun's method also needs ε̂ at s."
            )
        actual_correction = (x_s - x_s_euler).flatten()
        expected_correction = (x_s_heun - x_s_euler).flatten()
        ratio = float(
            actual_correction @ expected_correction / (expected_correction @ expected_correction)
        )
        if _is_close(actual_correction, ratio * expected_correction):
            raise WrongAnswer(
                f"{context}, your correction to the DDIM step is {ratio:.2f} times the expected "
                "correction. Repeat the step from x_t with the mean of the two ε̂."
            )
        raise WrongAnswer(
            f"{context}, your x_s has a max abs error of {(x_s - x_s_heun).abs().max():.2g}. "
            "Evaluate the second ε̂ at DDIM's x_s, and recompute x̂₀ from the mean ε̂."
        )
    print("Correct: your step matches Heun's method.")


def check_levels(levels: list[int]) -> None:
    """Check that DDIM preserves the standard deviation of Gaussian data on the given timesteps.

    Args:
        levels: Ten strictly decreasing timesteps that start at 999.

    Raises:
        WrongAnswer: If the count or the first timestep is incorrect, or the samples' std is less
            than `MIN_STD_RATIO` times `DATA_STD`.
    """
    model = GaussianMixture(torch.zeros(1, 2), DATA_STD, points=50)
    timesteps = model.schedule.validate_timesteps(levels)
    if len(timesteps) != 10 or timesteps[0] != model.schedule.top:
        raise WrongAnswer(
            f"levels must be 10 timesteps that start at 999, got {len(timesteps)} that start at "
            f"{timesteps[0]}."
        )

    def get_marginal_std(t: int) -> float:
        _, variance = model.get_marginal(t)
        return math.sqrt(variance)

    x_T = get_marginal_std(timesteps[0]) * _X / _X.std()
    std_ratio, step_losses = 1.0, []
    for step in sample(model, x_T, DDIM(), levels=timesteps):
        previous_ratio, std_ratio = std_ratio, float(step.x_next.std()) / get_marginal_std(step.s)
        step_losses.append((1 - std_ratio / previous_ratio, step.t, step.s))
    if std_ratio < MIN_STD_RATIO:
        max_loss, t, s = max(step_losses)
        raise WrongAnswer(
            f"The samples' std is {std_ratio:.1%} of the data's, and must be at least "
            f"{MIN_STD_RATIO:.0%}. The step from t = {t} to s = {s} reduces it most, by "
            f"{max_loss:.1%}. Shorten that step."
        )
    print(f"Correct: the samples' std is {std_ratio:.1%} of the data's.")


def check_inversion(invert_function: Callable[[Denoiser, Tensor, list[int]], Tensor]) -> None:
    """Check that an inversion is at least as accurate as DDIM inversion (Song et al. 2021).

    Args:
        invert_function: Returns x_T, given `(model, x_0, timesteps)` with decreasing timesteps.

    Raises:
        WrongAnswer: If the reconstruction RMSE is more than 5% above DDIM inversion's, at 20 or
            50 steps.
    """
    x_0 = final(sample(_MODEL, _X, DDIM(200)))
    for steps in (20, 50):
        timesteps = _MODEL.schedule.levels(steps)
        model = _RecordingModel()
        submitted_x_T = _validate_answer(invert_function(model, x_0.clone(), timesteps.copy()))
        reference_x_T = final(invert(_MODEL, x_0, steps, refine=0))
        submitted_rmse, reference_rmse = (
            float((final(sample(_MODEL, x_T, DDIM(steps))) - x_0).square().mean().sqrt())
            for x_T in (submitted_x_T, reference_x_T)
        )
        if submitted_rmse <= 1.05 * reference_rmse:
            continue

        comparison = (
            f"In {steps} steps, DDIM reconstructs x₀ from your x_T with an RMSE of "
            f"{submitted_rmse:.2g}, compared with {reference_rmse:.2g} for the reference solution."
        )
        if set(model.timesteps) - {CLEAN_TIMESTEP, 0} == set(timesteps[1:]):
            raise WrongAnswer(
                f"{comparison} There are two conventions. Yours evaluates the network at the lower "
                "timestep of each step, model(x, lower), as OpenAI's ddim_reverse_sample does. "
                "This exercise evaluates it at the upper one, model(x, upper), as diffusers' "
                "DDIMInverseScheduler does, since DDIM uses that timestep for the same step when "
                "it samples. The two agree as the steps get shorter. Use model(x, upper)."
            )
        raise WrongAnswer(
            f"{comparison} The std of your x_T is {submitted_x_T.std():.2f}, and the reference's "
            f"is {reference_x_T.std():.2f}. Start at timestep −1, visit every timestep in "
            "increasing order, and evaluate ε̂ at the upper timestep of each step."
        )
    print(
        f"Correct: DDIM reconstructs x₀ with an RMSE of {submitted_rmse:.2g} "
        f"(reference solution: {reference_rmse:.2g})."
    )


def _make_step_input(t: int, s: int) -> StepInput:
    return StepInput.from_timesteps(_X.clone(), *predict_eps_and_x0(_MODEL, _X, t), t, s, _MODEL)


def _validate_answer(answer: object) -> Tensor:
    """Return `answer` in float64, if it is a finite tensor with the shape of the input."""
    if not isinstance(answer, Tensor) or answer.shape != _X.shape:
        actual = tuple(answer.shape) if isinstance(answer, Tensor) else answer
        raise WrongAnswer(
            f"The return value must be a tensor of the input's shape {tuple(_X.shape)}, "
            f"got {actual}."
        )
    if not answer.isfinite().all():
        raise WrongAnswer(
            "The return value contains NaN or infinity. Check for the square root of a negative "
            "number."
        )
    return answer.double()


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return torch.allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE)
