"""Each tab's commentary agrees with its results, over ten seeds and at extreme settings."""

import re
from itertools import product

import pytest
import torch

import ddim_demo as dd
from ddim_demo.diffusion.metrics import compute_block_std_variation
from ddim_demo.diffusion.noise import sample_gaussian
from ddim_demo.jobs.base import Trajectory
from ddim_demo.models.toy_models import get_toy_model
from ddim_demo.models.toy_shapes import POINT_COUNT
from ddim_demo.tabs import Invert
from tests.support.helpers import save_random_checkpoint

SEEDS = range(100, 110)
GAUSSIANITY_PHRASES = {
    "gaussian": "has the uniform std",
    "wrong_std": "whose std is 1",
    "structured": "its std varies",
}


@pytest.fixture(scope="module")
def short_schedule_model(tmp_path_factory):
    """Return a random model with T = 12, on which the maximum step count is cheap."""
    checkpoint_directory = tmp_path_factory.mktemp("short_schedule")
    schedule = {"num_train_timesteps": 12, "beta_end": 0.5, "prediction_type": "v_prediction"}
    save_random_checkpoint(checkpoint_directory, schedule)
    return dd.load(checkpoint_directory, "cpu", "float32")


@pytest.fixture
def generate_cases(faces, short_schedule_model):
    """Return a generator function that yields (model, settings, figure) for a tab.

    It runs `base_settings` on the default model for each of `SEEDS`, and then every combination of
    `extreme_values` on `short_schedule_model`.
    """

    def generate_tab_cases(command, base_settings, seed_setting="seed", **extreme_values):
        for seed in SEEDS:
            settings = base_settings | {seed_setting: seed}
            yield faces, settings, dd.figure(command, faces, **settings)
        for values in product(*extreme_values.values()):
            settings = dict(zip(extreme_values, values, strict=True))
            figure = dd.figure(command, short_schedule_model, **settings)
            yield short_schedule_model, settings, figure

    return generate_tab_cases


def parse_decimals(figure):
    return [float(text) for text in re.findall(r"\d+\.\d+", figure.scene.commentary)]


def compute_rmse(a, b):
    """Return the RMSE for pixel values in [0, 1], independently of `metrics.rmse`."""
    return float((a.clamp(-1, 1) - b.clamp(-1, 1)).square().mean().sqrt() / 2)


def find_gaussianity_claims(commentary):
    return [claim for claim, phrase in GAUSSIANITY_PHRASES.items() if phrase in commentary]


def test_compare_commentary_matches_dependence_on_step_noise(generate_cases):
    base_settings = {"ddpm_steps": 12, "ddim_steps": 6, "eta": 0}
    extreme_values = {"ddpm_steps": (1, 2, 12), "ddim_steps": (1, 12), "eta": (0, 0.05, 1)}
    for model, settings, figure in generate_cases("compare", base_settings, **extreme_values):
        commentary, results = figure.scene.commentary, figure.results
        reseeded_results = dd.figure("compare", model, **settings, noise_seed=77).results
        changed_jobs = {
            name
            for name in results
            if not torch.equal(results[name].output, reseeded_results[name].output)
        }
        if 1 in (settings["ddpm_steps"], settings["ddim_steps"]):
            assert "one step" in commentary
            one_step_jobs = {name for name in results if results[name].network_call_count == 1}
            assert one_step_jobs and not changed_jobs & one_step_jobs
            for name in one_step_jobs:
                assert compute_rmse(results[name].output, results[name].frames[0].x0_hat) < 1e-5
        elif settings["eta"] == 0:
            assert "is deterministic" in commentary
            assert changed_jobs == {"ddpm"}
        elif settings["eta"] < 1:
            assert "both samples change" in commentary
            assert changed_jobs == {"ddpm", "ddim"}
        elif settings["ddpm_steps"] == settings["ddim_steps"]:
            assert "RMSE" in commentary and parse_decimals(figure) == [0]
            assert compute_rmse(results["ddpm"].output, results["ddim"].output) < 5e-4
        else:
            assert "the same number of steps" in commentary
            assert changed_jobs == {"ddpm", "ddim"}
            assert results["ddpm"].network_call_count != results["ddim"].network_call_count


@pytest.mark.slow
def test_compare_commentary_reports_unstable_x0_only_for_long_ddpm_runs(faces):
    for steps, is_unstable in ((2, False), (200, True)):
        commentary = dd.figure("compare", faces, ddpm_steps=steps, ddim_steps=10).scene.commentary
        assert ("fluctuates" in commentary) == is_unstable


@pytest.mark.parametrize("sampler", ["ddim", "heun"])
@pytest.mark.parametrize(("steps", "first_timestep"), [(1, 0), (2, 500)])
def test_compare_commentary_reports_low_first_timestep_of_leading_spacing(
    tiny, sampler, steps, first_timestep
):
    settings = {"sampler": sampler, "ddpm_steps": 10, "ddim_steps": steps}
    commentary = dd.figure("compare", tiny, spacing="leading", **settings).scene.commentary
    assert f"starts at t = {first_timestep}," in commentary and "mean of x₀" not in commentary
    for other_settings in ({"spacing": "trailing"}, {"spacing": "leading", "ddim_steps": 10}):
        figure = dd.figure("compare", tiny, **settings | other_settings)
        assert "expects signal" not in figure.scene.commentary


def test_interpolate_commentary_matches_norms_and_adjacent_frame_rmse(generate_cases):
    base_settings = {"steps": 2, "frames": 3}
    extreme_values = {"frames": (3, 4, 24), "seed_b": (3, 4), "steps": (1, 12), "ddpm": (True,)}
    cases = generate_cases("interpolate", base_settings, "seed_a", **extreme_values)
    for _, settings, figure in cases:
        slerp_x_T, lerp_x_T = (
            figure.results[name].output.flatten(1) for name in ("slerp_start", "linear_start")
        )
        if settings.get("seed_b") == 3:  # Equal to the default `seed_a`.
            assert "the same x_T" in figure.scene.commentary and torch.allclose(slerp_x_T, lerp_x_T)
            continue
        norm_ratio, *reported_rmses = parse_decimals(figure)
        slerp_norms, lerp_norms = slerp_x_T.norm(dim=1), lerp_x_T.norm(dim=1)
        assert slerp_norms.max() < 1.1 * slerp_norms.min()
        assert norm_ratio == pytest.approx(float(lerp_norms.min() / slerp_norms.mean()), abs=0.02)
        job_names = ("slerp", "ddpm") if settings.get("ddpm") else ()
        outputs = [figure.results[name].output for name in job_names]
        expected_rmses = [compute_rmse(images[1:], images[:-1]) for images in outputs]
        assert reported_rmses == pytest.approx(expected_rmses, abs=0.006)


@pytest.mark.slow
def test_sweep_commentary_matches_rmse_between_first_and_last_column(generate_cases, monkeypatch):
    # The commentary does not use the converged run, so shorten it.
    monkeypatch.setattr("ddim_demo.tabs.sweep.CONVERGED_STEPS", 1)
    cases = generate_cases("sweep", {"steps": "2, 4"}, steps=("1", "1, 2", "1, 12", "11, 12"))
    observed_outcomes = set()
    for _, settings, figure in cases:
        min_steps, *other_step_counts = settings["steps"].split(", ")
        outputs = {name: trajectory.output for name, trajectory in figure.results.items()}
        rmses = [
            compute_rmse(outputs[f"eta_{eta}_at_{min_steps}"], outputs[f"eta_{eta}_at_{steps}"])
            for steps in other_step_counts
            for eta in (0, 1)
        ]
        assert parse_decimals(figure) == pytest.approx(rmses, abs=0.006)
        if rmses:
            eta_0_rmse, eta_1_rmse = rmses
            is_eta_0_more_consistent = eta_1_rmse > 1.5 * eta_0_rmse
            observed_outcomes.add(is_eta_0_more_consistent)
            assert ("more consistent" in figure.scene.commentary) == is_eta_0_more_consistent
        else:
            assert "identity" not in figure.scene.commentary
    assert observed_outcomes == {False, True}


@pytest.mark.slow
def test_quality_commentary_matches_pixel_std(generate_cases):
    cases = generate_cases("quality", {"calls": 1}, calls=(1, 12), sampler=("heun", "sigma_hat"))
    for _, _, figure in cases:
        batches = [trajectory.output.clamp(-1, 1) / 2 for trajectory in figure.results.values()]
        expected_stds = [batch.std(0).mean().item() for batch in batches[:3]]
        assert parse_decimals(figure) == pytest.approx(expected_stds, abs=0.006)


@pytest.mark.slow
def test_non_markovian_commentary_matches_pixel_std(generate_cases):
    for _, _, figure in generate_cases("markov", {"steps": 2}, steps=(2, 6), eta=(0, 1)):
        eta_1_std = figure.results["eta_1"].output.clamp(-1, 1).std(0).mean().item() / 2
        assert parse_decimals(figure) == pytest.approx([eta_1_std, 0], abs=0.006)
        assert eta_1_std > 0.01


def test_mistakes_commentary_lists_mistakes_with_small_rmse(generate_cases):
    listed_count = 0
    for _, _, figure in generate_cases("mistakes", {"steps": 3}, steps=(1, 2, 12)):
        outputs = [trajectory.output for trajectory in figure.results.values()]
        rmses = [compute_rmse(*pair) for pair in zip(outputs[::2], outputs[1::2], strict=True)]
        listed_numbers = re.findall(r"\d", figure.scene.commentary.partition(".")[0])
        assert listed_numbers == [
            str(number) for number, rmse in enumerate(rmses, 1) if rmse < 0.01
        ]
        listed_count += len(listed_numbers)
    assert listed_count > 0


@pytest.mark.slow
def test_single_step_commentary_variances_sum_to_total(generate_cases):
    for _, _, figure in generate_cases("step", {}, t=(11,), s=(-1, 10), eta=(0, 1)):
        eps_coefficient, sigma, total_variance = parse_decimals(figure)
        assert eps_coefficient**2 + sigma**2 == pytest.approx(total_variance, abs=0.003)


@pytest.mark.slow
def test_derivation_matches_ddpm_at_eta_one_and_marginal_at_every_eta(generate_cases):
    for _, _, figure in generate_cases("puzzles", {"steps": 2}, steps=(1, 12), eta=(0, 1)):
        assert dict(figure.scene.arrays["gaps"])[1] < 1e-3
        means_and_variances = torch.tensor([row[-2:] for row in figure.scene.arrays["matching"]])
        assert means_and_variances.std(0).max() < 1e-6


@pytest.mark.slow
def test_equivalences_hold_to_rounding_error(generate_cases):
    for _, _, figure in generate_cases("beyond", {"steps": 2}, steps=(1, 12)):
        assert max(figure.scene.arrays["gaps"]) < 1e-9


def test_trajectories_commentary_matches_path_length_and_inlier_percentage():
    cases = [{"seed": seed, "ddpm_steps": 20, "ddim_steps": 10} for seed in SEEDS]
    cases += [
        {"shape": shape, "ddim_steps": steps, "ddpm_steps": 1, "eta": eta}
        for shape, steps, eta in product(("ring", "moons", "spiral"), (1, 1000), (0, 1))
    ]
    for settings in cases:
        figure = dd.figure("paths", **settings)
        mixture = get_toy_model(settings.get("shape", "ring")).mixture
        percentages = map(int, re.findall(r"(\d+)%", figure.scene.commentary))
        columns = zip(("ddpm", "ddim"), parse_decimals(figure), percentages, strict=True)
        for job_name, mean_length, inlier_percentage in columns:
            positions = torch.cat([frame.x_t for frame in figure.results[job_name].frames])
            total_length = (positions[1:] - positions[:-1]).norm(dim=2).sum().item()
            assert mean_length == pytest.approx(total_length / POINT_COUNT, abs=0.06)
            distances = (positions[-1][:, None] - mixture.means).norm(dim=2).min(1).values
            inlier_count = (distances < 3 * mixture.spread).sum().item()
            assert inlier_percentage == pytest.approx(100 * inlier_count / POINT_COUNT, abs=0.7)


@pytest.mark.parametrize(
    ("top_std", "bottom_std", "expected_claim"),
    [
        (1, 1, "gaussian"),
        (0.93, 0.93, "gaussian"),
        (1.07, 1.07, "gaussian"),
        (0.87, 0.87, "wrong_std"),
        (1.13, 1.13, "wrong_std"),
        (0.2, 1.4, "structured"),  # The overall std is 1.
    ],
)
def test_invert_commentary_classifies_synthetic_x_T(tiny, top_std, bottom_std, expected_claim):
    x_T = sample_gaussian((3, 64, 64), [1])
    x_T[..., :32, :] *= top_std
    x_T[..., 32:, :] *= bottom_std
    commentary = Invert().format_commentary(tiny, {"refined_up": Trajectory(output=x_T)})
    assert find_gaussianity_claims(commentary) == [expected_claim]


@pytest.mark.parametrize(
    ("image_std", "control_std", "is_out_of_distribution"),
    [(1.3, 1, True), (1.3, 0.6, False), (1, 1, False), (1, 0.6, False)],
)
def test_invert_commentary_attributes_deviation_to_image_only_if_control_is_gaussian(
    tiny, image_std, control_std, is_out_of_distribution
):
    noise = sample_gaussian((3, 64, 64), [1])
    results = {
        "refined_up": Trajectory(output=image_std * noise),
        "control_up": Trajectory(output=control_std * noise),
    }
    commentary = Invert(picture="shape:heart").format_commentary(tiny, results)
    assert ("outside the training distribution" in commentary) == is_out_of_distribution


@pytest.mark.slow
def test_invert_commentary_matches_statistics_of_inverted_x_T(generate_cases):
    base_settings = {"picture": "shape:house", "steps": 3, "refine": 1}
    extreme_values = {"steps": (1, 12), "refine": (1, 8), "add_noise": (False, True)}
    for model, _, figure in generate_cases("invert", base_settings, **extreme_values):
        x_T = figure.results["refined_up"].output
        noise_variation = compute_block_std_variation(dd.noise(model, [0]))
        if compute_block_std_variation(x_T) > 3.5 * noise_variation:
            expected_claim = "structured"
        else:
            expected_claim = "wrong_std" if abs(x_T.std() - 1) > 0.1 else "gaussian"
        assert find_gaussianity_claims(figure.scene.commentary) == [expected_claim]


@pytest.mark.slow
def test_edit_commentary_reports_no_change_only_without_strokes(generate_cases):
    cases = generate_cases("edit", {"level": 100}, level=(0, 11), strokes=("none", "sunglasses"))
    for _, settings, figure in cases:
        original, edited = figure.results["original"].output, figure.results["edit"].output
        assert torch.equal(original[..., :2, :], edited[..., :2, :])
        has_no_strokes = settings.get("strokes") == "none"
        assert ("changes nothing" in figure.scene.commentary) == has_no_strokes
        assert torch.equal(original, edited) == has_no_strokes


def test_large_variance_is_named_and_scales_only_the_added_noise(tiny):
    scene = dd.figure("compare", tiny, ddpm_steps=3, ddim_steps=3, eta=1, variance="large").scene
    assert scene.keyframes[0].panels[0].heading.title == "DDPM σ̂"
    assert "in place of σz" in scene.symbols and "adds more noise" in scene.commentary


@pytest.mark.parametrize("eta", [0, 0.5, 1])
def test_forward_process_is_called_non_markovian_only_below_eta_1(tiny, eta):
    assert ("non-Markovian" in dd.figure("markov", tiny, eta=eta).scene.title) == (eta < 1)


@pytest.mark.parametrize(
    ("settings", "expected_equation"),
    [({}, "an Euler step"), ({"eta": 1}, "eq. 12"), ({"sampler": "heun"}, "Heun step")],
)
def test_paths_show_the_equation_of_the_selected_sampler(settings, expected_equation):
    scene = dd.figure("paths", coordinates="u", ddpm_steps=5, ddim_steps=5, **settings).scene
    assert expected_equation in repr(scene.equations)
    assert ("Neither panel" in scene.commentary) == bool(settings)


def test_quality_names_a_sampler_with_another_spacing(tiny):
    scene = dd.figure("quality", tiny, calls=3, sampler="heun").scene
    assert "Heun: quadratic spacing, not trailing." in scene.conclusion


def test_beyond_footer_omits_the_unused_guidance_scale(faces):
    assert "scale" not in dd.figure("beyond", dd.guided(faces, "glasses"), steps=2).footer
