"""Measurement of quality curves for a model, its samplers and optional reference images."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from pydantic import BaseModel
from torch import Tensor
from tqdm import tqdm

from ddim_demo.diffusion.samplers import DDPM, Sampler
from ddim_demo.evaluation.image_statistics import ImageStatistics, accumulate_statistics
from ddim_demo.evaluation.metrics import DistanceMetric, Estimate
from ddim_demo.evaluation.plan import MIN_IMAGE_COUNT, EvaluationPlan
from ddim_demo.evaluation.reference_images import ReferenceFiles
from ddim_demo.evaluation.results import Curve, Curves, Point
from ddim_demo.evaluation.sample_cache import iter_sample_batches, make_cache_key
from ddim_demo.images.conversion import from_uint8
from ddim_demo.images.sources import EmbeddedImage, ImageField
from ddim_demo.jobs.custom_samplers import SamplerFactory, get_builtin_sampler_key
from ddim_demo.models.base import Model
from ddim_demo.utils.disk_cache import DiskCache
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.progress import make_progress_bar

# The first seed of the long run when it replaces the reference images. Its seeds must differ from
# those of the samples that are compared with it.
REFERENCE_SEED_OFFSET = 1_000_000
POINT_CACHE_MEGABYTES = 100


def measure_reference_images(
    files: ReferenceFiles, metric: DistanceMetric, sample_count: int, progress: bool
) -> ImageStatistics:
    """Read as many of `files` as `metric` uses against `sample_count` samples.

    Raises:
        UserError: If there are fewer than `MIN_IMAGE_COUNT` images, or all are equal.
    """
    max_count = min(files.file_count, metric.get_max_reference_count(sample_count))

    def extract_features(images: Tensor) -> Tensor:
        progress_bar.update(len(images))
        return metric.extract_features(images)

    with make_progress_bar("Reference images", max_count, progress) as progress_bar:
        # An empty directory must reach `iter_batches`, which raises the error for it.
        batches = files.iter_batches(max_count or None)
        statistics = accumulate_statistics(batches, max_count, extract_features)
    image_count = len(statistics.features)
    if image_count < MIN_IMAGE_COUNT or not statistics.pixel_moments.estimate_std().value:
        raise UserError(
            tr(
                "data must contain at least {min_count} reference images, and they must not all "
                "be identical. Images found: {count}.",
                min_count=MIN_IMAGE_COUNT,
                count=image_count,
            )
        )
    return statistics


def measure_curves(
    model: Model,
    sampler_factories: Mapping[str, SamplerFactory],
    metric: DistanceMetric,
    reference_statistics: ImageStatistics | None,
    plan: EvaluationPlan,
    progress: bool,
) -> Curves:
    """Measure the distance and diversity of each sampler at each step count, and of the long run.

    Args:
        model: The model to sample from.
        sampler_factories: Callables that take `steps=` and return a sampler, by display name.
        metric: The result of `plan.load_metric`.
        reference_statistics: The result of `measure_reference_images`. If None, the long run's
            samples are the reference.
        plan: The step counts and the sample count.
        progress: Whether to show a progress bar.

    Returns:
        The curves, without their `data`.
    """
    sample_count, long_steps = plan.sample_count, plan.long_run_step_count
    long_run_factory = partial(DDPM, long_steps)
    steps_per_seed = long_steps + len(sampler_factories) * sum(plan.step_counts)

    def measure_curve(name: str, factory: SamplerFactory) -> Curve:
        sampler_key = get_builtin_sampler_key(factory(steps=plan.step_counts[0]))
        points = [
            scorer.load_or_measure(partial(factory, steps=step_count), step_count).point
            for step_count in plan.step_counts
        ]
        return Curve(name=name, kind=sampler_key, points=points)

    with make_progress_bar("Sampling", sample_count * steps_per_seed, progress) as progress_bar:
        source = _SampleSource(model, metric, sample_count, progress_bar)
        if reference_statistics:
            reference = reference_statistics
        else:
            reference, call_count = source.sample_statistics(
                long_run_factory, REFERENCE_SEED_OFFSET
            )
        scorer = _Scorer(source, reference)
        floor = metric.estimate_noise_floor(reference.features, sample_count)
        floor = floor and _round_estimate(floor)
        if floor and not reference_statistics:
            # The long run's distance to itself is 0. An independent long run would score the floor.
            long_run = scorer.make_measurement(reference, long_steps, call_count, floor)
        else:
            source.add_steps(0 if reference_statistics else sample_count * long_steps)
            long_run = scorer.load_or_measure(long_run_factory, long_steps)
        curves = [measure_curve(name, factory) for name, factory in sampler_factories.items()]
    return Curves(
        model_identity=model.provenance.identity,
        arithmetic=model.execution.compute_dtype,
        samples=sample_count,
        real_pictures=len(reference_statistics.features) if reference_statistics else 0,
        measure=metric.title,
        is_custom_measure=metric.is_custom,
        weights_digest=metric.weights_digest,
        margin=metric.margin,
        floor=floor,
        long_run=long_run.point,
        curves=curves,
        long_run_pictures=long_run.first_images,
    )


class _SampleSource:
    """Samples sets of `sample_count` images, and reports their steps to `progress_bar`."""

    def __init__(
        self, model: Model, metric: DistanceMetric, sample_count: int, progress_bar: "tqdm[Any]"
    ) -> None:
        self.model, self.metric, self.sample_count = model, metric, sample_count
        self._progress_bar = progress_bar

    def sample_statistics(
        self, factory: Callable[[], Sampler], first_seed: int = 0
    ) -> tuple[ImageStatistics, int]:
        """Return the statistics of the samples, and the network call count per image."""
        seeds = range(first_seed, first_seed + self.sample_count)
        call_counts = []

        def iter_images() -> Iterator[Tensor]:
            for batch in iter_sample_batches(self.model, factory, seeds, self._report_progress):
                call_counts.append(batch.calls_per_image)
                yield from_uint8(batch.pixels)

        statistics = accumulate_statistics(iter_images(), len(seeds), self.metric.extract_features)
        return statistics, call_counts[0]

    def add_steps(self, step_count: int) -> None:
        """Change the progress bar's total by `step_count`, which may be negative."""
        self._progress_bar.total = (self._progress_bar.total or 0) + step_count

    def _report_progress(self, step_count: int, is_cached: bool) -> None:
        if is_cached:  # Counting cached steps as progress would distort the time estimate.
            self.add_steps(-step_count)
        else:
            self._progress_bar.update(step_count)


class _Measurement(BaseModel):
    point: Point
    first_images: list[ImageField]


class _Scorer:
    """Compares sets of samples with `reference`.

    Each result is cached on disk, because a large evaluation overflows the cache of samples.
    """

    def __init__(self, source: _SampleSource, reference: ImageStatistics) -> None:
        self._source, self._reference = source, reference
        self._reference_summary = source.metric.summarize_reference(reference.features)
        self._reference_std = reference.pixel_moments.estimate_std().value or 1
        self._cache = DiskCache("points", POINT_CACHE_MEGABYTES)

    def load_or_measure(self, factory: Callable[[], Sampler], step_count: int) -> _Measurement:
        source, metric = self._source, self._source.metric
        sample_key = make_cache_key(source.model, factory(), range(source.sample_count))
        is_cacheable = sample_key and not metric.is_custom
        reference_key = metric.title, metric.weights_digest, self._reference.fingerprint
        key = repr((sample_key, step_count, reference_key))
        if is_cacheable and (cached_json := self._cache.read(key)):
            source.add_steps(-source.sample_count * step_count)
            return _Measurement.model_validate_json(cached_json)
        samples, call_count = source.sample_statistics(factory)
        distance = metric.estimate_distance(samples.features, self._reference_summary)
        measurement = self.make_measurement(samples, step_count, call_count, distance)
        if is_cacheable:
            self._cache.write(key, measurement.model_dump_json().encode())
        return measurement

    def make_measurement(
        self, samples: ImageStatistics, step_count: int, call_count: int, distance: Estimate
    ) -> _Measurement:
        pixel_std = samples.pixel_moments.estimate_std()
        diversity = Estimate(*(number / self._reference_std for number in pixel_std))
        point = Point(
            steps=step_count,
            calls=call_count,
            distance=_round_estimate(distance),
            variety=_round_estimate(diversity),
        )
        first_images: list[ImageField] = list(map(EmbeddedImage.from_tensor, samples.first_images))
        return _Measurement(point=point, first_images=first_images)


def _round_estimate(estimate: Estimate) -> Estimate:
    """Round the value and the error to eight significant digits, more than float32 has."""
    return Estimate(*(float(f"{number:.8g}") for number in estimate))
