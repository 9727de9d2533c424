"""The sampling loop that all samplers share."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from ddim_demo.diffusion.denoiser import Denoiser, predict_eps_and_x0, to_state_batch
from ddim_demo.diffusion.noise import make_step_noise
from ddim_demo.diffusion.samplers import DrawNoise, Sampler, StepInput
from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP, Schedule
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.progress import iter_with_progress
from ddim_demo.utils.validation import quote_value


@dataclass(frozen=True, repr=False)
class Step:
    """One completed step, from `x_t` at timestep t to `x_next` at timestep s.

    Sampling has s < t, and inversion has s > t. `eps` and `x0_hat` are the ε̂ and x̂₀ for `x_t`.
    All tensors have the shape (N, *model.shape).
    """

    t: int
    s: int
    x_t: Tensor
    eps: Tensor
    x0_hat: Tensor
    x_next: Tensor

    def __repr__(self) -> str:
        return f"Step(t={self.t}, s={self.s}, x_t, eps, x0_hat, x_next: {tuple(self.x_t.shape)})"


def sample(
    model: Denoiser,
    x_T: Tensor,
    sampler: Sampler,
    seeds: Sequence[int] | None = None,
    levels: Iterable[int] | None = None,
    progress: bool = False,
) -> Iterator[Step]:
    """Run the reverse process from `x_T`.

    Args:
        model: Noise predictor, called as `model(x_t, t)`.
        x_T: Initial batch of shape (N, *model.shape), at the first timestep.
        sampler: Update rule, such as `DDIM(50)`.
        seeds: One seed per batch element for the per-step noise. None uses the global RNG.
        levels: Strictly decreasing timesteps. Overrides `sampler.steps` and `sampler.spacing`.
        progress: Whether to show a progress bar.

    Returns:
        A lazy iterator over the steps. `final` consumes it and returns x_0.

    Raises:
        UserError: If an argument is invalid. This is raised before iteration starts.
    """
    check_sampler(sampler)
    x_T = to_state_batch(model, x_T)
    if levels is None:
        timesteps = get_timesteps(sampler, model.schedule)
    else:
        timesteps = model.schedule.validate_timesteps(levels)
    steps = _iter_sampling_steps(model, x_T, sampler, timesteps, make_step_noise(x_T, seeds))
    return iter_with_progress(steps, len(timesteps), "step") if progress else steps


def _iter_sampling_steps(
    model: Denoiser, x_t: Tensor, sampler: Sampler, timesteps: list[int], draw_noise: DrawNoise
) -> Iterator[Step]:
    """Yield each step. This is a separate generator so that `sample` validates eagerly."""
    previous = None
    for t, s in pairwise([*timesteps, CLEAN_TIMESTEP]):
        eps, x0_hat = predict_eps_and_x0(model, x_t, t, sampler.clip)
        # The sampler gets copies, because it may modify them in place.
        step_input = StepInput.from_timesteps(x_t.clone(), eps.clone(), x0_hat.clone(), t, s, model)
        x_s = _validate_step_output(sampler.step(step_input, draw_noise, previous), x_t)
        yield Step(t, s, x_t, eps, x0_hat, x_s)
        x_t, previous = x_s, step_input


def final(steps: Iterable[Step]) -> Tensor:
    """Consume `steps` and return the last `x_next`: x_0 after `sample`, or x_T after `invert`.

    Raises:
        UserError: If `steps` is empty or already exhausted.
    """
    last_steps = deque(steps, maxlen=1)
    if not last_steps:
        raise UserError(
            "steps is empty or exhausted. The iterator from dd.sample or dd.invert can be "
            "consumed only once."
        )
    return last_steps[0].x_next


def get_timesteps(sampler: Sampler, schedule: Schedule) -> list[int]:
    """Return the decreasing timesteps that `sampler.steps` and `sampler.spacing` select."""
    step_count = schedule.T if sampler.steps is None else sampler.steps
    return schedule.levels(step_count, sampler.spacing)


def check_sampler(sampler: object) -> None:
    """Raise `UserError` unless `sampler` is an instance with the attributes of `Sampler`."""
    if isinstance(sampler, type):
        class_name = sampler.__name__
        raise UserError(
            f"sampler must be an instance, such as {class_name}(20), got the class {class_name}."
        )
    for attribute in ("step", "steps", "spacing", "clip"):
        if not hasattr(sampler, attribute):
            raise UserError(
                f"sampler {quote_value(sampler)} has no {attribute} attribute. It needs a method "
                "step(step_input, draw_noise, previous), and attributes such as steps = 20, "
                'spacing = "trailing" and clip = False.'
            )


def _validate_step_output(x_s: object, x_t: Tensor) -> Tensor:
    """Return a detached copy of `x_s` with the dtype and device of `x_t`, if their shapes match."""
    if not isinstance(x_s, Tensor) or x_s.shape != x_t.shape:
        actual = tuple(x_s.shape) if isinstance(x_s, Tensor) else type(x_s).__name__
        raise UserError(
            f"sampler.step must return x_s, a tensor of shape {tuple(x_t.shape)}, got {actual}."
        )
    return x_s.detach().to(x_t, copy=True)
