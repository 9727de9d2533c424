"""The state that a server shares among its clients: the models and the job queue."""

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait

from ddim_demo.jobs.base import Job
from ddim_demo.models.base import Model
from ddim_demo.models.device import Precision, select_device
from ddim_demo.models.execution import select_execution_mode
from ddim_demo.models.guided import resolve_guidance
from ddim_demo.models.unet_model import load
from ddim_demo.serving.job_queue import JobQueue
from ddim_demo.serving.model_cache import ModelCache, ModelSource
from ddim_demo.serving.warmup import precompute_jobs
from ddim_demo.utils.errors import UserError

log = logging.getLogger(__name__)

LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")
DEFAULT_REMOTE_MAX_CALLS = 6000  # Network calls per request from a remote client.
POLL_SECONDS = 0.2  # On Windows, Ctrl-C interrupts only a wait that has a timeout.

type JobsFactory = Callable[[Model], Mapping[str, Job]]


class ServerContext:
    """The model cache and job queue of one server. The first model starts loading immediately.

    Args:
        sources: The models of the menu, the first of which is the default.
        device: A torch device name, or None to select one automatically. Ignored on ZeroGPU.
        precision: The `precision` argument of `load`.
        max_calls: The limit on network calls per request for every client, or None to limit only
            remote clients, to `DEFAULT_REMOTE_MAX_CALLS`.
    """

    def __init__(
        self,
        sources: Sequence[ModelSource],
        device: str | None = None,
        precision: Precision = "auto",
        max_calls: int | None = None,
    ) -> None:
        self._max_calls = max_calls
        if os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "true"):
            from ddim_demo.serving.zerogpu import set_up_zero_gpu

            self.models, self.job_queue = set_up_zero_gpu(sources, precision)
        else:
            select_device(device)  # Reject an invalid device at startup, not on a client's request.
            self.models = ModelCache(
                sources, lambda source, on_bytes: load(source, device, precision, on_bytes)
            )
            self.job_queue = JobQueue()
        self._first_model_future = self.models.fetch_model(self.models.names[0])

    def raise_if_unusable(self) -> None:
        """Raise the load error of the only model, if it has already failed. Does not block."""
        if len(self.models.names) == 1 and self._first_model_future.done():
            self._first_model_future.result()

    def wait_for_usable_model(self) -> None:
        """Block until a model has loaded, trying the menu in order, and log those that fail.

        A Hub model other than the first counts as usable, since checking it would download it.

        Raises:
            Exception: The last model's load error, if every model fails.
        """
        for index, name in enumerate(self.models.names):
            if index and self.models.needs_hub(name):
                return
            future = self.models.fetch_model(name) if index else self._first_model_future
            error = _wait_for_error(future)
            if error is None:
                return
            if name == self.models.names[-1]:
                raise error
            _log_failure(name, error)

    def get_max_calls(self, is_local_client: bool) -> int | None:
        """Return the limit on network calls per request, or None if there is no limit.

        A local client has no default limit, because its requests delay only its own user.
        """
        return self._max_calls or (None if is_local_client else DEFAULT_REMOTE_MAX_CALLS)

    def start_warmup(self, make_jobs: JobsFactory, is_local_client: bool) -> None:
        """Start precomputing the initial page's results in a background thread.

        Args:
            make_jobs: Returns the jobs to precompute, given the first model.
            is_local_client: Whether the expected client is local, which selects the execution mode.
        """
        threading.Thread(
            target=self._run_warmup, args=(make_jobs, is_local_client), daemon=True
        ).start()

    def _run_warmup(self, make_jobs: JobsFactory, is_local_client: bool) -> None:
        if self._first_model_future.exception():  # `wait_for_usable_model` reports it.
            return
        try:
            model = resolve_guidance(self._first_model_future.result(), None, None)
            model = select_execution_mode(model, is_remote_client=not is_local_client)
            jobs = make_jobs(model)
            # GPU quota belongs to clients, so the server cannot precompute jobs that need it.
            if not self.job_queue.estimate_quota_seconds(model, jobs):
                self._pinned_jobs = precompute_jobs(self.job_queue, model, jobs)
        except Exception as error:
            _log_failure(self.models.names[0], error)


def _wait_for_error(future: Future[Model]) -> BaseException | None:
    while not future.done():
        wait([future], POLL_SECONDS)
    return future.exception()


def _log_failure(model_name: str, error: BaseException) -> None:
    traceback_source = None if isinstance(error, UserError) else error
    log.warning("Failed to prepare the model %r. %s", model_name, error, exc_info=traceback_source)
