"""Latency and server memory for thirty remote clients that each request a default comparison."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from statistics import median
from typing import Any

import typer

import ddim_demo as dd
from benchmarks.client import REMOTE_HEADERS, PageClient
from benchmarks.common import Server, measure_seconds, print_table, run_server
from ddim_demo.models.checkpoint.resolve import DEFAULT_MODEL

CLIENT_COUNT = 30
DDPM_STEPS, DDIM_STEPS = 1000, 50

_seeds = count(1000)


def has_early_results(message: dict[str, Any]) -> bool:
    """Return whether `message` shows DDIM's sample and at least two frames of DDPM."""
    if "scene" not in message:
        return False
    # The last keyframe shows each sampler's latest frame.
    panels = json.loads(message["scene"])["keyframes"][-1]["panels"]
    ddpm_caption, ddim_caption = (panel["rows"][0]["tiles"][0][1] for panel in panels)
    return ddim_caption == "x₀" and ddpm_caption not in ("x_t", "x_t at t = 999")


def measure_latencies(server: Server, ddpm_steps: int) -> list[tuple[float, float]]:
    """Return each client's seconds until its early results, and until its run has finished."""
    clients = [PageClient(server.url, REMOTE_HEADERS) for _ in range(CLIENT_COUNT)]
    start_time = time.perf_counter()

    def measure_latency(client: PageClient, seed: int) -> tuple[float, float]:
        settings = {"seed": seed, "ddpm_steps": ddpm_steps, "ddim_steps": DDIM_STEPS}
        request, early_seconds = {"model": DEFAULT_MODEL, "settings": settings}, None
        for message in client.stream_messages("compare", request):
            if early_seconds is None and has_early_results(message):
                early_seconds = time.perf_counter() - start_time
        assert message["state"] == "done" and early_seconds
        return early_seconds, time.perf_counter() - start_time

    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        return list(executor.map(measure_latency, clients, islice(_seeds, CLIENT_COUNT)))


def measure_network_seconds(model: dd.Model) -> float:
    """Return the time that the bare network takes for all clients' calls, with every core busy."""
    x, call_count = dd.noise(model, range(CLIENT_COUNT)), DDPM_STEPS + DDIM_STEPS
    return call_count * median(measure_seconds(lambda: model(x, 500)) for _ in range(30))


def main(rounds: int = 5) -> None:
    """Each memory round has DDPM at 100 steps, which stores as many frames as 1000 do."""
    model = dd.load()
    with run_server() as server:
        PageClient(server.url, REMOTE_HEADERS).run_tab("compare", DEFAULT_MODEL)
        network_seconds = measure_network_seconds(model)
        early_latencies, latencies = zip(*measure_latencies(server, DDPM_STEPS), strict=True)
        network_seconds = (network_seconds + measure_network_seconds(model)) / 2
        rows = [["Until", "First, s", "Median, s", "Last, s", "Last ÷ the bare network"]]
        milestones = {"DDIM's sample and 2 DDPM frames": early_latencies, "Both": latencies}
        for name, seconds in milestones.items():
            statistics = (f"{statistic(seconds):.1f}" for statistic in (min, median, max))
            rows.append([name, *statistics, f"{max(seconds) / network_seconds:.3f}"])
        print_table(f"{CLIENT_COUNT} clients, each with a default comparison. {model}", rows)

        gigabytes = [server.process.memory_info().rss / 1e9]
        for _ in range(rounds):
            measure_latencies(server, ddpm_steps=100)
            gigabytes.append(server.process.memory_info().rss / 1e9)
    values = (f"{value:.2f}" for value in gigabytes)
    print_table("The server's memory", [["Round", *range(rounds + 1)], ["GB", *values]])


if __name__ == "__main__":
    typer.run(main)
