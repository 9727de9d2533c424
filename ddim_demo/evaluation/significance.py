"""Non-inferiority tests of quality curves against the long DDPM run, and their text summary."""

import math
from itertools import takewhile
from typing import Literal

from ddim_demo.evaluation.metrics import Estimate
from ddim_demo.evaluation.results import Curve, Curves, Point
from ddim_demo.utils.i18n import join_with_commas, join_with_template, tr

ComparisonOutcome = Literal["non_inferior", "inferior", "inconclusive"]

# The half-width of a difference's confidence interval, in standard errors.
CONFIDENCE_Z_SCORE = 2
DIVERSITY_MARGIN = 0.1


def compare_with_long_run(point: Point, curves: Curves) -> ComparisonOutcome:
    """Test `point` against `curves.long_run` on both distance and diversity.

    Returns:
        "inferior" if either metric is significantly worse by more than its margin, "non_inferior"
        if both are significantly within their margins, and otherwise "inconclusive". The absence
        of a significant difference does not establish non-inferiority.
    """
    baseline = curves.long_run
    assert curves.margin is not None
    outcomes = {
        _compare_estimates(point.distance, baseline.distance, curves.margin),
        _compare_estimates(
            _get_diversity_deviation(point), _get_diversity_deviation(baseline), DIVERSITY_MARGIN
        ),
    }
    if "inferior" in outcomes:
        return "inferior"
    return "non_inferior" if outcomes == {"non_inferior"} else "inconclusive"


def _get_diversity_deviation(point: Point) -> Estimate:
    """Return |diversity - 1|. It is two-sided because noise and artifacts inflate diversity."""
    return Estimate(abs(point.variety.value - 1), point.variety.error)


def _compare_estimates(candidate: Estimate, baseline: Estimate, margin: float) -> ComparisonOutcome:
    """Test a metric for which lower is better."""
    difference = candidate.value - baseline.value
    half_width = CONFIDENCE_Z_SCORE * math.hypot(candidate.error, baseline.error)
    if difference + half_width <= margin:
        return "non_inferior"
    return "inferior" if difference - half_width > margin else "inconclusive"


def has_excess_diversity(curves: Curves) -> bool:
    """Return whether any point's diversity is significantly above that of the reference images."""
    return any(
        point.variety.value - CONFIDENCE_Z_SCORE * point.variety.error > 1
        for curve in curves.curves
        for point in curve.points
    )


def summarize_curves(curves: Curves) -> str:
    """Compare each curve with the long run, stating only what the standard errors support.

    Returns:
        The sentence, or "" if the metric has no margin.
    """
    if curves.margin is None:
        return ""
    clauses = (_summarize_curve(curve, curves) for curve in curves.curves)
    return tr(
        "Compared with {steps}-step DDPM, within {distance:g} in distance and {diversity:g} in "
        "diversity: {clauses}.",
        steps=curves.long_run.steps,
        distance=curves.margin,
        diversity=DIVERSITY_MARGIN,
        clauses=join_with_template(tr("{first}; {second}"), clauses),
    )


def _summarize_curve(curve: Curve, curves: Curves) -> str:
    """Return the clause for `curve`, scanning its points from the highest call count down."""

    def get_outcome(point: Point) -> ComparisonOutcome:
        return compare_with_long_run(point, curves)

    points = curve.points[::-1]
    non_inferior_points = list(
        takewhile(lambda point: get_outcome(point) == "non_inferior", points)
    )
    remaining_points = points[len(non_inferior_points) :]
    inconclusive_points = list(
        takewhile(lambda point: get_outcome(point) != "inferior", remaining_points)
    )
    inconclusive_calls = join_with_commas(point.calls for point in reversed(inconclusive_points))
    name = curve.title
    if non_inferior_points:
        call_count = non_inferior_points[-1].calls
        claim = tr("{name} matches it from {nfe} NFE", name=name, nfe=call_count)
    elif len(inconclusive_points) < len(remaining_points):
        call_count = remaining_points[len(inconclusive_points)].calls
        claim = tr("{name} is worse at {nfe} NFE", name=name, nfe=call_count)
    else:
        return tr("{name} is inconclusive at {nfe} NFE", name=name, nfe=inconclusive_calls)
    if not inconclusive_points:
        return claim
    return tr("{claim} (inconclusive at {nfe})", claim=claim, nfe=inconclusive_calls)
