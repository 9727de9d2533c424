"""Measurement and drawing of a line of text in any script, with font fallback.

Subscripts are positioned here because matplotlib's mathtext does not support font fallback.
"""

import re
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, findSystemFonts, fontManager
from matplotlib.ft2font import FT2Font
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Transform, offset_copy

from ddim_demo.figures import fonts
from ddim_demo.figures.style import SUBSCRIPT

# Relative to the font size.
SUBSCRIPT_SIZE, SUBSCRIPT_OFFSET = 0.72, 0.17
BASELINE_OFFSET = 0.35  # From a line's vertical center down to its baseline.

ALIGNMENT_FRACTIONS = {"left": 0, "center": 0.5, "right": 1}  # The anchor's position in the width.
DEFAULT_FAMILY = "sans-serif"  # Resolves to DejaVu Sans inside `use_figure_style`.

_registered_system_fonts: set[str] = set()  # Paths added to matplotlib's font list as fallbacks.


def measure_text_width(text: str, bold: bool, literal: bool) -> float:
    """Return the width of `text` relative to its font size. `literal` is as in `draw_text`."""
    return sum(scale * _measure_advance(span, bold) for span, scale in _split_spans(text, literal))


def draw_text(
    parent: Axes | Figure,
    transform: Transform,
    position: tuple[float, float],
    text: str,
    font_size: float,
    color: str,
    align: str = "left",
    bold: bool = False,
    literal: bool = False,
) -> None:
    """Draw one line of text.

    Args:
        parent: Receives the text artists.
        transform: The coordinate system of `position`.
        position: The anchor, on the baseline.
        text: A sequence that matches `style.SUBSCRIPT`, as in "x_t", is drawn as a subscript.
        font_size: In points.
        color: A matplotlib color.
        align: "left", "center" or "right", relative to `position`.
        bold: Whether to use the bold weight.
        literal: Whether to disable subscripts.
    """
    style_kwargs: dict[str, Any] = {"color": color, "parse_math": False}
    spans = _split_spans(text, literal)
    if len(spans) == 1:  # matplotlib aligns it, so that it stays aligned when an SVG is edited.
        font = _select_font(text, bold, font_size)
        parent.text(*position, text, font=font, ha=align, transform=transform, **style_kwargs)
        return
    cursor_x = -measure_text_width(text, bold, literal) * ALIGNMENT_FRACTIONS[align]
    for span, scale in spans:
        # SVG ignores leading whitespace, so it is converted to an offset.
        stripped_span, advance = span.lstrip(), _measure_advance(span, bold)
        x = cursor_x + scale * (advance - _measure_advance(stripped_span, bold))
        y = -SUBSCRIPT_OFFSET if scale < 1 else 0
        shifted = offset_copy(transform, parent.figure, x * font_size, y * font_size, "points")  # type: ignore[arg-type]
        font = _select_font(span, bold, scale * font_size)
        parent.text(*position, stripped_span, font=font, transform=shifted, **style_kwargs)
        cursor_x += scale * advance


def _split_spans(text: str, literal: bool) -> list[tuple[str, float]]:
    """Split `text` at subscripts into pairs of (substring, relative font size)."""
    tokens = [text] if literal else re.split(f"({SUBSCRIPT.pattern})", text)
    spans = ((token[1:], SUBSCRIPT_SIZE) if i % 2 else (token, 1) for i, token in enumerate(tokens))
    return [(span, scale) for span, scale in spans if span]


@lru_cache(8192)
def _measure_advance(text: str, bold: bool) -> float:
    """Return the advance width of `text`, relative to the font size."""
    font = _select_font(text, bold, 100)
    # matplotlib measures the glyphs' bounding box, which omits the padding of outer spaces and
    # punctuation. Enclosing the text in two bars includes it.
    total_width, delimiter_width = (
        text_to_path.get_text_width_height_descent(sample, font, False)[0]
        for sample in (f"|{text}|", "||")
    )
    return (total_width - delimiter_width) / 100


def _select_font(text: str, bold: bool, font_size: float) -> FontProperties:
    fallbacks = dict.fromkeys(filter(None, map(_find_fallback_family, text)))
    # Chromium uses an SVG's embedded font only if it is listed first. The bundled font has no
    # Latin letters, so that does not affect them.
    families = sorted([DEFAULT_FAMILY, *fallbacks], key=lambda family: family != fonts.FAMILY)
    return FontProperties(family=families, weight="bold" if bold else "normal", size=font_size)


@cache
def _find_fallback_family(character: str) -> str | None:
    """Return the bundled or a system family for a character that DejaVu Sans lacks, else None."""
    if _has_glyph(findfont("DejaVu Sans"), character):
        return None
    if character in fonts.get_characters():
        _register_bundled_fonts()
        return fonts.FAMILY
    paths = {path for path in _registered_system_fonts if _has_glyph(path, character)}
    if not paths:
        # matplotlib's font list is cached on disk, so it omits recently installed fonts.
        paths = {path for path in findSystemFonts() if _has_glyph(path, character)}
    for path in sorted(paths - _registered_system_fonts):
        fontManager.addfont(path)
        _registered_system_fonts.add(path)
    families = {font.name for font in fontManager.ttflist if font.fname in paths}
    # Prefer sans-serif families, then Simplified Chinese ones.
    return min(
        families, key=lambda name: ("Sans" not in name, " SC" not in name, name), default=None
    )


@cache
def _register_bundled_fonts() -> None:
    # matplotlib resolves a fallback chain only by family name, in its process-wide font list. That
    # list must therefore be modified, but only once a text needs the font, and never on import.
    for path in fonts.FILES_BY_WEIGHT.values():
        fontManager.addfont(path)


def _has_glyph(font_path: str, character: str) -> bool:
    with suppress(OSError, RuntimeError):  # FreeType cannot read the file.
        font = FT2Font(font_path)
        return font.scalable and bool(font.get_char_index(ord(character)))
    return False
