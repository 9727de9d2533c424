"""Jobs that produce the tensor of an `ImageSource`."""

import math
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from ddim_demo.diffusion.samplers import DDPM
from ddim_demo.images.conversion import from_data_url, from_pil_image, from_uint8, to_uint8
from ddim_demo.images.heart_outline import HEART_VERTICES
from ddim_demo.images.sources import (
    EmbeddedImage,
    ImageSource,
    SampleImage,
    ShapeImage,
    make_image_source_error,
)
from ddim_demo.jobs.base import ImageDenoiser, Job
from ddim_demo.jobs.inputs import NoiseJob, TensorJob
from ddim_demo.jobs.sampling import SampleJob
from ddim_demo.models.base import Model

SAMPLE_STEP_COUNT = 40


def make_image_job(source: ImageSource, model: Model) -> Job:
    """Return the job whose output is the pixels of `source`, of shape (1, *model.image_shape)."""
    match source:
        case SampleImage(seed):
            return QuantizeJob(_make_sample_job(seed, model))
        case ShapeImage(name):
            return ShapeJob(name)
        case EmbeddedImage(data_url):
            if len(data_url) >= 1000 + 2 * math.prod(model.image_shape):  # Too long for it.
                raise make_image_source_error(data_url)
            return EmbeddedImageJob(data_url)


def make_x0_job(source: ImageSource, model: Model) -> Job:
    """Return the job whose output is x_0 for `source`, of shape (1, *model.shape)."""
    if isinstance(source, SampleImage) and not model.can_encode:
        return _make_sample_job(source.seed, model)
    return EncodeJob(make_image_job(source, model))


def _make_sample_job(seed: int, model: Model) -> SampleJob:
    # DDPM, so that DDIM inversion is not tested on an image that DDIM generated.
    return SampleJob(NoiseJob(seed), DDPM(min(SAMPLE_STEP_COUNT, model.schedule.T)), seed)


@dataclass(frozen=True)
class EncodeJob(TensorJob):
    """Convert the pixels of `image` to x_0."""

    image: Job

    def compute_tensor(self, model: ImageDenoiser, *inputs: Tensor) -> Tensor:
        return model.encode(inputs[0])


@dataclass(frozen=True)
class EmbeddedImageJob(TensorJob):
    """Decode a user-provided image from its data URL."""

    data_url: str

    def compute_tensor(self, model: ImageDenoiser, *inputs: Tensor) -> Tensor:
        return from_data_url(self.data_url, model.image_shape)


@dataclass(frozen=True)
class QuantizeJob(TensorJob):
    """Decode a sample and quantize it to 8 bits, as saving it to an image file would."""

    sample: Job

    def compute_tensor(self, model: ImageDenoiser, *inputs: Tensor) -> Tensor:
        return from_uint8(to_uint8(*model.decode_cached(inputs)))


@dataclass(frozen=True)
class ShapeJob(TensorJob):
    """Draw a smiley, a heart or a house, as an out-of-distribution input."""

    shape_name: str

    def compute_tensor(self, model: ImageDenoiser, *inputs: Tensor) -> Tensor:
        pil_image = Image.new("RGB", (400, 400), "white")
        draw = ImageDraw.Draw(pil_image)
        if self.shape_name == "smiley":
            draw.ellipse((40, 40, 360, 360), "#ffd23f", "#3b2f10", 10)
            for left in (125, 235):
                draw.ellipse((left, 125, left + 40, 190), "#3b2f10")
            draw.arc((105, 120, 295, 305), 20, 160, "#3b2f10", 16)
        elif self.shape_name == "heart":
            draw.polygon(HEART_VERTICES, "#e03152")
        else:
            draw.rectangle((0, 0, 400, 310), "#bfe3ff")
            draw.rectangle((0, 310, 400, 400), "#5aa84f")
            draw.rectangle((100, 190, 300, 340), "#f6e7c8")
            draw.polygon([(70, 195), (200, 70), (330, 195)], "#b8432f")
            draw.rectangle((130, 250, 180, 340), "#6b4226")
            draw.rectangle((215, 230, 270, 280), "#3d7fc1")
        channels, height, width = model.image_shape
        resized_image = ImageOps.fit(pil_image, (width, height), Image.Resampling.LANCZOS)
        return from_pil_image(resized_image, channels)
