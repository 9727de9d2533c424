"""Interpolation between two x_T that preserves the norm of Gaussian noise, and its baseline."""

import math

import torch
from torch import Tensor

from ddim_demo.utils.errors import UserError
from ddim_demo.utils.validation import check_float_tensor, check_number


def slerp(a: Tensor, b: Tensor, w: float) -> Tensor:
    """Interpolate spherically: (sin((1 − w)θ) · a + sin(wθ) · b) / sin θ.

    θ is the angle between `a` and `b`. A batch (N, C, H, W) has one θ per element, and a tensor
    with any other number of dimensions is treated as one vector.

    Args:
        a: Floating-point tensor, which is the result at w = 0.
        b: Floating-point tensor with the shape of `a`, which is the result at w = 1.
        w: Interpolation weight, in [0, 1].

    Returns:
        A tensor with the shape of `a`.
    """
    check_number("w", w, 0, 1)
    check_float_tensor("a", a)
    check_float_tensor("b", b)
    if a.shape != b.shape:
        raise UserError(
            f"a and b must have the same shape, got {tuple(a.shape)} and {tuple(b.shape)}."
        )
    if a.ndim == 4:
        return torch.stack([slerp(row_a, row_b, w) for row_a, row_b in zip(a, b, strict=True)])
    flat_a, flat_b = a.cpu().double().flatten(), b.cpu().double().flatten()
    cosine = float(torch.cosine_similarity(flat_a, flat_b, dim=0, eps=1e-30))
    if abs(cosine) > 1 - 1e-9:  # Collinear vectors have sin θ = 0.
        return torch.lerp(a, b, w)
    theta = math.acos(cosine)
    weight_a = math.sin((1 - w) * theta) / math.sin(theta)
    weight_b = math.sin(w * theta) / math.sin(theta)
    return weight_a * a + weight_b * b


def get_uniform_weights(count: int) -> list[float]:
    """Return `count` >= 2 evenly spaced weights from 0 to 1, inclusive."""
    return [index / (count - 1) for index in range(count)]


def compute_cross_fade(images: Tensor) -> Tensor:
    """Interpolate linearly in pixel space, as a baseline for `slerp`.

    Args:
        images: Batch of shape (N, C, H, W), with N >= 2.

    Returns:
        N frames from `images[0]` to `images[-1]`, in [−1, 1].
    """
    first, last = images[0].clamp(-1, 1), images[-1].clamp(-1, 1)
    return torch.stack([first.lerp(last, w) for w in get_uniform_weights(len(images))])
