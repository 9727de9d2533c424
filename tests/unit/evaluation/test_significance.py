"""The non-inferiority test of quality curves, and the sentence that summarizes it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddim_demo.evaluation.results import Curve, Curves, Point
from ddim_demo.evaluation.significance import compare_with_long_run, summarize_curves


def make_curves(*distances, error=0.005, diversity=1.0):
    """Return one curve, "A", with `distances` at 10, 20, ... calls. The long run scores 0.1."""

    def make_point(call_count, distance, diversity):
        return Point(
            steps=call_count,
            calls=call_count,
            distance=(distance, error),
            variety=(diversity, 0.01),
        )

    points = [
        make_point(10 * index, distance, diversity) for index, distance in enumerate(distances, 1)
    ]
    return Curves(
        model_identity="",
        arithmetic="",
        samples=9,
        real_pictures=9,
        measure="",
        margin=0.05,
        floor=(0.05, error),
        long_run=make_point(1000, 0.1, 1.0),
        curves=[Curve(name="A", kind=None, points=points)],
        long_run_pictures=[],
    )


@pytest.mark.parametrize(
    ("curves", "clause"),
    [
        (make_curves(0.3, 0.11, 0.1), "A matches it from 20 NFE"),
        (make_curves(0.3, 0.15, 0.1), "A matches it from 30 NFE (inconclusive at 20)"),
        (make_curves(0.1, 0.3, 0.1), "A matches it from 30 NFE"),
        (make_curves(0.1, 0.3), "A is worse at 20 NFE"),
        (make_curves(0.1, 0.1, diversity=0.7), "A is worse at 20 NFE"),
        (make_curves(0.1, 0.1, diversity=1.3), "A is worse at 20 NFE"),
        (make_curves(0.1, 0.1, error=0.1), "A is inconclusive at 10, 20 NFE"),
    ],
)
def test_summary_states_only_significant_conclusions(curves, clause):
    assert summarize_curves(curves) == (
        f"Compared with 1000-step DDPM, within 0.05 in distance and 0.1 in diversity: {clause}."
    )


@given(st.floats(0, 1), st.floats(0, 0.1))
def test_larger_standard_error_preserves_outcome_or_makes_it_inconclusive(distance, error):
    def get_outcome(standard_error):
        curves = make_curves(distance, error=standard_error)
        return compare_with_long_run(curves.curves[0].points[0], curves)

    assert get_outcome(3 * error) in (get_outcome(error), "inconclusive")
