"""A checkpoint of the Trainer in lucidrains' denoising-diffusion-pytorch.

    pip install denoising-diffusion-pytorch
    ddim-demo --model examples/lucidrains_unet.py:load_model

Set the constants to those of your training script. The package's own samplers clip x̂₀, which is
`clip=True` here.
"""

from pathlib import Path

import torch
from denoising_diffusion_pytorch import GaussianDiffusion, Unet

import ddim_demo as dd

WEIGHTS_PATH = Path("results/model-100.pt")
UNET_ARGUMENTS = {"dim": 64, "dim_mults": (1, 2, 4, 8)}
DIFFUSION_ARGUMENTS = {"image_size": 128, "timesteps": 1000, "objective": "pred_v"}
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

PREDICTIONS_BY_OBJECTIVE = {"pred_noise": "epsilon", "pred_v": "v", "pred_x0": "sample"}


def load_model() -> dd.Model:
    diffusion = GaussianDiffusion(Unet(**UNET_ARGUMENTS), **DIFFUSION_ARGUMENTS)
    # The Trainer samples from the exponential moving average (EMA) of the weights.
    ema_state = torch.load(WEIGHTS_PATH, map_location="cpu", weights_only=True)["ema"]
    diffusion.load_state_dict(
        {key: ema_state[f"ema_model.{key}"] for key in diffusion.state_dict()}
    )
    return dd.wrap(
        diffusion.model.to(DEVICE),
        # The checkpoint includes β. This package's "sigmoid" differs from dd.Schedule.sigmoid.
        dd.Schedule(diffusion.betas),
        shape=(diffusion.channels, *diffusion.image_size),
        prediction=PREDICTIONS_BY_OBJECTIVE[diffusion.objective],
    )
