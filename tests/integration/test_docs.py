"""The manual's generated files, links and version."""

import re
import sys
import tomllib
from urllib.parse import unquote, urlparse

import pytest
from markdown_it import MarkdownIt

import ddim_demo as dd
from ddim_demo.figures.record import Record
from tests.support.paths import REPOSITORY_ROOT
from tools import api_reference, docs_images

PAGES = [
    path
    for pattern in ("*.md", "docs/*.md", "checkpoints/*/README.md", "examples/*.md")
    for path in sorted(REPOSITORY_ROOT.glob(pattern))
]


def parse_page(path):
    return MarkdownIt().enable("table").parse(path.read_text("utf-8"))


def list_anchors(path):
    """Return the anchors that GitHub derives from the headings of the page at `path`."""
    tokens = parse_page(path)
    headings = [
        tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"
    ]
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_local_links(path):
    """Return the target path and the anchor of each relative link and image in the page."""
    children = [child for token in parse_page(path) for child in token.children or ()]
    urls = [child.attrs.get("href") or child.attrs.get("src") for child in children]
    return [
        ((path.parent / url.path).resolve() if url.path else path, unquote(url.fragment))
        for url in map(urlparse, filter(None, urls))
        if not url.scheme
    ]


def test_api_reference_matches_docstrings():
    actual = api_reference.REFERENCE_PATH.read_text("utf-8")
    assert actual == api_reference.render_reference(), "docs/api.md is stale. Run `make docs`."


def test_api_reference_has_section_for_every_public_name():
    markdown = api_reference.REFERENCE_PATH.read_text("utf-8")
    documented_names = set(re.findall(r"^#+ (?:class )?`([\w.]+)`$", markdown, re.MULTILINE))
    assert {*dd.__all__, "Figure.save"} <= documented_names


def test_every_relative_link_resolves():
    links = [(page, *link) for page in PAGES for link in list_local_links(page)]
    assert len(links) > 100
    broken_links = [
        f"{page.name} -> {target.name}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert not broken_links


def test_every_image_is_used_and_can_be_regenerated():
    directory = docs_images.IMAGE_DIRECTORY.resolve()
    linked_paths = {target for page in PAGES for target, _ in list_local_links(page)}
    stored_paths = set(directory.rglob("*.*"))
    assert stored_paths <= linked_paths
    assert stored_paths == {directory / name for name in docs_images.IMAGE_WRITERS}


@pytest.mark.parametrize("page_name", ["lesson.md", "lesson.zh.md"])
def test_lesson_prints_command_that_generates_each_figure(page_name):
    markdown = (REPOSITORY_ROOT / "docs" / page_name).read_text("utf-8")
    figures = re.findall(r"`ddim-demo ([^`]+) --out \S+`\n\n!\[.*\]\(images/(.+)\)", markdown)
    assert len(figures) == len(docs_images.LESSON_FIGURES)
    for arguments, name in figures:
        assert arguments == docs_images.FIGURES[name]


@pytest.mark.slow
def test_docs_images_writes_only_named_image(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["docs_images", "zh/paths.png", "--out", str(tmp_path)])
    docs_images.main()
    assert list(tmp_path.rglob("*.*")) == [tmp_path / "zh/paths.png"]
    record = Record.read(tmp_path / "zh/paths.png")
    assert (record.settings["shape"], record.look.lang) == ("moons", "zh")


def test_changelog_has_release_for_package_version():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    changelog = (REPOSITORY_ROOT / "CHANGELOG.md").read_text("utf-8")
    assert f"\n## {project['version']} (" in changelog
