"""The UNet of the DDPM paper: an encoder and a decoder, joined by skip connections."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddim_demo.models.unet.config import UNetConfig
from ddim_demo.models.unet.layers import (
    Attention,
    Downsample,
    ResidualBlock,
    TimeEmbedding,
    Upsample,
    make_embedding,
    make_group_norm,
)
from ddim_demo.models.unet.optional_layers import (
    ResamplingBlock,
    clamp_timesteps,
    make_timestep_features,
)


class ResolutionBlock(nn.Module):
    """The residual blocks at one resolution.

    Args:
        in_channels: The number of input channels of each residual block.
        out_channels: The number of output channels of every residual block.
        has_attention: Whether self-attention follows each residual block.
    """

    def __init__(
        self, in_channels: list[int], out_channels: int, has_attention: bool, config: UNetConfig
    ) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(
            ResidualBlock(channels, out_channels, config) for channels in in_channels
        )
        group_count = config.norm_num_groups
        self.attentions = nn.ModuleList(
            Attention(out_channels, group_count, config) if has_attention else nn.Identity()
            for _ in in_channels
        )


class DownBlock(ResolutionBlock):
    """One resolution of the encoder. It pushes each layer's output onto the `skips` stack."""

    def __init__(
        self, in_channels: list[int], out_channels: int, has_attention: bool, config: UNetConfig
    ) -> None:
        super().__init__(in_channels, out_channels, has_attention, config)
        self.downsamplers = nn.ModuleList()

    def forward(self, x: Tensor, time_embedding: Tensor, skips: list[Tensor]) -> Tensor:
        for resnet, attention in zip(self.resnets, self.attentions, strict=True):
            skips.append(x := attention(resnet(x, time_embedding)))
        for downsampler in self.downsamplers:
            skips.append(x := downsampler(x, time_embedding))
        return x


class MidBlock(nn.Module):
    """The bottleneck: two residual blocks, with optional self-attention between them."""

    def __init__(self, channels: int, config: UNetConfig) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(ResidualBlock(channels, channels, config) for _ in range(2))
        group_count = config.mid_attention_group_count
        self.attentions = nn.ModuleList(
            [Attention(channels, group_count, config) if config.add_attention else nn.Identity()]
        )

    def forward(self, x: Tensor, time_embedding: Tensor) -> Tensor:
        x = self.attentions[0](self.resnets[0](x, time_embedding))
        return self.resnets[1](x, time_embedding)


class UpBlock(ResolutionBlock):
    """One resolution of the decoder. Each residual block also reads a tensor from `skips`."""

    def __init__(
        self, in_channels: list[int], out_channels: int, has_attention: bool, config: UNetConfig
    ) -> None:
        super().__init__(in_channels, out_channels, has_attention, config)
        self.upsamplers = nn.ModuleList()

    def forward(self, x: Tensor, time_embedding: Tensor, skips: list[Tensor]) -> Tensor:
        for resnet, attention in zip(self.resnets, self.attentions, strict=True):
            x = attention(resnet(torch.cat([x, skips.pop()], dim=1), time_embedding))
        for upsampler in self.upsamplers:
            x = upsampler(x, time_embedding)
        return x


class UNet(nn.Module):
    """The denoising network. Its weights are compatible with diffusers' `UNet2DModel`."""

    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        self.config = config
        block_channels, layer_count = config.block_out_channels, config.layers_per_block
        self.time_proj = make_timestep_features(config)
        self.time_embedding = TimeEmbedding(config)
        self.conv_in = nn.Conv2d(config.in_channels, block_channels[0], 3, padding=1)

        self.down_blocks = nn.ModuleList()
        skip_channels = [block_channels[0]]  # The channel count of each of `skips` in `forward`.
        for depth, (channels, down_type) in enumerate(
            zip(block_channels, config.down_block_types, strict=True)
        ):
            in_channels = [skip_channels[-1]] + [channels] * (layer_count - 1)
            down_block = DownBlock(in_channels, channels, "Attn" in down_type, config)
            if depth < len(block_channels) - 1:
                down_block.downsamplers.append(
                    ResamplingBlock(channels, config, is_upsampling=False)
                    if config.uses_resnet_resampling(down_type)
                    else Downsample(channels, config)
                )
            skip_channels += [channels] * (layer_count + len(down_block.downsamplers))
            self.down_blocks.append(down_block)

        self.mid_block = MidBlock(block_channels[-1], config) if config.mid_block_type else None

        self.up_blocks = nn.ModuleList()
        previous_channels = block_channels[-1]
        for channels, up_type in zip(reversed(block_channels), config.up_block_types, strict=True):
            decoder_channels = [previous_channels] + [channels] * layer_count
            in_channels = [count + skip_channels.pop() for count in decoder_channels]
            up_block = UpBlock(in_channels, channels, "Attn" in up_type, config)
            if skip_channels:
                up_block.upsamplers.append(
                    ResamplingBlock(channels, config, is_upsampling=True)
                    if config.uses_resnet_resampling(up_type)
                    else Upsample(channels)
                )
            self.up_blocks.append(up_block)
            previous_channels = channels

        self.conv_norm_out = make_group_norm(block_channels[0], config)
        self.conv_out = nn.Conv2d(block_channels[0], config.out_channels, 3, padding=1)
        class_count = config.num_class_embeds
        self.class_embedding = (
            make_embedding(class_count, config.time_channels) if class_count else None
        )

    def forward(self, x: Tensor, t: Tensor, label: Tensor | None = None) -> Tensor:
        """Predict ε, v or x₀, whichever was the training target.

        Args:
            x: Noisy images x_t of shape (N, C, H, W).
            t: Timesteps of shape (N,), or (1,) for the entire batch.
            label: Class indices of shape (N,) or (1,). An unconditional network ignores them.

        Returns:
            The prediction, of shape (N, C, H, W).
        """
        if self.class_embedding:
            time_embedding = self.time_embedding(self.time_proj(t), self.class_embedding(label))
        else:
            time_embedding = self.time_embedding(self.time_proj(t))
        if self.config.mirrored_input:  # Aligns symmetric features, such as a face's two eyes.
            x = torch.cat([x, x.flip(3)], dim=1)
        if self.config.patch_size > 1:
            x = F.pixel_unshuffle(x, self.config.patch_size)
        x = self.conv_in(2 * x - 1 if self.config.center_input_sample else x)
        skips = [x]
        for down_block in self.down_blocks:
            x = down_block(x, time_embedding, skips)
        if self.mid_block:
            x = self.mid_block(x, time_embedding)
        for up_block in self.up_blocks:
            x = up_block(x, time_embedding, skips)
        x = self.conv_out(F.silu(self.conv_norm_out(x)))
        if self.config.patch_size > 1:
            x = F.pixel_shuffle(x, self.config.patch_size)
        if self.config.time_embedding_type == "fourier":
            x = x / clamp_timesteps(t)[:, None, None, None]
        return x
