"""Update each catalog from the source. Name a language to create its catalog:

python -m tools.catalogs [de]
"""

import ast
import io
import sys
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path

from babel.messages import Catalog
from babel.messages.pofile import read_po, write_po

from ddim_demo.utils.i18n import CATALOG_DIRECTORY, MESSAGE_PATTERN

PACKAGE_DIRECTORY = CATALOG_DIRECTORY.parent
TRANSLATOR_COMMENT_PREFIX = "# Translators: "  # On the line above a message.

LocatedMessages = Iterator[tuple[int, str | tuple[str, ...]]]  # Line number, and any plural form.


def extract_messages() -> Catalog:
    template = Catalog(project="ddim-demo")
    for path in sorted(PACKAGE_DIRECTORY.rglob("*")):
        if path.suffix in (".py", ".js", ".html", ".css"):
            source = path.read_text("utf-8")
            name, lines = (
                path.relative_to(PACKAGE_DIRECTORY).as_posix(),
                ["", "", *source.splitlines()],
            )
            messages = (
                _find_tr_calls(source) if path.suffix == ".py" else _find_marked_phrases(source)
            )
            for line, text in sorted(messages, key=itemgetter(0)):
                notes = (
                    [lines[line].removeprefix(TRANSLATOR_COMMENT_PREFIX)]
                    if lines[line].startswith(TRANSLATOR_COMMENT_PREFIX)
                    else []
                )
                template.add(text, None, [(name, line)], auto_comments=notes)
    return template


def _find_tr_calls(source: str) -> LocatedMessages:
    """Babel's extractor misses some nested calls."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(ast.Name("tr"), [text]):
                yield node.lineno, ast.literal_eval(text)
            case ast.Call(ast.Name("tr_plural"), [singular, plural, *_]):
                yield node.lineno, (ast.literal_eval(singular), ast.literal_eval(plural))


def _find_marked_phrases(source: str) -> LocatedMessages:
    for number, line in enumerate(source.splitlines(), 1):
        yield from ((number, text) for text in MESSAGE_PATTERN.findall(line))


def read_catalog(path: Path) -> Catalog:
    return read_po(io.BytesIO(path.read_bytes()))


def write_catalog(path: Path, catalog: Catalog) -> None:
    """Write `catalog` with only the header fields that gettext needs."""
    fields = ("Language", "Plural-Forms", "Content-Type")
    header = [f'"{name}: {value}\\n"\n' for name, value in catalog.mime_headers if name in fields]
    with path.open("wb") as file:
        file.write("".join(['msgid ""\nmsgstr ""\n', *header, "\n"]).encode())
        write_po(file, catalog, 100, omit_header=True, ignore_obsolete=True, include_lineno=False)


if __name__ == "__main__":
    catalogs = {path: read_catalog(path) for path in CATALOG_DIRECTORY.glob("*.po")}
    for language in sys.argv[1:]:
        catalogs.setdefault(CATALOG_DIRECTORY / f"{language}.po", Catalog(language, fuzzy=False))
    for path, catalog in catalogs.items():
        catalog.update(extract_messages(), no_fuzzy_matching=True, update_creation_date=False)
        write_catalog(path, catalog)
        untranslated_count = sum(not any(message.string or "") for message in catalog)
        print(f"{path.name}: {untranslated_count} to translate")
