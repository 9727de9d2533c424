"""Sample, visualize and compare DDIM and DDPM. Importing this package does not import Gradio."""

# From Python 3.15 on, each of these modules is imported on first use.
__lazy_modules__ = [
    "ddim_demo.api.figures",
    "ddim_demo.api.images",
    "ddim_demo.api.page",
    "ddim_demo.api.quality",
    "ddim_demo.diffusion.editing",
    "ddim_demo.diffusion.interpolation",
    "ddim_demo.diffusion.inversion",
    "ddim_demo.diffusion.noise",
    "ddim_demo.diffusion.samplers",
    "ddim_demo.diffusion.sampling",
    "ddim_demo.diffusion.schedule",
    "ddim_demo.images.conversion",
    "ddim_demo.models.base",
    "ddim_demo.models.gaussian_mixture",
    "ddim_demo.models.guided",
    "ddim_demo.models.pipelines",
    "ddim_demo.models.unet_model",
    "ddim_demo.models.wrapped",
]

from ddim_demo.api.figures import compare, figure
from ddim_demo.api.images import read_image
from ddim_demo.api.page import launch
from ddim_demo.api.quality import quality
from ddim_demo.diffusion.editing import edit
from ddim_demo.diffusion.interpolation import slerp
from ddim_demo.diffusion.inversion import invert
from ddim_demo.diffusion.noise import noise
from ddim_demo.diffusion.samplers import DDIM, DDPM, DPMSolver, Heun
from ddim_demo.diffusion.sampling import Step, final, sample
from ddim_demo.diffusion.schedule import Schedule
from ddim_demo.images.conversion import to_image
from ddim_demo.models.base import Model
from ddim_demo.models.gaussian_mixture import GaussianMixture
from ddim_demo.models.guided import guided
from ddim_demo.models.pipelines import wrap_pipeline
from ddim_demo.models.unet_model import load
from ddim_demo.models.wrapped import wrap

__all__ = [
    "DDIM",
    "DDPM",
    "DPMSolver",
    "GaussianMixture",
    "Heun",
    "Model",
    "Schedule",
    "Step",
    "compare",
    "edit",
    "figure",
    "final",
    "guided",
    "invert",
    "launch",
    "load",
    "noise",
    "quality",
    "read_image",
    "sample",
    "slerp",
    "to_image",
    "wrap",
    "wrap_pipeline",
]
