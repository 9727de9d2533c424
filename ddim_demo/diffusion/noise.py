"""Seeded Gaussian noise.

Each batch element has a separate CPU generator, so its noise is independent of the batch size and
the device.
"""

from collections.abc import Sequence, Sized

import numpy as np
import torch
from torch import Tensor

from ddim_demo.diffusion.denoiser import Denoiser, check_denoiser
from ddim_demo.diffusion.samplers import DrawNoise
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.validation import check_integer, quote_value

MAX_SEED = 2**32 - 1  # torch's CPU generator ignores higher bits.
MAX_STEP_SEED = 2**64 - 1  # Step seeds are hashed, so all their bits are significant.


def noise(model: Denoiser, seeds: Sequence[int]) -> Tensor:
    """Sample x_T ~ N(0, I). A seed gives the same noise as a CPU generator in diffusers.

    Args:
        model: Noise predictor that determines the shape and the device.
        seeds: One seed per batch element, in [0, 2³² − 1].

    Returns:
        A batch of shape (len(seeds), *model.shape) on `model.device`.
    """
    check_denoiser(model)
    return sample_gaussian(model.shape, seeds).to(model.device)


def sample_gaussian(shape: tuple[int, ...], seeds: Sequence[int]) -> Tensor:
    """Sample standard Gaussian noise of shape (len(seeds), *shape) on the CPU."""
    return _sample_batch(_create_generators(_validate_seeds(seeds, MAX_SEED)), shape)


def make_step_noise(x: Tensor, seeds: Sequence[int] | None) -> DrawNoise:
    """Create the source of the per-step noise z.

    Args:
        x: Batch whose shape, dtype and device the noise takes.
        seeds: One seed per batch element, in [0, 2⁶⁴ − 1]. None uses torch's global generator.

    Returns:
        A function that draws a new z on each call.
    """
    if seeds is None:
        return lambda: torch.randn(x.shape).to(x, non_blocking=x.is_cuda)
    seeds = _validate_seeds(seeds, MAX_STEP_SEED)
    if len(seeds) != len(x):
        raise UserError(f"len(seeds) must equal the batch size {len(x)}, got {len(seeds)}.")
    # Without hashing, a seed's first z would equal its x_T.
    generators = _create_generators([derive_seed(seed) for seed in seeds])
    return lambda: _sample_batch(generators, x.shape[1:]).to(x, non_blocking=x.is_cuda)


def derive_seed(*keys: int) -> int:
    """Hash `keys` to a 32-bit seed whose stream is independent of those that the keys seed."""
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1)[0])


def _validate_seeds(seeds: Sequence[int], max_seed: int) -> list[int]:
    if not isinstance(seeds, Sized) or not len(seeds):
        raise UserError(
            f"seeds must be a non-empty list of integers, such as [7], got {quote_value(seeds)}."
        )
    for index, seed in enumerate(seeds):
        check_integer(f"seeds[{index}]", seed, 0, max_seed)
    return [int(seed) for seed in seeds]


def _create_generators(seeds: list[int]) -> list[torch.Generator]:
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def _sample_batch(generators: list[torch.Generator], shape: tuple[int, ...]) -> Tensor:
    return torch.stack([torch.randn(shape, generator=generator) for generator in generators])
