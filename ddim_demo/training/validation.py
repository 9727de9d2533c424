"""Validation of a training dataset."""

import unicodedata
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import join_with_commas, tr

SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing", "eval", "dev"}
MIN_VALUE_RANGE = 17  # In uint8 units. 12-bit data in a 16-bit file spans 16.
OUTLIER_FRACTION = 0.001  # Ignored at each end of the range, so that hot pixels do not count.


def validate_class_names(data_directory: Path, names: Collection[str]) -> None:
    """Reject subdirectory `names` that are not valid text, or that are dataset splits."""
    for name in sorted(names):
        if any(unicodedata.category(character) in ("Cs", "Cc") for character in name):
            raise UserError(
                tr(
                    "The name of the class directory {name} in {directory} is not printable UTF-8 "
                    "text. Rename it.",
                    name=ascii(name).replace("\\udc", "\\x"),
                    directory=data_directory,
                )
            )
    if names and all(name.casefold() in SPLIT_NAMES for name in names):
        training_split = min(
            names, key=lambda name: (not name.casefold().startswith("train"), name)
        )
        raise UserError(
            tr(
                "{directory} contains dataset splits ({names}), not classes. With --classes, pass "
                "{split} as the directory.",
                directory=data_directory,
                names=join_with_commas(sorted(names)),
                split=data_directory / training_split,
            )
        )


def validate_contrast(data_directory: Path, images: Tensor) -> None:
    """Reject uint8 `images` whose values span almost none of [0, 255]."""
    cumulative = images.flatten().bincount(minlength=256).cumsum(0) / images.numel()
    quantiles = torch.tensor([OUTLIER_FRACTION, 1 - OUTLIER_FRACTION])
    low, high = torch.searchsorted(cumulative, quantiles).tolist()
    if high - low < MIN_VALUE_RANGE:
        raise UserError(
            tr(
                "The images in {directory} have almost no contrast: their values range from {low} "
                "to {high} of 255 ({low_16} to {high_16} of 65535). Rescale them to the full "
                "range.",
                directory=data_directory,
                low=low,
                high=high,
                low_16=257 * low,
                high_16=257 * high,
            )
        )
