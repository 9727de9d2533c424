"""Support for Hugging Face ZeroGPU Spaces. Imported only there, before CUDA is initialized.

ZeroGPU attaches a GPU to a forked process for a declared duration, which it charges to the
client's daily quota. The fork's memory is lost when it exits, so it sends its results back to the
server's job queue, which caches them.
"""

import logging
import math
import pickle
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import spaces

from ddim_demo.jobs.base import Job, Trajectory, sort_topologically
from ddim_demo.models.base import Model
from ddim_demo.models.checkpoint.resolve import is_bundled
from ddim_demo.models.device import Precision
from ddim_demo.models.guided import resolve_guidance
from ddim_demo.models.unet_model import load
from ddim_demo.serving.job_queue import JobQueue, Update
from ddim_demo.serving.model_cache import ModelCache, ModelSource, assign_unique_names, rename_model
from ddim_demo.utils.errors import UserError

log = logging.getLogger(__name__)

STARTUP_SECONDS = 4
# The time to launch the kernels of one forward pass. It exceeds a small UNet's compute time.
KERNEL_LAUNCH_SECONDS = 0.015
GPU_GFLOPS = 10_000
QUOTA_FACTOR = 1.5  # The `spaces` package multiplies a declared duration by this factor.

ModelSpec = tuple[str, str | None, float | None]  # Model name, class label and guidance scale.

# Keyed by public name. The fork inherits this global, whereas arguments would be pickled.
_gpu_models: dict[str, Model] = {}


def set_up_zero_gpu(
    sources: Sequence[ModelSource], precision: Precision
) -> tuple[ModelCache, JobQueue]:
    """Load the models that need the GPU, and return the server's model cache and job queue.

    Bundled models are fast enough on the CPU, where they use no quota. Other models move to CUDA
    before the server starts, and run eagerly in float32 because a fork does not keep CUDA graphs.

    Args:
        sources: The models, in menu order.
        precision: The precision of the bundled models.
    """
    menu_sources: list[ModelSource] = []
    for name, source in assign_unique_names(sources).items():
        if isinstance(source, Model):
            if source.device.type != "cpu":
                _gpu_models[name] = rename_model(source.base, name)
        elif not is_bundled(source):
            source = _gpu_models[name] = rename_model(load(source, precision="float32"), name)
        menu_sources.append(source)
    models = ModelCache(menu_sources, lambda source, _: load(source, "cpu", precision))
    return models, ZeroGpuJobQueue()


class _GpuModelJobQueue(JobQueue):
    def _resolve_identity(self, model: Model) -> Model:
        """Keep a GPU model's identity constant, since results cross the fork under that key."""
        return model if model.name in _gpu_models else model.resolve_identity()


def _resolve_model(model_spec: ModelSpec) -> Model:
    name, label, scale = model_spec
    return resolve_guidance(_gpu_models[name], label, scale)


def _estimate_duration(
    model_spec: ModelSpec, jobs: Mapping[str, Job], pickled_results: bytes
) -> int:
    """Return the duration to declare for a call of `_run_on_gpu` with the same arguments."""
    cached_results = pickle.loads(pickled_results)
    pending_jobs = [job for job in jobs.values() if job not in cached_results]
    return _estimate_gpu_seconds(_resolve_model(model_spec), pending_jobs)


def _estimate_gpu_seconds(model: Model, jobs: Sequence[Job]) -> int:
    """Return the GPU time of `jobs` including startup, or 0 if they make no network calls."""
    compute_seconds_per_call = model.execution.estimated_gflop / GPU_GFLOPS
    seconds = 0.0
    for job in jobs:
        call_count = job.estimate_network_calls() * model.guidance.network_call_count
        seconds_per_call = KERNEL_LAUNCH_SECONDS / job.get_batch_size() + compute_seconds_per_call
        seconds += call_count * seconds_per_call
    return math.ceil(STARTUP_SECONDS + seconds) if seconds else 0


@spaces.GPU(duration=_estimate_duration)
def _run_on_gpu(
    model_spec: ModelSpec, jobs: Mapping[str, Job], pickled_results: bytes
) -> Iterator[bytes]:
    """Run `jobs` in the forked GPU process.

    Args:
        model_spec: Identifies a model in `_gpu_models` and its guidance.
        jobs: The jobs to run, including all dependencies.
        pickled_results: A pickled `dict[Job, Trajectory]` of the jobs that are already finished.

    Yields:
        Each `Update`, and then the exception if a job fails. They are pickled here because torch's
        multiprocessing pickler would send handles to shared memory instead of the tensors' data.
    """
    model, job_queue = _resolve_model(model_spec), _GpuModelJobQueue()
    for job, trajectory in pickle.loads(pickled_results).items():
        job_queue.store_result(model, job, trajectory)
    try:
        for update in job_queue.stream_updates(model, jobs):
            yield pickle.dumps(update)
    except UserError as error:  # For a raised exception, `spaces` forwards only the class name.
        yield pickle.dumps(UserError(str(error)))
    except Exception as error:  # If raised, it would become a `gr.Error`, which clients see.
        log.exception("A job failed in the GPU process.")
        yield pickle.dumps(RuntimeError(f"the GPU process raised {type(error).__name__}"))


class ZeroGpuJobQueue(_GpuModelJobQueue):
    """A job queue that runs the uncached jobs of GPU models in a ZeroGPU fork."""

    def estimate_quota_seconds(self, model: Model, jobs: Mapping[str, Job]) -> int:
        if model.name not in _gpu_models:
            return 0
        cached_results = self._get_cached_results(model, jobs)
        if all(job in cached_results for job in jobs.values()):
            return 0
        all_jobs = sort_topologically(jobs.values())
        pending_jobs = [job for job in all_jobs if job not in cached_results]
        return round(QUOTA_FACTOR * _estimate_gpu_seconds(model, pending_jobs))

    def stream_updates(
        self, model: Model, jobs: Mapping[str, Job], is_active: Callable[[], bool] = lambda: True
    ) -> Generator[Update, None, None]:
        if not self.estimate_quota_seconds(model, jobs):
            yield from super().stream_updates(model, jobs, is_active)
            return
        # Dependencies are requested explicitly, so that the fork returns their results too.
        jobs_by_id = {
            str(index): job for index, job in enumerate(sort_topologically(jobs.values()))
        }
        model_spec = model.name, model.guidance.label, model.guidance.scale
        pickled_results = pickle.dumps(self._get_cached_results(model, jobs))
        with closing(_run_on_gpu(model_spec, jobs_by_id, pickled_results)) as messages:
            for update in map(pickle.loads, messages):
                if isinstance(update, Exception):
                    raise update
                trajectories = {
                    jobs_by_id[job_id]: trajectory for job_id, trajectory in update.results.items()
                }
                for job, trajectory in trajectories.items():
                    if trajectory.output is not None:
                        self.store_result(model, job, trajectory)
                results = {name: trajectories[job] for name, job in jobs.items()}
                yield replace(update, results=results)
                if not is_active():
                    return

    def _get_cached_results(self, model: Model, jobs: Mapping[str, Job]) -> dict[Job, Trajectory]:
        """Return the trajectories of the finished jobs among `jobs` and their dependencies."""
        running_jobs = {
            job: self.get_running_job(model, job) for job in sort_topologically(jobs.values())
        }
        return {
            job: running_job.trajectory
            for job, running_job in running_jobs.items()
            if running_job.is_finished
        }
