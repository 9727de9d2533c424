"""Typeset equations and symbol definitions in exports."""

import io
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image, ImageSequence

import ddim_demo as dd
from ddim_demo.figures.export import Figure
from ddim_demo.figures.export_options import ExportOptions
from ddim_demo.figures.scene import Equation
from ddim_demo.figures.style import SUBSCRIPT
from ddim_demo.figures.viewer.markdown import render_equations
from ddim_demo.tabs import TABS
from tests.support.commands import get_quick_flags
from tests.support.helpers import run_command

# The two formulas have the same bounding box, so they give the same layout.
SUM, DIFFERENCE = Equation("Identity", r"(x + y)"), Equation("Identity", r"(x - y)")


@pytest.fixture(scope="module")
def export_with_equation(tiny):
    """Return a function that exports one figure with a given equation."""
    figure = dd.compare(tiny, {"DDIM": dd.DDIM(2)})

    def export_figure(equation, format, **options):
        scene = replace(figure.scene, equations=[equation], symbols="u_t: velocity")
        return replace(figure, scene=scene).with_options(ExportOptions(**options)).to_bytes(format)

    return export_figure


def decode_frames(content):
    frames = ImageSequence.Iterator(Image.open(io.BytesIO(content)))
    return [np.array(frame.convert("L"), int) for frame in frames]


def list_svg_texts(content):
    return ["".join(text.itertext()) for text in ElementTree.XML(content).findall(".//{*}text")]


@pytest.mark.parametrize("command", TABS)
@pytest.mark.slow
def test_every_command_exports_equations_and_symbols(
    tiny_directory, tmp_path, monkeypatch, command
):
    scenes, original_to_bytes = [], Figure.to_bytes

    def record_scene(figure, format):
        scenes.append(figure.scene)
        return original_to_bytes(figure, format)

    monkeypatch.setattr(Figure, "to_bytes", record_scene)
    model_flags = ["--model", tiny_directory] if TABS[command].uses_network else []
    run_command(*get_quick_flags(command), *model_flags, "--out", tmp_path / "a.svg")
    (scene,) = scenes
    assert 1 <= len(scene.equations) <= 3 and scene.symbols
    svg_text = "".join(list_svg_texts((tmp_path / "a.svg").read_bytes())).replace(" ", "")
    for equation in scene.equations:
        assert equation.name.replace(" ", "").replace("_", "") in svg_text
    assert "_" not in SUBSCRIPT.sub("", scene.symbols)


@pytest.mark.parametrize("dark", [False, True])
@pytest.mark.parametrize("format", ["png", "gif"])
def test_formula_has_high_contrast_in_every_frame(export_with_equation, format, dark):
    sum_frames, difference_frames = (
        decode_frames(export_with_equation(equation, format, dark=dark))
        for equation in (SUM, DIFFERENCE)
    )
    assert len(sum_frames) == (3 if format == "gif" else 1)
    for sum_frame, difference_frame in zip(sum_frames, difference_frames, strict=True):
        is_different = np.abs(sum_frame - difference_frame) > 100
        assert 0 < is_different.mean() < 0.001


@pytest.mark.parametrize("format", ["pdf", "svg"])
def test_vector_export_depends_on_formula(export_with_equation, format):
    assert export_with_equation(SUM, format) == export_with_equation(SUM, format)
    assert export_with_equation(SUM, format) != export_with_equation(DIFFERENCE, format)


def test_svg_has_equation_name_and_typeset_subscript(export_with_equation):
    texts = list_svg_texts(export_with_equation(SUM, "svg"))
    assert "Identity" in texts
    assert texts[texts.index("u") :][:3] == ["u", "t", ": velocity"]


@pytest.mark.parametrize("format", ["png", "gif"])
def test_panel_export_omits_equations(export_with_equation, format):
    other_equation = Equation("Other", r"\sqrt{z}")
    expected = export_with_equation(other_equation, format, panel=1)
    assert export_with_equation(SUM, format, panel=1) == expected


def test_render_equations_escapes_text_and_typesets_subscripts():
    html = render_equations([Equation("s < t", "s < t")], "ε̂_c: noise; max_abs <b>")
    root = ElementTree.XML(html)
    assert root.findtext("figure/figcaption") == "s < t"
    assert root.find("figure/svg/path").get("d").startswith("M")
    assert [(element.tag, element.text) for element in root.find("p")] == [("sub", "c")]
    assert render_equations([], "") == ""
