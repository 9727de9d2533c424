"""The tabs' results, scenes and validation errors agree with independently computed values."""

import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ddim_demo as dd
from ddim_demo.diffusion.faulty_samplers import IncorrectDDIM
from ddim_demo.diffusion.identities import compose_two_steps, solve_mean_coefficients
from ddim_demo.diffusion.interpolation import compute_cross_fade
from ddim_demo.diffusion.metrics import mse, psnr
from ddim_demo.diffusion.noise import make_step_noise
from ddim_demo.figures.heatmap import to_heatmap
from ddim_demo.figures.scene import Heading, Plot, Scene, Series
from ddim_demo.figures.viewer.encoder import SceneEncoder
from ddim_demo.images.sources import EXAMPLE_LABELS, EmbeddedImage
from ddim_demo.jobs.base import Trajectory
from ddim_demo.serving.job_queue import JobQueue
from ddim_demo.tabs import TABS, Derivation, Interpolate, Mistakes, SingleStep, Trajectories2D
from ddim_demo.tabs.compare import Compare
from ddim_demo.tabs.invert import Invert
from ddim_demo.tabs.sweep import Sweep
from tests.support.helpers import make_ring_mixture, sample_final, save_random_checkpoint
from tests.support.steps import LINEAR_SCHEDULE, descending_timesteps, take_step


def run_jobs(tab, model):
    return JobQueue().run_jobs(model, tab.make_jobs(model))


@given(descending_timesteps, st.floats(0, 1))
def test_derived_coefficients_match_ddim_step_and_training_marginal(timesteps, eta):
    alpha_bar_t, _, alpha_bar_s = map(LINEAR_SCHEDULE.alpha_bar, timesteps)
    x_0, eps, z = torch.eye(3, dtype=torch.float64)  # With basis vectors, x_s holds coefficients.
    ddim = dd.DDIM(eta=eta)
    k, m = solve_mean_coefficients(alpha_bar_t, alpha_bar_s, ddim.sigma(alpha_bar_t, alpha_bar_s))
    x_s = take_step(ddim, x_0, eps, alpha_bar_t, alpha_bar_s, z)
    x_t = math.sqrt(alpha_bar_t) * x_0 + math.sqrt(1 - alpha_bar_t) * eps
    torch.testing.assert_close(x_s, k * x_0 + m * x_t + ddim.sigma(alpha_bar_t, alpha_bar_s) * z)
    assert [x_s[0], x_s[1:].square().sum()] == pytest.approx(
        [math.sqrt(alpha_bar_s), 1 - alpha_bar_s]
    )


@given(descending_timesteps, st.floats(0, 1))
def test_two_steps_equal_single_step_with_larger_sigma(timesteps, eta):
    alpha_bar_t, alpha_bar_u, alpha_bar_s = map(LINEAR_SCHEDULE.alpha_bar, timesteps)
    x_0, eps, z_1, z_2 = torch.eye(4, dtype=torch.float64)
    x_u = take_step(dd.DDIM(eta=eta), x_0, eps, alpha_bar_t, alpha_bar_u, z_1)
    eps_u = (x_u - math.sqrt(alpha_bar_u) * x_0) / math.sqrt(1 - alpha_bar_u)
    x_s = take_step(dd.DDIM(eta=eta), x_0, eps_u, alpha_bar_u, alpha_bar_s, z_2)
    two_steps = compose_two_steps(eta, alpha_bar_t, alpha_bar_u, alpha_bar_s)
    assert [two_steps.eps_coefficient, two_steps.sigma] == pytest.approx(
        [x_s[1].item(), x_s[2:].norm().item()], abs=1e-9
    )
    assert two_steps.eps_coefficient**2 + two_steps.sigma**2 == pytest.approx(1 - alpha_bar_s)
    assert two_steps.sigma >= two_steps.single_step_sigma - 1e-12


@pytest.mark.parametrize(
    ("eta", "expected"),
    [
        (0, (0.586219, 0, 0)),
        (0.5, (0.456882, 0.367303, 0.291089)),
        (1, (0.068710, 0.582179, 0.582179)),
    ],
)
def test_two_steps_from_600_to_200_match_reference_values(eta, expected):
    two_steps = compose_two_steps(eta, *map(LINEAR_SCHEDULE.alpha_bar, (600, 400, 200)))
    assert (
        two_steps.eps_coefficient,
        two_steps.sigma,
        two_steps.single_step_sigma,
    ) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("s", [-1, 0, 399])
def test_single_step_terms_sum_to_x_s(tiny, s):
    tab = SingleStep(t=400, s=s, eta=0.7, picture="shape:heart")
    (grid,) = tab.build_scene(tiny, run_jobs(tab, tiny)).panel_rows[0]
    *terms, x_s = (tile.image for tile in grid.rows[1].tiles)
    torch.testing.assert_close(sum(terms), x_s)


def test_ddim_step_matches_ddpm_only_at_eta_one(tiny):
    tab = Derivation(steps=10)
    max_errors = tab.compute_max_errors(tiny, run_jobs(tab, tiny)["ddpm"], [0.9, 1])
    assert max_errors[1] < 1e-4 and max_errors[0.9] > 0.1


@pytest.mark.parametrize("mistake", ["neighbour", "clamp", "variance", "stale"])
def test_incorrect_ddim_matches_reference_implementation(mistake):
    model = make_ring_mixture(0.3)
    x = x_T = dd.noise(model, [0]).double()
    z = make_step_noise(x_T, [1])
    for t in range(999, 0, -100):
        s = t - (1 if mistake == "neighbour" else 100)
        alpha_bar_t, alpha_bar_s = map(LINEAR_SCHEDULE.alpha_bar, (t, s))
        eps = model(x, t)
        x_0 = (x - (1 - alpha_bar_t) ** 0.5 * eps) / alpha_bar_t**0.5
        sigma = (
            0.5 * ((1 - alpha_bar_s) / (1 - alpha_bar_t) * (1 - alpha_bar_t / alpha_bar_s)) ** 0.5
        )
        x = (
            alpha_bar_s**0.5 * (x_0.clamp(-1, 1) if mistake == "stale" else x_0)
            + (1 - alpha_bar_s - sigma**2) ** 0.5 * eps
        )
        x = x + sigma ** (2 if mistake == "variance" else 1) * z()
        x = x.clamp(-1, 1) if mistake == "clamp" else x
    torch.testing.assert_close(
        sample_final(model, x_T, IncorrectDDIM(10, 0.5, mistake=mistake), [1]), x
    )


@pytest.mark.parametrize("mistake", ["neighbour", "clamp", "variance", "stale"])
def test_mistakes_tab_runs_differ_only_by_mistake(mistake):
    # This model's x̂₀ exceeds [−1, 1], so clipping has an effect.
    model = Trajectories2D().get_builtin_model()
    results, x_T = run_jobs(Mistakes(steps=10, seed=3), model), dd.noise(model, [3])
    eta = 1 if mistake == "variance" else 0
    correct_sample = sample_final(model, x_T, dd.DDIM(10, eta, clip=mistake == "stale"), [3])
    incorrect_sample = sample_final(model, x_T, IncorrectDDIM(10, eta, mistake=mistake), [3])
    assert torch.equal(results[f"{mistake}_right"].output, correct_sample)
    assert torch.equal(results[f"{mistake}_wrong"].output, incorrect_sample)
    for baseline in (correct_sample, sample_final(model, x_T, dd.DDIM(10, eta), [3])):
        assert (incorrect_sample - baseline).abs().mean() > 0.01


def test_mistakes_change_output_of_bundled_model(cartoon):
    results = run_jobs(Mistakes(steps=20), cartoon)
    for mistake, min_mse in {"neighbour": 0.1, "clamp": 1e-3, "variance": 1e-3}.items():
        assert mse(results[f"{mistake}_right"].output, results[f"{mistake}_wrong"].output) > min_mse


def test_reconstruction_depends_only_on_x_T_and_edit_preserves_unmasked_half(tiny):
    results = run_jobs(Invert(picture="shape:house", steps=6, edit="left", seed=9), tiny)
    x_0, x_T, edited = (results[name].output for name in ("original", "refined_up", "edited_down"))
    assert torch.equal(x_T, dd.final(dd.invert(tiny, x_0, 6, 3, "quadratic", [0])))
    assert torch.equal(
        results["refined_down"].output, sample_final(tiny, x_T, dd.DDIM(6, spacing="quadratic"))
    )
    assert torch.equal(edited[..., 8:], x_0[..., 8:]) and mse(edited, x_0) > 0.01


@pytest.mark.slow
def test_inversion_recovers_seed_noise_at_default_precision(faces):
    for seed in range(3):
        tab = Invert(picture="shape:heart", seed=seed)
        results = run_jobs(tab, faces)
        cosine = torch.cosine_similarity(
            results["seed_up"].output.ravel(), dd.noise(faces, [seed]).ravel(), 0
        )
        assert cosine > 0.98
        heading = tab.build_scene(faces, results).panel_rows[0][0].heading
        assert heading.subtitle == f"cosine similarity {cosine:.2f}"


@pytest.mark.parametrize("example", EXAMPLE_LABELS)
def test_example_reconstruction_psnr_is_at_least_40_db(faces, example):
    results = run_jobs(*Invert.bind_model({"picture": example, "find_seed": False}, faces))
    assert psnr(results["original"].output, results["refined_down"].output) >= 40
    assert results["refined_up"].network_call_count <= 61


@pytest.mark.parametrize(
    ("settings", "is_gaussian", "is_out_of_distribution"),
    [
        ({}, True, False),
        ({"picture": "shape:heart"}, False, True),
        ({"spacing": "trailing", "add_noise": False}, False, False),
    ],
)
@pytest.mark.slow
def test_invert_commentary_reports_whether_x_T_is_gaussian(
    faces, settings, is_gaussian, is_out_of_distribution
):
    tab = Invert(find_seed=False, **settings)
    commentary = tab.build_scene(faces, run_jobs(tab, faces)).commentary
    assert ("uniform std of Gaussian noise" in commentary) == is_gaussian
    assert ("outside the training distribution" in commentary) == is_out_of_distribution


@pytest.mark.parametrize(
    ("settings", "expected_title", "equation_count"),
    [
        ({}, "Fixed-point inversion and DDIM reconstruction", 2),
        ({"methods": True}, "Fixed-point inversion compared with DDIM inversion", 3),
        ({"steps": 1}, "Forward process and one DDIM step, without inversion", 2),
    ],
)
def test_invert_slide_names_method_that_ran(tiny, settings, expected_title, equation_count):
    figure = dd.figure("invert", tiny, **{"picture": "shape:house", "steps": 3} | settings)
    assert figure.scene.title == expected_title
    assert len(figure.scene.equations) == equation_count
    has_inversion = figure.results["refined_up"].network_call_count > 0
    assert ("Fixed-point" in expected_title) == has_inversion
    assert "Fixed-point iterations = 3 · Spacing: quadratic" in figure.footer


def test_invert_shows_error_map_without_other_methods(tiny):
    figure = dd.figure("invert", tiny, picture="shape:house", steps=3, methods=False)
    x_0, reconstruction = (figure.results[name].output for name in ("original", "refined_down"))
    errors = (x_0 - reconstruction.clamp(-1, 1)).abs().mean(1, keepdim=True) / 2
    for grid in (figure.scene.keyframes[-1].panels[0], figure.scene.static_rows[0][0]):
        tile = grid.rows[0].tiles[-1]
        assert tile.caption.startswith("abs error")
        torch.testing.assert_close(tile.image, to_heatmap(errors / 0.25))


@pytest.mark.slow
def test_interpolation_endpoints_match_seed_sample_and_input_image(cartoon, tmp_path):
    face = sample_final(cartoon, dd.noise(cartoon, [5]), dd.DDPM(20), [5])
    dd.to_image(face[0]).save(tmp_path / "face.png")
    tab = Interpolate(
        frames=4,
        steps=20,
        picture_b=EmbeddedImage.from_tensor(dd.read_image(tmp_path / "face.png", cartoon)),
    )
    images = run_jobs(tab, cartoon)["slerp"].output
    seed_sample = sample_final(
        cartoon, dd.noise(cartoon, [tab.seed_a]), dd.DDIM(20, spacing="quadratic")
    )
    assert psnr(images[:1], seed_sample) > 35 and psnr(images[-1:], face) > 40
    torch.testing.assert_close(
        compute_cross_fade(images)[1], (2 * images[0].clamp(-1, 1) + images[3].clamp(-1, 1)) / 3
    )


@pytest.mark.slow
def test_sweep_is_more_consistent_across_step_counts_at_eta_zero(cartoon):
    results = run_jobs(Sweep(steps="10, 40"), cartoon)
    mse_by_eta = {
        prefix: mse(results[f"{prefix}_at_10"].output, results[f"{prefix}_at_40"].output)
        for prefix in ("eta_0", "eta_1")
    }
    assert mse_by_eta["eta_0"] < mse_by_eta["eta_1"] / 4


@pytest.mark.parametrize("shape", ["ring", "moons", "spiral"])
def test_2d_samplers_reach_data_with_different_path_lengths(shape):
    model = Trajectories2D(shape=shape).get_builtin_model()
    results, path_lengths = run_jobs(Trajectories2D(shape=shape, ddim_steps=100), model), {}
    for job_name, trajectory in results.items():
        path_lengths[job_name] = (
            torch.cat([frame.x_t for frame in trajectory.frames]).diff(dim=0).norm(dim=2).sum()
        )
        assert (
            torch.cdist(trajectory.output[0], model.mixture.means).min(1).values.quantile(0.98)
            < 3 * model.mixture.spread
        )
    assert path_lengths["ddpm"] > 10 * path_lengths["ddim"]


def get_gallery_captions(tab):
    model = Trajectories2D(shape="ring").get_builtin_model()
    (galleries,) = tab.build_scene(model, run_jobs(tab, model)).panel_rows
    return [[tile.caption for tile in gallery.rows[0].tiles] for gallery in galleries]


@pytest.mark.parametrize("ddim_steps", [10, 20, 50, 100, 1000])
def test_galleries_align_when_samplers_share_timesteps(ddim_steps):
    ddpm_captions, ddim_captions = get_gallery_captions(Compare(ddim_steps=ddim_steps))
    assert ddpm_captions == ddim_captions and len(set(ddim_captions)) == 8
    assert (ddim_captions[0], ddim_captions[-1]) == ("t = 999", "x₀")


def test_short_run_shows_each_state_once_under_its_timestep():
    ddpm_captions, ddim_captions = get_gallery_captions(Compare(ddpm_steps=6, ddim_steps=3))
    assert ddim_captions == [
        caption if index % 2 == 0 else "" for index, caption in enumerate(ddpm_captions)
    ]


def test_galleries_show_separate_timesteps_when_too_few_are_shared():
    ddpm_captions, ddim_captions = get_gallery_captions(
        Compare(ddpm_steps=4, ddim_steps=3, frames=4)
    )
    assert ddpm_captions == ["t = 999", "t = 749", "t = 249", "x₀"]
    assert ddim_captions == ["t = 999", "t = 665", "t = 332", "x₀"]


@pytest.fixture(scope="module")
def grayscale_model(tmp_path_factory):
    """Return a random model with one channel, non-square images and T = 12."""
    checkpoint_directory = tmp_path_factory.mktemp("grayscale")
    schedule = {"num_train_timesteps": 12, "beta_end": 0.5}
    save_random_checkpoint(
        checkpoint_directory, schedule, in_channels=1, out_channels=1, sample_size=(8, 12)
    )
    return dd.load(checkpoint_directory, "cpu", "float32")


@pytest.mark.parametrize("tab_class", TABS.values())
def test_defaults_adapt_to_model_and_scene_accepts_partial_results(grayscale_model, tab_class):
    tab, model = tab_class.bind_model({}, grayscale_model if tab_class.uses_network else None)
    jobs = tab.make_jobs(model)
    results = JobQueue().run_jobs(model, jobs)
    for finished_count in range(len(jobs) + 1):
        partial_results = {
            name: results[name] if index < finished_count else Trajectory()
            for index, name in enumerate(jobs)
        }
        payload = SceneEncoder([]).encode(tab.build_scene(model, partial_results))
    asset_keys = payload["asset_keys"].split()
    assert set(asset_keys) == {line[:16] for line in payload["assets"].splitlines()} != set()
    assert not SceneEncoder(asset_keys).encode(tab.build_scene(model, results))["assets"]


@pytest.mark.parametrize(
    ("tab_class", "values", "message"),
    [
        (Compare, {"ddim_steps": 0}, "DDIM steps must be an integer in [1, 1000], got 0"),
        (
            Compare,
            {"ddpm_steps": 1001},
            "DDPM steps must be an integer in [1, 1000], got 1001",
        ),
        (Compare, {"eta": 1.5}, "η must be a number in [0, 1], got 1.5"),
        (Compare, {"eta": "nan"}, "η must be a number in [0, 1], got 'nan'"),
        (Compare, {"seed": None}, "Seed must be an integer in [0, 4294967295], got an empty value"),
        (Compare, {"seed": 1.5}, "Seed must be an integer"),
        (Compare, {"spacing": "even"}, "one of trailing, leading, quadratic"),
        (Compare, {"speed": 1}, "no setting 'speed'"),
        (Sweep, {"steps": "10, many"}, "comma-separated integers, got 'many'"),
        (Sweep, {"steps": "5, 10, 15, 20.5, 25, 30, 40, 50"}, "got '20.5'"),
        (Sweep, {"steps": "1 2 3 4 5 6 7 8 9"}, "at most 8"),
        (Sweep, {"steps": " "}, "got an empty value"),
        (Sweep, {"steps": "0, 5"}, "in [1, 1000], got 0"),
        (Compare, {"sampler": "euler"}, "one of ddim, ddpm, dpm_solver, heun"),
        (Sweep, {"steps": "10, 2000"}, "in [1, 1000], got 2000"),
        (Trajectories2D, {"marks": "808080-2-200.200-300.200"}, "coordinates in [0, 100], got 300"),
        (SingleStep, {"t": 5, "s": 5}, "s must be below"),
        (Invert, {"picture": "data:image/png;base64," + "A" * 9000}, "must be a file or one of"),
        (Invert, {"picture": "/etc/hostname"}, "must be a file or one of"),
    ],
)
def test_invalid_setting_error_names_setting_and_constraint(tiny, tab_class, values, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        tab_class.from_values(values).make_jobs(tiny)


@pytest.mark.parametrize("text", ["10，20、50", "１０；２０　５０", "[10, 20, 50]", "50 10,20,"])
def test_step_counts_accept_common_separators_and_full_width_digits(text):
    assert Sweep.from_values({"steps": text}).parse_step_counts() == [10, 20, 50]


@pytest.mark.parametrize(
    ("tab", "hint"),
    [
        (Sweep(steps="10, 20, 50, 100, 1000"), "Lower Step counts."),
        (Compare(sampler="heun", ddim_steps=3000), "Lower DDPM steps or Heun steps."),
        (Interpolate(steps=1000), "Lower Frames or Steps."),
        (Invert(steps=1000, refine=8), "Lower Steps or Fixed-point iterations."),
    ],
)
def test_cost_limit_error_names_settings_to_lower(tiny, tab, hint):
    with pytest.raises(ValueError, match=f"allows 6000 at a time. {hint}$"):
        tab.check_cost(tiny, 6000)


@pytest.mark.parametrize(
    ("sampler_key", "job_name", "sampler", "call_count"),
    [
        ("heun", "heun", dd.Heun(6, "leading"), 11),
        ("dpm_solver", "dpm_solver", dd.DPMSolver(6, "leading"), 6),
        ("ddpm", "ddpm_right", dd.DDPM(6, "small", "leading"), 6),
    ],
)
def test_compare_runs_selected_sampler_in_right_column(
    tiny, sampler_key, job_name, sampler, call_count
):
    tab = Compare(sampler=sampler_key, seed=2, ddpm_steps=3, ddim_steps=6, spacing="leading")
    results = run_jobs(tab, tiny)
    assert torch.equal(
        results[job_name].output, sample_final(tiny, dd.noise(tiny, [2]), sampler, [2])
    )
    assert tab.make_jobs(tiny)[job_name].estimate_network_calls() == call_count
    subtitles = [
        grid.heading.subtitle for grid in tab.build_scene(tiny, results).keyframes[-1].panels
    ]
    assert subtitles == ["3 steps, 3 NFE", f"6 steps, {call_count} NFE"]


@pytest.mark.parametrize(
    ("sampler_key", "expected_label"),
    [
        ("ddim", "DDIM steps"),
        ("ddpm", "Second DDPM steps"),
        ("dpm_solver", "DPM-Solver++(2M) steps"),
        ("heun", "Heun steps"),
    ],
)
def test_steps_label_footer_and_errors_name_selected_sampler(tiny, sampler_key, expected_label):
    tab = Compare(sampler=sampler_key, ddpm_steps=2, ddim_steps=3)
    assert tab.get_setting_labels() == {"ddim_steps": expected_label}
    footer = tab.build_figure(tiny, run_jobs(tab, tiny)).footer
    assert footer.startswith(f"Model: tiny · Seed 3 · DDPM steps = 2 · {expected_label} = 3")
    for invalid_steps in (0, 1001, "many"):
        with pytest.raises(ValueError, match=f"^{re.escape(expected_label)} must"):
            Compare.from_values({"sampler": sampler_key, "ddim_steps": invalid_steps})


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("sampler_key", ["ddim", "ddpm", "dpm_solver", "heun"])
def test_eta_is_unused_exactly_where_it_does_not_change_sample(tiny, sampler_key, steps):
    baseline_tab, tab = (
        Compare(sampler=sampler_key, ddpm_steps=1, ddim_steps=steps, eta=eta) for eta in (0, 0.5)
    )
    baseline_results, results = run_jobs(baseline_tab, tiny), run_jobs(tab, tiny)
    job_name = tab.right_job_name
    has_effect = not torch.equal(baseline_results[job_name].output, results[job_name].output)
    assert ("eta" not in tab.list_unused_settings()) == has_effect
    assert ("η = 0.5" in tab.build_figure(tiny, results).footer) == has_effect


@pytest.mark.parametrize(
    ("sampler_key", "sampler_name"),
    [("ddim", "DDIM"), ("ddpm", "DDPM"), ("dpm_solver", "DPM-Solver++(2M)"), ("heun", "Heun")],
)
def test_compare_slide_has_equation_of_selected_sampler(tiny, sampler_key, sampler_name):
    figure = dd.figure("compare", tiny, sampler=sampler_key, ddpm_steps=2, ddim_steps=2)
    names = [equation.name for equation in figure.scene.equations]
    assert any(name.startswith(f"{sampler_name} step") for name in names)
    assert figure.to_bytes("svg")  # Raises if mathtext cannot parse an equation.


def test_plot_accepts_list_series():
    plot = Plot(Heading(), "t", "y", [Series("a line", [0, 1], [1, 2])])
    assert "<svg" in SceneEncoder([]).encode(Scene("A title", [[plot]]))["scene"]
