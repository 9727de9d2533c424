"""The shapes of the 2D toy models, as the means of their mixture components."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ddim_demo.utils.i18n import tr

Shape = Literal["ring", "moons", "spiral"]
Polyline = tuple[tuple[float, float], ...]

SHAPE_NAMES = {"ring": tr("ring"), "moons": tr("moons"), "spiral": tr("spiral")}
POINT_COUNT = 600
VIEW_HALF_WIDTH = 3.2  # Plots show [-3.2, 3.2] on both axes.
LINE_STD = 0.11
MAX_COMPONENT_COUNT = 400


def resample_polylines(polylines: Sequence[Polyline]) -> Tensor:
    """Return evenly spaced component means (K, 2), dense enough to form continuous lines."""
    vertex_arrays = [np.array(polyline) for polyline in polylines]
    arc_length_arrays = [
        np.linalg.norm(np.diff(vertices, axis=0, prepend=vertices[:1]), axis=1).cumsum()
        for vertices in vertex_arrays
    ]
    total_length = sum(arc_lengths[-1] for arc_lengths in arc_length_arrays)
    spacing = max(LINE_STD, total_length / MAX_COMPONENT_COUNT)
    means = []
    for vertices, arc_lengths in zip(vertex_arrays, arc_length_arrays, strict=True):
        positions = np.linspace(0, arc_lengths[-1], 1 + round(arc_lengths[-1] / spacing))
        coordinates = [np.interp(positions, arc_lengths, axis) for axis in vertices.T]
        means.append(np.stack(coordinates, axis=1))
    return torch.tensor(np.concatenate(means), dtype=torch.float32)


def make_components(shape: Shape) -> tuple[Tensor, float]:
    """Return the component means (K, 2) and standard deviation of a built-in shape."""
    if shape == "ring":
        return 2 * _make_unit_vectors(torch.arange(8) * math.pi / 4), 0.12
    if shape == "moons":
        semicircle = _make_unit_vectors(torch.linspace(0, math.pi, 24))
        moon = 1.5 * semicircle - torch.tensor([0.75, 0.35])
        return torch.cat([moon, -moon]), LINE_STD
    # The square root spaces the components evenly in arc length.
    radii = torch.linspace(0.03, 1, 80).sqrt()
    return 2.4 * radii[:, None] * _make_unit_vectors(4 * math.pi * radii), LINE_STD


def _make_unit_vectors(angles: Tensor) -> Tensor:
    return torch.stack([angles.cos(), angles.sin()], dim=1)
