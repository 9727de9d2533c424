"""From seeds to 8-bit images: the sampling path that `sample` and `quality` share."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from ddim_demo.diffusion.noise import noise
from ddim_demo.diffusion.samplers import Sampler
from ddim_demo.diffusion.sampling import sample
from ddim_demo.images.conversion import to_uint8
from ddim_demo.jobs.call_counting import CountingModel
from ddim_demo.models.base import Model
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr

BATCH_SIZE = 16  # The largest batch that a CUDA graph or a wrapped network runs in one call.


class SampleBatch(NamedTuple):
    """Decoded samples, and their cost."""

    pixels: Tensor  # uint8, of shape (N, *model.image_shape), on the CPU.
    calls_per_image: int


def split_seeds(seeds: range) -> Iterator[range]:
    """Yield consecutive batches of at most `BATCH_SIZE` seeds."""
    return (seeds[start : start + BATCH_SIZE] for start in range(0, len(seeds), BATCH_SIZE))


def sample_batch(
    model: Model, sampler: Sampler, seeds: range, report_steps: Callable[[int], object]
) -> SampleBatch:
    """Sample one image per seed.

    Args:
        model: The model to sample from.
        sampler: The update rule.
        seeds: The seeds of x_T and of the per-step noise.
        report_steps: Called after each step with the number of images that it advanced.

    Returns:
        The images and their network call count.

    Raises:
        UserError: If a sample is not finite.
    """
    counting_model = CountingModel(model, model.guidance.network_call_count)
    for step in sample(counting_model, noise(model, seeds), sampler, seeds):  # noqa: B007
        report_steps(len(seeds))
    images = model.decode(step.x_next)
    if not (step.x_next.isfinite().all() and images.isfinite().all()):
        raise UserError(
            tr(
                "{sampler_name} diverged with steps={steps}: a sample contains NaN or infinity.",
                sampler_name=type(sampler).__name__,
                steps=sampler.steps,
            )
        )
    return SampleBatch(to_uint8(images.cpu()), counting_model.network_call_count // len(seeds))
