"""Rendering of plots and diagrams, into a static figure or as an SVG for the page."""

import io
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import matplotlib.style
from cachetools import LRUCache, cached
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ddim_demo.figures.scene import Diagram, Plot
from ddim_demo.figures.static.diagrams import draw_diagram
from ddim_demo.figures.static.plots import draw_plot
from ddim_demo.figures.style import LIGHT, Palette

SVG_FONT_SIZE = 12  # In points.
SVG_PLOT_SIZE = 27, 15  # Width and height, as multiples of the font size.

_matplotlib_lock = threading.RLock()  # All threads share matplotlib's rcParams and font objects.


@contextmanager
def use_figure_style(hash_salt: str = "ddim-demo", svg_font_type: str = "none") -> Iterator[None]:
    """Lock matplotlib and fix its rcParams, so that the user's matplotlibrc has no effect.

    Args:
        hash_salt: The salt of an SVG's element ids.
        svg_font_type: "none" keeps SVG text as text, and "path" converts it to outlines.
    """
    rc_params = {
        "svg.hashsalt": hash_salt,
        "svg.fonttype": svg_font_type,
        "pdf.fonttype": 42,
        "text.hinting": "no_hinting",  # Hinting makes text width nonlinear in the font size.
    }
    with _matplotlib_lock, matplotlib.style.context(["default", rc_params]):
        yield


def draw_chart(axes: Axes, chart: Plot | Diagram, font_size: float, colors: Palette) -> None:
    """Draw `chart`, including its labels, inside `axes`. `font_size` is in points."""
    if isinstance(chart, Plot):
        draw_plot(axes, chart, font_size, colors)
    else:
        draw_diagram(axes, chart, font_size, colors)


def _make_cache_key(chart: Plot | Diagram) -> Hashable:
    if isinstance(chart, Diagram):
        return chart
    hashable_series = (
        replace(series, x=tuple(series.x), y=tuple(series.y), errors=tuple(series.errors))
        for series in chart.series
    )
    return replace(chart, series=tuple(hashable_series))


@cached(LRUCache(64), key=_make_cache_key, lock=threading.Lock())
def render_chart_svg(chart: Plot | Diagram) -> str:
    """Return `chart` as an inline <svg> element whose colors follow the page's theme."""
    width, height = SVG_PLOT_SIZE if isinstance(chart, Plot) else (chart.width, chart.height)
    with use_figure_style(repr(_make_cache_key(chart)), "path"):
        figure = Figure(figsize=(width * SVG_FONT_SIZE / 72, height * SVG_FONT_SIZE / 72))
        draw_chart(figure.add_axes((0, 0, 1, 1)), chart, SVG_FONT_SIZE, LIGHT)
        return _to_inline_svg(figure)


def _to_inline_svg(figure: Figure) -> str:
    """Serialize without the prolog, metadata and stylesheet, and with colors as CSS variables."""
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", transparent=True, metadata={"Date": None})
    svg = buffer.getvalue()
    svg = svg[svg.index("<svg") : svg.index("<metadata>")] + svg[svg.index("</defs>") + 7 :]
    for name, color in LIGHT.items():
        svg = svg.replace(color, f"var(--{name})")
    return svg
