"""The samplers that the flags of the `quality` command select, and the cost of measuring them."""

import re
import unicodedata
from collections.abc import Mapping
from functools import partial

from ddim_demo.diffusion.samplers import DDIM
from ddim_demo.diffusion.schedule import Spacing
from ddim_demo.evaluation.plan import EvaluationPlan
from ddim_demo.jobs.call_counting import estimate_sampler_calls
from ddim_demo.jobs.custom_samplers import SamplerFactory
from ddim_demo.models.base import Model
from ddim_demo.tabs.quality import BASELINE_SAMPLER_KEYS, QUALITY_SAMPLERS
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.validation import check_choice, make_value_error, reraise_as_parameter_error

MAX_ETA_COUNT = 5  # A color has six line styles, and --curves-of can add one DDIM curve.


def select_curve_samplers(
    curves_of: str | None, etas: str | None, spacing: Spacing | None, third_sampler_key: str
) -> dict[str, SamplerFactory]:
    """Return the samplers to measure, by title.

    Args:
        curves_of: Comma-separated keys of `QUALITY_SAMPLERS`.
        etas: Comma-separated values of η, each of which adds a DDIM.
        spacing: The timestep spacing of every sampler, or None for each one's default.
        third_sampler_key: Measured with DDPM and DDIM if the first two arguments are None.

    Returns:
        Factories that take `steps=`.
    """
    sampler_keys = re.findall(r"\w+", curves_of or "")
    if not sampler_keys and etas is None:
        sampler_keys = [*BASELINE_SAMPLER_KEYS, third_sampler_key]
    with reraise_as_parameter_error("curves_of", curves_of):
        for sampler_key in sampler_keys:
            check_choice(tr("Each of --curves-of"), sampler_key, QUALITY_SAMPLERS)
    factories: dict[str, SamplerFactory] = {
        f"DDIM η = {eta:g}": partial(DDIM, eta=eta)
        for eta in ([] if etas is None else _parse_etas(etas))
    }
    factories.update(QUALITY_SAMPLERS[key] for key in sampler_keys)
    options = {"spacing": spacing} if spacing else {}
    return {title: partial(factory, **options) for title, factory in factories.items()}


def _parse_etas(text: str) -> list[float]:
    tokens = re.findall(r"[^\s,;、]+", unicodedata.normalize("NFKC", text))
    try:
        etas = sorted(set(map(float, tokens)))
    except ValueError:
        etas = []
    if not 1 <= len(etas) <= MAX_ETA_COUNT or not all(0 <= eta <= 1 for eta in etas):
        allowed = tr("1 to {count} comma-separated numbers in [0, 1]", count=MAX_ETA_COUNT)
        raise make_value_error("--etas", allowed, text)
    return etas


def describe_cost(
    model: Model, factories: Mapping[str, SamplerFactory], plan: EvaluationPlan, has_data: bool
) -> str:
    """State the network evaluations of the curves and of the long run, before any caching."""
    # FID has no noise floor, so without data a second long run is scored against the first.
    long_run_count = 2 if plan.measure == "fid" and not has_data else 1
    calls_per_seed = long_run_count * plan.long_run_step_count + sum(
        estimate_sampler_calls(factory(steps=1), step_count)
        for factory in factories.values()
        for step_count in plan.step_counts
    )
    call_count = calls_per_seed * plan.sample_count * model.guidance.network_call_count
    return tr("The curves and the long run take {count:,} NFE.", count=call_count)
