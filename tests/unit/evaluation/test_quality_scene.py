"""What the Quality tab states about its grids and its stored curves."""

import pytest

import ddim_demo as dd
from ddim_demo.diffusion.samplers import SAMPLERS
from ddim_demo.evaluation.results import load_stored_curves
from ddim_demo.figures.csv_export import format_csv
from ddim_demo.jobs.base import Trajectory
from ddim_demo.tabs import Quality
from ddim_demo.web.links import Link


def build_scene(model, curves=None, **settings):
    """Return the scene before any job has run, with `curves` instead of the stored ones."""
    tab = Quality.from_values(settings)
    if curves:
        tab = tab.make_figure_tab(model, curves)
    return tab.build_scene(model, dict.fromkeys(tab.make_jobs(model), Trajectory()))


def list_legend_labels(plot):
    return [series.label for series in plot.series]


def test_conclusion_opens_with_nfe_that_ddpm_needs(faces):
    assert build_scene(faces).conclusion.startswith("DDPM needs about 22 NFE")


def test_each_plot_has_complete_legend_with_current_sampler_titles(faces):
    assert load_stored_curves(faces).curves[2].name == "DPM++ 2M"
    diversity_plot, distance_plot = build_scene(faces).panel_rows[-1]
    expected = ["DDPM", "DDIM", SAMPLERS["dpm_solver"][0], "1000-step DDPM", "real images"]
    assert list_legend_labels(diversity_plot) == list_legend_labels(distance_plot) == expected
    assert diversity_plot.heading.subtitle == "pixel std relative to 2215 real images"


def test_sigma_hat_curve_is_plotted_only_when_selected(faces):
    plot = build_scene(faces, sampler="sigma_hat").panel_rows[-1][0]
    assert list_legend_labels(plot)[:-2] == ["DDPM", "DDIM", "DDPM σ̂"]


def test_custom_curve_is_compared_with_long_run_after_finding(faces):
    curves = load_stored_curves(faces)
    custom_curve = curves.curves[2].model_copy(update={"name": "custom", "kind": None})
    curves = curves.model_copy(update={"curves": [*curves.curves[:2], custom_curve]})
    conclusion = build_scene(faces, curves).conclusion
    assert conclusion.startswith("DDPM needs") and ": custom matches it from 20 NFE" in conclusion


@pytest.mark.slow
def test_default_with_class_runs_five_steps_and_shows_steps_and_nfe(faces):
    grids = dd.figure("quality", dd.guided(faces, "glasses"), progress=False).scene.panel_rows[0]
    assert [grid.heading.subtitle for grid in grids[:3]] == ["5 steps, 10 NFE"] * 3


def test_class_keeps_unconditional_curves_and_marks_them(faces):
    scene, unconditional_scene = build_scene(dd.guided(faces, "glasses")), build_scene(faces)
    assert scene.conclusion == f"Without a class: {unconditional_scene.conclusion}"
    assert "no class" in scene.panel_rows[0][-1].heading.subtitle
    assert "ddim-demo quality" not in scene.commentary
    plot_pairs = zip(scene.panel_rows[1], unconditional_scene.panel_rows[1], strict=True)
    for plot, unconditional_plot in plot_pairs:
        assert plot.series == unconditional_plot.series
        assert "without a class" in plot.x_label and "class" not in unconditional_plot.x_label
        assert b"no class" in format_csv([plot]) and b"note" not in format_csv([unconditional_plot])


@pytest.mark.parametrize(("version", "expected_budget"), [("3", 5), ("4", 10)])
def test_link_without_budget_uses_default_of_its_version(version, expected_budget):
    settings = Link({"v": version, "tab": "quality"}).parse_settings(Quality, 1000)
    assert Quality.from_values(settings).calls == expected_budget


def test_stored_grid_is_marked_as_independent_of_seed(faces):
    heading = build_scene(faces, seed=100).panel_rows[0][-1].heading
    assert (heading.title, heading.subtitle) == ("DDPM", "1000 NFE, stored")


def test_sampler_without_curve_is_named(faces):
    curves = load_stored_curves(faces)
    curves = curves.model_copy(update={"curves": curves.curves[:2]})
    assert (
        "No curve was measured for Heun." in build_scene(faces, curves, sampler="heun").conclusion
    )
    assert "No curve" not in build_scene(faces, sampler="heun").conclusion


def test_diversity_above_one_is_explained(faces):
    assert "artefacts" in build_scene(faces, sampler="heun").conclusion
    assert "artefacts" not in build_scene(faces).conclusion
