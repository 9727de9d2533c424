"""The NFE that DDPM needs to match DDIM, and the sentence that states it."""

import math
import re

import numpy as np
import pytest

from ddim_demo.evaluation.matching_nfe import estimate_matching_nfe, summarize_matching_nfe
from ddim_demo.evaluation.metrics import Estimate
from ddim_demo.evaluation.results import Curve, Curves, Point
from tests.support.paths import REPOSITORY_ROOT

NFES = (5, 10, 20, 50)
METHOD_NOTE = " Matched by distance; 95% intervals."


def make_curve(name, kind, speedup, error=0.0, nfes=NFES):
    """Return the curve −log(speedup · NFE), which matches speedup 1 at exactly NFE / speedup."""
    points = [
        Point(steps=nfe, calls=nfe, distance=(-math.log(speedup * nfe), error), variety=(1, 0))
        for nfe in nfes
    ]
    return Curve(name=name, kind=kind, points=points)


def read_shipped_curves(model_name):
    path = REPOSITORY_ROOT / "checkpoints" / model_name / "quality.json"
    return Curves.model_validate_json(path.read_bytes())


def summarize(*curves):
    return summarize_matching_nfe(Curves.model_construct(curves=list(curves)))


@pytest.mark.parametrize("model_name", ["faces-64", "cartoon-64", "ddpm-cifar10-32"])
def test_shipped_curves_state_that_ddpm_needs_about_twice_the_nfe(model_name):
    curves = read_shipped_curves(model_name)
    ddpm, ddim = ({p.calls: p.distance.value for p in c.points} for c in curves.curves[:2])
    sentence = summarize_matching_nfe(curves)
    claims = re.findall(r"about (\d+) NFE \((\d+)[^)]*\) to match DDIM at (\d+) NFE", sentence)
    assert sentence.startswith("DDPM needs about") and len(claims) == 2
    for claim, expected_target in zip(claims, (10, 20), strict=True):
        estimate, lower_bound, target = map(int, claim)
        log_nfe = np.interp(-ddim[target], -np.array([*ddpm.values()]), np.log([*ddpm]))
        assert estimate == round(math.exp(log_nfe))
        assert expected_target == target < lower_bound < estimate
        assert 1.8 < estimate / target < 2.3


@pytest.mark.parametrize(
    ("speedup", "error", "first_cost", "second_cost"),
    [
        (2, 0, "about 20 NFE (20–20)", "about 40 NFE (40–40)"),
        # The interval spans a factor of exp(2 · √2 · 0.1) = 1.327 on each side.
        (2, 0.1, "about 20 NFE (15–27)", "about 40 NFE (30 or more)"),
        (3, 0.1, "about 30 NFE (22–40)", "at least 45 NFE"),
        (9, 0.1, "more than the 50 NFE measured", "more than the 50 NFE measured"),
        (0.5, 0.1, "at most 7 NFE", "at most 14 NFE"),
        (0.1, 0.1, "at most 5 NFE", "at most 5 NFE"),
    ],
)
def test_sentence_matches_closed_form(speedup, error, first_cost, second_cost):
    curves = make_curve("DDPM", "ddpm", 1, error), make_curve("DDIM", "ddim", speedup, error)
    assert summarize(*curves) == (
        f"DDPM needs {first_cost} to match DDIM at 10 NFE, "
        f"and {second_cost} to match DDIM at 20 NFE.{METHOD_NOTE}"
    )


@pytest.mark.parametrize(("speedup", "error"), [(1, 0.01), (2, 0.5), (0.5, 0.5)])
def test_difference_within_error_bars_is_not_claimed(speedup, error):
    curves = make_curve("DDPM", "ddpm", 1, error), make_curve("DDIM", "ddim", speedup, error)
    assert summarize(*curves) == (
        "At 10 and 20 NFE, DDIM has no significant advantage in distance over DDPM."
    )


def test_nearest_common_nfe_replaces_missing_points():
    ddpm = make_curve("Ancestral", "ddpm", 1, 0.1, nfes=(2, 8, 100))
    ddim = make_curve("Implicit", "ddim", 2, 0.1, nfes=(2, 8, 10, 20))
    assert summarize(ddpm, ddim) == (
        f"Ancestral needs about 16 NFE (12–22) to match Implicit at 8 NFE.{METHOD_NOTE}"
    )


def test_default_ddpm_is_preferred_to_its_variant():
    curves = make_curve("DDPM", "ddpm", 1, 0.1), make_curve("DDIM", "ddim", 2, 0.1)
    assert summarize(make_curve("DDPM σ̂", "ddpm", 0.1), *curves) == summarize(*curves) != ""


@pytest.mark.parametrize(
    "other_curve", [make_curve("DDPM", None, 1), make_curve("DDPM", "ddpm", 1, nfes=(3, 7))]
)
def test_no_finding_without_builtin_ddpm_at_common_nfe(other_curve):
    assert summarize(other_curve, make_curve("DDIM", "ddim", 2)) == ""


def test_first_crossing_of_non_monotonic_curve_is_used():
    points = [
        Point(steps=nfe, calls=nfe, distance=(distance, 0), variety=(1, 0))
        for nfe, distance in ((4, 3), (16, 1), (32, 3), (64, 1))
    ]
    assert estimate_matching_nfe(points, Estimate(2, 0)).estimate == 8


def test_interval_covers_true_nfe_in_about_95_percent_of_noisy_measurements():
    generator, error, covered_count = np.random.default_rng(0), 0.1, 0
    for _ in range(1000):
        points = [
            point.model_copy(
                update={"distance": Estimate(generator.normal(*point.distance), error)}
            )
            for point in make_curve("DDPM", "ddpm", 1, error).points
        ]
        target = Estimate(generator.normal(-math.log(20), error), error)
        match = estimate_matching_nfe(points, target)
        covered_count += match.lower_bound <= 20 <= match.upper_bound
    assert 930 < covered_count < 980
