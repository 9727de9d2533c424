"""Checkpoints with random weights in the shapes of published models, for offline timing."""

from pathlib import Path

import diffusers
import torch

DDPM_PAPER_SETTINGS = {
    "attention_head_dim": None,
    "downsample_padding": 0,
    "flip_sin_to_cos": False,
    "freq_shift": 1,
    "norm_eps": 1e-6,
}
CONFIGS = {
    # google/ddpm-cifar10-32
    "random-cifar": {
        "sample_size": 32,
        "block_out_channels": (128, 256, 256, 256),
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    },
    # google/ddpm-ema-celebahq-256
    "random-256": {
        "sample_size": 256,
        "block_out_channels": (128, 128, 256, 256, 512, 512),
        "down_block_types": ("DownBlock2D",) * 4 + ("AttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "AttnUpBlock2D") + ("UpBlock2D",) * 4,
    },
}


def save_random_checkpoint(name: str, parent_directory: Path) -> Path:
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(**CONFIGS[name], **DDPM_PAPER_SETTINGS)
    diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler()).save_pretrained(parent_directory / name)
    return parent_directory / name
