"""Links, reloads and history navigation."""

import re
from urllib.parse import urlparse

import numpy as np
import pytest
from playwright.sync_api import expect

from ddim_demo.tabs import Edit
from tests.support.browser import (
    ORIGINAL_ALT_TEXT,
    QUICK_QUERY,
    get_number_input,
    get_url_setting,
    get_viewer,
    open_page,
    read_pixels,
    select_option,
    wait_for_rerun,
)
from tests.support.helpers import extract_tiles, wait_until
from tests.support.images import QUADRANT_COLORS, UPRIGHT_IMAGE
from tests.support.paths import FORMAT_1_FIGURES


def test_link_restores_result(page):
    viewer = open_page(page, QUICK_QUERY)
    page.get_by_role("button", name="More").click()
    wait_for_rerun(viewer, lambda: page.get_by_label("Step-noise seed").fill("99"))
    expected = read_pixels(viewer.locator(".stage img").first)
    viewer.get_by_role("button", name="Link").click()
    page.wait_for_url("**noise_seed=99*")
    assert "v=4" in page.url
    viewer = open_page(page, f"?{urlparse(page.url).query}")
    assert np.array_equal(read_pixels(viewer.locator(".stage img").first), expected)
    viewer = open_page(
        page, "?v=1&tab=step&model=cartoon-64&t=300&s=-1&eta=1&seed=2&picture=shape%3Aheart", "step"
    )
    expect(viewer).to_contain_text("1.000 · x")


def test_version_1_link_reproduces_inversion(page):
    viewer = open_page(page, "?v=1&tab=invert&picture=sample:3&steps=8&refine=3", "invert")
    expect(viewer.locator(".footer-text")).to_contain_text("cartoon-64")
    actual = read_pixels(viewer.get_by_alt_text("DDIM inversion, x_T"))
    expected = extract_tiles(FORMAT_1_FIGURES / "invert-refined.png")[1][::4, ::4]
    assert np.abs(actual - expected).mean() < 2
    page.wait_for_url("**v=4*spacing=trailing*add_noise=false*")


def test_version_1_link_reproduces_comparison(page):
    viewer = open_page(
        page,
        "?v=1&tab=compare&model=cartoon-64&seed=5&ddpm_steps=12&ddim_steps=7&eta=0.35"
        "&spacing=quadratic&variance=large&noise_seed=9&frames=3&clip=true&show_eps=true",
    )
    images = viewer.locator(".below-player figure img").all()
    expected_tiles = [tile[::4, ::4] for tile in extract_tiles(FORMAT_1_FIGURES / "compare.png")]
    assert len(images) == len(expected_tiles) == 16
    for image, expected in zip(images, expected_tiles, strict=True):
        # The page uses a reduced-precision backend, whose error is largest in ε̂ at t = 0.
        tolerance = 8 if image.get_attribute("alt") == "ε̂, t = 0" else 2
        assert np.abs(read_pixels(image) - expected).mean() < tolerance


@pytest.mark.parametrize(
    ("query", "expected_message"),
    [
        ("tab=compare&eta=<img src=x>", "η must be a number in [0, 1], got '<img src=x>'"),
        ("tab=invert&model=someone/model", "The model must be one of faces-64"),
    ],
)
def test_invalid_link_shows_warning(page, query, expected_message):
    page.goto(f"/?{query}")
    expect(page.get_by_role("alert")).to_contain_text(expected_message)


def test_link_warning_names_invalid_value_and_is_dismissed_by_input(page):
    viewer = open_page(page, "?seed=abc&amp;ddpm_steps=4&amp;ddim_steps=3")
    expect(page.get_by_role("alert")).to_contain_text("got 'abc'")
    expect(viewer.locator(".stage h2")).to_contain_text(["4 NFE", "3 NFE"])
    get_number_input(page, "η").fill("1")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_reload_restores_tab_settings_and_upload(page, tmp_path):
    open_page(page, f"{QUICK_QUERY}&__theme=dark")
    page.get_by_role("tab", name="Invert").click()
    viewer = get_viewer(page, "invert")
    expect(viewer).to_have_attribute("data-state", "done")
    UPRIGHT_IMAGE.save(tmp_path / "image.png")
    wait_for_rerun(
        viewer,
        lambda: page.locator("#tab-invert [type=file]").set_input_files(tmp_path / "image.png"),
    )
    wait_for_rerun(viewer, lambda: get_number_input(page, "Steps").fill("3"))
    page.wait_for_url("**&steps=3&*")
    assert "upload" not in page.url and "__theme=dark" in page.url
    for _ in range(3):
        page.reload()
        expect(viewer.locator(".stage h2").first).to_contain_text(
            "inversion 6 NFE, reconstruction 3 NFE"
        )
        page.wait_for_timeout(300)  # The URL update is debounced.
    assert np.array_equal(
        read_pixels(viewer.get_by_alt_text(ORIGINAL_ALT_TEXT))[16::32, 16::32],
        QUADRANT_COLORS,
    )


def test_back_navigation_restores_previous_tab_and_settings(page):
    viewer = open_page(page, QUICK_QUERY)
    wait_for_rerun(viewer, lambda: get_number_input(page, "η").fill("0.25"))
    page.wait_for_url("**eta=0.25*")
    page.get_by_role("tab", name="2-D paths").click()
    page.wait_for_url("**tab=paths*")
    expect(get_viewer(page, "paths")).to_have_attribute("data-state", "done")
    page.go_back()
    expect(viewer.locator(".stage h2").last).to_contain_text(re.compile(r"η = 0.25 .*\b10 NFE"))
    expect(viewer).to_be_visible()


def test_strokes_and_uploads_of_other_tabs_survive_back_reload_and_language_switch(page, tmp_path):
    open_page(page, "?tab=paths&ddpm_steps=5&ddim_steps=5", "paths")
    page.wait_for_url("**v=4*")
    page.get_by_role("tab", name="Edit").click()
    viewer = get_viewer(page, "edit")
    expect(viewer).to_have_attribute("data-state", "done")
    UPRIGHT_IMAGE.save(tmp_path / "image.png")
    file_input = page.locator("#edit-picture [type=file]")
    wait_for_rerun(viewer, lambda: file_input.set_input_files(tmp_path / "image.png"))
    canvas = viewer.locator(".stage img").first
    wait_for_rerun(viewer, canvas.click)
    page.wait_for_url("**tab=edit*strokes=000000*")
    wait_until(lambda: not read_pixels(canvas)[32, 32].any())  # The URL changes before the result.
    expected = read_pixels(canvas)
    assert np.array_equal(expected[16::32, 16::32], QUADRANT_COLORS)

    def open_tab(command):
        page.locator(f"[role=tab][data-tab-id={command}]").click()
        expect(get_viewer(page, command)).to_have_attribute("data-state", "done")
        page.wait_for_url(f"**tab={command}*")

    for navigate in (page.go_back, page.reload, page.locator(".language[lang=zh]").click):
        with page.expect_event("load"):
            navigate()
        expect(get_viewer(page, "paths")).to_have_attribute("data-state", "done")
        open_tab("edit")
        assert np.array_equal(read_pixels(canvas), expected)
        open_tab("paths")
        assert get_url_setting(page, "ddim_steps") == "5"

    # A link opens without the saved tabs.
    open_page(page, "?tab=edit&picture=shape:heart", "edit")
    page.wait_for_url("**picture=shape%3Aheart&strokes=sunglasses*")


def test_saved_timestep_is_reset_if_the_model_has_another_schedule_length(page):
    open_page(page, "?tab=edit&picture=shape:heart&strokes=beard&level=30&model=faces-64", "edit")
    page.wait_for_url("**v=4*level=30&*")
    page.get_by_role("tab", name="2-D paths").click()
    page.wait_for_url("**tab=paths*")
    select_option(page, "Model", "short")
    page.wait_for_url("**model=short*")
    expect(get_viewer(page, "paths")).to_have_attribute("data-state", "done")
    page.reload()
    expect(get_viewer(page, "paths")).to_have_attribute("data-state", "done")
    page.get_by_role("tab", name="Edit").click()
    expect(get_viewer(page, "edit")).to_have_attribute("data-state", "done")
    page.wait_for_url("**tab=edit*strokes=beard*")
    assert get_url_setting(page, "level") == str(Edit.get_specs(T=40)["level"].default) != "30"
