"""Conversion of any Pillow mode, bit depth and color profile to opaque 8-bit sRGB."""

import io

import numpy as np
from PIL import Image, ImageCms, ImageFile


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Apply the ICC profile or PNG gamma of `image`, and composite it on white, in mode RGB."""
    profile = image.info.get("icc_profile")
    gamma = None if profile or "srgb" in image.info else image.info.get("gamma")
    image = _convert_to_8_bit(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if alpha or image.mode not in ("L", "RGB", "CMYK"):
        image.info.pop("transparency", None)
        image = image.convert("L" if Image.getmodebase(image.mode) == "L" else "RGB")
    image = _apply_icc_profile(image, profile) if profile else image.convert("RGB")
    if gamma and abs(gamma * 2.2 - 1) > 0.05:  # The PNG's gamma differs from the standard 1/2.2.
        image = image.point(lambda value: round(255 * (value / 255) ** (1 / (2.2 * gamma))))
    if alpha:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image


def rescale_transparent_color(image: ImageFile.ImageFile) -> None:
    """Rescale a PNG's tRNS color to 8 bits, in place. Call it before `image.load()`.

    Pillow rescales the pixels but not this color, so they would never match.
    """
    if image.format == "PNG" and image.tile and "transparency" in image.info:
        color, raw_mode = image.info["transparency"], image.tile[0].args
        if raw_mode == "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in color)
        elif raw_mode in ("L;2", "L;4"):
            white = 3 if raw_mode == "L;2" else 15
            image.info["transparency"] = color * 255 // white if color <= white else color


def get_white_value(image: Image.Image) -> int:
    """Return the pixel value of white for an image of mode F, I or I;16."""
    return 1 if image.mode == "F" else 2**16 - 1


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Rescale high-bit-depth grayscale, which `Image.convert` would clip at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    scale = np.float32(255 / get_white_value(image))
    grayscale = Image.fromarray((values * scale).round().clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grayscale.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grayscale


def _apply_icc_profile(image: Image.Image, profile: bytes) -> Image.Image:
    try:
        srgb = ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    except ImageCms.PyCMSError:
        converted = None  # Image viewers also ignore a corrupt or incompatible profile.
    return converted or image.convert("RGB")
