"""The input files that a figure's settings and model identify. No output may overwrite them."""

from dataclasses import dataclass
from pathlib import Path

import torch

from ddim_demo.images.conversion import from_data_url, read_pixels
from ddim_demo.images.sources import EmbeddedImage
from ddim_demo.models.base import Model
from ddim_demo.utils.atomic_write import Input, InputFile
from ddim_demo.utils.errors import UserError


@dataclass(frozen=True)
class ImageInputs:
    """User images, recognized by their pixels because a tensor or a record has no path."""

    images: tuple[EmbeddedImage, ...]
    shape: tuple[int, ...]  # The model's `image_shape`, to which the images were resized.

    def includes(self, file: Path) -> bool:
        """Return whether `file` decodes to the same pixels as any of `images`."""
        if not self.images:
            return False
        try:
            image = read_pixels(file, self.shape)
        except UserError:  # `file` is not an image.
            return False
        return any(
            torch.equal(image, from_data_url(source.data_url, self.shape)) for source in self.images
        )


def list_checkpoint_inputs(model: Model) -> list[Input]:
    """Return the checkpoint files from which `model` was loaded."""
    return [InputFile(path) for path in model.base.provenance.source_files]
