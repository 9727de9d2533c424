"""Precomputation of the initial page's results, cached on disk for the next launch."""

import io
from collections.abc import Mapping

import torch

from ddim_demo.jobs.base import Frame, Job, Trajectory
from ddim_demo.models.base import Model
from ddim_demo.serving.job_execution import RunningJob
from ddim_demo.serving.job_queue import JobQueue
from ddim_demo.utils.disk_cache import DiskCache, hash_package


def precompute_jobs(job_queue: JobQueue, model: Model, jobs: Mapping[str, Job]) -> list[RunningJob]:
    """Load the results of `jobs` from disk into `job_queue`, or compute and save them.

    Returns:
        The finished jobs. While the caller references them, `job_queue` serves them even after
        its cache has evicted them.
    """
    pinned_jobs = {name: job_queue.get_running_job(model, job) for name, job in jobs.items()}
    cache = DiskCache("results", megabytes=100)
    key = repr((hash_package(), model.cache_key, jobs))
    cached_bytes = cache.read(key)
    if cached_bytes is None:
        job_queue.run_jobs(model, jobs)
        buffer = io.BytesIO()
        torch.save({name: job.trajectory for name, job in pinned_jobs.items()}, buffer)
        cache.write(key, buffer.getvalue())
    else:
        with torch.serialization.safe_globals([Trajectory, Frame]):
            results = torch.load(io.BytesIO(cached_bytes), weights_only=True)
        for name, job in jobs.items():
            job_queue.store_result(model, job, results[name])
    return list(pinned_jobs.values())
