"""Console output that works in any encoding."""

import codecs
import io
import sys
import unicodedata

import typer

from ddim_demo.utils.i18n import translate

TRANSLITERATIONS = {
    "η": "eta",
    "ε": "eps",
    "β": "beta",
    "σ": "sigma",
    "ᾱ": "alpha_bar",
    "−": "-",
    "\u0302": "^",
}


def print_message(text: str, language: str) -> None:
    """Print `text` to stdout, translated into `language`."""
    typer.echo(translate(text, language))


def prepare_console() -> None:
    """Make stdout and stderr transliterate the characters that their encoding lacks.

    On Windows, a pipe uses the local code page, which lacks symbols such as ᾱ.
    """
    codecs.register_error("transliterate", _transliterate_character)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="transliterate")


def _transliterate_character(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    symbol = error.object[error.start]
    replacement = TRANSLITERATIONS.get(symbol) or unicodedata.normalize("NFKD", symbol)
    return replacement.encode("ascii", "replace").decode(), error.start + 1
