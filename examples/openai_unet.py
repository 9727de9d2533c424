"""A checkpoint of OpenAI's guided-diffusion (Dhariwal and Nichol 2021), with a learned variance.

    git clone https://github.com/openai/guided-diffusion
    PYTHONPATH=guided-diffusion ddim-demo --model examples/openai_unet.py:load_model

That repository's README links to its checkpoints, and lists the flags of each. Download one, and
set the constants to match. Classifier guidance is not applied.
"""

from pathlib import Path

import torch
from guided_diffusion import script_util

import ddim_demo as dd

WEIGHTS_PATH = Path("256x256_diffusion_uncond.pt")
MODEL_FLAGS = {
    "image_size": 256,
    "class_cond": False,
    "learn_sigma": True,
    "noise_schedule": "linear",
    "num_channels": 256,
    "num_res_blocks": 2,
    "num_head_channels": 64,
    "attention_resolutions": "32,16,8",
    "resblock_updown": True,
}
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def load_model() -> dd.Model:
    # Run in float32, and keep every training timestep in `diffusion.betas`.
    fixed_flags = {"use_fp16": False, "timestep_respacing": ""}
    flags = script_util.model_and_diffusion_defaults() | MODEL_FLAGS | fixed_flags
    network, diffusion = script_util.create_model_and_diffusion(**flags)
    network.load_state_dict(torch.load(WEIGHTS_PATH, map_location="cpu", weights_only=True))
    if flags["rescale_timesteps"]:  # The network was trained on timesteps scaled to [0, 1000).
        scale = 1000 / len(diffusion.betas)
        network.register_forward_pre_hook(lambda _, args: (args[0], args[1] * scale, *args[2:]))
    # With learn_sigma the output has six channels. dd.wrap takes the first three as the prediction.
    return dd.wrap(
        network.to(DEVICE),
        dd.Schedule(diffusion.betas),
        shape=(3, flags["image_size"], flags["image_size"]),
        prediction="sample" if flags["predict_xstart"] else "epsilon",
        labels=script_util.NUM_CLASSES if flags["class_cond"] else None,
    )
