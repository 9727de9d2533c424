"""Time a DDIM run through `dd.wrap` against the same number of calls to the bare network."""

from functools import partial
from statistics import median

import diffusers
import torch

import ddim_demo as dd
from benchmarks.common import format_ratio, measure_interleaved, print_table
from benchmarks.random_checkpoints import CONFIGS

SMALL_CONFIG = {
    "sample_size": 32,
    "block_out_channels": (32, 64, 64),
    "layers_per_block": 1,
    "down_block_types": ("DownBlock2D",) * 3,
    "up_block_types": ("UpBlock2D",) * 3,
}
REPEATS = 15
# The UNet's config, the arguments of `dd.wrap`, and the step count.
CASES = {
    "Small UNet": (SMALL_CONFIG, {}, 20),
    "Small UNet, flow": (SMALL_CONFIG, {"prediction": "flow"}, 20),
    "Small UNet, learned variance": (SMALL_CONFIG | {"out_channels": 6}, {}, 20),
    "Small UNet, guided": (
        SMALL_CONFIG | {"num_class_embeds": 3},
        {"labels": 2, "null_label": 2},
        10,
    ),
    "CIFAR-10 UNet": (CONFIGS["random-cifar"], {}, 5),
}


def run_ddim(model: dd.Model, steps: int) -> torch.Tensor:
    return dd.final(dd.sample(model, dd.noise(model, [0]), dd.DDIM(steps), [0]))


@torch.no_grad()
def call_network(network: torch.nn.Module, model: dd.Model, steps: int) -> None:
    x, t = dd.noise(model, [0]), torch.tensor([500])
    labels = [torch.tensor([0])] if model.labels else []
    for _ in range(steps * model.guidance.network_call_count):
        network(x, t, *labels)


def main() -> None:
    rows: list[list[object]] = [["Network", "ms per NFE", "DDIM run / network"]]
    for name, (config, arguments, steps) in CASES.items():
        network = diffusers.UNet2DModel(**config).eval()
        model: dd.Model = dd.wrap(network, dd.Schedule.linear(), (3, 32, 32), **arguments)
        model = dd.guided(model, 0) if model.labels else model
        runs = {"ddim": partial(run_ddim, model), "network": partial(call_network, network, model)}
        seconds = measure_interleaved(runs, steps, REPEATS)
        call_ms = 1000 * median(seconds["network"]) / steps / model.guidance.network_call_count
        rows.append([name, f"{call_ms:.1f}", format_ratio(seconds["ddim"], seconds["network"])])
    print_table("Wrapped networks, one image", rows)


if __name__ == "__main__":
    main()
