"""Runs, controls, the player and exports of the live app."""

import re
from functools import partial

import numpy as np
import pytest
from playwright.sync_api import expect

import ddim_demo as dd
from ddim_demo.figures.record import Record
from ddim_demo.tabs.base import DEFAULT_SEED
from tests.support.browser import (
    QUICK_QUERY,
    get_number_input,
    get_url_setting,
    get_viewer,
    open_page,
    read_pixels,
    select_option,
    to_viewport_position,
    wait_for_rerun,
)
from tests.support.helpers import extract_tiles, read_csv_rows, sample_final


def download_png(page, viewer):
    """Export the scene of `viewer`, and return the path of the downloaded file."""
    with page.expect_download() as download:
        viewer.get_by_role("button", name="PNG").last.click()
    return download.value.path()


def test_default_comparison_fits_window_and_player_sends_no_requests(page, faces):
    viewer = open_page(page, "")
    expect(viewer.locator(".stage h2")).to_contain_text(["1000 NFE", "50 NFE"])
    expect(viewer.locator(".footer-text")).to_contain_text("faces-64 on CPU")
    assert viewer.locator(".panel-rows img").count() == 4 * 8
    assert page.evaluate("document.documentElement.scrollHeight") <= 768
    stage_images = viewer.locator(".stage img")
    x_T = dd.noise(faces, [DEFAULT_SEED])
    assert np.array_equal(
        read_pixels(stage_images.nth(2)), dd.to_image(sample_final(faces, x_T, dd.DDIM(50))[0])
    )

    requests = []
    page.on(
        "request", lambda request: request.url.startswith("http") and requests.append(request.url)
    )
    viewer.locator(".scrubber").fill("0")
    assert all(
        np.array_equal(read_pixels(stage_images.nth(index)), dd.to_image(x_T[0]))
        for index in (0, 2)
    )
    viewer.locator(".keyframe-label").click()
    for _ in range(25):
        page.keyboard.press("ArrowRight")
    expect(viewer.locator(".keyframe-label")).to_have_text("t = 499, ᾱ = 0.0786")
    viewer.get_by_role("button", name="Play").click()
    expect(viewer.locator(".keyframe-label")).to_contain_text("x₀, ᾱ = 1")
    assert not requests


def test_ddim_finishes_before_ddpm_and_stop_cancels_run(page):
    viewer = open_page(page, QUICK_QUERY)
    page.get_by_label("Seed", exact=True).fill("4242")
    get_number_input(page, "DDPM steps").fill("1000")
    page.wait_for_function(
        """() => {
          const findAll = (selector) => [...document.querySelectorAll(selector)];
          const [ddpmCalls, ddimCalls] =
            findAll(".stage .subtitle").map((node) => parseInt(node.textContent.match(/\\d+ NFE/)));
          if (ddimCalls !== 10 || ddpmCalls <= 20 || ddpmCalls === 1000) return false;
          findAll("button").find((button) => button.innerText === "Stop").click();
          return true;
        }"""
    )
    expect(viewer).to_have_attribute("data-state", "stopped")
    expect(viewer.get_by_role("button", name="PNG")).to_be_disabled()
    assert viewer.locator(".panel-rows [data-color=ddpm] .tile-pending").count() > 0
    assert viewer.locator(".panel-rows [data-color=ddim] .tile-pending").count() == 0


def test_eta_change_reuses_cached_ddpm_and_player_position_persists(page):
    viewer = open_page(page, QUICK_QUERY)
    wait_for_rerun(viewer, lambda: get_number_input(page, "η").fill("0.35"))
    ddpm_heading, ddim_heading = viewer.locator(".stage h2").all_inner_texts()
    assert "cached" in ddpm_heading
    assert "η = 0.35" in ddim_heading and "cached" not in ddim_heading
    viewer.locator(".scrubber").fill("10")
    wait_for_rerun(viewer, lambda: get_number_input(page, "DDIM steps").fill("50"))
    expect(viewer.locator(".keyframe-label")).to_contain_text("t = 499")
    # The player position also survives a run that has no keyframe at that timestep.
    for steps in ("1", "20"):
        for label in ("DDPM steps", "DDIM steps"):
            wait_for_rerun(viewer, partial(get_number_input(page, label).fill, steps))
    expect(viewer.locator(".keyframe-label")).to_contain_text("t = 499")
    wait_for_rerun(viewer, page.get_by_label("Show ε̂").check)
    assert viewer.locator(".stage figure").count() == 6


def test_invalid_value_or_load_error_shows_message_and_keeps_result(page):
    viewer = open_page(page, QUICK_QUERY)
    previous_pixels = read_pixels(viewer.locator(".stage img").first)
    wait_for_rerun(viewer, lambda: page.get_by_label("Seed", exact=True).fill(""), "error")
    expect(viewer.locator(".status")).to_contain_text("Seed must be an integer in [0, ")
    page.get_by_label("Model", exact=True).click()
    wait_for_rerun(viewer, page.get_by_role("option", name="google/ddpm-cifar10-32").click, "error")
    expect(viewer.locator(".status")).to_contain_text("Check the network connection")
    assert np.array_equal(read_pixels(viewer.locator(".stage img").first), previous_pixels)


def test_ranges_adapt_to_selected_model(page):
    viewer = open_page(page, "?tab=compare&ddpm_steps=60&ddim_steps=10")
    page.get_by_label("Model", exact=True).click()
    page.get_by_role("option", name="short").click()
    expect(viewer.locator(".stage h2")).to_contain_text(["40 NFE", "10 NFE"])
    expect(get_number_input(page, "DDIM steps")).to_have_attribute("max", "40")
    for label in ("Quality", "Steps × η"):
        page.get_by_role("tab", name=label).click()
    expect(get_viewer(page, "sweep").locator(".header").last).to_have_text("40")
    open_page(page, "?tab=puzzles&model=short", "puzzles")


def test_csv_button_exports_curves_and_is_disabled_without_them(page):
    open_page(page, "?tab=sweep&steps=2,3", "sweep")
    viewer = get_viewer(page, "sweep")
    viewer.get_by_role("button", name="Export").click()
    with page.expect_download() as download:
        viewer.get_by_role("button", name="CSV").click()
    assert download.value.suggested_filename == "sweep.csv"
    assert [row["steps"] for row in read_csv_rows(download.value.path())] == ["2", "3"] * 3
    open_page(page, "?tab=invert&steps=2", "invert")
    expect(get_viewer(page, "invert").locator("[data-format=npz]")).to_be_enabled()
    expect(get_viewer(page, "invert").locator("[data-format=csv]")).to_be_disabled()


def test_each_other_tab_renders_and_exports_png(page, tmp_path):
    open_page(page, QUICK_QUERY)
    for label, tab, selector, expected_count in [
        ("Quality", "quality", "figure img", 48),
        ("Steps × η", "sweep", "img", 30),
        ("2-D paths", "paths", "canvas", 2),
        ("The maths", "noising", ".chart svg", 3),
        ("One step", "step", "img", 8),
        ("Why it works", "puzzles", "table", 3),
        ("What is non-Markovian", "markov", ".chart svg", 1),
        ("Beyond DDIM", "beyond", "img", 6),
        ("Four mistakes", "mistakes", "figure img", 12),
    ]:
        page.get_by_role("tab", name=label).click()
        expect(get_viewer(page, tab)).to_have_attribute("data-state", "done")
        expect(get_viewer(page, tab).locator(selector)).to_have_count(expected_count)
        # The viewer fills the window, although the tab specifies no sizes.
        box = get_viewer(page, tab).bounding_box()
        assert box["y"] + box["height"] > 730
        assert page.evaluate("document.documentElement.scrollHeight") <= 768
        with page.expect_download() as download:
            get_viewer(page, tab).get_by_role("button", name="PNG").click()
        assert Record.read(download.value.path()).experiment.startswith(tab)
    assert page.locator(".katex-display").count() == 16 and not page.locator(".katex-error").count()
    assert page.evaluate(
        "[...document.fonts].some((font) => "
        "font.family.includes('KaTeX') && font.status == 'loaded')"
    )


def test_point_cloud_redraws_on_seek_and_theme_change(page):
    viewer = open_page(page, "?tab=paths&shape=spiral", "paths")
    initial_canvas_url = viewer.locator("canvas").first.evaluate("(canvas) => canvas.toDataURL()")
    viewer.locator(".scrubber").fill("0")
    expect(viewer.locator(".subtitle").first).to_contain_text("t = 999")
    assert (
        viewer.locator("canvas").first.evaluate("(canvas) => canvas.toDataURL()")
        != initial_canvas_url
    )
    light_canvas_url = viewer.locator("canvas").first.evaluate("(canvas) => canvas.toDataURL()")
    page.emulate_media(color_scheme="dark")
    page.wait_for_function(
        "(url) => document.querySelector('canvas').toDataURL() != url", arg=light_canvas_url
    )


def test_second_column_accepts_another_sampler(page, faces):
    viewer = open_page(page, QUICK_QUERY)
    page.get_by_role("button", name="More").click()
    wait_for_rerun(viewer, lambda: select_option(page, "Second sampler", "heun"))
    expect(viewer.locator(".stage h2").last).to_contain_text(re.compile(r"Heun .*\b19 NFE"))
    expected = sample_final(faces, dd.noise(faces, [DEFAULT_SEED]), dd.Heun(10, "trailing"))
    assert np.array_equal(read_pixels(viewer.locator(".stage img").nth(2)), dd.to_image(expected))
    page.wait_for_url("**sampler=heun*")


def test_server_paths_do_not_reach_client(page, server):
    viewer = open_page(page, QUICK_QUERY)
    wait_for_rerun(viewer, lambda: select_option(page, "Model", "empty"), "error")
    expect(viewer.locator(".status")).to_contain_text("not a diffusers checkpoint")
    server_directory = server.process.environ()["HF_HUB_CACHE"].removesuffix("hub")
    assert server_directory not in page.content() + page.request.get("/config").text()


def test_delayed_request_does_not_override_newer_request(page):
    viewer, delayed_routes = open_page(page, QUICK_QUERY), []
    page.route("**/queue/join*", lambda route: delayed_routes.append(route), times=1)
    get_number_input(page, "DDIM steps").fill("7")
    while not delayed_routes:
        page.wait_for_timeout(50)
    wait_for_rerun(viewer, lambda: get_number_input(page, "DDIM steps").fill("8"))
    delayed_routes[0].continue_()
    page.wait_for_timeout(1500)
    expect(viewer.locator(".stage h2").last).to_contain_text("8 NFE", timeout=1000)
    expect(viewer).to_have_attribute("data-state", "done", timeout=1000)


def test_thumbnail_click_sets_position_for_url_and_export(page):
    viewer = open_page(page, QUICK_QUERY)
    viewer.locator(".below-player img[data-position='599']").first.click()
    expect(viewer.locator(".keyframe-label")).to_contain_text("t = 599")
    page.wait_for_url("**&moment=599")
    page.reload()
    expect(viewer).to_have_attribute("data-state", "done")
    expect(viewer.locator(".keyframe-label")).to_contain_text("t = 599")
    stage_pixels = [read_pixels(image) for image in viewer.locator(".stage img").all()]
    assert np.array_equal(
        [tile[::4, ::4] for tile in extract_tiles(download_png(page, viewer))], stage_pixels
    )

    viewer.locator(".stage img").last.click()
    assert page.locator("dialog img").bounding_box()["height"] > 600
    assert np.array_equal(read_pixels(page.locator("dialog img")), stage_pixels[-1])
    page.keyboard.press("Escape")

    viewer.get_by_role("button", name="Export").click()
    viewer.get_by_label("Panel").select_option(label="2. DDIM, η = 0")
    viewer.get_by_label("Title", exact=True).fill("Mine")
    viewer.get_by_label("Dark background").check()
    expected_options = {"moment": 599, "panel": 2, "title": "Mine", "dark": True, "lang": "en"}
    assert Record.read(download_png(page, viewer)).look.model_dump() == expected_options


def test_error_and_stopped_states_persist_and_outdated_result_is_dimmed(page):
    viewer = open_page(page, QUICK_QUERY)
    wait_for_rerun(viewer, lambda: page.get_by_label("Seed", exact=True).fill("-1"), "error")
    expect(viewer.locator(".player")).to_have_css("opacity", "0.35")
    download_png(page, viewer)
    viewer.get_by_role("button", name="Link").click()
    expect(viewer.locator(".message")).to_contain_text("Link copied")
    expect(viewer.locator(".status")).to_contain_text("Seed must be")

    page.get_by_label("Seed", exact=True).fill("31337")
    get_number_input(page, "DDPM steps").fill("1000")
    wait_for_rerun(viewer, lambda: get_number_input(page, "DDIM steps").fill("1000"), "busy")
    expect(viewer.locator(".player")).to_have_css("opacity", "1")
    page.get_by_role("button", name="Stop").click()
    expect(viewer).to_have_attribute("data-state", "stopped")
    response_number = viewer.get_attribute("data-response-number")
    page.get_by_role("tab", name="2-D paths").click()
    expect(get_viewer(page, "paths")).to_have_attribute("data-state", "done")
    page.get_by_role("tab", name="Compare").click()
    page.wait_for_url("**tab=compare*seed=31337*")
    page.wait_for_timeout(500)
    assert viewer.get_attribute("data-response-number") == response_number


def test_step_slider_is_logarithmic(page):
    viewer = open_page(page, QUICK_QUERY)
    slider = page.get_by_role("slider", name="DDIM steps")
    box = slider.bounding_box()
    wait_for_rerun(
        viewer, lambda: slider.click(position={"x": box["width"] / 4, "y": box["height"] / 2})
    )
    assert 3 <= int(get_number_input(page, "DDIM steps").input_value()) <= 6
    wait_for_rerun(viewer, lambda: slider.press("End"))
    expect(viewer.locator(".stage h2").last).to_contain_text("1000 NFE")


def test_click_adds_point_and_drag_draws_shape(page):
    viewer = open_page(page, "?tab=paths&ddpm_steps=10&ddim_steps=10", "paths")
    wait_for_rerun(viewer, viewer.locator("canvas").last.click)
    page.wait_for_url("**marks=808080-2-50.50&*")
    viewer.locator(".scrubber").fill("1")
    box = viewer.locator("canvas").first.bounding_box()
    page.mouse.move(box["x"] + 50, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 250, box["y"] + 90, steps=5)
    wait_for_rerun(viewer, page.mouse.up)
    expect(viewer.locator(".footer-text")).to_contain_text("your drawing")
    expect(viewer.locator(".keyframe-label")).to_contain_text("final samples")
    wait_for_rerun(viewer, page.get_by_role("button", name="Clear").click)
    expect(viewer.locator(".footer-text")).to_contain_text("ring")


def test_click_that_moves_a_few_pixels_adds_point(page):
    viewer = open_page(page, "?tab=paths&ddpm_steps=10&ddim_steps=10", "paths")
    center = to_viewport_position(viewer.locator("canvas").first, 0.5, 0.5)
    page.mouse.move(**center)
    page.mouse.down()
    page.mouse.move(center["x"] + 12, center["y"], steps=3)
    wait_for_rerun(viewer, page.mouse.up)
    page.wait_for_url("**marks=808080*")
    assert get_url_setting(page, "marks") == "808080-2-50.50"
    expect(viewer.locator(".footer-text")).to_contain_text("ring")


def test_controls_are_relabeled_and_deactivated_for_the_selected_sampler(page):
    viewer = open_page(page, f"{QUICK_QUERY}&sampler=heun")
    steps_control, eta_control = page.locator("#compare-ddim_steps"), page.locator("#compare-eta")
    expect(steps_control).to_contain_text("Heun steps")
    expect(page.get_by_role("slider", name="Heun steps", exact=True)).to_be_visible()
    expect(eta_control).to_have_attribute("inert", "")
    expect(eta_control).to_have_css("opacity", "0.35")
    wait_for_rerun(viewer, lambda: get_number_input(page, "Heun steps").fill("4"))

    page.get_by_role("button", name="More").click()
    page.get_by_label("Second sampler").click()
    wait_for_rerun(viewer, page.get_by_role("option", name="DDIM", exact=True).click)
    expect(steps_control).to_contain_text("DDIM steps")
    expect(get_number_input(page, "DDIM steps")).to_have_value("4")
    expect(eta_control).not_to_have_attribute("inert", "")


@pytest.mark.parametrize("page", ["zh-CN"], indirect=True)
def test_slider_inputs_are_named_by_their_translated_label(page):
    open_page(page, QUICK_QUERY)
    for role in ("slider", "spinbutton"):
        expect(page.locator("#compare-ddim_steps").get_by_role(role)).to_have_accessible_name(
            "DDIM 步数"
        )
        expect(page.locator("#compare-eta").get_by_role(role)).to_have_accessible_name("η")
    expect(page.locator(".overflow-menu > button")).to_have_attribute("aria-label", "更多页签")
