"""Validators of single values, which give every layer the same format of error message."""

import re
import reprlib
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral, Real

from pydantic import ValidationError
from torch import Tensor

from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import LANGUAGES, join_with_commas, match_language, tr

MAX_NAME_LENGTH = 60
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")  # Includes lone surrogates.
THOUSANDS_GROUP = re.compile(r"\d,000(?!\d)")  # A list would read "1,000" as 1 and 0.


class ParameterError(UserError):
    """An invalid value of one parameter, which the command line reports under its flag.

    Args:
        message: The error for the page and the library.
        parameter: The parameter's Python name, such as "ddim_steps".
        value: The rejected value.
        allowed: The accepted values, if `message` is the result of `make_value_error`.
    """

    def __init__(
        self, message: str, parameter: str = "", value: object = None, allowed: str = ""
    ) -> None:
        super().__init__(message)
        self.parameter, self.value, self.allowed = parameter, value, allowed


@dataclass(frozen=True)
class ValidationFailure:
    """One entry of a pydantic `ValidationError`."""

    field: str  # The top-level field, or "" if the whole model failed.
    path: str  # The dotted path from `field` to the value.
    value: object
    cause: Exception | None  # The exception that a custom validator raised, if any.
    error_type: str  # pydantic's code, such as "extra_forbidden".
    message: str  # pydantic's description.


def get_first_failure(error: ValidationError) -> ValidationFailure:
    """Return the first entry of `error`."""
    details = error.errors()[0]
    location = [str(part) for part in details["loc"]]
    return ValidationFailure(
        field=location[0] if location else "",
        path=".".join(location),
        value=details["input"],
        cause=details["ctx"]["error"] if details["type"] == "value_error" else None,
        error_type=details["type"],
        message=details["msg"],
    )


@contextmanager
def reraise_as_parameter_error(parameter: str, value: object) -> Iterator[None]:
    """Re-raise a `UserError` that names no parameter as a `ParameterError` of `parameter`."""
    try:
        yield
    except ParameterError:
        raise
    except UserError as error:
        raise ParameterError(str(error), parameter, value) from error


def quote_value(value: object) -> str:
    """Return the repr of a rejected value for an error message, truncated if it is long."""
    return tr("an empty value") if isinstance(value, str) and not value else reprlib.repr(value)


def make_value_error(name: str, allowed: str, value: object) -> UserError:
    """Return the error "{name} must be {allowed}, got {value}." for the caller to raise."""
    return UserError(
        tr(
            "{name} must be {allowed}, got {value}.",
            name=name,
            allowed=allowed,
            value=quote_value(value),
        )
    )


def describe_integer_range(low: int, high: int) -> str:
    return tr("an integer in [{low}, {high}]", low=low, high=high)


def describe_number_range(low: float, high: float) -> str:
    return tr("a number in [{low:g}, {high:g}]", low=low, high=high)


def describe_choices(choices: Collection[object]) -> str:
    return tr("one of {choices}", choices=join_with_commas(choices))


def describe_single_line(max_length: int) -> str:
    return tr("one line of at most {max_length} characters", max_length=max_length)


def check_integer(name: str, value: object, low: int, high: int) -> None:
    """Raise `UserError` unless `value` is an integer in [low, high]. A bool is rejected."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_integer and low <= int(value) <= high):  # type: ignore[call-overload]
        raise make_value_error(name, describe_integer_range(low, high), value)


def check_number(name: str, value: object, low: float, high: float) -> None:
    """Raise `UserError` unless `value` is a real number in [low, high]. A bool is rejected."""
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_real and low <= value <= high):  # type: ignore[operator]
        raise make_value_error(name, describe_number_range(low, high), value)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `UserError` unless `value` is one of `choices`."""
    if value not in list(choices):
        raise make_value_error(name, describe_choices(choices), value)


def check_float_tensor(name: str, x: object) -> None:
    """Raise `UserError` unless `x` is a floating-point tensor."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        actual_type = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise UserError(
            tr(
                "{name} must be a floating-point tensor, with images in [−1, 1], got "
                "{actual_type}.",
                name=name,
                actual_type=actual_type,
            )
        )


def parse_integers(name: str, text: str) -> list[int]:
    """Parse non-negative integers from text such as "5, 10", "[5 10]" or "５，１０、２０".

    Raises:
        UserError: If `text` is empty, has a thousands separator or has any other token.
    """
    normalized_text = unicodedata.normalize("NFKC", text).strip().strip("[]()")
    if THOUSANDS_GROUP.search(normalized_text):
        raise make_value_error(name, tr("integers without thousands separators"), text)
    tokens = re.findall(r"[^\s,;、]+", normalized_text)
    for token in tokens or [""]:
        if not token.isdecimal() or len(token) > 9:
            raise make_value_error(name, tr("comma-separated integers"), token)
    return [int(token) for token in tokens]


def check_display_name(name: str, value: object, max_length: int = MAX_NAME_LENGTH) -> None:
    """Raise `UserError` unless `value` is one short, non-blank line, for a heading or a menu."""
    is_line = isinstance(value, str) and value.strip() and not CONTROL_CHARACTERS.search(value)
    if not (is_line and len(str(value)) <= max_length):
        raise make_value_error(name, describe_single_line(max_length), value)


def parse_language(tag: object) -> str:
    """Return the code in `LANGUAGES` for a tag such as "zh-CN", or raise `UserError`."""
    language = match_language([str(tag)])
    if language is None:
        raise make_value_error(tr("The language"), describe_choices(LANGUAGES), tag)
    return language
