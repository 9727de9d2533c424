"""Layout primitives: blocks of positioned text lines, formulas, images, rules and charts.

Lengths are in ems, where 1 em is the font size of a panel's heading. The origin is the top left
corner.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from ddim_demo.figures.scene import Diagram, Plot, PointCloud
from ddim_demo.figures.static.text import ALIGNMENT_FRACTIONS, measure_text_width
from ddim_demo.figures.style import SMALL_TEXT

LINE_HEIGHT = 1.3  # Relative to the font size.
# Matches a line break opportunity after a space, except inside "t = 499" or after a colon.
SPACE_BREAK = r"(?<=[^=·+: ] )(?![=· ])|(?<=  )(?! )"
# A line must not end with opening punctuation or start with closing punctuation.
OPENING_PUNCTUATION, CLOSING_PUNCTUATION = "（“《(", "，。、；：？！）”》),.;:"
CJK_CHARACTER = "[\u3001-\u9fff\uff01-\uff5e]"
# Chinese has no spaces, so a line may break before or after any CJK character.
CJK_BREAK = (
    rf"(?:(?<={CJK_CHARACTER})|(?<=\S)(?={CJK_CHARACTER}))"
    rf"(?<![{OPENING_PUNCTUATION}])(?![{CLOSING_PUNCTUATION} ]|$)"
)
LINE_BREAK_PATTERN = re.compile(f"{SPACE_BREAK}|{CJK_BREAK}")


@dataclass(frozen=True)
class Text:
    """A line of text."""

    text: str
    size: float = SMALL_TEXT
    color: str = "foreground"
    bold: bool = False
    literal: bool = False  # See `Heading.literal`.
    align: Literal["left", "center", "right"] = "left"
    x: float = 0
    y: float = 0  # The vertical center of the line.

    @property
    def width(self) -> float:
        return self.size * measure_text_width(self.text.rstrip(), self.bold, self.literal)


@dataclass(frozen=True)
class Formula:
    """A TeX formula. `x` and `y` locate the left end of its baseline."""

    tex: str
    size: float
    x: float = 0
    y: float = 0


AreaContent = Tensor | Plot | PointCloud | Diagram | None


@dataclass(frozen=True, eq=False)
class Area:
    """A rectangle with an image (C, H, W) or a chart, or a horizontal rule if `content` is None."""

    content: AreaContent
    width: float
    height: float
    x: float = 0
    y: float = 0


@dataclass(frozen=True)
class Block:
    """A box of elements, which are positioned relative to its top left corner."""

    width: float = 0
    height: float = 0
    elements: Sequence[Text | Formula | Area] = ()
    overflows: bool = False  # Whether a word is wider than the width available to it.


def compose_blocks(width: float, height: float, *children: tuple[Block, float, float]) -> Block:
    """Merge `children`, each a tuple (block, x, y), into one block of the given size."""
    elements = [
        replace(element, x=element.x + x, y=element.y + y)
        for block, x, y in children
        for element in block.elements
    ]
    return Block(width, height, elements, any(block.overflows for block, _, _ in children))


def make_area_block(content: AreaContent, width: float, height: float) -> Block:
    """Return a block that one `Area` fills."""
    return Block(width, height, [Area(content, width, height)])


def stack_vertically(blocks: Iterable[Block], gap: float = 0, centered: bool = False) -> Block:
    """Stack `blocks` from top to bottom, omitting those of zero height."""
    visible_blocks = [block for block in blocks if block.height]
    width = max((block.width for block in visible_blocks), default=0)
    y, children = 0.0, []
    for block in visible_blocks:
        children.append((block, (width - block.width) / 2 if centered else 0, y))
        y += block.height + gap
    return compose_blocks(width, max(y - gap, 0), *children)


def stack_horizontally(blocks: Iterable[Block], gap: float) -> Block:
    """Stack `blocks` from left to right, aligned at the top."""
    x, children = 0.0, []
    for block in blocks:
        children.append((block, x, 0.0))
        x += block.width + gap
    return compose_blocks(x - gap, max(block.height for block, _, _ in children), *children)


def lay_out_paragraph(text: Text, max_width: float) -> Block:
    """Wrap `text` into lines of at most `max_width`, without reducing its font size."""
    needs_wrapping = text.width > max_width
    tokens = LINE_BREAK_PATTERN.split(text.text) if needs_wrapping else filter(None, [text.text])
    lines: list[Text] = []
    for token in tokens:
        if lines and (extended := replace(text, text=lines[-1].text + token)).width <= max_width:
            lines[-1] = extended
        else:
            lines.append(replace(text, text=token))
    x, line_height = max_width * ALIGNMENT_FRACTIONS[text.align], LINE_HEIGHT * text.size
    elements = [
        replace(line, text=line.text.rstrip(), x=x, y=line_height * (index + 0.5))
        for index, line in enumerate(lines)
    ]
    overflows = any(line.width > max_width + 1e-6 for line in lines)
    return Block(max_width, line_height * len(lines), elements, overflows)


def lay_out_inline(texts: Iterable[Text], max_width: float, gap: float) -> Block:
    """Lay out `texts` from left to right. A text that does not fit starts a new line."""
    lines: list[Block] = []
    used_width = max_width
    for text in filter(lambda text: text.text, texts):
        if used_width + gap + text.width <= max_width:
            line = lines.pop()
            element = replace(text, x=used_width + gap, y=line.height / 2)
            lines.append(replace(line, elements=[*line.elements, element]))
            used_width += gap + text.width
        else:
            lines.append(lay_out_paragraph(text, max_width))
            used_width = text.width
    return stack_vertically(lines)


def measure_longest_word(text: Text) -> float:
    """Return the width of the widest space-delimited word of `text`."""
    return max(replace(text, text=word).width for word in re.split(SPACE_BREAK, text.text))
