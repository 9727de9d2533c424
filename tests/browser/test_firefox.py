"""A smoke test of the page in Firefox."""

import os
import shutil
import socket

import pytest
from marionette_driver import By, Wait
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

from tests.support.browser import ORIGINAL_ALT_TEXT, QUICK_QUERY
from tests.support.images import UPRIGHT_IMAGE

FIREFOX = shutil.which("firefox") or shutil.which("firefox-esr")
ORIGINAL_IMAGE_SELECTOR = f"[alt='{ORIGINAL_ALT_TEXT}']"


@pytest.fixture
def offline_preferences():
    """Yield preferences that proxy all non-loopback traffic to a port that refuses connections."""
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))  # Reserves the port without listening on it.
        host, port = closed_socket.getsockname()
        yield {"network.proxy.type": 1} | {
            f"network.proxy.{name}": value
            for protocol in ("http", "ssl")
            for name, value in ((protocol, host), (f"{protocol}_port", port))
        }


@pytest.fixture
def firefox(tmp_path, offline_preferences):
    if not FIREFOX:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Firefox was not found on PATH.")
    driver = Marionette(
        bin=FIREFOX,
        app="fxdesktop",
        headless=True,
        port=0,
        gecko_log=str(tmp_path / "gecko.log"),
        prefs=offline_preferences,
    )
    driver.start_session({"strictFileInteractability": False})
    driver.set_window_rect(width=1366, height=850)
    yield driver
    driver.quit()
    driver.instance.close(clean=True)
    driver.instance = None


def test_player_canvas_and_upload_work_in_firefox(firefox, server, tmp_path):
    def wait_for_element(selector):
        elements = Wait(firefox, 90).until(
            lambda _: firefox.find_elements(By.CSS_SELECTOR, selector)
        )
        return elements[0]

    firefox.navigate(f"{server.url}/{QUICK_QUERY}")
    wait_for_element("[data-command=compare][data-state=done] .stage img")
    wait_for_element(".scrubber").send_keys(Keys.ARROW_LEFT)
    assert wait_for_element(".keyframe-label").text.startswith("t = 49, ")
    assert firefox.execute_script("return document.documentElement.scrollHeight <= innerHeight")

    firefox.navigate(f"{server.url}/?tab=paths")
    wait_for_element("[data-command=paths][data-state=done] canvas")
    pixels = "document.querySelector('canvas').getContext('2d').getImageData(0, 0, 1000, 1000).data"
    assert firefox.execute_script(f"return {pixels}.filter(Boolean).length") > 50_000

    firefox.navigate(f"{server.url}/?tab=invert&steps=3")
    wait_for_element("[data-command=invert][data-state=done]")
    previous_url = wait_for_element(ORIGINAL_IMAGE_SELECTOR).get_attribute("src")
    UPRIGHT_IMAGE.save(tmp_path / "image.png")
    wait_for_element("#tab-invert [type=file]").send_keys(str(tmp_path / "image.png"))
    wait_for_element(f"{ORIGINAL_IMAGE_SELECTOR}:not([src='{previous_url}'])")
