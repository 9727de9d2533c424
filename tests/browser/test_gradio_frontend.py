"""The parts of Gradio's markup and frontend behavior on which the page depends."""

import re

from playwright.sync_api import expect

from ddim_demo.figures.style import COLORS
from ddim_demo.web.static import read_static_asset
from tests.support.browser import QUICK_QUERY, get_number_input, open_page, wait_for_rerun
from tests.support.css import parse_selectors

ELEMENTS_JS = "[...document.querySelectorAll('.stage img, input')]"
# One synchronous call, since presentation mode hides the header and so closes its open menu.
FILTER_UNMATCHED_JS = """(selectors) => {
  document.body.dataset.presenting = "viewer-only";
  return selectors.filter((selector) => !document.querySelector(selector));
}"""


def test_each_selector_in_gradio_css_matches_an_element(page):
    css = re.sub(r":not\(:focus-within\)|:hover|::[\w-]+", "", read_static_asset("gradio.css"))
    unmatched_selectors = parse_selectors(css)
    assert len(unmatched_selectors) > 20
    for query, tab in (("?tab=sweep&steps=2&label=glasses", "sweep"), ("?tab=noising", "noising")):
        open_page(page, query, tab)
        page.get_by_label("Model", exact=True).click()
        page.wait_for_selector("[role=option]")
        unmatched_selectors = page.evaluate(FILTER_UNMATCHED_JS, list(unmatched_selectors))
    assert not unmatched_selectors


def test_run_preserves_dom_elements_and_bypasses_gradio_validation(page):
    viewer = open_page(page, QUICK_QUERY)
    page.evaluate(f"for (const element of {ELEMENTS_JS}) element.isOriginal = true")
    count_script = f"{ELEMENTS_JS}.filter((element) => element.isOriginal).length"
    initial_count = page.evaluate(count_script)
    wait_for_rerun(viewer, lambda: get_number_input(page, "DDIM steps").fill("9"))
    assert page.evaluate(count_script) == initial_count > 4
    wait_for_rerun(viewer, lambda: get_number_input(page, "DDIM steps").fill("5000"), "error")
    assert "DDIM steps must be" in viewer.locator(".status").inner_text()
    expect(viewer.locator(".status")).to_have_css("color", "rgb(179, 38, 30)")


def test_gradio_dark_theme_selects_dark_colors(page):
    open_page(page, f"{QUICK_QUERY}&__theme=dark")
    script = "getComputedStyle(document.querySelector('.viewer')).getPropertyValue('--ddim')"
    assert page.evaluate(script) in (COLORS["ddim"][1], "rgb(98, 189, 240)")
