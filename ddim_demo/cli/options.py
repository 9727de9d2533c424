"""Shared command-line options, and the generation of flags from `Settings` classes."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from ddim_demo.cli.model_file import load_model_flag
from ddim_demo.diffusion.guidance import DEFAULT_GUIDANCE_SCALE
from ddim_demo.diffusion.parameterization import parse_prediction_type
from ddim_demo.figures.export_options import ExportOptions
from ddim_demo.images.strokes import NO_STROKES, PRESET_STROKES
from ddim_demo.models.base import Model
from ddim_demo.models.checkpoint.resolve import DEFAULT_MODEL, DEFAULT_SOURCE
from ddim_demo.models.checkpoint.scheduler_config import SCHEDULE_NAMES, CheckpointOverrides
from ddim_demo.models.device import Precision, select_device
from ddim_demo.models.guided import resolve_guidance
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import ENGLISH, LANGUAGES, tr
from ddim_demo.utils.settings import Settings, SettingSpec
from ddim_demo.utils.validation import (
    ParameterError,
    check_choice,
    make_value_error,
    parse_language,
    quote_value,
    reraise_as_parameter_error,
)

MODEL_HELP = (
    "A bundled model's name, a checkpoint directory, a Hugging Face Hub id, or file.py:function "
    "for a function that returns a model."
)
CHECKPOINT_DEFAULT = "from the scheduler config"


def expand_user_path(path: Path) -> Path:
    """Expand a leading ~, which shells do not expand in quotes or after an equals sign."""
    return Path(path).expanduser()


def format_flag(parameter: str) -> str:
    """Return the flag of a Python parameter, such as "--ddim-steps" for "ddim_steps"."""
    return f"--{parameter.replace('_', '-')}"


@contextmanager
def report_flag_errors(parameters: Collection[str]) -> Iterator[None]:
    """Reword a `ParameterError` of one of `parameters` so that it names the flag and its value."""
    try:
        yield
    except ParameterError as error:
        if error.parameter not in parameters:  # For example, a setting in the record of `redo`.
            raise
        flag = format_flag(error.parameter)
        if error.allowed:
            raise make_value_error(flag, error.allowed, error.value) from error
        value = quote_value(str(error.value) if isinstance(error.value, Path) else error.value)
        raise UserError(
            tr("Invalid {flag} {value}: {cause}", flag=flag, value=value, cause=str(error))
        ) from error


def _make_validator(parameter: str, check: Callable[[str], object]) -> Callable[..., str | None]:
    """Return a typer callback that passes a flag's value to `check`, if the flag was given."""

    def validate_flag(value: str | None) -> str | None:
        if value is not None:
            with report_flag_errors([parameter]), reraise_as_parameter_error(parameter, value):
                check(value)
        return value

    return validate_flag


def _store_language(context: typer.Context, tag: str | None) -> str | None:
    """Parse --lang and store it in `context.obj`, so that `main` can translate errors."""
    if tag is not None:
        with report_flag_errors(["lang"]), reraise_as_parameter_error("lang", tag):
            context.ensure_object(dict)["lang"] = tag = parse_language(tag)
    return tag


def make_lang_option(default: str, **options: Any) -> Any:
    """Return the --lang option. It is eager, so that errors in other flags are translated."""
    description = f"The display language: {', '.join(LANGUAGES)}."
    return typer.Option(
        help=description, show_default=default, callback=_store_language, is_eager=True, **options
    )


LangOption = Annotated[str, make_lang_option(ENGLISH)]
OutOption = Annotated[
    Path,
    typer.Option(
        callback=expand_user_path,
        help="The output file. Its suffix selects the format: "
        ".png, .pdf, .svg, .html, .npz, .gif if the tab has a player, or .csv if it has curves.",
    ),
]
DeviceOption = Annotated[
    str | None,
    typer.Option(
        help="The device: cuda, mps or cpu.",
        show_default="the first available",
        callback=_make_validator("device", select_device),
    ),
]
PrecisionOption = Annotated[
    Precision,
    typer.Option(
        help="auto uses the fastest backend, in 16 bits where the hardware supports it. "
        "float32 uses eager PyTorch."
    ),
]
ScheduleOption = Annotated[
    str | None,
    typer.Option(
        help=f"The noise schedule: {', '.join(SCHEDULE_NAMES)}.",
        show_default=CHECKPOINT_DEFAULT,
        callback=_make_validator(
            "schedule", lambda name: check_choice(tr("The schedule"), name, SCHEDULE_NAMES)
        ),
    ),
]
PredictionOption = Annotated[
    str | None,
    typer.Option(
        help="What the network predicts: epsilon, v or sample (x₀).",
        show_default=CHECKPOINT_DEFAULT,
        callback=_make_validator("prediction", parse_prediction_type),
    ),
]
NullLabelOption = Annotated[
    int | None,
    typer.Option(help='The class index that means "no class". Enables classifier-free guidance.'),
]


@dataclass(frozen=True)
class ModelFlags:
    """The flags that select and configure a model."""

    model: Annotated[
        str,
        typer.Option(
            help=MODEL_HELP,
            show_default=DEFAULT_MODEL,
        ),
    ] = DEFAULT_SOURCE
    label: Annotated[
        str | None,
        typer.Option(
            help="The class to generate, if the model has classes.", show_default="no class"
        ),
    ] = None
    scale: Annotated[
        float | None,
        typer.Option(
            help="The classifier-free guidance scale. It requires --label.",
            show_default=f"{DEFAULT_GUIDANCE_SCALE:g}",
        ),
    ] = None
    schedule: ScheduleOption = None
    prediction: PredictionOption = None
    null_label: NullLabelOption = None
    device: DeviceOption = None
    precision: PrecisionOption = "auto"

    def load_model(self, needs_label: bool = False) -> Model:
        """Load the model. --label and --scale override any guidance that a model file has set.

        A model without a null class defaults to its first class, unless `needs_label` is set.
        """
        overrides = CheckpointOverrides(self.schedule, self.prediction, self.null_label)
        model = load_model_flag(self.model, self.device, self.precision, overrides)
        label = self.label or model.guidance.label
        if needs_label and model.labels and not (label or model.has_null_class):
            raise UserError(
                tr("{name} has no null class, so --label must name a class.", name=model.name)
            )
        if self.scale is not None and not label:
            raise UserError(
                tr(
                    "--scale {scale:g} requires --label, the class to guide towards.",
                    scale=self.scale,
                )
            )
        with reraise_as_parameter_error("label", label):
            model = resolve_guidance(model, label, model.guidance.scale)
        with reraise_as_parameter_error("scale", self.scale):
            return model if self.scale is None else resolve_guidance(model, label, self.scale)


@dataclass(frozen=True)
class ExportFlags:
    """The flags that override a figure's `ExportOptions`."""

    moment: Annotated[
        float | None,
        typer.Option(
            help="Export the player at this timestep or position, instead of the summary."
        ),
    ] = None
    panel: Annotated[
        int | None,
        typer.Option(help="Export only this panel, numbered from 1 in the page's reading order."),
    ] = None
    title: Annotated[
        str | None, typer.Option(help="A custom title. An empty string omits the title.")
    ] = None
    dark: Annotated[bool | None, typer.Option("--dark", help="Use the dark theme.")] = None
    lang: Annotated[str | None, make_lang_option(f"{ENGLISH}; for redo, the figure's")] = None

    def apply_to(self, export_options: ExportOptions) -> ExportOptions:
        """Return a copy of `export_options` in which the given flags replace its values."""
        return export_options.merge_values(**_drop_unset_flags(vars(self)))


def add_flags(
    command: Callable[..., None], settings: type[Settings] = Settings
) -> Callable[..., None]:
    """Wrap `command` in a function whose signature lists every flag, as typer requires.

    Args:
        command: A parameter with a dataclass annotation becomes one flag for each of its fields.
            `**values` receives the flags of `settings` that the user gave.
        settings: Each of its fields becomes a flag.
    """
    parameters = inspect.signature(command).parameters.values()
    flag_groups: dict[str, Any] = {
        parameter.name: parameter.annotation
        for parameter in parameters
        if is_dataclass(parameter.annotation)
    }
    flags = [
        parameter
        for parameter in parameters
        if parameter.kind is not parameter.VAR_KEYWORD and parameter.name not in flag_groups
    ]
    flags += map(_make_flag_parameter, settings.get_specs().values())
    for group in flag_groups.values():
        flags += inspect.signature(group).parameters.values()

    def invoke_command(**values: Any) -> None:
        for name, group in flag_groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        with report_flag_errors([flag.name for flag in flags]):
            command(**_drop_unset_flags(values))

    invoke_command.__doc__ = command.__doc__
    invoke_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags]
    )
    return invoke_command


def _drop_unset_flags(values: dict[str, Any]) -> dict[str, Any]:
    """Remove the omitted flags. They are None because their defaults may depend on the model."""
    return {name: value for name, value in values.items() if value is not None}


def _format_flag_help(spec: SettingSpec) -> str:
    """Join the label, the hint and the value's syntax, omitting any that is empty."""
    syntax_by_role = {
        "image": "An image file"
        + (", or an example such as sample:3 or shape:heart" if spec.default else ""),
        "strokes": f"One of {', '.join(PRESET_STROKES)}, {NO_STROKES}, or the value from a link",
        "drawing": "Starting points and the lines of a shape, as the value from a link",
    }
    syntax = syntax_by_role.get(spec.role, "")
    # The hint of a widget for drawing or choosing an example does not apply to a flag.
    is_widget_hint = bool(syntax) and (spec.role != "image" or bool(spec.default))
    hint = "" if is_widget_hint else spec.description
    # A hint that is a full sentence would only repeat the label.
    parts = ["" if hint.endswith(".") else spec.label, hint, syntax]
    return " ".join(f"{part.rstrip('.')}." for part in parts if part)


def _make_flag_parameter(spec: SettingSpec) -> inspect.Parameter:
    """Return a typer parameter for `spec`. A value stays a string, so that `spec` validates it."""
    is_switch = spec.type is bool
    default_text = "" if spec.default in (None, "") or is_switch else f"  [default: {spec.default}]"
    flag = format_flag(spec.name)
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if spec.default is True else flag,
        help=_format_flag_help(spec) + default_text,
        metavar=None if is_switch else f"<{'|'.join(spec.choices) or spec.type.__name__}>",
        show_default=False,
    )
    value_type = bool if is_switch else str
    annotation = Annotated[value_type | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        spec.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
