"""Color mapping of error maps."""

from functools import cache

import torch
from torch import Tensor


def to_heatmap(values: Tensor) -> Tensor:
    """Map `values` of shape (N, 1, H, W) in [0, 1] to RGB images (N, 3, H, W) in [−1, 1]."""
    indices = (values[:, 0].clamp(0, 1) * 255).round().long()
    return _load_colormap()[indices].permute(0, 3, 1, 2)


@cache
def make_color_bar() -> Tensor:
    """Return the color bar, of shape (1, 3, 256, 1), with the maximum at the top."""
    return to_heatmap(torch.linspace(1, 0, 256).reshape(1, 1, 256, 1))


@cache
def _load_colormap() -> Tensor:
    # Imported lazily, since matplotlib is slow to import and the initial page does not need it.
    from matplotlib import colormaps

    return torch.tensor(colormaps["inferno"](range(256))[:, :3]).float() * 2 - 1
