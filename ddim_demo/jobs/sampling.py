"""Jobs that call the network. Each records a bounded number of frames at any step count."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ddim_demo.diffusion.denoiser import Denoiser, predict_eps_and_x0
from ddim_demo.diffusion.inversion import count_inversion_calls, invert
from ddim_demo.diffusion.samplers import DDIM, Sampler
from ddim_demo.diffusion.sampling import Step, get_timesteps, sample
from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP, Schedule, Spacing
from ddim_demo.jobs.base import Frame, ImageDenoiser, Job, Trajectory
from ddim_demo.jobs.call_counting import estimate_sampler_calls
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.settings import DEFAULT_NUM_TIMESTEPS

# The frame count of a job whose frames are displayed only as previews of its output.
PREVIEW_FRAME_COUNT = 4
# With quadratic spacing and noise added in the first step, this many iterations recover an x_T
# that has the statistics of Gaussian noise.
DEFAULT_FIXED_POINT_ITERATIONS = 3


def get_max_frame_count(model: ImageDenoiser) -> int:
    """Return the maximum number of frames to record, which is lower for large images.

    100 frames include every timestep of a run with 10, 20, 25 or 50 steps. Images above 256×256
    usually come from a decoder, which costs several network calls for each frame.
    """
    value_count = math.prod(model.image_shape)
    return 100 if value_count <= 3 * 64 * 64 else 25 if value_count <= 3 * 256 * 256 else 10


def subsample_timesteps(timesteps: Sequence[int], max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced elements of `timesteps`, including the first."""
    count = min(max_count, len(timesteps))
    return [timesteps[index * len(timesteps) // count] for index in range(count)]


@dataclass(frozen=True)
class SampleJob(Job):
    """Run the reverse process from x_T to x_0.

    Attributes:
        start: The job whose output is x_T.
        sampler: Update rule, such as `DDIM(50)`.
        noise_seed: Batch element i draws its per-step noise from the seed `noise_seed + i`.
        max_frame_count: Maximum number of frames to record, in addition to the final sample.
    """

    start: Job
    sampler: Sampler
    noise_seed: int = 0
    max_frame_count: int = PREVIEW_FRAME_COUNT

    def get_batch_size(self) -> int:
        return self.start.get_batch_size()

    def estimate_network_calls(self) -> int:
        step_count = self.sampler.steps or DEFAULT_NUM_TIMESTEPS
        return estimate_sampler_calls(self.sampler, step_count) * self.get_batch_size()

    def estimate_frame_count(self) -> int:
        return min(self.sampler.steps or DEFAULT_NUM_TIMESTEPS, self.max_frame_count)

    def get_frame_timesteps(self, schedule: Schedule) -> list[int]:
        """Return the timesteps of the frames, in descending order, ending in `CLEAN_TIMESTEP`."""
        timesteps = get_timesteps(self.sampler, schedule)
        return [*subsample_timesteps(timesteps, self.max_frame_count), CLEAN_TIMESTEP]

    def run(self, model: Denoiser, *inputs: Tensor) -> Iterator[Trajectory]:
        (x_T,) = inputs
        seeds = range(self.noise_seed, self.noise_seed + len(x_T))
        steps = sample(model, x_T, self.sampler, seeds)
        return record_sampling_trajectory(steps, set(self.get_frame_timesteps(model.schedule)))


def record_sampling_trajectory(
    steps: Iterator[Step], recorded_timesteps: Container[int]
) -> Iterator[Trajectory]:
    """Consume the steps of a reverse process and record them as frames.

    Args:
        steps: At least one step. The last one ends at x_0.
        recorded_timesteps: The timesteps to record. The final sample is always recorded.

    Yields:
        The partial trajectory after each step, and then the finished trajectory.

    Raises:
        UserError: If the sample or a recorded x_0 prediction is not finite.
    """
    frames = []
    for step in steps:
        if step.t in recorded_timesteps:
            frames.append(_make_frame(step))
        yield Trajectory(tuple(frames))
    x_0 = _to_finite_cpu_tensor(step.x_next)
    yield Trajectory((*frames, Frame(CLEAN_TIMESTEP, x_0, x_0, None)), x_0)


@dataclass(frozen=True)
class InvertJob(Job):
    """Run DDIM inversion from x_0 to x_T.

    Attributes:
        image: The job whose output is x_0.
        steps: Number of inversion steps.
        fixed_point_iterations: The `refine` argument of `invert`. 0 is plain DDIM inversion.
        spacing: Timestep spacing.
        noise_seed: Seed of the noise that the first step adds, or None to add no noise.
        max_frame_count: Maximum number of frames to record, in addition to x_0.
    """

    image: Job
    steps: int
    fixed_point_iterations: int
    spacing: Spacing
    noise_seed: int | None
    max_frame_count: int = PREVIEW_FRAME_COUNT

    def estimate_network_calls(self) -> int:
        adds_noise = self.noise_seed is not None
        return count_inversion_calls(self.steps, self.fixed_point_iterations, adds_noise)

    def estimate_frame_count(self) -> int:
        return min(self.steps, self.max_frame_count)

    def get_frame_timesteps(self, schedule: Schedule) -> list[int]:
        """Return the timesteps of the frames, in ascending order from `CLEAN_TIMESTEP`."""
        descending_timesteps = schedule.levels(self.steps, self.spacing)
        return [
            CLEAN_TIMESTEP,
            *reversed(subsample_timesteps(descending_timesteps, self.max_frame_count)),
        ]

    def make_reconstruction_job(self) -> SampleJob:
        """Return the job that samples from this job's x_T with DDIM, at the same timesteps."""
        return SampleJob(
            self, DDIM(self.steps, spacing=self.spacing), max_frame_count=self.max_frame_count
        )

    def run(self, model: Denoiser, *inputs: Tensor) -> Iterator[Trajectory]:
        (x_0,) = inputs
        recorded_timesteps = set(self.get_frame_timesteps(model.schedule))
        seeds = None if self.noise_seed is None else [self.noise_seed]
        frames = []
        for step in invert(
            model, x_0, self.steps, self.fixed_point_iterations, self.spacing, seeds
        ):
            if step.t in recorded_timesteps:
                frames.append(_make_frame(step))
            yield Trajectory(tuple(frames))
        x_T = _to_finite_cpu_tensor(step.x_next)
        last_frame = Frame(step.s, x_T, step.x0_hat.cpu(), step.eps.cpu())
        yield Trajectory((*frames, last_frame), x_T)


@dataclass(frozen=True)
class DenoiseJob(Job):
    """Noise `image` to each of `timesteps` with the same `noise`, and predict ε and x_0 at each.

    The output is x_t at the last timestep.
    """

    image: Job
    noise: Job
    timesteps: tuple[int, ...]

    def estimate_network_calls(self) -> int:
        return len(self.timesteps)

    def estimate_frame_count(self) -> int:
        return len(self.timesteps)

    def run(self, model: Denoiser, *inputs: Tensor) -> Iterator[Trajectory]:
        x_0, true_eps = inputs
        frames = []
        for t in self.timesteps:
            x_t = model.schedule.add_noise(x_0, true_eps, t)
            eps, x0_hat = predict_eps_and_x0(model, x_t.to(model.device), t)
            frames.append(Frame(t, x_t, _to_finite_cpu_tensor(x0_hat), eps.cpu()))
            yield Trajectory(tuple(frames))
        yield Trajectory(tuple(frames), x_t)


@dataclass(frozen=True)
class StepJob(Job):
    """Take one sampler step from x_t, the output of `start`, to x_s."""

    start: Job
    sampler: Sampler
    t: int
    s: int
    noise_seed: int

    def estimate_network_calls(self) -> int:
        return 1

    def run(self, model: Denoiser, *inputs: Tensor) -> Iterator[Trajectory]:
        (x_t,) = inputs
        timesteps = [self.t] if self.s == CLEAN_TIMESTEP else [self.t, self.s]
        step = next(sample(model, x_t, self.sampler, [self.noise_seed], timesteps))
        yield Trajectory((_make_frame(step),), _to_finite_cpu_tensor(step.x_next))


def _make_frame(step: Step) -> Frame:
    tensors = step.x_t, _to_finite_cpu_tensor(step.x0_hat), step.eps
    return Frame(step.t, *map(_copy_to_numpy_memory, tensors))


def _copy_to_numpy_memory(x: Tensor) -> Tensor:
    """Return a CPU copy of `x` that NumPy allocates.

    torch's aligned allocations fragment the heap, which doubles a server's memory use.
    """
    return torch.from_numpy(x.numpy(force=True).copy())


def _to_finite_cpu_tensor(x: Tensor) -> Tensor:
    """Return `x` on the CPU, or raise `UserError` if it contains NaN or infinity."""
    x = x.cpu()
    if not x.isfinite().all():
        raise UserError(tr("The run diverged: its output contains NaN or infinity."))
    return x
