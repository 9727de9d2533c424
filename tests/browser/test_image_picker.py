"""Image input by file upload, paste, drop and camera."""

import io
import re
from urllib.parse import parse_qsl, urlparse

import numpy as np
from PIL import ExifTags, Image
from playwright.sync_api import expect

from benchmarks.client import PageClient
from tests.support.browser import (
    ORIGINAL_ALT_TEXT,
    get_number_input,
    open_page,
    read_pixels,
    select_option,
    wait_for_rerun,
)
from tests.support.images import QUADRANT_COLORS, UPRIGHT_IMAGE

ENDPOINT_ALT_TEXTS = ("Input, w = 0", "Input, w = 1")
DISPATCH_FILE_SCRIPT = """([type, files]) => {
  const data = new DataTransfer();
  for (const bytes of files) data.items.add(new File([new Uint8Array(bytes)], "image.png"));
  const options = { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true };
  const event = new (type === "paste" ? ClipboardEvent : DragEvent)(type, options);
  return !document.querySelector("#masthead").dispatchEvent(event);
}"""


def encode_png(image):
    image.save(png := io.BytesIO(), "PNG")
    return png.getvalue()


RED_PNG, BLUE_PNG = (encode_png(Image.new("RGB", (9, 9), color)) for color in ("red", "blue"))


def dispatch_files(page, event_type, *contents):
    """Dispatch a paste or drop event with files, and return whether its default was prevented."""
    return page.evaluate(DISPATCH_FILE_SCRIPT, [event_type, [list(data) for data in contents]])


def test_upload_applies_exif_orientation_and_alpha_and_rejects_non_images(page, tmp_path):
    viewer = open_page(page, "?tab=invert&steps=3", "invert")
    original_image = viewer.get_by_alt_text(ORIGINAL_ALT_TEXT)
    transparent_image, exif = UPRIGHT_IMAGE.rotate(90).convert("RGBA"), Image.Exif()
    transparent_image.paste((0, 0, 0, 0), (0, 0, 64, 64))
    exif[ExifTags.Base.Orientation] = 6
    transparent_image.save(tmp_path / "a b#1 é%.heic", exif=exif.tobytes(), quality=95)
    (tmp_path / "notes.png").write_text("not an image")
    file_input = page.locator("#tab-invert input[type=file]")

    wait_for_rerun(viewer, lambda: file_input.set_input_files(tmp_path / "a b#1 é%.heic"))
    expected = QUADRANT_COLORS.copy()
    expected[0, 1] = 255
    assert np.abs(read_pixels(original_image)[16::32, 16::32] - expected).max() <= 6
    viewer.get_by_role("button", name="Link").click()
    expect(viewer.locator(".message")).to_contain_text("cannot contain an uploaded image")
    file_input.set_input_files(tmp_path / "notes.png")
    expect(viewer.locator(".message")).to_contain_text("notes.png is not an image")
    # The last valid upload is still selected.
    wait_for_rerun(viewer, lambda: get_number_input(page, "Steps").fill("4"))
    assert np.abs(read_pixels(original_image)[16::32, 16::32] - expected).max() <= 6

    expect(page.get_by_label("Example sample 4").first).to_have_css(
        "background-image", re.compile("data:")
    )
    wait_for_rerun(viewer, page.get_by_label("Example heart").click)
    assert read_pixels(original_image)[32, 32].tolist() == [0xE0, 0x31, 0x52]
    page.get_by_role("button", name="More").click()
    wait_for_rerun(viewer, page.get_by_label("Plot the error").check)
    expect(viewer.locator(".chart svg")).to_be_visible()


def test_image_can_be_pasted_or_captured_with_camera(page):
    viewer = open_page(page, "?tab=invert&steps=3", "invert")
    original_image = viewer.get_by_alt_text(ORIGINAL_ALT_TEXT)
    UPRIGHT_IMAGE.save(png := io.BytesIO(), "PNG")
    paste_script = """(bytes) => {
      const clipboardData = new DataTransfer();
      clipboardData.items.add(new File([new Uint8Array(bytes)], "image.png"));
      document.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
    }"""
    wait_for_rerun(viewer, lambda: page.evaluate(paste_script, list(png.getvalue())))
    assert np.array_equal(read_pixels(original_image)[16::32, 16::32], QUADRANT_COLORS)
    page.get_by_role("button", name="Camera").click()
    wait_for_rerun(viewer, page.get_by_role("button", name="Take photo").click)
    # Chromium's fake camera shows a green image.
    assert np.median(read_pixels(original_image), (0, 1)).argmax() == 1


def test_interpolation_autoplays_and_accepts_image_endpoint(page, tmp_path):
    viewer = open_page(page, "?tab=interpolate&steps=4&frames=3&ddpm=true", "interpolate")
    expect(viewer.locator(".row-label")).to_have_text(["Slerp", "Lerp", "Cross-fade", "DDPM"])
    page.wait_for_function(
        "document.querySelector('[data-command=interpolate] .keyframe-label')"
        ".textContent == 'w = 0.00'"
    )
    UPRIGHT_IMAGE.save(tmp_path / "endpoint.png")
    page.get_by_role("button", name="More").click()
    file_input = page.locator("#interpolate-picture_b input")
    wait_for_rerun(viewer, lambda: file_input.set_input_files(tmp_path / "endpoint.png"))
    assert np.array_equal(
        read_pixels(viewer.get_by_alt_text(ENDPOINT_ALT_TEXTS[1]))[16::32, 16::32],
        QUADRANT_COLORS,
    )


def test_pasted_and_dropped_images_fill_endpoints_and_disable_seeds(page):
    viewer = open_page(page, "?tab=interpolate&steps=2&frames=3", "interpolate")
    wait_for_rerun(viewer, lambda: dispatch_files(page, "paste", encode_png(UPRIGHT_IMAGE)))
    expect(page.locator("#tab-interpolate [inert]")).to_contain_text(["From seed", "New"])
    is_default_prevented = dispatch_files(page, "drop", RED_PNG)
    assert is_default_prevented
    pixels = read_pixels(viewer.get_by_alt_text(ENDPOINT_ALT_TEXTS[1]))
    assert pixels[0, 0].tolist() == [255, 0, 0]
    assert read_pixels(viewer.get_by_alt_text(ENDPOINT_ALT_TEXTS[0])).std() > 10


def test_camera_opens_once_and_model_change_clears_thumbnails(page):
    viewer = open_page(page, "?tab=noising&steps=2", "noising")
    page.get_by_role("button", name="Camera").evaluate(
        "(button) => { button.click(); button.click(); }"
    )
    expect(page.get_by_role("button", name="Take photo")).to_be_enabled()
    page.get_by_role("button", name="Cancel").click()
    example = page.get_by_label("Example sample 4")
    expect(example).to_have_css("background-image", re.compile("data:"))
    wait_for_rerun(viewer, lambda: select_option(page, "Model", "empty"), "error")
    expect(example).to_have_css("background-image", "none")


def test_picker_releases_replaced_upload(page, server, tmp_path):
    viewer = open_page(page, "?tab=invert&model=short&picture=shape:heart&steps=2", "invert")
    file_input = page.get_by_role("group", name="Image").locator("input")
    for color in ("red", "blue"):
        Image.new("RGB", (8, 8), color).save(tmp_path / "image.png")
        with page.expect_request(lambda request: "/upload?" in request.url) as request_info:
            wait_for_rerun(viewer, lambda: file_input.set_input_files(tmp_path / "image.png"))
    query = dict(parse_qsl(urlparse(request_info.value.url).query))
    assert query["page"] == page.evaluate("ddim.pageId")
    message = PageClient(server.url).run_tab("step", "short", picture=query["replaces"])
    assert "no longer on the server" in message["status"]


def test_delayed_upload_does_not_override_newer_upload(page, tmp_path):
    viewer, delayed_routes = open_page(page, "?tab=invert&steps=3", "invert"), []
    file_input = page.get_by_role("group", name="Image").locator("input")
    for color in ("red", "blue"):
        Image.new("RGB", (8, 8), color).save(tmp_path / f"{color}.png")
    page.route("**/upload*", lambda route: delayed_routes.append(route), times=1)
    file_input.set_input_files(tmp_path / "red.png")
    while not delayed_routes:
        page.wait_for_timeout(50)
    wait_for_rerun(viewer, lambda: file_input.set_input_files(tmp_path / "blue.png"))
    delayed_routes[0].continue_()
    page.wait_for_timeout(1500)
    pixels = read_pixels(viewer.get_by_alt_text(ORIGINAL_ALT_TEXT))
    assert pixels[0, 0].tolist() == [0, 0, 255]


def test_two_dropped_files_fill_both_endpoints_and_errors_persist(page):
    viewer = open_page(page, "?tab=interpolate&steps=2&frames=3", "interpolate")
    endpoints = [viewer.get_by_alt_text(alt_text) for alt_text in ENDPOINT_ALT_TEXTS]
    dispatch_files(page, "drop", RED_PNG, BLUE_PNG)
    assert [read_pixels(image)[0, 0].tolist() for image in endpoints] == [[255, 0, 0], [0, 0, 255]]
    expect(viewer).to_have_attribute("data-state", "done")

    red_url = endpoints[0].get_attribute("src")
    dispatch_files(page, "drop", b"not an image", RED_PNG)
    expect(endpoints[1]).to_have_attribute("src", red_url)
    expect(viewer.locator(".message")).to_contain_text("image.png is not an image")
    dispatch_files(page, "drop", RED_PNG, RED_PNG, RED_PNG)
    expect(viewer.locator(".message")).to_contain_text(
        "Got 3 files, but this tab accepts at most 2"
    )


def test_rejected_upload_message_is_in_view_on_phone(phone_page, tmp_path):
    viewer = open_page(phone_page, "?tab=edit&picture=shape:heart", "edit")
    phone_page.locator("#tab-edit .more").tap()
    phone_page.evaluate("scrollTo(0, 0)")
    expect(viewer).not_to_be_in_viewport()
    (tmp_path / "notes.png").write_text("not an image")
    phone_page.locator("#edit-picture [type=file]").set_input_files(tmp_path / "notes.png")
    expect(viewer.locator(".message")).to_contain_text("notes.png is not an image")
    expect(viewer.locator(".message")).to_be_in_viewport(ratio=1)
