"""Conversion of the UNet to 16 bits, except for the layers that are sensitive to rounding."""

import copy

import torch
from torch import Tensor, nn

from ddim_demo.models.unet.layers import ResidualBlock
from ddim_demo.models.unet.network import UNet


def to_mixed_precision(network: UNet, dtype: torch.dtype) -> UNet:
    """Return a copy of `network` that computes in `dtype`, with float32 input and output.

    The embeddings and the shortest path from input to output stay in float32. At high noise ε̂ is
    nearly x_t, which reaches the output through that path. Its layers are about 1% of the FLOPs,
    but in 16 bits they cause most of the error.
    """
    *earlier_blocks, last_block = [
        name for name, module in network.named_modules() if isinstance(module, ResidualBlock)
    ]
    last_attention = last_block.replace("resnets", "attentions")
    float32_layers = [
        *("conv_in", f"{last_block}.conv_shortcut", last_attention, "conv_norm_out", "conv_out"),
        *("time_proj", "time_embedding", "class_embedding"),
    ]

    deepcopy_memo = {}  # Maps the id of each weight to its replacement.
    for name, weight in network.named_parameters():
        is_float32 = any(name.startswith(f"{layer}.") for layer in float32_layers)
        deepcopy_memo[id(weight)] = weight if is_float32 else nn.Parameter(weight.to(dtype), False)
    mixed_network = copy.deepcopy(network, deepcopy_memo)
    casting_layers = [*earlier_blocks, f"{last_block}.norm1"]
    if network.class_embedding:  # Otherwise these layers are lookup tables, indexed by t.
        casting_layers += [f"{block}.time_emb_proj" for block in (*earlier_blocks, last_block)]
    for name in casting_layers:
        mixed_network.get_submodule(name).register_forward_pre_hook(_cast_to_weight_dtype)
    return mixed_network


def _cast_to_weight_dtype(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs[0].to(next(module.parameters()).dtype), *inputs[1:]
