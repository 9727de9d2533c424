"""The sample grid and the loss curve that training writes periodically."""

import io

import numpy as np
from PIL import Image
from torch import Tensor
from torchvision.utils import make_grid

from ddim_demo.figures.scene import Heading, Plot, Series
from ddim_demo.figures.static.charts import use_figure_style
from ddim_demo.figures.static.renderer import draw_slide
from ddim_demo.figures.static.slide_layout import Slide, make_title_text
from ddim_demo.images.conversion import to_image
from ddim_demo.utils.i18n import tr, translate

SAMPLE_GRID_COLUMN_COUNT = 8
MAX_CURVE_POINT_COUNT = 200


def render_sample_grid(images: Tensor) -> bytes:
    """Return a PNG that shows `images`, of shape (N, C, H, W) in [−1, 1], in a grid."""
    grid = to_image(make_grid(images, SAMPLE_GRID_COLUMN_COUNT, padding=0))
    scale = max(128 // images.shape[-1], 1)
    grid = grid.resize((grid.width * scale, grid.height * scale), Image.Resampling.NEAREST)
    buffer = io.BytesIO()
    grid.save(buffer, "PNG")
    return buffer.getvalue()


def render_loss_curve(losses: list[float], language: str) -> bytes:
    """Return a PNG that plots the per-step `losses`, averaged over consecutive bins."""
    bins = np.array_split(np.array(losses), min(MAX_CURVE_POINT_COUNT, len(losses)))
    steps = np.cumsum([len(values) for values in bins])
    series = Series("", tuple(steps), tuple(values.mean() for values in bins), "ddim", "-")
    plot = Plot(Heading(), tr("training step"), tr("MSE"), (series,), log_y=True)
    buffer = io.BytesIO()
    with use_figure_style():
        slide = Slide(make_title_text(tr("Training loss")), [[plot]])
        draw_slide(translate(slide, language)).savefig(buffer, format="png")
    return buffer.getvalue()
