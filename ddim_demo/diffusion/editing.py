"""Masked image editing: SDEdit (Meng et al. 2022) and RePaint inpainting (Lugmayr et al. 2022)."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ddim_demo.diffusion.denoiser import Denoiser, predict_eps_and_x0, to_image_batch
from ddim_demo.diffusion.noise import MAX_SEED, make_step_noise
from ddim_demo.diffusion.sampling import Step, final
from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP, Schedule
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.validation import check_integer

EDIT_STEP_COUNT = 16
DEFAULT_SDEDIT_TIMESTEP = 400  # For T = 1000.
# The inpainted region starts independent of the known region, which would leave a visible seam.
# RePaint's resampling prevents that: x̂₀ is noised and denoised again RESAMPLE_COUNT times per step,
# in the range of ᾱ that determines shapes and colors.
RESAMPLE_COUNT = 5
RESAMPLE_ALPHA_BAR_RANGE = 0.0015, 0.66


def edit(
    model: Denoiser,
    x_0: Tensor,
    mask: Tensor,
    paint: Tensor | None = None,
    seed: int = 0,
    level: int | None = None,
) -> Tensor:
    """Regenerate the masked pixels of `x_0`, with SDEdit if `paint` is given or else RePaint.

    Args:
        model: Noise predictor.
        x_0: Images of shape (N, C, H, W) in [−1, 1], or their latents.
        mask: Boolean mask of shape (H, W) that is True at the pixels to regenerate. For a latent
            model, it has the size of either the image or the latent.
        paint: SDEdit's guide, encoded like `x_0`, with a batch size of 1 or N. If None, the
            masked pixels start from noise.
        seed: Noise seed of the first image. Image i uses `seed + i`.
        level: SDEdit's start timestep t₀, to which `paint` is noised. Defaults to 0.4 · T.

    Returns:
        A batch with the shape of `x_0`, equal to it outside `mask`.

    Raises:
        UserError: If an argument is invalid, or `level` is given without `paint`.
    """
    x_0, schedule = to_image_batch(model, x_0), model.schedule
    image_shape = getattr(model, "image_shape", model.shape)
    mask = resize_mask(_validate_mask(mask, x_0, image_shape), x_0)
    if paint is None and level is not None:
        raise UserError(
            f"level={level} requires paint, but paint is None. To generate a variation of x_0, "
            "pass paint=x_0."
        )
    sdedit_timestep = DEFAULT_SDEDIT_TIMESTEP * schedule.T // 1000 if level is None else level
    check_integer("level", sdedit_timestep, 0, schedule.T - 1)
    check_integer("seed", seed, 0, MAX_SEED)

    empty_mask = torch.zeros_like(mask)
    if paint is None:
        return final(iter_edit_steps(model, x_0, empty_mask, mask, sdedit_timestep, seed))
    paint = to_image_batch(model, paint, "paint")
    if len(paint) not in (1, len(x_0)):
        raise UserError(f"len(paint) must be 1 or len(x_0) = {len(x_0)}, got {len(paint)}.")
    guide = torch.where(mask, paint, x_0)
    return final(iter_edit_steps(model, guide, mask, empty_mask, sdedit_timestep, seed))


def _validate_mask(mask: object, x_0: Tensor, image_shape: tuple[int, ...]) -> Tensor:
    """Return `mask` as a boolean tensor of shape (H, W) on the device of `x_0`."""
    if not isinstance(mask, Tensor | np.ndarray):
        raise UserError(f"mask must be a boolean tensor, got {type(mask).__name__}.")
    mask = torch.as_tensor(mask, device=x_0.device)
    if mask.dtype != torch.bool or mask.shape not in (x_0.shape[-2:], image_shape[-2:]):
        raise UserError(
            f"mask must have dtype torch.bool and shape {image_shape[-2:]}, "
            f"got {mask.dtype} and {tuple(mask.shape)}."
        )
    return mask


def resize_mask(mask: Tensor, x: Tensor) -> Tensor:
    """Resize a boolean (H, W) mask to the grid of `x`. A cell is True if any of its pixels is."""
    return F.adaptive_max_pool2d(mask.cpu()[None].float(), x.shape[-2:])[0].bool().to(x.device)


def plan_edit(schedule: Schedule, sdedit_timestep: int, has_inpainting: bool) -> dict[int, int]:
    """Select the timesteps of an edit.

    Args:
        schedule: The model's noise schedule.
        sdedit_timestep: SDEdit's start timestep t₀, which is always included.
        has_inpainting: Whether any pixel is inpainted. If not, the edit starts at t₀.

    Returns:
        The number of network evaluations at each timestep, in decreasing order of timestep.
    """
    timesteps = {sdedit_timestep, *schedule.levels(min(EDIT_STEP_COUNT, schedule.T), "quadratic")}
    descending_timesteps = sorted(timesteps, reverse=True)
    if not has_inpainting:
        return {t: 1 for t in descending_timesteps if t <= sdedit_timestep}
    min_alpha_bar, max_alpha_bar = RESAMPLE_ALPHA_BAR_RANGE
    return {
        t: 1 + RESAMPLE_COUNT if min_alpha_bar <= schedule.alpha_bar(t) <= max_alpha_bar else 1
        for t in descending_timesteps
    }


def iter_edit_steps(
    model: Denoiser,
    x_0: Tensor,
    sdedit_mask: Tensor,
    inpaint_mask: Tensor,
    sdedit_timestep: int,
    seed: int,
) -> Iterator[Step]:
    """Run DDIM at η = 0, and reset the known pixels to the noised `x_0` after each step.

    Args:
        model: Noise predictor.
        x_0: Images of shape (N, C, H, W), with SDEdit's guide already composited.
        sdedit_mask: Boolean (H, W) mask of the pixels that are known while t >= `sdedit_timestep`.
        inpaint_mask: Boolean (H, W) mask of the pixels that are never known. Pixels in neither
            mask are always known.
        sdedit_timestep: SDEdit's start timestep t₀.
        seed: Noise seed of the first image. Image i uses `seed + i`.

    Yields:
        Each step. The last `x_next` is the edited batch.
    """
    schedule, draw_noise = model.schedule, make_step_noise(x_0, range(seed, seed + len(x_0)))
    sdedit_timestep = min(sdedit_timestep, schedule.top) if sdedit_mask.any() else 0
    evaluation_counts = plan_edit(schedule, sdedit_timestep, bool(inpaint_mask.any()))

    def apply_known_region(x: Tensor, noise: Tensor, t: int) -> Tensor:
        is_generated = inpaint_mask | (sdedit_mask & (t < sdedit_timestep))
        return torch.where(is_generated, x, schedule.add_noise(x_0, noise, t))

    noise = draw_noise()
    x_t = apply_known_region(noise, noise, max(evaluation_counts))
    for t, s in pairwise([*evaluation_counts, CLEAN_TIMESTEP]):
        eps, x0_hat = predict_eps_and_x0(model, x_t, t)
        for _ in range(evaluation_counts[t] - 1):
            noise = draw_noise()
            resampled = torch.where(inpaint_mask, schedule.add_noise(x0_hat, noise, t), x_t)
            x_t = apply_known_region(resampled, noise, t)
            eps, x0_hat = predict_eps_and_x0(model, x_t, t)
        x_s = apply_known_region(schedule.add_noise(x0_hat, eps, s), noise, s)
        yield Step(t, s, x_t, eps, x0_hat, x_s)
        x_t = x_s
