"""Helpers that tests of several packages share."""

import csv
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import diffusers
import numpy as np
import torch
from PIL import Image
from typer.testing import CliRunner

import ddim_demo as dd
from ddim_demo.cli import app
from ddim_demo.evaluation.metrics import Estimate, PixelMoments

TINY_UNET_CONFIG = {
    "sample_size": 16,
    "block_out_channels": (8, 16),
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 4,
}


def save_random_checkpoint(directory, schedule=None, **config):
    """Save a pipeline with random weights through diffusers, and return its UNet."""
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(**TINY_UNET_CONFIG | config).eval().requires_grad_(False)
    for weight in unet.parameters():  # Default norm weights would hide swapped tensors.
        weight.add_(0.03 * torch.randn_like(weight))
    scheduler = diffusers.DDPMScheduler(**schedule or {})
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(directory)
    return unet


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_csv_rows(path, metric=None):
    """Return the rows of an exported CSV as dicts, or only those of `metric`."""
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return [row for row in csv.DictReader(file) if metric in (None, row["metric"])]


def compute_relative_error(actual, expected):
    return float((actual.cpu() - expected.cpu()).norm() / expected.norm())


def make_ring_mixture(spread, points=200, schedule=None):
    angles = torch.arange(8, dtype=torch.float64) * torch.pi / 4
    means = 2 * torch.stack([angles.cos(), angles.sin()], 1)
    return dd.GaussianMixture(means, spread, points, schedule)


def sample_final(model, x_T, sampler, seeds=None):
    return dd.final(dd.sample(model, x_T, sampler, seeds))


def estimate_diversity(images, reference_std):
    moments = PixelMoments()
    moments.add_images(images)
    return Estimate(*(number / reference_std for number in moments.estimate_std()))


class RecordingModel:
    def __init__(self, model):
        self.model, self.timesteps = model, []

    def __getattr__(self, name):
        return getattr(self.model, name)

    def __call__(self, x, t):
        self.timesteps.append(t)
        return self.model(x, t)


AUDIT_HOOK_SOURCE = """
import os, sys
def log_event(line):
    with open(os.environ["CONNECTION_LOG"], "a") as log_file:
        print(line, file=log_file)
def audit(event, arguments):
    if event == "import" and arguments[0] == "openvino":
        log_event("import openvino")
    if event == "exec" and "openvino_telemetry" in getattr(arguments[0], "co_filename", ""):
        log_event("run openvino_telemetry")
        raise ImportError("refused by the test")
    if event in ("socket.connect", "socket.bind", "socket.getaddrinfo"):
        address = arguments if event == "socket.getaddrinfo" else arguments[1]
        if isinstance(address, tuple):
            log_event(f"{event} {address[0]}")
            if address[0] not in ("127.0.0.1", "localhost", "::1"):
                raise OSError("refused by the test")
sys.addaudithook(audit)
"""


def make_audited_environment(work_directory):
    """Return variables with which each Python process logs its connections to `connections.log`."""
    (work_directory / "sitecustomize.py").write_text(AUDIT_HOOK_SOURCE)
    return {
        "PYTHONPATH": str(work_directory),
        "XDG_CACHE_HOME": str(work_directory),
        "CONNECTION_LOG": str(work_directory / "connections.log"),
    }


def run_command(*arguments):
    """Run a CLI command in this process, and return its output."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def find_tile_boxes(pixels):
    """Return the y, x and size of each tile of an exported figure, located by its gray border."""
    is_border = (np.abs(pixels.astype(int) - (226, 230, 235)) <= 8).all(2)
    corners = (
        np.argwhere(
            is_border[1:, 1:] & is_border[:-1, :-1] & ~np.roll(is_border, 1, (0, 1))[:-1, :-1]
        )
        + 2
    )
    return [
        (y, x, size)
        for y, x in corners
        for size in (256, 512, 768)
        if y + size + 1 < len(is_border)
        and x + size + 1 < is_border.shape[1]
        and is_border[[y - 2, y + size + 1], x : x + size].all()
        and is_border[y : y + size, [x - 2, x + size + 1]].all()
    ]


def extract_tiles(figure):
    """Return each tile of an exported PNG, downsampled to 256×256."""
    pixels = np.array(Image.open(figure).convert("RGB"))
    return [
        pixels[y : y + size : size // 256, x : x + size : size // 256].astype(int)
        for y, x, size in find_tile_boxes(pixels)
    ]


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"condition was not met within {timeout} s"
        time.sleep(0.01)


def run_python(program, *arguments, **environment):
    """Run `program` in a subprocess, which may crash or hang."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    options = {"env": os.environ | environment, "capture_output": True, "timeout": 240}
    return subprocess.run(command, **options, text=True, errors="replace")
