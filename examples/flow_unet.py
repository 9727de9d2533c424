"""A flow matching (rectified flow) model. On it, DDIM with η = 0 is Euler's method.

    python examples/flow_unet.py IMAGE_DIRECTORY
    ddim-demo --model examples/flow_unet.py:load_model

dd.wrap expects data at τ = 0 and noise at τ = 1. Many codebases, such as torchcfm, have noise at
time 0, and predict x₀ − ε. For those, wrap `lambda u, tau: -network(u, 1 - tau)`, with `device=`.

The UNet and the training loop are those of tutorial_unet.py.
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tutorial_unet import DEVICE, UNet, parse_arguments, train_network

import ddim_demo as dd

WEIGHTS_PATH = Path("flow.pth")
IMAGE_SIZE = 32


def wrap_network(network: nn.Module) -> dd.Model:
    """Describe a network that predicts ε − x₀, called as network(u, τ) at u = (1 − τ)·x₀ + τ·ε."""
    shape = (3, IMAGE_SIZE, IMAGE_SIZE)
    return dd.wrap(network, dd.Schedule.flow(), shape, prediction="flow")


def load_model() -> dd.Model:
    network = FlowUNet().to(DEVICE)
    network.load_state_dict(torch.load(WEIGHTS_PATH, map_location="cpu", weights_only=True))
    return wrap_network(network)


class FlowUNet(UNet):
    """Scales τ in [0, 1] to the range that the timestep embedding is designed for."""

    def forward(self, u: Tensor, tau: Tensor) -> Tensor:
        return super().forward(u, 1000 * tau)


def compute_flow_loss(network: nn.Module, x_0: Tensor) -> Tensor:
    """Regress the velocity of the straight line from x₀ to ε (Liu et al. 2023)."""
    tau, eps = torch.rand(len(x_0), device=x_0.device), torch.randn_like(x_0)
    u = torch.lerp(x_0, eps, tau[:, None, None, None])
    return F.mse_loss(network(u, tau), eps - x_0)


def main() -> None:
    _, image_paths, step_count = parse_arguments(WEIGHTS_PATH)
    torch.manual_seed(0)
    network = FlowUNet().to(DEVICE)
    model = wrap_network(network)
    images = torch.cat([dd.read_image(path, model) for path in image_paths])
    train_network(network, compute_flow_loss, [images], step_count)
    torch.save(network.state_dict(), WEIGHTS_PATH)


if __name__ == "__main__":
    main()
