"""Colors and sizes shared by the matplotlib renderer (`static/`) and the browser's (`viewer/`)."""

import re

# Pairs of (light theme, dark theme). The first four derive from the colorblind-safe Okabe-Ito
# palette. A sampler's color is stored under its registry key.
COLORS: dict[str, tuple[str, str]] = {
    "ddpm": ("#c25400", "#f0a04b"),
    "ddim": ("#0072b2", "#62bdf0"),
    "dpm_solver": ("#00805e", "#3fcfa3"),
    "other": ("#a8508a", "#e3a1c9"),
    "neutral": ("#3f4652", "#cdd2db"),
    "foreground": ("#1c2330", "#eceff4"),
    "muted": ("#566070", "#a6afbf"),
    "border": ("#dde1e8", "#2f394b"),
    "background": ("#ffffff", "#0b1120"),
    "surface": ("#f3f5f8", "#172033"),
    "density": ("#9aa3b2", "#667081"),
    "error": ("#b3261e", "#ffb4ab"),
}
Palette = dict[str, str]
LIGHT = {name: light for name, (light, _) in COLORS.items()}
DARK = {name: dark for name, (_, dark) in COLORS.items()}

# Font sizes relative to a panel's heading.
SMALL_TEXT = 0.8
TEXT_SIZES = {
    "subtitle": 0.9,
    "header": 0.9,
    "table": 0.9,
    "caption": 0.85,
    "color_bar": SMALL_TEXT,
}
# Legend glyphs, by the first character of a matplotlib format string.
LEGEND_MARKERS = {
    "o": "●",
    "s": "■",
    "D": "◆",
    "^": "▲",
    "v": "▼",
    "P": "✚",
    ":": "┅",
    "-": "━",
}

# Radii and line widths in thousandths of the panel's size, and opacities in [0, 1].
POINT_CLOUD_STYLE = {
    "point": 2.9,
    "start": 7.2,
    "start_outline": 2.9,
    "current_point": 6.8,
    "trail": 2.2,
    "x0_prediction": 13,
    "arrow": 1.8,
    "arrow_head": 8,
    "arrow_opacity": 0.55,
    "point_opacity": 0.6,
    "trail_opacity": 0.85,
}

# Matches the subscript in a label, such as "_t" in "x_t": one character after an x, a Greek letter,
# a circumflex or a one-letter word. The viewer compiles the same pattern in JavaScript.
SUBSCRIPT = re.compile(r"(?:(?<=[xᾱα-ω\u0302])|(?<=[A-Za-z])(?<![A-Za-z]{2}))_[A-Za-z0-9α-ω∅]")


def get_sampler_color(sampler_key: str | None) -> str:
    """Return the key in `COLORS` for a sampler's registry key."""
    return sampler_key if sampler_key and sampler_key in COLORS else "other"
