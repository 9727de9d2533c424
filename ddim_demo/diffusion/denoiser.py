"""The model interface that the algorithms require, and validation of its input batches."""

from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ddim_demo.diffusion.schedule import Schedule
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.validation import check_float_tensor

DENOISER_ATTRIBUTES = ("schedule", "shape", "device")


class Denoiser(Protocol):
    """A noise predictor ε̂(x_t, t), with the schedule that it was trained on."""

    @property
    def schedule(self) -> Schedule: ...

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample: (C, H, W) for an image, or (points, 2) for a point cloud."""

    @property
    def device(self) -> torch.device: ...

    def __call__(self, x_t: Tensor, t: int, /) -> Tensor:
        """Predict ε̂ for a batch of shape (N, *shape) at timestep `t`."""


def predict_eps_and_x0(
    model: Denoiser, x_t: Tensor, t: int, clip: bool = False
) -> tuple[Tensor, Tensor]:
    """Evaluate `model` once, and derive x̂₀ from its prediction.

    Args:
        model: Noise predictor.
        x_t: Batch of shape (N, *model.shape).
        t: Timestep of `x_t`.
        clip: Whether to clamp x̂₀ to [−1, 1].

    Returns:
        ε̂ and x̂₀, which satisfy x_t = √ᾱ_t · x̂₀ + √(1 − ᾱ_t) · ε̂.
    """
    eps = model(x_t, t)
    x0_hat = model.schedule.x0_from_eps(x_t, eps, t)
    if clip:
        x0_hat = x0_hat.clamp(-1, 1)
        # The original ε̂ and the clamped x̂₀ would describe a different x_t.
        eps = model.schedule.eps_from_x0(x_t, x0_hat, t)
    return eps, x0_hat


def needs_derivative(x: Tensor) -> bool:
    """Return whether autograd tracks `x`, in reverse or in forward mode."""
    return (x.requires_grad and torch.is_grad_enabled()) or unpack_dual(x).tangent is not None


def check_denoiser(model: object) -> None:
    """Raise `UserError` unless `model` has the attributes of `Denoiser`."""
    if not (callable(model) and all(hasattr(model, name) for name in DENOISER_ATTRIBUTES)):
        raise make_model_error(model)


def make_model_error(model: object) -> UserError:
    """Create the error for a `model` argument of an unsupported type."""
    return UserError(
        f"model must come from dd.load or dd.wrap, but its type is {type(model).__name__}. For a "
        "custom network, use dd.wrap(network, schedule, shape)."
    )


def check_batch(shape: tuple[int, ...], x: Tensor, name: str = "x") -> None:
    """Raise `UserError` unless `x` is a floating-point tensor of shape (N, *shape), with N > 0.

    The message refers to `x` as `name`.
    """
    check_float_tensor(name, x)
    if tuple(x.shape[1:]) != shape or not len(x):
        dimensions = ", ".join(map(str, shape))
        raise UserError(
            f"{name} must be a non-empty batch of shape (N, {dimensions}), got {tuple(x.shape)}."
        )


def to_state_batch(model: Denoiser, x: Tensor, name: str = "x_T") -> Tensor:
    """Validate a batch and convert it to the state of a sampling or inversion loop.

    Args:
        model: Noise predictor that determines the shape and the device.
        x: Finite floating-point batch of shape (N, *model.shape).
        name: Parameter name for error messages.

    Returns:
        `x`, detached, on `model.device`, with at least float32 precision.
    """
    check_denoiser(model)
    check_batch(model.shape, x, name)
    if not x.isfinite().all():
        raise UserError(f"{name} must contain only finite values, got NaN or infinity.")
    return x.detach().to(model.device, torch.promote_types(x.dtype, torch.float32))


def to_image_batch(model: Denoiser, x_0: Tensor, name: str = "x_0") -> Tensor:
    """Convert `x_0` as `to_state_batch` does, and reject images that appear to be in [0, 255]."""
    x_0 = to_state_batch(model, x_0, name)
    check_pixel_range(x_0, name)
    return x_0


def check_pixel_range(x_0: Tensor, name: str) -> None:
    """Raise `UserError` if `x_0` is a batch of images that appear to be in [0, 255]."""
    # Generated samples can also exceed [−1, 1], but they are not both non-negative and this large.
    if x_0.ndim == 4 and x_0.min() >= 0 and x_0.max() > 5:
        raise UserError(
            f"{name} must be in [−1, 1], got values in [{x_0.min():g}, {x_0.max():g}]. To convert "
            "values from 0 to 255, use x / 127.5 − 1."
        )
