"""A client's request for a set of jobs, and its priority in the job queue."""

import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ddim_demo.jobs.base import Results
from ddim_demo.serving.job_execution import RunningJob

# Cheaper jobs that arrive later preempt a job until the server has completed about this multiple
# of that job's cost.
DEADLINE_WORK_FACTOR = 60
EARLY_FRAME_COUNT = 2


class Priority(NamedTuple):
    """The sort key of a job. Jobs of one request with one deadline get equal compute time."""

    deadline: float
    arrival_time: float
    used_seconds: float


class JobRequest:
    """The jobs that one client is waiting for.

    Deadlines are in virtual time: the total GFLOP that the job queue has completed.

    Args:
        jobs_by_name: The requested jobs.
        completed_gflop: The virtual time at which the request arrives.

    Attributes:
        deadlines: The deadline of each job and dependency that was unfinished on arrival, in
            topological order.
        done_event: Set by the job queue when every job has finished or any job has failed.
    """

    def __init__(self, jobs_by_name: Mapping[str, RunningJob], completed_gflop: float) -> None:
        self.jobs_by_name = jobs_by_name
        self.done_event = threading.Event()
        self._arrival_time = time.perf_counter()
        self._cached_jobs = {job for job in jobs_by_name.values() if job.is_finished}
        # Deadlines are cumulative, so many cheap jobs get the same priority as one expensive job.
        self.deadlines: dict[RunningJob, float] = {}
        deadline = completed_gflop
        for job in jobs_by_name.values():
            deadline = self._assign_deadlines(job, deadline)
        self._initial_gflop = self._estimate_remaining_gflop()

    def _assign_deadlines(self, job: RunningJob, deadline: float) -> float:
        """Assign deadlines after `deadline` to `job` and its dependencies, and return the last."""
        if job.is_finished or job in self.deadlines:
            return deadline
        for dependency in job.dependencies:
            deadline = self._assign_deadlines(dependency, deadline)
        self.deadlines[job] = deadline + DEADLINE_WORK_FACTOR * job.estimate_remaining_gflop()
        return self.deadlines[job]

    def get_first_unfinished_job(self) -> RunningJob | None:
        return next((job for job in self.deadlines if not job.is_finished), None)

    def get_earliest_deadline(self) -> float:
        job = self.get_first_unfinished_job()
        return self.deadlines[job] if job else 0

    def list_runnable_jobs(self, is_only_request: bool) -> list[tuple[Priority, RunningJob]]:
        """Return the jobs whose dependencies have finished, each with its priority.

        The second job shares the first one's deadline, so that two compared samplers progress
        together. If there are other requests, it does so only until it has its first frames.
        """
        jobs = [job for job in self.deadlines if job.is_runnable]
        deadlines = [self.deadlines[job] for job in jobs]
        if jobs[1:] and (is_only_request or len(jobs[1].trajectory.frames) < EARLY_FRAME_COUNT):
            deadlines[1] = deadlines[0]
        return [
            (Priority(deadline, self._arrival_time, job.trajectory.seconds), job)
            for deadline, job in zip(deadlines, jobs, strict=True)
        ]

    def _estimate_remaining_gflop(self) -> float:
        return sum(job.estimate_remaining_gflop() for job in self.deadlines)

    def estimate_progress(self) -> float:
        """Return the completed fraction of the request's estimated cost, in [0, 1]."""
        if not self._initial_gflop:
            return 1.0
        return 1 - self._estimate_remaining_gflop() / self._initial_gflop

    def get_error(self) -> BaseException | None:
        return next((job.error for job in self.deadlines if job.error), None)

    def is_done(self) -> bool:
        """Return whether every job has finished or any job has failed."""
        return bool(self.get_error()) or self.get_first_unfinished_job() is None

    def get_results(self) -> Results:
        """Return the current trajectory of each requested job, which may be unfinished."""
        return {
            name: replace(job.trajectory, is_cached=job in self._cached_jobs)
            for name, job in self.jobs_by_name.items()
        }
