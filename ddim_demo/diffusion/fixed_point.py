"""Anderson acceleration (1965), for x = g(x) where fixed-point iteration is slow or oscillates."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

HISTORY_SIZE = 4  # The number of recent iterates that are combined.
# Relative ridge regularization, which bounds the weights when residuals are nearly equal.
REGULARIZATION = 1e-3


def solve_fixed_point(g: Callable[[Tensor], Tensor], x: Tensor, iteration_count: int) -> Tensor:
    """Solve x = g(x) independently for each batch element.

    Args:
        g: Function that maps a batch to a batch of the same shape.
        x: Initial iterate, of shape (N, ...).
        iteration_count: Number of evaluations of `g`. 0 returns `x` unchanged.

    Returns:
        The last iterate, with the shape of `x`.
    """
    outputs: deque[Tensor] = deque(maxlen=HISTORY_SIZE)
    residuals: deque[Tensor] = deque(maxlen=HISTORY_SIZE)
    for _ in range(iteration_count):
        outputs.append(g(x))
        residuals.append((outputs[-1] - x).flatten(1))
        weights = _solve_mixing_weights(torch.stack(list(residuals), dim=1))
        # This module avoids matmul, which a caller's autocast would run in half precision.
        x = (weights[..., None] * torch.stack(list(outputs), 1).flatten(2)).sum(1).view(x.shape)
    return x


def _solve_mixing_weights(residuals: Tensor) -> Tensor:
    """Return the (N, K) weights that sum to 1 and minimize ‖Σ w_k · r_k‖, for (N, K, D) input."""
    gram = (residuals[:, :, None] * residuals[:, None]).sum(3).cpu().double()
    gram = gram + torch.diag_embed(REGULARIZATION * gram.diagonal(dim1=1, dim2=2) + 1e-30)
    weights = torch.linalg.solve(gram, torch.ones_like(gram[..., :1]))[..., 0]
    return (weights / weights.sum(1, keepdim=True)).to(residuals.dtype).to(residuals.device)
