"""The generic view of a tab: its controls, above a viewer of its results."""

import json
from collections.abc import Iterator
from typing import Any

import gradio as gr
from gradio.components import Component

from ddim_demo.figures.viewer import read_viewer_asset
from ddim_demo.tabs.base import Tab
from ddim_demo.utils.i18n import tr
from ddim_demo.web.gradio_workarounds import (
    EVENT_OPTIONS,
    PRIVATE_EVENT_OPTIONS,
    create_hidden_value,
    create_markdown,
    create_script_output,
)
from ddim_demo.web.handlers import Handlers, Message
from ddim_demo.web.model_controls import ModelControls
from ddim_demo.web.widgets import create_widget

SCHEDULE_RUN_JS = "() => ddim.scheduleRun()"
MOUNT_VIEWER_JS = "ddim.mountViewer(element, props, (request) => trigger('submit', { request }))"
LATEX_DELIMITERS: list[dict[str, str | bool]] = [
    {"left": "$$", "right": "$$", "display": True},
    {"left": "$", "right": "$", "display": False},
]


class TabView:
    """Adds the components and events of `tab_class` to the enclosing `gr.Blocks`.

    Attributes:
        widgets: The input component of each setting, by setting name.
    """

    def __init__(
        self, tab_class: type[Tab], handlers: Handlers, model_controls: ModelControls
    ) -> None:
        self.tab_class, self._handlers = tab_class, handlers
        # A JavaScript expression for this tab's `LiveViewer`.
        self._viewer_js = f"ddim.viewers.get('{tab_class.command}')"
        if tab_class.text:
            with gr.Row(elem_classes="tab-text"):
                for column in tab_class.text:
                    create_markdown(column, latex_delimiters=LATEX_DELIMITERS)
        with gr.Column(elem_id=f"tab-{tab_class.command}", elem_classes="tab-view"):
            run_button, stop_button = self._build_controls()
            viewer = gr.HTML(
                html_template=read_viewer_asset("viewer.html"),
                js_on_load=MOUNT_VIEWER_JS,
                apply_default_css=False,
                command=tab_class.command,
                formats=tab_class.list_formats(),
            )
            self._connect_run_events(model_controls, run_button)
            stop_button.click(
                self._stop_run,
                create_hidden_value(),
                js=f"() => {self._viewer_js}.allocateSequenceNumber()",
                **PRIVATE_EVENT_OPTIONS,
            )
            viewer.submit(
                self._export_figure,
                None,
                create_script_output(f"{self._viewer_js}.saveExport"),
                api_name=f"{tab_class.command}_export",
                **PRIVATE_EVENT_OPTIONS,
            )

    def _build_controls(self) -> tuple[gr.Button, gr.Button]:
        """Create `widgets`, and return the Run and Stop buttons."""
        context = self._handlers.tab_context
        specs = self.tab_class.get_specs(context=context)
        advanced_names = self.tab_class.list_advanced_settings(context)
        command = self.tab_class.command
        with gr.Row(elem_classes=["controls", "hide-when-presenting"]):
            self.widgets: dict[str, Component] = {
                name: create_widget(spec, command)
                for name, spec in specs.items()
                if name not in advanced_names
            }
            with gr.Row(elem_classes="actions", scale=0):
                if advanced_names:
                    more_button = gr.Button(tr("More"), size="md", min_width=0, elem_classes="more")
                    more_button.click(None, js=f"() => ddim.toggleAdvancedSettings('{command}')")
                run_button = gr.Button(
                    tr("Run"), variant="primary", size="md", min_width=0, elem_classes="run"
                )
                stop_button = gr.Button(tr("Stop"), size="md", min_width=0)
        if advanced_names:
            with gr.Row(elem_classes=["controls", "advanced-settings", "hide-when-presenting"]):
                self.widgets |= {
                    name: create_widget(specs[name], command) for name in advanced_names
                }
        return run_button, stop_button

    def _connect_run_events(self, model_controls: ModelControls, run_button: gr.Button) -> None:
        """Make any change click Run, which builds a `RunRequest` in the browser and sends it."""
        change_events = [component.change for component in self.widgets.values()]  # type: ignore[attr-defined]
        gr.on(change_events, None, js=SCHEDULE_RUN_JS)
        payload, names = create_hidden_value(), json.dumps([*self.widgets])
        build_event = run_button.click(
            None,
            [*model_controls.components, *self.widgets.values()],
            payload,
            js=f"(...values) => ddim.buildRunRequest({self._viewer_js}, {names}, ...values)",
            trigger_mode="multiple",
        )
        run_event = build_event.then(
            self._stream_run,
            payload,
            create_script_output(f"{self._viewer_js}.receiveMessage"),
            api_name=self.tab_class.command,
            show_progress_on=payload,
            **EVENT_OPTIONS,
        )
        specs = self.tab_class.get_specs()
        if any(specs[name].default for name in self.tab_class.list_image_settings()):
            thumbnails = create_script_output("ddim.showThumbnails")
            run_event.then(self._render_thumbnails, payload, thumbnails, **PRIVATE_EVENT_OPTIONS)

    def _stream_run(self, payload: Any, http_request: gr.Request) -> Iterator[Message]:
        yield from self._handlers.stream_run(self.tab_class, payload, http_request)

    def _render_thumbnails(self, payload: Any, http_request: gr.Request) -> dict[str, str]:
        return self._handlers.render_thumbnails(self.tab_class, payload, http_request)

    def _stop_run(self, sequence_number: int, http_request: gr.Request) -> None:
        self._handlers.stop_run(self.tab_class, sequence_number, http_request)

    def _export_figure(self, event: gr.EventData, http_request: gr.Request) -> Message:
        return self._handlers.export_figure(self.tab_class, event.request, http_request)
