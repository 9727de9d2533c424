"""Tests of custom networks and samplers in figures, in notebooks and on the page."""

import io
import re
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from xml.etree import ElementTree

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect
from torch import nn

import ddim_demo as dd
from ddim_demo.jobs.custom_samplers import check_sampler_factories
from ddim_demo.tabs import TABS
from ddim_demo.tabs.context import TabContext
from tests.support.browser import open_page, read_pixels, select_option, wait_for_rerun
from tests.support.commands import QUICK_FLAGS, get_quick_flags
from tests.support.helpers import compute_relative_error, run_command, sample_final

MARKUP_NAME = r"max_t $\x$ </script><b>"
ALPHA_BARS = diffusers.DDPMScheduler().alphas_cumprod


def predict_gaussian_eps(x, t):
    """Return the optimal ε̂ for images with independent N(0, 0.5²) pixels."""
    alpha_bar = ALPHA_BARS[t].view(-1, 1, 1, 1)
    return (1 - alpha_bar).sqrt() * x / (1 - 0.75 * alpha_bar)


@pytest.fixture(scope="module")
def wrapped_model():
    return dd.wrap(predict_gaussian_eps, dd.Schedule.linear(), (3, 8, 8))


class MutatingSampler:
    """A stateful, unhashable DDIM that modifies its input tensors in place."""

    spacing, clip, __hash__ = "trailing", False, None

    def __init__(self, steps):
        self.steps, self.visited_timesteps = steps, []

    def step(self, step_input, draw_noise, previous):
        assert len(self.visited_timesteps) < self.steps and (previous is None) == (
            not self.visited_timesteps
        )
        self.visited_timesteps.append(step_input.t)
        step_input.x_t.zero_()
        step_input.x0_hat.mul_(step_input.alpha_bar_s**0.5).add_(
            (1 - step_input.alpha_bar_s) ** 0.5 * step_input.eps
        )
        return step_input.x0_hat


@dataclass
class BlackSampler:
    """A sampler whose every step returns a black image."""

    steps: int = 3
    spacing: str = "trailing"
    clip: bool = False

    def step(self, step_input, draw_noise, previous):
        return -torch.ones_like(step_input.x_t)


def export_arrays(figure):
    return np.load(io.BytesIO(figure.to_bytes("npz")))


@pytest.mark.parametrize("prediction", ["epsilon", "v", "sample"])
def test_wrapped_function_samples_its_distribution(prediction):
    def predict(x, t):
        assert t.dtype == torch.long and t.shape == (len(x),)
        eps, alpha_bar = predict_gaussian_eps(x, t), ALPHA_BARS[t].view(-1, 1, 1, 1)
        x_0 = 0.25 * alpha_bar.sqrt() * x / (1 - 0.75 * alpha_bar)
        v = alpha_bar.sqrt() * eps - (1 - alpha_bar).sqrt() * x_0
        return {"epsilon": eps, "v": v, "sample": x_0}[prediction]

    model = dd.wrap(predict, dd.Schedule.linear(), shape=(3, 8, 8), prediction=prediction)
    x_T = dd.noise(model, range(20))
    assert compute_relative_error(sample_final(model, x_T, dd.DPMSolver(100)), 0.5 * x_T) < 0.005


def test_wrapped_module_runs_in_eval_mode_and_keeps_its_state(tiny, tiny_directory):
    unet = diffusers.UNet2DModel.from_pretrained(tiny_directory / "unet", dropout=0.5).train()
    unet.conv_in.eval()
    model = dd.wrap(unet, dd.Schedule.linear(), (3, 16, 16), "v_prediction")
    x = dd.noise(model, [0, 1])
    assert (
        compute_relative_error(model(x, 300), tiny(x, 300)) < 1e-4 and not model(x, 1).requires_grad
    )
    assert unet.training and not unet.conv_in.training and unet.conv_in.weight.requires_grad
    nn.init.zeros_(unet.conv_out.weight)  # Simulate further training.
    assert compute_relative_error(model(x, 300), tiny(x, 300)) > 0.1


@pytest.mark.parametrize("command", [name for name, tab in TABS.items() if tab.uses_network])
def test_figure_function_matches_command_for_every_tab(
    command, tiny, tiny_directory, wrapped_model, tmp_path
):
    flags = ["--model", tiny_directory, "--precision=float32", "--out", tmp_path / "a.npz"]
    run_command(*get_quick_flags(command), *flags)
    flag_values = re.findall(r"--([\w-]+)(?:[ =](?!--)(\S+))?", QUICK_FLAGS[command])
    settings = {name.replace("-", "_"): value or True for name, value in flag_values}
    np.testing.assert_equal(
        dict(export_arrays(dd.figure(command, tiny, **settings))), dict(np.load(tmp_path / "a.npz"))
    )
    assert dd.figure(command, wrapped_model, **settings).record.wrapped


def test_image_setting_accepts_path_pillow_image_and_tensor(wrapped_model, tmp_path):
    image = Image.effect_mandelbrot((40, 30), (-2, -1, 1, 1), 20).convert("RGBA")
    image.save(file := tmp_path / "a.png")
    x_0 = dd.read_image(file, wrapped_model)
    for argument in (file, str(file), image, x_0, x_0[0]):
        figure = dd.figure("noising", wrapped_model, picture=argument)
        assert torch.equal(figure.results["original"].output, x_0)
    (exif := Image.Exif())[0x0112] = 6  # Orientation: rotate 90° clockwise.
    image.convert("P").save(file, exif=exif, transparency=0)
    figure = dd.figure("noising", wrapped_model, picture=Image.open(file))
    assert torch.equal(figure.results["original"].output, dd.read_image(file, wrapped_model))


def test_sampler_factory_receives_only_unbound_options(wrapped_model):
    sampler_factories = {"a": lambda steps, eta: dd.DDIM(steps, eta), "b": partial(dd.DDIM, eta=1)}
    check_sampler_factories(sampler_factories)
    for name, eta in (("a", 0.5), ("b", 1)):
        tab = TABS["compare"].from_values(
            {"sampler": name, "eta": 0.5}, context=TabContext(sampler_factories)
        )
        assert tab.make_jobs(wrapped_model)["own"].sampler == dd.DDIM(50, eta)


def test_mutating_sampler_does_not_corrupt_results(tiny):
    sampler = MutatingSampler(5)
    arrays = export_arrays(
        dd.compare(tiny, {"a/b": sampler, "repeated": sampler, "ddim": dd.DDIM(5)})
    )
    for name in ("1", "repeated"):
        for suffix in ("x_t", "x0_hat", "end"):
            np.testing.assert_allclose(
                arrays[f"{name}_{suffix}"], arrays[f"ddim_{suffix}"], atol=1e-5
            )
    assert np.array_equal(arrays["ddim_end"], sample_final(tiny, dd.noise(tiny, [0]), dd.DDIM(5)))


def test_comparison_saves_in_every_format_with_escaped_names(wrapped_model, tmp_path):
    figure = dd.compare(
        wrapped_model, {MARKUP_NAME: BlackSampler(2), "DDPM": dd.DDPM(2)}, seed=3, frames=2
    )
    signatures = {"png": b"\x89PNG", "pdf": b"%PDF", "gif": b"GIF", "html": b"<!doc", "npz": b"PK"}
    for format, signature in (signatures | {"svg": b"<?xml"}).items():
        figure.save(tmp_path / f"a.{format}")
        assert (tmp_path / f"a.{format}").read_bytes().startswith(signature)
    lines = ElementTree.parse(tmp_path / "a.svg").findall(".//{*}text")
    assert MARKUP_NAME in " ".join(line.text for line in lines)
    with pytest.raises(ValueError, match="suffix must be one of"):
        figure.save(tmp_path / "a.jpg")


def test_redo_reproduces_builtin_samplers_and_rejects_custom_code(
    tiny, tiny_directory, wrapped_model, tmp_path
):
    def redo_comparison(model, samplers):
        dd.compare(model, samplers, seed=5, frames=2).save(tmp_path / "a.png")
        run_command(
            "redo", tmp_path / "a.png", "--model", tiny_directory, "--out", tmp_path / "b.png"
        )

    redo_comparison(tiny, {"A": dd.DDIM(np.int64(3), eta=0.5), "B": dd.Heun(2, clip=True)})
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()
    with pytest.raises(ValueError, match="the sampler 'ddim', which only the Python program"):
        redo_comparison(tiny, {"ddim": BlackSampler()})
    with pytest.raises(ValueError, match="the wrapped model 'mine'"):
        redo_comparison(wrapped_model, {"DDIM": dd.DDIM(2)})


class NoReturnSampler(BlackSampler):
    def step(self, step_input, draw_noise, previous):
        step_input.x_t + 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: dd.compare(model, [dd.DDIM()]), "samplers must map names to samplers"),
        (lambda model: dd.compare(model, {}), "from 1 to 6 samplers"),
        (
            lambda model: dd.compare(model, {"a": BlackSampler}),
            r"BlackSampler\(20\), got the class",
        ),
        (
            lambda model: dd.compare(model, {"a": SimpleNamespace(step=0, steps=2)}),
            "has no spacing",
        ),
        (
            lambda model: dd.compare(model, {"a": NoReturnSampler()}),
            "must return x_s.*got NoneType",
        ),
        (lambda model: dd.compare(model, {"a": BlackSampler(0)}), "steps must be an integer"),
        (lambda model: dd.compare(model, {"a\nb": BlackSampler()}), "one line"),
        (lambda model: dd.compare(model, {"a": BlackSampler()}, seed=-1), "Seed must be"),
        (
            lambda model: dd.compare(predict_gaussian_eps, {"a": BlackSampler()}),
            "dd.load or dd.wrap",
        ),
        (
            lambda model: dd.figure("invert", model, picture=torch.full(model.shape, 200.0)),
            "from 0 to 255",
        ),
        (lambda model: dd.figure("invert", model, stps=3), "no setting 'stps'"),
        (lambda model: dd.launch([model], {"a": BlackSampler()}), "must be a class or a function"),
        (
            lambda model: dd.launch([dd.wrap(lambda x, t: x, model.schedule, (2,))]),
            r"model\.shape must be",
        ),
        (
            lambda model: dd.wrap(lambda x, t: x[:, :1], model.schedule, model.shape),
            r"got \(2, 1, 8, 8\)",
        ),
        (lambda model: dd.wrap(predict_gaussian_eps, [0.1], model.shape), "must be a dd.Schedule"),
        (lambda model: dd.wrap(predict_gaussian_eps, model.schedule, 8), "one sample's"),
        (
            lambda model: dd.wrap(predict_gaussian_eps, model.schedule, model.shape, "noise"),
            "prediction must be",
        ),
    ],
)
def test_invalid_argument_raises_descriptive_error(wrapped_model, call, message):
    with pytest.raises(ValueError, match=message):
        call(wrapped_model)


def test_reprs_are_single_line_and_progress_bar_counts_steps(wrapped_model, capsys):
    steps = list(dd.sample(wrapped_model, dd.noise(wrapped_model, [0]), dd.DDIM(4), progress=True))
    dd.final(dd.invert(wrapped_model, steps[-1].x_next, 3, progress=True))
    assert repr(steps[0]) == "Step(t=999, s=749, x_t, eps, x0_hat, x_next: (1, 3, 8, 8))"
    assert repr(wrapped_model) == "mine on CPU · float32"
    assert {"4/4", "3/3"} <= set(capsys.readouterr().err.split())


@pytest.mark.parametrize("in_notebook", [True, False])
def test_html_figure_player_works_offline(browser, tiny, tmp_path, in_notebook):
    figure = dd.compare(tiny, {"DDIM": dd.DDIM(4), MARKUP_NAME: BlackSampler()}, seed=2)
    html = figure._repr_mimebundle_()["text/html"].encode()
    html = b"<meta charset=utf-8>" + html if in_notebook else figure.to_bytes("html")
    (tmp_path / "a.html").write_bytes(html)
    page, errors = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: request.url.startswith("http") and errors.append(request))
    page.goto((tmp_path / "a.html").as_uri())
    view = page.frames[-1]
    expect(view.locator(".stage h2 b")).to_have_text(["DDIM", MARKUP_NAME])
    assert not read_pixels(view.locator(".stage img").last).any()
    view.locator(".scrubber").fill("0")
    assert np.array_equal(
        read_pixels(view.locator(".stage img").first), dd.to_image(dd.noise(tiny, [2]))
    )
    page.wait_for_function(
        "(window[0] ?? window).document.body.offsetHeight <= (window[0] ?? window).innerHeight + 10"
    )
    page.close()
    assert not errors


@pytest.fixture(scope="module")
def server(wrapped_model, tiny):
    samplers = {MARKUP_NAME: BlackSampler, "mutating": MutatingSampler, "heun": BlackSampler}
    page = dd.launch(models=[wrapped_model, tiny], samplers=samplers, block=False)
    yield page
    page.close()


def test_page_runs_custom_samplers_and_models(page):
    view = open_page(page, "?ddpm_steps=4&ddim_steps=3")
    expect(view.locator(".stage h2 b")).to_have_text(["DDPM", MARKUP_NAME])
    expect(view.locator(".footer-text")).to_have_text("mine on CPU · float32")
    assert not read_pixels(view.locator(".stage img").last).any()

    wait_for_rerun(view, lambda: select_option(page, "Model", "tiny"))
    final_pixels = {}
    for name in ("mutating", "ddim", "heun"):
        wait_for_rerun(view, lambda name=name: select_option(page, "Second sampler", name))
        final_pixels[name] = read_pixels(view.locator(".stage img").last)
    assert (
        np.abs(final_pixels["mutating"] - final_pixels["ddim"]).max()
        <= 1
        < final_pixels["ddim"].max()
    )
    assert not final_pixels["heun"].any()  # The custom sampler replaces the built-in one.
    with page.expect_download() as download:
        view.get_by_role("button", name="PNG").click()
    with pytest.raises(ValueError, match="the sampler 'heun'"):
        run_command("redo", download.value.path(), "--out", "never.png")
