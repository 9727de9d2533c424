"""Layers that few checkpoints use. They can be skipped on a first reading of the UNet."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddim_demo.models.unet.config import UNetConfig
from ddim_demo.models.unet.layers import ResidualBlock, SinusoidalFeatures, make_embedding


class ResamplingBlock(ResidualBlock):
    """A residual block that doubles or halves the resolution (ADM, Dhariwal and Nichol 2021)."""

    def __init__(self, channels: int, config: UNetConfig, is_upsampling: bool) -> None:
        super().__init__(channels, channels, config)
        self.is_upsampling = is_upsampling

    def _resample(self, x: Tensor) -> Tensor:
        if self.is_upsampling:
            return F.interpolate(x, scale_factor=2.0, mode="nearest")
        return F.avg_pool2d(x, 2)

    def forward(self, x: Tensor, time_embedding: Tensor) -> Tensor:
        h = self._resample(self.activation(self.norm1(x)))
        return self._resample(x) + self.compute_residual(h, time_embedding)


class FourierFeatures(nn.Module):
    """Sines and cosines of log t, at random frequencies (Song et al. 2021)."""

    weight: Tensor

    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        self.register_buffer("weight", torch.empty(config.block_out_channels[0]))

    def forward(self, t: Tensor) -> Tensor:
        """Map timesteps (N,) to features (N, timestep_feature_count)."""
        angles = clamp_timesteps(t).log()[:, None] * self.weight * 2 * math.pi
        return torch.cat([angles.sin(), angles.cos()], dim=1)


def clamp_timesteps(t: Tensor) -> Tensor:
    """Return max(t, 1) as floats, since a network with Fourier features uses log t and 1 / t."""
    return t.clamp(min=1).float()


def make_timestep_features(config: UNetConfig) -> nn.Module:
    """Return the layer for `config.time_embedding_type`, which maps timesteps to features."""
    if config.time_embedding_type == "learned":
        assert config.num_train_timesteps
        return make_embedding(config.num_train_timesteps, config.timestep_feature_count)
    if config.time_embedding_type == "fourier":
        return FourierFeatures(config)
    return SinusoidalFeatures(config)
