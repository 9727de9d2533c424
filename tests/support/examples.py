"""Copies of the files in examples/, edited for tiny networks as a user would edit them."""

import ast
import runpy
import shutil
import sys
from contextlib import chdir, contextmanager
from unittest import mock

import torch
from denoising_diffusion_pytorch import GaussianDiffusion, Unet
from ema_pytorch import EMA

from tests.support.paths import REPOSITORY_ROOT
from tests.support.pipelines import perturb_weights

EXAMPLES_DIRECTORY = REPOSITORY_ROOT / "examples"

# guided-diffusion is not published as a package. This has the interface of its `script_util`.
FAKE_SCRIPT_UTIL_SOURCE = """
from types import SimpleNamespace

import numpy as np
import torch

NUM_CLASSES = 1000


class Network(torch.nn.Module):
    def __init__(self, out_channels, class_cond):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, out_channels, 3, padding=1)
        self.label_emb = torch.nn.Embedding(NUM_CLASSES, 1) if class_cond else None

    def forward(self, x, timesteps, y=None):
        assert (y is None) == (self.label_emb is None)
        shift = timesteps / 1000 + (0 if y is None else self.label_emb(y)[:, 0])
        return self.conv(x + shift[:, None, None, None])


def model_and_diffusion_defaults():
    return {
        "diffusion_steps": 1000,
        "class_cond": False,
        "predict_xstart": False,
        "rescale_timesteps": False,
    }


def create_model_and_diffusion(learn_sigma, class_cond, diffusion_steps, **other_flags):
    diffusion = SimpleNamespace(betas=np.linspace(1e-4, 0.02, diffusion_steps))
    return Network(6 if learn_sigma else 3, class_cond), diffusion
"""


def copy_example(name, directory, constants):
    """Copy all examples to `directory`, and replace `constants` in the one called `name`."""
    shutil.copytree(EXAMPLES_DIRECTORY, directory, dirs_exist_ok=True)
    path, remaining_constants = directory / f"{name}.py", dict(constants)
    module = ast.parse(path.read_text("utf-8"))
    for statement in module.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=constant)]) if constant in constants:
                statement.value = ast.parse(repr(remaining_constants.pop(constant))).body[0].value
    assert not remaining_constants
    path.write_text(ast.unparse(module), "utf-8")
    return path


@contextmanager
def enter_directory(directory):
    """Run in `directory` and import from it, then remove the modules that were imported from it."""
    with chdir(directory), mock.patch.object(sys, "path", [str(directory), *sys.path]):
        try:
            yield
        finally:
            for name in ("tutorial_unet", "guided_diffusion", "guided_diffusion.script_util"):
                sys.modules.pop(name, None)


def run_script(path, *arguments):
    argv = list(map(str, [path, *arguments]))
    with enter_directory(path.parent), mock.patch.object(sys, "argv", argv):
        runpy.run_path(str(path), run_name="__main__")


def call_load_model(path):
    with enter_directory(path.parent):
        return runpy.run_path(str(path))["load_model"]()


def load_example(name, directory, constants):
    return call_load_model(copy_example(name, directory, constants))


def save_lucidrains_checkpoint(directory, **diffusion_arguments):
    """Save what the package's Trainer does. Return the example's constants, and the EMA model."""
    torch.manual_seed(0)
    unet_arguments = {"dim": 8, "dim_mults": (1, 2), "attn_dim_head": 4, "attn_heads": 1}
    diffusion_arguments = {"image_size": 16} | diffusion_arguments
    diffusion = GaussianDiffusion(Unet(**unet_arguments), **diffusion_arguments)
    ema = EMA(diffusion)
    perturb_weights(ema.ema_model)  # Loading the online weights instead must fail a comparison.
    (directory / "results").mkdir()
    checkpoint = {"step": 1, "model": diffusion.state_dict(), "ema": ema.state_dict()}
    torch.save(checkpoint, directory / "results/model-100.pt")
    diffusion_arguments.pop("beta_schedule", None)  # The example must read β from the checkpoint.
    constants = {"UNET_ARGUMENTS": unet_arguments, "DIFFUSION_ARGUMENTS": diffusion_arguments}
    return constants, ema.ema_model


def save_openai_checkpoint(directory, **flags):
    """Write a fake guided_diffusion and its weights. Return the constants, and the network."""
    script_util_path = directory / "guided_diffusion/script_util.py"
    script_util_path.parent.mkdir()
    script_util_path.write_text(FAKE_SCRIPT_UTIL_SOURCE)
    flags = {"image_size": 16, "learn_sigma": True} | flags
    torch.manual_seed(0)
    network = runpy.run_path(str(script_util_path))["Network"](6, flags.get("class_cond"))
    torch.save(network.state_dict(), directory / "256x256_diffusion_uncond.pt")
    return {"MODEL_FLAGS": flags}, network.requires_grad_(False)
