"""Helpers for tests that train a small model."""

import safetensors.torch
from PIL import Image, ImageDraw

from ddim_demo.training.loop import train
from ddim_demo.training.settings import TrainingSettings

SMALL_SETTINGS = {
    "size": 8,
    "widths": "8,16",
    "groups": 2,
    "batch": 8,
    "steps": 60,
    "save_every": 0,
}
TRAINING_FLAGS = ["--size=8", "--widths=8,16", "--groups=2", "--batch=8", "--device=cpu"]


def write_square_images(directory):
    """Write 12 images of a square, and return `directory`.

    The stored training states contain a fingerprint of these images.
    """
    (directory / "deeper").mkdir(parents=True)
    for index in range(12):
        image = Image.new("RGB", (32 + index, 32), "white")
        ImageDraw.Draw(image).rectangle((8, 8, 24, 24), (20 * index, 0, 200))
        image.save(directory / (f"{index}.png" if index % 2 else f"deeper/{index}.bmp"))
    return directory


def run_training(data_directory, output_directory, **overrides):
    """Return the progress iterator of a small run on the CPU."""
    settings = TrainingSettings.from_values(SMALL_SETTINGS | {"save_every": 1000} | overrides)
    return train(data_directory, output_directory, settings, "cpu")


def read_weights(output_directory):
    return safetensors.torch.load_file(
        output_directory / "unet/diffusion_pytorch_model.safetensors"
    )
