"""`dd.read_image`."""

import os

from torch import Tensor

from ddim_demo.diffusion.denoiser import make_model_error
from ddim_demo.images.conversion import read_pixels
from ddim_demo.models.base import Model


def read_image(path: str | os.PathLike[str], model: Model) -> Tensor:
    """Read an image file as an x₀ for `model`.

    The EXIF orientation and the color profile are applied, and transparency becomes white.

    Args:
        path: The image file. Its content determines the format, not its suffix.
        model: The image is center-cropped and resized to `model.image_shape`, and then encoded.

    Returns:
        A CPU tensor of shape (1, *model.shape): pixels in [−1, 1], or a latent model's latents.

    Raises:
        ImageDecodeError: If the file is missing, unreadable, unsupported or too large.
    """
    if not isinstance(model, Model):
        raise make_model_error(model)
    return model.encode(read_pixels(path, model.image_shape))
