"""Validation of the JSON config files of a checkpoint."""

from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ddim_demo.utils.errors import UserError
from ddim_demo.utils.validation import get_first_failure


class CheckpointError(UserError):
    """A checkpoint cannot be found, read or run.

    Clients see the message, so it must contain no path except the name that was requested.
    """


class ConfigFile(BaseModel):
    """Base class for a diffusers config file. It rejects unknown keys unless they are `ignored`."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    ignored: ClassVar[frozenset[str]]

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        """Validate the contents of a config file.

        Args:
            values: The decoded JSON. Keys that start with an underscore are metadata, and are
                dropped unless they are the alias of a field.

        Raises:
            CheckpointError: If a key is unknown or a value is unsupported.
        """
        aliases = {field.alias for field in cls.model_fields.values()}
        field_values = {
            key: value
            for key, value in values.items()
            if key in aliases or not (key.startswith("_") or key in cls.ignored)
        }
        try:
            return cls.model_validate(field_values)
        except ValidationError as error:
            failure = get_first_failure(error)
            if not failure.field:
                raise CheckpointError(str(failure.cause)) from None
            entry = f"{failure.field} = {field_values.get(failure.field)!r:.80}"
            reason = "unknown key" if failure.error_type == "extra_forbidden" else failure.message
            raise CheckpointError(
                f"The config entry {entry} is not supported ({reason})."
            ) from None
