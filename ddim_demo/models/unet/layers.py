"""The UNet's layers. Submodules have diffusers' names, so state dicts load in both directions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddim_demo.models.unet.config import UNetConfig

# Maps `act_fn` to its module. Nearly all networks use SiLU, which is also called swish.
ACTIVATIONS = {"silu": nn.SiLU, "swish": nn.SiLU, "mish": nn.Mish, "gelu": nn.GELU, "relu": nn.ReLU}


class SinusoidalFeatures(nn.Module):
    """Sines and cosines of the timestep, at geometrically decreasing frequencies."""

    frequencies: Tensor

    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        frequency_count = config.timestep_feature_count // 2
        indices = torch.arange(frequency_count, device="cpu")
        exponents = -math.log(10_000) * indices / (frequency_count - config.freq_shift)
        self.register_buffer("frequencies", exponents.exp(), persistent=False)
        self.flip_sin_to_cos = config.flip_sin_to_cos

    def forward(self, t: Tensor) -> Tensor:
        """Map timesteps (N,) to features (N, timestep_feature_count)."""
        angles = t[:, None] * self.frequencies
        sines, cosines = angles.sin(), angles.cos()
        return torch.cat([cosines, sines] if self.flip_sin_to_cos else [sines, cosines], dim=1)


class TimeEmbedding(nn.Module):
    """The two-layer MLP whose output conditions every residual block."""

    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        self.linear_1 = nn.Linear(config.timestep_feature_count, config.time_channels)
        self.linear_2 = nn.Linear(config.time_channels, config.time_channels)
        self.activation = ACTIVATIONS[config.act_fn]()

    def forward(self, features: Tensor, class_embedding: Tensor | float = 0) -> Tensor:
        """Embed the timestep features, and add the class embedding before the last activation.

        Args:
            features: Shape (N, timestep_feature_count).
            class_embedding: Shape (N, time_channels), or 0 for an unconditional network.

        Returns:
            Shape (N, time_channels).
        """
        return self.activation(self.linear_2(F.silu(self.linear_1(features))) + class_embedding)


class ResidualBlock(nn.Module):
    """Two convolutions with a shortcut connection. The time embedding is applied between them."""

    def __init__(self, in_channels: int, out_channels: int, config: UNetConfig) -> None:
        super().__init__()
        self.uses_scale_shift = config.resnet_time_scale_shift == "scale_shift"
        self.activation = ACTIVATIONS[config.act_fn]()
        self.norm1 = make_group_norm(in_channels, config)
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        projection_channels = 2 * out_channels if self.uses_scale_shift else out_channels
        self.time_emb_proj = nn.Linear(config.time_channels, projection_channels)
        self.norm2 = make_group_norm(out_channels, config)
        self.dropout = nn.Dropout(0.0)  # The trainer sets the probability.
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1)
        self.conv_shortcut = (
            nn.Conv2d(in_channels, out_channels, 1)
            if in_channels != out_channels
            else nn.Identity()
        )

    def forward(self, x: Tensor, time_embedding: Tensor) -> Tensor:
        """Map `x` (N, in_channels, H, W) to (N, out_channels, H, W)."""
        residual = self.compute_residual(self.activation(self.norm1(x)), time_embedding)
        return self.conv_shortcut(x) + residual

    def compute_residual(self, h: Tensor, time_embedding: Tensor) -> Tensor:
        """Apply the residual branch to `h`, the input after normalization and activation."""
        h = self.conv1(h)
        time_projection = self.time_emb_proj(time_embedding)[:, :, None, None]
        if self.uses_scale_shift:
            scale, shift = time_projection.chunk(2, dim=1)
            h = self.norm2(h) * (1 + scale) + shift
        else:
            h = self.norm2(h + time_projection)
        return self.conv2(self.dropout(self.activation(h)))


class Attention(nn.Module):
    """Multi-head self-attention over all spatial positions, with a residual connection.

    A `group_count` of None omits the input's GroupNorm.
    """

    def __init__(self, channels: int, group_count: int | None, config: UNetConfig) -> None:
        super().__init__()
        self.heads = channels // (config.attention_head_dim or channels)
        self.group_norm = (
            nn.GroupNorm(group_count, channels, config.norm_eps) if group_count else nn.Identity()
        )
        self.to_q = nn.Linear(channels, channels)
        self.to_k = nn.Linear(channels, channels)
        self.to_v = nn.Linear(channels, channels)
        self.to_out = nn.Sequential(nn.Linear(channels, channels))

    def project_qkv(self, tokens: Tensor) -> tuple[Tensor, ...]:
        """Return the queries, keys and values of `tokens`. All have shape (N, H·W, C)."""
        return self.to_q(tokens), self.to_k(tokens), self.to_v(tokens)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` (N, C, H, W) to the same shape."""
        tokens = self.group_norm(x).flatten(2).transpose(1, 2)
        query, key, value = (
            projection.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for projection in self.project_qkv(tokens)
        )
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return x + self.to_out(attended).transpose(1, 2).reshape(x.shape)


class Downsample(nn.Module):
    """A strided convolution that halves the resolution. It ignores the time embedding."""

    def __init__(self, channels: int, config: UNetConfig) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, stride=2, padding=config.downsample_padding)

    def forward(self, x: Tensor, time_embedding: Tensor) -> Tensor:
        # The DDPM paper's network pads as TensorFlow does: on the right and at the bottom only.
        return self.conv(F.pad(x, (0, 1, 0, 1)) if self.conv.padding == (0, 0) else x)


class Upsample(nn.Module):
    """2× nearest-neighbor upsampling and a convolution. It ignores the time embedding."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor, time_embedding: Tensor) -> Tensor:
        return self.conv(F.interpolate(x, scale_factor=2.0, mode="nearest"))


def make_group_norm(channels: int, config: UNetConfig) -> nn.GroupNorm:
    """Return a GroupNorm with the group count and epsilon of `config`."""
    return nn.GroupNorm(config.norm_num_groups, channels, config.norm_eps)


def make_embedding(num_embeddings: int, embedding_dim: int) -> nn.Embedding:
    """Return an `nn.Embedding`. Its default initializer would take a second on the meta device."""
    weight = torch.randn(num_embeddings, embedding_dim, device="cpu")
    return nn.Embedding.from_pretrained(weight, freeze=False)
