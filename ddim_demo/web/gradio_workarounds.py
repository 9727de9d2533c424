"""All Python code that depends on Gradio's internals or works around its behavior.

`static/gradio.css` holds the rules that depend on its markup. The tests are in
`tests/unit/web/` and `tests/browser/`.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import gradio as gr
from gradio.blocks import BlockFunction
from gradio.state_holder import SessionState
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from ddim_demo.utils.i18n import ENGLISH, translate

EVENT_OPTIONS: dict[str, Any] = {
    # Our validation names the invalid value and its range, which Gradio's does not.
    "preprocess": False,
    # The progress overlay makes streamed images flicker.
    "show_progress": "hidden",
    # The default serves one request at a time.
    "concurrency_limit": None,
    # The default drops a trigger while another is pending, which loses the user's last change.
    "trigger_mode": "multiple",
}
PRIVATE_EVENT_OPTIONS: dict[str, Any] = EVENT_OPTIONS | {"api_visibility": "private"}

LAUNCH_OPTIONS: dict[str, Any] = {
    # Gradio stores uploads as named files that outlive the server, and its upload route cannot be
    # disabled. `uploads.py` replaces it.
    "max_file_size": 1,
    # The default is 10,000 sessions of about 0.3 MB each. No handler depends on session state.
    "state_session_capacity": 100,
}

SCRIPT_OUTPUT_CLASS = "script-output"
DARK_THEME_SELECTOR = ".dark"

_request_language = ContextVar("request_language", default=ENGLISH)


class _NonRetainingSessionState(SessionState):
    """Session state that does not store the values of script outputs.

    Gradio retains the last value of each output for the lifetime of the session. The value of a
    script output can be several megabytes, and may contain a client's uploaded image.
    """

    def _update_value_in_config(self, key: int, value: Any) -> None:
        if SCRIPT_OUTPUT_CLASS not in (getattr(self.get(key), "elem_classes", None) or ()):
            super()._update_value_in_config(key, value)


class AppBlocks(gr.Blocks):
    """`gr.Blocks` with a translated config, whose sessions do not retain script outputs."""

    @property
    def config(self) -> Any:
        """The config in the language of the current request. Gradio reads it for each page load.

        `gr.I18n` follows only the browser's locale, and translates neither templates nor scripts.
        """
        return translate(self._config, _request_language.get())

    @config.setter
    def config(self, config: Any) -> None:
        self._config = config

    async def postprocess_data(
        self, block_fn: BlockFunction, predictions: Any, state: SessionState | None
    ) -> list[Any]:
        """Postprocess an event's outputs without storing script outputs in the session `state`."""
        # Gradio has no session factory to override. Every output passes through this method before
        # it is stored, so changing the instance's class here also covers a session's first event.
        if state is not None:
            state.__class__ = _NonRetainingSessionState
        return await super().postprocess_data(block_fn, predictions, state)


class LanguageMiddleware:
    """ASGI middleware that sets the language of `AppBlocks.config` for each HTTP request."""

    def __init__(self, app: ASGIApp, resolve_language: Callable[[Request], str]) -> None:
        self._app, self._resolve_language = app, resolve_language

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            _request_language.set(self._resolve_language(Request(scope)))
        await self._app(scope, receive, send)


def create_markdown(text: str, **options: Any) -> gr.Markdown:
    """Create a translatable `gr.Markdown`. Its constructor would convert a `Phrase` to `str`."""
    component = gr.Markdown(**options)
    component.value = text
    return component


def create_hidden_value(value: Any = None) -> gr.JSON:
    """Create an invisible component that holds a JSON value.

    The frontend re-renders an event's inputs and outputs on each streamed message. A streaming
    event therefore takes its input from such a component, and shows its progress on it.
    """
    return gr.JSON(value, visible=False)


def create_script_output(function_name: str) -> gr.HTML:
    """Create an invisible output that passes each value to the JavaScript `function_name`.

    A normal output would be re-rendered, which discards the elements that the script manages.
    """
    script = f"watch('value', () => props.value && {function_name}(props.value))"
    return gr.HTML(html_template="", js_on_load=script, elem_classes=SCRIPT_OUTPUT_CLASS)


def reduce_queue_polling(blocks: gr.Blocks) -> None:
    """Poll the idle queue at 100 Hz. The default of 1000 Hz takes CPU time from sampling."""
    blocks._queue.sleep_when_free = 0.01


@contextmanager
def preserve_telemetry_variable() -> Iterator[None]:
    """Undo the change that `Blocks(analytics_enabled=False)` makes to the caller's environment."""
    name = "HF_HUB_DISABLE_TELEMETRY"
    previous_value = os.environ.get(name)
    try:
        yield
    finally:
        if previous_value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = previous_value


def wait_for_interrupt(blocks: gr.Blocks) -> None:
    """Block until Ctrl-C, except in a notebook or a REPL, as `Blocks.launch` does by default."""
    if not getattr(sys, "ps1", sys.flags.interactive):
        blocks.block_thread()


def get_gradio_error_message(error: Exception) -> str | None:
    """Return the text of a `gr.Error`, such as ZeroGPU's quota error, or None for other types.

    `str(error)` would add quotes.
    """
    return error.message if isinstance(error, gr.Error) else None
