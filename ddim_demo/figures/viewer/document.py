"""Export of a scene as a self-contained HTML file, which works offline."""

from collections.abc import Sequence
from html import escape

from ddim_demo.figures.export_options import ExportOptions
from ddim_demo.figures.fonts import make_font_css
from ddim_demo.figures.scene import Scene
from ddim_demo.figures.viewer import build_viewer_script, build_viewer_styles, read_viewer_asset
from ddim_demo.figures.viewer.encoder import SceneEncoder
from ddim_demo.figures.viewer.markdown import render_equations, render_markdown_columns
from ddim_demo.utils.i18n import concatenate_phrases, translate

DOCUMENT_TEMPLATE = """<!doctype html>
<html lang="{language}">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="generator" content="{generator}">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>{styles}</style>
<body>
{body}
{script}
</html>
"""


def render_document(
    title: str,
    body: str,
    script: str,
    language: str,
    styles: str = "",
    generator: str = "ddim-demo",
    extra_characters: str = "",
) -> str:
    """Return a translated HTML document with the viewer's styles and an embedded font subset.

    Args:
        title: The document title, as plain text.
        body: The markup of the body.
        script: A `<script>` element from `build_viewer_script`.
        language: The language code.
        styles: Additional CSS.
        generator: The content of the `generator` meta tag.
        extra_characters: Characters that the font subset needs for content that is loaded later.
    """
    title, body, script = translate((title, body, script), language)
    font_css = make_font_css(title + body + script + extra_characters)
    return DOCUMENT_TEMPLATE.format(
        language=language,
        generator=generator,
        title=escape(title),
        styles=build_viewer_styles(".dark") + read_viewer_asset("document.css") + styles + font_css,
        body=body,
        script=script,
    )


def to_html(scene: Scene, footer: str, options: ExportOptions, text_columns: Sequence[str]) -> str:
    """Return an interactive HTML document of `scene`.

    Args:
        scene: A finished scene.
        footer: Plain text below the viewer.
        options: The title, panel, player position, theme and language.
        text_columns: The tab's Markdown text, which replaces `scene.equations`. The text, the
            equations and the symbols are omitted if `options` selects one panel.
    """
    encoder = SceneEncoder(cached_asset_keys=(), include_timings=False)
    encoded_scene = encoder.encode(options.crop_scene(scene))
    content = {
        "scene": encoded_scene["scene"],
        "assets": encoded_scene["assets"],
        "footer": footer,
        "export_options": options.model_dump(),
    }
    script = build_viewer_script({"CONTENT": content}, read_viewer_asset("document.js"))
    text_html = equations_html = ""
    if not options.panel:
        text_html = render_markdown_columns(text_columns)
        equations_html = render_equations(() if text_columns else scene.equations, scene.symbols)
    body = concatenate_phrases(
        [
            '<header class="hide-when-presenting"><h1></h1></header>',
            f'<div class="tab-text">{text_html}</div>',
            equations_html,
            read_viewer_asset("viewer.html"),
        ]
    )
    return render_document(options.title or scene.title, body, script, options.lang)


def wrap_in_iframe(document: str, title: str) -> str:
    """Embed `document` in an iframe, to isolate it from a notebook's styles and key bindings."""
    style = "width: 100%; height: 600px; border: 0; border-radius: 6px"
    return f'<iframe title="{escape(title)}" style="{style}" srcdoc="{escape(document)}"></iframe>'
