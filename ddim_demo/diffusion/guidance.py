"""Classifier-free guidance (Ho and Salimans 2022)."""

from collections.abc import Callable

from torch import Tensor

DEFAULT_GUIDANCE_SCALE, MAX_GUIDANCE_SCALE = 3.0, 20.0


def compute_guided_eps(
    predict_conditional: Callable[[], Tensor],
    predict_unconditional: Callable[[], Tensor],
    scale: float,
) -> Tensor:
    """Return ε̂ = ε̂_uncond + scale · (ε̂_cond − ε̂_uncond).

    Args:
        predict_conditional: Returns ε̂ given the class. It is not called if `scale` is 0.
        predict_unconditional: Returns ε̂ given the null class. It is not called if `scale` is 1.
        scale: Guidance scale as in diffusers, which is 1 + w in the paper.
    """
    if scale == 0:
        return predict_unconditional()
    if scale == 1:
        return predict_conditional()
    eps_unconditional = predict_unconditional()
    return eps_unconditional + scale * (predict_conditional() - eps_unconditional)


def count_guidance_calls(scale: float) -> int:
    """Return the number of network evaluations in `compute_guided_eps`."""
    return 1 if scale in (0, 1) else 2
