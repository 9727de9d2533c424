"""Layout of a slide's equations and symbol definitions. Lengths are in ems."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from ddim_demo.figures.scene import Equation
from ddim_demo.figures.static.blocks import (
    Block,
    Formula,
    Text,
    compose_blocks,
    lay_out_paragraph,
    stack_horizontally,
    stack_vertically,
)
from ddim_demo.figures.static.formula import typeset_formula

FORMULA_SIZE = 1.05  # Relative to a panel's heading. Computer Modern is smaller than DejaVu Sans.
EQUATION_GAP, NAME_GAP, LINE_GAP = 1.6, 0.6, 0.3
MATH_AXIS_HEIGHT = 0.27  # From the baseline to the center of a line of text.


def measure_widest_formula(equations: Sequence[Equation]) -> float:
    """Return the minimum width that `lay_out_equations` needs, or 0 without equations."""
    widths = (typeset_formula(equation.tex)[1].width for equation in equations)
    return FORMULA_SIZE * max(widths, default=0)


@lru_cache(256)
def lay_out_equations(equations: tuple[Equation, ...], symbols: str, max_width: float) -> Block:
    """Lay out `equations` side by side where they fit in `max_width`, and `symbols` below them.

    The names are above the formulas, unless placing them to the left needs less height.
    """
    candidates = [
        _wrap_into_lines(equations, max_width, is_name_inline) for is_name_inline in (False, True)
    ]
    equation_block = min(candidates, key=lambda block: (block.overflows, block.height))
    return stack_vertically([equation_block, lay_out_paragraph(Text(symbols), max_width)], LINE_GAP)


def _wrap_into_lines(
    equations: Sequence[Equation], max_width: float, is_name_inline: bool
) -> Block:
    def lay_out_line(line: Sequence[Equation]) -> Block:
        # The formulas of a line share one baseline.
        boxes = [typeset_formula(equation.tex)[1] for equation in line]
        ascent = FORMULA_SIZE * max(box.y1 for box in boxes)
        blocks = (
            _lay_out_equation(equation, ascent, max_width, is_name_inline) for equation in line
        )
        return stack_horizontally(blocks, EQUATION_GAP)

    lines: list[list[Equation]] = []
    for equation in equations:
        if lines and lay_out_line([*lines[-1], equation]).width <= max_width:
            lines[-1].append(equation)
        else:
            lines.append([equation])
    block = stack_vertically(map(lay_out_line, lines), LINE_GAP)
    return replace(block, overflows=block.overflows or block.width > max_width + 1e-6)


def _lay_out_equation(
    equation: Equation, ascent: float, max_width: float, is_name_inline: bool
) -> Block:
    """Lay out a name and a formula whose baseline is `ascent` below the formula's top edge."""
    _, box = typeset_formula(equation.tex)
    element = Formula(equation.tex, FORMULA_SIZE, -FORMULA_SIZE * box.x0, ascent)
    formula = Block(FORMULA_SIZE * box.width, ascent - FORMULA_SIZE * box.y0, [element])
    name_text = Text(equation.name, color="muted")
    name = lay_out_paragraph(name_text, min(name_text.width, max_width))
    if not is_name_inline:
        return stack_vertically([name, formula], LINE_GAP / 2)
    name_y = ascent - MATH_AXIS_HEIGHT - name.height / 2
    return stack_horizontally([compose_blocks(name.width, 1, (name, 0, name_y)), formula], NAME_GAP)
