"""Jobs that build input tensors without calling the network."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ddim_demo.diffusion.denoiser import Denoiser
from ddim_demo.diffusion.interpolation import get_uniform_weights, slerp
from ddim_demo.diffusion.noise import sample_gaussian
from ddim_demo.jobs.base import ImageDenoiser, Job, Trajectory


class TensorJob(Job):
    """A job that computes its output in a single step and records no frames."""

    def compute_tensor(self, model: ImageDenoiser, *inputs: Tensor) -> Tensor:
        """Return the output, given the outputs of `list_dependencies()` as `inputs`."""
        raise NotImplementedError

    def run(self, model: ImageDenoiser, *inputs: Tensor) -> Iterator[Trajectory]:
        yield Trajectory(output=self.compute_tensor(model, *inputs))


@dataclass(frozen=True)
class NoiseJob(TensorJob):
    """Sample standard Gaussian noise of shape (1, *model.shape)."""

    seed: int

    def compute_tensor(self, model: Denoiser, *inputs: Tensor) -> Tensor:
        return sample_gaussian(model.shape, [self.seed])


@dataclass(frozen=True)
class BatchJob(TensorJob):
    """Concatenate the outputs of `elements`, each of batch size 1, into one batch."""

    elements: tuple[Job, ...]

    def list_dependencies(self) -> tuple[Job, ...]:
        return self.elements

    def get_batch_size(self) -> int:
        return len(self.elements)

    def compute_tensor(self, model: Denoiser, *inputs: Tensor) -> Tensor:
        return torch.cat(inputs)


@dataclass(frozen=True)
class PointsJob(TensorJob):
    """Replace the last points of a 2-D point cloud, of shape (1, N, 2), with `points`."""

    point_cloud: Job
    points: tuple[tuple[float, float], ...]

    def compute_tensor(self, model: Denoiser, *inputs: Tensor) -> Tensor:
        (point_cloud,) = inputs
        unchanged_count = point_cloud.shape[1] - len(self.points)
        custom_points = torch.tensor(self.points).view(1, -1, 2)
        return torch.cat([point_cloud[:, :unchanged_count], custom_points], dim=1)


@dataclass(frozen=True)
class AddNoiseJob(TensorJob):
    """Apply the forward process to `image`, producing x_t with `noise` as ε."""

    image: Job
    noise: Job
    t: int

    def compute_tensor(self, model: Denoiser, *inputs: Tensor) -> Tensor:
        x_0, eps = inputs
        return model.schedule.add_noise(x_0, eps, self.t)


@dataclass(frozen=True)
class InterpolateJob(TensorJob):
    """Interpolate between two tensors at evenly spaced weights, producing one batch.

    Attributes:
        start: The endpoint at weight 0.
        end: The endpoint at weight 1.
        point_count: The batch size, including both endpoints.
        use_slerp: Whether to use slerp instead of lerp.
    """

    start: Job
    end: Job
    point_count: int
    use_slerp: bool

    def get_batch_size(self) -> int:
        return self.point_count

    def compute_tensor(self, model: Denoiser, *inputs: Tensor) -> Tensor:
        start, end = inputs
        interpolate = slerp if self.use_slerp else torch.lerp
        weights = get_uniform_weights(self.point_count)
        return torch.cat([interpolate(start, end, weight) for weight in weights])
