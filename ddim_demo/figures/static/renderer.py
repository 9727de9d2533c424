"""Drawing of a `Block` with matplotlib, at a scale that enlarges images by an integer factor."""

import math

from matplotlib.figure import Figure
from matplotlib.transforms import Bbox
from PIL import Image
from torch import Tensor

from ddim_demo.figures.scene import Diagram, Plot, PointCloud
from ddim_demo.figures.static.blocks import Area, Block, Formula, Text
from ddim_demo.figures.static.canvas import Canvas
from ddim_demo.figures.static.charts import draw_chart
from ddim_demo.figures.static.formula import typeset_formula
from ddim_demo.figures.static.point_cloud import draw_point_cloud
from ddim_demo.figures.static.slide_layout import ASPECT_RATIO, MARGIN, Slide, find_best_layout
from ddim_demo.figures.static.text import BASELINE_OFFSET, draw_text
from ddim_demo.figures.style import LIGHT, SMALL_TEXT, Palette
from ddim_demo.images.conversion import to_image

TILE_PIXELS = 256  # A multiple of the image sizes 32, 64, 128 and 256.
MIN_PIXELS_PER_EM = 26  # A tile spans the smallest multiple of TILE_PIXELS that satisfies this.
SLIDE_WIDTH_INCHES = 40 / 3


def draw_slide(slide: Slide, colors: Palette = LIGHT, is_cropped: bool = False) -> Figure:
    """Lay out and draw `slide`. Call it inside `use_figure_style`.

    Args:
        slide: The content.
        colors: The theme's palette.
        is_cropped: Whether to fit the figure to its content instead of a 16:9 page.

    Returns:
        A figure whose DPI gives vector formats the physical size and font sizes of a slide.
    """
    slide, sizes = find_best_layout([slide] if is_cropped else slide.list_arrangements())
    block = slide.lay_out_cropped(sizes) if is_cropped else slide.lay_out_full_page(sizes)
    tile_pixels = TILE_PIXELS * math.ceil(MIN_PIXELS_PER_EM * sizes.tile_size / TILE_PIXELS)
    pixels_per_em = tile_pixels / sizes.tile_size
    width, height = round(block.width * pixels_per_em), round(block.height * pixels_per_em)
    if not is_cropped:
        width = 16 * math.ceil(width / 16)
        height = round(width / ASPECT_RATIO)
    # FreeType truncates the DPI, which would narrow the text and detach its subscripts.
    dpi = round((sizes.available_width + 2 * MARGIN) * pixels_per_em / SLIDE_WIDTH_INCHES)
    return draw_block(block, pixels_per_em, (width, height), colors, dpi)


def draw_block(
    block: Block, pixels_per_em: float, size: tuple[int, int], colors: Palette, dpi: float = 144
) -> Figure:
    """Draw `block` on a new figure whose (width, height) in pixels is `size`."""
    canvas = Canvas(*size, colors, dpi)
    for element in block.elements:
        if isinstance(element, Text):
            _draw_text_element(canvas, element, pixels_per_em)
        elif isinstance(element, Formula):
            _draw_formula(canvas, element, pixels_per_em)
        else:
            _draw_area(canvas, element, pixels_per_em)
    return canvas.figure


def _draw_text_element(canvas: Canvas, text: Text, pixels_per_em: float) -> None:
    draw_text(
        canvas.figure,
        canvas.transform,
        position=(text.x * pixels_per_em, (text.y + BASELINE_OFFSET * text.size) * pixels_per_em),
        text=text.text,
        font_size=text.size * pixels_per_em * canvas.points_per_pixel,
        color=canvas.colors[text.color],
        align=text.align,
        bold=text.bold,
        literal=text.literal,
    )


def _draw_formula(canvas: Canvas, formula: Formula, pixels_per_em: float) -> None:
    outline, _ = typeset_formula(formula.tex)
    x, y, scale = (pixels_per_em * length for length in (formula.x, formula.y, formula.size))
    canvas.draw_outline(outline, x, y, scale, "foreground")


def _draw_area(canvas: Canvas, area: Area, pixels_per_em: float) -> None:
    bounds = area.x, area.y, area.width, area.height
    x, y, width, height = (pixels_per_em * length for length in bounds)
    match area.content:
        case None:
            canvas.draw_lines([[(x, y), (x + width, y)]], "border", 2)
        case Tensor():
            _draw_image(canvas, area.content, x, y, round(width), round(height))
        case PointCloud():
            draw_point_cloud(canvas, area.content, round(x), round(y), round(width))
        case Plot() | Diagram():
            axes = canvas.add_axes(Bbox.from_bounds(x, y, width, height))
            font_size = SMALL_TEXT * pixels_per_em * canvas.points_per_pixel
            draw_chart(axes, area.content, font_size, canvas.colors)


def _draw_image(
    canvas: Canvas, image: Tensor, left: float, top: float, width: int, height: int
) -> None:
    # A square area is a tile. Its image is centered, and enlarged only by an integer factor.
    if width == height:
        tile_size, image_size = width, max(image.shape[-2:])
        scale = tile_size // image_size if image_size <= tile_size else tile_size / image_size
        height, width = (round(length * scale) for length in image.shape[-2:])
        left, top = left + (tile_size - width) / 2, top + (tile_size - height) / 2
    # The image is enlarged here because PDF viewers would interpolate it. A larger image is
    # averaged, since nearest-neighbor reduction would alias.
    resampling = Image.Resampling.BOX if width < image.shape[-1] else Image.Resampling.NEAREST
    pil_image = to_image(image).resize((width, height), resampling)
    canvas.draw_raster(pil_image, round(left), round(top))
