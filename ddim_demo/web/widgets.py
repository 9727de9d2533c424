"""Creation of an input component from a `SettingSpec`."""

import json
from collections.abc import Mapping
from typing import Any

import gradio as gr
from gradio.components import Component

from ddim_demo.images.conversion import MAX_FILE_BYTES
from ddim_demo.images.strokes import MAX_TEXT_LENGTH, PRESET_STROKES, REDRAW
from ddim_demo.utils.i18n import Phrase, concatenate_phrases, tr
from ddim_demo.utils.settings import SettingSpec
from ddim_demo.web.static import read_static_asset

RANDOM_SEED_JS = "() => Math.floor(Math.random() * 10000)"
BRUSH_COLOR_NAMES = {
    "000000": tr("Black"),
    "ffffff": tr("White"),
    "6b3f24": tr("Brown"),
    "f2c94c": tr("Yellow"),
    "d4472a": tr("Red"),
    "3f7fd0": tr("Blue"),
    REDRAW: tr("Inpaint"),
}
# Lengths in characters. The server expands preset names before it checks `MAX_TEXT_LENGTH`.
STROKE_LIMITS = {
    "max_length": str(MAX_TEXT_LENGTH),
    "max_preset_length": str(max(map(len, PRESET_STROKES.values()))),
}
SWATCH_TEMPLATE = (
    '<button class="swatch" data-brush-color="{key}" aria-label="{name}" title="{name}" '
    'style="--brush-color: #{key}"></button>'
)
PRESET_TEMPLATE = '<button data-strokes="{key}">{name}</button>'
EXAMPLE_TEMPLATE = (
    '<button class="example" data-source="{key}" aria-pressed="${{value === `{key}`}}" '
    'aria-label="{name}" title="{name}" '
    'style="background-image: var(--${{`{key}`.replace(`:`, `-`)}})"></button>'
)


def create_widget(spec: SettingSpec, command: str) -> Component:
    """Create the input component for a setting.

    Args:
        spec: The setting, whose role and type select the component.
        command: The tab's command name. The component gets the id `{command}-{spec.name}`.
    """
    element_id = f"{command}-{spec.name}"
    if spec.role == "image":
        # `gr.Image` turns transparent pixels black, and cannot open HEIC.
        examples = {key: tr("Example {name}", name=name) for key, name in spec.names.items()}
        return _create_custom_control(
            spec,
            element_id,
            "picker",
            max_bytes=str(MAX_FILE_BYTES),
            has_examples=json.dumps(bool(spec.default)),
            examples=_render_buttons(EXAMPLE_TEMPLATE, examples if spec.default else {}),
        )
    if spec.role == "strokes":
        presets = _render_buttons(PRESET_TEMPLATE, {key: spec.names[key] for key in PRESET_STROKES})
        swatches = _render_buttons(SWATCH_TEMPLATE, BRUSH_COLOR_NAMES)
        return _create_custom_control(
            spec, element_id, "painter", swatches=swatches, presets=presets, **STROKE_LIMITS
        )
    if spec.role == "drawing":
        return _create_custom_control(
            spec, element_id, "pen", script_name="painter", **STROKE_LIMITS
        )
    kwargs: dict[str, Any] = {
        "label": spec.label,
        "info": spec.description,
        "interactive": True,
        "elem_id": element_id,
        "elem_classes": spec.role,
    }
    if spec.choices:
        choices = [(spec.format_value(choice), choice) for choice in spec.choices]
        return gr.Dropdown(choices, value=spec.default, filterable=False, min_width=150, **kwargs)
    if spec.type is bool:
        return gr.Checkbox(spec.default, min_width=150, **kwargs)
    if spec.type is str:
        return gr.Textbox(spec.default, max_lines=1, min_width=220, **kwargs)
    if spec.default is None:  # A `gr.Number` cannot be left empty.
        return gr.Textbox("", max_lines=1, min_width=150, **kwargs)
    if spec.role == "seed":
        seed_input = gr.Number(spec.default, min_width=135, scale=0, **kwargs)
        button = gr.Button(
            tr("New"),
            size="sm",
            scale=0,
            min_width=52,
            elem_id=f"{element_id}-new",
            elem_classes="new-seed",
        )
        button.click(None, outputs=seed_input, js=RANDOM_SEED_JS)
        return seed_input
    step = 1 if spec.type is int else 0.05
    return gr.Slider(
        spec.low, spec.high, spec.default, step=step, buttons=[], min_width=190, **kwargs
    )


def _render_buttons(template: str, names: Mapping[str, str]) -> str:
    return concatenate_phrases(Phrase(template, key=key, name=name) for key, name in names.items())


def _create_custom_control(
    spec: SettingSpec, element_id: str, name: str, script_name: str = "", **values: str
) -> gr.HTML:
    """Create a component from `{name}.html` and `{script_name or name}.js`."""
    # `values` go into the markup, because Gradio discards props when the server sets the value.
    markup = read_static_asset(
        f"{name}.html", label=spec.label, description=spec.description, **values
    )
    return gr.HTML(
        spec.default,
        html_template=markup,
        js_on_load=read_static_asset(f"{script_name or name}.js"),
        apply_default_css=False,
        elem_id=element_id,
        elem_classes=["picker-block", name] if script_name else "picker-block",
    )
