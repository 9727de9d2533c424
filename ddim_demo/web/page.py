"""The page layout, and the events that apply a link or a model change to the controls."""

from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import suppress
from typing import Any

import gradio as gr
from gradio.components import Component

from ddim_demo.serving.model_cache import ModelCache
from ddim_demo.tabs import Tabs
from ddim_demo.tabs.base import Tab
from ddim_demo.utils.i18n import join_sentences, tr, translate
from ddim_demo.utils.settings import DEFAULT_NUM_TIMESTEPS, SettingSpec
from ddim_demo.web.gradio_workarounds import (
    PRIVATE_EVENT_OPTIONS,
    AppBlocks,
    create_hidden_value,
    create_script_output,
)
from ddim_demo.web.handlers import Handlers
from ddim_demo.web.links import Link, SavedTab, parse_saved_tabs
from ddim_demo.web.locale import LanguageResolver, render_language_switch
from ddim_demo.web.model_controls import ComponentUpdates, ModelControls
from ddim_demo.web.static import read_static_asset
from ddim_demo.web.tab_view import TabView

INVALID_LINK_WARNING = tr("Invalid values in this link were replaced by their defaults.")
GET_SAVED_TABS_JS = "() => ddim.savedTabs"
ENABLE_RUNS_JS = "() => ddim.enableRuns()"
MODEL_CHANGE_JS = "() => ddim.handleModelChange()"
TAB_SELECT_JS = "() => ddim.handleTabSelect()"


class Page:
    """Builds the Gradio app, which is available as `blocks`.

    Args:
        tabs: Tab classes by command name, in display order.
        models: The models of the menu.
        handlers: The handlers for runs and exports.
        resolve_language: Returns the language of a request.
    """

    def __init__(
        self, tabs: Tabs, models: ModelCache, handlers: Handlers, resolve_language: LanguageResolver
    ) -> None:
        self._tab_classes, self._models, self._handlers = tabs, models, handlers
        self._resolve_language = resolve_language
        self._views: dict[str, TabView] = {}
        self._group_tab_bars: dict[str, gr.Tabs] = {}
        with AppBlocks(
            title=tr("DDPM and DDIM"), analytics_enabled=False, fill_width=True
        ) as self.blocks:
            self._build_layout()
            self._connect_events()

    def _build_layout(self) -> None:
        with gr.Row(elem_id="masthead", elem_classes="hide-when-presenting"):
            gr.HTML(
                html_template=read_static_asset(
                    "masthead.html", languages=render_language_switch()
                ),
                js_on_load=None,
                apply_default_css=False,
            )
            self._model_controls = ModelControls(self._models.names)
        self._page_message = create_script_output("ddim.showPageMessage")
        # Holds the T for which the ranges of the controls are currently set.
        self._range_state = create_hidden_value({"T": DEFAULT_NUM_TIMESTEPS})
        with gr.Tabs() as self._tab_bar:
            for tab_class in self._tab_classes.values():
                if not tab_class.group:
                    self._add_tab(tab_class)
                elif tab_class.group not in self._group_tab_bars:
                    self._add_group(tab_class.group)

    def _add_group(self, group: str) -> None:
        with _create_tab(group, _get_group_id(group)), gr.Tabs() as self._group_tab_bars[group]:
            for tab_class in self._tab_classes.values():
                if tab_class.group == group:
                    self._add_tab(tab_class)

    def _add_tab(self, tab_class: type[Tab]) -> None:
        with _create_tab(tab_class.label, tab_class.command):
            view = TabView(tab_class, self._handlers, self._model_controls)
        self._views[tab_class.command] = view

    def _connect_events(self) -> None:
        controls = self._model_controls
        options: dict[str, Any] = PRIVATE_EVENT_OPTIONS | {"show_progress_on": self._page_message}
        widgets = [widget for view in self._views.values() for widget in view.widgets.values()]
        tab_bars = [self._tab_bar, *self._group_tab_bars.values()]
        page_load_event = self.blocks.load(
            self._apply_link,
            create_hidden_value(),
            [*controls.components, *tab_bars, self._page_message, self._range_state, *widgets],
            js=GET_SAVED_TABS_JS,
            **options,
        )
        page_load_event.then(None, js=ENABLE_RUNS_JS)
        controls.model.input(None, js=ENABLE_RUNS_JS)
        gr.on([component.change for component in controls.components], None, js=MODEL_CHANGE_JS)

        # The controls are adapted to the model that is selected when a load ends, and these updates
        # are serialized. A slow model therefore cannot override a faster one selected after it.
        range_components = [
            self._range_state,
            *self._get_model_dependent_specs(DEFAULT_NUM_TIMESTEPS),
        ]
        inputs = [controls.model, controls.label, *range_components]
        outputs = [*controls.components, *range_components]
        serial_options = options | {"trigger_mode": "always_last"}
        for add_listener in (page_load_event.then, controls.model.input, controls.label.input):
            model_load_event = add_listener(self._wait_for_model, controls.model, **options)
            model_load_event.then(self._adapt_controls, inputs, outputs, **serial_options)
        self.blocks.unload(self._handlers.close_session)

    def _get_model_dependent_specs(self, T: int) -> dict[Component, SettingSpec]:
        """Return the spec, for `T` timesteps, of each widget whose range depends on the model."""
        return {
            view.widgets[name]: spec
            for view in self._views.values()
            for name, spec in view.tab_class.get_specs(T, self._handlers.tab_context).items()
            if spec.follows_model and view.tab_class.uses_network
        }

    def _apply_link(self, saved_tabs: Any, request: gr.Request) -> Iterator[ComponentUpdates]:
        """Select the linked tab and model immediately, and set the settings once T is known.

        After a reload or history navigation, the settings in `saved_tabs` override the link's.
        """
        link, T = Link(dict(request.query_params)), DEFAULT_NUM_TIMESTEPS
        # Parsing the language again records an unsupported `lang` in `link.errors`.
        language = link.parse_language(self._resolve_language(request))
        tab_class, model_name = (
            link.parse_tab(self._tab_classes),
            link.parse_model_name(self._models.names),
        )
        yield self._make_tab_selection(tab_class) | {self._model_controls.model: model_name}

        guidance_updates: ComponentUpdates = {}
        if tab_class.uses_network:
            with suppress(Exception):  # The run that follows reports a load error.
                for message in self._handlers.stream_loading_progress(model_name):
                    yield {self._page_message: translate(message, language)}
        if model := self._models.get_if_loaded(model_name):
            T = model.schedule.T
            guidance_updates = self._model_controls.make_guidance_updates(
                link.apply_guidance(model), language
            )
        settings_by_command = {tab_class.command: self._parse_settings(link, tab_class, T)}
        for command, saved_tab in parse_saved_tabs(saved_tabs).items():
            if command in self._tab_classes:
                settings = self._parse_saved_settings(saved_tab, self._tab_classes[command], T)
                settings_by_command.setdefault(command, {}).update(settings)
        default_specs = self._get_model_dependent_specs(DEFAULT_NUM_TIMESTEPS)
        defaults = [spec.default for spec in default_specs.values()]
        updates = self._make_range_updates(DEFAULT_NUM_TIMESTEPS, T, defaults)
        for command, settings in settings_by_command.items():
            for name, value in settings.items():
                widget = self._views[command].widgets[name]
                updates[widget] = updates.get(widget, gr.update()) | {"value": value}
        if link.errors:
            warning = join_sentences(INVALID_LINK_WARNING, *link.errors)
            updates[self._page_message] = {"warning": translate(warning, language)}
        yield updates | guidance_updates

    def _parse_settings(self, link: Link, tab_class: type[Tab], T: int) -> dict[str, Any]:
        """Return the link's settings. `T` bounds them only if the tab uses the selected model."""
        tab_T = T if tab_class.uses_network else DEFAULT_NUM_TIMESTEPS
        return link.parse_settings(tab_class, tab_T, self._handlers.tab_context)

    def _parse_saved_settings(
        self, saved_tab: SavedTab, tab_class: type[Tab], T: int
    ) -> dict[str, Any]:
        """Return the valid saved settings, without those that were chosen for a different `T`."""
        link = Link(saved_tab.query)
        settings = self._parse_settings(link, tab_class, T)
        saved_model = self._models.get_if_loaded(link.parse_model_name(self._models.names))
        if tab_class.uses_network and saved_model and saved_model.schedule.T != T:
            specs = tab_class.get_specs()
            settings = {name: settings[name] for name in settings if not specs[name].follows_model}
        for name in saved_tab.upload_ids.keys() & tab_class.list_image_settings():
            settings[name] = saved_tab.upload_ids[name]
        return settings

    def _make_tab_selection(self, tab_class: type[Tab]) -> ComponentUpdates:
        group, selection = tab_class.group, gr.Tabs(selected=tab_class.command)
        if not group:
            return {self._tab_bar: selection}
        return {
            self._tab_bar: gr.Tabs(selected=_get_group_id(group)),
            self._group_tab_bars[group]: selection,
        }

    def _wait_for_model(self, model_name: str) -> None:
        if model_name in self._models.names:
            wait([self._models.fetch_model(model_name)])  # The run reports a load error.

    def _adapt_controls(
        self,
        request: gr.Request,
        model_name: str,
        label: str,
        range_state: dict[str, int],
        *values: Any,
    ) -> ComponentUpdates:
        """Return updates that adapt the ranges and the class menu to the selected model."""
        model = self._models.get_if_loaded(model_name)
        if model is None:
            return {self._range_state: gr.skip()}
        updates = self._make_range_updates(range_state["T"], model.schedule.T, values)
        language = self._resolve_language(request)
        return updates | self._model_controls.make_class_updates(model, label, language)

    def _make_range_updates(
        self, previous_T: int, T: int, values: Sequence[Any]
    ) -> ComponentUpdates:
        """Return updates that set the ranges for `T`, and reset values that no longer apply.

        `values` holds the current widget values in the order of `_get_model_dependent_specs`.
        """
        updates: ComponentUpdates = {self._range_state: {"T": T}}
        if previous_T == T:
            return updates
        previous_specs = self._get_model_dependent_specs(previous_T)
        specs = self._get_model_dependent_specs(T)
        for (widget, spec), value in zip(specs.items(), values, strict=True):
            updates[widget] = gr.update(maximum=spec.high) if spec.type is int else gr.update()
            if not spec.should_keep(value, previous_specs[widget]):
                updates[widget]["value"] = spec.default
        return updates


def _create_tab(label: str, tab_id: str) -> gr.Tab:
    """Create a `gr.Tab` that starts a run when it is selected."""
    tab = gr.Tab(label, id=tab_id)
    tab.select(None, js=TAB_SELECT_JS)
    return tab


def _get_group_id(group: str) -> str:
    """Return a language-independent id. `lower` converts the translatable `Phrase` to `str`."""
    return group.lower()
