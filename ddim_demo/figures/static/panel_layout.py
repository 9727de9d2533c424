"""Layout of each type of panel as a `Block`, for a given tile size. Lengths are in ems."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ddim_demo.figures.heatmap import make_color_bar
from ddim_demo.figures.scene import (
    Diagram,
    Grid,
    Heading,
    Panel,
    PanelRow,
    Plot,
    PointCloud,
    Table,
    Tile,
)
from ddim_demo.figures.static.blocks import (
    LINE_BREAK_PATTERN,
    LINE_HEIGHT,
    Block,
    Text,
    compose_blocks,
    lay_out_inline,
    lay_out_paragraph,
    make_area_block,
    measure_longest_word,
    stack_horizontally,
    stack_vertically,
)
from ddim_demo.figures.static.plots import Y_LABEL_HEIGHT
from ddim_demo.figures.style import SMALL_TEXT, TEXT_SIZES

GAP, PANEL_GAP, CELL_GAP = 0.22, 1.3, 0.9
MIN_PLOT_WIDTH, MIN_PLOT_HEIGHT = 15.5, 9.5
MAX_STRETCH_FACTORS = {Plot: 2.1, Table: 1.8}  # Relative to the panel's minimum width.
POINT_CLOUD_SIZE_IN_TILES = 3


@dataclass(frozen=True)
class LayoutSizes:
    """The dimensions that all panels of a slide share."""

    available_width: float  # The maximum width of a panel row.
    tile_size: float
    max_columns: int  # A grid with more columns wraps into several strips.
    plot_height: float = MIN_PLOT_HEIGHT


def lay_out_panel_row(panels: PanelRow, sizes: LayoutSizes) -> Block:
    """Lay out `panels` from left to right, each below its heading.

    Plots and tables stretch into the unused width. In a row with other types of panel, plots also
    grow to the height of the tallest panel.
    """
    bodies = [_lay_out_body(panel, sizes) for panel in panels]
    unused_width = sizes.available_width - stack_horizontally(bodies, PANEL_GAP).width
    stretchable_indices = [
        i for i, panel in enumerate(panels) if type(panel) in MAX_STRETCH_FACTORS
    ]
    has_only_plots = all(isinstance(panel, Plot) for panel in panels)
    target_height = 0 if has_only_plots else max(body.height for body in bodies)
    for i in stretchable_indices:
        max_width = bodies[i].width * MAX_STRETCH_FACTORS[type(panels[i])]
        width = min(bodies[i].width + max(unused_width, 0) / len(stretchable_indices), max_width)
        bodies[i] = _lay_out_body(panels[i], sizes, width, target_height)
    headings = [
        _lay_out_heading(panel.heading, body.width)
        for panel, body in zip(panels, bodies, strict=True)
    ]
    body_y = max(heading.height for heading in headings)
    body_y += GAP if body_y else 0
    blocks = [
        compose_blocks(heading.width, body_y + body.height, (heading, 0, 0), (body, 0, body_y))
        for heading, body in zip(headings, bodies, strict=True)
    ]
    return stack_horizontally(blocks, PANEL_GAP)


def _lay_out_heading(heading: Heading, body_width: float) -> Block:
    """Lay out `heading` as wide as the panel's body, or as the title's longest word if wider."""
    title = Text(heading.title, 1, heading.color, bold=True, literal=heading.literal)
    subtitle = Text(heading.subtitle, TEXT_SIZES["subtitle"], "muted")
    words = LINE_BREAK_PATTERN.split(title.text)
    width = max(body_width, *(replace(title, text=word).width for word in words))
    return replace(lay_out_inline([title, subtitle], width, 0.7), width=width)


def _lay_out_body(panel: Panel, sizes: LayoutSizes, width: float = 0, height: float = 0) -> Block:
    """Lay out a panel without its heading. A `width` or `height` of 0 selects the minimum."""
    match panel:
        case Plot():
            return _lay_out_plot(panel, sizes, width or MIN_PLOT_WIDTH, height)
        case Diagram():
            return make_area_block(panel, SMALL_TEXT * panel.width, SMALL_TEXT * panel.height)
        case PointCloud():
            size = POINT_CLOUD_SIZE_IN_TILES * sizes.tile_size
            block = make_area_block(panel, size, size)
        case Table():
            block = _lay_out_table(panel, width)
        case Grid():
            block = _lay_out_grid(panel, sizes)
    return stack_vertically([block, lay_out_paragraph(Text(panel.footnote), block.width)], GAP)


def _lay_out_plot(plot: Plot, sizes: LayoutSizes, width: float, height: float) -> Block:
    entries = (
        Text(entry.label, color=entry.color, literal=entry.literal)
        for entry in plot.get_legend_entries()
    )
    legend = lay_out_inline(entries, width, 1)
    min_height = sizes.plot_height - (0 if plot.y_label else SMALL_TEXT * Y_LABEL_HEIGHT)
    plot_height = max(min_height, min(height - legend.height, width))
    return stack_vertically([make_area_block(plot, width, plot_height), legend])


def _lay_out_grid(grid: Grid, sizes: LayoutSizes) -> Block:
    tile_size = sizes.tile_size
    labels = [Text(row.label, 1, row.color, bold=True, align="right") for row in grid.rows]
    can_wrap_labels = tile_size > 2 * LINE_HEIGHT
    label_width = max(
        measure_longest_word(label) if can_wrap_labels else label.width for label in labels
    )
    indent = label_width + 0.5 if label_width else 0
    strip_count = math.ceil(grid.column_count / sizes.max_columns)
    columns_per_strip = math.ceil(grid.column_count / strip_count)
    strips = []
    for first_column in range(0, grid.column_count, columns_per_strip):
        columns = slice(first_column, first_column + columns_per_strip)
        lines = [_lay_out_captions(grid.headers[columns], "foreground", tile_size, indent)]
        for row, label in zip(grid.rows, labels, strict=True):
            label_block = lay_out_paragraph(label, label_width)
            lines.append(_lay_out_tile_row(row.tiles[columns], label_block, tile_size, indent))
        strips.append(stack_vertically(lines, GAP))
    block = stack_vertically(strips, 3 * GAP)
    if not grid.scale:
        return block
    return stack_horizontally([block, _lay_out_color_bar(grid.scale, tile_size)], GAP)


def _lay_out_tile_row(
    tiles: Sequence[Tile], label: Block, tile_size: float, indent: float
) -> Block:
    children = [
        (_lay_out_tile(tile, tile_size), indent + index * (tile_size + GAP), 0.0)
        for index, tile in enumerate(tiles)
    ]
    captions = _lay_out_captions([tile.caption for tile in tiles], "muted", tile_size, indent)
    children += [(label, 0, (tile_size - label.height) / 2), (captions, 0, tile_size + GAP / 2)]
    width = indent + len(tiles) * (tile_size + GAP) - GAP
    return compose_blocks(width, tile_size + captions.height, *children)


def _lay_out_tile(tile: Tile, size: float) -> Block:
    if tile.image is not None:
        return make_area_block(tile.image[tile.batch_index], size, size)
    placeholder = lay_out_paragraph(Text(tile.placeholder, color="muted", align="center"), size)
    return compose_blocks(size, size, (placeholder, 0, (size - placeholder.height) / 2))


def _lay_out_captions(
    captions: Sequence[str], color: str, tile_size: float, indent: float
) -> Block:
    blocks = [
        lay_out_paragraph(Text(text, color=color, align="center"), tile_size) for text in captions
    ]
    children = [(block, indent + i * (tile_size + GAP), 0.0) for i, block in enumerate(blocks)]
    return compose_blocks(0, max((block.height for block in blocks), default=0), *children)


def _lay_out_color_bar(max_value: float, height: float) -> Block:
    max_label, min_label = Text(f"{max_value:g}", color="muted"), Text("0", color="muted")
    return compose_blocks(
        0.8 + max_label.width,
        height,
        (make_area_block(make_color_bar()[0], 0.5, height), 0, 0),
        (lay_out_paragraph(max_label, max_label.width), 0.8, 0),
        (lay_out_paragraph(min_label, max_label.width), 0.8, height - 1),
    )


def _lay_out_table(table: Table, width: float) -> Block:
    """Lay out `table` at least `width` wide. Header cells may wrap, and body cells never do."""
    colors = ["neutral", *(table.colors or ["neutral"] * len(table.rows))]
    rows = [
        [Text(label, color=color, bold=True)]
        + [Text(value, color="foreground" if index else "muted", align="right") for value in values]
        for index, ((label, *values), color) in enumerate(zip(table.rows, colors, strict=False))
    ]
    column_widths = [
        max([measure_longest_word(header), *(cell.width for cell in cells)])
        for header, *cells in zip(*rows, strict=True)
    ]
    min_width = sum(column_widths) + CELL_GAP * (len(column_widths) - 1)
    unused_width = max(width - min_width, 0)
    # The unused width goes first to the columns whose header then fits on one line.
    for index, header in enumerate(rows[0]):
        if 0 < (missing_width := header.width - column_widths[index]) <= unused_width:
            column_widths[index] = header.width
            unused_width -= missing_width
    padding = unused_width / len(column_widths)
    column_widths = [column_width + padding for column_width in column_widths]
    lines = []
    for row in rows:
        line = stack_horizontally(map(lay_out_paragraph, row, column_widths), CELL_GAP)
        rule = replace(make_area_block(None, line.width, 0), height=0.01)
        lines += [line, rule]
    return stack_vertically(lines, GAP)
