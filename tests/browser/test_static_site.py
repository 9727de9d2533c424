"""HTML exports and the static site, on a static file server with all other requests blocked."""

import functools
import re
from dataclasses import replace
from http.server import SimpleHTTPRequestHandler

import numpy as np
import pytest
from playwright.sync_api import expect

import ddim_demo as dd
from ddim_demo.tabs import TABS
from ddim_demo.tabs.notation import DDIM_STEP, FORWARD_PROCESS
from tests.support.browser import get_viewer, read_pixels
from tests.support.fake_servers import serve_on_loopback
from tests.support.helpers import run_command, save_random_checkpoint
from tests.support.i18n import VISIBLE_TEXT_SCRIPT, find_english_words

DATA_DIRECTORY_NAME = "ddim-data"


@pytest.fixture(scope="module")
def web_root(tmp_path_factory):
    """Return the file server's root, with a site for a model whose 12 timesteps sample quickly."""
    web_root = tmp_path_factory.mktemp("static")
    save_random_checkpoint(web_root / "short", {"num_train_timesteps": 12, "beta_end": 0.5})
    (web_root / "course/ddim" / DATA_DIRECTORY_NAME).mkdir(parents=True)
    for name in ("notes.txt", f"{DATA_DIRECTORY_NAME}/{'0' * 16}.js"):
        (web_root / "course/ddim" / name).write_text("existing content")
    flags = ["--model", web_root / "short", "--precision=float32", "--seeds=2"]
    run_command("site", *flags, "--out", web_root / "course/ddim")
    return web_root


@pytest.fixture
def page(browser, web_root):
    class FileHandler(SimpleHTTPRequestHandler):
        __init__ = functools.partialmethod(SimpleHTTPRequestHandler.__init__, directory=web_root)

    with (
        serve_on_loopback(FileHandler) as file_server,
        browser.new_context(base_url=file_server.url) as context,
    ):
        page, errors, allowed_prefixes = (
            context.new_page(),
            [],
            (file_server.url, web_root.as_uri()),
        )
        page.set_viewport_size({"width": 1366, "height": 768})
        page.route(
            lambda url: not url.startswith(allowed_prefixes),
            lambda route: errors.append(route.request.url) or route.abort(),
        )
        page.on("pageerror", lambda error: errors.append(str(error)))
        yield page
    assert not errors


def test_html_export_is_small_self_contained_and_seekable(page, web_root, faces):
    figure = dd.figure("compare", faces)
    figure.save(web_root / "compare.html", moment=499, title="<b>Mine</b>")
    assert (web_root / "compare.html").stat().st_size <= 3_000_000
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    for url in ("/compare.html", (web_root / "compare.html").as_uri()):
        page.goto(url)
        expect(page.locator("header h1")).to_have_text("<b>Mine</b>")
        expect(page.locator(".keyframe-label")).to_contain_text("t = 499")
        page.keyboard.press("ArrowRight")
        frame = next(frame for frame in figure.results["ddim"].frames if frame.t == 479)
        assert np.array_equal(
            read_pixels(page.locator(".stage img").last), dd.to_image(frame.x0_hat)
        )
    assert all(url.endswith("compare.html") or url.startswith("data:") for url in requests)


@pytest.mark.parametrize("tab", [name for name, tab_class in TABS.items() if tab_class.text])
def test_html_export_typesets_formulas(page, web_root, tiny, tab):
    dd.figure(tab, tiny).save(web_root / "formulas.html")
    page.goto("/formulas.html")
    formulas = page.get_by_role("math")
    assert formulas.count() == len(re.findall(r"\$\$?[^$]+\$\$?", "".join(TABS[tab].text)))
    assert all(formula.bounding_box()["width"] > 4 for formula in formulas.all())
    assert not re.search(r"[$\\*]", page.locator(".tab-text").inner_text())


def test_html_export_shows_equations_and_symbols_except_for_one_panel(page, web_root, tiny):
    def open_export(figure, **options):
        scene = replace(figure.scene, equations=[FORWARD_PROCESS, DDIM_STEP], symbols="w: <scale>")
        replace(figure, scene=scene).save(web_root / "equations.html", **options)
        page.goto((web_root / "equations.html").as_uri())
        expect(page.locator(".viewer section").first).to_be_visible()

    figure_without_text = dd.figure("compare", tiny, ddpm_steps=2, ddim_steps=2)
    open_export(figure_without_text, title="Lecture 3")
    page.get_by_role("button", name="Present").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Lecture 3")
    for equation in (FORWARD_PROCESS, DDIM_STEP):
        expect(page.get_by_role("math", name=equation.tex)).to_be_in_viewport(ratio=1)
        expect(page.get_by_text(equation.name)).to_be_visible()
    expect(page.get_by_text("w: <scale>")).to_be_visible()

    open_export(dd.figure("markov", tiny, steps=2))
    expect(page.get_by_text("w: <scale>")).to_be_visible()
    assert page.get_by_role("math").count() == page.locator(".tab-text .formula").count() > 0

    open_export(figure_without_text, panel=1)
    assert page.get_by_role("math").count() == page.get_by_text("w: <scale>").count() == 0


def test_site_loads_scenes_on_demand_and_restores_them_from_url(page, web_root):
    model, loaded_urls = dd.load(web_root / "short", "cpu", "float32"), []
    page.on(
        "request",
        lambda request: DATA_DIRECTORY_NAME in request.url and loaded_urls.append(request.url),
    )
    page.goto("/course/ddim/")
    viewer = get_viewer(page)
    expect(viewer).to_have_attribute("data-state", "done")
    assert len(loaded_urls) == 1
    expect(page.locator("#controls")).to_contain_text("need the live app")
    for group, value in (("Seed", "4"), ("DDIM steps", "5"), ("η", "0.5")):
        page.get_by_role("group", name=group).get_by_role("button", name=value, exact=True).click()
    expect(viewer.locator(".stage h2").last).to_contain_text("η = 0.5 5 steps, 5 NFE")
    steps = list(dd.sample(model, dd.noise(model, [4]), dd.DDIM(5, 0.5), [4]))
    assert np.array_equal(
        read_pixels(viewer.locator(".stage img").last), dd.to_image(steps[-1].x_next)
    )

    viewer.locator(".scrubber").fill("0")
    page.wait_for_url("**/course/ddim/?*seed=4*ddim_steps=5&eta=0.5&moment=11")
    page.reload()
    expect(viewer.locator(".keyframe-label")).to_contain_text("t = 11")
    assert np.array_equal(
        read_pixels(viewer.locator(".stage img").last), dd.to_image(steps[0].x0_hat)
    )


def test_each_site_tab_renders_in_iframe_and_site_opens_from_disk(page, web_root):
    (web_root / "framed.html").write_text(
        '<iframe src="course/ddim/" width=1300 height=740></iframe>'
    )
    page.goto("/framed.html")
    frame = page.frames[1]
    for command, tab_class in TABS.items():
        for label in filter(None, (tab_class.group, tab_class.label)):
            frame.get_by_role("tab", name=label, exact=True).click()
        frame.locator("#controls button").last.click()
        expect(get_viewer(frame, command)).to_have_attribute("data-state", "done")
        assert get_viewer(frame, command).locator("img, canvas").count()
    page.goto(f"{(web_root / 'course/ddim/index.html').as_uri()}?tab=paths&shape=moons")
    expect(get_viewer(page, "paths").locator(".footer-text")).to_contain_text("moons")


def test_site_reports_missing_values_and_supports_back_navigation(page):
    page.goto("/course/ddim/?tab=compare&seed=99&eta=1&clip=true&model=other&label=cat")
    expect(page.locator(".message")).to_contain_text(
        "Seed 99, Clip x̂₀ true, Model other, Class cat."
    )
    page.wait_for_url("**seed=3*eta=1")
    page.get_by_role("tab", name="Invert").click()
    page.wait_for_url("**tab=invert*")
    page.go_back()
    expect(get_viewer(page).locator(".stage h2").last).to_contain_text("η = 1")


def test_site_reports_default_that_changed_since_link_version(page):
    page.goto("/course/ddim/?v=3&tab=interpolate")
    expect(page.locator(".message")).to_contain_text("no precomputed result for: Spacing quad")


@pytest.mark.slow
def test_site_build_replaces_only_generated_files(web_root, tmp_path):
    assert (web_root / "course/ddim/notes.txt").exists()
    assert not (web_root / "course/ddim" / DATA_DIRECTORY_NAME / f"{'0' * 16}.js").exists()
    assert not any(str(web_root) in path.read_text() for path in (web_root / "course").rglob("*.*"))
    (tmp_path / "index.html").write_text("My course")
    with pytest.raises(ValueError, match="was not generated by ddim-demo site"):
        run_command("site", "--out", tmp_path)
    assert (tmp_path / "index.html").read_text() == "My course"


def test_chinese_site_has_no_english_text_and_embeds_font(page, web_root):
    flags = ["--model", web_root / "short", "--precision=float32", "--seeds=1", "--lang=zh"]
    run_command("site", *flags, "--out", web_root / "zh")
    for command in TABS:
        page.goto(f"/zh/?tab={command}")
        expect(get_viewer(page, command)).to_have_attribute("data-state", "done")
        assert find_english_words(page.evaluate(VISIBLE_TEXT_SCRIPT)) <= {"short"}, command
    assert page.evaluate("[...document.fonts].some((font) => font.status === 'loaded')")
    expect(page).to_have_url(re.compile("lang=zh"))
