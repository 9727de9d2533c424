"""Parsing and rasterization of brush strokes, in a text format that fits in a URL.

Strokes are separated by "_". A stroke is a hex color or "redraw", a width, and X.Y points,
separated by "-". Numbers are percentages of the image size. For example, "000000-12-30.50-70.50"
is a horizontal black line through the center.
"""

import re
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from ddim_demo.images.conversion import from_pil_image
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import join_with_commas, tr
from ddim_demo.utils.validation import quote_value

NO_STROKES = "none"
REDRAW = "redraw"
MAX_TEXT_LENGTH = 4000  # Keeps a link within the URL length limit of proxies.
SUPERSAMPLING_FACTOR = 4
STROKE_PATTERN = re.compile(rf"([0-9a-f]{{6}}|{REDRAW})-[1-9]\d?(-\d{{1,3}}\.\d{{1,3}})+")

# Links and records refer to these by name, so they must not change. They fit the bundled faces.
PRESET_STROKES = {
    "sunglasses": "000000-14-34.51-38.51_000000-14-62.51-66.51",
    "beard": "3b2a20-13-31.72-38.85-50.90-62.85-69.72",
    # Everything except the face, from the eyebrows to the chin. Masking the chin invites a beard.
    "hair-mask": "redraw-40-0.18-100.18_redraw-50-0.0-0.62-6.87-29.110"
    "_redraw-50-100.0-100.62-94.87-71.110",
}
# Presets that stored links and records may name, but that are no longer offered.
LEGACY_PRESET_STROKES = {
    "hair": "redraw-36-0.12-100.12_redraw-26-8.30-8.100_redraw-26-92.30-92.100",
}
STROKE_LABELS = {
    "sunglasses": tr("Sunglasses"),
    "beard": tr("Beard"),
    "hair-mask": tr("Mask hair"),
    "hair": tr("Hair"),
    NO_STROKES: tr("none"),
}


@dataclass(frozen=True)
class Stroke:
    """A polyline drawn with a round brush. Lengths are percentages of the image size."""

    color: str | None  # "#rrggbb", or None for a stroke of the inpainting mask.
    width: int
    points: tuple[tuple[int, ...], ...]


def parse_strokes(text: str) -> tuple[Stroke, ...]:
    """Parse "_"-separated strokes and preset names.

    Raises:
        UserError: If a stroke is malformed, or the expanded text exceeds `MAX_TEXT_LENGTH`.
    """
    tokens = text.strip().lower().split("_")
    presets = LEGACY_PRESET_STROKES | PRESET_STROKES
    expanded_text = "_".join(presets.get(token, token) for token in tokens)
    if len(expanded_text) > MAX_TEXT_LENGTH:
        raise UserError(
            tr(
                "The strokes must take at most {max_length} characters, got {length}. Undo some.",
                max_length=MAX_TEXT_LENGTH,
                length=len(expanded_text),
            )
        )
    strokes = []
    for token in expanded_text.split("_"):
        if STROKE_PATTERN.fullmatch(token):
            color, width, *coordinates = token.split("-")
            points = tuple(tuple(map(int, pair.split("."))) for pair in coordinates)
            strokes.append(Stroke(None if color == REDRAW else f"#{color}", int(width), points))
        elif token not in ("", NO_STROKES):
            raise UserError(
                tr(
                    "A stroke must be {choices}, {no_strokes}, or written as "
                    "000000-12-30.50-70.50, got {value}.",
                    choices=join_with_commas(PRESET_STROKES),
                    no_strokes=NO_STROKES,
                    value=quote_value(token),
                )
            )
    return tuple(strokes)


def apply_strokes(x_0: Tensor, strokes: tuple[Stroke, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Rasterize strokes onto an image.

    Args:
        x_0: An image of shape (1, C, H, W) in [−1, 1].
        strokes: In drawing order. A stroke covers earlier ones of either type.

    Returns:
        The painted image, the mask of the painted pixels, and the inpainting mask. Both masks are
        boolean, of shape (H, W).
    """
    channels, height, width = x_0.shape[1:]
    size = SUPERSAMPLING_FACTOR * width, SUPERSAMPLING_FACTOR * height
    paint_layer, inpaint_layer = Image.new("RGBA", size), Image.new("L", size)
    for stroke in strokes:
        _draw_stroke(paint_layer, stroke, stroke.color or 0)
        _draw_stroke(inpaint_layer, stroke, 0 if stroke.color else 255)
    paint_layer = paint_layer.reduce(SUPERSAMPLING_FACTOR)
    inpaint_layer = inpaint_layer.reduce(SUPERSAMPLING_FACTOR)
    alpha = torch.from_numpy(np.array(paint_layer.getchannel("A")) / np.float32(255))
    painted_image = x_0.lerp(from_pil_image(paint_layer, channels), alpha)
    return painted_image, alpha > 0, torch.from_numpy(np.array(inpaint_layer) > 0)


def _draw_stroke(layer: Image.Image, stroke: Stroke, fill: str | int) -> None:
    draw, radius = ImageDraw.Draw(layer), stroke.width * min(layer.size) / 200
    points = [(x * layer.width / 100, y * layer.height / 100) for x, y in stroke.points]
    draw.line(points, fill, round(2 * radius))
    for point in points:
        draw.circle(point, radius, fill)
