"""The `Job` base class and its result types.

A job is an immutable description of a computation, which may depend on other jobs' outputs.
Equal jobs produce equal results on the same model, so a job serves as its own cache key.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

from ddim_demo.diffusion.denoiser import Denoiser
from ddim_demo.diffusion.samplers import StepInput
from ddim_demo.models.base import Model


class ImageDenoiser(Denoiser, Protocol):
    """The members of `Model` that jobs use."""

    @property
    def image_shape(self) -> tuple[int, ...]: ...

    def encode(self, images: Tensor) -> Tensor: ...

    def decode_cached(self, states: Sequence[Tensor]) -> list[Tensor]: ...


@dataclass(frozen=True, eq=False)
class Frame:
    """The state of a run at timestep `t`. Tensors have shape (N, *model.shape), on the CPU."""

    t: int
    x_t: Tensor
    x0_hat: Tensor
    eps: Tensor | None  # None for the final sample, which has no noise prediction.

    def to_step_input(self, s: int, model: Denoiser) -> StepInput:
        """Return the sampler input for a step from this frame to timestep `s`."""
        assert self.eps is not None
        return StepInput.from_timesteps(self.x_t, self.eps, self.x0_hat, self.t, s, model)


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The partial or final result of a job.

    A job sets `frames` and `output`. The job queue sets the other attributes.

    Attributes:
        frames: The states recorded so far, in the order of computation.
        output: The final tensor, or None while the job is unfinished.
        network_call_count: Network calls so far, counting each batch element.
        seconds: Compute time so far, excluding time spent in the queue.
        is_cached: Whether the job had finished before it was requested.
    """

    frames: tuple[Frame, ...] = ()
    output: Tensor | None = None
    network_call_count: int = 0
    seconds: float = 0.0
    is_cached: bool = False


Results = Mapping[str, Trajectory]  # Keyed by the job names that a tab assigns.


class Job:
    """A computation on a model. Subclasses must be frozen dataclasses."""

    def resolve_model(self, model: Model) -> tuple[Model, Job]:
        """Return the model and the job to execute. A wrapper job may substitute both."""
        return model, self

    def list_dependencies(self) -> tuple[Job, ...]:
        """Return the jobs whose outputs `run` takes: by default, the `Job` fields in order."""
        return tuple(value for value in vars(self).values() if isinstance(value, Job))

    def get_batch_size(self) -> int:
        return 1

    def estimate_network_calls(self) -> int:
        """Estimate the network calls of this job, excluding its dependencies.

        The estimate is for request limits, queue priority and progress. Figures display the
        measured `Trajectory.network_call_count` instead.
        """
        return 0

    def estimate_frame_count(self) -> int:
        """Return an upper bound of the number of frames that this job records."""
        return 0

    def estimate_image_count(self) -> int:
        """Estimate the images to decode: x_t and x̂₀ of each frame, and the output."""
        return self.get_batch_size() * (2 * self.estimate_frame_count() + 1)

    def run(self, model: ImageDenoiser, *inputs: Tensor) -> Iterator[Trajectory]:
        """Execute the job, yielding after every step so that the caller can pause it.

        Args:
            model: Noise predictor, called as `model(x_t, t)`.
            *inputs: The outputs of `list_dependencies()`, in the same order.

        Yields:
            The trajectory so far. Only the last one has an `output`.
        """
        raise NotImplementedError


def sort_topologically(jobs: Iterable[Job]) -> list[Job]:
    """Return `jobs` and their transitive dependencies, each once and after its dependencies."""
    sorted_jobs: list[Job] = []
    for job in jobs:
        sorted_jobs += [*sort_topologically(job.list_dependencies()), job]
    return list(dict.fromkeys(sorted_jobs))


def get_outputs(trajectories: Iterable[Trajectory]) -> list[Tensor]:
    """Return the output of each trajectory, or an empty list if any is unfinished."""
    outputs = [trajectory.output for trajectory in trajectories]
    finished_outputs = [output for output in outputs if output is not None]
    return finished_outputs if len(finished_outputs) == len(outputs) else []


def decode_outputs(model: ImageDenoiser, trajectories: Iterable[Trajectory]) -> list[Tensor]:
    """Return `get_outputs` as images, for a metric that is defined on pixels."""
    return model.decode_cached(get_outputs(trajectories))
