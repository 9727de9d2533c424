"""Helpers for several ranks under torchrun. They also work in a single process."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ddim_demo.utils.errors import UserError


@contextmanager
def init_distributed(
    device: torch.device, timeout: timedelta | None = None
) -> Iterator[torch.device]:
    """Initialize the process group under torchrun, and yield this rank's device.

    `timeout` limits each collective operation. None selects torch's default.
    """
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
    try:
        yield device
    finally:
        dist.destroy_process_group()


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def run_on_rank_zero_and_broadcast[Result](function: Callable[[], Result]) -> Result:
    """Call `function` on rank 0 and return its result on every rank.

    Use it for decisions that depend on the clock or the file system, which can differ by rank.
    A `UserError` or an `OSError` is raised on every rank, which would otherwise report a lost
    connection.
    """
    buffer: list[Any] = [None, None]  # The result and the error.
    if get_rank() == 0:
        try:
            buffer[0] = function()
        except (UserError, OSError) as error:
            buffer[1] = error
    if dist.is_initialized():
        dist.broadcast_object_list(buffer)
    if buffer[1]:
        raise buffer[1]
    result: Result = buffer[0]
    return result
