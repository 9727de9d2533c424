"""Layout, footer and export options of static figures."""

import io
from itertools import combinations
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.text import Text
from PIL import Image

import ddim_demo as dd
from ddim_demo.figures.export_options import ExportOptions
from ddim_demo.figures.record import Record
from ddim_demo.figures.style import SUBSCRIPT
from ddim_demo.tabs import TABS
from ddim_demo.utils.i18n import LANGUAGES
from tests.support.helpers import extract_tiles, run_command, run_python

SLIDE_WIDTH_POINTS = 13.3 * 72
MIN_FILLED_FRACTION = 0.62
# Four image grids, two plots and the finding do not fit on one slide at 14 points.
MIN_FONT_SIZES = {"quality": 12}
FEW_STEPS = {"ddpm_steps": 10, "ddim_steps": 5}


class RenderedSlide(NamedTuple):
    image: Image.Image
    texts: list[str]
    min_font_size: float  # In points, at a width of SLIDE_WIDTH_POINTS.


@pytest.fixture
def render_slide(monkeypatch):
    """Return a function that renders a figure, and asserts that no text overlaps or is clipped."""
    drawn_texts, original_draw = [], Text.draw

    def draw_and_record(artist, renderer):
        original_draw(artist, renderer)
        # A subscript is a separate artist, which is smaller and may overlap the preceding symbol.
        is_subscript = SUBSCRIPT.fullmatch(f"x_{artist.get_text()}", 1)
        is_tick_label = artist.get_parse_math()
        if artist.get_text() and artist.get_visible() and (is_tick_label or not is_subscript):
            font_size = artist.get_size() * SLIDE_WIDTH_POINTS / 72 / artist.figure.get_figwidth()
            drawn_texts.append((artist.get_text(), artist.get_window_extent(renderer), font_size))

    def render_and_check(figure):
        drawn_texts.clear()
        image = Image.open(io.BytesIO(figure.to_bytes("png")))
        for text, box, _ in drawn_texts:
            assert box.x0 >= 0 and box.x1 <= image.width, text
            assert box.y0 >= 0 and box.y1 <= image.height, text
        for (text_a, box_a, _), (text_b, box_b, _) in combinations(drawn_texts, 2):
            assert not box_a.shrunk(1, 0.8).overlaps(box_b.shrunk(1, 0.8)), (text_a, text_b)
        assert image.width * 9 == image.height * 16
        texts, _, font_sizes = zip(*drawn_texts, strict=True)
        return RenderedSlide(image, list(texts), min(font_sizes))

    monkeypatch.setattr(Text, "draw", draw_and_record)
    return render_and_check


def measure_filled_fraction(image):
    """Return the fraction of a light slide that is within the horizontal extent of its content.

    The slide is divided into 18 horizontal bands. Each counts from its leftmost to its rightmost
    non-white pixel, so an empty band counts as 0. The bands of the title and footer are omitted.
    """
    bands = np.array_split(np.array(image.convert("L")) < 200, 18)[1:-1]
    content_columns = [np.flatnonzero(band.any(0)) for band in bands]
    return np.mean([np.ptp(x) if len(x) else 0 for x in content_columns]) / image.width


@pytest.mark.parametrize("tab", TABS)
@pytest.mark.slow
def test_default_figure_fills_slide_with_legible_font_size(faces, render_slide, tab):
    figure = dd.figure(tab, faces)
    for language in LANGUAGES:
        image, _, min_font_size = render_slide(figure.with_options(ExportOptions(lang=language)))
        assert min_font_size >= MIN_FONT_SIZES.get(tab, 14) and image.width >= 1400
        assert measure_filled_fraction(image) > MIN_FILLED_FRACTION


@pytest.mark.parametrize("sampler_count", range(1, 7))
@pytest.mark.slow
def test_sampler_comparison_fills_slide(tiny, render_slide, sampler_count):
    samplers = {f"DDIM {index}": dd.DDIM(8 + index) for index in range(sampler_count)}
    image, _, min_font_size = render_slide(dd.compare(tiny, samplers))
    assert measure_filled_fraction(image) > MIN_FILLED_FRACTION
    assert min_font_size >= (14 if sampler_count <= 3 else 10)


@pytest.mark.parametrize(
    "settings", [{}, {"frames": 3}, {"frames": 14}, {"ddpm": True}, {"picture_a": "shape:heart"}]
)
def test_interpolate_fills_slide(tiny, render_slide, settings):
    image, _, min_font_size = render_slide(dd.figure("interpolate", tiny, steps=1, **settings))
    assert measure_filled_fraction(image) > MIN_FILLED_FRACTION and min_font_size >= 14


def test_comparison_headings_show_steps_and_nfe(tiny):
    figure = dd.compare(tiny, {"DDIM": dd.DDIM(120), "Heun": dd.Heun(3)})
    subtitles = [panel.heading.subtitle for panel in figure.scene.keyframes[-1].panels]
    assert subtitles == ["120 steps, 120 NFE", "3 steps, 5 NFE"]


@pytest.mark.parametrize(
    ("tab", "settings"),
    [
        ("sweep", {"steps": "2,4,8"}),
        ("sweep", {"steps": "1,2,3,7,11,12,13,14"}),
        ("compare", FEW_STEPS | {"frames": 16, "show_eps": True}),
        ("invert", {"steps": 2, "methods": True, "edit": "top", "picture": "shape:heart"}),
        ("markov", {"steps": 6}),
        ("beyond", {"steps": 2}),
    ],
)
def test_text_does_not_overlap_or_clip_with_non_default_settings(tiny, render_slide, tab, settings):
    assert render_slide(dd.figure(tab, tiny, **settings)).min_font_size >= 9


@pytest.mark.slow
def test_wide_grid_wraps_and_preserves_tile_order(tiny, render_slide, tmp_path):
    figure = dd.figure("interpolate", tiny, frames=24, steps=1)
    assert render_slide(figure).texts.count("Slerp") > 1
    figure.save(tmp_path / "a.png")
    tiles = [tile[::16, ::16].tobytes() for tile in extract_tiles(tmp_path / "a.png")]
    images = [np.array(dd.to_image(x), int).tobytes() for x in figure.results["slerp"].output]
    tile_indices = [tiles.index(image) for image in images]
    assert len(tiles) == 72 and tile_indices[:-1] == sorted(tile_indices[:-1])


def test_footer_lists_non_default_settings(tiny):
    settings = {"variance": "large", "spacing": "leading", "clip": True}
    assert dd.figure("compare", tiny, **FEW_STEPS, **settings).footer == (
        "Model: tiny · Seed 3 · DDPM steps = 10 · DDIM steps = 5 · Spacing: leading · "
        "DDPM variance: large · Clip x̂₀"
    )
    footer = dd.figure("interpolate", tiny, steps=1, picture_a="shape:heart").footer
    assert "From seed" not in footer and "To seed 4" in footer and "Spacing: quadratic" in footer


def test_export_options_are_applied_and_reproduced_by_redo(tiny, tiny_directory, tmp_path):
    flags = ["--model", tiny_directory, "--precision=float32", "--ddpm-steps=10", "--ddim-steps=5"]
    export_flags = ["--moment=410", "--panel=2", "--title=$5 or $6", "--dark"]
    run_command("compare", *flags, *export_flags, "--out", tmp_path / "a.png")
    run_command("redo", tmp_path / "a.png", *flags[:2], "--out", tmp_path / "b.png")
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()
    assert Record.read(tmp_path / "a.png").look.moment == 410
    assert max(Image.open(tmp_path / "a.png").getpixel((0, 0))[:3]) < 40

    run_command("redo", tmp_path / "a.png", *flags[:2], "--out", tmp_path / "a.svg")
    svg = ElementTree.parse(tmp_path / "a.svg")
    texts = ["".join(text.itertext()) for text in svg.findall(".//{*}text")]
    assert {"$5 or $6", "DDIM, η = 0"} <= set(texts) and "DDPM" not in texts

    dd.figure("compare", tiny, **FEW_STEPS).save(tmp_path / "c.png", moment=410, panel=2, title="")
    step = next(step for step in dd.sample(tiny, dd.noise(tiny, [3]), dd.DDIM(5)) if step.t == 399)
    for tile, expected in zip(
        extract_tiles(tmp_path / "c.png"), (step.x_t, step.x0_hat), strict=True
    ):
        assert np.array_equal(tile[::16, ::16], dd.to_image(expected))


@pytest.mark.parametrize(
    ("tab", "options", "message"),
    [
        ("paths", {"panel": 3}, r"panel must be an integer in \[1, 2\], got 3"),
        ("paths", {"panel": 0}, "panel must be a positive integer"),
        ("paths", {"moment": "soon"}, "moment must be a number"),
        ("paths", {"title": "two\nlines"}, "title must be one line"),
        ("paths", {"theme": "dark"}, "no option 'theme'"),
        ("step", {"moment": 5}, "no player"),
    ],
)
def test_invalid_export_option_is_named_in_error(tiny, tmp_path, tab, options, message):
    with pytest.raises(ValueError, match=message):
        dd.figure(tab, tiny).save(tmp_path / "a.png", **options)
    assert not list(tmp_path.iterdir())


FONT_REGISTRATION_SCRIPT = """
from matplotlib.font_manager import fontManager
from ddim_demo.figures.fonts import FAMILY
from ddim_demo.figures.static.text import measure_text_width
for text in ("image", "图像"):
    measure_text_width(text, bold=False, literal=False)
    print(FAMILY in fontManager.get_font_names())
"""


@pytest.mark.slow
def test_bundled_font_is_registered_only_when_text_requires_it():
    process = run_python(FONT_REGISTRATION_SCRIPT)
    assert process.stdout.split() == ["False", "True"], process.stderr
