"""Wrapped models through Python, the server and the command line, up to latents of 512×512."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch

import ddim_demo as dd
from benchmarks.client import PageClient
from benchmarks.common import measure_seconds, print_table, run_server
from benchmarks.startup import measure_subprocess_seconds
from benchmarks.wrapped import SMALL_CONFIG
from ddim_demo.cli.options import format_flag

SETTINGS_BY_TAB: dict[str, dict[str, Any]] = {
    "compare": {"ddpm_steps": 40, "ddim_steps": 15, "seed": 11},
    "invert": {"steps": 8, "picture": "shape:house"},
    "edit": {"picture": "shape:house", "seed": 11},
    "interpolate": {"steps": 8, "frames": 5},
}


def load_flow() -> dd.Model:
    torch.manual_seed(0)
    return dd.wrap(
        diffusers.UNet2DModel(**SMALL_CONFIG), dd.Schedule.flow(), (3, 32, 32), "flow", "flow"
    )


def load_latent() -> dd.Model:
    """Random weights, with Stable Diffusion's shapes and about a tenth of its decoder's cost."""
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(**SMALL_CONFIG | {"in_channels": 4, "out_channels": 4})
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(32, 64, 128, 128),
    )
    return dd.wrap(
        unet,
        dd.Schedule.linear(),
        (4, 64, 64),
        prediction="v",
        name="latent",
        decode=vae.decode,
        encode=lambda images: vae.encode(images).latent_dist.mode(),
    )


def measure_case(model: dd.Model, source: str, url: str, command: str, out: Path) -> list[float]:
    """Return the seconds of Python's saved figure, the server's last message, and the command."""
    settings, client = SETTINGS_BY_TAB[command], PageClient(url)
    flags = [f"{format_flag(name)}={value}" for name, value in settings.items()]

    def run_on_server() -> None:
        assert client.run_tab(command, model.name, **settings)["state"] == "done"

    return [
        measure_seconds(lambda: dd.figure(command, model, progress=False, **settings).save(out)),
        measure_seconds(run_on_server),
        measure_subprocess_seconds(
            "-m", "ddim_demo", command, *flags, f"--model={source}", f"--out={out}"
        ),
    ]


def main() -> None:
    rows = [["Model", "Tab", "Python, s", "Server ÷ Python", "Command − Python, s"]]
    for load_model in (load_flow, load_latent):
        model, source = load_model(), f"{__file__}:{load_model.__name__}"
        with tempfile.TemporaryDirectory() as directory, run_server("--model", source) as server:
            PageClient(server.url).run_tab("compare", model.name)  # Waits for the warm-up.
            measure = partial(measure_case, model, source, server.url)
            for command in SETTINGS_BY_TAB:
                seconds, server_seconds, cli_seconds = measure(command, Path(directory, "out.png"))
                ratio, excess = f"{server_seconds / seconds:.2f}×", f"{cli_seconds - seconds:.1f}"
                rows.append([model.name, command, f"{seconds:.1f}", ratio, excess])
    print_table("Wrapped models", rows)


if __name__ == "__main__":
    main()
