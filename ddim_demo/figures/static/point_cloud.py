"""Drawing of a `PointCloud` in a static figure. `viewer/point_cloud.js` must match it."""

import numpy as np
from matplotlib.transforms import Bbox
from numpy.typing import NDArray
from PIL import Image, ImageColor
from torch import Tensor

from ddim_demo.figures.scene import PointCloud
from ddim_demo.figures.static.canvas import Canvas
from ddim_demo.figures.style import POINT_CLOUD_STYLE, Palette

ARROWHEAD_ANGLE = 0.5  # Between the shaft and each barb, in radians.


def draw_point_cloud(canvas: Canvas, panel: PointCloud, left: int, top: int, size: int) -> None:
    """Draw `panel` in the square of `size` pixels whose top left corner is (`left`, `top`)."""
    style, color = POINT_CLOUD_STYLE, panel.heading.color
    box = Bbox.from_bounds(left, top, size, size)
    unit = size / 1000  # Pixels per length unit of POINT_CLOUD_STYLE.
    scale = size / 2 / panel.extent * np.array([1, -1])

    def to_pixels(xy: Tensor) -> NDArray[np.float64]:
        return np.asarray(xy.numpy() * scale + [left + size / 2, top + size / 2])

    canvas.draw_raster(_render_density(panel.density, size, canvas.colors), left, top)
    if panel.arrows is not None:
        centers, half_vectors = panel.arrows[:, :2], panel.arrows[:, 2:] / 2
        tails, tips = to_pixels(centers - half_vectors), to_pixels(centers + half_vectors)
        arrows = _make_arrow_polylines(tails, tips, style["arrow_head"] * unit)
        canvas.draw_lines(arrows, "muted", style["arrow"] * unit, box, alpha=style["arrow_opacity"])
    points = to_pixels(panel.points[0])
    canvas.draw_markers(points, color, style["point"] * unit, box, alpha=style["point_opacity"])
    if panel.trails is None:
        return

    trails, line_width = to_pixels(panel.trails[: panel.visible_frame_count]), style["trail"] * unit
    canvas.draw_lines(trails.swapaxes(0, 1), color, line_width, box, alpha=style["trail_opacity"])
    if panel.x0_predictions is not None:
        predictions = to_pixels(panel.x0_predictions)
        segments = np.stack([trails[-1], predictions], 1)
        canvas.draw_lines(segments, "foreground", line_width, box, linestyle=":")
        cross_style = {"marker": "x", "markeredgewidth": 2 * line_width * canvas.points_per_pixel}
        canvas.draw_markers(
            predictions, "foreground", style["x0_prediction"] * unit, box, **cross_style
        )
    # Each trajectory starts at a ring, which is drawn as two concentric discs.
    for disc_color, sign in (("foreground", 1), ("background", -1)):
        radius = (style["start"] + sign * style["start_outline"] / 2) * unit
        canvas.draw_markers(trails[0], disc_color, radius, box)
    canvas.draw_markers(trails[-1], "foreground", style["current_point"] * unit, box)


def _render_density(density: Tensor, size: int, colors: Palette) -> Image.Image:
    image = Image.fromarray((255 * density.numpy()).round().astype(np.uint8))
    image = image.resize((size, size), Image.Resampling.BILINEAR)
    min_color, max_color = (ImageColor.getrgb(colors[name]) for name in ("background", "density"))
    image.putpalette(np.linspace(min_color, max_color, 256).round().astype(np.uint8).tobytes())
    return image


def _make_arrow_polylines(
    tails: NDArray[np.float64], tips: NDArray[np.float64], head_length: float
) -> NDArray[np.float64]:
    """Return vertices of shape (N, 5, 2): tail, tip, left barb, tip, right barb."""
    shafts = (tips - tails) @ np.array([1, 1j])  # Complex numbers, so that a product rotates.
    heads = np.minimum(head_length, np.abs(shafts) / 2) * np.exp(1j * np.angle(shafts))
    barbs = (heads * np.exp(1j * angle) for angle in (ARROWHEAD_ANGLE, -ARROWHEAD_ANGLE))
    left, right = (tips - np.stack([barb.real, barb.imag], 1) for barb in barbs)
    return np.stack([tails, tips, left, tips, right], 1)
