"""A 2D Gaussian mixture, whose optimal noise prediction ε̂ has a closed form."""

import math

import torch
from torch import Tensor

from ddim_demo.diffusion.schedule import Schedule


class GaussianMixture:
    """A denoiser for an equally weighted mixture of K isotropic Gaussians in 2D.

    One sample is a point cloud of shape (points, 2), whose points are independent.

    Args:
        means: Component means μ, of shape (K, 2).
        spread: Standard deviation d of every component.
        points: Number of points per sample.
        schedule: Noise schedule. Defaults to `Schedule.linear()`.
    """

    device = torch.device("cpu")

    def __init__(
        self, means: Tensor, spread: float, points: int, schedule: Schedule | None = None
    ) -> None:
        self.means, self.spread, self.shape = means, spread, (points, 2)
        self.schedule = schedule or Schedule.linear()

    def get_marginal(self, t: int) -> tuple[Tensor, float]:
        """Return the component means √ᾱ·μ (K, 2) and variance V = ᾱ·d² + 1 − ᾱ of q(x_t)."""
        alpha_bar = self.schedule.alpha_bar(t)
        return math.sqrt(alpha_bar) * self.means, alpha_bar * self.spread**2 + 1 - alpha_bar

    def __call__(self, x: Tensor, t: int) -> Tensor:
        """Return ε̂ = √(1−ᾱ) · Σ_k w_k · (x − √ᾱ·μ_k) / V, with w the component posterior."""
        means, variance = self.get_marginal(t)
        means = means.to(x)
        # The logits are −‖x − μ‖²/2V without the ‖x‖² term, which cancels in the softmax.
        weights = torch.softmax((x @ means.T - means.square().sum(1) / 2) / variance, dim=-1)
        return math.sqrt(1 - self.schedule.alpha_bar(t)) * (x - weights @ means) / variance

    def compute_density(self, axis: Tensor, t: int) -> Tensor:
        """Return the density of q(x_t) on the grid `axis` × `axis`, indexed [y, x]."""
        means, variance = self.get_marginal(t)
        offsets = axis - means.T.to(axis)[..., None]
        x_factors, y_factors = torch.exp(-(offsets**2) / (2 * variance))
        return y_factors.T @ x_factors / (2 * math.pi * variance * len(means))

    def compute_log_density(self, x: Tensor, t: int) -> Tensor:
        """Return log q(x_t), of shape (...), for the points `x` of shape (..., 2)."""
        means, variance = self.get_marginal(t)
        exponents = -(x[..., None, :] - means.to(x)).square().sum(-1) / (2 * variance)
        return exponents.logsumexp(-1) - math.log(2 * math.pi * variance * len(means))
