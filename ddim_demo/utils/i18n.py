"""Deferred translation of messages.

`tr` returns an English string that retains its template and values. `translate` renders it only
for display, so one cached result or one exception serves clients of any language.
"""

import io
import re
from collections.abc import Iterable
from dataclasses import fields, is_dataclass, replace
from functools import cache
from gettext import GNUTranslations
from pathlib import Path
from typing import Any, Self

from babel.messages.mofile import write_mo
from babel.messages.pofile import read_po

ENGLISH = "en"
CATALOG_DIRECTORY = Path(__file__).parents[1] / "locales"
LANGUAGES = (ENGLISH, *sorted(path.stem for path in CATALOG_DIRECTORY.glob("*.po")))
MESSAGE_PATTERN = re.compile("«(.+?)»")  # Marks a message in HTML, CSS or JavaScript source.


class Phrase(str):
    """A formatted English string that retains its `template` and `values` for translation.

    `+`, `str.join` and f-strings return a plain `str`, which is never translated. Combine phrases
    with the `join_*` functions or `concatenate_phrases`.
    """

    template: str
    values: dict[str, Any]

    def __new__(cls, template: str, /, **values: Any) -> Self:
        phrase = super().__new__(cls, template.format(**values) if values else template)
        phrase.template, phrase.values = template, values
        return phrase

    def __str__(self) -> Self:
        return self  # This keeps `str(error)` translatable.

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def format_translation(self, language: str) -> str:
        """Return the text in `language`, with any phrases among `values` translated too."""
        template = self._translate_template(_load_catalog(language))
        return template.format(**translate(self.values, language)) if self.values else template

    def _translate_template(self, catalog: GNUTranslations) -> str:
        # gettext("") would return the catalog's header.
        return self.template and catalog.gettext(self.template)


class _PluralPhrase(Phrase):
    forms: tuple[str, str]

    def _translate_template(self, catalog: GNUTranslations) -> str:
        return catalog.ngettext(*self.forms, self.values["count"])


def tr(template: str, /, **values: Any) -> str:
    """Return `template.format(**values)` as a translatable `Phrase`.

    `template` must be a string literal, so that `tools.catalogs` can extract it.
    """
    return Phrase(template, **values)


def tr_plural(singular: str, plural: str, /, count: int, **values: Any) -> str:
    """Return a `Phrase` like `tr`, with the template that `count` selects in each language."""
    phrase = _PluralPhrase(singular if count == 1 else plural, count=count, **values)
    phrase.forms = singular, plural
    return phrase


# Translators: this catalog's language code, as in its file name.
LANGUAGE_CODE = tr("en")
# Translators: the native name of this catalog's language, for the page's language switch.
LANGUAGE_NAME = tr("English")


def translate[Value](value: Value, language: str) -> Value:
    """Translate every `Phrase` in `value`, and leave plain strings unchanged.

    Args:
        value: A phrase, or lists, tuples, dicts and dataclasses that nest phrases to any depth.
        language: One of `LANGUAGES`.

    Returns:
        A translated copy, or `value` itself for English.
    """

    def translate_node(node: Any) -> Any:
        if isinstance(node, Phrase):
            return node.format_translation(language)
        if type(node) in (list, tuple):
            return type(node)(map(translate_node, node))
        if type(node) is dict:
            return {key: translate_node(item) for key, item in node.items()}
        if is_dataclass(node) and not isinstance(node, type):
            names = [field.name for field in fields(node)]
            return replace(node, **{name: translate_node(getattr(node, name)) for name in names})
        return node

    return value if language == ENGLISH else translate_node(value)


def join_sentences(*sentences: str) -> str:
    """Join the non-empty `sentences` with the language's sentence separator."""
    return join_with_template(tr("{first} {second}"), filter(None, sentences))


def join_with_commas(items: Iterable[object]) -> str:
    """Join `items` with the language's list separator."""
    return join_with_template(tr("{first}, {second}"), map(str, items))


def join_with_dots(parts: Iterable[str]) -> str:
    """Join `parts` with " · ", keeping them translatable."""
    return concatenate_phrases([token for part in parts for token in (" · ", part)][1:])


def concatenate_phrases(parts: Iterable[str]) -> str:
    """Concatenate `parts`, keeping them translatable."""
    values = {f"part{index}": part for index, part in enumerate(parts)}
    return Phrase("".join(f"{{{name}}}" for name in values), **values)


def parse_marked_phrases(source: str) -> str:
    """Return trusted HTML, CSS or JavaScript as a `Phrase` in which each «message» translates."""
    segments = enumerate(MESSAGE_PATTERN.split(source))
    return concatenate_phrases(Phrase(text) if index % 2 else text for index, text in segments)


def match_language(tags: Iterable[str]) -> str | None:
    """Return the first supported language in `tags`, such as "zh-CN", "zh_Hans" or "en;q=0.9"."""
    codes = (re.split(r"[-_;.]", tag.strip().lower())[0] for tag in tags)
    return next((code for code in codes if code in LANGUAGES), None)


def join_with_template(template: str, parts: Iterable[str]) -> str:
    """Join `parts` pairwise with a `template` such as "{first} or {second}".

    The phrases form a balanced tree, so translating a long list stays within the recursion limit.
    """
    items = list(parts)
    if len(items) < 2:
        return items[0] if items else ""
    midpoint = len(items) // 2
    first = join_with_template(template, items[:midpoint])
    second = join_with_template(template, items[midpoint:])
    return Phrase(template, first=first, second=second)


@cache
def _load_catalog(language: str) -> GNUTranslations:
    """Compile the .po file in memory, so that the repository needs no binary .mo file."""
    mo_file = io.BytesIO()
    with (CATALOG_DIRECTORY / f"{language}.po").open("rb") as po_file:
        write_mo(mo_file, read_po(po_file))
    return GNUTranslations(io.BytesIO(mo_file.getvalue()))
