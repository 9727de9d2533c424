"""Browser tests of the Edit tab's brush, with mouse and touch input."""

import time

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from ddim_demo.figures.record import Record
from ddim_demo.images.strokes import parse_strokes
from tests.support.browser import (
    get_url_setting,
    open_page,
    read_pixels,
    to_viewport_position,
    wait_for_rerun,
)

EDIT_QUERY = "?tab=edit&picture=shape:heart&strokes=none"
MOVE_POINTER_SCRIPT = """(element, positions) => {
  for (const [clientX, clientY] of positions) {
    const options = { clientX, clientY, pointerId, bubbles: true };
    element.dispatchEvent(new PointerEvent("pointermove", options));
  }
}"""


def dispatch_touch_event(cdp_session, event_type, *points):
    cdp_session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})


def test_mouse_stroke_supports_undo_clear_export_and_reload(page):
    viewer = open_page(page, EDIT_QUERY, "edit")
    canvas, result = viewer.locator(".stage img").first, viewer.locator(".stage img").nth(1)
    original = read_pixels(canvas)
    assert page.evaluate("document.documentElement.scrollHeight") <= 768

    page.get_by_label("Blue").click()
    page.mouse.move(**to_viewport_position(canvas, 0.3, 0.4))
    page.mouse.down()
    page.mouse.move(**to_viewport_position(canvas, 0.7, 0.4), steps=5)
    expect(page.locator(".stroke-preview")).to_be_visible()
    wait_for_rerun(viewer, page.mouse.up)
    expect(page.locator(".stroke-preview")).to_be_hidden()
    expect(page.get_by_label("Blue")).to_have_attribute("aria-pressed", "true")
    edited = read_pixels(result)
    assert read_pixels(canvas)[25, 32].tolist() == [0x3F, 0x7F, 0xD0]
    assert np.array_equal(edited[40:], original[40:]) and (edited[25] != original[25]).any()

    wait_for_rerun(viewer, page.get_by_role("button", name="Clear").click)
    assert np.array_equal(read_pixels(result), original)
    wait_for_rerun(viewer, page.get_by_role("button", name="Undo").click)
    page.wait_for_url("**strokes=3f7fd0-14-30.40*")
    with page.expect_download() as download:
        viewer.get_by_role("button", name="PNG").click()
    assert Record.read(download.value.path()).settings["strokes"] in page.url

    page.reload()
    expect(viewer).to_have_attribute("data-state", "done")
    assert np.array_equal(read_pixels(result), edited)
    wait_for_rerun(viewer, page.get_by_role("button", name="Undo").click)
    assert np.array_equal(read_pixels(result), original)
    wait_for_rerun(viewer, lambda: page.get_by_role("button", name="Beard").press("Enter"))
    assert (read_pixels(result)[56] != original[56]).any()
    expect(page.get_by_role("button", name="Beard")).to_be_focused()


def test_held_touch_draws_without_scrolling_and_result_is_in_view(phone_page):
    page, cdp_session = phone_page, phone_page.context.new_cdp_session(phone_page)
    viewer = open_page(page, EDIT_QUERY, "edit")
    canvas, result = viewer.locator(".stage img").first, viewer.locator(".stage img").nth(1)
    expect(page.get_by_text("Touch and hold to draw")).to_be_visible()
    page.get_by_label("Inpaint", exact=True).tap()
    canvas.evaluate("(image) => image.scrollIntoView({ block: 'end' })")
    expect(result).not_to_be_in_viewport()
    original, initial_scroll_y = read_pixels(canvas), page.evaluate("scrollY")

    dispatch_touch_event(cdp_session, "touchStart", to_viewport_position(canvas, 0.25, 0.8))
    page.wait_for_timeout(400)
    for y_fraction in (0.5, 0.2):
        position = to_viewport_position(canvas, 0.25, y_fraction)
        dispatch_touch_event(cdp_session, "touchMove", position)
    assert page.evaluate("scrollY") == initial_scroll_y
    wait_for_rerun(viewer, lambda: dispatch_touch_event(cdp_session, "touchEnd"))
    changed_coordinates = np.argwhere((read_pixels(result) != original).any(2))
    assert (changed_coordinates >= [7, 10]).all() and (changed_coordinates <= [56, 21]).all()
    assert np.ptp(changed_coordinates[:, 0]) > 30
    for image in (result, canvas):
        expect(image).to_be_in_viewport(ratio=0.99)


def test_swipe_on_image_scrolls_without_drawing(phone_page):
    page, cdp_session = phone_page, phone_page.context.new_cdp_session(phone_page)
    viewer = open_page(page, EDIT_QUERY, "edit")
    canvas = viewer.locator(".stage img").first
    canvas.evaluate("(image) => image.scrollIntoView({ block: 'end' })")
    initial_scroll_y, start = page.evaluate("scrollY"), to_viewport_position(canvas, 0.5, 0.8)
    # Explicit timestamps keep a slow machine from turning the swipe into a hold.
    start_time = time.time()
    for index, event_type in enumerate(["touchStart", *["touchMove"] * 4, "touchEnd"]):
        points = [] if event_type == "touchEnd" else [start | {"y": start["y"] - 30 * index}]
        event = {"type": event_type, "touchPoints": points, "timestamp": start_time + 0.02 * index}
        cdp_session.send("Input.dispatchTouchEvent", event)
    page.wait_for_function("(y) => scrollY > y + 50", arg=initial_scroll_y)
    expect(page.locator(".stroke-preview")).to_be_hidden()
    wait_for_rerun(viewer, lambda: page.locator("#edit-seed input").fill("77"))
    page.wait_for_url("**seed=77*")
    assert get_url_setting(page, "strokes") == "none"


def test_new_image_clears_strokes_and_optional_images(page, tmp_path):
    viewer = open_page(page, "?tab=edit&picture=shape:heart&strokes=beard", "edit")
    canvas, result = viewer.locator(".stage img").first, viewer.locator(".stage img").nth(1)
    for color in ("red", "blue"):
        Image.new("RGB", (64, 64), color).save(tmp_path / f"{color}.png")

    def upload_image(setting, color):
        file_input = page.locator(f"#edit-{setting} [type=file]")
        wait_for_rerun(viewer, lambda: file_input.set_input_files(tmp_path / f"{color}.png"))

    upload_image("painted", "red")
    assert read_pixels(canvas)[2, 2].tolist() == [255, 0, 0]
    upload_image("picture", "blue")
    assert all((read_pixels(image) == [0, 0, 255]).all() for image in (canvas, result))

    wait_for_rerun(viewer, page.get_by_role("button", name="Beard").click)
    page.wait_for_url("**strokes=beard*")
    wait_for_rerun(viewer, page.get_by_label("Example heart").click)
    page.wait_for_url("**picture=shape%3Aheart&strokes=none*")
    assert np.array_equal(read_pixels(canvas), read_pixels(result))


def test_long_stroke_is_simplified_to_fit_and_keeps_its_shape(page):
    viewer = open_page(page, "?tab=edit&picture=shape:heart&strokes=sunglasses_beard", "edit")
    canvas = viewer.locator(".stage img").first
    # Ten turns of a spiral, in steps of over 2% of the image, take about 4,800 characters.
    angles, radii = np.linspace(0, 20 * np.pi, 800), np.linspace(0.36, 0.48, 800)
    fractions = 0.5 + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
    box = canvas.bounding_box()
    positions = ([box["x"], box["y"]] + fractions * [box["width"], box["height"]]).tolist()
    page.mouse.move(*positions[0])
    page.evaluate(
        "addEventListener('pointerdown', (event) => (window.pointerId = event.pointerId))"
    )
    page.mouse.down()
    canvas.evaluate(MOVE_POINTER_SCRIPT, positions)
    page.mouse.move(*positions[-1])
    wait_for_rerun(viewer, page.mouse.up)
    page.wait_for_url("**strokes=sunglasses_beard_000000*")

    vertices = np.array(parse_strokes(get_url_setting(page, "strokes"))[-1].points)
    assert len(vertices) < 660
    polyline = np.linspace(vertices[:-1], vertices[1:], 20).reshape(-1, 2)
    distances = np.linalg.norm(100 * fractions[:, None] - polyline, axis=2)
    assert distances.min(0).max() < 2 and distances.min(1).max() < 2
