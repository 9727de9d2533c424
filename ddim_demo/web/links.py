"""Parsing of links such as `?v=4&lang=en&tab=compare&seed=7`, which `static/links.js` writes."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl

from pydantic import BaseModel, TypeAdapter, ValidationError

from ddim_demo.images.sources import is_example_name
from ddim_demo.models.base import Model
from ddim_demo.models.checkpoint.resolve import DEFAULT_MODEL
from ddim_demo.models.guided import resolve_guidance
from ddim_demo.tabs import Tabs
from ddim_demo.tabs.base import Tab
from ddim_demo.tabs.context import EMPTY_CONTEXT, TabContext
from ddim_demo.tabs.migrations import LINK_VERSION, MODEL_OF_VERSION_1, migrate_settings
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import ENGLISH, tr
from ddim_demo.utils.validation import check_choice, make_value_error, parse_language, quote_value
from ddim_demo.web.errors import report_error

KEY_LABELS = {"tab": tr("The tab"), "model": tr("The model")}
COMMON_KEYS = ("tab", "model", "label", "scale", "moment", "lang")


def get_space_url() -> str | None:
    """Return the URL of the Hugging Face Space that embeds the app, or None outside a Space.

    Links must use this URL, because a client's account quota applies only there.
    """
    space_id = os.environ.get("SPACE_ID")
    return f"https://huggingface.co/spaces/{space_id}" if space_id else None


class SavedTab(BaseModel):
    """The state of one tab, which `static/links.js` saves for a reload. It is untrusted.

    Attributes:
        query: The query parameters of a link to the tab.
        upload_ids: The uploads by setting name, which a link cannot contain.
    """

    query: dict[str, str]
    upload_ids: dict[str, str]


def parse_saved_tabs(payload: object) -> dict[str, SavedTab]:
    """Return the saved tabs in `payload` by command name, or none if it is malformed."""
    try:
        return TypeAdapter(dict[str, SavedTab]).validate_python(payload)
    except ValidationError:
        return {}


class Link:
    """A lenient parser for a link's query parameters.

    An invalid value falls back to its default, and its error message is appended to `errors`.
    """

    def __init__(self, query: Mapping[str, str]) -> None:
        self.errors: list[str] = []
        self._query = {key.removeprefix("amp;"): value for key, value in _decode_query(query)}
        self._version = LINK_VERSION
        with self._collect_errors():
            self._version = _parse_version(self._query.get("v", str(LINK_VERSION)))

    def parse_language(self, default: str) -> str:
        """Return the link's language, or `default` if it is invalid or the URL is not a link.

        A link with `v` but no `lang` predates translations, so its language is English.
        """
        with self._collect_errors():
            return parse_language(
                self._query.get("lang", ENGLISH if "v" in self._query else default)
            )
        return default

    def parse_tab(self, tabs: Tabs) -> type[Tab]:
        """Return the linked tab, or the first of `tabs`."""
        return tabs[self._parse_choice("tab", tabs, next(iter(tabs)))]

    def parse_model_name(self, model_names: Sequence[str]) -> str:
        """Return the linked model's name, or the default for the link's version."""
        uses_legacy_default = (
            self._version == 1
            and model_names[0] == DEFAULT_MODEL
            and MODEL_OF_VERSION_1 in model_names
        )
        default = MODEL_OF_VERSION_1 if uses_legacy_default else model_names[0]
        return self._parse_choice("model", model_names, default)

    def apply_guidance(self, model: Model) -> Model:
        """Apply the link's `label` and `scale` to `model`.

        If the link names no model, the guidance that the server configured is the default. `scale`
        is ignored if the model has no null class, since it can only be 1.
        """
        model = resolve_guidance(model.base if "model" in self._query else model, None, None)
        label, scale_text = self._query.get("label"), self._query.get("scale")
        with self._collect_errors():
            model = resolve_guidance(model, label, None)
            if scale_text and model.has_null_class:
                scale = _parse_number(tr("The guidance scale"), scale_text)
                model = resolve_guidance(model, label, scale)
        return model

    def parse_settings(
        self, tab_class: type[Tab], T: int, context: TabContext = EMPTY_CONTEXT
    ) -> dict[str, Any]:
        """Return the link's valid settings, migrated to the current link version.

        Unknown keys are ignored, because hosting platforms and email clients add their own.

        Args:
            tab_class: The tab whose settings to parse.
            T: The model's number of training timesteps, which bounds some settings.
            context: Custom samplers and reference images.

        Returns:
            Typed values by setting name, only for the settings that the link determines.
        """
        specs = tab_class.get_specs()
        values = {key: value for key, value in self._query.items() if key in specs}
        self._detect_truncation([*specs, *COMMON_KEYS])
        with self._collect_errors():
            _parse_number(tr("The player position"), self._query.get("moment", "0"))
        while error := _find_settings_error(tab_class, values, T, context):
            self.errors.append(error)
            # The invalid value is the first one whose removal changes or resolves the error.
            subsets = (_omit_key(values, key) for key in values)
            values = next(
                (
                    subset
                    for subset in subsets
                    if _find_settings_error(tab_class, subset, T, context) != error
                ),
                {},
            )
        values = migrate_settings(tab_class.command, values, self._version)
        return tab_class.from_values(values, T, context).model_dump(include=set(values))

    def _parse_choice(self, key: str, choices: Collection[str], default: str) -> str:
        with self._collect_errors():
            check_choice(KEY_LABELS[key], self._query.get(key, default), choices)
            return self._query.get(key, default)
        return default

    def _detect_truncation(self, known_keys: list[str]) -> None:
        """Record an error if the query ends with a proper prefix of a known key."""
        last_key, last_value = [("", ""), *self._query.items()][-1]
        if not last_key or last_value or last_key in known_keys:
            return
        if any(key.startswith(last_key) for key in known_keys):
            message = tr("The link is truncated after {key}.", key=quote_value(last_key))
            self.errors.append(message)

    @contextmanager
    def _collect_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.errors.append(report_error(error))


def _decode_query(query: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield key-value pairs, also of a query that was percent-encoded into a single key."""
    for key, value in query.items():
        yield from parse_qsl(key, keep_blank_values=True) if "=" in key else [(key, value)]


def _omit_key(values: Mapping[str, str], omitted_key: str) -> dict[str, str]:
    return {key: value for key, value in values.items() if key != omitted_key}


def _parse_version(text: str) -> int:
    if text not in map(str, range(1, LINK_VERSION + 1)):
        raise UserError(
            tr(
                "v must be an integer in [1, {max_version}], got {value}. The link is truncated, "
                "or is from a newer ddim-demo.",
                max_version=LINK_VERSION,
                value=quote_value(text),
            )
        )
    return int(text)


def _parse_number(name: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise make_value_error(name, tr("a number"), text) from None


def _find_settings_error(
    tab_class: type[Tab], values: Mapping[str, str], T: int, context: TabContext
) -> str:
    """Return the message of the first validation error in `values`, or "" if there is none."""
    for key in tab_class.list_image_settings():
        if values.get(key) and not is_example_name(values[key]):
            constraint = tr("an example name")
            return str(make_value_error(tr("An image in a link"), constraint, values[key]))
    try:
        tab_class.from_values(values, T, context)
    except Exception as error:
        return report_error(error) if values else ""
    return ""
