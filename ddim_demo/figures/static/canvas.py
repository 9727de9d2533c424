"""Drawing of lines, markers and rasters directly on a matplotlib figure.

No `Axes` is used for them, since creating one takes longer than drawing a whole animation frame.
"""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.transforms import Affine2D, Bbox, TransformedBbox
from numpy.typing import ArrayLike
from PIL import Image

from ddim_demo.figures.style import Palette


class Canvas:
    """A matplotlib figure with coordinates and lengths in pixels, from the top left corner."""

    def __init__(self, width: int, height: int, colors: Palette, dpi: float) -> None:
        self.colors = colors
        self.points_per_pixel = 72 / dpi
        size_inches = (width + 1e-6) / dpi, (height + 1e-6) / dpi
        self.figure = Figure(size_inches, dpi, facecolor=colors["background"])
        self._to_figure_coordinates = Affine2D().scale(1 / width, -1 / height).translate(0, 1)
        self.transform = self._to_figure_coordinates + self.figure.transFigure

    def draw_lines(
        self,
        vertices: ArrayLike,
        color: str,
        width: float,
        clip_box: Bbox | None = None,
        **style_kwargs: Any,
    ) -> None:
        """Draw polylines.

        Args:
            vertices: Coordinates of shape (line count, vertex count, 2).
            color: A key of the palette.
            width: The line width in pixels.
            clip_box: If set, nothing is drawn outside it.
            **style_kwargs: Passed to `Line2D`.
        """
        # A NaN vertex after each polyline lets one artist draw all of them.
        padding = (0, 0), (0, 1), (0, 0)
        separated = np.pad(np.asarray(vertices, float), padding, constant_values=np.nan)
        x, y = separated.reshape(-1, 2).T
        line = Line2D(
            x, y, color=self.colors[color], linewidth=width * self.points_per_pixel, **style_kwargs
        )
        line.set(
            transform=self.transform,
            clip_box=clip_box and TransformedBbox(clip_box, self.transform),
        )
        self.figure.add_artist(line)

    def draw_markers(
        self, centers: ArrayLike, color: str, radius: float, clip_box: Bbox, **style_kwargs: Any
    ) -> None:
        """Draw a marker, by default a disc, at each of `centers`, of shape (N, 2)."""
        diameter = 2 * radius * self.points_per_pixel
        defaults = {"marker": "o", "markersize": diameter, "markeredgewidth": 0}
        self.draw_lines(
            np.asarray(centers)[None], color, 0, clip_box, linestyle="", **defaults | style_kwargs
        )

    def draw_outline(self, outline: Path, x: float, y: float, scale: float, color: str) -> None:
        """Fill `outline`, whose y axis points up, with its origin at (`x`, `y`)."""
        transform = Affine2D().scale(scale, -scale).translate(x, y) + self.transform
        patch = PathPatch(outline, facecolor=self.colors[color], linewidth=0, snap=False)
        self.figure.add_artist(patch).set_transform(transform)

    def draw_raster(self, image: Image.Image, left: int, top: int) -> None:
        """Draw `image` without resampling, inside a thin border."""
        right, bottom = left + image.width, top + image.height
        self.figure.add_artist(_RasterArtist(image, left, bottom)).set_transform(self.transform)
        xs, ys = [left - 1, right + 1], [top - 1, bottom + 1]
        corners = [(xs[i], ys[j]) for i, j in ((0, 0), (1, 0), (1, 1), (0, 1), (0, 0))]
        self.draw_lines([corners], "border", 5 / 3, solid_joinstyle="miter")

    def add_axes(self, box: Bbox) -> Axes:
        """Add an `Axes` that fills `box`."""
        (left, top), (right, bottom) = self._to_figure_coordinates.transform(box.get_points())
        return self.figure.add_axes((left, bottom, right - left, top - bottom))


class _RasterArtist(Artist):
    """An image drawn pixel for pixel. matplotlib's image artists resample even at scale 1."""

    def __init__(self, image: Image.Image, left: int, bottom: int) -> None:
        super().__init__()
        self._pixels = np.array(image.convert("RGBA"))[::-1]
        self._origin = left, bottom

    def draw(self, renderer: RendererBase) -> None:
        x, y = self.get_transform().transform(self._origin).round(3)
        renderer.draw_image(renderer.new_gc(), x, y, self._pixels)
