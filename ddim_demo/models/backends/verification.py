"""Checks that two implementations of a network agree up to rounding error."""

from collections.abc import Callable

import torch
from torch import Tensor

# Maps a batch (N, C, H, W), a timestep and a class index to the network's output (N, C, H, W).
# An unconditional network ignores the class index.
Forward = Callable[[Tensor, int, int], Tensor]

RELATIVE_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2, torch.float16: 1e-2}


class OutputMismatchError(ArithmeticError):
    """A backend's output differs from the reference by more than rounding error."""


def check_agreement(
    actual: Tensor, expected: Tensor, tolerance: float, reference_name: str
) -> None:
    """Check that `actual` is close to `expected`, which the error message calls `reference_name`.

    Raises:
        OutputMismatchError: If the relative L2 error exceeds `tolerance` or is NaN.
    """
    relative_error = float((actual - expected).norm() / expected.norm())
    if not relative_error <= tolerance:  # Unlike `>`, this also rejects NaN.
        raise OutputMismatchError(
            f"The relative error against {reference_name} must be at most {tolerance:.1%}, "
            f"got {relative_error:.1%}."
        )


def check_batches_agree(forward: Forward, x: Tensor) -> None:
    """Check that the last image of `x` has the same output batched and unbatched.

    Batches are compiled or captured separately from single images, so they can fail separately.

    Raises:
        OutputMismatchError: If the outputs differ by more than the largest tolerance.
    """
    batched, unbatched = forward(x, 0, 0)[-1:], forward(x[-1:], 0, 0)
    check_agreement(batched, unbatched, max(RELATIVE_TOLERANCES.values()), "the unbatched output")
