"""The scene that compares samplers run from the same x_T."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ddim_demo.diffusion.schedule import Schedule
from ddim_demo.figures.formatting import (
    format_duration,
    format_steps_and_nfe,
    format_timestep_label,
)
from ddim_demo.figures.frame_selection import (
    find_nearest_timestep,
    select_evenly,
    select_keyframe_timesteps,
)
from ddim_demo.figures.scene import Grid, Heading, Keyframe, Scene, TileRow
from ddim_demo.figures.tiles import FrameField, make_gallery_rows, make_player_tile
from ddim_demo.jobs.base import Trajectory


@dataclass(frozen=True)
class SamplerColumn:
    """One sampler's trajectory and heading in a comparison."""

    title: str
    color: str
    timesteps: list[int]  # Descending timesteps of all frames, including those not yet computed.
    trajectory: Trajectory
    step_count: int

    @cached_property
    def heading(self) -> Heading:
        subtitle = format_steps_and_nfe(self.step_count, self.trajectory.network_call_count)
        timing = format_duration(self.trajectory)
        return Heading(self.title, self.color, subtitle, timing, literal=True)


def build_comparison_scene(
    title: str,
    columns: Sequence[SamplerColumn],
    schedule: Schedule,
    frame_count: int,
    show_eps: bool,
) -> Scene:
    """Build a scene with one player for all samplers, and a gallery of frames for each.

    Args:
        title: The scene's title.
        columns: The samplers, from left to right.
        schedule: Provides ᾱ for the keyframe labels.
        frame_count: The maximum number of frames in each gallery.
        show_eps: Whether to show ε̂ in addition to x_t and x̂₀.
    """
    timestep_lists = [column.timesteps for column in columns]
    gallery_timesteps = _select_gallery_timesteps(timestep_lists, frame_count)
    fields: list[FrameField] = ["x_t", "x0_hat", "eps"] if show_eps else ["x_t", "x0_hat"]

    def make_player_grid(column: SamplerColumn, t: int) -> Grid:
        index = find_nearest_timestep(column.timesteps, t)
        tiles = [make_player_tile(column.trajectory, index, field) for field in fields]
        return Grid(column.heading, [TileRow("", tiles)])

    def make_keyframe(t: int) -> Keyframe:
        panels = [make_player_grid(column, t) for column in columns]
        return Keyframe(format_timestep_label(schedule, t), panels, t)

    def make_gallery(column: SamplerColumn, is_standalone: bool) -> Grid:
        indices = _find_gallery_frames(column.timesteps, gallery_timesteps)
        rows = make_gallery_rows(
            column.trajectory, column.timesteps, indices, fields, column.color, is_standalone
        )
        if is_standalone:
            return Grid(column.heading, rows)
        return Grid(Heading(color=column.color), rows, name=column.title)

    stacked_rows = [[make_gallery(column, is_standalone=True)] for column in columns]
    panel_rows = stacked_rows
    if len(columns) <= 2:
        panel_rows = [[make_gallery(column, is_standalone=False) for column in columns]]
    return Scene(
        title,
        keyframes=[make_keyframe(t) for t in select_keyframe_timesteps(*timestep_lists)],
        panel_rows=panel_rows,
        static_rows=stacked_rows,
    )


def _find_gallery_frames(timesteps: list[int], gallery_timesteps: list[int]) -> list[int | None]:
    """Return each column's nearest frame, or None if that frame is nearer to another column."""
    indices = [find_nearest_timestep(timesteps, t) for t in gallery_timesteps]
    columns_by_index = {
        index: min(
            (column for column, other_index in enumerate(indices) if other_index == index),
            key=lambda column: abs(gallery_timesteps[column] - timesteps[index]),
        )
        for index in indices
    }
    return [
        index if columns_by_index[index] == column else None for column, index in enumerate(indices)
    ]


def _select_gallery_timesteps(timestep_lists: list[list[int]], count: int) -> list[int]:
    """Select from the timesteps common to all lists if they suffice, else from the shortest."""
    shortest, longest = min(timestep_lists, key=len), max(timestep_lists, key=len)
    if 2 * len(shortest) <= count:  # The shortest trajectory then leaves some columns empty.
        return select_evenly(longest, count)
    common = [t for t in shortest if all(t in timesteps for timesteps in timestep_lists)]
    has_enough_common = len(common) >= count and common[0] == shortest[0]
    return select_evenly(common if has_enough_common else shortest, count)
