"""Drawing of a `Plot`, with ticks whose labels neither overlap nor get clipped."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator
from matplotlib.transforms import Bbox, BboxTransformTo

from ddim_demo.figures.formatting import format_scientific
from ddim_demo.figures.scene import Plot, Series
from ddim_demo.figures.static.text import draw_text, measure_text_width
from ddim_demo.figures.style import Palette

# Multiples of the font size.
BOTTOM_MARGIN, RIGHT_MARGIN, Y_LABEL_HEIGHT, TICK_GAP = 3.0, 1.3, 1.5, 0.7


def draw_plot(container: Axes, plot: Plot, font_size: float, colors: Palette) -> None:
    """Draw `plot`, including its labels, inside `container`. `font_size` is in points.

    The y label is horizontal and above the axes, so that it fits at any plot height.
    """
    container.set_axis_off()
    width, height = np.array(container.bbox.size) * 72 / container.figure.dpi / font_size
    axes = container.figure.add_axes(container.get_position().bounds, facecolor="none")
    for series in plot.series:
        _draw_series(axes, series, font_size, colors[series.color])
    xs = [x for series in plot.series for x in series.x]
    ys = [y for series in plot.series for y in series.y]
    is_log_x = plot.log_x and bool(xs)
    is_log_y = plot.log_y and any(y > 0 for y in ys)
    if is_log_x:
        axes.set_xscale("log")
    if is_log_y:
        axes.set_yscale("log", nonpositive="mask")

    top_margin = 0.6 + Y_LABEL_HEIGHT * bool(plot.y_label)
    inner_height = height - BOTTOM_MARGIN - top_margin
    y_min, y_max = axes.get_ylim()
    select_y_ticks = _select_log_ticks if is_log_y else _select_linear_ticks
    y_ticks = select_y_ticks(y_min, y_max, inner_height / 1.8) if ys else []
    left_margin = max(map(_measure_tick_width, y_ticks), default=0) + 2 * TICK_GAP
    inner_width = width - left_margin - RIGHT_MARGIN
    x_min, x_max = axes.get_xlim()
    if is_log_x:
        x_ticks = _filter_overlapping_ticks(sorted(set(xs)), inner_width / math.log(x_max / x_min))
    else:
        x_ticks = _select_linear_ticks(x_min, x_max, inner_width / 4) if xs else []
    for axis, ticks in ((axes.xaxis, x_ticks), (axes.yaxis, y_ticks)):
        axis.set_ticks(ticks, list(map(_format_tick, ticks)))
        axis.set_minor_locator(NullLocator())
    inner_box = Bbox.from_bounds(
        left_margin / width, BOTTOM_MARGIN / height, inner_width / width, inner_height / height
    )
    axes.set_position(inner_box.transformed(BboxTransformTo(container.get_position())))

    for label, position, align in (
        (plot.y_label, (0, 1 - 1 / height), "left"),
        (plot.x_label, ((left_margin + inner_width / 2) / width, 0.4 / height), "center"),
    ):
        draw_text(
            container, container.transAxes, position, label, font_size, colors["foreground"], align
        )
    _apply_axes_style(axes, font_size, colors)


def _apply_axes_style(axes: Axes, font_size: float, colors: Palette) -> None:
    axes.tick_params(
        labelsize=font_size, colors=colors["muted"], length=font_size / 4, pad=font_size / 4
    )
    axes.grid(color=colors["border"], linewidth=font_size / 14)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set(color=colors["muted"], linewidth=font_size / 14)


def _draw_series(axes: Axes, series: Series, font_size: float, color: str) -> None:
    marker_size = font_size / (2.2 if len(series.x) <= 50 else 5)
    axes.plot(
        series.x, series.y, series.style, color=color, lw=font_size / 6, markersize=marker_size
    )
    if not series.errors:
        return
    if series.is_reference_line:  # It has no markers to attach error bars to.
        lower, upper = (np.add(series.y, sign * np.array(series.errors)) for sign in (-1, 1))
        axes.fill_between(series.x, lower, upper, color=color, alpha=0.14, lw=0)
    else:
        axes.errorbar(
            series.x,
            series.y,
            series.errors,
            fmt="none",
            color=color,
            lw=font_size / 10,
            capsize=font_size / 4,
            capthick=font_size / 10,
        )


def _select_linear_ticks(low: float, high: float, max_intervals: float) -> list[float]:
    ticks = MaxNLocator(max(int(max_intervals), 2), steps=[1, 2, 5, 10]).tick_values(low, high)
    return [round(tick, 12) + 0 for tick in ticks if low <= tick <= high]  # -0.0 + 0 is 0.0.


def _select_log_ticks(low: float, high: float, max_intervals: float) -> list[float]:
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for mantissas in ((1, 2, 5), (1, 3), (1,)):
        candidates = (mantissa * 10.0**exponent for exponent in exponents for mantissa in mantissas)
        ticks = [tick for tick in candidates if low <= tick <= high]
        if len(ticks) <= max_intervals + 1:
            break
    if len(ticks) <= 1:
        return _select_linear_ticks(low, high, max_intervals)
    return ticks[:: math.ceil(len(ticks) / (max_intervals + 1))]


def _filter_overlapping_ticks(candidates: Sequence[float], log_unit_width: float) -> list[float]:
    """Select ticks of a log axis whose labels do not overlap, starting from the largest.

    Args:
        candidates: Ascending positive values.
        log_unit_width: The distance between x and e·x, as a multiple of the font size.
    """
    ticks = [candidates[-1]]
    for tick in reversed(candidates):
        distance = math.log(ticks[-1] / tick) * log_unit_width
        if distance >= (_measure_tick_width(ticks[-1]) + _measure_tick_width(tick)) / 2 + TICK_GAP:
            ticks.append(tick)
    return ticks[::-1]


def _format_tick(tick: float) -> str:
    if tick == 0 or 1e-3 <= abs(tick) < 1e5:
        label = f"{tick:.6g}"
    else:
        label = format_scientific(tick).replace(".0×", "×").removeprefix("1×")
    return label.replace("-", "−")


def _measure_tick_width(tick: float) -> float:
    return measure_text_width(_format_tick(tick), bold=False, literal=True)
