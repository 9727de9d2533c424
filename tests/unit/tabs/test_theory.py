"""The formulas of the theory tabs and the 2-D tab agree with independent derivations."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal

import ddim_demo as dd
from ddim_demo.diffusion.equivalences import (
    compute_rho,
    compute_score,
    compute_tau,
    take_flow_step,
    take_ode_step,
)
from ddim_demo.diffusion.identities import compute_forward_coefficients
from ddim_demo.diffusion.samplers import StepInput
from ddim_demo.figures.scene import PointCloud
from ddim_demo.models.toy_models import get_toy_model
from ddim_demo.models.toy_shapes import VIEW_HALF_WIDTH
from ddim_demo.tabs import Trajectories2D
from tests.support.helpers import make_ring_mixture, sample_final
from tests.support.steps import LINEAR_SCHEDULE, descending_timesteps, take_step


@given(descending_timesteps, st.floats(0, 1))
def test_forward_coefficients_match_least_squares_fit(timesteps, eta):
    alpha_bar_t, _, alpha_bar_s = map(LINEAR_SCHEDULE.alpha_bar, timesteps)
    x_0, eps, z = torch.eye(3, dtype=torch.float64)
    x_t = math.sqrt(alpha_bar_t) * x_0 + math.sqrt(1 - alpha_bar_t) * eps
    x_s = take_step(dd.DDIM(eta=eta), x_0, eps, alpha_bar_t, alpha_bar_s, z)
    solution = torch.linalg.lstsq(torch.stack([x_s, x_0], 1), x_t).solution
    assert compute_forward_coefficients(eta, alpha_bar_t, alpha_bar_s) == pytest.approx(
        solution.tolist(), abs=1e-7
    )
    assert compute_forward_coefficients(1, alpha_bar_t, alpha_bar_s) == pytest.approx(
        (math.sqrt(alpha_bar_t / alpha_bar_s), 0), abs=1e-7
    )


@given(descending_timesteps, st.booleans())
def test_ode_and_flow_euler_steps_match_ddim(timesteps, is_final_step):
    t, _, s = timesteps
    alpha_bar_t, alpha_bar_s = (
        LINEAR_SCHEDULE.alpha_bar(t),
        LINEAR_SCHEDULE.alpha_bar(-1 if is_final_step else s),
    )
    x_0, eps = torch.eye(2, dtype=torch.float64)
    x_t = math.sqrt(alpha_bar_t) * x_0 + math.sqrt(1 - alpha_bar_t) * eps
    for take_euler_step in (take_ode_step, take_flow_step):
        x_s = take_euler_step(StepInput(x_t, eps, x_0, alpha_bar_t, alpha_bar_s, t, s, None))
        assert x_s.tolist() == pytest.approx(
            [math.sqrt(alpha_bar_s), math.sqrt(1 - alpha_bar_s)], abs=1e-9
        )
    # The tab's text defines u and τ in terms of y and ρ.
    assert compute_rho(alpha_bar_t) == pytest.approx(math.sqrt(1 / alpha_bar_t - 1))
    assert compute_tau(alpha_bar_t) == pytest.approx(
        compute_rho(alpha_bar_t) / (1 + compute_rho(alpha_bar_t))
    )
    u = x_t / math.sqrt(alpha_bar_t) / (1 + compute_rho(alpha_bar_t))
    torch.testing.assert_close(
        u, (1 - compute_tau(alpha_bar_t)) * x_0 + compute_tau(alpha_bar_t) * eps
    )


def make_torch_mixture(mixture, t):
    """Return the marginal of `mixture` at timestep `t` as a `torch.distributions` object."""
    alpha_bar, means = mixture.schedule.alpha_bar(t), mixture.means.double()
    normal = Normal(alpha_bar**0.5 * means, (alpha_bar * mixture.spread**2 + 1 - alpha_bar) ** 0.5)
    return MixtureSameFamily(Categorical(torch.ones(len(means)).double()), Independent(normal, 1))


@given(st.integers(0, 999))
def test_score_equals_gradient_of_log_density(t):
    mixture = make_ring_mixture(0.3, 20)
    x = dd.noise(mixture, [t]).double().requires_grad_()
    log_p = make_torch_mixture(mixture, t).log_prob(x)
    torch.testing.assert_close(mixture.compute_log_density(x, t), log_p)
    (gradient,) = torch.autograd.grad(log_p.sum(), x)
    torch.testing.assert_close(compute_score(mixture(x, t), LINEAR_SCHEDULE.alpha_bar(t)), gradient)


@given(st.integers(20, 999), st.floats(0, 8))
def test_guided_score_equals_gradient_of_guided_log_density(t, w):
    model = get_toy_model("ring")
    x, distribution = (
        dd.noise(model, [t]).double().requires_grad_(),
        make_torch_mixture(model.mixture, t),
    )
    log_posteriors = distribution.component_distribution.log_prob(x[..., None, :]).log_softmax(-1)
    log_class_probability = log_posteriors[..., model.mixture.means[:, 1] > 0.1].logsumexp(-1)
    (gradient,) = torch.autograd.grad(
        (distribution.log_prob(x) + w * log_class_probability).sum(), x
    )
    score = compute_score(dd.guided(model, "top", w)(x, t), LINEAR_SCHEDULE.alpha_bar(t))
    torch.testing.assert_close(score, gradient, atol=1e-3, rtol=1e-4)


def test_guidance_row_ignores_selected_guidance_scale(faces):
    figure = dd.figure("beyond", dd.guided(faces, "glasses", 5), steps=3, seed=1)
    for w in (0, 2):
        expected = sample_final(
            dd.guided(faces.shared, "glasses", w), dd.noise(faces, [1]), dd.DDIM(3)
        )
        assert torch.equal(figure.results[f"scale_{w}"].output, expected)
    max_errors = figure.scene.arrays["gaps"]
    assert len(max_errors) == 4 and all(0 < error < 1e-9 for error in max_errors)


def test_unconditional_model_shows_guidance_on_toy_mixture(tiny):
    panels = dd.figure("beyond", tiny).scene.list_panels()
    point_clouds = [panel for panel in panels if isinstance(panel, PointCloud)]
    top_fractions = [float((panel.points[0, :, 1] > 0.5).float().mean()) for panel in point_clouds]
    assert top_fractions[0] == pytest.approx(3 / 8, abs=0.06) and min(top_fractions[2:]) > 0.99


@pytest.mark.parametrize(("eta", "arc_count"), [(0, 4), (0.9, 4), (1, 0)])
def test_diagram_has_arcs_from_x0_unless_eta_is_one(tiny, eta, arc_count):
    diagram, _ = dd.figure("markov", tiny, eta=eta).scene.list_panels()
    assert sum(arrow.is_curved for arrow in diagram.arrows) == arc_count
    node_labels = [node.label for node in diagram.nodes if node.kind == "large"]
    assert node_labels == 2 * ["x₀", "199", "399", "599", "799", "999"]


def test_2d_tab_tracks_start_point_and_shows_posterior_mean_and_score():
    scene = dd.figure("paths", marks="808080-2-75.25", trails=1).scene
    mixture, point_clouds = get_toy_model("ring").mixture, scene.get_keyframe(499).panels
    distribution = make_torch_mixture(mixture, 499)
    assert len(point_clouds) == 2
    for point_cloud in point_clouds:
        assert point_cloud.trails[0, -1].tolist() == pytest.approx([VIEW_HALF_WIDTH / 2] * 2)
        x_t = point_cloud.trails[point_cloud.visible_frame_count - 1].double()
        log_likelihoods = distribution.component_distribution.log_prob(x_t[:, None])
        posterior_mean = log_likelihoods.softmax(-1) @ mixture.means.double()
        # The tolerance covers the components' variance, which `posterior_mean` ignores.
        assert (point_cloud.x0_predictions - posterior_mean).abs().max() < 0.02
        positions, arrows = point_cloud.arrows.double().requires_grad_().split(2, dim=1)
        (gradients,) = torch.autograd.grad(distribution.log_prob(positions).sum(), positions)
        assert torch.cosine_similarity(arrows, gradients).min() > 0.999


@pytest.mark.parametrize("sampler", ["ddim", "ddpm", "heun"])
def test_both_samplers_converge_to_user_drawn_shape(sampler):
    t_shape = "808080-2-25.25-75.25_808080-2-50.50-50.90"
    figure = dd.figure("paths", marks=t_shape, sampler=sampler)
    assert len(figure.results) == 2
    for trajectory in figure.results.values():
        x, y = trajectory.output[0].T
        is_on_horizontal = ((y - 1.6).abs() < 0.4) & (x.abs() < 2)
        is_on_vertical = (x.abs() < 0.4) & (y < 0.4) & (y > -3)
        assert (is_on_horizontal | is_on_vertical).float().mean() > 0.98
        assert float(is_on_horizontal.float().mean()) == pytest.approx(50 / 90, abs=0.07)
    assert "your drawing" in figure.footer and "shape" not in figure.footer.lower()


def test_footer_omits_shape_setting_if_drawing_replaces_it():
    # The footer lists only non-default values, so `shape` must differ from its default.
    settings = {"shape": "moons", "ddpm_steps": 2, "ddim_steps": 2}
    shape_entry = Trajectories2D.get_specs()["shape"].describe_value("moons")
    assert shape_entry in dd.figure("paths", **settings).footer
    assert shape_entry not in dd.figure("paths", **settings, marks="808080-2-25.25-75.25").footer


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: make_ring_mixture(0.1),
        lambda: dd.wrap(lambda x, t: x, dd.Schedule.linear(), (2,)),
        lambda: dd.wrap(lambda x, t: x, dd.Schedule.linear(), (200, 2)),
        lambda: torch.nn.Linear(2, 2),
    ],
    ids=["mixture", "wrapped point", "wrapped point cloud", "module"],
)
def test_2d_tab_rejects_model_argument(make_model):
    with pytest.raises(ValueError, match=r"cannot use model=\w+\. Omit model"):
        dd.figure("paths", make_model(), ddpm_steps=2, ddim_steps=2)
