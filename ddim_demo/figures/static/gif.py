"""Rendering of a scene's keyframes as an animated GIF."""

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg

from ddim_demo.figures.export_options import ExportOptions
from ddim_demo.figures.latent_decoding import DecodeStates, decode_panel_rows
from ddim_demo.figures.scene import Grid, PanelRow, Scene
from ddim_demo.figures.static.blocks import Area, Block
from ddim_demo.figures.static.charts import use_figure_style
from ddim_demo.figures.static.quantization import Quantizer, RGBAFrame
from ddim_demo.figures.static.renderer import TILE_PIXELS, draw_block
from ddim_demo.figures.static.slide_layout import Slide, find_best_layout, make_title_text
from ddim_demo.figures.style import DARK, LIGHT, Palette

FRAME_MILLISECONDS = 110
LAST_FRAME_MILLISECONDS = 1500
MAX_TILE_SIZE = 11  # In ems. A larger one makes the text illegible at TILE_PIXELS per tile.
POINT_CLOUD_TILE_PIXELS = 192  # Makes two point clouds about as wide as four images.


def render_gif(scene: Scene, footer: str, options: ExportOptions, decode: DecodeStates) -> bytes:
    """Return a looping GIF with one frame for each keyframe of `scene`."""
    selected_rows = [
        options.model_copy(update={"moment": keyframe.position}).select_panel_rows(scene)[0]
        for keyframe in scene.keyframes
    ]
    panel_rows = decode_panel_rows(selected_rows, decode)
    with use_figure_style():
        slides = [
            _make_slide(scene, keyframe.label, panel_row, footer, options)
            for keyframe, panel_row in zip(scene.keyframes, panel_rows, strict=True)
        ]
        _, sizes = find_best_layout(slides[-1:])
        sizes = replace(sizes, tile_size=min(sizes.tile_size, MAX_TILE_SIZE))
        blocks = [slide.lay_out_cropped(sizes) for slide in slides]
    has_tiles = any(isinstance(panel, Grid) for panel in panel_rows[0])
    pixels_per_em = (TILE_PIXELS if has_tiles else POINT_CLOUD_TILE_PIXELS) / sizes.tile_size
    width = round(max(block.width for block in blocks) * pixels_per_em)
    height = round(max(block.height for block in blocks) * pixels_per_em)
    colors = DARK if options.dark else LIGHT
    rgba_frames = _render_frames(blocks, pixels_per_em, (width, height), colors)
    first_frame = next(rgba_frames)
    quantizer = Quantizer(first_frame, panel_rows[0], colors)
    # The worker quantizes one frame while this thread renders the next.
    with ThreadPoolExecutor(1) as executor:
        frames = list(
            executor.map(quantizer.quantize_frame, chain([first_frame], rgba_frames), panel_rows)
        )
    durations = [FRAME_MILLISECONDS] * (len(frames) - 1) + [LAST_FRAME_MILLISECONDS]
    if scene.is_ping_pong:
        frames += frames[-2:0:-1]
        durations = [2 * FRAME_MILLISECONDS] * len(frames)
    file = io.BytesIO()
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0)
    return file.getvalue()


def _make_slide(
    scene: Scene, label: str, panel_row: PanelRow, footer: str, options: ExportOptions
) -> Slide:
    if options.title is not None:
        title = make_title_text(options.title, literal=True)
    elif options.panel:
        return Slide(make_title_text(label), [panel_row], footer)
    else:
        title = make_title_text(scene.title)
    slide = Slide(title, [panel_row], footer, label)
    if options.panel:
        return slide
    return replace(slide, equations=tuple(scene.equations), symbols=scene.symbols)


def _render_frames(
    blocks: list[Block], pixels_per_em: float, size: tuple[int, int], colors: Palette
) -> Iterator[RGBAFrame]:
    """Yield each block's pixels. Text common to all blocks is drawn once, as the background."""
    common_texts = [
        element
        for element in blocks[0].elements
        if not isinstance(element, Area) and all(element in block.elements for block in blocks)
    ]
    with use_figure_style():
        canvas = FigureCanvasAgg(
            draw_block(Block(elements=common_texts), pixels_per_em, size, colors)
        )
        canvas.draw()
    renderer, background = canvas.get_renderer(), canvas.copy_from_bbox(canvas.figure.bbox)
    for block in blocks:
        foreground = [element for element in block.elements if element not in common_texts]
        with use_figure_style():
            figure = draw_block(Block(elements=foreground), pixels_per_em, size, colors)
            figure.patch.set_visible(False)
            canvas.restore_region(background)
            figure.draw(renderer)
        yield np.array(canvas.buffer_rgba())
