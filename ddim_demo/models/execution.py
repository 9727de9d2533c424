"""The rule that selects a model's execution mode: its compute dtype and its concurrency."""

from ddim_demo.models.base import Model
from ddim_demo.models.device import MIN_CONCURRENT_BATCH_SIZE, SMALL_NETWORK_GFLOP


def select_execution_mode(
    model: Model,
    *,
    needs_float32: bool = False,
    has_concurrent_runs: bool = False,
    is_remote_client: bool = False,
    batch_size: int = 1,
) -> Model:
    """Return the variant of `model` that suits a workload.

    The mode changes floating-point rounding, so it depends on the request alone and never on
    server load. A mode that `model` already has is kept, so each layer passes only what it knows.

    Args:
        model: A model in any mode.
        needs_float32: Whether the workload amplifies rounding errors, as inversion does.
        has_concurrent_runs: Whether the workload consists of many single-image runs.
        is_remote_client: Whether the request comes from another machine. Remote clients tend to
            be concurrent, and a small network has more throughput with one core per image.
        batch_size: Number of images in one network call.
    """
    if needs_float32:
        model = model.in_float32
    is_small = model.execution.estimated_gflop <= SMALL_NETWORK_GFLOP
    is_concurrent = (
        has_concurrent_runs
        or (is_remote_client and is_small)
        or batch_size >= MIN_CONCURRENT_BATCH_SIZE
    )
    return model.shared if is_concurrent else model
