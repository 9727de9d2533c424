"""Color quantization of GIF frames to 256 colors.

A standard quantizer allocates most of the palette to the noise, so that the other images change
hue between frames. Here text, noisy tiles and clean tiles each have a separate color budget.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor

from ddim_demo.figures.scene import Grid, PanelRow
from ddim_demo.figures.style import Palette
from ddim_demo.images.conversion import to_image

PALETTE_SIZE = 256
NOISE_COLOR_COUNT, TEXT_COLOR_COUNT = 40, 20  # Clean tiles get the rest of the palette.
DENSITY_COLOR_COUNT = 100  # For a point cloud's density map, which shows banding with fewer.

RGBAFrame = NDArray[np.uint8]  # (height, width, 4).
RGBColors = NDArray[np.uint8]  # (count, 3).
PackedColors = NDArray[np.uint32]  # Each color as 0xBBGGRR.


class Quantizer:
    """Quantizes the frames of one animation.

    Args:
        first_frame: Determines the colors of everything except tiles, for all frames.
        panels: The panels that `first_frame` shows.
        colors: The theme's palette.
    """

    def __init__(self, first_frame: RGBAFrame, panels: PanelRow, colors: Palette) -> None:
        self._fixed_colors = _select_fixed_colors(first_frame, panels, colors)
        self._mapper = _NearestColorMapper()

    def quantize_frame(self, frame: RGBAFrame, panels: PanelRow) -> Image.Image:
        """Convert `frame`, which shows `panels`, to an image of mode P."""
        noise_colors = _reduce_colors(
            _collect_tile_pixels(panels, noisy=True), NOISE_COLOR_COUNT, Image.Quantize.FASTOCTREE
        )
        color_budget = PALETTE_SIZE - len(self._fixed_colors) - len(noise_colors)
        image_colors = _reduce_colors(_collect_tile_pixels(panels, noisy=False), color_budget)
        palette = np.concatenate([self._fixed_colors, noise_colors, image_colors])
        image = Image.fromarray(self._mapper.find_indices(_pack_colors(frame), palette))
        image.putpalette(palette.tobytes())
        return image


class _NearestColorMapper:
    """An exact nearest-color search. Pillow's uses a coarse grid, and loses several dB of PSNR."""

    def __init__(self) -> None:
        self._palette: RGBColors = np.empty((0, 3), np.uint8)
        # Maps a packed color to its palette index + 1, or to 0 if that is not yet computed.
        self._lookup_table = np.zeros(2**24, np.uint16)

    def find_indices(self, colors: PackedColors, palette: RGBColors) -> NDArray[np.uint8]:
        if not np.array_equal(palette, self._palette):
            self._palette = palette
            self._lookup_table.fill(0)
        # With `return_counts`, NumPy sorts, which is several times faster here than hashing.
        new_colors, _ = np.unique(colors[self._lookup_table.take(colors) == 0], return_counts=True)
        queries = _unpack_colors(new_colors).astype(np.float32)
        candidates = palette.T.astype(np.float32, "C")
        # Maximizing 2 q·c − |c|² minimizes |q − c|². `@` is avoided because its BLAS threads would
        # keep spinning while the next frame is rendered.
        scores = np.einsum("nc,cp->np", 2 * queries, candidates) - np.square(candidates).sum(0)
        self._lookup_table[new_colors] = 1 + scores.argmax(1)
        return (self._lookup_table.take(colors) - 1).astype(np.uint8)


def _select_fixed_colors(frame: RGBAFrame, panels: PanelRow, colors: Palette) -> RGBColors:
    """Return the palette entries for everything in `frame` except its tiles."""
    tile_pixels = np.concatenate([_collect_tile_pixels(panels, noisy) for noisy in (False, True)])
    frame_colors = np.unique(_pack_colors(frame))
    rgb = {name: ImageColor.getrgb(color) for name, color in colors.items()}
    theme_colors = np.array([*rgb.values()], np.uint8)
    # The background and solid text keep their colors without quantization error.
    reserved_colors = theme_colors[np.isin(_pack_colors(theme_colors), frame_colors)]
    color_budget = TEXT_COLOR_COUNT
    if not len(tile_pixels):
        gradient = np.linspace(rgb["background"], rgb["density"], DENSITY_COLOR_COUNT).round()
        reserved_colors = np.concatenate([reserved_colors, gradient.astype(np.uint8)])
        color_budget = PALETTE_SIZE
    antialiasing_colors = _unpack_colors(np.setdiff1d(frame_colors, _pack_colors(tile_pixels)))
    reduced_colors = _reduce_colors(antialiasing_colors, color_budget - len(reserved_colors))
    return np.concatenate([reserved_colors, reduced_colors])


def _collect_tile_pixels(panels: PanelRow, noisy: bool) -> RGBColors:
    pixels = [np.empty((0, 3), np.uint8)]
    grids = [panel for panel in panels if isinstance(panel, Grid)]
    for tile in (tile for grid in grids for row in grid.rows for tile in row.tiles):
        if tile.image is not None and tile.noisy == noisy:
            pixels.append(
                np.array(to_image(tile.image[tile.batch_index]).convert("RGB")).reshape(-1, 3)
            )
    return np.concatenate(pixels)


def _reduce_colors(
    pixels: RGBColors, max_count: int, method: Image.Quantize = Image.Quantize.MAXCOVERAGE
) -> RGBColors:
    """Return at most `max_count` colors that approximate `pixels`."""
    if not len(pixels):
        return pixels
    image = Image.fromarray(pixels[None]).quantize(max_count, method, kmeans=len(pixels) // 10)
    return np.array(image.getpalette(), np.uint8).reshape(-1, 3)[:max_count]


def _pack_colors(pixels: RGBColors | RGBAFrame) -> PackedColors:
    """Pack the last axis into one integer, discarding any alpha channel."""
    rgba = np.pad(pixels, ((0, 0), (0, 1))) if pixels.shape[-1] == 3 else pixels
    return rgba.view("<u4")[..., 0] & np.uint32(0xFFFFFF)


def _unpack_colors(colors: PackedColors) -> RGBColors:
    return np.stack([colors, colors >> 8, colors >> 16], axis=1).astype(np.uint8)
