"""Decoding of image files to a given size, in bounded memory."""

import math
import threading
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from ddim_demo.images.color import convert_to_srgb, get_white_value, rescale_transparent_color
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr

# Pillow's raster formats only, since it runs external programs for some others, such as EPS.
# `open_image` accepts HEIF in addition.
FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "AVIF", "TIFF", "BMP", "ICO", "PPM", "JPEG2000")
MAX_SIDE_LENGTH = 100_000
MAX_MEGAPIXELS = 120
# Decoding must take less than 700 MB, and these decoders need extra memory per pixel.
MAX_MEGAPIXELS_BY_FORMAT = {
    "progressive JPEG": 64,
    "animated PNG": 52,
    "HEIF": 52,
    "TIFF": 52,
    "AVIF": 40,
    "WEBP": 36,
    "JPEG2000": 20,
}
STRIP_PIXEL_COUNT = 2_000_000
# A larger image is downscaled by a factor of 2 during color conversion.
MAX_FULL_RESOLUTION_PIXEL_COUNT = 52_000_000

# Held while an image of more than STRIP_PIXEL_COUNT pixels is in memory, to bound peak usage.
_large_image_lock = threading.Lock()


class ImageDecodeError(UserError):
    """A file cannot be decoded as an image, or exceeds a size limit."""


def open_image(file: Path | IO[bytes]) -> ImageFile.ImageFile:
    """Parse the header of a HEIF file or of a file in one of `FORMATS`.

    Raises:
        UnidentifiedImageError: If the format is unsupported or the header is corrupt.
    """
    try:
        return Image.open(file, formats=FORMATS)
    except UnidentifiedImageError as error:
        if not isinstance(file, Path):
            file.seek(0)
        if not pillow_heif.get_file_mimetype(file).startswith(("image/heic", "image/heif")):
            raise
        # Instantiated directly, since `register_heif_opener` changes Pillow for the whole process.
        try:
            heif_image: ImageFile.ImageFile = pillow_heif.HeifImageFile(file)
        except SyntaxError:  # A Pillow plugin raises this for a header that it cannot parse.
            raise error from None
        return heif_image


def decode_image(
    file: IO[bytes], name: str, size: tuple[int, int], max_megapixels: float = MAX_MEGAPIXELS
) -> Image.Image:
    """Decode an image file as an image viewer displays it.

    Args:
        file: A seekable binary file.
        name: The file's name in error messages.
        size: The output's (width, height). The image is center-cropped and resized to it.
        max_megapixels: Upper limit on the input's size. Some formats have a lower one.

    Returns:
        An sRGB image with its EXIF orientation applied, composited on white.

    Raises:
        ImageDecodeError: If the file is unsupported, corrupt or too large.
    """
    try:
        with ExitStack() as exit_stack:
            image = _decode_to_srgb(file, name, max(size), max_megapixels, exit_stack)
            ImageOps.exif_transpose(image, in_place=True)
            return ImageOps.fit(image, size, Image.Resampling.LANCZOS)
    except ImageDecodeError:
        raise
    except Image.DecompressionBombError:
        raise ImageDecodeError(
            tr(
                "{name} has more than {max_megapixels:g} megapixels.",
                name=name,
                max_megapixels=max_megapixels,
            )
        ) from None
    except UnidentifiedImageError:
        raise ImageDecodeError(
            tr(
                "{name} is not an image, or is truncated. Use PNG, JPEG, HEIC, AVIF, WebP, GIF, "
                "TIFF or BMP.",
                name=name,
            )
        ) from None
    except Exception as error:  # Pillow's decoders raise many exception types on a corrupt file.
        raise ImageDecodeError(tr("{name} is truncated or corrupt.", name=name)) from error


def _decode_to_srgb(
    file: IO[bytes], name: str, output_size: int, max_megapixels: float, exit_stack: ExitStack
) -> Image.Image:
    """Decode `file`. For a large image, `_large_image_lock` is held until `exit_stack` closes."""
    with (
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        open_image(file) as image,
    ):
        _validate_dimensions(image, name, max_megapixels)
        if image.width * image.height > STRIP_PIXEL_COUNT:
            exit_stack.enter_context(_large_image_lock)
        image.draft(None, (4 * output_size, 4 * output_size))  # JPEG decodes faster at a low scale.
        rescale_transparent_color(image)
        image.load()
        _validate_value_range(image, name)
        width, height = image.size
        factor = 1 if width * height <= MAX_FULL_RESOLUTION_PIXEL_COUNT else 2
        output = Image.new("RGB", (math.ceil(width / factor), math.ceil(height / factor)))
        # Each stage of the conversion copies its input, so it runs on horizontal strips.
        strip_height = STRIP_PIXEL_COUNT // width // factor * factor
        for y in range(0, height, strip_height):
            strip = image.crop((0, y, width, min(y + strip_height, height)))
            output.paste(convert_to_srgb(strip).reduce(factor), (0, y // factor))
        output.getexif()[ExifTags.Base.Orientation] = _get_orientation(image)
        return output


def _validate_dimensions(image: ImageFile.ImageFile, name: str, max_megapixels: float) -> None:
    format_name = str(image.format)
    if image.info.get("progressive"):
        format_name = "progressive JPEG"
    elif image.get_format_mimetype() == "image/apng":
        format_name = "animated PNG"
    limit = min(MAX_MEGAPIXELS_BY_FORMAT.get(format_name, max_megapixels), max_megapixels)
    if image.width * image.height > limit * 1e6:
        raise ImageDecodeError(
            tr(
                "{name} has more than {limit:g} megapixels, the limit for {format_name}.",
                name=name,
                limit=limit,
                format_name=format_name,
            )
        )
    if max(image.size) > MAX_SIDE_LENGTH:
        raise ImageDecodeError(
            tr(
                "The width and height of {name} must be at most {limit} pixels, got "
                "{width} × {height}.",
                name=name,
                limit=MAX_SIDE_LENGTH,
                width=image.width,
                height=image.height,
            )
        )


def _validate_value_range(image: Image.Image, name: str) -> None:
    """Reject float or 32-bit values that conversion to 8 bits would clip."""
    if image.mode not in ("F", "I"):
        return
    values, white_value = np.asarray(image), get_white_value(image)
    low, high, tolerance = values.min(), values.max(), white_value / 255 / 2
    if not -tolerance <= low <= high <= white_value + tolerance:  # Also true for NaN.
        raise ImageDecodeError(
            tr(
                "{name} has values from {low:g} to {high:g}, but they must be in "
                "[0, {white_value}]. Rescale it.",
                name=name,
                low=float(low),
                high=float(high),
                white_value=white_value,
            )
        )


def _get_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif()[ExifTags.Base.Orientation])
    except Exception:  # Image viewers also apply no rotation if the EXIF data is corrupt.
        return 1
