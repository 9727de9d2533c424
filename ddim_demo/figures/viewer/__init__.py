"""The browser renderer for scenes. The app, the static site, HTML exports and notebooks use it."""

import json
from importlib.resources import files

from ddim_demo.figures.style import COLORS, POINT_CLOUD_STYLE, SUBSCRIPT, TEXT_SIZES
from ddim_demo.utils.i18n import concatenate_phrases, parse_marked_phrases

SCRIPT_NAMES = (
    "url_state",
    "point_cloud",
    "panels",
    "player",
    "pagination",
    "viewer",
    "presentation",
)


def read_viewer_asset(name: str) -> str:
    """Return the file `name` of this package as a translatable phrase."""
    return parse_marked_phrases(files(__name__).joinpath(name).read_text(encoding="utf-8"))


def build_viewer_styles(dark_selector: str) -> str:
    """Return the viewer's CSS, with dark theme colors under the selector `dark_selector`."""
    rules = [f":root {{ --{name}-size: {size}; }}" for name, size in TEXT_SIZES.items()]
    for name, (light_color, dark_color) in COLORS.items():
        rules += [
            f":root {{ --{name}: {light_color}; }}",
            f"{dark_selector} {{ --{name}: {dark_color}; }}",
            f'[data-color="{name}"] {{ --color: var(--{name}); }}',
        ]
    return concatenate_phrases([*rules, read_viewer_asset("viewer.css")])


def build_viewer_script(constants: dict[str, object], *extra_scripts: str) -> str:
    """Return a `<script>` element in which all scripts share one function scope.

    Args:
        constants: JSON-serializable values, each declared as a JavaScript `const`.
        *extra_scripts: JavaScript source to run after the viewer's scripts.
    """
    values = {"POINT_CLOUD_STYLE": POINT_CLOUD_STYLE, "SUBSCRIPT": SUBSCRIPT.pattern} | constants
    lines = [
        f"const {name} = {json.dumps(value, ensure_ascii=False)};" for name, value in values.items()
    ]
    # Escape "<", so that a value cannot close the script element.
    lines = [line.replace("<", "\\u003c") for line in lines]
    lines += [read_viewer_asset(f"{name}.js") for name in SCRIPT_NAMES]
    return concatenate_phrases(["<script>(() => {", *lines, *extra_scripts, "})()</script>"])
