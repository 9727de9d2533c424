"""Rewrites of the UNet that reduce its inference cost. Each is exact up to rounding error."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddim_demo.models.unet.layers import Attention, ResidualBlock, Upsample
from ddim_demo.models.unet.network import UNet


@torch.no_grad()
def fuse_network(network: UNet, T: int) -> UNet:
    """Return an inference-only copy of `network` with precomputed embeddings and fused layers.

    Args:
        network: The copy shares all of its weights that no rewrite changes.
        T: Number of training timesteps. The copy accepts only integer timesteps in [0, T).
    """
    fused_network = copy.deepcopy(network, {id(weight): weight for weight in network.parameters()})
    _precompute_time_embeddings(fused_network, T)
    for name, module in list(fused_network.named_modules()):
        if isinstance(module, Attention):
            fused_network.set_submodule(name, FusedQKVAttention(module))
        elif isinstance(module, Upsample):
            fused_network.set_submodule(name, TransposedUpsample(module.conv))
    return fused_network.requires_grad_(False)


def _precompute_time_embeddings(network: UNet, T: int) -> None:
    """Replace every computation that depends only on t with a lookup table.

    In an unconditional network that includes each residual block's projection, so the blocks then
    receive t itself instead of its embedding.
    """
    timestep_features = network.time_proj(torch.arange(T, device=network.conv_in.weight.device))
    if network.class_embedding:
        network.time_proj = nn.Embedding.from_pretrained(timestep_features)
        return
    time_embeddings = network.time_embedding(timestep_features)
    network.time_proj = nn.Identity()
    network.set_submodule("time_embedding", nn.Identity())
    for module in list(network.modules()):
        if isinstance(module, ResidualBlock):
            lookup_table = nn.Embedding.from_pretrained(module.time_emb_proj(time_embeddings))
            module.set_submodule("time_emb_proj", lookup_table)


class FusedQKVAttention(Attention):
    """Self-attention that computes queries, keys and values in one matrix multiplication."""

    def __init__(self, attention: Attention) -> None:
        nn.Module.__init__(self)
        self.heads = attention.heads
        self.group_norm, self.to_out = attention.group_norm, attention.to_out
        projections = (attention.to_q, attention.to_k, attention.to_v)
        self.weight = nn.Parameter(torch.cat([projection.weight for projection in projections]))
        self.bias = nn.Parameter(torch.cat([projection.bias for projection in projections]))

    def project_qkv(self, tokens: Tensor) -> tuple[Tensor, ...]:
        return F.linear(tokens, self.weight, self.bias).chunk(3, dim=-1)


class TransposedUpsample(nn.Module):
    """`Upsample` as one transposed convolution.

    After 2× nearest-neighbor upsampling, several taps of a 3×3 kernel read the same input pixel.
    Summing those taps in advance leaves 4 multiplications per output instead of 9.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        taps = F.avg_pool2d(F.pad(conv.weight, (1, 1, 1, 1)), 2, stride=1, divisor_override=1)
        self.weight = nn.Parameter(taps.flip(2, 3).transpose(0, 1).contiguous())
        self.bias = conv.bias

    def forward(self, x: Tensor, time_embedding: Tensor) -> Tensor:
        return F.conv_transpose2d(x, self.weight, self.bias, stride=2, padding=1)
