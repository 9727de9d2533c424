"""Tests of the catalogs, the bundled font, and translated figures, errors and pages."""

import ast
import base64
import copy
import io
import json
import pickle
import re
import shutil
import warnings
from collections import defaultdict
from string import Formatter
from xml.etree import ElementTree

import pytest
from fontTools.ttLib import TTFont
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.font_manager import findfont
from PIL import Image
from playwright.sync_api import expect

import ddim_demo as dd
from ddim_demo.figures import fonts
from ddim_demo.figures.record import Record
from ddim_demo.figures.static import text
from ddim_demo.figures.static.blocks import (
    CLOSING_PUNCTUATION,
    OPENING_PUNCTUATION,
    Text,
    lay_out_paragraph,
)
from ddim_demo.figures.viewer.encoder import SceneEncoder
from ddim_demo.figures.viewer.markdown import FORMULA, render_markdown_columns
from ddim_demo.tabs import TABS
from ddim_demo.utils import i18n
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import CATALOG_DIRECTORY, LANGUAGES, tr, tr_plural, translate
from tests.support.browser import (
    QUICK_QUERY,
    get_number_input,
    get_viewer,
    open_page,
    select_option,
    wait_for_rerun,
)
from tests.support.helpers import run_command, run_python
from tests.support.i18n import VISIBLE_TEXT_SCRIPT, find_english_words
from tools import catalogs, font

TRANSLATED_LANGUAGES = LANGUAGES[1:]
# Errors in these modules and packages address programmers, and are in English by design.
ENGLISH_ERROR_MODULES = ("diffusion", "models", "homework.py")


def iter_translations(code):
    """Yield (message, English text, translation) for each plural form of each source message."""
    catalog = catalogs.read_catalog(CATALOG_DIRECTORY / f"{code}.po")
    for message in catalogs.extract_messages():
        if message.id:
            entry = catalog.get(message.id)
            forms = entry.string if entry and not entry.fuzzy else ""
            for form in forms if isinstance(forms, tuple) else [forms]:
                yield message, message.id[-1] if message.pluralizable else message.id, form


def list_placeholders(template):
    fields = Formatter().parse(FORMULA.sub("", template) if "\n" in template else template)
    return sorted(
        (name, format_spec, str(conversion), prefix[-1:] == "$")
        for prefix, name, format_spec, conversion in fields
        if name
    )


@pytest.mark.parametrize("code", TRANSLATED_LANGUAGES)
def test_catalog_has_exactly_the_source_messages(code):
    assert not [english for _, english, form in iter_translations(code) if not form]
    source_messages = catalogs.extract_messages()
    assert not [
        entry.id
        for entry in catalogs.read_catalog(CATALOG_DIRECTORY / f"{code}.po")
        if entry.id and entry.id not in source_messages
    ]
    assert translate(i18n.LANGUAGE_CODE, code) == code


@pytest.mark.parametrize("code", TRANSLATED_LANGUAGES)
def test_translations_preserve_placeholders_and_formulas_and_are_script_safe(code):
    for message, english, form in iter_translations(code):
        assert list_placeholders(form) == list_placeholders(english), english
        if "\n" in english:
            assert sorted(FORMULA.findall(form)) == sorted(FORMULA.findall(english))
            assert "*" not in render_markdown_columns([form])
        if any(not path.endswith(".py") for path, _ in message.locations):
            assert not re.search(r"""["'`<>\\\n]""", form), english


def test_bundled_font_covers_catalogs_within_size_limit():
    assert "步" in font.find_required_characters()
    for file in fonts.FILES_BY_WEIGHT.values():
        with TTFont(file) as font_file:
            assert not font.find_required_characters() - set(map(chr, font_file.getBestCmap()))
    assert sum(file.stat().st_size for file in fonts.FILES_BY_WEIGHT.values()) < 1_000_000
    assert "SIL OPEN FONT LICENSE" in (fonts.FONT_DIRECTORY / "LICENSE").read_text("utf-8")


def list_subclass_names(base_class):
    subclasses = base_class.__subclasses__()
    return {base_class.__name__}.union(*map(list_subclass_names, subclasses))


def is_plain_string(node):
    """Return whether the expression `node` builds a `str` that is not a translatable phrase."""
    match node:
        case ast.Constant(str()) | ast.JoinedStr() | ast.BinOp():
            return True
        case ast.Call(ast.Attribute(attr="format" | "join")):
            return True
        case ast.IfExp(body=body, orelse=orelse):
            return is_plain_string(body) or is_plain_string(orelse)
    return False


def iter_error_messages(source):
    """Yield the message expression of each user-facing error that a function in `source` creates.

    A local variable is replaced by each expression that the function assigns to it.
    """
    error_names = {"ValueError", "OSError"} | list_subclass_names(UserError)
    for function in ast.walk(ast.parse(source)):
        if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            continue
        assigned_values = defaultdict(list)
        messages = []
        for node in ast.walk(function):
            match node:
                case ast.Assign([ast.Name(name)], value):
                    assigned_values[name].append(value)
                case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [message, *_]):
                    if name in error_names:
                        messages.append(message)
        for message in messages:
            yield from assigned_values[message.id] if isinstance(message, ast.Name) else [message]


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("raise UserError(tr('text'))", False),
        ("raise UserError('text')", True),
        ("raise ValueError(f'{value}')", True),
        ("raise ImageDecodeError(tr('text') + suffix)", True),
        ("raise errors.UserError('{}'.format(value))", True),
        ("raise OSError(tr('text') if condition else 'text')", True),
        ("message = f'{value}'; raise ParameterError(message, 'name')", True),
    ],
)
def test_source_scan_detects_untranslatable_errors(statements, expected):
    (message,) = iter_error_messages(f"def check_value(): {statements}")
    assert is_plain_string(message) == expected


def test_every_user_facing_error_is_translatable():
    messages = {
        f"{path}:{message.lineno}": message
        for path in catalogs.PACKAGE_DIRECTORY.rglob("*.py")
        if path.relative_to(catalogs.PACKAGE_DIRECTORY).parts[0] not in ENGLISH_ERROR_MODULES
        for message in iter_error_messages(path.read_text("utf-8"))
    }
    assert len(messages) > 40, "the scan no longer matches the package's errors"
    assert [location for location, message in messages.items() if is_plain_string(message)] == []


def test_error_stays_translatable_after_pickle_and_deepcopy():
    with pytest.raises(
        ValueError, match=r"^Steps must be an integer in \[1, 1000\], got 0\.$"
    ) as raised:
        TABS["noising"].from_values({"steps": 0})
    for error in (
        raised.value,
        pickle.loads(pickle.dumps(raised.value)),
        copy.deepcopy(raised.value),
    ):
        assert translate(str(error), "zh") == "步数必须是从 1 到 1000 的整数，而不是 0。"


@given(st.text() | st.sampled_from(["Run", "{count}", "{0.__class__}", "«Play»"]))
def test_user_text_is_neither_translated_nor_formatted(name):
    assert translate([name, tr("Preparing {name}", name=name)], "zh") == [name, f"正在准备 {name}"]


def test_long_list_is_joined_in_order():
    assert translate(i18n.join_with_commas(range(2000)), "zh") == "、".join(map(str, range(2000)))


def test_new_catalog_supports_its_plural_forms(tmp_path, monkeypatch):
    (tmp_path / "pl.po").write_text(
        'msgid ""\nmsgstr "Language: pl\\n"\n\nmsgid "{count} step"\nmsgid_plural "{count} steps"\n'
        'msgstr[0] "{count} krok"\nmsgstr[1] "{count} kroki"\nmsgstr[2] "{count} kroków"\n',
        "utf-8",
    )
    monkeypatch.setattr(i18n, "CATALOG_DIRECTORY", tmp_path)
    counts = [tr_plural("{count} step", "{count} steps", count) for count in (1, 2, 5)]
    assert translate([*counts, tr("Run")], "pl") == ["1 krok", "2 kroki", "5 kroków", "Run"]


@given(
    st.lists(
        st.sampled_from(["时间步", "（去噪）", "采样，", "x_T ", "t = 499 ", "。"]), min_size=1
    ),
    st.floats(6, 30),
)
def test_chinese_wrapping_respects_width_and_punctuation_rules(tokens, max_width):
    sentence = re.sub("[，。 ]+。", "。", "从" + "".join(tokens))
    lines = lay_out_paragraph(Text(sentence), max_width).elements
    assert "".join(line.text for line in lines).replace(" ", "") == sentence.replace(" ", "")
    assert all(line.width <= max_width + 1e-6 for line in lines)
    assert not [
        line
        for line in lines
        if line.text[0] in CLOSING_PUNCTUATION or line.text[-1] in OPENING_PUNCTUATION
    ]


QUICK_SETTINGS = {"steps": 3, "ddpm_steps": 4, "ddim_steps": 4, "calls": 2}
NON_DEFAULT_SETTINGS = [
    ("compare", {"eta": 1, "show_eps": True, "clip": True, "spacing": "leading"}),
    ("compare", {"sampler": "heun", "variance": "large"}),
    ("invert", {"methods": True, "edit": "left", "add_noise": False, "picture": "shape:heart"}),
    ("edit", {"strokes": "hair"}),
    ("interpolate", {"ddpm": True, "picture_a": "sample:4", "frames": 3}),
    ("paths", {"marks": "808080-2-10.10-90.90_808080-2-50.20"}),
]


@pytest.mark.parametrize(
    ("command", "settings"), [*((command, {}) for command in TABS), *NON_DEFAULT_SETTINGS]
)
def test_chinese_figure_has_no_english_or_missing_glyphs(tiny, command, settings):
    quick_settings = {
        name: QUICK_SETTINGS[name] for name in QUICK_SETTINGS.keys() & TABS[command].get_specs()
    }
    quick_settings |= {"steps": "2, 3"} if command == "sweep" else {}
    figure = dd.figure(command, tiny, lang="zh-CN", **quick_settings | settings)
    with warnings.catch_warnings(action="error"):  # matplotlib warns about a missing glyph.
        svg = ElementTree.fromstring(figure.to_bytes("svg"))
    rendered_text = " ".join(node.text for node in svg.iter("{http://www.w3.org/2000/svg}text"))
    assert re.search("[一-鿿]", rendered_text) and not find_english_words(rendered_text)

    scene = json.loads(SceneEncoder([]).encode(translate(figure.scene, "zh"))["scene"])
    assert not find_english_words(" ".join(iter_scene_texts(scene)))

    css = "".join(node.text for node in svg.iter("{http://www.w3.org/2000/svg}style"))
    embedded_font = TTFont(io.BytesIO(base64.b64decode(re.search(r"base64,([^)]+)", css)[1])))
    assert set(map(ord, re.findall("[一-鿿]", rendered_text))) <= embedded_font.getBestCmap().keys()


def iter_scene_texts(encoded_scene):
    """Yield the text that the viewer displays for a scene that `SceneEncoder` encoded."""
    keyframes = encoded_scene["keyframes"]
    for panel in (panel for keyframe in keyframes for panel in keyframe["panels"]):
        yield from (panel[key] for key in ("title", "subtitle", "timing"))
        yield from (tile[1] for row in panel.get("rows", []) for tile in row["tiles"])
    yield from (keyframe["label"] for keyframe in keyframes)
    yield from (encoded_scene[key] for key in ("title", "commentary", "conclusion"))


def test_missing_glyph_falls_back_to_system_font(tmp_path, monkeypatch):
    rare_character = "龘"
    with TTFont(findfont("DejaVu Sans:bold")) as system_font:  # Map the character to its M.
        for table in system_font["cmap"].tables:
            table.cmap |= {ord(rare_character): "M"} if table.isUnicode() else {}
        for record in system_font["name"].names:
            record.string = record.toUnicode().replace("DejaVu", "Installed")
        system_font.save(tmp_path / "installed.ttf")
    (tmp_path / "broken.ttf").write_text("no font")
    monkeypatch.setattr(text, "findSystemFonts", lambda: list(map(str, tmp_path.iterdir())))
    figure = dd.figure("paths", ddpm_steps=2, ddim_steps=2)
    for name, title in (("rare.png", rare_character), ("m.png", "M")):
        with warnings.catch_warnings(action="error"):
            figure.save(tmp_path / name, title=f"步{title}")
    assert Image.open(tmp_path / "rare.png").tobytes() == Image.open(tmp_path / "m.png").tobytes()


def test_record_stores_language_and_defaults_to_english(tmp_path):
    original_path, redone_path, english_path = (tmp_path / f"{name}.png" for name in "abc")
    assert "已写入" in run_command(
        "paths", "--ddpm-steps", 5, "--lang", "zh", "--out", original_path
    )
    run_command("redo", original_path, "--out", redone_path)
    run_command("redo", original_path, "--lang", "en", "--out", english_path)
    assert redone_path.read_bytes() == original_path.read_bytes()
    assert Image.open(english_path).tobytes() != Image.open(original_path).tobytes()
    assert Record.read(english_path).look.lang == "en"
    assert Record.read(shutil.copy("tests/stored/figures-1/paths.png", tmp_path)).look.lang == "en"


def test_class_label_is_accepted_in_any_language(faces):
    with pytest.raises(ValueError, match="red hair"):
        dd.guided(faces, "紫发")
    assert (
        dd.guided(faces, "红发").provenance.identity
        == dd.guided(faces, "red hair").provenance.identity
    )


@pytest.mark.slow
def test_command_translates_errors(tmp_path):
    program = "from ddim_demo.__main__ import main; main()"
    process = run_python(
        program, "paths", "--out", tmp_path / "a.png", "--eta", 2, "--lang", "zh", PYTHONUTF8="1"
    )
    assert process.stderr.strip() == "错误：--eta必须是从 0 到 1 的数，而不是 '2'。"
    with pytest.raises(ValueError, match="The language must be one of en, zh, got 'fr'"):
        run_command("site", "--out", tmp_path, "--lang", "fr")


@pytest.mark.parametrize("page", ["zh-CN"], indirect=True)
def test_chinese_page_has_no_english_on_any_tab(page):
    open_page(page, QUICK_QUERY)
    expect(page.locator("body")).to_have_attribute("lang", "zh")
    for command, tab_class in TABS.items():
        for name in filter(None, (tab_class.group, tab_class.label)):
            page.get_by_role("tab", name=translate(name, "zh"), exact=True).click()
        view = get_viewer(page, command)
        expect(view).to_have_attribute("data-state", "done")
        if tab_class.advanced_settings:
            page.get_by_role("button", name="更多").click()
        view.locator(".options-button").click()
        # The language switch shows each language's native name.
        assert find_english_words(page.evaluate(VISIBLE_TEXT_SCRIPT)) <= {"English"}, command


@pytest.mark.parametrize("page", ["zh-CN"], indirect=True)
def test_labels_errors_uploads_and_exports_use_client_language(page, tmp_path):
    view = open_page(page, "?tab=noising&steps=0", "noising")
    expect(page.locator("#warning")).to_contain_text("步数必须是")
    wait_for_rerun(view, lambda: select_option(page, "类别", "红发"))
    expect(page).to_have_url(re.compile(r"lang=zh.*label=red\+hair"))
    expect(view.locator(".footer-text")).to_contain_text("红发，引导系数 3")
    wait_for_rerun(view, lambda: get_number_input(page, "步数").fill("2.5"), "error")
    expect(view.locator(".status")).to_contain_text("步数必须是从 1 到 1000 的整数")
    upload = {"name": "a.png", "mimeType": "image/png", "buffer": b"not an image"}
    page.locator("#tab-noising [type=file]").set_input_files(upload)
    expect(view.locator(".message")).to_contain_text("a.png 不是图像")
    with page.expect_download() as download:
        view.get_by_role("button", name="PNG").click()
    assert Record.read(download.value.path()).look.lang == "zh"


@pytest.mark.parametrize("page", ["zh-CN"], indirect=True)
def test_languages_share_cached_results_and_links_preserve_language(page, browser, server):
    query = "?tab=compare&seed=8341&ddpm_steps=7&ddim_steps=5"
    view = open_page(page, query)
    expect(view).to_contain_text("7 步、7 NFE")
    with browser.new_context(locale="en-GB", base_url=server.url) as context:
        english_page = context.new_page()
        expect(open_page(english_page, query)).to_contain_text(
            re.compile(r"7 NFE · \S+ s \(cached\)")
        )
        wait_for_rerun(view, lambda: get_number_input(page, "DDPM 步数").fill("6"))
        expect(page).to_have_url(re.compile("ddpm_steps=6"))
        expect(open_page(english_page, f"?{page.url.partition('?')[2]}")).to_contain_text(
            "6 步、6 NFE"
        )

    page.get_by_role("button", name="English").click()
    expect(view).to_contain_text("6 steps, 6 NFE")
    expect(page.get_by_role("button", name="English")).to_be_hidden()
    expect(open_page(page, f"{query}&v=2")).to_contain_text("7 steps, 7 NFE")
