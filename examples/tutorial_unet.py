"""A DDPM as tutorials write it: a small UNet that predicts ε, with its weights in a .pth file.

    python examples/tutorial_unet.py IMAGE_DIRECTORY
    ddim-demo --model examples/tutorial_unet.py:load_model

For your own network, copy `wrap_network` and `load_model`, and set the class, the path, the
schedule and the shape to those of your training run.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import trange

import ddim_demo as dd

WEIGHTS_PATH = Path("tutorial.pth")
IMAGE_SIZE = 32  # A multiple of 4, since the UNet halves it twice.
SCHEDULE = dd.Schedule.linear(1000, 1e-4, 0.02)  # For any other β: dd.Schedule(betas)
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

BASE_CHANNELS = 16
EMBEDDING_SIZE = 64
BATCH_SIZE = 16
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp"}


def wrap_network(network: nn.Module) -> dd.Model:
    """Describe a network that is called as network(x_t, t), with images in [−1, 1]."""
    return dd.wrap(network, SCHEDULE, shape=(3, IMAGE_SIZE, IMAGE_SIZE), prediction="epsilon")


def load_model() -> dd.Model:
    network = UNet().to(DEVICE)
    network.load_state_dict(torch.load(WEIGHTS_PATH, map_location="cpu", weights_only=True))
    return wrap_network(network)


class ResidualBlock(nn.Module):
    """Two convolutions, with a scale and a shift between them that depend on the embedding."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv_1 = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        self.norm = nn.GroupNorm(4, out_channels)
        self.modulation = nn.Linear(EMBEDDING_SIZE, 2 * out_channels)
        self.conv_2 = nn.Conv2d(out_channels, out_channels, 3, padding=1)
        self.shortcut = nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(F.silu(embedding))[:, :, None, None].chunk(2, dim=1)
        hidden = self.norm(self.conv_1(x)) * (1 + scale) + shift
        return self.shortcut(x) + self.conv_2(F.silu(hidden))


class UNet(nn.Module):
    """A UNet with three resolutions. Its output has the shape of its input."""

    def __init__(self, channels: int = 3, base_channels: int = BASE_CHANNELS) -> None:
        super().__init__()
        c = base_channels
        self.time_mlp = nn.Sequential(
            nn.Linear(64, EMBEDDING_SIZE), nn.SiLU(), nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE)
        )
        self.down_1, self.down_2 = ResidualBlock(channels, c), ResidualBlock(c, 2 * c)
        self.middle_1, self.middle_2 = ResidualBlock(2 * c, 4 * c), ResidualBlock(4 * c, 4 * c)
        self.up_2, self.up_1 = ResidualBlock(6 * c, 2 * c), ResidualBlock(3 * c, c)
        self.output = nn.Conv2d(c, channels, 3, padding=1)
        self.input_gain = nn.Linear(EMBEDDING_SIZE, 1)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.predict_output(x, self.embed_timestep(t))

    def embed_timestep(self, t: Tensor) -> Tensor:
        angles = t[:, None] * torch.logspace(-1, -4, 32, device=t.device)
        return self.time_mlp(torch.cat([angles.sin(), angles.cos()], dim=1))

    def predict_output(self, x: Tensor, embedding: Tensor) -> Tensor:
        skip_1 = self.down_1(x, embedding)
        skip_2 = self.down_2(F.avg_pool2d(skip_1, 2), embedding)
        hidden = self.middle_2(self.middle_1(F.avg_pool2d(skip_2, 2), embedding), embedding)
        hidden = self.up_2(torch.cat([F.interpolate(hidden, scale_factor=2), skip_2], 1), embedding)
        hidden = self.up_1(torch.cat([F.interpolate(hidden, scale_factor=2), skip_1], 1), embedding)
        # At high timesteps ε is nearly x_t, which a direct connection learns in far fewer steps.
        return self.output(hidden) + self.input_gain(embedding)[:, :, None, None] * x


def compute_loss(network: nn.Module, x_0: Tensor, *conditions: Tensor) -> Tensor:
    """Return the loss of algorithm 1 in Ho et al. 2020."""
    t = torch.randint(SCHEDULE.T, [len(x_0)], device=x_0.device)
    eps = torch.randn_like(x_0)
    return F.mse_loss(network(SCHEDULE.add_noise(x_0, eps, t), t, *conditions), eps)


def train_network(
    network: nn.Module, loss_function: Callable[..., Tensor], data: list[Tensor], step_count: int
) -> None:
    """Minimize loss_function(network, *batch) over random rows of the tensors in `data`."""
    optimizer = torch.optim.AdamW(network.parameters(), lr=4e-3, betas=(0.9, 0.99))
    lr_scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, step_count)
    for _ in (progress_bar := trange(step_count, mininterval=1)):
        indices = torch.randint(len(data[0]), [BATCH_SIZE])
        loss = loss_function(network, *(tensor[indices].to(DEVICE) for tensor in data))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        lr_scheduler.step()
        progress_bar.set_postfix(loss=f"{loss.item():.4f}", refresh=False)


def parse_arguments(weights_path: Path) -> tuple[Path, list[Path], int]:
    """Return the image directory, the image files under it, and the number of training steps."""
    parser = argparse.ArgumentParser(description=f"Train a small UNet, and save {weights_path}.")
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("--steps", type=int, default=2500, help="default: %(default)s")
    arguments = parser.parse_args()
    directory, step_count = arguments.image_directory, arguments.steps
    paths = sorted(
        path for path in directory.rglob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES
    )
    if not paths:
        parser.error(f"image_directory must contain image files, got {directory}")
    if step_count < 1:
        parser.error(f"--steps must be at least 1, got {step_count}")
    if weights_path.exists():
        parser.error(f"{weights_path} already exists. Move it, or change WEIGHTS_PATH")
    return directory, paths, step_count


def main() -> None:
    _, image_paths, step_count = parse_arguments(WEIGHTS_PATH)
    torch.manual_seed(0)
    network = UNet().to(DEVICE)
    model = wrap_network(network)  # Tells dd.read_image the size to crop and resize to.
    images = torch.cat([dd.read_image(path, model) for path in image_paths])
    train_network(network, compute_loss, [images], step_count)
    torch.save(network.state_dict(), WEIGHTS_PATH)


if __name__ == "__main__":
    main()
