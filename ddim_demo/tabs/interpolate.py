"""The Interpolate tab: slerp and lerp between two x_T, compared with a pixel cross-fade."""

from dataclasses import replace
from typing import Literal

from numpy.typing import ArrayLike
from torch import Tensor

from ddim_demo.diffusion.interpolation import compute_cross_fade, get_uniform_weights
from ddim_demo.diffusion.metrics import compute_relative_norms, rmse
from ddim_demo.diffusion.samplers import DDIM, DDPM
from ddim_demo.diffusion.schedule import Spacing
from ddim_demo.figures.scene import (
    Equation,
    Grid,
    Heading,
    Keyframe,
    PanelRow,
    Plot,
    Scene,
    Series,
    TileRow,
)
from ddim_demo.figures.tiles import make_output_tile, make_pixel_tile
from ddim_demo.images.sources import OptionalImageField, SampleImage
from ddim_demo.jobs.base import Job, Results, Trajectory, decode_outputs, get_outputs
from ddim_demo.jobs.image_loading import EncodeJob, make_image_job
from ddim_demo.jobs.inputs import InterpolateJob, NoiseJob
from ddim_demo.jobs.sampling import DEFAULT_FIXED_POINT_ITERATIONS, InvertJob, SampleJob
from ddim_demo.models.base import Model
from ddim_demo.tabs.base import (
    DEFAULT_SEED,
    SPACINGS,
    Tab,
    define_image,
    define_seed,
    define_steps,
)
from ddim_demo.tabs.notation import define_symbols
from ddim_demo.utils.i18n import join_sentences, tr
from ddim_demo.utils.settings import define_setting

# The label and color of each row, by result name.
ROW_STYLES = {
    "slerp": (tr("Slerp"), "ddim"),
    "linear": (tr("Lerp"), "other"),
    "fade": (tr("Cross-fade"), "neutral"),
    "ddpm": ("DDPM", "ddpm"),
}
MAX_FRAMES_NEXT_TO_PLOT = 10  # With more frames, the image grid needs the full width.
MAX_NORM_ERROR = 0.1  # A relative norm further from 1 is not typical of Gaussian noise.

SLERP = Equation(
    tr("Spherical linear interpolation (slerp)"),
    r"x_T = [\,\sin((1-w)\theta)\,a + \sin(w\theta)\,b\,]\,/\sin\theta",
)
LERP = Equation(tr("Linear interpolation (lerp)"), r"x_T = (1-w)\,a + w\,b")
SYMBOLS = define_symbols(
    "x_T",
    extra=(
        tr("a, b: x_T of the two endpoints"),
        tr("θ: angle between a and b"),
        tr("w: interpolation weight"),
        tr("n: dimension of x_T"),
        tr("cross-fade: lerp of the two images' pixels"),
    ),
)


class Interpolate(Tab):
    """Interpolate between two x_T with slerp and lerp, and sample each frame with DDIM."""

    command = "interpolate"
    label = tr("Interpolate")
    has_player = True
    has_curves = True
    advanced_settings = ("picture_a", "picture_b", "spacing", "refine", "add_noise")
    static_site_values = {"seed_b": (), "steps": (10, 50), "ddpm": (False, True)}

    seed_a: int = define_seed(DEFAULT_SEED, tr("From seed"), tr("Endpoint at w = 0"))
    seed_b: int = define_seed(DEFAULT_SEED + 1, tr("To seed"), tr("Endpoint at w = 1"))
    frames: int = define_setting(9, tr("Frames"), tr("Number of weights w"), 3, 24, "cost")
    steps: int = define_steps(50, tr("Steps"), tr("DDIM steps per frame"))
    picture_a: OptionalImageField = define_image(
        "", tr("From image"), tr("Endpoint at w = 0, by inversion")
    )
    picture_b: OptionalImageField = define_image(
        "", tr("To image"), tr("Endpoint at w = 1, by inversion")
    )
    ddpm: bool = define_setting(False, tr("Add DDPM"), tr("DDPM from the slerp noise"))
    spacing: Literal["auto", Spacing] = define_setting(
        "auto",
        tr("Spacing"),
        tr("Automatic: trailing between seeds, quadratic with an image"),
        names={"auto": tr("automatic"), **SPACINGS},
    )
    refine: int = define_setting(
        DEFAULT_FIXED_POINT_ITERATIONS,
        tr("Fixed-point iterations"),
        tr("Mean NFE per inversion step"),
        1,
        8,
    )
    add_noise: bool = define_setting(
        True, tr("Add noise first"), tr("Forward process as the first step of inversion")
    )

    def list_unused_settings(self) -> set[str]:
        """Return the seeds that an image replaces. `seed_a` also seeds DDPM's step noise."""
        replaced = {"seed_a": self.picture_a and not self.ddpm, "seed_b": self.picture_b}
        return {seed for seed, is_replaced in replaced.items() if is_replaced}

    def resolve_spacing(self) -> Spacing:
        """Return the timestep spacing that every run uses.

        "auto" is Compare's default between two seeds, so that the endpoints are Compare's images,
        and Invert's default if an endpoint is inverted. Links and records store "auto", so changing
        this rule requires a migration.
        """
        if self.spacing != "auto":
            return self.spacing
        return "quadratic" if self.picture_a or self.picture_b else "trailing"

    def format_footer_settings(self, T: int) -> list[str]:
        """Return the footer's settings, with the resolved spacing in place of "auto"."""
        return Tab.format_footer_settings(
            self.model_copy(update={"spacing": self.resolve_spacing()}), T
        )

    def make_jobs(self, model: Model) -> dict[str, Job]:
        spacing = self.resolve_spacing()
        jobs: dict[str, Job] = {}
        endpoints: list[Job] = [NoiseJob(self.seed_a), NoiseJob(self.seed_b)]
        sources = {"picture_a": self.picture_a, "picture_b": self.picture_b}
        for index, (name, source) in enumerate(sources.items()):
            if source:
                jobs[name] = make_image_job(source, model)
                noise_seed = index if self.add_noise else None
                endpoints[index] = InvertJob(
                    EncodeJob(jobs[name]), self.steps, self.refine, spacing, noise_seed
                )
        endpoint_a, endpoint_b = endpoints
        jobs["slerp_start"] = InterpolateJob(endpoint_a, endpoint_b, self.frames, use_slerp=True)
        jobs["linear_start"] = InterpolateJob(endpoint_a, endpoint_b, self.frames, use_slerp=False)
        jobs["slerp"] = SampleJob(jobs["slerp_start"], DDIM(self.steps, spacing=spacing))
        jobs["linear"] = SampleJob(jobs["linear_start"], DDIM(self.steps, spacing=spacing))
        if self.ddpm:
            jobs["ddpm"] = SampleJob(
                jobs["slerp_start"], DDPM(self.steps, spacing=spacing), self.seed_a
            )
        return jobs

    def build_scene(self, model: Model, results: Results) -> Scene:
        weights = get_uniform_weights(self.frames)
        slerp_images = decode_outputs(model, [results["slerp"]])
        cross_fade = compute_cross_fade(*slerp_images) if slerp_images else None
        trajectories = {**results, "fade": Trajectory(output=cross_fade)}
        tile_rows = [
            TileRow(
                label,
                [
                    replace(
                        make_output_tile(trajectories[name], batch_index=index),
                        position=weight,
                        is_decoded=name == "fade",
                    )
                    for index, weight in enumerate(weights)
                ],
                color,
            )
            for name, (label, color) in ROW_STYLES.items()
            if name in trajectories
        ]
        keyframes = []
        for index, weight in enumerate(weights):
            panels = [
                Grid(
                    Heading(row.label, row.color),
                    [TileRow("", [replace(row.tiles[index], position=None)])],
                )
                for row in tile_rows
            ]
            keyframes.append(Keyframe(f"w = {weight:.2f}", panels, weight))

        norm_series = _build_norm_series(weights, results)
        arrays: dict[str, ArrayLike] = {
            f"{name}_norms": series.y for name, series in norm_series.items()
        }
        if cross_fade is not None:
            arrays["fade"] = cross_fade

        headers = ["w = 0", *(f"{weight:.2f}" for weight in weights[1:-1]), "1"]
        image_grid = Grid(Heading(), tile_rows, headers)
        reference_line = Series(tr("Gaussian noise"), (0, 1), (1, 1), style=":")
        plot = Plot(
            Heading(tr("Relative norm ‖x_T‖ / √n")),
            "w",
            "",
            (*norm_series.values(), reference_line),
            x_column="w",
        )
        input_grids = _build_input_grids(results)
        stacked_rows: list[PanelRow] = [[image_grid], [plot, *input_grids]]
        is_stacked = input_grids or self.frames > MAX_FRAMES_NEXT_TO_PLOT
        return Scene(
            tr("Interpolating the initial noise of DDIM: slerp and lerp"),
            stacked_rows if is_stacked else [[image_grid, plot]],
            self._format_commentary(model, results),
            keyframes,
            is_ping_pong=True,
            static_rows=stacked_rows,
            arrays=arrays,
            equations=(SLERP, LERP),
            symbols=SYMBOLS,
        )

    def _format_commentary(self, model: Model, results: Results) -> str:
        x_T_batches = get_outputs([results["slerp_start"], results["linear_start"]])
        if not x_T_batches:
            return ""
        slerp_norms, lerp_norms = map(compute_relative_norms, x_T_batches)
        return join_sentences(
            self._describe_inverted_endpoints(slerp_norms),
            _describe_norms(slerp_norms, lerp_norms),
            _describe_adjacent_frames(model, results),
        )

    def _describe_inverted_endpoints(self, norms: Tensor) -> str:
        """Name the cause if an input image inverts to an x_T with an atypical relative norm."""
        endpoints = (self.picture_a, norms[0]), (self.picture_b, norms[-1])
        sources = [source for source, norm in endpoints if source and not _is_typical_norm(norm)]
        if not sources:
            return ""
        if all(isinstance(source, SampleImage) for source in sources):
            return tr("At these settings, inversion does not recover Gaussian noise.")
        return tr(
            "Inversion does not give Gaussian noise: an input image is outside the training "
            "distribution, or the inversion is inaccurate."
        )


def _is_typical_norm(norms: Tensor) -> bool:
    return bool(((norms - 1).abs() <= MAX_NORM_ERROR).all())


def _describe_norms(slerp_norms: Tensor, lerp_norms: Tensor) -> str:
    """Describe the two curves of the norm plot."""
    norm_ratio = float((lerp_norms / slerp_norms).min())
    if norm_ratio > 0.99:
        return tr(
            "Both endpoints have nearly the same x_T up to scale, so slerp and lerp coincide."
        )
    if _is_typical_norm(slerp_norms):
        return tr(
            "Slerp keeps the norm of x_T near that of Gaussian noise, on which the network was "
            "trained. Lerp shrinks it to {norm_ratio:.2f} of that. A cross-fade only blends "
            "pixels.",
            norm_ratio=norm_ratio,
        )
    return tr(
        "The relative norm of x_T is {slerp_min:.2f} to {slerp_max:.2f} along slerp and "
        "{lerp_min:.2f} to {lerp_max:.2f} along lerp, but the network was trained near 1.",
        slerp_min=float(slerp_norms.min()),
        slerp_max=float(slerp_norms.max()),
        lerp_min=float(lerp_norms.min()),
        lerp_max=float(lerp_norms.max()),
    )


def _describe_adjacent_frames(model: Model, results: Results) -> str:
    """Compare DDIM with DDPM once both have finished, or return ""."""
    outputs = decode_outputs(model, [results.get("ddpm", Trajectory()), results["slerp"]])
    if not outputs:
        return ""
    ddpm_rmse, ddim_rmse = (rmse(images[1:], images[:-1]) for images in outputs)
    return tr(
        "The RMSE between adjacent frames is {ddim_rmse:.2f} with DDIM and {ddpm_rmse:.2f} with "
        "DDPM.",
        ddim_rmse=ddim_rmse,
        ddpm_rmse=ddpm_rmse,
    )


def _build_norm_series(weights: list[float], results: Results) -> dict[str, Series]:
    """Return the relative norm of x_T against the weight, for each finished interpolation."""
    norm_series = {}
    for name in ("slerp", "linear"):
        (label, color), x_T = ROW_STYLES[name], results[f"{name}_start"].output
        if x_T is not None:
            norms = tuple(compute_relative_norms(x_T).tolist())
            norm_series[name] = Series(label, tuple(weights), norms, color)
    return norm_series


def _build_input_grids(results: Results) -> list[Grid]:
    """Return one grid of the input images, or no grid if both endpoints are seeds."""
    captions = {"picture_a": "w = 0", "picture_b": "w = 1"}
    tiles = [
        make_pixel_tile(results[name].output, captions[name])
        for name in captions
        if name in results
    ]
    return [Grid(Heading(tr("Input")), [TileRow("", tiles)])] if tiles else []
