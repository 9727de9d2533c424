"""Compute and export time of each tab, on small and large inputs."""

import tempfile
from pathlib import Path
from typing import Any

import diffusers

import ddim_demo as dd
from benchmarks.client import PageClient
from benchmarks.common import measure_seconds, print_table, run_server
from ddim_demo.tabs import TABS

LARGE_CASES: list[tuple[str, dict[str, Any]]] = [
    ("compare", {"ddim_steps": 1000, "frames": 16, "show_eps": True}),
    ("invert", {"methods": True, "curve": True}),
    ("interpolate", {"frames": 24, "ddpm": True}),
    ("quality", {"calls": 50}),
    ("paths", {"ddpm_steps": 1000, "ddim_steps": 1000, "trails": 40, "shape": "spiral"}),
]
CASES_AT_128_PIXELS: list[tuple[str, dict[str, Any]]] = [
    ("compare", {"ddpm_steps": 100}),
    ("edit", {"picture": "shape:heart"}),
    ("interpolate", {"steps": 10}),
]


def save_random_128(directory: Path) -> Path:
    unet = diffusers.UNet2DModel(
        128,
        block_out_channels=(32, 64, 128, 128),
        down_block_types=("DownBlock2D",) * 3 + ("AttnDownBlock2D",),
        up_block_types=("AttnUpBlock2D",) + ("UpBlock2D",) * 3,
        layers_per_block=1,
    )
    diffusers.DDIMPipeline(
        unet, diffusers.DDIMScheduler(prediction_type="v_prediction")
    ).save_pretrained(directory)
    return directory


def measure_case(model: dd.Model, url: str, command: str, settings: dict[str, Any]) -> list[str]:
    figures, client = [], PageClient(url)
    python_seconds = measure_seconds(
        lambda: figures.append(dd.figure(command, model, progress=False, **settings))
    )
    server_seconds = measure_seconds(lambda: client.run_tab(command, model.name, **settings))
    export_seconds = [
        f"{measure_seconds(lambda format=format: figures[0].to_bytes(format)):.2f}"
        if format in TABS[command].list_formats()
        else ""
        for format in ("png", "pdf", "html", "gif")
    ]
    settings_text = ", ".join(f"{name}={value}" for name, value in settings.items())
    return [
        model.name,
        command,
        settings_text,
        f"{python_seconds:.2f}",
        f"{server_seconds:.2f}",
        *export_seconds,
    ]


def main() -> None:
    rows = [["Model", "Tab", "Settings", "Python", "Server", "PNG", "PDF", "HTML", "GIF"]]
    with tempfile.TemporaryDirectory() as directory:
        source = save_random_128(Path(directory, "random-128"))
        small, large = dd.load(), dd.load(source)
        with run_server("--model", small.name, "--model", str(source)) as server:
            for model in (small, large):  # Waits for each model to load.
                measure_case(model, server.url, "mistakes", {"steps": 1})
            PageClient(server.url).run_tab("compare", small.name)
            cases = [
                (small, command, {"seed_a" if command == "interpolate" else "seed": 7})
                for command in TABS
            ]
            cases += [(small, *case) for case in LARGE_CASES] + [
                (large, *case) for case in CASES_AT_128_PIXELS
            ]
            rows += [measure_case(model, server.url, *case) for model, *case in cases]
    print_table("Seconds for the work, and then for each kind of file", rows)


if __name__ == "__main__":
    main()
