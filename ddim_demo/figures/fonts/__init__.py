"""The bundled font, with the characters of the message catalogs that DejaVu Sans lacks.

`tools/font.py` subsets it from Noto Sans CJK. Its license is in this directory.
"""

import base64
import io
from functools import cache
from pathlib import Path

FAMILY = "ddim-demo CJK"
FONT_DIRECTORY = Path(__file__).parent
FILES_BY_WEIGHT = {
    "normal": FONT_DIRECTORY / "regular.ttf",
    "bold": FONT_DIRECTORY / "bold.ttf",
}  # By font weight.


def make_font_css(text: str) -> str:
    """Return @font-face rules that embed the bundled glyphs used in `text`, or "" for none."""
    characters = get_characters() & set(text)
    return "".join(
        f'@font-face {{ font-family: "{FAMILY}"; font-weight: {weight}; '
        f"src: url({_make_subset_data_url(file, characters)}); }}"
        for weight, file in FILES_BY_WEIGHT.items()
        if characters
    )


@cache
def get_characters() -> frozenset[str]:
    """Return the characters that the bundled font covers."""
    from fontTools.ttLib import TTFont  # Imported lazily, since the page opens without it.

    with TTFont(FILES_BY_WEIGHT["normal"]) as font:
        return frozenset(map(chr, font.getBestCmap()))


def _make_subset_data_url(file: Path, characters: frozenset[str]) -> str:
    from fontTools.subset import Subsetter
    from fontTools.ttLib import TTFont

    subsetter, woff = Subsetter(), io.BytesIO()
    subsetter.populate(text="".join(characters))
    with TTFont(file, recalcTimestamp=False) as font:
        subsetter.subset(font)
        font.flavor = "woff"
        font.save(woff)
    return f"data:font/woff;base64,{base64.b64encode(woff.getvalue()).decode()}"
