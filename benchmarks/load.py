"""Load test: thirty concurrent clients on one server, over loopback."""

import json
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import typer
from PIL import Image

import ddim_demo as dd
from benchmarks.client import REMOTE_HEADERS, PageClient
from benchmarks.common import Server, print_table, run_server
from ddim_demo.figures.viewer.encoder import SceneEncoder
from ddim_demo.images.sources import EmbeddedImage
from ddim_demo.models.checkpoint.resolve import DEFAULT_MODEL
from ddim_demo.serving.job_queue import JobQueue
from ddim_demo.tabs import TABS

DISCONNECT_AFTER_SECONDS = 3
# A tab and its settings. Each client adds a distinct seed.
SCENARIOS: dict[str, tuple[str, dict[str, Any]]] = {
    "Compare, 1000 + 50 steps": ("compare", {}),
    "Compare, 50 + 20 steps": ("compare", {"ddpm_steps": 50, "ddim_steps": 20}),
    "Invert, of an upload": ("invert", {}),
    "Interpolate, 5 frames of 20 steps": ("interpolate", {"frames": 5, "steps": 20}),
    "Steps × η, 5, 10 and 20": ("sweep", {"steps": "5, 10, 20"}),
    "2-D paths": ("paths", {}),
    "The maths, one step": ("step", {}),
}


@dataclass
class Session:
    scenario: str
    seed: int
    disconnects: bool = False
    first_frame: float = 0.0
    finished: float = 0.0
    saw_queue_position: bool = False
    last: dict[str, Any] = field(default_factory=dict)

    def make_request(self) -> tuple[str, dict[str, Any]]:
        tab, settings = SCENARIOS[self.scenario]
        seed_setting = {"seed_a" if tab == "interpolate" else "seed": self.seed}
        return tab, settings | seed_setting

    def write_image(self, directory: str) -> Path:
        path = Path(directory, f"{self.seed}.png")
        Image.effect_mandelbrot((400, 300), (-2, -1, 1, 1 + self.seed / 1000), 30).save(path)
        return path

    def run(self, client: PageClient, barrier: threading.Barrier) -> None:
        tab, settings = self.make_request()
        if tab == "invert":
            with tempfile.TemporaryDirectory() as directory:
                settings["picture"] = client.upload(self.write_image(directory))
        barrier.wait()
        start_time = time.perf_counter()
        for self.last in client.stream_messages(
            tab, {"model": DEFAULT_MODEL, "settings": settings}
        ):
            self.finished = time.perf_counter() - start_time
            self.saw_queue_position |= "ahead" in self.last["status"]
            if "scene" in self.last:
                self.first_frame = self.first_frame or self.finished
            if self.disconnects and self.finished > DISCONNECT_AFTER_SECONDS:
                return

    def matches_isolated_run(self, network: dd.Model) -> bool:
        """Compare asset keys, which are digests of the images' values."""
        tab, values = self.make_request()
        if tab == "invert":
            with tempfile.TemporaryDirectory() as directory:
                values["picture"] = EmbeddedImage.from_tensor(
                    dd.read_image(self.write_image(directory), network)
                )
        tab_class = TABS[tab]
        settings, model = tab_class.bind_model(values, network if tab_class.uses_network else None)
        isolated_scene = settings.build_scene(
            model, JobQueue().run_jobs(model, settings.make_jobs(model))
        )
        return set(SceneEncoder([]).encode(isolated_scene)["asset_keys"].split()) == set(
            self.last["asset_keys"].split()
        )


def run_concurrently(server: Server, sessions: list[Session]) -> None:
    barrier = threading.Barrier(len(sessions))
    with ThreadPoolExecutor(len(sessions)) as threads:
        list(
            threads.map(
                lambda session: session.run(PageClient(server.url, REMOTE_HEADERS), barrier),
                sessions,
            )
        )


def main(clients: int = 30, rounds: int = 6, checked: int = 20) -> None:
    """Every fifth client disconnects mid-run. CHECKED results are recomputed and compared."""
    scenarios, sessions = list(SCENARIOS), []
    round_rows: list[list[object]] = [["Round", "Seconds", "Memory, MB", "Cores busy after"]]
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        run_server(XDG_CACHE_HOME=cache_directory) as server,
    ):
        PageClient(server.url).run_tab("compare")
        for number in range(rounds):
            seeds = range(1000 + number * clients, 1000 + (number + 1) * clients)
            batch = [
                Session(scenarios[seed % len(scenarios)], seed, seed % 5 == 0) for seed in seeds
            ]
            run_concurrently(server, batch)
            sessions += [session for session in batch if not session.disconnects]
            megabytes = server.process.memory_info().rss // 10**6
            seconds, busy = max(v.finished for v in batch), server.process.cpu_percent(1) / 100
            round_rows.append([number + 1, f"{seconds:.0f}", megabytes, f"{busy:.2f}"])

        run_concurrently(
            server,
            [Session(scenarios[0], seed, disconnects=True) for seed in range(100, 100 + clients)],
        )
        time.sleep(3)
        busy_after_all_left = server.process.cpu_percent(1) / 100
        same_link = [Session(scenarios[0], 99) for _ in range(clients)]
        run_concurrently(server, same_link)

    latency_rows: list[list[object]] = [
        ["Request", "First frame: median, s", "Finished: median, s", "Longest, s"]
    ]
    for scenario in scenarios:
        matching = [session for session in sessions if session.scenario == scenario]
        first, durations = median(v.first_frame for v in matching), [v.finished for v in matching]
        latency_rows.append(
            [scenario, f"{first:.1f}", f"{median(durations):.1f}", f"{max(durations):.1f}"]
        )
    print_table(f"{clients} requests in the same instant", latency_rows)
    print_table("The server after each round", round_rows)

    network, sample = (
        dd.load().shared,
        random.Random(0).sample(sessions, min(checked, len(sessions))),
    )
    correct_count = sum(
        session.last["state"] == "done" and session.matches_isolated_run(network)
        for session in sample
    )
    waited = [session for session in sessions if session.first_frame > 5]
    # Separate runs would not all take the same time to the hundredth of a second.
    timings = {
        json.loads(v.last["scene"])["keyframes"][0]["panels"][0]["timing"].split()[0]
        for v in same_link
    }
    check_rows = [
        ["Check", "Result"],
        [
            "Finished, of those who stayed",
            f"{sum(v.last['state'] == 'done' for v in sessions)} of {len(sessions)}",
        ],
        ["The same images as when computed alone", f"{correct_count} of {len(sample)}"],
        [
            "Saw their queue position, of those who waited 5 s",
            f"{sum(v.saw_queue_position for v in waited)} of {len(waited)}",
        ],
        [f"Cores busy 3 s after {clients} long runs were left", f"{busy_after_all_left:.2f}"],
        [f"{clients} open one link: runs", len(timings)],
        [
            f"{clients} open one link: the last is done after",
            f"{max(v.finished for v in same_link):.1f} s",
        ],
    ]
    print_table("Checks", check_rows)
    raise typer.Exit(int(correct_count < len(sample)))


if __name__ == "__main__":
    typer.run(main)
