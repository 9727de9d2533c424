"""The CPU backend, which runs a converted UNet with OpenVINO."""

import ctypes
import sys
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from ddim_demo.models.device import MIN_CONCURRENT_BATCH_SIZE
from ddim_demo.utils.fork_safety import make_fork_safe_lock, register_after_fork

# OpenVINO sends telemetry to Intel through this package, starting on import. If the package
# cannot be imported, OpenVINO uses a built-in no-op stub.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402

__all__ = ["OpenVinoNetwork", "ov"]

# The first buffer view initializes OpenVINO's NumPy bindings, which deadlocks if two threads do it.
_ = ov.Tensor(ov.Type.f32, [1]).data


class OpenVinoNetwork:
    """A UNet compiled for batch size 1, so memory and compile time do not depend on the batch.

    The latency mode runs each image on all cores, and the throughput mode on one core. Reductions
    are split by core count, so the two modes round differently.

    Args:
        xml: The graph's topology, in OpenVINO's IR format.
        weights: The contents of the IR's .bin file.
        options: Additional properties for `compile_model`.
    """

    def __init__(self, xml: bytes, weights: bytes, options: dict[str, str]) -> None:
        self._graph, self._options = ov.Core().read_model(xml, weights), options
        self._is_forked = False
        self._lock = make_fork_safe_lock()
        _live_networks.add(self)
        latency_model = self._compile_graph({"PERFORMANCE_HINT": "LATENCY"})
        self._latency_request = _InferRequest(latency_model)
        self._core_count: int = latency_model.get_property("INFERENCE_NUM_THREADS")
        # The extra caller keeps every core busy while a sampler computes its update.
        self.max_concurrency = self._core_count + 1
        self._throughput_model: Any = None  # Compiled on first use.
        self._idle_requests: list[_InferRequest] = []

    def _compile_graph(self, threading_options: dict[str, Any]) -> Any:
        # In ACCURACY mode, each layer keeps the dtype that it was exported with.
        properties = {"EXECUTION_MODE_HINT": "ACCURACY"} | threading_options | self._options
        return ov.Core().compile_model(self._graph, "CPU", properties)

    def __call__(self, x: Tensor, t: int, label: int) -> Tensor:
        """Run `x` (N, C, H, W) in the mode that is faster for its batch size."""
        if len(x) >= MIN_CONCURRENT_BATCH_SIZE and not self._is_forked:
            return self.forward_concurrent(x, t, label)
        outputs, request = np.empty(x.shape, np.float32), self._latency_request
        with self._lock:
            for image, output in zip(x.numpy(), outputs, strict=True):
                request.set_inputs(image, t, label).infer(share_outputs=True)
                output[:] = request.output
        return torch.from_numpy(outputs)

    def forward_concurrent(self, x: Tensor, t: int, label: int) -> Tensor:
        """Run `x` (N, C, H, W) with one core per image, through a queue that all threads share."""
        if self._is_forked:
            return self(x, t, label)
        requests = [self._acquire_request() for _ in x.numpy()]
        for image, request in zip(x.numpy(), requests, strict=True):
            request.set_inputs(image, t, label).start_async()
        outputs = np.concatenate([request.wait_for_output() for request in requests])
        self._idle_requests += requests
        return torch.from_numpy(outputs)

    def _acquire_request(self) -> "_InferRequest":
        with self._lock:
            if self._throughput_model is None:
                options = dict.fromkeys(("NUM_STREAMS", "INFERENCE_NUM_THREADS"), self._core_count)
                options["ENABLE_CPU_PINNING"] = False
                self._throughput_model = self._compile_graph(options)
            if self._idle_requests:
                return self._idle_requests.pop()
            return _InferRequest(self._throughput_model)

    def mark_forked(self) -> None:
        """Disable the throughput mode in a forked child, and prevent deallocation.

        The child has none of the queue's threads, so using or freeing the queue would deadlock.
        """
        self._is_forked = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


class _InferRequest:
    """An inference request with views of its buffers, since passing arrays per call is slower."""

    def __init__(self, compiled_model: Any) -> None:
        self._request = compiled_model.create_infer_request()
        self._input_buffers = [tensor.data for tensor in self._request.input_tensors]
        self.output = self._request.get_output_tensor().data

    def set_inputs(self, *values: object) -> Any:
        """Copy x, t and label into the input buffers, and return OpenVINO's request object."""
        # An unconditional network has no buffer for the label.
        for buffer, value in zip(self._input_buffers, values, strict=False):
            buffer[:] = value
        return self._request

    def wait_for_output(self) -> Any:
        self._request.wait()
        return self.output


_live_networks: WeakSet[OpenVinoNetwork] = WeakSet()


def _mark_networks_forked() -> None:
    for network in _live_networks:
        network.mark_forked()


register_after_fork(_mark_networks_forked)
