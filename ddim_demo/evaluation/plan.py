"""The validated parameters of an evaluation."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from ddim_demo.evaluation.custom_metric import CustomMetric, MeasureFunction, get_max_image_count
from ddim_demo.evaluation.dinov2 import Dinov2Distance
from ddim_demo.evaluation.inception import FrechetInceptionDistance, KernelInceptionDistance
from ddim_demo.evaluation.metrics import DistanceMetric
from ddim_demo.evaluation.sliced_wasserstein import SLICED_WASSERSTEIN
from ddim_demo.models.base import Model
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.validation import (
    ParameterError,
    check_integer,
    describe_choices,
    make_value_error,
    quote_value,
    reraise_as_parameter_error,
)

MetricName = Literal["sliced", "dinov2", "fid", "kid"]

DEFAULT_STEP_COUNTS = (3, 5, 10, 20, 50)
DEFAULT_SAMPLE_COUNT = 128
MIN_IMAGE_COUNT = 8
MAX_SAMPLE_COUNT = 50_000
MAX_POINTS_PER_CURVE = 10
LONG_RUN_STEP_FACTOR = 10  # The long run's default step count, as a multiple of the largest one.


@dataclass(frozen=True)
class EvaluationPlan:
    """The validated parameters of an evaluation.

    Attributes:
        step_counts: Distinct step counts, in ascending order.
        sample_count: The number of samples per point.
        long_run_step_count: The step count of the long run, which is the DDPM baseline.
        measure: A built-in metric's name, or the user's function.
        inception_weights: The weights file for FID or KID, or None to download it.
    """

    step_counts: list[int]
    sample_count: int
    long_run_step_count: int
    measure: MetricName | MeasureFunction
    inception_weights: Path | None

    @classmethod
    def from_values(
        cls,
        model: Model,
        steps: Iterable[int] | None,
        samples: int,
        long_steps: int | None,
        measure: MetricName | MeasureFunction,
        inception_weights: str | os.PathLike[str] | None = None,
    ) -> "EvaluationPlan":
        """Validate the arguments of `dd.quality` that have these names. None selects a default.

        Step counts are clamped to the number of timesteps that the model's schedule can use.

        Raises:
            UserError: If an argument has the wrong type or is out of range.
        """
        T = model.schedule.T
        if steps is None:
            step_counts = [min(step_count, T) for step_count in DEFAULT_STEP_COUNTS]
        else:
            step_counts = list(steps) if isinstance(steps, Iterable) else []
        if not 1 <= len(step_counts) <= MAX_POINTS_PER_CURVE:
            message = tr(
                "steps must be a list of 1 to {max_count} step counts, got {value}.",
                max_count=MAX_POINTS_PER_CURVE,
                value=quote_value(steps),
            )
            raise ParameterError(message, "steps", steps)
        for index, step_count in enumerate(step_counts):
            with reraise_as_parameter_error("steps", step_count):
                check_integer(f"steps[{index}]", step_count, 1, T)
        if long_steps is None:
            long_steps = min(LONG_RUN_STEP_FACTOR * max(step_counts), T)
        with reraise_as_parameter_error("long_steps", long_steps):
            check_integer("long_steps", long_steps, 1, T)
        max_sample_count, metric_names = MAX_SAMPLE_COUNT, get_args(MetricName)
        if callable(measure):
            max_sample_count = min(max_sample_count, get_max_image_count(model.image_shape))
        elif not isinstance(measure, str) or measure not in metric_names:
            allowed = tr("{choices}, or a function", choices=describe_choices(metric_names))
            raise make_value_error("measure", allowed, measure)
        with reraise_as_parameter_error("samples", samples):
            check_integer("samples", samples, MIN_IMAGE_COUNT, max_sample_count)
        max_step_count = model.schedule.top + 1
        return cls(
            step_counts=sorted({min(int(count), max_step_count) for count in step_counts}),
            sample_count=int(samples),
            long_run_step_count=min(int(long_steps), max_step_count),
            measure=measure,
            inception_weights=_validate_weights_path(inception_weights, measure),
        )

    def load_metric(self, model: Model) -> DistanceMetric:
        """Return the metric for the images of `model`. This may download a network."""
        if callable(self.measure):
            return CustomMetric(self.measure, model.image_shape)
        if self.measure == "fid":
            return FrechetInceptionDistance(model.device, self.inception_weights)
        if self.measure == "kid":
            return KernelInceptionDistance(model.device, self.inception_weights)
        return Dinov2Distance(model.device) if self.measure == "dinov2" else SLICED_WASSERSTEIN


def _validate_weights_path(path: str | os.PathLike[str] | None, measure: object) -> Path | None:
    if path is None:
        return None
    if measure not in ("fid", "kid"):
        allowed = tr("omitted unless the measure is fid or kid")
    elif isinstance(path, str | os.PathLike) and Path(path).expanduser().is_file():
        return Path(path).expanduser()
    else:
        allowed = tr("an existing file")
    message = str(make_value_error("inception_weights", allowed, str(path)))
    raise ParameterError(message, "inception_weights", str(path), allowed)
