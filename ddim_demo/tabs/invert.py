"""The Invert tab: inversion of an image to x_T, and its reconstruction with DDIM.

Job names are stored keys. In them, "refined" is fixed-point inversion, "textbook" is the DDIM
inversion of Song et al., "_up" is an inversion, and "_down" is a sampling run.
"""

from dataclasses import replace

from numpy.typing import ArrayLike
from torch import Tensor

from ddim_demo.diffusion.metrics import compute_block_std_variation, compute_cosine_similarity, psnr
from ddim_demo.diffusion.noise import sample_gaussian
from ddim_demo.diffusion.samplers import DDIM
from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP, Spacing
from ddim_demo.figures.formatting import (
    format_duration,
    format_nfe,
    format_timestep_label,
)
from ddim_demo.figures.scene import (
    Equation,
    Grid,
    Heading,
    Keyframe,
    Panel,
    PanelRow,
    Scene,
    Tile,
    TileRow,
)
from ddim_demo.figures.tiles import (
    ERROR_SCALE,
    make_error_tile,
    make_output_tile,
    make_pixel_tile,
    make_player_tile,
    make_start_tile,
)
from ddim_demo.images.sources import ImageField, SampleImage
from ddim_demo.jobs.base import Job, Results, Trajectory, get_outputs
from ddim_demo.jobs.editing import CompositeJob, EditJob, HalfMaskJob, ImageHalf
from ddim_demo.jobs.image_loading import make_image_job, make_x0_job
from ddim_demo.jobs.inputs import AddNoiseJob, NoiseJob
from ddim_demo.jobs.sampling import (
    DEFAULT_FIXED_POINT_ITERATIONS,
    PREVIEW_FRAME_COUNT,
    InvertJob,
    SampleJob,
    get_max_frame_count,
)
from ddim_demo.models.base import Model
from ddim_demo.tabs.base import Tab, define_image, define_seed, define_spacing, define_steps
from ddim_demo.tabs.invert_methods import (
    AUTOENCODER_JOB,
    INVERSION_METHODS,
    METHOD_TITLES,
    build_error_plot,
    build_error_series,
    build_methods_table,
    build_random_baseline_grid,
    build_reconstruction_grid,
    compute_error_maps,
    get_reconstruction_pair,
    make_autoencoder_tiles,
)
from ddim_demo.tabs.notation import define_symbols
from ddim_demo.utils.i18n import join_sentences, tr
from ddim_demo.utils.settings import define_setting

CURVE_STEP_COUNTS = (10, 20, 50, 100)
HALF_LABELS = {
    "none": tr("none"),
    "top": tr("top half"),
    "bottom": tr("bottom half"),
    "left": tr("left half"),
    "right": tr("right half"),
}
# Limits within which the commentary reports an inverted x_T as Gaussian noise.
MAX_BLOCK_STD_VARIATION_RATIO = 3.5  # Relative to a sample of Gaussian noise.
MAX_STD_ERROR = 0.1
CENTER_CROP_SIZE = 8  # In pixels: few enough to compare two x_T by eye.
# The default image. Its inversion shows what the settings give for an in-distribution image.
CONTROL_IMAGE = SampleImage(6)
ERROR_CAPTION = tr("abs error (0 to {max_error})", max_error=ERROR_SCALE)

INVERSION_STEP = Equation(
    tr("DDIM step at η = 0, solved for x_t"),
    r"x_t = \sqrt{\bar\alpha_t/\bar\alpha_s}\,(x_s - \sqrt{1-\bar\alpha_s}\,\hat\varepsilon)"
    r" + \sqrt{1-\bar\alpha_t}\,\hat\varepsilon",
)
FIXED_POINT_ITERATION = Equation(
    tr("Fixed-point inversion (iterated)"),
    r"\hat\varepsilon \leftarrow \varepsilon_\theta(x_t,\,t)",
)
DDIM_INVERSION_APPROXIMATION = Equation(
    tr("DDIM inversion (Song et al.)"),
    r"\hat\varepsilon = \varepsilon_\theta(x_s,\,t)",
)


class Invert(Tab):
    """Invert an image to x_T by fixed-point inversion, and reconstruct it with DDIM."""

    command = "invert"
    label = tr("Invert")
    has_player = True
    has_curves = True
    needs_encoder = True
    needs_float32 = True  # At lower precision, some reconstructions lose 15 dB of PSNR or more.
    advanced_settings = ("refine", "spacing", "add_noise", "find_seed", "methods", "curve", "edit")
    footer_settings = ("refine", "spacing")
    self_evident_settings = ("find_seed", "methods", "curve", "edit")
    static_site_values = {
        "picture": ("sample:6", "sample:10", "shape:heart"),
        "steps": (10, 20),
        "seed": (),
    }

    picture: ImageField = define_image(
        str(CONTROL_IMAGE), tr("Image"), tr("An example, or your own image")
    )
    steps: int = define_steps(20, tr("Steps"), tr("Inversion and reconstruction steps, each"))
    seed: int = define_seed(1, tr("Seed"), tr("Noise to recover"))
    refine: int = define_setting(
        DEFAULT_FIXED_POINT_ITERATIONS,
        tr("Fixed-point iterations"),
        tr("Mean NFE per inversion step"),
        1,
        8,
        "cost",
    )
    spacing: Spacing = define_spacing("quadratic")
    add_noise: bool = define_setting(
        True, tr("Add noise first"), tr("Forward process as the first step")
    )
    find_seed: bool = define_setting(
        True, tr("Recover known noise"), tr("Inversion of the seed's DDIM sample")
    )
    methods: bool = define_setting(
        False, tr("Other methods"), tr("DDIM inversion, and the forward process")
    )
    curve: bool = define_setting(False, tr("Plot the error"), tr("MSE at 10 to 100 steps"))
    edit: ImageHalf = define_setting(
        "none", tr("Inpainting"), tr("Region to inpaint (RePaint)"), names=HALF_LABELS
    )

    def list_unused_settings(self) -> set[str]:
        uses_seed = self.find_seed or self.methods or self.edit != "none"
        return set() if uses_seed else {"seed"}

    def get_curve_step_counts(self, model: Model) -> tuple[int, ...]:
        """Return the step counts of the error plot, or () if `curve` is off."""
        return tuple(
            steps for steps in CURVE_STEP_COUNTS if self.curve and steps <= model.schedule.T
        )

    def make_inversion_job(self, model: Model, method: str, steps: int) -> InvertJob:
        """Return the job that inverts the image with `method`, one of `INVERSION_METHODS`."""
        return InvertJob(
            make_x0_job(self.picture, model),
            steps,
            self.refine if method == "refined" else 0,
            self.spacing,
            noise_seed=0 if self.add_noise else None,
            max_frame_count=max(get_max_frame_count(model) // 4, PREVIEW_FRAME_COUNT)
            if steps == self.steps
            else PREVIEW_FRAME_COUNT,
        )

    def make_jobs(self, model: Model) -> dict[str, Job]:
        original_job, noise_job = make_image_job(self.picture, model), NoiseJob(self.seed)
        ddim = DDIM(self.steps, spacing=self.spacing)
        jobs, x0_job = {"original": original_job}, make_x0_job(self.picture, model)
        if model.autoencoder:
            jobs[AUTOENCODER_JOB] = x0_job
        for method in ("refined", "textbook") if self.methods else ("refined",):
            inversion_job = self.make_inversion_job(model, method, self.steps)
            jobs[f"{method}_up"] = inversion_job
            jobs[f"{method}_down"] = inversion_job.make_reconstruction_job()
        if self.find_seed:
            # This sample is neither quantized nor noised: recovering x_T needs its low-order bits.
            jobs |= {"seed": noise_job, "seed_down": SampleJob(noise_job, ddim)}
            jobs["seed_up"] = InvertJob(
                jobs["seed_down"], self.steps, self.refine, self.spacing, None
            )
        if self.methods:
            random_x_T_job = AddNoiseJob(x0_job, noise_job, model.schedule.top)
            jobs["random_down"] = SampleJob(random_x_T_job, ddim)
        if self.edit != "none":
            edit_job = EditJob(HalfMaskJob(original_job, self.edit), 0, self.seed)
            jobs |= {"edited_down": edit_job, "edited": CompositeJob(edit_job)}
        for steps in self.get_curve_step_counts(model):
            for method in INVERSION_METHODS:
                inversion_job = self.make_inversion_job(model, method, steps)
                jobs[f"{method}_at_{steps}"] = inversion_job.make_reconstruction_job()
        if not isinstance(self.picture, SampleImage):
            jobs["control_up"] = replace(
                self.make_inversion_job(model, "refined", self.steps),
                image=make_x0_job(CONTROL_IMAGE, model),
            )
        return jobs

    def build_scene(self, model: Model, results: Results) -> Scene:
        error_maps = compute_error_maps(model, results)
        error_series = build_error_series(
            self.get_curve_step_counts(model), model, results, self.make_jobs(model)
        )
        arrays: dict[str, ArrayLike] = {
            f"{method}_error": error_map for method, error_map in error_maps.items()
        }
        arrays |= {f"{name}_curve": [series.x, series.y] for name, series in error_series.items()}
        if self.find_seed and (outputs := get_outputs([results["seed"], results["seed_up"]])):
            arrays["seed_centre"], arrays["found_centre"] = map(_crop_center, outputs)

        optional_panels: list[Panel] = []
        if self.edit != "none":
            optional_panels.append(_build_inpainting_grid(self.edit, results))
        if self.curve:
            optional_panels.append(build_error_plot(error_series))
        seed_row = [_build_seed_recovery_grid(self.seed, results)] if self.find_seed else []
        keyframes = self.make_keyframes(model, results, error_maps.get("refined"))
        # Panels that the user enabled go above the player, where they need no scrolling.
        rows_above_player: list[PanelRow] = [optional_panels]
        static_rows: list[PanelRow] = [[_build_summary_grid(keyframes[-1])], optional_panels]
        if self.methods:
            method_grids = [
                build_reconstruction_grid(method, model, results, error_maps.get(method))
                for method in INVERSION_METHODS
            ]
            table, baseline_grid = (
                build_methods_table(model, results),
                build_random_baseline_grid(results),
            )
            rows_above_player += [method_grids, [table, baseline_grid]]
            static_rows = (
                [method_grids, [table], [baseline_grid, *optional_panels]]
                if optional_panels
                else rows_above_player
            )
        equations = [INVERSION_STEP, FIXED_POINT_ITERATION]
        if self.methods or self.curve:
            equations.append(DDIM_INVERSION_APPROXIMATION)
        return Scene(
            title=self._format_title(),
            rows_above_player=_remove_empty_rows(rows_above_player),
            keyframes=keyframes,
            panel_rows=_remove_empty_rows([seed_row]),
            static_rows=_remove_empty_rows([*static_rows, seed_row]),
            commentary=self.format_commentary(model, results),
            arrays=arrays,
            equations=equations,
            symbols=self._define_symbols(),
        )

    @property
    def _skips_inversion(self) -> bool:
        """Whether the only step is the one that `add_noise` replaces with the forward process."""
        return self.steps == 1 and self.add_noise

    def _format_title(self) -> str:
        if self._skips_inversion:
            return tr("Forward process and one DDIM step, without inversion")
        if self.methods:
            return tr("Fixed-point inversion compared with DDIM inversion")
        return tr("Fixed-point inversion and DDIM reconstruction")

    def _define_symbols(self) -> str:
        definitions = (
            tr("s: timestep below t"),
            tr("ε_θ: the network"),
            tr("PSNR: peak signal-to-noise ratio (higher is better)"),
            *([tr("MSE: mean squared error")] if self.methods or self.curve else []),
        )
        return define_symbols("x_0", "x_t", "x_T", "alpha_bar", "eps", "nfe", extra=definitions)

    def make_keyframes(
        self, model: Model, results: Results, error_map: Tensor | None
    ) -> list[Keyframe]:
        """Return the keyframes of the inversion, followed by those of the reconstruction.

        Each has the original, any autoencoder's reconstruction of it, the inversion's x_t, the
        reconstruction's x_t, and x̂₀. In the last one, where x̂₀ equals the reconstruction,
        `error_map` replaces it.
        """
        inversion, reconstruction = results["refined_up"], results["refined_down"]
        inversion_job = self.make_inversion_job(model, "refined", self.steps)
        image_pair = get_reconstruction_pair("refined_down", model, results)
        subtitle = tr(
            "inversion {inversion_nfe}, reconstruction {reconstruction_nfe}",
            inversion_nfe=format_nfe(inversion.network_call_count),
            reconstruction_nfe=format_nfe(reconstruction.network_call_count),
        )
        duration = format_duration(inversion, reconstruction)
        title = METHOD_TITLES["random" if self._skips_inversion else "refined"]
        heading = Heading(title, "ddim", subtitle, duration)
        input_tiles = [
            make_pixel_tile(results["original"].output, tr("original x₀")),
            *make_autoencoder_tiles(model, results),
        ]
        x_T_tile = make_player_tile(inversion, len(inversion.frames), "x_t")
        if inversion.output is not None:
            caption = tr("x_T, std {std:.2f}", std=float(inversion.output.std()))
            x_T_tile = replace(x_T_tile, caption=caption)

        def make_keyframe(label: str, position: int, *tiles: Tile) -> Keyframe:
            grid = Grid(heading, [TileRow("", [*input_tiles, *tiles])])
            return Keyframe(label, [grid], position)

        keyframes, schedule = [], model.schedule
        for index, t in enumerate(inversion_job.get_frame_timesteps(schedule)):
            x_t_tile = make_player_tile(inversion, index, "x_t")
            x0_tile = make_player_tile(inversion, index, "x0_hat")
            label = tr("inversion: {timestep}", timestep=format_timestep_label(schedule, t))
            keyframes.append(
                make_keyframe(label, t, x_t_tile, Tile(None, tr("reconstruction")), x0_tile)
            )
        reconstruction_job = inversion_job.make_reconstruction_job()
        for index, t in enumerate(reconstruction_job.get_frame_timesteps(schedule)):
            x_t_tile = make_player_tile(reconstruction, index, "x_t")
            x0_tile = make_player_tile(reconstruction, index, "x0_hat")
            if t == CLEAN_TIMESTEP and image_pair:
                caption = tr("reconstruction, PSNR {psnr:.0f} dB", psnr=psnr(*image_pair))
                x_t_tile = replace(x_t_tile, caption=caption)
                x0_tile = make_error_tile(error_map, ERROR_CAPTION)
            label = tr("reconstruction: {timestep}", timestep=format_timestep_label(schedule, t))
            keyframes.append(make_keyframe(label, 2 * schedule.T - t, x_T_tile, x_t_tile, x0_tile))
        return keyframes

    def format_commentary(self, model: Model, results: Results) -> str:
        """Return the "What to notice" text for possibly unfinished `results`."""
        sentences = [tr("DDIM reconstructs the image from x_T alone.")]
        if (x_T := results["refined_up"].output) is not None:
            deviation = _describe_deviation_from_gaussian(x_T)
            sentences.append(deviation or tr("This x_T has the uniform std of Gaussian noise."))
            control_x_T = results.get("control_up", Trajectory()).output
            if deviation and control_x_T is not None:
                sentences.append(_explain_deviation(control_x_T, bool(model.guidance.label)))
        if AUTOENCODER_JOB in results:
            sentences.append(tr("An exact inversion would still have the autoencoder's error."))
        if self.find_seed:
            sentences.append(tr("A cosine similarity of 1 is exact recovery."))
        return join_sentences(*sentences)


def _remove_empty_rows(panel_rows: list[PanelRow]) -> list[PanelRow]:
    return [panel_row for panel_row in panel_rows if panel_row]


def _describe_deviation_from_gaussian(x_T: Tensor) -> str:
    """Say how the per-block or overall std of `x_T` differs from Gaussian noise, or return ""."""
    noise_variation = compute_block_std_variation(sample_gaussian(x_T.shape[1:], [0]))
    if compute_block_std_variation(x_T) > MAX_BLOCK_STD_VARIATION_RATIO * noise_variation:
        return tr("This x_T is not Gaussian noise: its std varies across the image.")
    if abs(x_T.std() - 1) > MAX_STD_ERROR:
        return tr("This x_T is not standard Gaussian noise, whose std is 1.")
    return ""


def _explain_deviation(control_x_T: Tensor, has_class: bool) -> str:
    """Attribute a non-Gaussian x_T to the image only if `CONTROL_IMAGE` gives a Gaussian one."""
    if _describe_deviation_from_gaussian(control_x_T):
        return tr("At these settings, the same is true for a sample of the model.")
    return tr(
        "A sample of the model does invert to Gaussian noise, so this image is probably outside "
        "{distribution}.",
        distribution=tr("the selected class") if has_class else tr("the training distribution"),
    )


def _build_summary_grid(last_keyframe: Keyframe) -> Grid:
    """Return the last keyframe's grid, with a color bar for its error map."""
    (grid,) = last_keyframe.panels
    assert isinstance(grid, Grid)
    *tiles, error_tile = grid.rows[0].tiles
    row = TileRow("", [*tiles, replace(error_tile, caption=tr("abs error"))])
    return replace(grid, rows=[row], scale=ERROR_SCALE)


def _crop_center(x: Tensor) -> Tensor:
    top, left = (max(size - CENTER_CROP_SIZE, 0) // 2 for size in x.shape[-2:])
    channel_count = 3 if x.shape[1] >= 3 else 1  # A crop of a latent cannot be decoded.
    return x[:, :channel_count, top : top + CENTER_CROP_SIZE, left : left + CENTER_CROP_SIZE]


def _build_seed_recovery_grid(seed: int, results: Results) -> Grid:
    """Compare the x_T of `seed` with the x_T recovered by inverting its sample."""
    true_x_T, recovered_x_T = results["seed"].output, results["seed_up"].output
    true_crop, recovered_crop = (
        None if x_T is None else _crop_center(x_T) for x_T in (true_x_T, recovered_x_T)
    )
    tiles = [
        make_output_tile(results["seed_down"], tr("DDIM sample")),
        Tile(true_x_T, tr("true x_T")),
        Tile(recovered_x_T, tr("recovered x_T")),
        make_pixel_tile(true_crop, tr("true (8×8)")),
        make_pixel_tile(recovered_crop, tr("recovered (8×8)")),
    ]
    subtitle = ""
    if true_x_T is not None and recovered_x_T is not None:
        cosine = compute_cosine_similarity(true_x_T, recovered_x_T)
        subtitle = tr("cosine similarity {cosine:.2f}", cosine=cosine)
    return Grid(
        Heading(
            tr("Recovering the x_T of seed {seed} from its sample", seed=seed), subtitle=subtitle
        ),
        [TileRow("", tiles)],
    )


def _build_inpainting_grid(half: ImageHalf, results: Results) -> Grid:
    trajectory = results["edited_down"]
    result = results["edited"].output
    tiles = [
        make_pixel_tile(results["original"].output, tr("original x₀")),
        make_start_tile(trajectory, tr("initial x_t")),
        make_output_tile(trajectory, tr("result"))
        if result is None
        else make_pixel_tile(result, tr("result")),
    ]
    return Grid(
        Heading(tr("Inpainting (RePaint)"), "ddim", HALF_LABELS[half]),
        [TileRow("", tiles)],
    )
