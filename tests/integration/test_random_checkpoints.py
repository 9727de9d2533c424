"""Tests of every command on random checkpoints. CHECKPOINTS sets their number (default 3)."""

import logging
import os
import random
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import ddim_demo as dd
from ddim_demo.diffusion.metrics import psnr
from ddim_demo.tabs import TABS
from tests.support.commands import get_quick_flags
from tests.support.helpers import (
    compute_relative_error,
    edit_json,
    run_command,
    save_random_checkpoint,
)


def make_random_configs(seed):
    """Return a random scheduler config and a random UNet config."""
    choose = random.Random(seed).choice
    depth, channels, groups = choose([1, 2, 3, 4]), choose([1, 3]), choose([1, 2, 4, 8])
    T, beta_schedule = (
        choose([50, 200, 1000, 1000, 4000]),
        choose(["linear", "scaled_linear", "squaredcos_cap_v2"]),
    )
    scheduler_config = {
        "num_train_timesteps": T,
        "beta_schedule": beta_schedule,
        "beta_end": 20 / T,
        "prediction_type": choose(["epsilon", "epsilon", "v_prediction"]),
    }
    return scheduler_config, {
        "sample_size": choose([8, 16, 24, 32, (16, 24)]),
        "in_channels": channels,
        "out_channels": channels,
        "block_out_channels": [choose([8, 16, 24, 32, 48, 64]) for _ in range(depth)],
        "down_block_types": [choose(["DownBlock2D", "AttnDownBlock2D"]) for _ in range(depth)],
        "up_block_types": [choose(["UpBlock2D", "AttnUpBlock2D"]) for _ in range(depth)],
        "layers_per_block": choose([1, 2]),
        "attention_head_dim": choose([None, 4, 8]),
        "add_attention": choose([True, False]),
        "norm_num_groups": groups,
        "attn_norm_num_groups": choose([None, groups]),
        "downsample_padding": choose([0, 1]),
        "resnet_time_scale_shift": choose(["default", "scale_shift"]),
    }


@pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO has no wheel for this machine")
@pytest.mark.parametrize("seed", range(int(os.environ.get("CHECKPOINTS", "3"))))
@pytest.mark.slow
def test_every_command_on_openvino_matches_float32(seed, tmp_path, caplog, monkeypatch):
    scheduler_config, unet_config = make_random_configs(seed)
    extra_config = {}
    if seed % 3 == 2:  # Also test class conditioning and the mirrored input.
        unet_config |= {"num_class_embeds": 2, "in_channels": 2 * unet_config["in_channels"]}
        extra_config = {"_labels": ["class"], "_mirrored_input": True}
    save_random_checkpoint(tmp_path / "model", scheduler_config, **unet_config)
    edit_json(tmp_path / "model/unet/config.json", **extra_config)
    models = {
        precision: dd.load(tmp_path / "model", "cpu", precision)
        for precision in ("auto", "float32")
    }
    openvino_model, reference_model = models.values()
    assert openvino_model.backend.runtime == "OpenVINO", caplog.text
    monkeypatch.setattr(
        "ddim_demo.cli.model_file.load", lambda name, device, precision, **_: models[precision]
    )

    for command in [name for name, tab in TABS.items() if tab.uses_network]:
        arguments = [*get_quick_flags(command), "--out"]
        run_command(*arguments, tmp_path / "a.npz")
        arrays = np.load(tmp_path / "a.npz")
        # An untrained network's trajectories are chaotic, so compare each frame separately.
        for name in [name.removesuffix("_eps") for name in arrays if name.endswith("_eps")]:
            if name.endswith("_up") or name == "stale_right":
                continue  # This ε̂ is from another timestep, or is recomputed after clipping.
            if name.startswith("scale_"):
                continue  # This ε̂ is guided, or is from the 2-D mixture.
            columns = (arrays[f"{name}_{suffix}"] for suffix in ("t", "x_t", "eps"))
            for t, x_t, eps in zip(*columns, strict=True):
                if t >= 0:
                    expected_eps = reference_model(torch.tensor(x_t), t)
                    assert compute_relative_error(torch.tensor(eps), expected_eps) < 0.05
    run_command(*arguments, tmp_path / "a.png")  # Renders one tab at this image shape.

    x_T = dd.noise(openvino_model, range(5))
    actual, expected = (
        next(dd.sample(model, x_T, dd.DDIM())).x0_hat for model in (openvino_model, reference_model)
    )
    assert psnr(actual, expected) > 30
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
