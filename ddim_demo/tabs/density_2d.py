"""Backgrounds of 2-D point clouds: a Gaussian mixture's analytic density and score field."""

from functools import lru_cache

import torch
from torch import Tensor

from ddim_demo.diffusion.equivalences import compute_score
from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP
from ddim_demo.models.gaussian_mixture import GaussianMixture
from ddim_demo.models.toy_shapes import VIEW_HALF_WIDTH

DENSITY_GRID_SIZE = 96  # Cells per axis.
ARROW_GRID_SIZE = 14  # Arrows per axis.
MAX_ARROW_LENGTH = 0.62  # As a fraction of the spacing between arrows.
CACHE_SIZE = 1000  # One entry per timestep, so that successive scenes of a run share tensors.


@lru_cache(CACHE_SIZE)
def compute_density_grid(mixture: GaussianMixture, t: int, view_scale: float = 1.0) -> Tensor:
    """Evaluate the density of `mixture` at timestep `t` over the view.

    Args:
        mixture: The data distribution.
        t: The timestep, or `CLEAN_TIMESTEP`.
        view_scale: The ratio of x_t to its position in the view.

    Returns:
        A (DENSITY_GRID_SIZE, DENSITY_GRID_SIZE) tensor, top row first, scaled to a maximum of 1.
    """
    axis = view_scale * _compute_cell_centers(DENSITY_GRID_SIZE)
    density = mixture.compute_density(axis, t).flip(0)
    return density / density.max()


@lru_cache(CACHE_SIZE)
def compute_score_arrows(mixture: GaussianMixture, t: int, view_scale: float = 1.0) -> Tensor:
    """Evaluate the score of `mixture` at timestep `t` on a regular grid, as arrows.

    The arguments are those of `compute_density_grid`. `view_scale` also multiplies every score by
    one positive factor, which the normalization of the lengths cancels.

    Returns:
        An (ARROW_GRID_SIZE², 4) tensor with rows (x, y, dx, dy). Lengths are compressed with tanh,
        because the norm of the score varies by two orders of magnitude.
    """
    t = 0 if t == CLEAN_TIMESTEP else t
    centers = _compute_cell_centers(ARROW_GRID_SIZE)
    positions = torch.cartesian_prod(centers, centers)
    scores = compute_score(mixture(view_scale * positions, t), mixture.schedule.alpha_bar(t))
    norms = scores.norm(dim=1, keepdim=True).clamp(min=1e-9)
    max_length = MAX_ARROW_LENGTH * 2 * VIEW_HALF_WIDTH / ARROW_GRID_SIZE
    lengths = max_length * torch.tanh(1.5 * norms / norms.median())
    return torch.cat([positions, scores / norms * lengths], dim=1)


def _compute_cell_centers(cell_count: int) -> Tensor:
    return torch.linspace(-VIEW_HALF_WIDTH, VIEW_HALF_WIDTH, 2 * cell_count + 1)[1::2]
