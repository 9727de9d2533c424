"""Latent models on every tab."""

import gc
import io
import json
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

import ddim_demo as dd
from ddim_demo.diffusion.metrics import psnr
from ddim_demo.figures.scene import Grid
from ddim_demo.jobs.editing import split_edit_masks
from ddim_demo.jobs.inputs import NoiseJob
from ddim_demo.jobs.sampling import SampleJob
from ddim_demo.serving.context import ServerContext
from ddim_demo.serving.job_queue import JobQueue
from ddim_demo.tabs import TABS, Compare
from ddim_demo.utils.errors import UserError
from ddim_demo.web.handlers import Handlers
from ddim_demo.web.locale import LanguageResolver
from ddim_demo.web.uploads import UploadStore
from tests.support.latent_models import (
    IMAGE_SHAPE,
    decode_by_upsampling,
    encode_by_pooling,
    make_latent_model,
)

SETTINGS_BY_TAB = {
    "compare": {"ddpm_steps": 3, "ddim_steps": 3, "eta": 1, "show_eps": True},
    "invert": {"steps": 3, "methods": True, "curve": True, "edit": "top"},
    "interpolate": {"steps": 3, "ddpm": True, "picture_a": "shape:heart"},
    "sweep": {"steps": "2,3"},
}
IMAGE_TABS = [command for command, tab_class in TABS.items() if tab_class.uses_network]


def list_tiles(panel_rows):
    grids = [panel for row in panel_rows for panel in row if isinstance(panel, Grid)]
    return [tile for grid in grids for row in grid.rows for tile in row.tiles]


def build_viewer_scene(command, model, **settings):
    tab, model = TABS[command].bind_model(settings, model)
    results = JobQueue().run_jobs(model, tab.make_jobs(model))
    return tab.build_viewer_scene(model, results), results


@pytest.mark.parametrize("command", IMAGE_TABS)
def test_every_tile_is_an_image_and_no_latent_is_decoded_again(command):
    decoded_batches = []
    model = dd.guided(make_latent_model(decoded_batches), "bright")
    tab, model = TABS[command].bind_model(SETTINGS_BY_TAB.get(command, {}), model)
    results = JobQueue().run_jobs(model, tab.make_jobs(model))
    scene = tab.build_viewer_scene(model, results)
    player_rows = [keyframe.panels for keyframe in scene.keyframes]
    tiles = list_tiles([*scene.rows_above_player, *player_rows, *scene.panel_rows])
    shapes = {
        tuple(tile.image.shape[1:])
        for tile in tiles
        if tile.image is not None and "8×8" not in tile.caption
    }
    assert shapes == {IMAGE_SHAPE}
    if command != "step":  # Its tiles are computed from a frame, and not stored in one.
        decoded_batches.clear()
        tab.build_viewer_scene(model, results)
        assert not decoded_batches


@pytest.mark.slow
@pytest.mark.parametrize("command", IMAGE_TABS)
def test_every_format_renders(command):
    figure = dd.figure(command, make_latent_model(), **SETTINGS_BY_TAB.get(command, {}))
    formats = TABS[command].list_formats()
    if command == "quality":  # This model has no measured curves.
        formats.remove("csv")
    assert all(map(figure.to_bytes, formats))


def test_slide_decodes_only_its_own_tiles_in_one_batch():
    decoded_batches = []
    figure = dd.figure("compare", make_latent_model(decoded_batches), ddpm_steps=100, frames=4)
    assert not decoded_batches
    figure.to_bytes("svg")
    (batch,) = decoded_batches
    # Two samplers show x_t and x̂₀ at four timesteps. They share the first, and x̂₀ = x₀ at the last.
    assert len(batch) == len(batch.unique(dim=0)) == 2 * 2 * 4 - 2 - 2
    figure.to_bytes("png")
    assert len(decoded_batches) == 1


def test_tiles_show_the_decoded_states_of_their_run():
    scene, results = build_viewer_scene("compare", make_latent_model(), ddpm_steps=3, ddim_steps=3)
    for index, keyframe in enumerate(scene.keyframes):
        frames = results["ddpm"].frames[index], results["ddim"].frames[index]
        states = torch.cat([state for frame in frames for state in (frame.x_t, frame.x0_hat)])
        images = torch.cat([tile.image for tile in list_tiles([keyframe.panels])])
        torch.testing.assert_close(images, decode_by_upsampling(states))


def test_invert_shows_the_autoencoder_error_and_reaches_it():
    scene, results = build_viewer_scene("invert", make_latent_model(), picture="shape:house")
    original = results["original"].output
    expected_psnr = psnr(original, decode_by_upsampling(encode_by_pooling(original)))
    captions = [tile.caption for tile in list_tiles([scene.keyframes[-1].panels])]
    assert expected_psnr < 30
    assert f"autoencoder, {expected_psnr:.0f} dB" in captions
    assert f"reconstruction, PSNR {expected_psnr:.0f} dB" in captions


@pytest.mark.parametrize("strokes", ["sunglasses", "hair-mask"])
def test_edit_keeps_pixels_outside_the_mask_exact(strokes):
    scene, results = build_viewer_scene(
        "edit", make_latent_model(), picture="shape:house", strokes=strokes
    )
    _, sdedit_mask, inpaint_mask = split_edit_masks(results["marks"].output)
    _, result_tile, original_tile = list_tiles([scene.keyframes[-1].panels])
    is_changed = (result_tile.image != original_tile.image).any(1)[0]
    assert torch.equal(is_changed, sdedit_mask | inpaint_mask) and not is_changed.all()


def test_mistakes_says_that_clipping_does_not_suit_latents(tiny):
    for model, is_latent in ((make_latent_model(), True), (tiny, False)):
        footnote = dd.figure("mistakes", model, steps=2).scene.panel_rows[1][1].footnote
        assert ("harms both runs" in footnote) == is_latent


def test_long_prompt_is_truncated_in_the_heading_and_whole_in_the_footer():
    prompt = "a photograph of a cat " * 8 + "at night"
    figure = dd.figure("edit", dd.guided(make_latent_model(labels=[prompt, "a dog"]), prompt))
    assert figure.scene.static_rows[0][1].heading.title == "a photograph of a cat a photogr…"
    assert prompt in figure.footer


def test_slide_averages_an_image_that_it_reduces():
    # Nearest-neighbor reduction would turn these red and blue columns into one of the two colors.
    stripes = torch.tensor([[1.0, -1], [-1, -1], [-1, 1]]).repeat(1, 256)[:, None]
    model = make_latent_model(decode=lambda x: stripes.expand(len(x), 3, 512, 512), encode=None)
    figure = dd.figure("compare", model, ddpm_steps=8, ddim_steps=8)
    pixels = np.array(Image.open(io.BytesIO(figure.to_bytes("png"))).convert("RGB"))
    assert (pixels == (128, 0, 128)).all(2).mean() > 0.2


def test_image_setting_accepts_a_latent():
    model = make_latent_model()
    x_0 = 0.3 * dd.noise(model, [0])
    original = dd.figure("invert", model, picture=x_0, steps=2).results["original"].output
    torch.testing.assert_close(original, model.decode(x_0).clamp(-1, 1), atol=1 / 255, rtol=0)


@pytest.mark.parametrize("command", IMAGE_TABS)
def test_without_encoder_only_tabs_that_encode_are_refused(command):
    model = make_latent_model(encode=None)
    if command in ("invert", "edit"):
        with pytest.raises(UserError, match="needs to encode an image, and mine has no encoder"):
            dd.figure(command, model)
    else:
        assert dd.figure(command, model).scene.panel_rows


@pytest.mark.parametrize(
    ("command", "setting"), [("interpolate", "picture_a"), ("noising", "picture")]
)
def test_without_encoder_an_input_image_is_refused(command, setting):
    with pytest.raises(UserError, match="has no encoder"):
        dd.figure(command, make_latent_model(encode=None), **{setting: "shape:heart"})


@pytest.mark.parametrize(("decoder_gflop", "has_previews"), [(1, True), (1000, False)])
def test_slow_decoder_decodes_no_previews(decoder_gflop, has_previews):
    tab, model = TABS["sweep"].bind_model({"steps": "3"}, make_latent_model())
    model.autoencoder.estimated_gflop = decoder_gflop
    results = JobQueue().run_jobs(model, tab.make_jobs(model))
    unfinished = {name: replace(result, output=None) for name, result in results.items()}
    tiles = list_tiles(tab.build_viewer_scene(model, unfinished).panel_rows)
    previews = [tile.image for tile in tiles if tile.is_preview]
    assert previews and all((image is not None) == has_previews for image in previews)


def test_request_limit_counts_the_decoder():
    tab, model = Compare.bind_model({"ddpm_steps": 10, "ddim_steps": 10}, make_latent_model())
    model.autoencoder.estimated_gflop = 0
    tab.check_cost(model, 20)
    model.autoencoder.estimated_gflop = 2 * model.execution.estimated_gflop
    # x_T, and for each sampler x_t and x̂₀ at 10 timesteps and x₀.
    with pytest.raises(UserError, match=f"takes {20 + 2 * (1 + 2 * 21)} network evaluations"):
        tab.check_cost(model, 20)


def test_decoded_images_count_towards_the_cache_and_are_freed_with_it():
    model, job, job_queue = make_latent_model(), SampleJob(NoiseJob(0), dd.DDIM(2)), JobQueue()
    running_job = job_queue.get_running_job(model, job)
    for dependency in (*running_job.dependencies, running_job):
        dependency.run_time_slice(60)
    initial_bytes = running_job.count_bytes()
    image = weakref.ref(*model.decode_cached([running_job.trajectory.output]))
    assert running_job.count_bytes() == initial_bytes + image().nbytes
    del running_job, dependency
    gc.collect()
    assert image() is None


def test_page_runs_and_exports_a_latent_model():
    resolve_language = LanguageResolver("en")
    server_context = ServerContext([make_latent_model()], "cpu")
    server_context.wait_for_usable_model()
    handlers = Handlers(server_context, UploadStore(resolve_language), resolve_language)
    http_request = SimpleNamespace(
        session_hash="session", headers={}, query_params={}, client=SimpleNamespace(host="::1")
    )
    payload = {"model": "mine", "label": "dark", "settings": {"steps": 3}, "format": "svg"}
    *_, message = handlers.stream_run(TABS["invert"], payload, http_request)
    assert message["state"] == "done"
    assert "autoencoder" in json.loads(message["scene"])["commentary"]
    assert all(handlers.render_thumbnails(TABS["invert"], payload, http_request).values())
    assert handlers.export_figure(TABS["invert"], payload, http_request)["content"]


@pytest.mark.parametrize(("size", "expected"), [(64, "pixelated"), (512, "auto")])
def test_viewer_smooths_only_large_images(browser, size, expected):
    model = make_latent_model(
        decode=lambda x: x[:, :3, :1, :1].expand(-1, -1, size, size), encode=None
    )
    with browser.new_page() as page:
        page.set_content(
            dd.figure("compare", model, ddpm_steps=2, ddim_steps=2).to_bytes("html").decode()
        )
        expect(page.locator("figure img").first).to_have_css("image-rendering", expected)
