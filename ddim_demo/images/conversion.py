"""Conversion between image files, PIL images, data URLs and tensors in [−1, 1]."""

import base64
import io
import os
import zlib
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ddim_demo.images.decoding import ImageDecodeError, decode_image
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.validation import check_float_tensor

MAX_FILE_BYTES = 50_000_000
DATA_URL_PREFIX = "data:image/png;base64,"


def read_pixels(path: str | os.PathLike[str], shape: tuple[int, ...]) -> Tensor:
    """Read an image file as a (1, *shape) tensor in [−1, 1], center-cropped and resized.

    Raises:
        ImageDecodeError: If the file is missing, unreadable, unsupported or too large.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        raise ImageDecodeError(tr("{path} is a directory. Give one image file.", path=path))
    if not path.is_file():
        raise ImageDecodeError(tr("There is no file {path}.", path=path))
    check_file_size(path.name, path.stat().st_size)
    try:
        with path.open("rb") as file:
            return read_image_file(file, path.name, shape)
    except PermissionError:
        raise ImageDecodeError(
            tr("There is no permission to read {name}.", name=path.name)
        ) from None


def check_file_size(name: str, byte_count: int) -> None:
    """Raise `ImageDecodeError` if `byte_count` exceeds `MAX_FILE_BYTES`."""
    if byte_count > MAX_FILE_BYTES:
        raise ImageDecodeError(
            tr("{name} is larger than {limit} MB.", name=name, limit=MAX_FILE_BYTES // 10**6)
        )


def read_image_file(file: IO[bytes], name: str, shape: tuple[int, ...]) -> Tensor:
    """Decode an open file to a (1, *shape) tensor in [−1, 1]. Error messages call it `name`."""
    channels, height, width = shape
    return from_pil_image(decode_image(file, name, (width, height)), channels)


def to_data_url(image: Image.Image) -> str:
    """Encode `image` losslessly as a PNG data URL."""
    buffer = io.BytesIO()
    # Run-length encoding is fast, and noise is nearly incompressible with any strategy.
    image.save(buffer, "PNG", compress_type=zlib.Z_RLE)
    return DATA_URL_PREFIX + base64.b64encode(buffer.getvalue()).decode()


def from_data_url(url: str, shape: tuple[int, ...]) -> Tensor:
    """Decode a PNG data URL to a (1, C, H, W) tensor in [−1, 1].

    Raises:
        ImageDecodeError: If the image is corrupt, or has more than max(H, W)² pixels.
    """
    buffer = io.BytesIO(base64.b64decode(url.removeprefix(DATA_URL_PREFIX)))
    channels, height, width = shape
    max_megapixels = (max(height, width) ** 2 + 1) / 1e6
    image = decode_image(buffer, tr("The embedded image"), (width, height), max_megapixels)
    return from_pil_image(image, channels)


def from_pil_image(image: Image.Image, channels: int) -> Tensor:
    """Convert `image` to a (1, channels, H, W) tensor in [−1, 1]. `channels` is 1 or 3."""
    pixels = np.atleast_3d(np.array(image.convert("L" if channels == 1 else "RGB")))
    return from_uint8(torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous())


def from_uint8(pixels: Tensor) -> Tensor:
    """Map integers in [0, 255] to floats in [−1, 1]."""
    return pixels / 127.5 - 1


def to_uint8(x: Tensor) -> Tensor:
    """Map floats in [−1, 1] to integers in [0, 255], clamping values outside that range."""
    return ((x + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def to_image(x: Tensor) -> Image.Image:
    """Convert a tensor to a PIL image.

    Args:
        x: A floating-point tensor of shape (C, H, W) or (1, C, H, W), where C is 1 or 3.
            Values outside [−1, 1] are clamped.

    Returns:
        An image of mode L or RGB.

    Raises:
        UserError: If `x` has another shape or dtype, or contains NaN.
    """
    check_float_tensor("x", x)
    image = x[0] if x.ndim == 4 and len(x) == 1 else x
    if image.ndim != 3 or len(image) not in (1, 3):
        raise UserError(
            tr(
                "x must have shape (1 or 3, H, W), got {shape}. Convert a batch one image at a "
                "time, and latents with model.decode first.",
                shape=tuple(x.shape),
            )
        )
    if image.isnan().any():
        raise UserError(tr("The image contains NaN: the sampling run that produced it diverged."))
    return Image.fromarray(to_uint8(image.cpu().float()).permute(1, 2, 0).squeeze(2).numpy())
