"""Selection of the backend that runs a UNet, and its verification against eager float32.

Every choice is made at load time, from fixed test inputs. The code that runs therefore depends on
the checkpoint, the machine and the timestep, and never on the caller's data or on earlier calls.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from ddim_demo.diffusion.noise import sample_gaussian
from ddim_demo.diffusion.parameterization import PredictionType, compute_error_gain
from ddim_demo.diffusion.schedule import Schedule
from ddim_demo.models.backends.fusion import fuse_network
from ddim_demo.models.backends.verification import (
    RELATIVE_TOLERANCES,
    Forward,
    OutputMismatchError,
    check_agreement,
)
from ddim_demo.models.device import has_fast_bfloat16, use_ieee_float32
from ddim_demo.models.unet.network import UNet

log = logging.getLogger(__name__)

# Largest RMSE in x̂₀ or ε̂ from 16-bit rounding: PSNR 32 dB, a margin over the documented 30 dB.
MAX_ROUNDING_RMSE = 2 * 10 ** (-32 / 20)
# A 16-bit network cannot distinguish noise with a smaller std from the rounding of its input.
MIN_NOISE_IN_ULPS = 2

# Failures that depend on the user's machine. Any other exception is a bug, and propagates.
BACKEND_ERRORS = (
    ImportError,  # OpenVINO is missing, or its shared libraries do not load.
    RuntimeError,  # A conversion failed, or OpenVINO or CUDA raised, e.g. torch.OutOfMemoryError.
    MemoryError,
    OSError,  # A temporary file or a converter process could not be created.
    OutputMismatchError,
)


@dataclass(frozen=True)
class Backend:
    """The functions that run one network on one runtime."""

    forward: Forward  # Has the lowest latency for a single caller.
    forward_concurrent: Forward  # Thread-safe; the output is independent of concurrent calls.
    max_concurrency: int  # Number of concurrent calls that saturates the device.
    compute_dtype: str  # "float32", "bfloat16" or "float16".
    runtime: str  # "PyTorch", "OpenVINO" or "CUDA graphs".
    float32_variant: "Backend | None" = None  # None if `compute_dtype` is "float32".


class CompiledNetwork(Protocol):
    """The interface of `OpenVinoNetwork` and `GraphedNetwork`: one network in one dtype."""

    max_concurrency: int

    def __call__(self, x: Tensor, t: int, label: int) -> Tensor: ...

    def forward_concurrent(self, x: Tensor, t: int, label: int) -> Tensor: ...


def create_eager_backend(network: UNet) -> Backend:
    """Return a backend that runs `network` in eager PyTorch, in IEEE float32."""
    forward = partial(_forward_eager, network)
    return Backend(forward, forward, max_concurrency=1, compute_dtype="float32", runtime="PyTorch")


def create_fast_backend(network: UNet, schedule: Schedule, prediction: PredictionType) -> Backend:
    """Compile `network` for its device, and verify the result.

    Args:
        network: A float32 network.
        schedule: The training schedule, which determines the timesteps that need float32.
        prediction: The quantity that `network` predicts.

    Returns:
        A CUDA graphs backend on CUDA, an OpenVINO backend on the CPU, and the eager backend on
        other devices. After one of `BACKEND_ERRORS`, the eager backend, with a logged warning.
    """
    try:
        return _compile_and_verify(network, schedule, prediction)
    except BACKEND_ERRORS as error:
        log.warning(
            "The fast path is off, so the network runs in eager float32. %s: %s",
            type(error).__name__,
            error,
        )
        return create_eager_backend(network)


def _forward_eager(network: UNet, x: Tensor, t: int, label: int) -> Tensor:
    with use_ieee_float32(x.device):
        output: Tensor = network(x, *torch.tensor([[t], [label]], device=x.device))
    return output


def _compile_and_verify(network: UNet, schedule: Schedule, prediction: PredictionType) -> Backend:
    device = network.conv_in.weight.device
    compile_networks: Callable[[UNet, Sequence[torch.dtype]], Sequence[CompiledNetwork]]
    # Imported on demand, because OpenVINO may be missing and is slow to import.
    if device.type == "cuda":
        from ddim_demo.models.backends.cuda_graphs import capture_networks

        compile_networks, runtime = capture_networks, "CUDA graphs"
        compute_dtype = torch.float16
    elif device.type == "cpu":
        from ddim_demo.models.backends.openvino_conversion import convert_networks

        compile_networks, runtime = convert_networks, "OpenVINO"
        compute_dtype = torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
    else:
        return create_eager_backend(network)

    with use_ieee_float32(device):
        fused_network = fuse_network(network, schedule.T)
    dtypes = list(dict.fromkeys([compute_dtype, torch.float32]))
    compiled_networks: Sequence[CompiledNetwork] = compile_networks(fused_network, dtypes)
    networks_by_dtype = dict(zip(dtypes, compiled_networks, strict=True))
    # An error in ε̂ is amplified most in x̂₀ at the largest timestep (157 times on the linear
    # schedule). An error in x̂₀ is amplified most in ε̂ at t = 0.
    worst_timestep = 0 if prediction == "sample" else schedule.top
    rmse_by_dtype = {
        dtype: _verify_and_measure_rmse(compiled, network, schedule, dtype, worst_timestep)
        for dtype, compiled in networks_by_dtype.items()
    }
    float32_network = networks_by_dtype[torch.float32]
    float32_backend = Backend(
        float32_network,
        float32_network.forward_concurrent,
        min(compiled.max_concurrency for compiled in compiled_networks),
        compute_dtype="float32",
        runtime=runtime,
    )
    if compute_dtype == torch.float32:
        return float32_backend

    def needs_float32(t: int) -> bool:
        alpha_bar = schedule.alpha_bar(t)
        amplified_rmse = rmse_by_dtype[compute_dtype] * compute_error_gain(prediction, alpha_bar)
        return (
            amplified_rmse > MAX_ROUNDING_RMSE
            or math.sqrt(1 - alpha_bar) < MIN_NOISE_IN_ULPS * torch.finfo(compute_dtype).eps
        )

    def dispatch_by_timestep(half: Forward, float32: Forward) -> Forward:
        return lambda x, t, label: (float32 if needs_float32(t) else half)(x, t, label)

    half_network = networks_by_dtype[compute_dtype]
    return replace(
        float32_backend,
        forward=dispatch_by_timestep(half_network, float32_network),
        forward_concurrent=dispatch_by_timestep(
            half_network.forward_concurrent, float32_network.forward_concurrent
        ),
        compute_dtype=str(compute_dtype).removeprefix("torch."),
        float32_variant=float32_backend,
    )


def _verify_and_measure_rmse(
    forward: Forward, network: UNet, schedule: Schedule, dtype: torch.dtype, timestep: int
) -> float:
    """Check `forward` against `network` on a noised gray image. Return the RMSE at `timestep`."""
    eps = sample_gaussian(network.config.shape, [0]).to(network.conv_in.weight.device)
    last_class_index = (network.config.num_class_embeds or 1) - 1
    for t, label in ((schedule.top // 4, 0), (timestep, last_class_index)):
        x_t = schedule.add_noise(torch.zeros_like(eps), eps, t)
        actual, expected = forward(x_t, t, label), _forward_eager(network, x_t, t, label)
        check_agreement(actual, expected, RELATIVE_TOLERANCES[dtype], "eager float32")
    return float((actual - expected).square().mean().sqrt())
