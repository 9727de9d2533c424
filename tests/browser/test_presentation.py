"""Presentation mode, and the layout at projector and phone sizes."""

import re

import pytest
from playwright.sync_api import expect

from ddim_demo.tabs import TABS
from tests.support.browser import (
    QUICK_QUERY,
    get_number_input,
    open_page,
)

PROJECTOR_SIZES = ({"width": 1920, "height": 1080}, {"width": 1280, "height": 720})
PHONE_SIZE = {"width": 390, "height": 844}
INVERT_WITH_ALL_PANELS = "invert&steps=2&methods=true&curve=true&edit=left"
# Each tab at its defaults on the fast model, and the settings that add the most panels.
TAB_QUERIES = [
    *(f"{command}&model=short" for command in TABS),
    f"{INVERT_WITH_ALL_PANELS}&model=short",
    "interpolate&model=short&steps=2&frames=24&ddpm=true",
    "quality&calls=1",
]
MAX_KEY_PRESS_COUNT = 200
CONTENT_SELECTOR = ".tab-text p, .viewer :is(.panel-rows section, .stage, .commentary)"
# Returns the indices of the content elements that are displayed, and of those that the window
# contains completely below the title.
MEASURE_CONTENT_SCRIPT = """(selector) => {
  const elements = [...document.querySelectorAll(selector)];
  const title = [...document.querySelectorAll(".viewer .title")].find((node) => node.offsetHeight);
  const minTop = title?.getBoundingClientRect().bottom ?? 0;
  const isInWindow = (element) => {
    const { left, top, right, bottom } = element.getBoundingClientRect();
    return left >= 0 && top >= minTop - 1 && right <= innerWidth && bottom <= innerHeight;
  };
  const displayed = [...elements.keys()].filter((index) => elements[index].offsetHeight);
  return {
    displayed,
    inWindow: displayed.filter((index) => isInWindow(elements[index])),
    overflow: document.documentElement.scrollHeight - innerHeight,
    clippedEquationCount: [...document.querySelectorAll(".katex-display")].filter(
      (equation) => equation.scrollWidth > equation.clientWidth + 2
    ).length,
  };
}"""
WAIT_FOR_LAYOUT_SCRIPT = """async () => {
  for (let frame = 0; frame < 3; frame++) await new Promise(requestAnimationFrame);
}"""
MEASURE_LAYOUT_SCRIPT = """() => {
  const findVisible = (selector) =>
    [...document.querySelectorAll(selector)].filter((element) => element.offsetParent);
  const getRightEdge = (element) => element.getBoundingClientRect().right;
  const getFontSize = (element) => parseFloat(getComputedStyle(element).fontSize);
  const hasText = (element) => [...element.childNodes].some((node) => node.data?.trim());
  const textElements = findVisible(".tab-view :not(sub, style)").filter(hasText);
  const targets = findVisible(".tab-view :is(button, input:not([type=checkbox]))");
  return {
    minFontSize: Math.min(...textElements.map(getFontSize)),
    minTargetHeight: Math.min(...targets.map((element) => element.offsetHeight)),
    maxFormulaEdge: Math.max(0, ...findVisible(".tab-text .katex-html > *").map(getRightEdge)),
  };
}"""


def measure_content(page):
    page.evaluate(WAIT_FOR_LAYOUT_SCRIPT)
    return page.evaluate(MEASURE_CONTENT_SCRIPT, CONTENT_SELECTOR)


def press_until_all_content_is_seen(page, unseen_indices):
    """Press PageDown until each content element was in the window. Return each press's layout."""
    layouts = []
    while unseen_indices:
        assert len(layouts) < MAX_KEY_PRESS_COUNT, f"Unreachable elements: {unseen_indices}"
        if layouts:
            page.keyboard.press("PageDown")
        layouts.append(measure_content(page))
        unseen_indices = unseen_indices - set(layouts[-1]["inWindow"])
    return layouts


@pytest.mark.parametrize("query", TAB_QUERIES)
def test_page_down_shows_all_content_without_overflow(page, query):
    viewer = open_page(page, f"?tab={query}", query.partition("&")[0])
    expected_indices = measure_content(page)["displayed"]
    assert len(expected_indices) >= 2
    for size in PROJECTOR_SIZES:
        page.set_viewport_size(size)
        viewer.get_by_role("button", name="Present").click()
        page.wait_for_function("document.fullscreenElement")
        for layout in press_until_all_content_is_seen(page, set(expected_indices)):
            assert layout["overflow"] <= 0 and layout["inWindow"] == layout["displayed"], size
            assert not layout["clippedEquationCount"], size
        viewer.get_by_role("button", name="Exit").click()
        page.wait_for_function("!document.fullscreenElement")
        assert measure_content(page)["displayed"] == expected_indices


def test_page_keys_traverse_keyframes_and_pages_in_both_directions(page):
    viewer = open_page(page, f"?tab={INVERT_WITH_ALL_PANELS}&model=short", "invert")
    viewer.get_by_role("button", name="Present").click()
    page_button, scrubber = viewer.locator(".next-page"), viewer.locator(".scrubber")
    page_count = int(page_button.inner_text().split("/")[1])
    last_index = int(scrubber.get_attribute("max"))
    assert page_count > 1 and last_index > 0

    def press_and_get_state(key):
        page.keyboard.press(key)
        keyframe_index = int(scrubber.input_value()) if scrubber.is_visible() else None
        return int(page_button.inner_text().split("/")[0]), keyframe_index

    for _ in range(page_count + last_index):
        first_state = press_and_get_state("PageUp")
    states = [first_state]
    states += [press_and_get_state("PageDown") for _ in range(page_count + last_index - 1)]
    assert [index for _, index in states if index is not None] == [*range(last_index + 1)]
    assert [*dict.fromkeys(number for number, _ in states)] == [*range(1, page_count + 1)]
    assert [press_and_get_state("PageUp") for _ in states[1:]] == states[-2::-1]
    page_button.click()
    expect(page_button).to_have_text(f"2 / {page_count}")


def test_page_is_refitted_when_advanced_settings_open(page):
    viewer = open_page(page, "?tab=compare&model=short")
    viewer.get_by_role("button", name="Present").click()
    viewer.get_by_role("button", name="Controls").click()
    initial_top = viewer.bounding_box()["y"]
    page.get_by_role("button", name="More").click()
    assert measure_content(page)["overflow"] <= 0
    assert viewer.bounding_box()["y"] > initial_top + 40


def test_page_down_scrolls_content_that_fits_at_no_scale(page):
    page.set_viewport_size({"width": 800, "height": 600})
    viewer = open_page(page, "?tab=sweep&model=short", "sweep")
    viewer.get_by_role("button", name="Present").click()
    assert measure_content(page)["overflow"] > 0
    page.keyboard.press("PageDown")
    assert page.evaluate("scrollY") > 0


def test_page_keys_do_not_change_focused_slider_on_tab_without_player(page):
    viewer = open_page(page, "?tab=markov&model=short", "markov")
    expect(viewer.locator(".player")).to_be_hidden()
    slider = page.locator("#markov-eta input[type=range]")
    slider.press("PageUp")  # Outside presentation mode, the key does change the value.
    initial_value = slider.input_value()
    assert 0 < float(initial_value) < 1
    viewer.get_by_role("button", name="Present").click()
    viewer.get_by_role("button", name="Controls").click()
    for key in ("PageDown", "PageUp"):
        slider.press(key)
        assert slider.input_value() == initial_value


@pytest.mark.parametrize("language", ["en", "zh"])
def test_play_button_icon_changes_during_playback(page, language):
    query = f"?tab=interpolate&model=short&steps=2&lang={language}"
    button = open_page(page, query, "interpolate").locator(".play")
    script = "(button) => [button.ariaLabel, getComputedStyle(button, '::before').clipPath]"
    initial_name, initial_icon = button.evaluate(script)
    button.click()
    name, icon = button.evaluate(script)
    assert name != initial_name and icon != initial_icon


@pytest.mark.parametrize("query", TAB_QUERIES)
def test_phone_layout_shows_every_image_at_legible_size(page, query):
    viewer = open_page(page, f"?tab={query}", query.partition("&")[0])
    images = viewer.locator("figure img, canvas")
    image_count = images.count()
    page.set_viewport_size(PHONE_SIZE)
    page.evaluate(WAIT_FOR_LAYOUT_SCRIPT)
    boxes = images.evaluate_all("(images) => images.map((image) => image.getBoundingClientRect())")
    assert len(boxes) == image_count > 0
    assert min(box["width"] for box in boxes) >= 52
    assert all(box["left"] >= 0 and box["right"] <= PHONE_SIZE["width"] for box in boxes)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_SIZE["width"]


def test_wrapped_strip_keeps_each_image_at_its_label_and_header(page):
    viewer = open_page(page, "?tab=interpolate&model=short&steps=2", "interpolate")
    script = """(images) => images.map((image) => {
      const { left, right, top, bottom } = image.getBoundingClientRect();
      const findText = (selector, isAligned) => [...image.closest(".tiles").children]
        .filter((cell) => cell.matches(selector))
        .find((cell) => isAligned(cell.getBoundingClientRect())).innerText;
      const label = findText(".row-label", (box) => box.top < bottom && box.bottom > top);
      const header = findText(".header", (box) => box.left < right && box.right > left);
      return [label, header, image.src];
    }).sort()"""
    images = viewer.locator(".below-player figure img")
    expected_cells = images.evaluate_all(script)
    page.set_viewport_size(PHONE_SIZE)
    expect(viewer.locator(".below-player .tiles")).to_have_count(2)
    assert images.evaluate_all(script) == expected_cells


def test_presentation_mode_hides_controls_and_page_keys_seek(page):
    viewer = open_page(page, QUICK_QUERY)
    image = viewer.locator(".stage img").first
    font_size_script = "(element) => parseFloat(getComputedStyle(element).fontSize)"
    initial_font_size = viewer.locator(".keyframe-label").evaluate(font_size_script)
    viewer.get_by_role("button", name="Present").click()
    expect(get_number_input(page, "η")).to_have_count(0)
    expect(page.get_by_role("tab", name="Invert")).to_be_hidden()
    page.wait_for_function("document.fullscreenElement")
    assert viewer.locator(".keyframe-label").evaluate(font_size_script) > 1.3 * initial_font_size
    assert image.bounding_box()["height"] > 250
    for key, t in (("PageDown", 999), ("PageDown", 949), ("PageUp", 999)):
        page.keyboard.press(key)
        expect(viewer.locator(".keyframe-label")).to_contain_text(f"t = {t}")
    viewer.get_by_role("button", name="Controls").click()
    expect(get_number_input(page, "η")).to_be_visible()
    viewer.get_by_role("button", name="Exit").click()
    expect(viewer.get_by_role("button", name="Present")).to_be_visible()


def test_presentation_mode_fits_1024_by_768(page):
    page.set_viewport_size({"width": 1024, "height": 768})
    viewer = open_page(page, "?tab=quality&calls=1", "quality")
    viewer.get_by_role("button", name="Present").click()
    expect(viewer.locator(".title")).to_be_visible()
    boxes = [section.bounding_box() for section in viewer.locator("section").all()]
    assert all(0 <= box["x"] <= 1024 - box["width"] for box in boxes)


@pytest.mark.parametrize(
    "query", [QUICK_QUERY, "?tab=edit", "?tab=puzzles&steps=2", "?tab=markov&steps=2"]
)
def test_layout_fits_narrow_windows_with_accessible_sizes(page, query):
    open_page(page, query, re.search(r"tab=(\w+)", query)[1])
    for width in (1024, 900, 360):
        page.set_viewport_size({"width": width, "height": 768})
        page.wait_for_function(
            "(width) => document.documentElement.scrollWidth == width", arg=width
        )
        layout = page.evaluate(MEASURE_LAYOUT_SCRIPT)
        assert layout["maxFormulaEdge"] <= width
    assert layout["minFontSize"] >= 12 and layout["minTargetHeight"] >= 32
    assert page.locator("#masthead h1").bounding_box()["height"] < 40
