"""Language negotiation, and the markup of the language switch."""

from dataclasses import dataclass

import gradio as gr
from starlette.requests import Request

from ddim_demo.utils.i18n import ENGLISH, LANGUAGE_NAME, LANGUAGES, match_language, translate
from ddim_demo.web.links import Link


@dataclass(frozen=True)
class LanguageResolver:
    """Resolves a request's language: its URL, then `server_language`, then Accept-Language."""

    server_language: str | None = None

    def __call__(self, request: Request | gr.Request) -> str:
        browser_language = match_language(request.headers.get("accept-language", "").split(","))
        default = self.server_language or browser_language or ENGLISH
        return Link(dict(request.query_params)).parse_language(default)


def render_language_switch() -> str:
    """Return one HTML button per language. `page.css` hides the current language's button."""
    return "".join(
        f'<button class="language" lang="{code}">{translate(LANGUAGE_NAME, code)}</button>'
        for code in LANGUAGES
    )
