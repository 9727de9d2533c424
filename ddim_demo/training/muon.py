"""Muon (Jordan et al. 2024) for convolution weights. `torch.optim.Muon` accepts only matrices."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with an approximate orthogonalization of each layer's update.

    Weights of equal shape are updated as one batch, which saves most kernel launches on a GPU.

    Args:
        weights: Parameters with at least two dimensions, output channels first.
        lr: Learning rate.
        dtype: The dtype of the Newton–Schulz iteration.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float, dtype: torch.dtype) -> None:
        super().__init__(weights, {"lr": lr, "momentum": 0.95, "weight_decay": 0.02})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights_by_shape = defaultdict(list)
            for weight in group["params"]:
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
                weights_by_shape[weight.shape].append(weight)
            for weights in weights_by_shape.values():
                self._update_weights(weights, group)

    def _update_weights(self, weights: list[Any], group: dict[str, Any]) -> None:
        gradients = [weight.grad for weight in weights]
        velocities = [self.state[weight]["velocity"] for weight in weights]
        torch._foreach_lerp_(velocities, gradients, 1 - group["momentum"])
        nesterov_gradients = torch._foreach_lerp(gradients, velocities, group["momentum"])
        # The weights are stored channels-last, so this order needs no transposition.
        stacked = torch.stack([gradient.movedim(1, -1) for gradient in nesterov_gradients])
        matrices = orthogonalize(stacked.flatten(2).to(self.dtype))
        gain = max(1, matrices.shape[1] / matrices.shape[2]) ** 0.5
        updates = stacked.copy_(matrices.reshape(stacked.shape)).movedim(-1, 2).unbind()
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(weights, updates, alpha=group["lr"] * gain)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of each matrix in (N, rows, columns) close to 1 (Newton–Schulz)."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x
