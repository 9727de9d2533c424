"""The Interpolate tab's commentary, and its timestep spacing in new figures and stored links."""

import re

import pytest
import torch

import ddim_demo as dd
from ddim_demo.tabs import Interpolate
from ddim_demo.web.links import Link
from tests.support.helpers import sample_final


def test_endpoints_between_two_seeds_match_compare_tab(tiny):
    figure = dd.figure("interpolate", tiny, seed_a=3, seed_b=4, steps=10, frames=3)
    for index, seed in ((0, 3), (-1, 4)):
        compare_figure = dd.figure("compare", tiny, seed=seed, ddim_steps=10, ddpm_steps=1)
        for job_name in ("slerp", "linear"):
            torch.testing.assert_close(
                figure.results[job_name].output[index],
                compare_figure.results["ddim"].output[0],
                atol=1e-4,
                rtol=0,
            )
    assert "Spacing: trailing" in figure.footer


@pytest.mark.parametrize(
    ("query", "expected_spacing"),
    [
        ({"v": "1"}, "trailing"),
        ({"v": "2"}, "quadratic"),
        ({"v": "3"}, "quadratic"),
        ({"v": "3", "spacing": "leading"}, "leading"),
        ({"v": "4"}, "trailing"),
        ({"v": "4", "spacing": "auto"}, "trailing"),
        ({"v": "4", "picture_b": "shape:heart"}, "quadratic"),
        ({"v": "4", "picture_b": "shape:heart", "spacing": "trailing"}, "trailing"),
    ],
)
def test_link_uses_default_spacing_of_its_version(tiny, query, expected_spacing):
    link = Link({"tab": "interpolate", "seed_a": "5", "steps": "4", "frames": "3", **query})
    figure = dd.figure("interpolate", tiny, **link.parse_settings(Interpolate, tiny.schedule.T))
    expected = sample_final(tiny, dd.noise(tiny, [5]), dd.DDIM(4, spacing=expected_spacing))
    assert not link.errors
    torch.testing.assert_close(figure.results["slerp"].output[:1], expected, atol=1e-4, rtol=0)


def test_commentary_reports_norms_of_images_outside_training_distribution(faces):
    images = {"picture_a": "shape:house", "picture_b": "shape:heart"}
    figure = dd.figure("interpolate", faces, steps=5, frames=3, **images)
    expected_norms = []
    for job_name in ("slerp_start", "linear_start"):
        x_T = figure.results[job_name].output.flatten(1)
        norms = x_T.norm(dim=1) / x_T.shape[1] ** 0.5
        expected_norms += [float(norms.min()), float(norms.max())]
    commentary = figure.scene.commentary
    assert expected_norms[0] > 1.2
    assert "outside the training distribution" in commentary and "Slerp keeps" not in commentary
    reported_norms = [float(text) for text in re.findall(r"\d\.\d+", commentary)]
    assert reported_norms == pytest.approx(expected_norms, abs=0.006)


@pytest.mark.parametrize(
    ("settings", "expected_prefix"),
    [
        ({"steps": 5}, "Slerp keeps"),
        ({"steps": 1, "spacing": "leading"}, "At these settings, inversion does not"),
    ],
)
def test_commentary_never_calls_model_sample_out_of_distribution(faces, settings, expected_prefix):
    figure = dd.figure("interpolate", faces, frames=3, picture_a="sample:6", **settings)
    assert figure.scene.commentary.startswith(expected_prefix)
    assert "training distribution" not in figure.scene.commentary
