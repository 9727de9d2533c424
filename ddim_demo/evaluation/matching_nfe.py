"""The NFE that DDPM needs to reach DDIM's distance, read from their quality curves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ddim_demo.diffusion.samplers import SAMPLERS
from ddim_demo.evaluation.metrics import Estimate
from ddim_demo.evaluation.results import Curve, Curves, Point
from ddim_demo.evaluation.significance import CONFIDENCE_Z_SCORE
from ddim_demo.utils.i18n import join_sentences, join_with_template, tr

TARGET_NFES = (10, 20)  # The two smallest step counts in table 1 of the DDIM paper.


@dataclass(frozen=True)
class MatchingNFE:
    """The smallest NFE at which a curve reaches a target distance, with a confidence interval.

    A value is infinite if it exceeds the curve's largest NFE.

    Attributes:
        lower_bound: Below this NFE, the curve is significantly above the target.
        estimate: The NFE at which the interpolated curve reaches the target.
        upper_bound: At this NFE, the curve is significantly below the target.
    """

    lower_bound: float
    estimate: float
    upper_bound: float


def estimate_matching_nfe(points: Sequence[Point], target: Estimate) -> MatchingNFE:
    """Find where `points`, in ascending order of NFE, first reach the distance `target`."""

    def find_crossing(z_score: float) -> float:
        differences = []
        for point in points:
            offset = z_score * math.hypot(point.distance.error, target.error)
            differences.append((point.calls, point.distance.value - target.value + offset))
        return _find_first_root(differences)

    return MatchingNFE(*map(find_crossing, (-CONFIDENCE_Z_SCORE, 0, CONFIDENCE_Z_SCORE)))


def _find_first_root(differences: Sequence[tuple[int, float]]) -> float:
    """Return the first NFE with a difference of at most 0, interpolating linearly in log NFE."""
    first_nfe, first_difference = differences[0]
    if first_difference <= 0:
        return first_nfe
    for (left_nfe, left_difference), (right_nfe, right_difference) in pairwise(differences):
        if right_difference <= 0:
            fraction = left_difference / (left_difference - right_difference)
            # Rounding keeps a root at a measured NFE from moving to the adjacent integer.
            return round(float(left_nfe * (right_nfe / left_nfe) ** fraction), 6)
    return math.inf


def summarize_matching_nfe(curves: Curves) -> str:
    """State the NFE that DDPM needs to match DDIM at the measured NFEs nearest to `TARGET_NFES`.

    Returns:
        The finding, or "" unless there are a DDPM and a DDIM curve with a common NFE. It is also
        "" for a custom measure, which has no standard error and may be better when it is higher.
    """
    ddpm, ddim = _find_curve(curves, "ddpm"), _find_curve(curves, "ddim")
    if not ddpm or not ddim or curves.is_custom_measure:
        return ""
    clauses, inconclusive_nfes = [], []
    for target in _select_targets(ddim, ddpm):
        match = estimate_matching_nfe(ddpm.points, target.distance)
        if match.lower_bound <= target.calls < match.upper_bound:
            inconclusive_nfes.append(target.calls)
            continue
        clauses.append(
            tr(
                "{cost} to match {ddim} at {nfe} NFE",
                cost=_format_matching_nfe(match, target.calls, ddpm.points[-1].calls),
                ddim=ddim.title,
                nfe=target.calls,
            )
        )
    finding = tr(
        "{ddpm} needs {clauses}. Matched by distance; 95% intervals.",
        ddpm=ddpm.title,
        clauses=join_with_template(tr("{first}, and {second}"), clauses),
    )
    null_result = tr(
        "At {nfe} NFE, {ddim} has no significant advantage in distance over {ddpm}.",
        nfe=join_with_template(tr("{first} and {second}"), map(str, inconclusive_nfes)),
        ddim=ddim.title,
        ddpm=ddpm.title,
    )
    return join_sentences(finding if clauses else "", null_result if inconclusive_nfes else "")


def _find_curve(curves: Curves, sampler_key: str) -> Curve | None:
    """Return a curve of this built-in sampler, preferring its default title to a variant's."""
    default_title, _ = SAMPLERS[sampler_key]
    candidates = [curve for curve in curves.curves if curve.kind == sampler_key]
    return min(candidates, key=lambda curve: curve.title != default_title, default=None)


def _select_targets(ddim: Curve, ddpm: Curve) -> list[Point]:
    """Return DDIM's points nearest to `TARGET_NFES`, among the NFEs that both curves have."""
    common_nfes = {point.calls for point in ddim.points} & {point.calls for point in ddpm.points}
    selected_nfes = {
        min(sorted(common_nfes), key=lambda nfe: max(nfe / target, target / nfe), default=None)
        for target in TARGET_NFES
    }
    return [point for point in ddim.points if point.calls in selected_nfes]


def _format_matching_nfe(match: MatchingNFE, target_nfe: int, max_nfe: int) -> str:
    """Format a result that differs significantly from `target_nfe`. Bounds are rounded outward."""
    if match.upper_bound <= target_nfe:
        return tr("at most {nfe} NFE", nfe=math.ceil(match.upper_bound))
    if math.isinf(match.lower_bound):
        return tr("more than the {nfe} NFE measured", nfe=max_nfe)
    low = math.floor(match.lower_bound)
    if math.isinf(match.estimate):
        return tr("at least {nfe} NFE", nfe=low)
    estimate = round(match.estimate)
    if math.isinf(match.upper_bound):
        return tr("about {nfe} NFE ({low} or more)", nfe=estimate, low=low)
    high = math.ceil(match.upper_bound)
    return tr("about {nfe} NFE ({low}–{high})", nfe=estimate, low=low, high=high)
