"""Sources of input images. `str(source)` is the form that links and records store."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated, Self

from pydantic import PlainSerializer, PlainValidator
from torch import Tensor

from ddim_demo.images.conversion import DATA_URL_PREFIX, to_data_url, to_image
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import join_with_commas, tr
from ddim_demo.utils.validation import quote_value

MAX_SEED_DIGITS = 9
SHAPE_LABELS = {"smiley": tr("smiley"), "heart": tr("heart"), "house": tr("house")}


@dataclass(frozen=True)
class SampleImage:
    """The image that the model generates from `seed`."""

    seed: int

    def __str__(self) -> str:
        return f"sample:{self.seed}"


@dataclass(frozen=True)
class ShapeImage:
    """A built-in drawing. `name` is a key of `SHAPE_LABELS`."""

    name: str

    def __str__(self) -> str:
        return f"shape:{self.name}"


@dataclass(frozen=True)
class EmbeddedImage:
    """A user's image at the model's resolution, as a PNG data URL."""

    data_url: str

    @classmethod
    def from_tensor(cls, image: Tensor) -> Self:
        """Encode `image`, of shape (C, H, W) or (1, C, H, W) in [-1, 1], in 8 bits."""
        return cls(to_data_url(to_image(image)))

    def __str__(self) -> str:
        return self.data_url


ImageSource = SampleImage | ShapeImage | EmbeddedImage

EXAMPLE_LABELS: dict[ImageSource, str] = {
    **{SampleImage(seed): tr("sample {seed}", seed=seed) for seed in (6, 10, 4, 15)},
    **{ShapeImage(name): label for name, label in SHAPE_LABELS.items()},
}


def parse_image_source(value: object) -> ImageSource:
    """Parse "sample:SEED", "shape:NAME" or a PNG data URL. An `ImageSource` passes through.

    Raises:
        UserError: For any other value. Callers that may read files do so beforehand.
    """
    if isinstance(value, ImageSource):
        return value
    text = value if isinstance(value, str) else ""
    scheme, _, argument = text.partition(":")
    if scheme == "sample" and argument.isdecimal() and len(argument) <= MAX_SEED_DIGITS:
        return SampleImage(int(argument))
    if scheme == "shape" and argument in SHAPE_LABELS:
        return ShapeImage(argument)
    if text.startswith(DATA_URL_PREFIX):
        return EmbeddedImage(text)
    raise make_image_source_error(value)


def make_image_source_error(value: object) -> UserError:
    """Return the error for a `value` that is not a valid image source."""
    return UserError(
        tr(
            "The image must be a file or one of {choices}, got {value}.",
            choices=join_with_commas(EXAMPLE_LABELS),
            value=quote_value(value),
        )
    )


def is_example_name(text: str) -> bool:
    """Return whether `text` has the prefix of a built-in example image."""
    return text.startswith(("sample:", "shape:"))


def is_file_name(value: object) -> bool:
    """Return whether an image argument is a path. Only local callers may pass one."""
    return isinstance(value, str | PurePath) and bool(value) and not is_example_name(str(value))


# Types of pydantic fields. An omitted optional image is None, and is stored as "".
ImageField = Annotated[ImageSource, PlainValidator(parse_image_source), PlainSerializer(str)]
OptionalImageField = Annotated[
    ImageSource | None,
    PlainValidator(lambda value: None if value in ("", None) else parse_image_source(value)),
    PlainSerializer(lambda source: str(source or "")),
]
