"""The peers: diffusers' UNet, unmodified and with the common optimizations."""

import copy
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from torch import Tensor

from ddim_demo.models.device import has_fast_bfloat16

Forward = Callable[[Tensor, Tensor], Tensor]


class PeerNetwork(torch.nn.Module):
    def __init__(self, unet: diffusers.UNet2DModel) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        """The default model also takes the mirrored image, and the null class."""
        config = self.unet.config
        x = torch.cat([x, x.flip(3)], 1) if config.in_channels == 6 else x
        label = config.num_class_embeds and torch.tensor([config.num_class_embeds - 1])
        return self.unet(x, t, label, return_dict=False)[0]


def _compile_with_openvino(
    network: PeerNetwork, example: tuple[Tensor, Tensor], performance_hint: str
) -> Any:
    """OpenVINO computes in bfloat16 if the CPU supports it."""
    # This import disables OpenVINO's telemetry.
    from ddim_demo.models.backends.openvino_runtime import ov

    program = torch.export.export(network, example)
    graph = ov.convert_model(program, input=[x.shape for x in example], share_weights=False)
    return ov.compile_model(graph, "CPU", {"PERFORMANCE_HINT": performance_hint})


def compile_openvino(network: PeerNetwork, example: tuple[Tensor, Tensor]) -> Forward:
    request = _compile_with_openvino(network, example, "LATENCY").create_infer_request()
    return lambda x, t: torch.from_numpy(request.infer([x.numpy(), t.numpy()])[0])


def compile_openvino_batched(network: PeerNetwork, example: tuple[Tensor, Tensor]) -> Forward:
    """Return a network that runs batches of the example's size concurrently."""
    compiled = _compile_with_openvino(network, example, "THROUGHPUT")
    get_request = cache(lambda index: compiled.create_infer_request())

    def forward(x: Tensor, t: Tensor) -> Tensor:
        batches = x.split(len(example[0]))
        requests = [get_request(index) for index in range(len(batches))]
        for request, batch in zip(requests, batches, strict=True):
            request.start_async([batch.numpy(), t.numpy()])
        for request in requests:
            request.wait()
        return torch.from_numpy(
            np.concatenate([request.get_output_tensor().data for request in requests])
        )

    return forward


def compile_onnx_runtime(network: PeerNetwork, example: tuple[Tensor, Tensor]) -> Forward:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    with warnings.catch_warnings(action="ignore"):
        exported = torch.onnx.export(
            network, example, input_names=["x", "t"], dynamo=True, verbose=False
        )
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # Spinning slows other peers.
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)
    return lambda x, t: torch.from_numpy(session.run(None, {"x": x.numpy(), "t": t.numpy()})[0])


def compile_torch(network: PeerNetwork, example: tuple[Tensor, Tensor]) -> Forward:
    device = example[0].device
    half_dtype = torch.float16 if device.type == "cuda" else torch.bfloat16
    dtype = half_dtype if has_fast_bfloat16(device) else torch.float32
    network = copy.deepcopy(network).to(dtype=dtype, memory_format=torch.channels_last)
    options = {"freezing": True, "triton.cudagraphs": device.type == "cuda"}
    compiled = torch.compile(network, dynamic=False, options=options)
    return lambda x, t: compiled(x.to(dtype), t).float()


CPU_PEERS = {"OpenVINO": compile_openvino}
if find_spec("onnxruntime"):  # It has no wheel for Python 3.15.
    CPU_PEERS["ONNX Runtime"] = compile_onnx_runtime
COMPILED_PEERS = {"torch.compile": compile_torch}


@torch.no_grad()
def run_sampling_loop(forward: Forward, scheduler: Any, x: Tensor, steps: int) -> Tensor:
    """Run the sampling loop of diffusers' pipeline with `forward` as the network."""
    scheduler.set_timesteps(steps)
    for t, t_on_device in zip(scheduler.timesteps, scheduler.timesteps.to(x.device), strict=True):
        x = scheduler.step(forward(x, t_on_device[None]), t, x).prev_sample
    return x


def load_pipeline(directory: Path, device: torch.device) -> diffusers.DDIMPipeline:
    def find_part(name: str) -> Path:
        return directory / name if (directory / name).is_dir() else directory

    unet = diffusers.UNet2DModel.from_pretrained(find_part("unet"), low_cpu_mem_usage=False)
    sampling = {"clip_sample": False, "timestep_spacing": "trailing"}  # Matches dd.DDIM.
    scheduler = diffusers.DDIMScheduler.from_pretrained(find_part("scheduler"), **sampling)
    pipeline = diffusers.DDIMPipeline(unet, scheduler).to(device)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
