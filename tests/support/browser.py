"""Fixtures and helpers for testing the running app in Chromium."""

import base64
import io
import os
import shutil
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlparse

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from benchmarks.common import run_server
from tests.support.helpers import edit_json, save_random_checkpoint

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
QUICK_QUERY = "?tab=compare&ddpm_steps=20&ddim_steps=10"
ORIGINAL_ALT_TEXT = "Fixed-point inversion, original x₀"  # The input image on Invert.
TIMEOUT_MILLISECONDS = 90_000
# Gradio logs these errors when a test navigates while an event stream is open.
IGNORED_ERROR_PREFIXES = (
    "AbortError: signal is aborted",
    "Unexpected error Connection errored out",
)
expect.set_options(timeout=TIMEOUT_MILLISECONDS)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Run an offline server with bundled, short-schedule, conditional and unloadable models."""
    directory = tmp_path_factory.mktemp("server")
    v_prediction = {"prediction_type": "v_prediction"}
    save_random_checkpoint(directory / "short", {"num_train_timesteps": 40, "beta_end": 0.3})
    (directory / "empty").mkdir()
    save_random_checkpoint(directory / "pets", v_prediction, num_class_embeds=3)
    edit_json(directory / "pets/unet/config.json", _labels=["cat", "<b>dog</b> & 狗"])
    save_random_checkpoint(directory / "digits", v_prediction, num_class_embeds=10)
    model_sources = ["faces-64", "cartoon-64", directory / "short", "google/ddpm-cifar10-32"]
    model_sources += [directory / name for name in ("empty", "pets", "digits")]
    flags = [*(f"--model={source}" for source in model_sources), "--device=cpu", "--max-calls=2500"]
    with run_server(*flags, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(directory / "hub")) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    """Launch Chromium with a fake camera. A missing Chromium fails in CI, and skips elsewhere."""
    if not CHROMIUM:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium was not found on PATH.")
    with sync_playwright() as playwright:
        camera_flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=camera_flags)


@pytest.fixture
def page(browser, server, request):
    """Yield a page that fails the test on any console error or external request.

    Indirect parametrization sets the browser's locale.
    """
    viewport, locale = {"width": 1366, "height": 768}, getattr(request, "param", "en-US")
    with _open_checked_page(browser, viewport=viewport, base_url=server.url, locale=locale) as page:
        yield page


@pytest.fixture
def phone_page(browser, server):
    """Yield a page like `page`, with a touch screen and the area that a phone's browser leaves."""
    options = {"viewport": {"width": 390, "height": 664}, "has_touch": True, "is_mobile": True}
    with _open_checked_page(browser, base_url=server.url, **options) as page:
        yield page


@contextmanager
def _open_checked_page(browser, **context_options):
    context = browser.new_context(**context_options)
    page, errors = context.new_page(), []

    def block_request(route):
        errors.append(f"External request to {route.request.url}")
        route.abort()

    page.set_default_timeout(TIMEOUT_MILLISECONDS)
    page.route(lambda url: urlparse(url).hostname != "127.0.0.1", block_request)
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    yield page
    context.close()
    assert not [error for error in errors if not error.startswith(IGNORED_ERROR_PREFIXES)]


def get_viewer(page, tab="compare"):
    return page.locator(f"[data-command={tab}]")


def open_page(page, query, tab="compare"):
    """Navigate to `query`, wait for the run of `tab` to finish, and return its viewer."""
    page.goto(f"./{query}")
    expect(get_viewer(page, tab)).to_have_attribute("data-state", "done")
    return get_viewer(page, tab)


def wait_for_rerun(viewer, action, state="done"):
    """Call `action`, and wait until the run that it triggers reaches `state`."""
    previous_number = viewer.get_attribute("data-response-number")
    action()
    expect(viewer).not_to_have_attribute("data-response-number", previous_number)
    expect(viewer).to_have_attribute("data-state", state)


def get_number_input(page, label):
    """Return the number input of the visible slider with `label`."""
    number_inputs = page.locator("input[type=number]:visible")
    return page.get_by_label(label, exact=True).and_(number_inputs)


def get_url_setting(page, name):
    """Return the query parameter `name` of the page's current URL, or None."""
    return dict(parse_qsl(urlparse(page.evaluate("location.href")).query)).get(name)


def to_viewport_position(element, x_fraction, y_fraction):
    """Convert fractions of the width and height of `element` to viewport coordinates."""
    box = element.bounding_box()
    return {"x": box["x"] + x_fraction * box["width"], "y": box["y"] + y_fraction * box["height"]}


def read_pixels(image):
    """Decode the data URL of an `<img>` locator to an integer array in [0, 255]."""
    png = base64.b64decode(image.get_attribute("src").partition(",")[2])
    return np.array(Image.open(io.BytesIO(png))).astype(int)


def select_option(page, menu_label, option_name):
    page.get_by_label(menu_label, exact=True).click()
    page.get_by_role("option", name=option_name).click()
