"""A latent diffusion model: a small UNet on the latents of Stable Diffusion's VAE.

    pip install diffusers
    python examples/latent_unet.py IMAGE_DIRECTORY
    ddim-demo --model examples/latent_unet.py:load_model

It downloads stabilityai/sd-vae-ft-mse (335 MB) from the Hugging Face Hub. Encoding takes about a
second per image on a CPU. The UNet and the training loop are those of tutorial_unet.py.
"""

from pathlib import Path

import torch
from diffusers import AutoencoderKL
from torch import Tensor, nn
from tqdm import tqdm
from tutorial_unet import DEVICE, SCHEDULE, UNet, compute_loss, parse_arguments, train_network

import ddim_demo as dd

WEIGHTS_PATH = Path("latent.pth")
VAE_NAME = "stabilityai/sd-vae-ft-mse"  # Or a local directory.
LATENT_SHAPE = (4, 16, 16)  # This VAE decodes it to 3×128×128.


def wrap_network(network: nn.Module) -> dd.Model:
    """Describe a network that is called as network(x_t, t), where x_t is a noisy latent."""
    vae = AutoencoderKL.from_pretrained(VAE_NAME).to(DEVICE)
    scaling_factor = vae.config.scaling_factor  # Gives the latents a standard deviation near 1.

    def decode_latents(latents: Tensor) -> Tensor:
        return vae.decode(latents / scaling_factor).sample

    def encode_images(images: Tensor) -> Tensor:
        # Inversion needs a deterministic encoder, so this takes the mode instead of a sample.
        return vae.encode(images).latent_dist.mode() * scaling_factor

    return dd.wrap(network, SCHEDULE, LATENT_SHAPE, decode=decode_latents, encode=encode_images)


def load_model() -> dd.Model:
    network = UNet(channels=LATENT_SHAPE[0], base_channels=32).to(DEVICE)
    network.load_state_dict(torch.load(WEIGHTS_PATH, map_location="cpu", weights_only=True))
    return wrap_network(network)


def main() -> None:
    _, image_paths, step_count = parse_arguments(WEIGHTS_PATH)
    torch.manual_seed(0)
    network = UNet(channels=LATENT_SHAPE[0], base_channels=32).to(DEVICE)
    model = wrap_network(network)
    latents = torch.cat([dd.read_image(path, model) for path in tqdm(image_paths, "Encoding")])
    train_network(network, compute_loss, [latents], step_count)
    torch.save(network.state_dict(), WEIGHTS_PATH)


if __name__ == "__main__":
    main()
