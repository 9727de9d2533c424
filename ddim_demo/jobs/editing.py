"""Jobs that build the masks of an image edit, and the job that runs SDEdit and inpainting."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ddim_demo.diffusion.denoiser import Denoiser
from ddim_demo.diffusion.editing import (
    DEFAULT_SDEDIT_TIMESTEP,
    EDIT_STEP_COUNT,
    iter_edit_steps,
    plan_edit,
    resize_mask,
)
from ddim_demo.diffusion.schedule import Schedule
from ddim_demo.images.strokes import Stroke, apply_strokes
from ddim_demo.jobs.base import ImageDenoiser, Job, Trajectory
from ddim_demo.jobs.inputs import TensorJob
from ddim_demo.jobs.sampling import record_sampling_trajectory

ImageHalf = Literal["none", "top", "bottom", "left", "right"]

# The SDEdit mask extends beyond the painted pixels by this fraction of the image size, so that
# the model can add adjacent detail, such as the frame around painted lenses.
DILATION_FRACTION = 5 / 64
# A pixel of a guide image counts as painted if it differs from the original by more than this,
# on the [-1, 1] scale. JPEG artifacts are smaller.
PAINT_THRESHOLD = 0.25
# Slightly above mid-gray, because a mask tensor of 0 and 1 is read on the [-1, 1] scale.
MASK_THRESHOLD = 0.1
ESTIMATED_EDIT_CALL_COUNT = sum(
    plan_edit(Schedule.linear(), DEFAULT_SDEDIT_TIMESTEP, has_inpainting=True).values()
)


class EditMasksJob(TensorJob):
    """A job whose output is a guide image and two binary masks, as from `stack_edit_masks`."""


def stack_edit_masks(guide_image: Tensor, sdedit_mask: Tensor, inpaint_mask: Tensor) -> Tensor:
    """Pack the inputs of an edit into one tensor, because a job has a single output.

    Args:
        guide_image: The original with the strokes painted on it, of shape (1, C, H, W).
        sdedit_mask: The pixels that SDEdit may change. Boolean, broadcastable to (H, W).
        inpaint_mask: The pixels to generate from noise. Boolean, broadcastable to (H, W).

    Returns:
        A tensor of shape (3, C, H, W), in which the masks have the values 0 and 1.
    """
    masks = (mask.to(guide_image).expand_as(guide_image) for mask in (sdedit_mask, inpaint_mask))
    return torch.cat([guide_image, *masks])


def split_edit_masks(stacked: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Invert `stack_edit_masks`: return the guide image, SDEdit mask and inpainting mask."""
    return stacked[:1], stacked[1, 0] > 0, stacked[2, 0] > 0


@dataclass(frozen=True)
class HalfMaskJob(EditMasksJob):
    """Select one half of `image` for inpainting."""

    image: Job
    half: ImageHalf

    def compute_tensor(self, model: Denoiser, *inputs: Tensor) -> Tensor:
        (x_0,) = inputs
        height, width = x_0.shape[-2:]
        is_top = (torch.arange(height) < height // 2)[:, None]
        is_left = torch.arange(width) < width // 2
        masks = {"top": is_top, "bottom": ~is_top, "left": is_left, "right": ~is_left}
        return stack_edit_masks(x_0, torch.tensor(False), masks[self.half])


@dataclass(frozen=True)
class PaintJob(EditMasksJob):
    """Build the edit masks from an optional guide image, an optional mask, and brush strokes.

    Attributes:
        image: The original image.
        strokes: Brush strokes, which are applied last.
        guide_image: A painted copy of `image`.
        mask: With `guide_image`, the SDEdit region, which defaults to the changed pixels. Without
            it, the region to inpaint.
    """

    image: Job
    strokes: tuple[Stroke, ...]
    guide_image: Job | None = None
    mask: Job | None = None

    def compute_tensor(self, model: Denoiser, *inputs: Tensor) -> Tensor:
        x_0, *optional_inputs = inputs
        sdedit_mask = inpaint_mask = torch.zeros(x_0.shape[-2:], dtype=torch.bool)
        mask = optional_inputs[-1].mean((0, 1)) > MASK_THRESHOLD if self.mask else None
        if self.guide_image:
            guide_image = optional_inputs[0]
            is_changed = (guide_image - x_0).abs().amax((0, 1)) > PAINT_THRESHOLD
            sdedit_mask = _dilate_mask(is_changed) if mask is None else mask
            x_0 = torch.where(sdedit_mask, guide_image, x_0)
        elif mask is not None:
            inpaint_mask = mask
        painted_image, color_stroke_mask, inpaint_stroke_mask = apply_strokes(x_0, self.strokes)
        inpaint_mask = (inpaint_mask & ~color_stroke_mask) | inpaint_stroke_mask
        sdedit_mask = (sdedit_mask | _dilate_mask(color_stroke_mask)) & ~inpaint_mask
        return stack_edit_masks(painted_image, sdedit_mask, inpaint_mask)


def _dilate_mask(mask: Tensor) -> Tensor:
    """Dilate a boolean (H, W) mask with a disk-shaped kernel."""
    radius = max(round(DILATION_FRACTION * min(mask.shape)), 1)
    squared_offsets = torch.arange(-radius, radius + 1.0).square()
    kernel = (squared_offsets + squared_offsets[:, None] <= radius**2).float()
    return F.conv2d(mask.float()[None], kernel[None, None], padding=radius)[0] > 0.5


@dataclass(frozen=True)
class EditJob(Job):
    """Run SDEdit from `sdedit_timestep`, and inpainting, in the regions that `masks` selects.

    Every step is recorded as a frame, because the timesteps depend on the masks and are not known
    in advance.
    """

    masks: EditMasksJob
    sdedit_timestep: int
    seed: int

    def estimate_network_calls(self) -> int:
        return ESTIMATED_EDIT_CALL_COUNT

    def estimate_frame_count(self) -> int:
        return EDIT_STEP_COUNT + 1

    def run(self, model: ImageDenoiser, *inputs: Tensor) -> Iterator[Trajectory]:
        guide_image, *pixel_masks = split_edit_masks(inputs[0].to(model.device))
        x_0 = model.encode(guide_image)
        sdedit_mask, inpaint_mask = (resize_mask(mask, x_0) for mask in pixel_masks)
        steps = iter_edit_steps(
            model, x_0, sdedit_mask, inpaint_mask, self.sdedit_timestep, self.seed
        )
        return record_sampling_trajectory(steps, recorded_timesteps=range(model.schedule.T))


@dataclass(frozen=True)
class CompositeJob(TensorJob):
    """Decode the result of `edit`, and restore the pixels outside its masks.

    An autoencoder changes every pixel, including those whose latents the edit kept.
    """

    edit: EditJob

    def list_dependencies(self) -> tuple[Job, ...]:
        return self.edit.masks, self.edit

    def compute_tensor(self, model: ImageDenoiser, *inputs: Tensor) -> Tensor:
        guide_image, sdedit_mask, inpaint_mask = split_edit_masks(inputs[0])
        (edited_image,) = model.decode_cached(inputs[1:])
        return torch.where(sdedit_mask | inpaint_mask, edited_image, guide_image)
