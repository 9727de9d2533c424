"""Constraints on the style sheets and scripts of the viewer, the page and the static site."""

import re

from tests.support.paths import REPOSITORY_ROOT

# An attribute selector or a comparison that reads translated text. «Marked» literals are allowed.
TRANSLATED_TEXT_MATCH = re.compile(
    r"""\[(?:aria-label|aria-valuetext|title|alt|placeholder)[~|^$*]?=(?!["']?«)"""
    r"""|\.(?:ariaLabel|textContent|innerText|title|alt)"""
    r"""(?:\s*[!=]==?\s*|\.(?:includes|startsWith|endsWith)\()["'`][A-Za-z]"""
)


def test_style_sheets_and_scripts_do_not_match_english_text():
    assert TRANSLATED_TEXT_MATCH.search('.play[aria-label="Pause"]')
    assert TRANSLATED_TEXT_MATCH.search('button.textContent === "Run"')
    package_paths = (REPOSITORY_ROOT / "ddim_demo").rglob("*")
    paths = [path for path in package_paths if path.suffix in (".css", ".js")]
    assert {"viewer.css", "page.js", "site.js"} <= {path.name for path in paths}
    assert not [path for path in paths if TRANSLATED_TEXT_MATCH.search(path.read_text("utf-8"))]
