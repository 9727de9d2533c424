"""Subset the bundled font from Noto Sans CJK. Give the directory of its .ttc files:

python -m tools.font /usr/share/fonts/opentype/noto
"""

import sys
from pathlib import Path

from fontTools.fontBuilder import FontBuilder
from fontTools.pens.cu2quPen import Cu2QuPen
from fontTools.pens.ttGlyphPen import TTGlyphPen
from fontTools.ttLib import TTCollection, TTFont
from matplotlib.font_manager import findfont

from ddim_demo.figures.fonts import FAMILY, FILES_BY_WEIGHT
from ddim_demo.utils.i18n import CATALOG_DIRECTORY

STYLES = {"normal": ("Regular", 400), "bold": ("Bold", 700)}
ASCENT, DESCENT = 880, -120  # The em square, so lines are no taller than Latin ones.
COPYRIGHT, LICENSE = 0, 13  # IDs in a font's name table.


def find_required_characters() -> set[str]:
    """Return the catalogs' characters that matplotlib's default font lacks."""
    used = set().union(*(path.read_text("utf-8") for path in CATALOG_DIRECTORY.glob("*.po")))
    with TTFont(findfont("DejaVu Sans")) as default_font:
        return used - {"\n"} - set(map(chr, default_font.getBestCmap()))


def subset_font(source: TTFont, characters: set[str], style: str, weight: int) -> FontBuilder:
    """Convert `characters` to TrueType outlines, which matplotlib can embed in a PDF."""
    old_names, shapes = source.getBestCmap(), source.getGlyphSet()
    names = {ord(character): f"uni{ord(character):04X}" for character in sorted(characters)}
    source_names = {".notdef": ".notdef"} | {name: old_names[code] for code, name in names.items()}
    glyphs = {}
    for name, old in source_names.items():
        pen = TTGlyphPen(None)
        shapes[old].draw(Cu2QuPen(pen, max_err=1, reverse_direction=True))
        glyphs[name] = pen.glyph()
    font = FontBuilder(source["head"].unitsPerEm)
    font.setupGlyphOrder(list(glyphs))
    font.setupCharacterMap(names)
    font.setupGlyf(glyphs)
    font.setupHorizontalMetrics({name: source["hmtx"][old] for name, old in source_names.items()})
    font.setupHorizontalHeader(ascent=ASCENT, descent=DESCENT)
    font.setupNameTable(
        {
            "familyName": FAMILY,
            "styleName": style,
            "fullName": f"{FAMILY} {style}",
            "psName": f"{FAMILY}-{style}".replace(" ", ""),
            "copyright": source["name"].getDebugName(COPYRIGHT),
            "licenseDescription": source["name"].getDebugName(LICENSE),
        }
    )
    heights = {"sTypoAscender": ASCENT, "sTypoDescender": DESCENT}
    font.setupOS2(
        usWeightClass=weight, usWinAscent=ASCENT, usWinDescent=-DESCENT, fsType=0, **heights
    )
    font.setupPost()
    return font


if __name__ == "__main__":
    for key, (style, weight) in STYLES.items():
        collection = TTCollection(Path(sys.argv[1], f"NotoSansCJK-{style}.ttc"))
        simplified = next(
            font for font in collection if font["name"].getDebugName(1).endswith("SC")
        )
        subset_font(simplified, find_required_characters(), style, weight).save(
            FILES_BY_WEIGHT[key]
        )
