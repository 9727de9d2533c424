"""Synthetic test images."""

import numpy as np
import pillow_heif
import torch
from PIL import Image, ImageDraw

from ddim_demo.images.conversion import from_pil_image

QUADRANT_COLORS = np.array(
    [[(200, 30, 30), (30, 160, 60)], [(40, 60, 200), (240, 220, 90)]], np.uint8
)
UPRIGHT_IMAGE = Image.fromarray(QUADRANT_COLORS).resize((128, 128), Image.Resampling.NEAREST)

# Lets tests write HEIC files with `Image.save`. The package reads them without this registration.
pillow_heif.register_heif_opener()


def make_disc_images(count, seed, size=32):
    """Return images of three random discs on white, of shape (count, 3, side, side) in [−1, 1]."""
    rng, images = np.random.default_rng(seed), []
    for _ in range(count):
        image = Image.new("RGB", (size, size), "white")
        for _ in range(3):
            center, color = rng.uniform(0.2, 0.8, 2) * size, tuple(rng.integers(0, 256, 3))
            ImageDraw.Draw(image).circle(tuple(center), size / 5, color, "black")
        images.append(from_pil_image(image, 3))
    return torch.cat(images)
