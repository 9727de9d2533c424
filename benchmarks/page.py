"""The page's response times in Chromium, measured with the browser's clock."""

import shutil
import tempfile
import time
from statistics import median

from playwright.sync_api import Page, sync_playwright

import ddim_demo as dd
from benchmarks.common import measure_seconds, print_table, run_server

REPEATS = 5
# Changes a number box, or else clicks a button, then times the new run's first frame and its end.
TIMING_SCRIPT = """([tab, box, value, button]) => new Promise((resolve) => {
  const panel = document.getElementById(`tab-${tab}`), viewer = panel.querySelector(".viewer");
  const before = viewer.dataset.responseNumber, start = performance.now();
  let first;
  const now = () => (performance.now() - start) / 1000;
  const watcher = new MutationObserver(() => {
    if (!button && viewer.dataset.responseNumber === before) return;
    if (viewer.dataset.sceneNumber === viewer.dataset.responseNumber) first ??= now();
    if (viewer.dataset.state === "busy") return;
    watcher.disconnect();
    resolve([first, now()]);
  });
  watcher.observe(viewer, { attributes: true });
  const all = (selector) => [...panel.querySelectorAll(selector)];
  if (button) return all("button").find((element) => element.innerText === button).click();
  const getLabel = (element) => element.ariaLabel;
  const input = all("input").find((element) => getLabel(element) === box);
  input.value = value;
  input.dispatchEvent(new Event("input", { bubbles: true }));
})"""


def measure_input_changes(
    page: Page, tab: str, input_label: str, values: list[float]
) -> tuple[float, float]:
    times = [page.evaluate(TIMING_SCRIPT, [tab, input_label, value, None]) for value in values]
    return median(first_frame for first_frame, _ in times), median(total for _, total in times)


def measure_page_load(page: Page, url: str, tab: str, settings: str = "") -> float:
    start_time = time.perf_counter()
    page.goto(f"{url}/?tab={tab}{settings}" if tab != "compare" else url)
    page.wait_for_selector(f"[data-command={tab}][data-state=done]", timeout=120_000)
    return time.perf_counter() - start_time


def measure_stop_button(page: Page, seed: int) -> float:
    page.get_by_label("Seed", exact=True).fill(str(seed))
    page.wait_for_selector("[data-command=compare][data-state=busy]")
    page.wait_for_timeout(500)
    return float(page.evaluate(TIMING_SCRIPT, ["compare", None, None, "Stop"])[1])


def measure_python_api() -> dict[str, float]:
    """Return the seconds that the same workloads take through the Python API."""
    model = dd.load()
    x_T, x_T_batch = dd.noise(model, [0]), dd.noise(model, range(9))

    def run_compare() -> None:
        for sampler in (dd.DDPM(), dd.DDIM(50)):
            dd.final(dd.sample(model, x_T, sampler, [0]))

    def run_invert() -> None:
        for _ in range(2):  # One round trip for the image, and one for the seed.
            inverted = dd.final(dd.invert(model, x_T, 20, 3, "quadratic"))
            dd.final(dd.sample(model, inverted, dd.DDIM(20, spacing="quadratic")))

    def run_interpolate() -> None:
        for _ in range(2):
            dd.final(dd.sample(model, x_T_batch, dd.DDIM(50)))

    workloads = {"compare": run_compare, "invert": run_invert, "interpolate": run_interpolate}
    return {
        name: median(measure_seconds(workload) for _ in range(3))
        for name, workload in workloads.items()
    }


def main() -> None:
    api_seconds, seeds = measure_python_api(), [100 + i for i in range(REPEATS)]
    rows: list[list[object]] = [["What", "Seconds", "Against bare sampling"]]

    def add_row(title: str, seconds: float, workload: str | None = None) -> None:
        rows.append(
            [title, f"{seconds:.2f}", f"{seconds / api_seconds[workload]:.2f}×" if workload else ""]
        )

    with tempfile.TemporaryDirectory() as cache, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        with run_server(XDG_CACHE_HOME=cache) as server:
            add_row("First launch, until the server answers", server.seconds_to_answer)
            add_row(
                "Then, until the page shows a whole comparison",
                measure_page_load(page, server.url, "compare"),
            )
            page.wait_for_timeout(1000)
            page.goto("about:blank")
        with run_server(XDG_CACHE_HOME=cache) as server:
            add_row("Second launch, until the server answers", server.seconds_to_answer)
            add_row(
                "Then, until the page shows a whole comparison",
                measure_page_load(page, server.url, "compare"),
            )
            first_frame, total = measure_input_changes(page, "compare", "Seed", seeds)
            add_row("A new seed: the first frame", first_frame)
            add_row("A new seed: DDPM 1000 and DDIM 50 finished", total, "compare")
            etas = [round(0.1 * (i + 1), 1) for i in range(REPEATS)]
            add_row("A change of η: finished", measure_input_changes(page, "compare", "η", etas)[1])
            add_row("Stop", median(measure_stop_button(page, 100 + seed) for seed in seeds))

            measure_page_load(page, server.url, "invert")
            page.wait_for_timeout(2000)  # Lets the example thumbnails finish.
            first_frame, total = measure_input_changes(page, "invert", "Steps", [19, 21, 18, 22])
            add_row("Invert: the first frame", first_frame)
            add_row("Invert: finished", total, "invert")
            for title, strokes in (("paint", "sunglasses"), ("a part redrawn", "hair-mask")):
                measure_page_load(page, server.url, "edit", f"&strokes={strokes}")
                add_row(
                    f"Edit, {title}: finished",
                    measure_input_changes(page, "edit", "Seed", seeds)[1],
                )
            measure_page_load(page, server.url, "interpolate")
            first_frame, total = measure_input_changes(page, "interpolate", "To seed", seeds[:3])
            add_row("Interpolate: the first frame", first_frame)
            add_row("Interpolate: finished", total, "interpolate")
            measure_page_load(page, server.url, "paths")
            add_row("2-D paths: a change of η", measure_input_changes(page, "paths", "η", etas)[1])
            add_row(
                "2-D paths: DDPM at 1000 steps",
                measure_input_changes(page, "paths", "DDPM steps", [1000, 999, 998])[1],
            )
    print_table(
        f"The page, on the default model (bare comparison: {api_seconds['compare']:.2f} s)", rows
    )


if __name__ == "__main__":
    main()
