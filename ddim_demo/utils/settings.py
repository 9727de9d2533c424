"""Declarative settings, from which widgets, flags, links and stored records are generated."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import Phrase, join_with_commas, tr
from ddim_demo.utils.validation import (
    ParameterError,
    describe_choices,
    describe_integer_range,
    describe_number_range,
    get_first_failure,
    make_value_error,
    parse_integers,
    quote_value,
    reraise_as_parameter_error,
)

DEFAULT_NUM_TIMESTEPS = 1000  # The T for which default values are declared.
# The ranges of "steps", "step_counts" and "timestep" depend on the model's T. "steps",
# "step_counts" and "cost" determine the computational cost of a run.
Role = Literal[
    "default", "seed", "steps", "step_counts", "timestep", "cost", "image", "strokes", "drawing"
]


def define_setting(
    default: Any,
    label: str,
    description: str,
    low: float | None = None,
    high: float | None = None,
    role: Role = "default",
    names: Mapping[Any, str] | None = None,
    choices: tuple[str, ...] = (),
) -> Any:
    """Declare a field of a `Settings` class.

    Args:
        default: The default value, for T = `DEFAULT_NUM_TIMESTEPS`.
        label: The name in widgets and error messages.
        description: The hint in widgets and in `--help`.
        low: The inclusive minimum of a number.
        high: The inclusive maximum of a number.
        role: Selects the widget, and how the range depends on the model's T.
        names: The display name of each value.
        choices: Replaces a `Literal` annotation where a subclass extends the choices in
            `get_specs`.
    """
    extra: dict[str, Any] = {"role": role, "names": dict(names or {}), "choices": choices}
    return Field(
        default, title=label, description=description, ge=low, le=high, json_schema_extra=extra
    )


@dataclass(frozen=True)
class SettingSpec:
    """The metadata of one setting. See `define_setting` for the attributes."""

    name: str
    label: str
    description: str
    default: Any
    type: type
    choices: tuple[Any, ...]
    low: Any
    high: Any
    role: Role
    names: Mapping[Any, str]

    @classmethod
    def from_field(cls, name: str, field: FieldInfo) -> Self:
        """Build the spec of a pydantic field that `define_setting` declared."""
        annotation: Any = field.annotation
        extra: Any = field.json_schema_extra
        choices = get_args(annotation) if get_origin(annotation) is Literal else extra["choices"]
        # A setting with a string default is entered as text, whatever type it is parsed into.
        if isinstance(field.default, str):
            annotation = str
        elif get_args(annotation):  # X | None
            annotation = get_args(annotation)[0]
        low = next((bound.ge for bound in field.metadata if hasattr(bound, "ge")), None)
        high = next((bound.le for bound in field.metadata if hasattr(bound, "le")), None)
        label, description = str(field.title), str(field.description)
        return cls(
            name,
            label,
            description,
            field.default,
            annotation,
            choices,
            low,
            high,
            extra["role"],
            extra["names"],
        )

    @property
    def follows_model(self) -> bool:
        """Whether the range depends on the model's number of timesteps T."""
        return self.role in ("steps", "step_counts", "timestep")

    def adapt_to_schedule(self, T: int) -> Self:
        """Return a copy with the range and the default for a model with `T` timesteps."""
        if self.role == "steps":
            return replace(self, high=T, default=min(self.default, T))
        if self.role == "step_counts":
            counts = {min(count, T) for count in parse_integers(self.label, self.default)}
            return replace(self, low=1, high=T, default=", ".join(map(str, sorted(counts))))
        if self.role == "timestep":
            return replace(self, high=T - 1, default=self.default * T // DEFAULT_NUM_TIMESTEPS)
        return self

    def check_range(self, value: Any) -> None:
        """Raise `ParameterError` unless each integer in `value` is in [low, high]."""
        with reraise_as_parameter_error(self.name, value):
            numbers = parse_integers(self.label, value) if self.type is str else [value]
        for number in numbers:
            if not self.low <= number <= self.high:
                raise self.make_error(number)

    def should_keep(self, value: Any, previous_spec: Self) -> bool:
        """Return whether a widget keeps `value` when T changes, instead of taking the new default.

        A timestep is always reset, since its noise level depends on T. A step count is kept if the
        user changed it from `previous_spec.default` and it is in the new range.
        """
        if self.role == "timestep" or value == previous_spec.default:
            return False
        try:
            self.check_range(value)
        except (ValueError, TypeError):
            return False
        return True

    def format_value(self, value: object) -> str:
        """Return the display name of `value`, which is "custom" for long user-supplied data."""
        if isinstance(value, bool):
            return tr("on") if value else tr("off")
        is_custom = self.role in ("image", "strokes", "drawing") and len(str(value)) > 24
        return tr("custom") if is_custom else self.names.get(value, str(value))

    def describe_value(self, value: float | str) -> str:
        """Return the label with `value`, such as "Seed 3", "η = 0.5" or "Spacing: trailing"."""
        if value is True:
            return self.label
        if self.role == "seed":
            return Phrase("{label} {number}", label=self.label, number=value)
        if self.type in (int, float):
            number = f"{value:g}".replace("-", "−")
            return Phrase("{label} = {number}", label=self.label, number=number)
        return tr("{label}: {value}", label=self.label, value=self.format_value(value))

    def make_error(self, value: object) -> ParameterError:
        """Return the error that rejects `value` and states the allowed values."""
        value = "" if value is None else value  # The page sends None for an empty field.
        if self.choices:
            allowed = describe_choices(self.choices)
        elif self.role == "step_counts":
            allowed = tr("integers in [{low}, {high}]", low=self.low, high=self.high)
        elif self.type in (bool, str):
            allowed = tr("true or false") if self.type is bool else tr("text")
        elif self.type is int:
            allowed = describe_integer_range(self.low, self.high)
        else:
            allowed = describe_number_range(self.low, self.high)
        if self.type in (int, float) and isinstance(value, str) and {",", "，"} & set(value):
            allowed = tr("{allowed}, written without commas", allowed=allowed)
        return ParameterError(
            str(make_value_error(self.label, allowed, value)), self.name, value, allowed
        )


class Settings(BaseModel):
    """The base class of immutable settings whose fields are declared with `define_setting`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True
    )

    @classmethod
    def get_specs(cls, T: int = DEFAULT_NUM_TIMESTEPS) -> dict[str, SettingSpec]:
        """Return each field's spec by name, for a model with `T` timesteps."""
        fields = cls.model_fields.items()
        return {
            name: SettingSpec.from_field(name, field).adapt_to_schedule(T) for name, field in fields
        }

    @classmethod
    def from_values(cls, values: Mapping[str, Any], T: int = DEFAULT_NUM_TIMESTEPS) -> Self:
        """Validate untrusted `values` for a model with `T` timesteps. See `parse_values`."""
        return cls.parse_values(values, cls.get_specs(T))

    @classmethod
    def parse_values(cls, values: Mapping[str, Any], specs: Mapping[str, SettingSpec]) -> Self:
        """Validate `values` against `specs`, which also supply the defaults.

        Raises:
            UserError: If a name is not in `specs`, or a value is invalid.
        """
        merged_values = {name: spec.default for name, spec in specs.items()}
        for name, value in values.items():
            if name not in specs:
                raise UserError(
                    tr(
                        "There is no setting {name}. The valid settings are {choices}.",
                        name=quote_value(name),
                        choices=join_with_commas(specs),
                    )
                )
            is_empty = specs[name].default is None and not str(value).strip()
            merged_values[name] = None if is_empty else value
        try:
            settings = cls(**merged_values)
        except ValidationError as error:
            failure = get_first_failure(error)
            if not failure.field and failure.cause:  # A model validator names the parameter itself.
                raise failure.cause from None
            if not failure.cause:
                raise specs[failure.field].make_error(failure.value) from None
            with reraise_as_parameter_error(failure.field, failure.value):
                raise failure.cause from None
        for name, spec in specs.items():
            if spec.follows_model:
                spec.check_range(getattr(settings, name))
            if spec.choices and getattr(settings, name) not in spec.choices:
                raise spec.make_error(getattr(settings, name))
        return settings
