"""Selection of the frames of a trajectory that a figure shows."""

from bisect import bisect_left
from collections.abc import Sequence
from operator import neg

from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP
from ddim_demo.jobs.sampling import subsample_timesteps

MAX_KEYFRAMES_PER_TRAJECTORY = 50  # Excluding the final frame.


def find_nearest_timestep(timesteps: Sequence[int], t: int) -> int:
    """Return the index of the element of the descending `timesteps` that is nearest to `t`.

    `CLEAN_TIMESTEP` and a noisy timestep are matched only if there is no other candidate.
    """

    def compute_distance(index: int) -> tuple[bool, int]:
        candidate = timesteps[index]
        return (candidate == CLEAN_TIMESTEP) != (t == CLEAN_TIMESTEP), abs(candidate - t)

    insertion_index = bisect_left(timesteps, -t, key=neg)
    neighbors = range(max(insertion_index - 1, 0), min(insertion_index + 1, len(timesteps)))
    return min(neighbors, key=compute_distance)


def select_keyframe_timesteps(*timestep_lists: list[int]) -> list[int]:
    """Return the descending timesteps of a player that shows one trajectory for each list."""
    keyframe_timesteps = set()
    for *noisy_timesteps, final_timestep in timestep_lists:
        subsampled = subsample_timesteps(noisy_timesteps, MAX_KEYFRAMES_PER_TRAJECTORY)
        keyframe_timesteps.update([*subsampled, final_timestep])
    return sorted(keyframe_timesteps, reverse=True)


def select_evenly(timesteps: Sequence[int], count: int) -> list[int]:
    """Return at most `count` timesteps at evenly spaced indices, from the first to the last."""
    count = min(count, len(timesteps))
    return [timesteps[round(i * (len(timesteps) - 1) / max(count - 1, 1))] for i in range(count)]
