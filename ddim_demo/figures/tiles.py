"""Construction of tiles from a trajectory, which may be unfinished."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from torch import Tensor

from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP
from ddim_demo.figures.formatting import format_timestep
from ddim_demo.figures.heatmap import to_heatmap
from ddim_demo.figures.scene import Tile, TileRow
from ddim_demo.jobs.base import Trajectory
from ddim_demo.utils.i18n import tr

FrameField = Literal["x_t", "x0_hat", "eps"]  # The tensor attributes of `Frame`.
SYMBOLS: dict[FrameField, str] = {"x_t": "x_t", "x0_hat": "x̂₀", "eps": "ε̂"}
FINAL_FRAME_CAPTIONS: dict[FrameField, str] = {"x_t": "x₀", "x0_hat": "x̂₀ = x₀", "eps": "ε̂"}
EPS_PLACEHOLDER = tr("undefined at x₀")
SKIPPED_TILE = Tile(None, placeholder=tr("skipped"))
ERROR_SCALE = 0.25  # The maximum of the error maps' color bar.


def make_player_tile(trajectory: Trajectory, index: int, field: FrameField) -> Tile:
    """Return a tile for frame `index`, or for the latest frame if it is not yet computed."""
    if not trajectory.frames:
        return Tile(None, SYMBOLS[field])
    frame = trajectory.frames[min(index, len(trajectory.frames) - 1)]
    image = getattr(frame, field)
    if frame.t == CLEAN_TIMESTEP:
        placeholder = EPS_PLACEHOLDER if field == "eps" else ""
        return Tile(image, FINAL_FRAME_CAPTIONS[field], placeholder=placeholder)
    caption = tr("{symbol} at t = {t}", symbol=SYMBOLS[field], t=frame.t)
    return Tile(image, caption, noisy=field != "x0_hat")


def make_gallery_rows(
    trajectory: Trajectory,
    timesteps: Sequence[int],
    indices: Sequence[int | None],
    fields: Sequence[FrameField],
    color: str,
    caption_last_row_only: bool,
) -> list[TileRow]:
    """Return one row of tiles for each of `fields`.

    Args:
        trajectory: The frames computed so far. Tiles of the other frames are empty.
        timesteps: The timesteps of all frames, including those not yet computed.
        indices: The frames to show, as indices into `timesteps`. None is a skipped timestep.
        fields: The frame attribute that each row shows.
        color: The color of the row labels.
        caption_last_row_only: Whether to caption only the last row, which saves space on a slide.
    """
    rows = []
    for field in fields:
        tiles = [
            SKIPPED_TILE
            if index is None
            else _make_gallery_tile(trajectory, index, timesteps[index], field)
            for index in indices
        ]
        if caption_last_row_only and field != fields[-1]:
            tiles = [replace(tile, caption="") for tile in tiles]
        rows.append(TileRow(SYMBOLS[field], tiles, color))
    return rows


def _make_gallery_tile(trajectory: Trajectory, index: int, t: int, field: FrameField) -> Tile:
    image = getattr(trajectory.frames[index], field) if index < len(trajectory.frames) else None
    placeholder = EPS_PLACEHOLDER if field == "eps" and t == CLEAN_TIMESTEP else ""
    return Tile(image, format_timestep(t), placeholder=placeholder, position=t)


def make_start_tile(trajectory: Trajectory, caption: str) -> Tile:
    """Return a tile with x_t of the first frame."""
    return Tile(trajectory.frames[0].x_t if trajectory.frames else None, caption)


def make_output_tile(trajectory: Trajectory, caption: str = "", batch_index: int = 0) -> Tile:
    """Return a tile with one element of the output batch, or of the latest x̂₀ if unfinished."""
    if trajectory.output is None and trajectory.frames:
        return Tile(trajectory.frames[-1].x0_hat, caption, batch_index, is_preview=True)
    return Tile(trajectory.output, caption, batch_index)


def make_pixel_tile(image: Tensor | None, caption: str = "", batch_index: int = 0) -> Tile:
    """Return a tile of pixels, such as an input image. Other tiles hold a model's states."""
    return Tile(image, caption, batch_index, is_decoded=True)


def make_error_tile(errors: Tensor | None, caption: str) -> Tile:
    """Return a heatmap of `errors`, of shape (N, 1, H, W), that saturates at `ERROR_SCALE`."""
    return make_pixel_tile(None if errors is None else to_heatmap(errors / ERROR_SCALE), caption)
