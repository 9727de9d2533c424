"""Request handlers for runs, exports and example thumbnails."""

import base64
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import wait
from contextlib import closing, nullcontext
from itertools import takewhile
from typing import Any, Self

import gradio as gr
from pydantic import BaseModel, ValidationError

from ddim_demo.figures.export_options import ExportOptions
from ddim_demo.figures.viewer.encoder import SceneEncoder
from ddim_demo.images.conversion import to_data_url, to_image
from ddim_demo.images.sources import EXAMPLE_LABELS
from ddim_demo.jobs.image_loading import make_image_job
from ddim_demo.models.base import Model
from ddim_demo.models.execution import select_execution_mode
from ddim_demo.models.guided import resolve_guidance
from ddim_demo.serving.context import ServerContext
from ddim_demo.serving.job_queue import Update
from ddim_demo.tabs.base import Tab
from ddim_demo.tabs.context import EMPTY_CONTEXT, TabContext
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr, tr_plural, translate
from ddim_demo.utils.validation import make_value_error
from ddim_demo.web.errors import report_error, report_translated_error
from ddim_demo.web.locale import LanguageResolver
from ddim_demo.web.sessions import ClientSession, SessionRegistry
from ddim_demo.web.uploads import UploadStore

Message = dict[str, Any]  # A response that `static/live_viewer.js` reads.

LOADING_UPDATE_SECONDS = 0.2
MAX_CONCURRENT_GIF_EXPORTS = 2  # Each export holds all its frames in memory.
STOPPED_MESSAGE = {"state": "stopped", "status": tr("Stopped. Press Run to resume.")}


class RunRequest(BaseModel):
    """The payload of a run or an export. It is untrusted, since a client can bypass the widgets.

    Attributes:
        model: Name of a model in the menu.
        label: Class name for guidance.
        scale: Guidance scale.
        settings: Values of the tab's settings, by name.
        sequence_number: Increases with each request of a tab, and is echoed in each response.
        is_automatic: Whether a changed control triggered the run, rather than the Run button.
        cached_asset_keys: Space-separated keys of the assets that the client already has.
        format: File format of an export.
        export_options: Overrides for the fields of `ExportOptions`.
    """

    model: str
    label: str | None = None
    scale: float | None = None
    settings: dict[str, Any] = {}
    sequence_number: int = 0
    is_automatic: bool = False
    cached_asset_keys: str = ""
    format: str = ""
    export_options: dict[str, Any] = {}

    @classmethod
    def parse_payload(cls, payload: object) -> Self:
        """Validate `payload`, and raise `UserError` if it does not match the schema."""
        try:
            return cls.model_validate(payload)
        except ValidationError:
            constraint = tr("an object with a string model and an object settings")
            raise make_value_error(tr("The request"), constraint, payload) from None

    def apply_guidance(self, model: Model) -> Model:
        """Apply `label` and `scale`, ignoring each if its control is hidden for `model`."""
        label = self.label if model.labels else None
        return resolve_guidance(model.base, label, self.scale if model.has_null_class else None)


class Handlers:
    """The event handlers that all tabs and clients share.

    Args:
        server_context: The model cache and the job queue.
        uploads: The store that resolves upload ids in settings.
        resolve_language: Returns the language of a request.
        has_tunnel: Whether a public tunnel is open, in which case every client counts as remote.
        tab_context: Custom samplers and reference images.
    """

    def __init__(
        self,
        server_context: ServerContext,
        uploads: UploadStore,
        resolve_language: LanguageResolver,
        has_tunnel: bool = False,
        tab_context: TabContext = EMPTY_CONTEXT,
    ) -> None:
        self.tab_context = tab_context
        self._server_context = server_context
        self._models = server_context.models
        self._job_queue = server_context.job_queue
        self._uploads = uploads
        self._sessions = SessionRegistry(has_tunnel)
        self._resolve_language = resolve_language
        self._gif_semaphore = threading.Semaphore(MAX_CONCURRENT_GIF_EXPORTS)

    def stream_run(
        self, tab_class: type[Tab], payload: Any, http_request: gr.Request
    ) -> Iterator[Message]:
        """Run a tab's jobs, replacing the client's previous run in that tab.

        Args:
            tab_class: The tab to run.
            payload: An unvalidated `RunRequest`.
            http_request: Identifies the client and its language.

        Yields:
            Messages with `sequence_number`, a translated `status`, and a `state` of "busy", "done",
            "stopped", "waiting" or "error". Once the settings are validated, a message also has
            `controls`. One with new results has `run_info` and the keys of `SceneEncoder.encode`.
        """
        session = self._sessions.get_session(http_request)
        language = self._resolve_language(http_request)
        sequence_number = None
        try:
            request = RunRequest.parse_payload(payload)
            sequence_number = request.sequence_number
            is_active = session.replace_run(tab_class.command, sequence_number)
            messages = self._generate_messages(tab_class, request, session, is_active, language)
            with closing(messages):
                for message in messages:
                    status = translate(message["status"], language)
                    yield message | {"sequence_number": sequence_number, "status": status}
        except Exception as error:
            status = report_translated_error(error, language)
            yield {"sequence_number": sequence_number, "state": "error", "status": status}

    def stop_run(
        self, tab_class: type[Tab], sequence_number: int, http_request: gr.Request
    ) -> None:
        """Cancel the client's run in `tab_class`, unless it is newer than `sequence_number`."""
        session = self._sessions.get_session(http_request)
        session.replace_run(tab_class.command, int(sequence_number))

    def close_session(self, http_request: gr.Request) -> None:
        """Cancel all runs of a client that has closed its page."""
        self._sessions.get_session(http_request).cancel_runs()

    def stream_loading_progress(self, model_name: str) -> Iterator[Message]:
        """Yield untranslated progress messages until the model has loaded, or raise its error."""
        future = self._models.fetch_model(model_name)
        while not wait([future], LOADING_UPDATE_SECONDS).done:
            status, progress_fraction = self._models.get_load_progress(model_name)
            yield {"state": "busy", "status": status, "progress_fraction": progress_fraction}
        future.result()

    def export_figure(
        self, tab_class: type[Tab], payload: Any, http_request: gr.Request
    ) -> Message:
        """Render a tab's figure as a file.

        One client's exports run sequentially, so that they cannot block other clients' exports.

        Args:
            tab_class: The tab to export.
            payload: An unvalidated `RunRequest` with a `format`.
            http_request: Identifies the client and its language.

        Returns:
            The request's `sequence_number` and `format`, and either base64 `content` or an `error`.
        """
        session = self._sessions.get_session(http_request)
        language = self._resolve_language(http_request)
        response = {}
        try:
            request = RunRequest.parse_payload(payload)
            response = request.model_dump(include={"sequence_number", "format"})
            tab_class.check_format(request.format)
            with session.export_lock:
                tab, model = self._bind_request(tab_class, request, session)
                if self._job_queue.estimate_quota_seconds(model, tab.make_jobs(model)):
                    raise UserError(tr("This result has expired. Press Run, and then export it."))
                results = self._job_queue.run_jobs(model, tab.make_jobs(model))
                figure = tab.build_figure(model, results)
                options = ExportOptions(lang=language).merge_values(**request.export_options)
                figure = figure.with_options(options)
                with self._gif_semaphore if request.format == "gif" else nullcontext():
                    content = figure.to_bytes(request.format)
        except Exception as error:
            return response | {"error": report_translated_error(error, language)}
        return response | {"content": base64.b64encode(content).decode()}

    def render_thumbnails(
        self, tab_class: type[Tab], payload: Any, http_request: gr.Request
    ) -> dict[str, str]:
        """Render the image picker's examples with the requested model.

        Returns:
            A data URL for each example name. An example that would use GPU quota maps to "", which
            clears the previous model's thumbnail. Empty if the model is not loaded, or on an error.
        """
        try:
            request = RunRequest.parse_payload(payload)
            model = self._models.get_if_loaded(request.model)
            if model is None:
                return {}
            if tab_class.examples_follow_label:
                model = request.apply_guidance(model)
            else:
                model = resolve_guidance(model.base, None, None)
            session = self._sessions.get_session(http_request)
            model = select_execution_mode(model, is_remote_client=not session.is_local)
            jobs = {str(source): make_image_job(source, model) for source in EXAMPLE_LABELS}
            quota_free_jobs = {
                name: job
                for name, job in jobs.items()
                if not self._job_queue.estimate_quota_seconds(model, {name: job})
            }
            results = self._job_queue.run_jobs(model, quota_free_jobs)
        except Exception as error:
            report_error(error)  # The preceding run has already shown the client a message.
            return {}
        thumbnails = dict.fromkeys(jobs, "")
        for name, trajectory in results.items():
            assert trajectory.output is not None
            thumbnails[name] = to_data_url(to_image(trajectory.output))
        return thumbnails

    def _generate_messages(
        self,
        tab_class: type[Tab],
        request: RunRequest,
        session: ClientSession,
        is_active: Callable[[], bool],
        language: str,
    ) -> Generator[Message, None, None]:
        """Yield the messages of `stream_run`, with `status` not yet translated."""
        if tab_class.uses_network:
            yield from takewhile(lambda _: is_active(), self.stream_loading_progress(request.model))
        if not is_active():
            yield STOPPED_MESSAGE
            return
        tab, model = self._bind_request(tab_class, request, session)
        jobs = tab.make_jobs(model)
        controls = translate(self._describe_controls(tab), language)
        quota_seconds = self._job_queue.estimate_quota_seconds(model, jobs)
        if quota_seconds and request.is_automatic:
            status = tr(
                "Press Run to sample. It takes up to {quota} s of your GPU quota.",
                quota=quota_seconds,
            )
            yield {"state": "waiting", "status": status, "controls": controls}
            return

        run_info = {
            "model": request.model,
            "label": model.guidance.label,
            "scale": model.guidance.scale,
            "settings": tab.model_dump(),
            "footer": translate(model.describe(), language),
        }
        encoder = SceneEncoder(request.cached_asset_keys.split())
        encoded_fraction = 0.0
        with closing(self._job_queue.stream_updates(model, jobs, is_active)) as updates:
            for update in updates:
                message = _make_progress_message(update) | {"controls": controls}
                if update.is_finished or update.progress_fraction > encoded_fraction:
                    encoded_fraction = update.progress_fraction
                    scene = tab.build_viewer_scene(model, update.results)
                    message |= encoder.encode(translate(scene, language))
                    message["run_info"] = run_info
                yield message
                if update.is_finished:
                    return
        # A stopped ZeroGPU run cannot be resumed.
        yield STOPPED_MESSAGE | {"status": tr("Stopped.")} if quota_seconds else STOPPED_MESSAGE

    def _describe_controls(self, tab: Tab) -> dict[str, dict[str, Any]]:
        """Return the `label` of each setting's control, and whether it `is_unused`, by name."""
        labels, unused_names = tab.get_setting_labels(), tab.list_unused_settings()
        return {
            name: {"label": labels.get(name, spec.label), "is_unused": name in unused_names}
            for name, spec in tab.get_specs(context=self.tab_context).items()
        }

    def _bind_request(
        self, tab_class: type[Tab], request: RunRequest, session: ClientSession
    ) -> tuple[Tab, Model]:
        """Return the validated tab and its model, and enforce the client's NFE limit."""
        selected_model, values = None, request.settings
        if tab_class.uses_network:
            selected_model = request.apply_guidance(
                self._models.fetch_model(request.model).result()
            )
            selected_model = select_execution_mode(
                selected_model, is_remote_client=not session.is_local
            )
            values = self._uploads.resolve_uploads(values, tab_class, selected_model)
        tab, model = tab_class.bind_model(values, selected_model, self.tab_context)
        if call_limit := self._server_context.get_max_calls(session.is_local):
            tab.check_cost(model, call_limit)
        return tab, model


def _make_progress_message(update: Update) -> Message:
    if update.is_finished:
        return {"state": "done", "status": ""}
    waiting_status = tr_plural(
        "Waiting: {count} run ahead of yours",
        "Waiting: {count} runs ahead of yours",
        update.queue_position,
    )
    return {
        "state": "busy",
        "status": waiting_status if update.queue_position else tr("Sampling"),
        "progress_fraction": update.progress_fraction,
    }
