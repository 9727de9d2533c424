"""The Edit tab: SDEdit on painted regions, inpainting on masked ones, and class changes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from pydantic import field_validator
from torch import Tensor

from ddim_demo.diffusion.editing import DEFAULT_SDEDIT_TIMESTEP, RESAMPLE_COUNT
from ddim_demo.diffusion.samplers import DDIM
from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP
from ddim_demo.figures.formatting import (
    format_duration,
    format_label_heading,
    format_steps_and_nfe,
    format_timestep_label,
)
from ddim_demo.figures.frame_selection import select_evenly
from ddim_demo.figures.scene import Equation, Grid, Heading, Keyframe, Scene, Tile, TileRow
from ddim_demo.figures.tiles import (
    FrameField,
    make_gallery_rows,
    make_output_tile,
    make_pixel_tile,
    make_player_tile,
)
from ddim_demo.images.sources import ImageField, OptionalImageField
from ddim_demo.images.strokes import NO_STROKES, PRESET_STROKES, STROKE_LABELS, parse_strokes
from ddim_demo.jobs.base import Job, Results, Trajectory
from ddim_demo.jobs.editing import CompositeJob, EditJob, PaintJob, split_edit_masks
from ddim_demo.jobs.guidance import GuidanceJob
from ddim_demo.jobs.image_loading import EncodeJob, make_image_job
from ddim_demo.jobs.sampling import DEFAULT_FIXED_POINT_ITERATIONS, InvertJob, SampleJob
from ddim_demo.models.base import Model
from ddim_demo.tabs.base import Tab, define_image, define_seed, define_timestep
from ddim_demo.tabs.context import EMPTY_CONTEXT, TabContext
from ddim_demo.tabs.notation import CLASSIFIER_FREE_GUIDANCE, define_symbols
from ddim_demo.utils.i18n import join_sentences, tr
from ddim_demo.utils.settings import DEFAULT_NUM_TIMESTEPS, define_setting

GALLERY_FRAME_COUNT = 8
INVERSION_STEPS = 20  # Used to resample the image with another class label.
FRAME_FIELDS: tuple[FrameField, ...] = ("x_t", "x0_hat")

SDEDIT_START = Equation(
    tr("SDEdit (Meng et al.) starts from"),
    r"x_{t_0} = \sqrt{\bar\alpha_{t_0}}\,g + \sqrt{1-\bar\alpha_{t_0}}\,\varepsilon",
)
KNOWN_PIXEL_RESET = Equation(
    tr("After each DDIM step, outside the edited region"),
    r"x_t \leftarrow \sqrt{\bar\alpha_t}\,x_0 + \sqrt{1-\bar\alpha_t}\,\varepsilon",
)
SDEDIT_SYMBOLS = (
    tr("g: input with strokes, which with a margin form the edited region"),
    tr("t₀: start timestep"),
)
RESAMPLING_DEFINITION = tr(
    "RePaint: at middle timesteps, x̂₀ is noised and denoised {count} more times",
    count=RESAMPLE_COUNT,
)
GUIDANCE_SYMBOLS = (
    tr("ε̂_c, ε̂_∅: predicted noise with and without the class"),
    tr("w: guidance scale"),
)


class Edit(Tab):
    """Edit an image with SDEdit or inpainting (RePaint). --label conditions the edit on a class."""

    command = "edit"
    label = tr("Edit")
    has_player = True
    advanced_settings = ("painted", "mask")
    self_evident_settings = ("strokes", "level")
    examples_follow_label = False
    needs_encoder = True
    static_site_values = {"strokes": tuple(PRESET_STROKES), "level": (200, 400, 600), "seed": ()}

    picture: ImageField = define_image("sample:4", tr("Image"), tr("An example, or your own image"))
    strokes: str = define_setting(
        "sunglasses",
        tr("Strokes"),
        tr("On the canvas: colour for SDEdit, mask for inpainting"),
        role="strokes",
        names=STROKE_LABELS,
    )
    level: int = define_timestep(
        DEFAULT_SDEDIT_TIMESTEP, tr("Start timestep t₀"), tr("Amount of noise that SDEdit adds")
    )
    seed: int = define_seed(0, tr("Seed"), tr("Noise of the edit"))
    painted: OptionalImageField = define_image(
        "", tr("Painted copy"), tr("SDEdit input from another program")
    )
    mask: OptionalImageField = define_image("", tr("Mask"), tr("Region to edit, in white"))

    @field_validator("strokes")
    @classmethod
    def _validate_strokes(cls, strokes: str) -> str:
        return strokes if parse_strokes(strokes) else NO_STROKES

    @classmethod
    def from_values(
        cls,
        values: Mapping[str, Any],
        T: int = DEFAULT_NUM_TIMESTEPS,
        context: TabContext = EMPTY_CONTEXT,
    ) -> Self:
        """Create the tab. `strokes` defaults to none if `painted` or `mask` is given."""
        has_edit_image = values.get("painted") or values.get("mask")
        return super().from_values(
            {"strokes": NO_STROKES, **values} if has_edit_image else values, T, context
        )

    def list_unused_settings(self) -> set[str]:
        has_paint = self.painted or any(stroke.color for stroke in parse_strokes(self.strokes))
        return set() if has_paint else {"level"}

    def make_jobs(self, model: Model) -> dict[str, Job]:
        image_job = make_image_job(self.picture, model)
        # Sample an example image unconditionally, so that selecting a label does not replace it.
        original_job = GuidanceJob(image_job, None)
        painted_job, mask_job = (
            make_image_job(source, model) if source else None
            for source in (self.painted, self.mask)
        )
        masks_job = PaintJob(original_job, parse_strokes(self.strokes), painted_job, mask_job)
        edit_job = EditJob(masks_job, self.level, self.seed)
        jobs = {
            "original": original_job,
            "marks": masks_job,
            "edit": edit_job,
            "result": CompositeJob(edit_job),
        }
        if model.guidance.label:
            steps = min(INVERSION_STEPS, model.schedule.T)
            jobs["x_T"] = GuidanceJob(
                InvertJob(
                    EncodeJob(image_job), steps, DEFAULT_FIXED_POINT_ITERATIONS, "quadratic", 0
                ),
                None,
            )
            jobs["relabelled"] = SampleJob(jobs["x_T"], DDIM(steps, spacing="quadratic"))
        return jobs

    def build_scene(self, model: Model, results: Results) -> Scene:
        edit_masks, original = results["marks"].output, results["original"].output
        trajectory, result = results["edit"], results["result"].output
        # Show no partial result: the edit is fast, and the drawing canvas must not shift meanwhile.
        if edit_masks is None or result is None:
            return Scene(self.label, [])
        painted_image, paint_mask, inpaint_mask = split_edit_masks(edit_masks)
        canvas = _draw_stripes(painted_image, inpaint_mask)
        timesteps = [frame.t for frame in trajectory.frames]
        has_sdedit, has_inpainting = bool(paint_mask.any()), bool(inpaint_mask.any())
        method_name = _format_method_name(has_sdedit, has_inpainting)
        cost = format_steps_and_nfe(len(timesteps) - 1, trajectory.network_call_count)
        if has_sdedit:
            cost = tr("t₀ = {t}, {cost}", t=min(self.level, model.schedule.top), cost=cost)
        heading = Heading(method_name or tr("No edit"), "ddim", cost, format_duration(trajectory))
        input_caption = tr("masked input") if has_inpainting else tr("input")
        original_tile = make_pixel_tile(original, tr("original x₀"))
        input_tile = make_pixel_tile(canvas, input_caption)
        result_tile = make_pixel_tile(result, tr("result"))
        canvas_grid = Grid(Heading(tr("Canvas")), [TileRow("", [replace(input_tile, canvas=True)])])
        label = model.guidance.label
        relabeled_grids = [_build_relabeled_grid(label, results)] if label else []
        keyframes = []
        for index, t in enumerate(timesteps):
            tiles = [make_player_tile(trajectory, index, field) for field in FRAME_FIELDS]
            if t == CLEAN_TIMESTEP:  # x̂₀ equals the result here, so show the original instead.
                tiles = [result_tile, original_tile]
            panels = [canvas_grid, Grid(heading, [TileRow("", tiles)]), *relabeled_grids]
            keyframes.append(Keyframe(format_timestep_label(model.schedule, t), panels, t))

        summary_tiles = [original_tile, input_tile, result_tile]
        equations, symbols = _get_notation(has_sdedit, has_inpainting, model)
        return Scene(
            _format_title(method_name, model),
            panel_rows=[],
            commentary=_format_commentary(has_sdedit, has_inpainting, model),
            keyframes=keyframes,
            static_rows=[
                [Grid(heading, [TileRow("", summary_tiles)]), *relabeled_grids],
                [_build_gallery(trajectory, timesteps, result_tile)],
            ],
            arrays={"canvas": canvas},
            equations=equations,
            symbols=symbols,
        )


def _draw_stripes(image: Tensor, mask: Tensor) -> Tensor:
    """Blend diagonal gray stripes into `image` where the (H, W) boolean `mask` is True."""
    height, width = mask.shape
    stripes = (torch.arange(height)[:, None] + torch.arange(width)) * 16 // width % 2
    return torch.where(mask, image.lerp(0.2 + 0.4 * stripes, 0.8), image)


def _build_gallery(trajectory: Trajectory, timesteps: list[int], result_tile: Tile) -> Grid:
    indices = select_evenly(range(len(timesteps)), GALLERY_FRAME_COUNT)
    rows = make_gallery_rows(
        trajectory, timesteps, indices, FRAME_FIELDS, "ddim", caption_last_row_only=True
    )
    last_tiles = replace(result_tile, caption=""), result_tile
    return Grid(
        Heading(),
        [
            replace(row, tiles=[*row.tiles[:-1], last_tile])
            for row, last_tile in zip(rows, last_tiles, strict=True)
        ],
    )


def _build_relabeled_grid(label: str, results: Results) -> Grid:
    tiles = [
        make_pixel_tile(results["original"].output, tr("original x₀")),
        make_output_tile(results["relabelled"], tr("inverted, resampled")),
    ]
    heading = Heading(format_label_heading(label), subtitle=tr("without a mask"), literal=True)
    return Grid(heading, [TileRow("", tiles)])


def _uses_guidance(model: Model) -> bool:
    """Return whether each ε̂ combines a conditional and an unconditional prediction."""
    return model.guidance.network_call_count > 1


def _format_method_name(has_sdedit: bool, has_inpainting: bool) -> str:
    """Return the name of the edit's methods, or "" if it changes no pixel."""
    if has_sdedit:
        return tr("SDEdit and inpainting (RePaint)") if has_inpainting else "SDEdit"
    return tr("Inpainting (RePaint)") if has_inpainting else ""


def _format_title(method_name: str, model: Model) -> str:
    if not model.guidance.label:
        return tr("Image editing: {method}", method=method_name or tr("No edit"))
    method_name = method_name or tr("Fixed-point inversion")
    if _uses_guidance(model):
        return tr("{method} with classifier-free guidance", method=method_name)
    if model.guidance.scale == 0:
        return tr("{method} with unconditional sampling", method=method_name)
    return tr("{method} with class-conditional sampling", method=method_name)


def _get_notation(
    has_sdedit: bool, has_inpainting: bool, model: Model
) -> tuple[list[Equation], str]:
    """Return the equations of the methods that ran, and the definitions of the slide's symbols."""
    equations, extra_symbols = [KNOWN_PIXEL_RESET], [tr("ε: Gaussian noise")]
    if has_sdedit:
        equations.insert(0, SDEDIT_START)
        extra_symbols += SDEDIT_SYMBOLS
    if has_inpainting:
        extra_symbols.append(RESAMPLING_DEFINITION)
    if _uses_guidance(model):
        equations.append(CLASSIFIER_FREE_GUIDANCE)
        extra_symbols += GUIDANCE_SYMBOLS
    keys = "x_0", "x_t", "x0_hat", "alpha_bar", "nfe"
    return equations, define_symbols(*keys, extra=tuple(extra_symbols))


def _format_commentary(has_sdedit: bool, has_inpainting: bool, model: Model) -> str:
    has_edit, label = has_sdedit or has_inpainting, model.guidance.label
    conditions = {
        tr("Without a mask (last image), the class can change any pixel."): label,
        tr("To change one feature and keep the rest, click Mask hair or draw a mask."): (
            label and not has_inpainting
        ),
        tr(
            "SDEdit noises the strokes to t₀ and denoises them: a higher t₀ is more realistic, and "
            "less faithful to the strokes."
        ): has_sdedit,
        tr(
            "Inpainting samples the striped region from noise, and repeats steps to blend it in."
        ): has_inpainting,
        tr("Pixels outside the edited region stay unchanged."): has_edit,
        tr("With no strokes, the edit changes nothing."): not has_edit and not label,
        tr("Select a class to control what the mask contains."): (
            model.labels and not label and has_inpainting
        ),
        tr("To change one feature by class, mask it and select a class."): (
            model.labels and not label and not has_inpainting
        ),
    }
    return join_sentences(*(sentence for sentence, applies in conditions.items() if applies))
