"""Custom measures, large sets, what the figure says of each measure, and the Table 1 command."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import ddim_demo as dd
from ddim_demo.cli.curve_samplers import describe_cost
from ddim_demo.evaluation import custom_metric, metrics, sample_cache
from ddim_demo.evaluation.plan import EvaluationPlan
from ddim_demo.evaluation.results import Curves, load_stored_curves
from ddim_demo.figures.record import Record
from tests.support.helpers import read_csv_rows, run_command
from tests.support.images import make_disc_images
from tests.unit.evaluation.test_quality_scene import build_scene

SAMPLERS = {"DDPM": dd.DDPM, "DDIM": dd.DDIM}
QUICK_OPTIONS = {"steps": [1, 2], "samples": 20, "long_steps": 3, "calls": 1, "progress": False}


@pytest.fixture(autouse=True)
def isolate_work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def reference_pixels():
    """Write 30 images to the directory `data`, and return them as uint8 (N, H, W, C)."""
    Path("data").mkdir()
    images = list(map(dd.to_image, make_disc_images(30, 0, size=16)))
    for index, image in enumerate(images):
        image.save(f"data/{index}.png")
    return np.stack(images)


def brightness_gap(samples, reference):
    return samples.mean() - reference.mean()


def test_callable_gets_whole_uint8_sets_once_per_point(tiny, reference_pixels, monkeypatch):
    monkeypatch.setattr(metrics, "DEFAULT_REFERENCE_COUNT", 8)
    calls = []

    def measure(samples, reference):
        calls.append((samples, reference))
        return torch.tensor(len(calls) / 4)

    figure = dd.quality(tiny, SAMPLERS, data="data", measure=measure, **QUICK_OPTIONS)
    assert len(calls) == 1 + 2 * 2
    for samples, reference in calls:
        assert samples.shape == (20, 16, 16, 3) and samples.dtype == reference.dtype == np.uint8
        assert sorted(map(np.ndarray.tobytes, reference)) == sorted(
            map(np.ndarray.tobytes, reference_pixels)
        )
        assert not reference.flags.writeable
    assert figure.scene.arrays["curve_2"][2].tolist() == [1, 1.25]


def test_custom_measure_figure_claims_nothing_and_can_be_redone(tiny, tiny_directory):
    figure = dd.quality(tiny, SAMPLERS, measure=brightness_gap, **QUICK_OPTIONS)
    plot = figure.scene.list_plots()[1]
    assert (plot.heading.title, plot.heading.subtitle) == ("brightness_gap", "N = 20")
    assert not any(series.errors for series in plot.series)
    assert not any(word in figure.scene.conclusion for word in ("DDIM", "distance", "Compared"))
    # Without data, the long run is compared with an independent one, and not with itself.
    assert plot.series[-1].y[0] != 0
    figure.save("figure.png")
    figure.save("curves.csv")
    assert {row["standard_error"] for row in read_csv_rows("curves.csv", "brightness_gap")} == {""}
    curves = Curves.model_validate(Record.read(Path("figure.png")).settings["curves"])
    assert math.isnan(curves.long_run.distance.error)
    run_command("redo", "figure.png", "--model", tiny_directory, "--out=redone.csv")
    assert Path("redone.csv").read_bytes() == Path("curves.csv").read_bytes()


def test_latent_model_is_scored_on_decoded_images(reference_pixels):
    def decode(latents):
        return torch.nn.functional.interpolate(latents[:, :3], scale_factor=4)

    model = dd.wrap(lambda x, t: x / 4, dd.Schedule.linear(), (4, 4, 4), "sample", decode=decode)
    figure = dd.quality(model, SAMPLERS, data="data", **QUICK_OPTIONS)
    pixel_std = float(decode(dd.noise(model, range(20)) / 4).std(0).mean())
    expected = pixel_std / (reference_pixels / 127.5).std(0, ddof=1).mean()
    assert figure.scene.arrays["curve_2"][4, 0] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("result", [None, "1", math.nan, np.zeros(2)])
def test_invalid_result_of_measure_is_rejected(tiny, result):
    with pytest.raises(ValueError, match="The result of measure must be a finite number"):
        dd.quality(tiny, SAMPLERS, measure=lambda *_: result, **QUICK_OPTIONS)


def test_sample_count_whose_array_exceeds_limit_is_rejected(tiny, monkeypatch):
    monkeypatch.setattr(custom_metric, "MAX_IMAGE_SET_BYTES", 10 * 16 * 16 * 3)
    with pytest.raises(ValueError, match=r"samples must be an integer in \[8, 10\], got 20"):
        dd.quality(tiny, SAMPLERS, measure=brightness_gap, **QUICK_OPTIONS)


@pytest.mark.parametrize(("sample_count", "expected_count"), [(8, 10), (20, 20), (40, 30)])
def test_reference_subset_grows_with_sample_count(
    tiny, reference_pixels, monkeypatch, sample_count, expected_count
):
    monkeypatch.setattr(metrics, "DEFAULT_REFERENCE_COUNT", 10)
    figure = dd.quality(tiny, SAMPLERS, data="data", **QUICK_OPTIONS | {"samples": sample_count})
    assert figure.record.settings["curves"]["real_pictures"] == expected_count


@pytest.mark.slow
def test_50000_samples_have_closed_form_std():
    # This predicts x₀ = x_T / 4, so one step gives N(0, 1/16), with a std of 127.5 / 4 gray levels.
    model = dd.wrap(lambda x, t: x / 4, dd.Schedule.linear(), (1, 2, 2), "sample")
    options = {"steps": [1], "long_steps": 1, "calls": 1, "samples": 50_000, "progress": False}
    figure = dd.quality(model, {"DDIM": dd.DDIM}, measure=lambda x, _: x.std(), **options)
    _, _, std, _, diversity, diversity_error = figure.scene.arrays["curve_1"][:, 0]
    assert std == pytest.approx(127.5 / 4, rel=0.005) and diversity == pytest.approx(1, abs=0.01)
    assert diversity_error == pytest.approx(1 / math.sqrt(2 * 50_000 * 4), rel=0.5)


def test_finished_points_are_reused_only_against_same_data(tiny, reference_pixels, monkeypatch):
    def measure_curves():
        return dd.quality(tiny, SAMPLERS, data="data", **QUICK_OPTIONS).record.settings["curves"]

    expected = measure_curves()
    with monkeypatch.context() as patch:
        patch.delattr(sample_cache, "split_seeds")
        assert measure_curves() == expected
    Path("data/0.png").unlink()
    assert measure_curves()["curves"] != expected["curves"]


@pytest.mark.parametrize(
    ("sample_count", "reference_count", "is_comparable"),
    [(9999, 50_000, False), (10_000, 50_000, True), (50_000, 0, False)],
)
def test_fid_figure_gives_n_and_says_if_it_is_not_comparable(
    faces, sample_count, reference_count, is_comparable
):
    changes = {"measure": "FID", "margin": None, "floor": None, "samples": sample_count}
    curves = load_stored_curves(faces).model_copy(
        update=changes | {"real_pictures": reference_count}
    )
    scene = build_scene(faces, curves)
    heading = scene.list_plots()[1].heading
    assert heading.title == "FID" and heading.subtitle.startswith(f"N = {sample_count:,}, ")
    for text in (heading.subtitle, scene.conclusion, scene.panel_conclusion):
        assert ("not comparable with papers" not in text) == is_comparable


def test_table_1_command_measures_each_eta_and_sigma_hat(tiny, tiny_directory, reference_pixels):
    flags = ["--model", tiny_directory, "--precision=float32", "--data=data", "--samples=8"]
    flags += ["--steps=3,4", "--long-steps=5", "--etas=0,0.2,0.5,1", "--curves-of=sigma_hat"]
    flags += ["--spacing=quadratic", "--calls=1", "--out=table.csv", "--json=table.json"]
    output = run_command("quality", *flags)
    assert f"take {8 * (5 * (3 + 4) + 5)} NFE" in output and "curves: quadratic" in output
    assert "No curve" not in output and load_stored_curves(tiny) is None
    rows = read_csv_rows("table.csv", "Sliced Wasserstein distance")
    titles = [*(f"DDIM η = {eta}" for eta in (0, 0.2, 0.5, 1)), "DDPM σ̂"]
    assert [(row["sampler"], row["steps"]) for row in rows[:10]] == [
        (title, steps) for title in titles for steps in "34"
    ]
    samplers = {
        "half": lambda steps: dd.DDIM(steps, 0.5, "quadratic"),
        "large": lambda steps: dd.DDPM(steps, "large", "quadratic"),
    }
    arrays = dd.quality(tiny, samplers, data="data", steps=[4], samples=8, calls=1).scene.arrays
    expected = [arrays[name][2, 0] for name in ("curve_1", "curve_2")]
    assert [float(rows[index]["value"]) for index in (5, 9)] == expected
    assert re.search(rf"\| DDPM σ̂ \| .+ \| {expected[1]:.4g} ± ", output)
    assert json.loads(Path("table.json").read_text())["spacing"] == "quadratic"


@pytest.mark.parametrize("etas", ["", "2", "nan", "a", "0,.1,.2,.3,.4,.5"])
def test_invalid_etas_are_rejected(tiny_directory, etas):
    flags = ["--model", tiny_directory, "--precision=float32", "--out=a.csv"]
    with pytest.raises(ValueError, match="--etas must be 1 to 5 comma-separated numbers"):
        run_command("quality", *flags, f"--etas={etas}")


def test_larger_measurement_without_ddpm_and_ddim_keeps_their_stored_curves(tiny_directory):
    flags = f"--model={tiny_directory}", "--steps=2", "--long-steps=3", "--out=quality.csv"
    run_command("quality", *flags, "--samples=8")
    run_command("quality", *flags, "--samples=32", "--curves-of=heun")
    curves = load_stored_curves(dd.load(tiny_directory))
    assert {"ddpm", "ddim"} <= {curve.kind for curve in curves.curves}


@pytest.mark.parametrize(
    ("measure", "has_data", "long_run_count"),
    [("fid", False, 2), ("fid", True, 1), ("kid", False, 1)],
)
def test_stated_cost_counts_every_long_run(tiny, measure, has_data, long_run_count):
    plan = EvaluationPlan.from_values(tiny, [3], 8, 10, measure, None)
    expected_count = 8 * (5 + 10 * long_run_count)  # Three steps of Heun's method take 5 NFE.
    assert f" {expected_count} NFE" in describe_cost(tiny, {"Heun": dd.Heun}, plan, has_data)
