"""Typesetting of TeX as vector outlines in Computer Modern, which need no font or TeX engine."""

from functools import lru_cache

from matplotlib.font_manager import FontProperties
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.transforms import Bbox

from ddim_demo.figures.static.charts import use_figure_style


@lru_cache(512)
def typeset_formula(tex: str) -> tuple[Path, Bbox]:
    """Return the outline of `tex` and its bounding box.

    Both are relative to the font size. The y axis points up, and the baseline is at y = 0.
    """
    font = FontProperties(math_fontfamily="cm")
    with use_figure_style():
        text_path = TextPath((0, 0), f"${' '.join(tex.split())}$", 1, font)
        outline = Path(text_path.vertices, text_path.codes, readonly=True)
    return outline, outline.get_extents()
