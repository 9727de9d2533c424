"""Layout of a 16:9 slide, with the largest tiles that fit. Lengths are in ems."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Literal

from ddim_demo.figures.scene import Equation, Grid, Panel, PanelRow, Plot, PointCloud
from ddim_demo.figures.static.blocks import (
    Block,
    Text,
    compose_blocks,
    lay_out_paragraph,
    make_area_block,
    stack_vertically,
)
from ddim_demo.figures.static.equation_layout import (
    lay_out_equation_column,
    lay_out_equations,
    measure_widest_formula,
)
from ddim_demo.figures.static.panel_layout import PANEL_GAP, LayoutSizes, lay_out_panel_row

ASPECT_RATIO = 16 / 9
# The first width at which the content fits is used, since a larger one means smaller text. At 54,
# the smallest font size is 14.2 points on a slide of 13.3 inches.
CANDIDATE_SLIDE_WIDTHS = (54, 58, 63, 70, 80, 95, 120, 160, 240)
CANDIDATE_TILE_SIZES = [tenths / 10 for tenths in range(25, 240)]
MARGIN, ROW_GAP, MAX_PLOT_HEIGHT = 0.9, 0.6, 22
MIN_CROPPED_WIDTH = 20
MIN_EQUATION_COLUMN_WIDTH, MAX_SIDEBAR_WIDTH = 13, 22

# Layouts are ranked by their tile size, multiplied by each of these weights that applies.
WRAPPED_GRID_WEIGHT = REGROUPED_ROWS_WEIGHT = 0.87
SHARED_ROW_WEIGHT = 0.93  # Equations in a panel row narrow its plots and tables.
SIDEBAR_WEIGHT = 1.1  # For similar tile sizes, a sidebar fills width that would be empty.

# Below the panels, to the right of all panel rows, or to the right of one panel row.
EquationPosition = Literal["bottom", "sidebar", "first_row", "last_row"]
SHARED_ROW_INDICES: dict[EquationPosition, int] = {"last_row": -1, "first_row": 0}


@dataclass(frozen=True)
class Slide:
    """The content of a static figure or of one GIF frame, in one arrangement."""

    title: Text
    panel_rows: Sequence[PanelRow]
    footer: str = ""
    subtitle: str = ""
    equations: tuple[Equation, ...] = ()
    symbols: str = ""
    equation_position: EquationPosition = "bottom"
    weight: float = 1  # This arrangement's factor in the ranking of `find_best_layout`.

    def list_panels(self) -> list[Panel]:
        return [panel for row in self.panel_rows for panel in row]

    def list_arrangements(self) -> list["Slide"]:
        """Return this slide and its variants with other row breaks and equation positions."""
        slides = [self]
        has_tiles = any(isinstance(panel, Grid | PointCloud) for panel in self.list_panels())
        for panel_rows in self._generate_row_groupings():
            slides.append(replace(self, panel_rows=panel_rows, weight=REGROUPED_ROWS_WEIGHT))
        if self.equations:
            for slide in slides.copy():
                sidebar_weight = slide.weight * (SIDEBAR_WEIGHT if has_tiles else 1)
                slides.append(replace(slide, equation_position="sidebar", weight=sidebar_weight))
                if len(slide.panel_rows) > 1:
                    weight = slide.weight * SHARED_ROW_WEIGHT
                    slides += (
                        replace(slide, equation_position=position, weight=weight)
                        for position in SHARED_ROW_INDICES
                    )
        return slides

    def lay_out_full_page(self, sizes: LayoutSizes) -> Block:
        """Lay out a 16:9 page with a centered body. Plots take the unused height."""
        width, height = sizes.available_width, self._compute_available_height(sizes)
        body = self._lay_out_body(sizes, height)
        plot_row_count = sum(
            any(isinstance(panel, Plot) for panel in row) for row in self.panel_rows
        )
        if plot_row_count:
            extra_height = max(height - self._lay_out_panels(sizes).height, 0) / plot_row_count
            plot_height = min(sizes.plot_height + extra_height, MAX_PLOT_HEIGHT)
            body = self._lay_out_body(replace(sizes, plot_height=plot_height), height)
        x, y = (width - body.width) / 2, (height - body.height) / 2
        return self._add_header_and_footer(compose_blocks(width, height, (body, x, y)))

    def lay_out_cropped(self, sizes: LayoutSizes) -> Block:
        """Lay out a page that is only as large as its content."""
        body = self._lay_out_panels(replace(sizes, plot_height=2 * sizes.plot_height))
        width = max(body.width, MIN_CROPPED_WIDTH, measure_widest_formula(self.equations))
        centered_body = compose_blocks(width, body.height, (body, (width - body.width) / 2, 0))
        return self._add_header_and_footer(centered_body)

    def maximize_tile_size(self, sizes: LayoutSizes) -> LayoutSizes | None:
        """Return `sizes` with the largest tile size that fits, or None if none exceeds its own."""
        available_height = self._compute_available_height(sizes)
        if measure_widest_formula(self.equations) > sizes.available_width:
            return None

        def is_too_large(tile_size: float) -> bool:
            body = self._lay_out_body(replace(sizes, tile_size=tile_size), available_height)
            return body.width > sizes.available_width + 1e-6 or body.height > available_height

        tile_sizes = [size for size in CANDIDATE_TILE_SIZES if size > sizes.tile_size]
        if not tile_sizes or (sizes.tile_size and is_too_large(tile_sizes[0])):
            return None
        fitting_count = bisect_left(tile_sizes, True, key=is_too_large)
        sizes = replace(sizes, tile_size=tile_sizes[fitting_count - 1])
        if not fitting_count or self._lay_out_body(sizes, available_height).overflows:
            return None
        return sizes

    def _generate_row_groupings(self) -> Iterator[Sequence[PanelRow]]:
        """Yield the panels in the same order, with other row breaks."""
        rows, panels = list(self.panel_rows), self.list_panels()
        shapes = {
            (len(panel.rows), panel.column_count) if isinstance(panel, Grid) else None
            for panel in panels
        }
        if len(shapes) == 1 and None not in shapes:  # Grids of one shape align in any grouping.
            for row_length in range(1, min(len(panels), 3) + 1):
                yield list(batched(panels, row_length))
        else:
            for i in range(len(rows) - 1):
                yield [*rows[:i], [*rows[i], *rows[i + 1]], *rows[i + 2 :]]

    def _lay_out_body(self, sizes: LayoutSizes, available_height: float) -> Block:
        """Lay out everything between the header and the footer."""
        panels = self._lay_out_panels(sizes)
        if self.equation_position != "sidebar":
            return panels
        unused_width = sizes.available_width - panels.width - PANEL_GAP
        width = max(min(unused_width, MAX_SIDEBAR_WIDTH), self._measure_min_equation_width())
        sidebar = lay_out_equation_column(self.equations, self.symbols, width, available_height)
        return _stack_centered_pair(panels, sidebar)

    def _lay_out_panels(self, sizes: LayoutSizes) -> Block:
        """Lay out the panel rows, including equations that share a row with panels."""
        narrow_width = sizes.available_width - PANEL_GAP - self._measure_min_equation_width()
        widths = [narrow_width if self.equation_position == "sidebar" else sizes.available_width]
        widths *= len(self.panel_rows)
        index = SHARED_ROW_INDICES.get(self.equation_position)
        if index is not None:
            widths[index] = min(narrow_width, sizes.available_width / 2)
        rows = [
            lay_out_panel_row(row, replace(sizes, available_width=width))
            for row, width in zip(self.panel_rows, widths, strict=True)
        ]
        if index is not None:
            unused_width = sizes.available_width - rows[index].width - PANEL_GAP
            width = max(unused_width, self._measure_min_equation_width())
            equations = lay_out_equation_column(
                self.equations, self.symbols, width, rows[index].height
            )
            rows[index] = _stack_centered_pair(rows[index], equations)
        return stack_vertically(rows, ROW_GAP, centered=True)

    def _measure_min_equation_width(self) -> float:
        return max(measure_widest_formula(self.equations), MIN_EQUATION_COLUMN_WIDTH)

    def _add_header_and_footer(self, body: Block) -> Block:
        """Surround `body` with the title, subtitle, bottom equations, footer and margins."""
        # Both are literal because they may contain user text, such as a model's name.
        subtitle = Text(self.subtitle, literal=True)
        footer = Text(self.footer, color="muted", literal=True)
        header = stack_vertically(
            lay_out_paragraph(text, body.width) for text in (self.title, subtitle)
        )
        footer_block = lay_out_paragraph(footer, body.width)
        if self.equation_position == "bottom" and (self.equations or self.symbols):
            rule = replace(make_area_block(None, body.width, 0), height=0.01)
            equations = lay_out_equations(self.equations, self.symbols, body.width)
            footer_block = stack_vertically([rule, equations, footer_block], ROW_GAP / 2)
        content = stack_vertically([header, body, footer_block], ROW_GAP)
        return compose_blocks(
            content.width + 2 * MARGIN, content.height + MARGIN, (content, MARGIN, MARGIN / 2)
        )

    def _compute_available_height(self, sizes: LayoutSizes) -> float:
        reserved_height = self._add_header_and_footer(Block(sizes.available_width, 1)).height - 1
        return (sizes.available_width + 2 * MARGIN) / ASPECT_RATIO - reserved_height


def find_best_layout(arrangements: Sequence[Slide]) -> tuple[Slide, LayoutSizes]:
    """Return the arrangement and sizes with the largest text, and then the largest tiles.

    Args:
        arrangements: Slides with the same panels. The earliest of equally ranked ones is returned.
    """
    grids = [panel for panel in arrangements[0].list_panels() if isinstance(panel, Grid)]
    column_count = max((grid.column_count for grid in grids), default=1)
    strip_counts = range(1, 2 + column_count // 7)
    for slide_width in CANDIDATE_SLIDE_WIDTHS:
        available_width = slide_width - 2 * MARGIN
        best_layout, best_score = None, 0.0
        for strip_count in strip_counts:
            for slide in arrangements:
                weight = slide.weight * (WRAPPED_GRID_WEIGHT if strip_count > 1 else 1)
                max_columns = math.ceil(column_count / strip_count)
                # Only a tile size above this one improves on `best_score`.
                lower_bound = LayoutSizes(available_width, best_score / weight, max_columns)
                if sizes := slide.maximize_tile_size(lower_bound):
                    best_layout, best_score = (slide, sizes), weight * sizes.tile_size + 1e-6
        if best_layout:
            return best_layout
    return arrangements[0], LayoutSizes(available_width, CANDIDATE_TILE_SIZES[0], column_count)


def _stack_centered_pair(left: Block, right: Block) -> Block:
    """Place two blocks side by side, centered vertically."""
    height, right_x = max(left.height, right.height), left.width + PANEL_GAP
    children = (left, 0, (height - left.height) / 2), (right, right_x, (height - right.height) / 2)
    return compose_blocks(right_x + right.width, height, *children)


def make_title_text(title: str, literal: bool = False) -> Text:
    """Return `title` in the style of a slide's title."""
    return Text(title, 1.25, bold=True, literal=literal)
