"""DDIM inversion: from an image x_0 to the x_T from which DDIM reconstructs it."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise

from torch import Tensor

from ddim_demo.diffusion.denoiser import Denoiser, to_image_batch
from ddim_demo.diffusion.fixed_point import solve_fixed_point
from ddim_demo.diffusion.noise import make_step_noise
from ddim_demo.diffusion.sampling import Step
from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP, Spacing
from ddim_demo.utils.progress import iter_with_progress
from ddim_demo.utils.validation import check_integer

MAX_REFINE = 100
# A step's initial iterate extrapolates ε̂ by this fraction of its change over the previous step,
# which saves about one network evaluation.
EXTRAPOLATION_FACTOR = 0.7


def invert(
    model: Denoiser,
    x_0: Tensor,
    steps: int = 50,
    refine: int = 1,
    spacing: Spacing = "trailing",
    seeds: Sequence[int] | None = None,
    progress: bool = False,
) -> Iterator[Step]:
    """Find the x_T from which `DDIM(steps, spacing=spacing)` reconstructs `x_0`.

    The exact inverse of a DDIM step requires ε̂ at the noisier state, which is the unknown.
    DDIM inversion (Song et al. 2021) approximates it with ε̂ at the current state. Fixed-point
    inversion solves for it: each iteration takes the step and evaluates ε̂ at the result.

    Args:
        model: Noise predictor.
        x_0: Batch of shape (N, *model.shape). Images are in [−1, 1].
        steps: Number of steps, in [1, T].
        refine: Mean number of fixed-point iterations per step, in [0, 100]. 0 is DDIM inversion.
        spacing: Timestep spacing; see `Schedule.levels`.
        seeds: One seed per batch element. If given, the first step adds Gaussian noise instead of
            being inverted, because a constant image region contains no noise to recover.
        progress: Whether to show a progress bar.

    Returns:
        A lazy iterator over the steps, which have s > t. `final` consumes it and returns x_T.

    Raises:
        UserError: If an argument is invalid. This is raised before iteration starts.
    """
    check_integer("refine", refine, 0, MAX_REFINE)
    x_0 = to_image_batch(model, x_0)
    ascending_timesteps = model.schedule.levels(steps, spacing)[::-1]
    first_step_noise = None if seeds is None else make_step_noise(x_0, seeds)()
    iterator = _iter_inversion_steps(model, x_0, ascending_timesteps, refine, first_step_noise)
    return iter_with_progress(iterator, len(ascending_timesteps), "step") if progress else iterator


def count_inversion_calls(steps: int, refine: int, adds_noise: bool = False) -> int:
    """Return the number of network evaluations in `invert`. `adds_noise` means it has `seeds`."""
    if adds_noise:
        return max(refine, 1) * (steps - 1)
    return refine * steps + 1 if refine else steps


def _iter_inversion_steps(
    model: Denoiser,
    x_t: Tensor,
    ascending_timesteps: list[int],
    refine: int,
    first_step_noise: Tensor | None,
) -> Iterator[Step]:
    """Yield each step from timestep t to the higher timestep s."""
    schedule, eps = model.schedule, None
    eps_history: deque[Tensor] = deque(maxlen=2)  # The ε̂ of the last two inverted steps.
    inverted_step_count = len(ascending_timesteps) - (first_step_noise is not None)
    iteration_counts = iter(_allocate_iterations(inverted_step_count, refine))

    for t, s in pairwise([CLEAN_TIMESTEP, *ascending_timesteps]):
        if t == CLEAN_TIMESTEP and first_step_noise is not None:
            eps = first_step_noise
        else:
            # With refine > 0, the initial iterate of later steps reuses the previous step's ε̂.
            if eps is None or not refine:
                eps = model(x_t, s)
            elif refine > 1 and len(eps_history) == 2:
                eps = eps + EXTRAPOLATION_FACTOR * (eps_history[1] - eps_history[0])
            eps = _refine_eps(model, x_t, eps, t, s, next(iteration_counts))
            eps_history.append(eps)
        # This is equation 12 at η = 0, with s > t.
        x0_hat = schedule.x0_from_eps(x_t, eps, t)
        x_s = schedule.add_noise(x0_hat, eps, s)
        yield Step(t, s, x_t, eps, x0_hat, x_s)
        x_t = x_s


def _allocate_iterations(step_count: int, refine: int) -> list[int]:
    """Return the number of fixed-point iterations for each inversion step.

    For `refine` > 2, move one iteration from each low-timestep step, which converges in about two,
    to a high-timestep step, which determines the image content and whose error is amplified during
    reconstruction. The first step keeps `refine` iterations.
    """
    pair_count = max(step_count - 1, 0) // 2 if refine > 2 else 0
    middle_count = max(step_count - 1 - 2 * pair_count, 0)
    return (
        [refine] + [refine - 1] * pair_count + [refine] * middle_count + [refine + 1] * pair_count
    )


def _refine_eps(
    model: Denoiser, x_t: Tensor, initial_eps: Tensor, t: int, s: int, iteration_count: int
) -> Tensor:
    """Solve ε̂ = model(x_s, s), where x_s is the result of the step from `x_t` with that ε̂."""

    def predict_eps_after_step(eps: Tensor) -> Tensor:
        x0_hat = model.schedule.x0_from_eps(x_t, eps, t)
        x_s = model.schedule.add_noise(x0_hat, eps, s)
        return model(x_s, s)

    return solve_fixed_point(predict_eps_after_step, initial_eps, iteration_count)
