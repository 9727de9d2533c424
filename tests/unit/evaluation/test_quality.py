"""Quality evaluation end to end: the bundled models' curves, the command, the API and the tab."""

import json
import shutil
from statistics import mean

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ddim_demo as dd
from ddim_demo.api.figures import compute_figure
from ddim_demo.api.quality import make_reference_reader
from ddim_demo.evaluation import sample_cache
from ddim_demo.evaluation.metrics import compute_pixel_std
from ddim_demo.evaluation.reference_images import ReferenceFiles
from ddim_demo.evaluation.results import load_stored_curves
from ddim_demo.evaluation.sliced_wasserstein import SLICED_WASSERSTEIN
from ddim_demo.figures.export_options import ExportOptions
from ddim_demo.figures.record import Record
from ddim_demo.tabs import TABS, Quality
from ddim_demo.tabs.context import TabContext
from ddim_demo.tabs.quality_figure import fit_sampler_to_budget
from tests.support.helpers import (
    estimate_diversity,
    extract_tiles,
    run_command,
    sample_final,
    save_random_checkpoint,
)
from tests.support.images import make_disc_images
from tests.support.paths import STORED_DIRECTORY

# The quantiles and the pixel std (key "spread") of the bundled models' reference images.
REFERENCE_SUMMARY_PATH = STORED_DIRECTORY / "cartoon-set-summary.npz"


def sample_quantized_images(model, sampler, sample_count):
    """Sample the seeds from 0 and quantize the images to 8 bits, as the evaluation does."""
    seeds = range(sample_count)
    images = sample_final(model, dd.noise(model, seeds), sampler, seeds)
    return (images.clamp(-1, 1) * 127.5 + 127.5).round() / 127.5 - 1


def estimate_reference_distance(images):
    quantiles = np.load(REFERENCE_SUMMARY_PATH)["quantiles"]
    features = SLICED_WASSERSTEIN.extract_features(images)
    return SLICED_WASSERSTEIN.estimate_distance(features, torch.tensor(quantiles).float())


def get_stored_point(curves, sampler_name, step_count):
    (curve,) = (curve for curve in curves.curves if curve.title == sampler_name)
    (point,) = (point for point in curve.points if point.steps == step_count)
    return point


def assert_significantly_greater(estimate, baseline):
    assert estimate.value - baseline.value > 2 * (estimate.error + baseline.error)


@pytest.mark.parametrize("model_fixture", ["faces", "cartoon"])
@pytest.mark.slow
def test_stored_distance_is_higher_with_sigma_hat(request, model_fixture):
    curves = load_stored_curves(request.getfixturevalue(model_fixture))
    noisy, clean = (get_stored_point(curves, name, 5).distance for name in ("DDPM σ̂", "DDPM"))
    assert_significantly_greater(noisy, clean)


@pytest.mark.slow
def test_distance_detects_residual_noise_of_sigma_hat(cartoon):
    noisy, clean = (
        estimate_reference_distance(sample_quantized_images(cartoon, dd.DDPM(5, variance), 64))
        for variance in ("large", "small")
    )
    assert_significantly_greater(noisy, clean)


@pytest.mark.parametrize("model_fixture", ["faces", "cartoon"])
@pytest.mark.slow
def test_stored_point_of_bundled_model_is_reproducible(request, model_fixture):
    model = request.getfixturevalue(model_fixture)
    curves = load_stored_curves(model)
    point = get_stored_point(curves, "DDIM", 3)
    images = sample_quantized_images(model, dd.DDIM(point.steps), curves.samples)
    assert estimate_reference_distance(images) == pytest.approx(point.distance, abs=0.002)
    reference_std = float(np.load(REFERENCE_SUMMARY_PATH)["spread"])
    assert estimate_diversity(images, reference_std) == pytest.approx(point.variety, abs=0.003)


@pytest.mark.slow
def test_sample_grids_show_diversity_loss_across_ten_seed_ranges(faces):
    results_per_figure = [
        dd.figure("quality", faces, seed=12 * index, calls=3).results for index in range(10)
    ]
    ddpm_stds, ddim_stds, _, long_run_stds = (
        [compute_pixel_std(results[name].output) for results in results_per_figure]
        for name in results_per_figure[0]
    )
    assert max(ddpm_stds + ddim_stds) < long_run_stds[0]
    # This holds on average, but not for every grid of 12 samples.
    assert mean(ddpm_stds) < 0.95 * mean(ddim_stds)


@given(st.integers(1, 300))
def test_sample_grid_uses_most_steps_within_call_budget(faces, call_budget):
    assert fit_sampler_to_budget(dd.Heun, call_budget, faces).steps == (call_budget + 1) // 2
    assert fit_sampler_to_budget(dd.DDPM, call_budget, faces).steps == call_budget
    guided_model = dd.guided(faces, "glasses")
    assert fit_sampler_to_budget(dd.DDIM, 2 * call_budget, guided_model).steps == call_budget


@pytest.fixture
def data_directory(tmp_path):
    """A directory of 20 images, each with a caption file."""
    directory = tmp_path / "data"
    directory.mkdir()
    for index, image in enumerate(make_disc_images(20, 0, size=16)):
        dd.to_image(image).save(directory / f"{index}.png")
        (directory / f"{index}.txt").write_text("a caption")
    return directory


def test_non_image_files_do_not_count_toward_max_count(data_directory, tiny):
    assert len(ReferenceFiles(data_directory, tiny.image_shape).read_images(max_count=12)) == 12


@pytest.mark.slow
def test_quality_command_resumes_and_redo_needs_no_data(data_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    save_random_checkpoint(tmp_path / "model", {"prediction_type": "v_prediction"})
    figure_path, json_path = tmp_path / "figure.png", tmp_path / "curves.json"
    model_flags = ["--model", tmp_path / "model"]
    arguments = ["quality", *model_flags, "--precision=float32", "--calls=2", "--out", figure_path]
    measure_flags = ["--data", data_directory, "--steps=1，2", "--samples=20", "--json", json_path]
    requested_batches, sample_batch = [], sample_cache.sample_batch

    def fail_on_fourth_batch(model, sampler, seeds, report_progress):
        requested_batches.append((sampler, seeds))
        if len(requested_batches) == 4:
            raise OSError("interrupted")
        return sample_batch(model, sampler, seeds, report_progress)

    monkeypatch.setattr(sample_cache, "sample_batch", fail_on_fourth_batch)
    with pytest.raises(OSError, match="interrupted"):
        run_command(*arguments, *measure_flags)
    assert "Compared with 20-step DDPM" in run_command(*arguments, *measure_flags)
    # Each point has two batches. The points are the long run and 3 samplers at 2 step counts.
    assert len(requested_batches) - 1 == len(set(requested_batches)) == 2 * (1 + 3 * 2)

    model = dd.load(tmp_path / "model", precision="float32")
    stored_curves = json.loads(json_path.read_text())
    samples = sample_final(model, dd.noise(model, range(20)), dd.DDIM(2)).clamp(-1, 1)
    reference_images = make_disc_images(20, 0, size=16)
    expected_diversity = float(samples.std(0).mean() / reference_images.std(0).mean())
    stored_diversity = stored_curves["curves"][1]["points"][1]["variety"][0]
    assert stored_diversity == pytest.approx(expected_diversity, rel=0.01)
    assert Record.read(figure_path).settings["curves"] == stored_curves

    shutil.rmtree(data_directory)
    run_command("redo", figure_path, *model_flags, "--out", tmp_path / "redone.png")
    assert figure_path.read_bytes() == (tmp_path / "redone.png").read_bytes()
    assert len(extract_tiles(figure_path)) == 4 * 12

    # The figure of a smaller measurement shows only that measurement's curve.
    run_command(*arguments, "--samples=8", "--steps=1", "--curves-of=heun")
    assert len(Record.read(figure_path).settings["curves"]["curves"]) == 1
    # The page loads the larger measurement, but shows reference images only if started with --data.
    tab = Quality(calls=2).make_figure_tab(model, load_stored_curves(model))
    assert tab.curves.real_pictures == 20 and not tab.real


class DoubleCallSampler:
    """DDIM with one redundant network call per step."""

    spacing, clip = "trailing", False

    def __init__(self, steps):
        self.steps = steps

    def step(self, step_input, draw_noise, previous):
        step_input.model(step_input.x_t, step_input.t)
        return dd.DDIM().step(step_input, draw_noise)


def test_custom_sampler_is_measured_without_data_and_its_name_is_escaped(tiny):
    name = "$x_t$ <b>&"
    samplers = {"DDIM": dd.DDIM, name: DoubleCallSampler}
    figure = dd.quality(tiny, samplers, steps=[1, 3], samples=8, calls=2)
    ddim_curve, custom_curve = figure.scene.arrays["curve_1"], figure.scene.arrays["curve_2"]
    assert custom_curve[:2].tolist() == [[1, 3], [2, 6]]
    assert np.array_equal(ddim_curve[2:], custom_curve[2:])
    assert "matches" not in figure.scene.conclusion and name in figure.scene.conclusion
    assert figure.to_bytes("svg").decode().count("$x_t$ &lt;b&gt;&amp;") >= 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 5}, "steps must be a list of 1 to 10 step counts, got 5"),
        ({"steps": [3, 0]}, r"steps\[1\] must be an integer in \[1, 1000\], got 0"),
        ({"samples": 10**6}, r"samples must be an integer in \[8, 50000\], got 1000000"),
        ({"measure": "is"}, "measure must be one of sliced, dinov2, fid, kid, or a function, got"),
        ({"inception_weights": __file__}, "omitted unless the measure is fid or kid"),
        ({"measure": "fid", "inception_weights": "none.pth"}, "an existing file, got 'none.pth'"),
        ({"data": "nowhere"}, "directory nowhere does not exist"),
        ({"calls": 0}, "NFE budget must be"),
        ({"samplers": {"DDIM": dd.DDIM(5)}}, "a class or a function that takes steps="),
        ({"samplers": [dd.DDIM]}, "samplers must map names to sampler classes or functions"),
        ({"samplers": {}}, "from 1 to 6 samplers"),
    ],
)
def test_invalid_argument_is_rejected_before_sampling(tiny, options, message, monkeypatch):
    monkeypatch.delattr(sample_cache, "split_seeds")
    with pytest.raises(ValueError, match=message):
        dd.quality(tiny, **{"samplers": {"DDIM": dd.DDIM}} | options)


def test_page_shows_custom_sampler_and_reference_images_of_matching_model_only(
    tiny, cartoon, data_directory
):
    context = TabContext(
        {"custom": DoubleCallSampler}, make_reference_reader(data_directory, "tiny")
    )
    for model, last_title in ((tiny, "Real images"), (cartoon, "DDPM")):
        tab = TABS["quality"].from_values({"calls": 1}, context=context)
        grids = compute_figure(tab, model, ExportOptions(), progress=False).scene.panel_rows[0]
        assert [grid.heading.title for grid in grids] == ["DDPM", "DDIM", "custom", last_title]
    tab, model = TABS["paths"].bind_model({"ddim_steps": 3}, None, context)
    figure = compute_figure(tab, model, ExportOptions(), progress=False)
    assert "6 NFE" in figure.scene.list_panels()[1].heading.subtitle
