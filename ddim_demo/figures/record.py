"""The metadata that an exported figure stores so that `redo` can reproduce it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from PIL import Image
from pydantic import BaseModel, ValidationError

from ddim_demo.figures.export_options import ExportOptions
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.fingerprint import Fingerprint
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.validation import get_first_failure

PNG_KEY = "ddim-demo"  # The keyword of the PNG text chunk that holds the record.
FORMAT = 4
FIRST_FORMAT_WITH_OVERRIDES = 4

if TYPE_CHECKING:
    OverrideKey = str
else:  # A record is untrusted, so it must not supply any other keyword of `load`.
    OverrideKey = Literal["schedule", "prediction", "null_label"]


class _VersionHeader(BaseModel):
    """Parsed first, since a newer format may differ in every other field."""

    format: int


class Record(_VersionHeader):
    """The inputs of an exported figure. The field names are stored keys, and must not change."""

    experiment: str  # The tab's command.
    settings: dict[str, Any]  # Includes defaults, so that changing a default does not affect it.
    model: str
    model_identity: str
    # The keywords of `load` that overrode the checkpoint's configs. A list is a schedule's β.
    overrides: dict[OverrideKey, str | int | list[float]] = {}
    label: str | None = None  # The class label, for a class-conditional model.
    scale: float | None = None  # The guidance scale.
    precision: str  # The requested precision.
    arithmetic: str  # The compute dtype that `precision` resolved to.
    shared: bool = False  # Whether it ran in throughput mode, which rounds differently.
    # A wrapped model and custom samplers are code, which a record cannot hold.
    wrapped: bool = False
    fingerprint: Fingerprint | None = None  # Of a wrapped model, in place of `model_identity`.
    own_samplers: list[str] = []
    look: ExportOptions = ExportOptions()

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the record of an exported PNG.

        Raises:
            UserError: If the file is not a PNG, or its record is missing, invalid or too new.
        """
        try:
            with Image.open(path, formats=["PNG"]) as image:
                text = image.text.get(PNG_KEY)  # type: ignore[attr-defined]
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise UserError(
                tr("{path} cannot be read as a PNG ({error}).", path=path, error=str(error))
            ) from error
        if text is None:
            raise UserError(
                tr(
                    "{path} contains no settings. Only a PNG exported by ddim-demo does, and most "
                    "image editors remove them when saving.",
                    path=path,
                )
            )
        try:
            if _VersionHeader.model_validate_json(text).format > FORMAT:
                raise UserError(
                    tr("{path} is from a newer ddim-demo. Upgrade to redo it.", path=path)
                )
            record = cls.model_validate_json(text)
        except ValidationError as error:
            location = get_first_failure(error).path or "JSON"
            raise UserError(
                tr(
                    "The settings in {path} are corrupt: {location} is missing or invalid.",
                    path=path,
                    location=location,
                )
            ) from None
        return record
