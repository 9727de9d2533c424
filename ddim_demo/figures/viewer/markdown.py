"""Rendering of a tab's Markdown text. Formulas become SVG paths, which need no script or font."""

import re
from collections.abc import Iterable
from html import escape

from markdown_it import MarkdownIt

from ddim_demo.figures.scene import Equation
from ddim_demo.figures.style import SUBSCRIPT

FORMULA = re.compile(r"(\$\$?)(.+?)\1", re.S)
CSS_CLASS_BY_DELIMITER = {"$": "inline", "$$": "display"}
UNITS_PER_EM = 200
FORMULA_SCALE = 1.15  # The font size of a formula relative to the surrounding text.
SVG_COMMAND_BY_PATH_CODE = {1: "M", 2: "L", 3: "Q", 4: "C"}  # The keys are matplotlib's codes.


def render_markdown_columns(columns: Iterable[str]) -> str:
    """Return one `<div>` per Markdown string, with `$...$` and `$$...$$` typeset."""
    return "".join(f"<div>{_render_column(column)}</div>" for column in columns)


def render_equations(equations: Iterable[Equation], symbols: str) -> str:
    """Return a scene's translated `equations` and `symbols` as HTML, or "" if it has neither.

    The markup is a `div.equations`, with one `<figure>` per equation and then a `p.symbols`.
    """
    content = "".join(
        f"<figure><figcaption>{_render_subscripts(equation.name)}</figcaption>"
        f"{_render_formula('$$', equation.tex)}</figure>"
        for equation in equations
    )
    if symbols:
        content += f'<p class="symbols">{_render_subscripts(symbols)}</p>'
    return content and f'<div class="equations">{content}</div>'


def _render_subscripts(text: str) -> str:
    return SUBSCRIPT.sub(lambda match: f"<sub>{match[0][1:]}</sub>", escape(text))


def _render_column(text: str) -> str:
    # Replace each formula with "$" during rendering, so that its TeX is not parsed as Markdown.
    formulas = iter(FORMULA.findall(text))
    html: str = MarkdownIt().render(FORMULA.sub("$", text))
    return re.sub(r"\$", lambda _: _render_formula(*next(formulas)), html)


def _render_formula(delimiter: str, tex: str) -> str:
    # Imported lazily, because matplotlib is slow to import and most tabs have no text.
    from ddim_demo.figures.static.formula import typeset_formula

    tex = " ".join(tex.split())
    outline, box = typeset_formula(tex)
    path = "".join(
        SVG_COMMAND_BY_PATH_CODE[int(code)]
        + " ".join(f"{x:.0f} {-y:.0f}" for x, y in UNITS_PER_EM * points.reshape(-1, 2))
        for points, code in outline.iter_segments(simplify=False)
        if code in SVG_COMMAND_BY_PATH_CODE
    )
    left, bottom, right, top = UNITS_PER_EM * box.extents
    width, height, depth = (
        FORMULA_SCALE * length / UNITS_PER_EM for length in (right - left, top - bottom, bottom)
    )
    css_class = CSS_CLASS_BY_DELIMITER[delimiter]
    return (
        f'<svg class="formula {css_class}" role="math" aria-label="{escape(tex)}" '
        f'viewBox="{left:.0f} {-top:.0f} {right - left:.0f} {top - bottom:.0f}" '
        f'style="width: {width:.2f}em; height: {height:.2f}em; vertical-align: {depth:.2f}em">'
        f'<path d="{path}"/></svg>'
    )
