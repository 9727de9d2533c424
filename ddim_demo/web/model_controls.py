"""The model menu, with class and guidance scale controls for class-conditional models."""

from typing import Any

import gradio as gr

from ddim_demo.diffusion.guidance import DEFAULT_GUIDANCE_SCALE, MAX_GUIDANCE_SCALE
from ddim_demo.models.base import Model
from ddim_demo.utils.i18n import tr, translate

NO_LABEL = ""  # The class menu's value for unconditional sampling.
MAX_UNFILTERED_CHOICE_COUNT = 20  # A longer class menu can be searched by typing.

ComponentUpdates = dict[Any, Any]  # New values or properties, by Gradio component.


class ModelControls:
    """The `model`, `label` and `scale` components that all tabs share."""

    def __init__(self, model_names: list[str]) -> None:
        style_kwargs: dict[str, Any] = {
            "scale": 0,
            "interactive": True,
            "elem_classes": "model-control",
        }
        self.model = gr.Dropdown(
            model_names, label=tr("Model"), filterable=False, min_width=0, **style_kwargs
        )
        self.label = gr.Dropdown(
            [(tr("Unconditional"), NO_LABEL)],
            value=NO_LABEL,
            label=tr("Class"),
            filterable=False,
            min_width=0,
            visible=False,
            **style_kwargs,
        )
        self.scale = gr.Number(
            DEFAULT_GUIDANCE_SCALE,
            label=tr("Guidance scale"),
            placeholder=tr("default {scale:g}", scale=DEFAULT_GUIDANCE_SCALE),
            step=0.5,
            minimum=0,
            maximum=MAX_GUIDANCE_SCALE,
            min_width=0,
            visible=False,
            **style_kwargs,
        )
        self.components: list[Any] = [self.model, self.label, self.scale]

    def make_class_updates(
        self, model: Model, label: str | None, language: str
    ) -> ComponentUpdates:
        """Return updates that list the classes of `model`, keeping `label` if it is among them."""
        choices = [(name, name) for name in model.labels]
        if model.has_null_class or not choices:
            choices.insert(0, (tr("Unconditional"), NO_LABEL))
        choices = [(translate(name, language), value) for name, value in choices]
        updates = {
            self.label: gr.update(
                choices=choices,
                visible=bool(model.labels),
                filterable=len(choices) > MAX_UNFILTERED_CHOICE_COUNT,
            )
        }
        # Set the value only if it is invalid, since the user may have changed it in the meantime.
        if label not in [value for _, value in choices]:
            _, label = choices[0]
            updates[self.label]["value"] = label
        return updates | {self.scale: gr.update(visible=bool(label) and model.has_null_class)}

    def make_guidance_updates(self, model: Model, language: str) -> ComponentUpdates:
        """Return updates that list the classes of `model`, and select its label and scale."""
        updates = self.make_class_updates(model, model.guidance.label, language)
        if model.guidance.label:
            updates[self.label]["value"] = model.guidance.label
        if model.guidance.label and model.has_null_class:
            updates[self.scale]["value"] = model.guidance.scale
        return updates
