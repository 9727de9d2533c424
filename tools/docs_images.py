"""Regenerate the files in docs/images: all of them, or only those named.

python -m tools.docs_images [compare.png zh/compare.png app.gif ...]

The screenshots need Chromium on PATH. The CIFAR-10 images download that model.
"""

import argparse
import io
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from PIL import Image
from playwright.sync_api import Locator, Page, expect, sync_playwright

from benchmarks.common import run_server
from ddim_demo.models.checkpoint.resolve import CIFAR_MODEL

IMAGE_DIRECTORY = Path(__file__).parents[1] / "docs/images"
TIMEOUT_MILLISECONDS = 600_000

# The arguments of `ddim-demo`, by file name. Each lesson figure also has a Chinese version.
LESSON_FIGURES = {
    "beyond.png": "beyond",
    "compare.png": "compare",
    "edit.png": "edit",
    "flow.png": "paths --shape moons --coordinates u",
    "interpolate.png": "interpolate --ddpm",
    "invert.png": "invert",
    "markov.png": "markov",
    "mistakes.png": "mistakes",
    "noising.png": "noising",
    "paths.png": "paths --shape moons",
    "quality.png": "quality",
    "step.png": "step",
    "sweep.png": "sweep",
}
FIGURES = {
    **LESSON_FIGURES,
    **{f"zh/{name}": f"{arguments} --lang zh" for name, arguments in LESSON_FIGURES.items()},
    "quality-cartoon.png": "quality --model cartoon-64",
    "quality-cifar.png": f"quality --model {CIFAR_MODEL} --calls 10 --sampler sigma_hat",
}

# The label and the command of each tab that app.gif opens after Compare.
RECORDED_TABS = {
    "Invert": "invert",
    "Edit": "edit",
    "Interpolate": "interpolate",
    "Quality": "quality",
    "2-D paths": "paths",
    "The maths": "noising",
}
SCRUB_FRAME_COUNT = 12
SCRUB_FRAME_MILLISECONDS = 300
TAB_FRAME_MILLISECONDS = 2200


def export_figure(arguments: str, output_path: Path) -> None:
    command = [sys.executable, "-m", "ddim_demo", *arguments.split(), "--out", str(output_path)]
    subprocess.run(command, check=True)


@contextmanager
def open_app(*server_flags: str) -> Iterator[Page]:
    """Start the server on loopback, and yield its English page in a 1366×768 window."""
    executables = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    with run_server(*server_flags) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=next(filter(None, executables), None))
        page = browser.new_page(viewport={"width": 1366, "height": 768}, locale="en-US")
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        page.goto(server.url)
        yield page


def wait_for_result(page: Page, command: str) -> Locator:
    """Wait until the tab of `command` has finished its run, and return its viewer."""
    viewer = page.locator(f"[data-command={command}]")
    expect(viewer).to_have_attribute("data-state", "done", timeout=TIMEOUT_MILLISECONDS)
    return viewer


def take_screenshot(page: Page) -> Image.Image:
    page.mouse.move(0, 0)  # Removes hover styles.
    page.wait_for_timeout(500)  # The viewer fits its images to the window after it renders them.
    return Image.open(io.BytesIO(page.screenshot())).convert("RGB")


def capture_cifar_comparison(output_path: Path) -> None:
    with open_app("--model", CIFAR_MODEL) as page:
        wait_for_result(page, "compare")
        take_screenshot(page).save(output_path, optimize=True)


def record_app_tour(output_path: Path) -> None:
    """Write a GIF that scrubs through the default comparison, and then opens `RECORDED_TABS`."""
    with open_app() as page:
        scrubber = wait_for_result(page, "compare").locator(".scrubber")
        frames, durations = [take_screenshot(page)], [TAB_FRAME_MILLISECONDS]
        last_position = int(scrubber.get_attribute("max") or 0)
        for index in range(SCRUB_FRAME_COUNT + 1):
            scrubber.fill(str(last_position * index // SCRUB_FRAME_COUNT))
            scrubber.blur()
            frames.append(take_screenshot(page))
            durations.append(SCRUB_FRAME_MILLISECONDS)
        durations[-1] = TAB_FRAME_MILLISECONDS
        for label, command in RECORDED_TABS.items():
            page.get_by_role("tab", name=label, exact=True).click()
            wait_for_result(page, command)
            frames.append(take_screenshot(page))
            durations.append(TAB_FRAME_MILLISECONDS)
    first_frame, *other_frames = (
        frame.quantize(method=Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
        for frame in frames
    )
    first_frame.save(
        output_path, save_all=True, append_images=other_frames, duration=durations, loop=0
    )


IMAGE_WRITERS: dict[str, Callable[[Path], None]] = {
    **{name: partial(export_figure, arguments) for name, arguments in FIGURES.items()},
    "cifar10.png": capture_cifar_comparison,
    "app.gif": record_app_tour,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=IMAGE_WRITERS, metavar="NAME")
    parser.add_argument("--out", type=Path, default=IMAGE_DIRECTORY, help="The output directory.")
    arguments = parser.parse_args()
    for name in arguments.names or IMAGE_WRITERS:
        output_path = arguments.out / name
        output_path.parent.mkdir(parents=True, exist_ok=True)
        IMAGE_WRITERS[name](output_path)


if __name__ == "__main__":
    main()
