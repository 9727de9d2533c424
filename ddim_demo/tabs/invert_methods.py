"""Panels of the Invert tab that compare reconstruction errors across methods and the paper."""

from collections.abc import Mapping

from torch import Tensor

from ddim_demo.diffusion.metrics import compute_error_map, mse, psnr
from ddim_demo.figures.formatting import format_number
from ddim_demo.figures.scene import Grid, Heading, Plot, Series, Table, Tile, TileRow
from ddim_demo.figures.tiles import (
    ERROR_SCALE,
    make_error_tile,
    make_output_tile,
    make_pixel_tile,
    make_start_tile,
)
from ddim_demo.jobs.base import Job, Results, Trajectory, decode_outputs, get_outputs
from ddim_demo.jobs.sampling import SampleJob
from ddim_demo.models.base import Model
from ddim_demo.utils.i18n import tr

# The DDIM paper's Table 2: mean squared error on CIFAR-10, by number of steps.
PAPER_ERRORS = {10: 1.4e-2, 20: 6.5e-3, 50: 2.3e-3, 100: 9e-4, 200: 4e-4, 500: 1e-4, 1000: 1e-4}
METHOD_TITLES = {
    "textbook": tr("DDIM inversion"),
    "refined": tr("Fixed-point inversion"),
    "random": tr("Forward process"),
}
METHOD_COLORS = {"textbook": "other", "refined": "ddim", "random": "neutral"}
# DDIM inversion (Song et al.) and fixed-point inversion. "random" is the baseline without either.
INVERSION_METHODS = ("textbook", "refined")
# The job whose output is a latent model's x₀. Decoded, it has the error of an exact inversion.
AUTOENCODER_JOB, AUTOENCODER_TITLE = "autoencoder", tr("Autoencoder alone")


def get_reconstruction_pair(job_name: str, model: Model, results: Results) -> list[Tensor]:
    """Return [original, decoded output of `job_name`], or [] until both are available."""
    reconstructions = decode_outputs(model, [results.get(job_name, Trajectory())])
    originals = get_outputs([results["original"]])
    return [*originals, *reconstructions] if originals and reconstructions else []


def compute_error_maps(model: Model, results: Results) -> dict[str, Tensor]:
    """Return the (1, 1, H, W) absolute error of each finished reconstruction, by method."""
    return {
        method: compute_error_map(*pair)
        for method in METHOD_TITLES
        if (pair := get_reconstruction_pair(f"{method}_down", model, results))
    }


def make_autoencoder_tiles(model: Model, results: Results) -> list[Tile]:
    """Return a tile of the original encoded and decoded, or none if `results` has no such job."""
    if AUTOENCODER_JOB not in results:
        return []
    pair = get_reconstruction_pair(AUTOENCODER_JOB, model, results)
    caption = tr("autoencoder, {psnr:.0f} dB", psnr=psnr(*pair)) if pair else ""
    return [Tile(results[AUTOENCODER_JOB].output, caption)]


def build_reconstruction_grid(
    method: str, model: Model, results: Results, error_map: Tensor | None
) -> Grid:
    """Show the original, the x_T and reconstruction of `method`, and `error_map` if available."""
    pair = get_reconstruction_pair(f"{method}_down", model, results)
    subtitle = f"PSNR {psnr(*pair):.1f} dB" if pair else ""
    heading = Heading(METHOD_TITLES[method], METHOD_COLORS[method], subtitle)
    tiles = [
        make_pixel_tile(results["original"].output, "x₀"),
        Tile(results[f"{method}_up"].output, "x_T"),
        make_output_tile(results[f"{method}_down"], tr("reconstruction")),
        make_error_tile(error_map, tr("abs error")),
    ]
    return Grid(heading, [TileRow("", tiles)], scale=ERROR_SCALE)


def build_random_baseline_grid(results: Results) -> Grid:
    """Show the x_T obtained by adding random noise to the image, and its DDIM sample."""
    trajectory = results["random_down"]
    tiles = [
        make_start_tile(trajectory, tr("random x_T")),
        make_output_tile(trajectory, tr("DDIM sample")),
    ]
    return Grid(Heading(tr("Forward process, no inversion")), [TileRow("", tiles)])


def build_methods_table(model: Model, results: Results) -> Table:
    """Tabulate each method's MSE, PSNR, inversion NFE and std of x_T."""
    rows = [["", "MSE", "PSNR", tr("Inversion NFE"), tr("std of x_T")]]
    for method, title in METHOD_TITLES.items():
        call_count = str(results.get(f"{method}_up", Trajectory()).network_call_count)
        if pair := get_reconstruction_pair(f"{method}_down", model, results):
            x_T = results[f"{method}_down"].frames[0].x_t
            rows.append([title, *_format_errors(*pair), call_count, f"{x_T.std():.2f}"])
        else:
            rows.append([title, "…", "…", call_count, "…"])
    colors = list(METHOD_COLORS.values())
    if pair := get_reconstruction_pair(AUTOENCODER_JOB, model, results):
        rows.append([AUTOENCODER_TITLE, *_format_errors(*pair), "0", ""])
        colors.append("neutral")
    heading = Heading(tr("Reconstruction error"), subtitle=tr("pixel values in [0, 1]"))
    return Table(heading, rows, colors)


def _format_errors(original: Tensor, reconstruction: Tensor) -> list[str]:
    return [
        format_number(mse(original, reconstruction), 2),
        f"{psnr(original, reconstruction):.1f} dB",
    ]


def build_error_series(
    step_counts: tuple[int, ...], model: Model, results: Results, jobs: Mapping[str, Job]
) -> dict[str, Series]:
    """Return reconstruction MSE against step count, for the paper and each finished method."""
    if not step_counts:
        return {}
    paper_errors = tuple(PAPER_ERRORS[steps] for steps in step_counts)
    paper_label = tr("Song et al., Table 2 (CIFAR-10)")
    error_series = {
        "paper": Series(
            paper_label, step_counts, paper_errors, style="s--", step_counts=step_counts
        )
    }
    original = results["original"].output
    for method in INVERSION_METHODS:
        job_names = [f"{method}_at_{steps}" for steps in step_counts]
        reconstructions = decode_outputs(model, (results[name] for name in job_names))
        if reconstructions and original is not None:
            errors = tuple(mse(original, reconstruction) for reconstruction in reconstructions)
            error_series[method] = Series(
                METHOD_TITLES[method],
                step_counts,
                errors,
                METHOD_COLORS[method],
                step_counts=step_counts,
                call_counts=tuple(_count_calls(jobs[name], model) for name in job_names),
                sample_count=1,
            )
    if pair := get_reconstruction_pair(AUTOENCODER_JOB, model, results):
        errors = (mse(*pair),) * len(step_counts)
        error_series[AUTOENCODER_JOB] = Series(
            AUTOENCODER_TITLE, step_counts, errors, style=":", sample_count=1
        )
    return error_series


def _count_calls(reconstruction_job: Job, model: Model) -> int:
    """Return the NFE of `reconstruction_job` and of the inversion that it starts from."""
    assert isinstance(reconstruction_job, SampleJob)
    jobs = reconstruction_job, reconstruction_job.start
    return sum(job.estimate_network_calls() for job in jobs) * model.guidance.network_call_count


def build_error_plot(error_series: dict[str, Series]) -> Plot:
    """Plot the result of `build_error_series` on log-log axes."""
    heading = Heading(tr("Reconstruction error against steps"))
    return Plot(heading, tr("steps"), "MSE", tuple(error_series.values()), log_x=True, log_y=True)
