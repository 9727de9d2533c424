"""Per-image training losses.

A spatial weighting of the squared error does not change the optimal prediction. It only shifts the
capacity of a small network toward a region, such as the eyes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MASK_WEIGHT = 5  # The weight of a white mask pixel, relative to a black one.
ASYMMETRY_WEIGHT = 200


def compute_mse(errors: Tensor) -> Tensor:
    """Return the mean squared error (N,) of each image in `errors` (N, C, H, W)."""
    return errors.square().mean((1, 2, 3))


class WeightedMSELoss(nn.Module):
    """MSE with per-pixel weights, and an optional penalty on left-right asymmetry.

    Args:
        mask: Image (1, C, H, W) in [-1, 1] that is white where the weight is highest.
        penalize_asymmetry: Whether to penalize the difference between the mean errors of the mask's
            left and right halves. Irises of different colors cause only a small error per pixel,
            but the errors within each iris have the same sign.
    """

    weights: Tensor
    asymmetry_direction: Tensor

    def __init__(self, mask: Tensor, penalize_asymmetry: bool) -> None:
        super().__init__()
        brightness = (mask.mean((0, 1)) + 1) / 2
        weights = 1 + (MASK_WEIGHT - 1) * brightness
        column_signs = torch.linspace(1, -1, mask.shape[-1]).sign() * penalize_asymmetry
        self.register_buffer("weights", weights / weights.mean())
        direction = F.normalize((brightness * column_signs).flatten(), dim=0)
        self.register_buffer("asymmetry_direction", direction.view_as(brightness))

    def forward(self, errors: Tensor) -> Tensor:
        """Return the loss (N,) of each image in `errors` (N, C, H, W)."""
        asymmetry = (errors * self.asymmetry_direction).sum((2, 3)).square().mean(1)
        weighted_mse = (self.weights * errors.square()).mean((1, 2, 3))
        return weighted_mse + ASYMMETRY_WEIGHT * asymmetry / self.weights.numel()
