"""Stable Diffusion 1 or 2. Each prompt becomes an entry of the class menu.

    pip install diffusers transformers
    ddim-demo --model examples/stable_diffusion.py:load_model

It downloads stable-diffusion-v1-5/stable-diffusion-v1-5 (about 4 GB) from the Hugging Face Hub, and
needs a GPU to be interactive. dd.wrap_pipeline also takes an LDMPipeline, an LDMTextToImagePipeline
or a DiTPipeline.
"""

import torch
from diffusers import StableDiffusionPipeline

import ddim_demo as dd

PIPELINE_NAME = "stable-diffusion-v1-5/stable-diffusion-v1-5"  # Or a local directory.
PROMPTS = ["a photograph of a cat", "a photograph of a dog"]
GUIDANCE_SCALE = 7.5
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def load_model() -> dd.Model:
    pipeline = StableDiffusionPipeline.from_pretrained(
        PIPELINE_NAME,
        dtype=torch.float32 if DEVICE.type == "cpu" else torch.float16,
        # ddim-demo does not run the safety checker, so its images are not filtered.
        safety_checker=None,
        requires_safety_checker=False,
    )
    model = dd.wrap_pipeline(pipeline.to(DEVICE), prompts=PROMPTS)
    return dd.guided(model, PROMPTS[0], GUIDANCE_SCALE)  # --label and --scale replace both.
