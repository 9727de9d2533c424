"""Calls to a user's module or function, with the dtype and the modes that it needs."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ddim_demo.diffusion.denoiser import needs_derivative
from ddim_demo.models.device import lock_device, use_ieee_float32
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.validation import quote_value


class UserFunction:
    """The `network`, `encode` or `decode` argument of `wrap`.

    Args:
        name: The parameter's name, for error messages.
        function: A module, a method of a module, or any other callable.
        default: Provides the dtype and the device if `function` has no floating-point parameter.

    Attributes:
        module: The module that `function` is or belongs to, or an empty module.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], default: "UserFunction | None" = None
    ) -> None:
        if not callable(function) or isinstance(function, type):
            raise UserError(f"{name} must be a module or a function, got {quote_value(function)}.")
        self.name, self._function = name, function
        owner = getattr(function, "__self__", function)
        self.module = owner if isinstance(owner, nn.Module) else nn.Module()
        self.is_module = isinstance(function, nn.Module)
        parameters = filter(torch.is_floating_point, self.module.parameters())
        source: Tensor | UserFunction = next(parameters, default or torch.empty(0))
        self.dtype: torch.dtype = source.dtype
        self.device: torch.device = source.device

    def copy_to_float32(self) -> "UserFunction":
        """Return this function on a float32 copy of its module."""
        function = UserFunction(self.name, copy.deepcopy(self._function))
        function.module.float()
        function.dtype, function.device = torch.float32, self.device
        return function

    def __call__(self, x: Tensor, *arguments: Tensor) -> Tensor:
        """Call the function on a copy of `x`, and return its output in the dtype of `x`."""
        with (
            lock_device(self.device),
            torch.set_grad_enabled(x.requires_grad and torch.is_grad_enabled()),
            use_ieee_float32(self.device),
            use_eval_mode(self.module),
        ):
            output = self._function(x.to(self.device, self.dtype, copy=True), *arguments)
        if not isinstance(output, Tensor):
            output = getattr(output, "sample", output)  # As in diffusers' output classes.
        if not isinstance(output, Tensor) or not output.is_floating_point():
            actual = output.dtype if isinstance(output, Tensor) else type(output).__name__
            raise UserError(
                f"{self.name} must return a floating-point tensor for an input of shape "
                f"{tuple(x.shape)}, got {actual}."
            )
        if needs_derivative(x) and not needs_derivative(output):
            raise UserError(
                f"x requires a gradient, but the output of {self.name} is detached from autograd. "
                f"Remove no_grad or detach from {self.name}, or pass x.detach()."
            )
        return output.to(x)


@contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Put all submodules in eval mode, then restore each one's mode so training can continue."""
    training_modules = [submodule for submodule in module.modules() if submodule.training]
    for submodule in training_modules:
        submodule.training = False
    try:
        yield
    finally:
        for submodule in training_modules:
            submodule.training = True
