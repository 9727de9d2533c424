"""Markers and Hypothesis strategies for tests of models."""

from importlib.util import find_spec

import pytest
import torch
from hypothesis import strategies as st

requires_openvino = pytest.mark.skipif(
    not find_spec("openvino"), reason="OpenVINO has no wheel for this machine"
)
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
on_each_device = pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=requires_openvino), pytest.param("cuda", marks=requires_cuda)],
)


@st.composite
def generate_unet_configs(draw):
    """Generate keyword arguments for a small `diffusers.UNet2DModel`."""

    def draw_option(*options):
        return draw(st.sampled_from(options))

    depth, channels = draw_option(1, 2, 3), draw_option(1, 3)
    return {
        "sample_size": draw_option(8, (8, 12)),
        "in_channels": channels,
        "out_channels": channels,
        "block_out_channels": [draw_option(8, 16, 24) for _ in range(depth)],
        "down_block_types": [draw_option("DownBlock2D", "AttnDownBlock2D") for _ in range(depth)],
        "up_block_types": [draw_option("UpBlock2D", "AttnUpBlock2D") for _ in range(depth)],
        "layers_per_block": draw_option(1, 2),
        "attention_head_dim": draw_option(None, 4, 8),
        "add_attention": draw_option(True, False),
        "norm_num_groups": draw_option(1, 4),
        "attn_norm_num_groups": draw_option(None, 2),
        "norm_eps": draw_option(1e-5, 1e-6, 0.1),
        "downsample_padding": draw_option(0, 1),
        "flip_sin_to_cos": draw_option(True, False),
        "freq_shift": draw_option(0, 1),
        "center_input_sample": draw_option(True, False),
        "resnet_time_scale_shift": draw_option("default", "scale_shift"),
        "time_embedding_dim": draw_option(None, 20),
        "dropout": draw_option(0.0, 0.1),
    }
