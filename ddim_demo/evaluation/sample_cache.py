"""The disk cache of an evaluation's samples, with which an interrupted run resumes."""

import io
from collections.abc import Callable, Iterator

import torch

from ddim_demo.diffusion.samplers import Sampler
from ddim_demo.evaluation.batch_sampling import SampleBatch, sample_batch, split_seeds
from ddim_demo.jobs.custom_samplers import get_builtin_sampler_key
from ddim_demo.models.base import Model
from ddim_demo.utils.disk_cache import DiskCache, hash_package

CACHE_MEGABYTES = 500

# Receives the number of newly completed steps, summed over images, and whether they were cached.
ProgressCallback = Callable[[int, bool], object]


def make_cache_key(model: Model, sampler: Sampler, seeds: range) -> str | None:
    """Return a key that determines the samples, or None if they depend on the user's code."""
    if not get_builtin_sampler_key(sampler) or not model.provenance.is_persistent:
        return None
    return repr((hash_package(), torch.__version__, model.cache_key, sampler, seeds))


def iter_sample_batches(
    model: Model,
    sampler_factory: Callable[[], Sampler],
    seeds: range,
    report_progress: ProgressCallback,
) -> Iterator[SampleBatch]:
    """Sample one image per seed, reusing the batches that are in the disk cache.

    Args:
        model: The model to sample from.
        sampler_factory: Called once per batch, because a custom sampler may be stateful.
        seeds: The seeds of x_T and of the per-step noise.
        report_progress: Called after each step and each cache hit.

    Returns:
        A lazy iterator over the batches, in the order of `seeds`.
    """
    cache = DiskCache("samples", CACHE_MEGABYTES)
    for batch_seeds in split_seeds(seeds):
        sampler = sampler_factory()
        key = make_cache_key(model, sampler, batch_seeds)
        if key and (cached_bytes := cache.read(key)):
            report_progress(len(batch_seeds) * (sampler.steps or model.schedule.T), True)
            yield SampleBatch(*torch.load(io.BytesIO(cached_bytes), weights_only=True))
            continue
        batch = sample_batch(
            model, sampler, batch_seeds, lambda step_count: report_progress(step_count, False)
        )
        if key:
            torch.save(tuple(batch), buffer := io.BytesIO())
            cache.write(key, buffer.getvalue())
        yield batch
