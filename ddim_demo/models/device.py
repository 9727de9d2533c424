"""Device selection, locking, synchronization and float32 precision settings."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Literal

import torch

from ddim_demo.utils.errors import UserError
from ddim_demo.utils.fork_safety import make_fork_safe_lock, register_after_fork

log = logging.getLogger(__name__)

Precision = Literal["auto", "float32"]

# Concurrent use of MPS by two threads aborts the process (pytorch issue 197805).
SINGLE_THREADED_DEVICE_TYPES = {"mps"}
# From this batch size on, one core per image is faster than all cores on each image in sequence.
MIN_CONCURRENT_BATCH_SIZE = 4
# A network call of up to this cost takes only a few milliseconds on one core.
SMALL_NETWORK_GFLOP = 4
# A typical laptop's throughput. It converts a measured time to an estimated cost.
ASSUMED_GFLOPS = 100

_device_lock = threading.RLock()
_precision_lock = make_fork_safe_lock()  # torch's precision flags are process-wide.
# A forked child would deadlock waiting for the threads of its parent's intra-op pool.
register_after_fork(lambda: torch.set_num_threads(1))


def select_device(requested_device: str | torch.device | None = None) -> torch.device:
    """Return a device on which torch can run a kernel.

    Args:
        requested_device: None selects the first available of CUDA, MPS and CPU, and falls back to
            the CPU with a warning if that device fails.

    Raises:
        UserError: If `requested_device` is unavailable or cannot run a kernel.
    """
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    available_types = [name for name, is_available in availability.items() if is_available]
    device_name = requested_device or available_types[0]
    if str(device_name).partition(":")[0] not in available_types:
        raise UserError(
            f"device must be available on this machine, got {str(device_name)!r}. "
            f"Available devices: {', '.join(available_types)}."
        )
    try:
        device = torch.device(device_name)
        # A GPU can be available although this build of torch has no kernels for it.
        with lock_device(device):
            torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        message = f"torch {torch.__version__} cannot run on device {str(device_name)!r}: {cause}"
        if requested_device:
            raise UserError(message) from error
        log.warning("Falling back to the CPU, because %s", message)
        return torch.device("cpu")
    return device


def lock_device(device: torch.device) -> AbstractContextManager[object]:
    """Return the lock to hold while using `device`. It is a no-op for a thread-safe device."""
    return _device_lock if device.type in SINGLE_THREADED_DEVICE_TYPES else nullcontext()


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def use_ieee_float32(device: torch.device) -> Iterator[None]:
    """Disable autocast and reduced-precision float32 on `device`, for one thread at a time.

    torch may round float32 operands to TF32 or bfloat16. It does so by default in CUDA
    convolutions, and elsewhere if the calling program has enabled it.
    """
    with _precision_lock, torch.autocast(device.type, enabled=False), ExitStack() as cleanup:
        for flag in _get_precision_flags(device):
            if flag.fp32_precision not in ("ieee", "none"):
                cleanup.callback(_restore_precision, flag, flag.fp32_precision)
                flag.fp32_precision = "ieee"
        yield


def _get_precision_flags(device: torch.device) -> tuple[Any, ...]:
    backends: Any = torch.backends
    if device.type == "cuda":
        return backends.cuda.matmul, backends.cudnn.conv
    return backends.mkldnn.matmul, backends.mkldnn.conv


def _restore_precision(flag: Any, precision: str) -> None:
    # "none" inherits the global setting, which may be where `precision` came from.
    flag.fp32_precision = "none"
    if flag.fp32_precision != precision:
        flag.fp32_precision = precision


def synchronize_device(device: torch.device) -> None:
    """Wait for the kernels queued on `device`. GPUs run asynchronously, so timing requires it."""
    if device.type == "cuda":
        # Only the current stream, because another thread may be capturing a CUDA graph.
        torch.cuda.current_stream(device).synchronize()
    elif device.type == "mps":
        torch.mps.synchronize()


def measure_gflop[T](function: Callable[[], T], device: torch.device) -> tuple[T, float]:
    """Call `function`, and return its result and the cost that its run time implies."""
    with lock_device(device):
        synchronize_device(device)
        start_time = time.perf_counter()
        result = function()
        synchronize_device(device)
    return result, (time.perf_counter() - start_time) * ASSUMED_GFLOPS
