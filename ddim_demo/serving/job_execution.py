"""The mutable execution state of a job."""

import threading
import time
from collections.abc import Iterator
from dataclasses import replace

from ddim_demo.jobs.base import Job, Trajectory, get_outputs
from ddim_demo.jobs.call_counting import CountingModel
from ddim_demo.models.base import Model
from ddim_demo.models.device import lock_device, synchronize_device

# Added to the size of every cache entry, which bounds the number of empty results in the cache.
ENTRY_OVERHEAD_BYTES = 10_000


class RunningJob:
    """A job bound to a model, which makes progress only during `run_time_slice`.

    Attributes:
        dependencies: The jobs whose outputs this job takes. The list is cleared when the job
            starts, so that their results can be freed.
        trajectory: The result so far.
        error: The exception that the job raised, if any. The job queue sets it.
    """

    def __init__(self, model: Model, job: Job, dependencies: list["RunningJob"]) -> None:
        self.model, self.job, self.dependencies = model, job, dependencies
        self.trajectory = Trajectory()
        self.error: BaseException | None = None
        calls_per_prediction = model.guidance.network_call_count
        self._estimated_call_count = job.estimate_network_calls() * calls_per_prediction
        self._counting_model = CountingModel(model, calls_per_prediction)
        self._iterator: Iterator[Trajectory] | None = None
        self._lock = threading.Lock()

    @property
    def is_finished(self) -> bool:
        return self.trajectory.output is not None

    @property
    def has_failed(self) -> bool:
        """Whether this job or any transitive dependency raised an exception."""
        return self.error is not None or any(job.has_failed for job in self.dependencies)

    @property
    def is_runnable(self) -> bool:
        return not self.is_finished and all(job.is_finished for job in self.dependencies)

    def estimate_remaining_gflop(self) -> float:
        """Estimate the cost of finishing this job, excluding its dependencies."""
        remaining_calls = max(self._estimated_call_count - self.trajectory.network_call_count, 0)
        return (0 if self.is_finished else remaining_calls) * self.model.execution.estimated_gflop

    def set_result(self, trajectory: Trajectory) -> None:
        """Finish the job with an externally computed result, unless it has already finished."""
        with self._lock:
            if not self.is_finished:
                self.trajectory, self.dependencies, self._iterator = trajectory, [], None

    def run_time_slice(self, seconds: float) -> None:
        """Run at least one step, and continue until `seconds` have elapsed or the job finishes.

        `trajectory.seconds` excludes the time between slices and the wait for the device.
        """
        with self._lock, lock_device(self.model.device):
            if not self.is_finished:
                self._run_steps(seconds)

    def _run_steps(self, seconds: float) -> None:
        if self._iterator is None:
            inputs = get_outputs(job.trajectory for job in self.dependencies)
            self._iterator, self.dependencies = self.job.run(self._counting_model, *inputs), []
        start_time = time.perf_counter()
        trajectory = next(self._iterator)
        while trajectory.output is None and time.perf_counter() - start_time < seconds:
            trajectory = next(self._iterator)
        call_count = self._counting_model.network_call_count
        if call_count:
            synchronize_device(self.model.device)
        total_seconds = self.trajectory.seconds + time.perf_counter() - start_time
        self.trajectory = replace(trajectory, network_call_count=call_count, seconds=total_seconds)
        if self.is_finished:
            self._iterator = None

    def count_bytes(self) -> int:
        """Return the size of this job as a cache entry, including its decoded images."""
        tensors = [self.trajectory.output]
        for frame in self.trajectory.frames:
            tensors += [frame.x_t, frame.x0_hat, frame.eps]
        states = {tensor for tensor in tensors if tensor is not None}
        byte_count = ENTRY_OVERHEAD_BYTES + sum(state.nbytes for state in states)
        if autoencoder := self.model.autoencoder:
            byte_count += sum(map(autoencoder.count_cached_bytes, states))
        return byte_count
