"""The job queue, which deduplicates, prioritizes, runs and caches the jobs of all clients."""

import os
import threading
import time
from collections.abc import Callable, Generator, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from operator import itemgetter
from weakref import WeakValueDictionary

from ddim_demo.jobs.base import Job, Results, Trajectory
from ddim_demo.models.base import Model
from ddim_demo.models.execution import select_execution_mode
from ddim_demo.serving.job_execution import RunningJob
from ddim_demo.serving.job_request import JobRequest
from ddim_demo.utils.ttl_cache import ThreadSafeTTLCache

CACHE_BYTES = 500_000_000  # More than 30 DDPM trajectories of a bundled model.
CACHE_TTL_SECONDS = 3600  # Results expire because they may contain uploaded images.
TIME_SLICE_SECONDS = 0.03
CANCELLATION_POLL_SECONDS = 0.06
FIRST_UPDATE_DELAY_SECONDS = 0.05
# With few cores, rendering an update takes CPU time from sampling.
UPDATE_INTERVAL_SECONDS = 0.1 if (os.cpu_count() or 1) > 4 else 0.3
MAX_UPDATE_INTERVAL_SECONDS = 2.0

JobKey = tuple[Hashable, Job]  # A model's `cache_key`, and a job.


@dataclass(frozen=True)
class Update:
    """A snapshot of a request's progress.

    Attributes:
        results: The trajectory so far of each requested job.
        progress_fraction: The completed fraction of the estimated cost, in [0, 1].
        queue_position: The number of other requests' jobs that have a higher priority.
        is_finished: Whether this is the last update, in which every trajectory has an output.
    """

    results: Results
    progress_fraction: float
    queue_position: int
    is_finished: bool


class JobQueue:
    """A thread-safe, earliest-deadline-first queue that runs jobs in time slices.

    A deadline grows with the cost of the request, so short jobs preempt long ones and no job
    starves. Equal jobs on one model are computed once. A job that no request needs is paused, and
    resumes if it is requested again.

    Args:
        cache_bytes: Capacity of the cache of finished and paused jobs.
    """

    def __init__(self, cache_bytes: int = CACHE_BYTES) -> None:
        self._lock = threading.RLock()
        self._requests: list[JobRequest] = []
        # Worker threads are reused because malloc has an arena per thread: a new thread could not
        # reuse the memory that cache eviction frees.
        self._idle_workers: list[ThreadPoolExecutor] = []
        self._executing_jobs: set[RunningJob] = set()
        self._completed_gflop = 0.0
        # An entry lasts while the cache, a request or any other object references its job.
        self._jobs_by_key: WeakValueDictionary[JobKey, RunningJob] = WeakValueDictionary()
        self._cache = ThreadSafeTTLCache(cache_bytes, CACHE_TTL_SECONDS, RunningJob.count_bytes)

    @property
    def is_busy(self) -> bool:
        return bool(self._executing_jobs)

    def stream_updates(
        self, model: Model, jobs: Mapping[str, Job], is_active: Callable[[], bool] = lambda: True
    ) -> Generator[Update, None, None]:
        """Submit `jobs` and stream their progress. Closing the generator cancels the request.

        Args:
            model: The model to run the jobs on.
            jobs: The jobs, by the names that the results use.
            is_active: Polled while waiting. If it returns False, the request is canceled and the
                stream ends without a finished update.

        Yields:
            Periodic updates, at longer intervals when there are many requests.

        Raises:
            BaseException: Any exception that a job raised.
        """
        request = self._add_request(self._resolve_identity(model), jobs)
        try:
            next_update_time = time.monotonic() + FIRST_UPDATE_DELAY_SECONDS
            is_done = False
            while not is_done:
                is_done = request.done_event.wait(CANCELLATION_POLL_SECONDS)
                if not is_done and not is_active():
                    return
                if is_done or time.monotonic() > next_update_time:
                    if error := request.get_error():
                        raise error
                    position = self._get_queue_position(request)
                    yield Update(
                        request.get_results(), request.estimate_progress(), position, is_done
                    )
                    next_update_time = time.monotonic() + self._get_update_interval()
        finally:
            self._remove_request(request)

    def run_jobs(self, model: Model, jobs: Mapping[str, Job]) -> Results:
        """Submit `jobs`, block until they finish, and return their trajectories by name."""
        (final_update,) = (
            update for update in self.stream_updates(model, jobs) if update.is_finished
        )
        return final_update.results

    def estimate_quota_seconds(self, model: Model, jobs: Mapping[str, Job]) -> int:
        """Return the GPU quota that `jobs` would cost a client, which is 0 except on ZeroGPU."""
        return 0

    def get_running_job(self, model: Model, job: Job) -> RunningJob:
        """Return the `RunningJob` that all requests share for `job` on `model`.

        If there is none, or it has failed, a new one is created but not started.
        """
        resolved_model, job = job.resolve_model(model)
        model = select_execution_mode(resolved_model, batch_size=job.get_batch_size())
        with self._lock:
            running_job = self._jobs_by_key.get((model.cache_key, job))
            if running_job is None or running_job.has_failed:
                dependencies = [
                    self.get_running_job(resolved_model, dependency)
                    for dependency in job.list_dependencies()
                ]
                running_job = RunningJob(model, job, dependencies)
                self._jobs_by_key[(model.cache_key, job)] = running_job
            return running_job

    def store_result(self, model: Model, job: Job, trajectory: Trajectory) -> None:
        """Cache an externally computed result of `job`, and deliver it to waiting requests."""
        running_job = self.get_running_job(model, job)
        running_job.set_result(trajectory)
        self._cache_job(running_job)
        self._dispatch_jobs()

    def _resolve_identity(self, model: Model) -> Model:
        """Return `model` with a cache key that covers changes to a wrapped network's weights."""
        return model.resolve_identity()

    def _add_request(self, model: Model, jobs: Mapping[str, Job]) -> JobRequest:
        with self._lock:
            jobs_by_name = {name: self.get_running_job(model, job) for name, job in jobs.items()}
            request = JobRequest(jobs_by_name, self._completed_gflop)
            self._requests.append(request)
            self._dispatch_jobs()
            return request

    def _remove_request(self, request: JobRequest) -> None:
        with self._lock:
            if request in self._requests:
                self._requests.remove(request)
            for running_job in (*request.deadlines, *request.jobs_by_name.values()):
                self._cache_job(running_job)

    def _cache_job(self, running_job: RunningJob) -> None:
        if not running_job.has_failed:
            self._cache.put((running_job.model.cache_key, running_job.job), running_job)

    def _get_update_interval(self) -> float:
        backoff_factor = 1 + len(self._requests) // 3
        return min(UPDATE_INTERVAL_SECONDS * backoff_factor, MAX_UPDATE_INTERVAL_SECONDS)

    def _get_queue_position(self, request: JobRequest) -> int:
        preceding_jobs = set()
        with self._lock:
            if request not in self._requests:
                return 0
            for other_request in sorted(self._requests, key=JobRequest.get_earliest_deadline):
                running_job = other_request.get_first_unfinished_job()
                if running_job in request.deadlines:  # Requests that share a job share a position.
                    break
                if running_job:
                    preceding_jobs.add(running_job)
        return len(preceding_jobs)

    def _release_done_requests(self) -> None:
        for request in list(self._requests):
            if request.is_done():
                self._requests.remove(request)
                request.done_event.set()

    def _dispatch_jobs(self) -> None:
        """Start time slices in priority order, up to every executing model's `max_concurrency`.

        Dispatch stops at the first job that does not fit, so that later jobs cannot starve it.
        """
        with self._lock:
            self._release_done_requests()
            is_only_request = len(self._requests) == 1
            entries = [
                entry
                for request in self._requests
                for entry in request.list_runnable_jobs(is_only_request)
            ]
            for _, running_job in sorted(entries, key=itemgetter(0)):
                concurrent_jobs = self._executing_jobs | {running_job}
                limit = min(job.model.execution.max_concurrency for job in concurrent_jobs)
                if len(concurrent_jobs) > limit:
                    return
                if running_job not in self._executing_jobs:
                    self._submit_time_slice(running_job)

    def _submit_time_slice(self, running_job: RunningJob) -> None:
        self._executing_jobs.add(running_job)
        idle_workers = self._idle_workers
        worker = idle_workers.pop() if idle_workers else ThreadPoolExecutor(1, "sampling")
        worker.submit(self._run_time_slice, running_job, worker)

    def _run_time_slice(self, running_job: RunningJob, worker: ThreadPoolExecutor) -> None:
        """Run one time slice and dispatch the next, so interpreter exit waits for only one."""
        initial_gflop = running_job.estimate_remaining_gflop()
        initial_frame_count = len(running_job.trajectory.frames)
        try:
            running_job.run_time_slice(TIME_SLICE_SECONDS)
        except BaseException as error:  # `stream_updates` re-raises it.
            running_job.error = error
        with self._lock:
            self._completed_gflop += initial_gflop - running_job.estimate_remaining_gflop()
            self._executing_jobs.remove(running_job)
            self._idle_workers.append(worker)
            if running_job.is_finished or len(running_job.trajectory.frames) > initial_frame_count:
                self._cache_job(running_job)  # Updates the entry's size.
            self._dispatch_jobs()
