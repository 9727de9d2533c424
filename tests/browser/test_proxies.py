"""The app behind a reverse proxy, and with a forward proxy for outgoing requests."""

import numpy as np
import pytest
from playwright.sync_api import expect

from benchmarks.client import PageClient
from benchmarks.common import run_server
from tests.support.browser import (
    ORIGINAL_ALT_TEXT,
    QUICK_QUERY,
    TIMEOUT_MILLISECONDS,
    get_number_input,
    get_viewer,
    open_page,
    read_pixels,
    wait_for_rerun,
)
from tests.support.fake_servers import BrokenProxy, ReverseProxy, serve_on_loopback
from tests.support.images import QUADRANT_COLORS, UPRIGHT_IMAGE


@pytest.mark.slow
def test_forward_proxy_is_used_for_downloads_but_not_for_loopback(tiny_directory, tmp_path):
    with serve_on_loopback(BrokenProxy) as proxy:
        socks_url = proxy.url.replace("http", "socks")  # GNOME uses this scheme.
        proxy_variables = {
            "http_proxy": proxy.url,
            "all_proxy": socks_url,
            "no_proxy": "",
            "NO_PROXY": "",
        }
        hub_variables = {"HF_ENDPOINT": "http://hub.invalid", "HF_HUB_CACHE": str(tmp_path)}
        flags = [f"--model={tiny_directory}", "--model=some/model", "--precision=float32"]
        with run_server(*flags, **proxy_variables, **hub_variables) as server:
            assert PageClient(server.url).run_tab("step", "tiny")["state"] == "done"
            assert not proxy.requested_paths
            messages = PageClient(server.url).stream_messages("step", {"model": "some/model"})
            next(message for message in messages if proxy.requested_paths)
    assert proxy.requested_paths[0].startswith("http://hub.invalid/")


@pytest.fixture(scope="module")
def proxy():
    with (
        run_server("--device=cpu", GRADIO_ROOT_PATH="/course/ddim") as server,
        serve_on_loopback(ReverseProxy, target=server.url, is_cut=False) as proxy,
    ):
        yield proxy


@pytest.fixture
def page(browser, proxy):
    with browser.new_context(base_url=f"{proxy.url}/course/ddim/") as context:
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        yield context.new_page()


def test_page_works_under_a_root_path(page, proxy, tmp_path):
    viewer = open_page(page, "?tab=invert&steps=3", "invert")
    UPRIGHT_IMAGE.save(tmp_path / "image.png")
    file_input = page.get_by_role("group", name="Image").locator("input")
    wait_for_rerun(viewer, lambda: file_input.set_input_files(tmp_path / "image.png"))
    assert np.array_equal(
        read_pixels(viewer.get_by_alt_text(ORIGINAL_ALT_TEXT))[16::32, 16::32],
        QUADRANT_COLORS,
    )
    with page.expect_download():
        viewer.get_by_role("button", name="PNG").click()
    page.wait_for_url(f"{proxy.url}/course/ddim/?v=4&lang=en&tab=invert&*")


def test_dropped_connection_preserves_tab_and_settings(page, proxy):
    open_page(page, QUICK_QUERY)
    page.get_by_role("tab", name="Interpolate").click()
    viewer = get_viewer(page, "interpolate")
    get_number_input(page, "Frames").fill("3")
    page.get_by_label("To seed").fill("777")
    get_number_input(page, "Steps").fill("150")
    page.wait_for_url("**steps=150*")
    expect(viewer).to_have_attribute("data-state", "busy")
    proxy.is_cut = True
    page.wait_for_timeout(2500)
    proxy.is_cut = False
    expect(viewer).to_have_attribute("data-state", "done")
    expect(viewer).to_be_visible()
    expect(page.get_by_label("To seed")).to_have_value("777")
    expect(viewer.locator(".header")).to_have_count(3)


@pytest.mark.slow
def test_default_call_limit_applies_only_to_remote_clients(proxy):
    request = {"model": "faces-64", "settings": {"steps": "10, 20, 50, 100, 1000"}}
    assert next(PageClient(proxy.target).stream_messages("sweep", request))["state"] == "busy"
    for headers in ({"X-Forwarded-For": "192.0.2.1"}, {"Host": "course.example"}):
        status = next(PageClient(proxy.target, headers).stream_messages("sweep", request))["status"]
        assert status.endswith("allows 6000 at a time. Lower Step counts.")
