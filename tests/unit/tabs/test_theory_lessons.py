"""The training objective, the coordinates of the 2-D tab, and the theory tabs' equations."""

import base64
import json
import math
import re
from itertools import pairwise

import numpy as np
import pytest
import torch

import ddim_demo as dd
from ddim_demo.figures.viewer.encoder import SceneEncoder
from ddim_demo.models.toy_models import get_toy_model
from ddim_demo.models.toy_shapes import VIEW_HALF_WIDTH
from ddim_demo.tabs import TABS, Trajectories2D
from ddim_demo.tabs.density_2d import DENSITY_GRID_SIZE
from ddim_demo.utils.i18n import translate
from tests.support.steps import LINEAR_SCHEDULE
from tests.unit.tabs.test_theory import make_torch_mixture

RING = get_toy_model("ring").mixture
QUICK_PATHS = {"ddpm_steps": 10, "ddim_steps": 10}
QUICK_SETTINGS = {
    "noising": {"steps": 2},
    "step": {},
    "puzzles": {"steps": 2},
    "markov": {"steps": 2},
    "beyond": {"steps": 2},
}


def get_amplitudes(t):
    """Return √ᾱ and √(1 − ᾱ) at timestep `t`."""
    alpha_bar = LINEAR_SCHEDULE.alpha_bar(t)
    return math.sqrt(alpha_bar), math.sqrt(1 - alpha_bar)


def get_view_factors(coordinates, t):
    """Return the factors that convert a position in the view to `coordinates`, and that to x_t."""
    signal, noise = get_amplitudes(t)
    return {"x": (1, 1), "y": (1 / signal, signal), "u": (1, signal + noise)}[coordinates]


def compute_exact_score(x, t):
    x = x.detach().double().requires_grad_()
    return torch.autograd.grad(make_torch_mixture(RING, t).log_prob(x).sum(), x)[0]


@pytest.mark.parametrize("steps", [1, 10])
def test_plotted_losses_and_weights_match_direct_computation(tiny, steps):
    figure = dd.figure("noising", tiny, picture="shape:heart", steps=steps, seed=7)
    _, _, loss_plot, weight_plot = figure.scene.list_panels()
    x_0, eps = figure.results["original"].output, dd.noise(tiny, [7])
    timesteps = loss_plot.series[0].x
    assert (timesteps[0], timesteps[-1]) == (0, 999) and len(timesteps) >= 10
    for index, t in enumerate(timesteps):
        alpha_bar = tiny.schedule.alpha_bar(t)
        signal, noise = math.sqrt(alpha_bar), math.sqrt(1 - alpha_bar)
        x_t = signal * x_0 + noise * eps
        eps_hat = tiny(x_t, t).double()
        x0_hat = (x_t - noise * eps_hat) / signal
        errors = {
            "ε": eps_hat - eps,
            "x₀": x0_hat - x_0,
            "v": (signal * eps_hat - noise * x0_hat) - (signal * eps - noise * x_0),
        }
        expected = {symbol: float(error.square().mean()) for symbol, error in errors.items()}
        losses = {series.label.split("-")[0]: series.y[index] for series in loss_plot.series}
        weights = {series.label.split(":")[0]: series.y[index] for series in weight_plot.series}
        assert losses == pytest.approx(expected, rel=2e-3)
        assert weights == pytest.approx(
            {symbol: loss / expected["x₀"] for symbol, loss in expected.items()}, rel=2e-3
        )


@pytest.mark.parametrize("command", QUICK_SETTINGS)
def test_slide_has_every_display_equation_of_page_in_both_languages(tiny, command):
    scene = dd.figure(command, tiny, **QUICK_SETTINGS[command]).scene
    page_formulas, chinese_formulas = (
        re.findall(r"\$\$(.+?)\$\$", "".join(translate(TABS[command].text, language)), re.S)
        for language in ("en", "zh")
    )
    assert len(page_formulas) >= 3 and chinese_formulas == page_formulas
    slide_tex = " ".join(equation.tex for equation in scene.equations)
    assert [formula for formula in page_formulas if formula not in slide_tex] == []
    assert len(scene.equations) <= 3 and scene.symbols


@pytest.mark.parametrize("coordinates", ["y", "u"])
def test_each_drawn_ddim_segment_is_euler_step_towards_x0_prediction(coordinates):
    scene = dd.figure("paths", coordinates=coordinates, **QUICK_PATHS).scene
    assert len(scene.keyframes) == 11
    for keyframe, next_keyframe in pairwise(scene.keyframes):
        t, s = keyframe.position, next_keyframe.position
        panel, next_panel = keyframe.panels[1], next_keyframe.panels[1]
        zoom, scale = get_view_factors(coordinates, t)
        next_zoom, _ = get_view_factors(coordinates, s)
        start, end = next_zoom * next_panel.trails[: next_panel.visible_frame_count][-2:].double()
        signal, noise = get_amplitudes(t)
        next_signal, next_noise = get_amplitudes(s)
        eps = -noise * compute_exact_score(scale * start, t)
        x0_hat = (scale * start - noise * eps) / signal
        if coordinates == "y":
            displacement = (next_noise / next_signal - noise / signal) * eps
        else:
            tau_step = next_noise / (next_signal + next_noise) - noise / (signal + noise)
            displacement = tau_step * (eps - x0_hat)
        torch.testing.assert_close(end - start, displacement, atol=1e-4, rtol=1e-4)
        drawn_x0 = zoom * panel.x0_predictions.double()
        torch.testing.assert_close(drawn_x0, x0_hat, atol=1e-3, rtol=0)
        assert torch.cosine_similarity(end - start, drawn_x0 - start).min() > 0.9999
        torch.testing.assert_close(zoom * panel.points[0, :4].double(), start, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("coordinates", ["y", "u"])
def test_coordinates_change_paths_and_text_but_not_jobs_or_samples(coordinates):
    model = get_toy_model("ring")
    assert Trajectories2D(coordinates=coordinates).make_jobs(model) == Trajectories2D().make_jobs(
        model
    )
    default_scene = dd.figure("paths", **QUICK_PATHS).scene
    scene = dd.figure("paths", coordinates=coordinates, **QUICK_PATHS).scene
    for panel, default_panel in zip(scene.list_panels(), default_scene.list_panels(), strict=True):
        assert torch.equal(panel.points, default_panel.points)
        assert torch.equal(panel.density, default_panel.density)
        assert (panel.trails - default_panel.trails).abs().max() > 0.1
    assert f"In {coordinates} = " in scene.commentary
    assert scene.equations[-1].tex.startswith(f"{coordinates}_s = {coordinates}_t")


@pytest.mark.parametrize("coordinates", ["x", "y", "u"])
def test_density_and_arrows_follow_coordinates(coordinates):
    t = 199
    scene = dd.figure("paths", coordinates=coordinates, **QUICK_PATHS).scene
    panel, factor = scene.get_keyframe(t).panels[1], math.prod(get_view_factors(coordinates, t))
    axis = VIEW_HALF_WIDTH * ((2 * torch.arange(DENSITY_GRID_SIZE) + 1) / DENSITY_GRID_SIZE - 1)
    cells = torch.stack(torch.meshgrid(axis, -axis, indexing="xy"), -1).double()
    density = make_torch_mixture(RING, t).log_prob(factor * cells).exp()
    torch.testing.assert_close(panel.density.double(), density / density.max(), atol=1e-4, rtol=0)
    positions, arrows = panel.arrows.double().split(2, dim=1)
    assert torch.cosine_similarity(arrows, compute_exact_score(factor * positions, t)).min() > 0.999


def test_segment_from_far_outside_view_keeps_its_direction_in_browser():
    figure = dd.figure("paths", coordinates="y", ddpm_steps=1, ddim_steps=1)
    message = SceneEncoder([]).encode(figure.scene)
    assets = dict(line.split() for line in message["assets"].splitlines())
    key = json.loads(message["scene"])["keyframes"][-1]["panels"][1]["trails"]
    trails = np.frombuffer(base64.b64decode(assets[key]), np.int16).reshape(2, 4, 2) / 1000
    start, end = torch.tensor(trails)
    first_frame, last_frame = figure.results["ddim"].frames
    expected = last_frame.x_t[0, :4] - first_frame.x_t[0, :4] / get_amplitudes(999)[0]
    assert expected.abs().max() > 33  # Beyond the range of the encoding.
    assert torch.cosine_similarity(end - start, expected.double()).min() > 0.99999
    assert start.abs().amax(1).min() > VIEW_HALF_WIDTH


def test_click_starts_path_under_pointer_in_u_and_is_disabled_in_y():
    settings = {"marks": "808080-2-100.25", "trails": 0, **QUICK_PATHS}
    u_panel, y_panel = (
        dd.figure("paths", coordinates=coordinates, **settings).scene.list_panels()[1]
        for coordinates in ("u", "y")
    )
    assert u_panel.canvas and not y_panel.canvas
    click_rounding = VIEW_HALF_WIDTH / 100  # Half of one percent of the view.
    assert u_panel.trails[0, 0].tolist() == pytest.approx([3.2, 1.6], abs=click_rounding)
