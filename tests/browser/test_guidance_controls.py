"""Browser tests of the model, class and guidance scale controls."""

import io

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import (
    QUICK_QUERY,
    open_page,
    read_pixels,
    select_option,
    to_viewport_position,
    wait_for_rerun,
)


def test_class_control_is_shown_only_for_conditional_models_and_stored_in_url(page):
    viewer = open_page(page, f"{QUICK_QUERY}&model=cartoon-64")
    label, scale = page.get_by_label("Class", exact=True), page.get_by_label("Guidance scale")
    expect(label).to_be_hidden()
    select_option(page, "Model", "pets")
    expect(label).to_have_value("Unconditional")
    expect(viewer.locator(".footer-text")).to_contain_text("pets")
    expect(scale).to_be_hidden()
    select_option(page, "Class", "<b>dog</b> & 狗")
    expect(viewer.locator(".stage h2").last).to_contain_text("20 NFE")
    wait_for_rerun(viewer, lambda: scale.fill("1.5"))
    expect(viewer.locator(".footer-text")).to_contain_text("<b>dog</b> & 狗, guidance scale 1.5")
    expected_pixels = read_pixels(viewer.locator(".stage img").nth(2))
    page.wait_for_url("**scale=1.5*")
    viewer = open_page(page, "?" + page.url.partition("?")[2])
    expect(scale).to_have_value("1.5")
    assert np.array_equal(read_pixels(viewer.locator(".stage img").nth(2)), expected_pixels)

    select_option(page, "Model", "digits")
    expect(viewer.locator(".footer-text")).to_contain_text("0, unguided")
    expect(scale).to_be_hidden()
    select_option(page, "Model", "cartoon-64")
    expect(label).to_be_hidden()
    page.wait_for_url(lambda url: "cartoon-64" in url and "label" not in url)


def test_header_controls_have_captions_and_fit_on_one_line(page):
    open_page(page, f"{QUICK_QUERY}&model=pets&label=cat")
    for caption in ("Model", "Class", "Guidance scale"):
        assert (
            page.locator("#masthead").get_by_text(caption, exact=True).bounding_box()["width"] > 20
        )
    assert page.locator("#masthead").bounding_box()["height"] < 45


def test_click_anywhere_in_menu_box_opens_menu(page):
    open_page(page, QUICK_QUERY)
    menu_box = page.locator("#masthead .wrap-inner").first
    for x_fraction, y_fraction in ((0.02, 0.5), (0.5, 0.1), (0.93, 0.5), (0.98, 0.85)):
        page.mouse.click(**to_viewport_position(menu_box, x_fraction, y_fraction))
        expect(page.get_by_role("option", name="cartoon-64")).to_be_visible(timeout=10_000)
        page.locator("#masthead h1").click()
        expect(page.get_by_role("option")).to_have_count(0)


def test_option_selected_by_arrow_key_is_highlighted(page):
    open_page(page, QUICK_QUERY)
    page.get_by_role("button", name="More").click()  # Makes the page taller than the window.
    page.get_by_label("Model", exact=True).click()
    page.keyboard.press("ArrowDown")
    page.wait_for_timeout(500)
    assert page.evaluate("scrollY") == 0
    gray_levels = []
    for name in ("cartoon-64", "short"):
        png = page.get_by_role("option", name=name).screenshot(animations="disabled")
        gray_levels.append(np.median(Image.open(io.BytesIO(png)).convert("L")))
    assert abs(gray_levels[0] - gray_levels[1]) > 100


def test_empty_guidance_scale_shows_the_value_in_use(page):
    viewer = open_page(page, f"{QUICK_QUERY}&model=pets&label=cat&scale=1.5")
    scale = page.get_by_label("Guidance scale")
    wait_for_rerun(viewer, lambda: scale.fill(""))
    expect(viewer.locator(".footer-text")).to_contain_text("scale 3")
    expect(page.locator("#masthead :placeholder-shown")).to_have_attribute(
        "placeholder", "default 3"
    )
