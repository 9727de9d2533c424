"""Image errors and noise statistics.

Errors take images in [−1, 1], clamp them as for display, and use the papers' scale of [0, 1].
"""

import math

from torch import Tensor


def mse(a: Tensor, b: Tensor) -> float:
    """Return the mean squared error over all values."""
    return float(((a.clamp(-1, 1) - b.clamp(-1, 1)) / 2).square().mean())


def rmse(a: Tensor, b: Tensor) -> float:
    """Return the root mean squared error over all values."""
    return math.sqrt(mse(a, b))


def psnr(a: Tensor, b: Tensor) -> float:
    """Return the peak signal-to-noise ratio in dB, which is infinite for equal images."""
    error = mse(a, b)
    return -10 * math.log10(error) if error else math.inf


def compute_error_map(a: Tensor, b: Tensor) -> Tensor:
    """Return the absolute error of two (N, C, H, W) batches, averaged to (N, 1, H, W)."""
    return ((a.clamp(-1, 1) - b.clamp(-1, 1)) / 2).abs().mean(1, keepdim=True)


def compute_relative_norms(x_T: Tensor) -> Tensor:
    """Return ‖x‖ / √n for each batch element x of n values. Gaussian noise gives about 1."""
    return x_T.flatten(1).square().mean(1).sqrt()


def compute_block_std_variation(x_T: Tensor) -> float:
    """Return the coefficient of variation of the std of the 8×8 blocks of one (C, H, W) `x_T`.

    Three-channel Gaussian noise gives about 0.05. Residual image structure gives several times
    that.
    """
    # Small images use smaller blocks.
    block_size = min(8, *((length + 1) // 2 for length in x_T.shape[-2:]))
    blocks = x_T.unfold(-2, block_size, block_size).unfold(-2, block_size, block_size)
    block_stds = blocks.movedim(-5, -3).flatten(-3).std(-1)
    return float(block_stds.std() / block_stds.mean())


def compute_cosine_similarity(a: Tensor, b: Tensor) -> float:
    """Return the cosine of the angle between the flattened tensors."""
    return float((a * b).sum() / (a.norm() * b.norm()))
