"""The CUDA backend, which captures the UNet's several hundred kernel launches in one graph."""

import threading
from collections.abc import Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ddim_demo.diffusion.noise import sample_gaussian
from ddim_demo.models.backends.dynamic_batching import DynamicBatcher
from ddim_demo.models.backends.mixed_precision import to_mixed_precision
from ddim_demo.models.backends.verification import check_batches_agree
from ddim_demo.models.device import SMALL_NETWORK_GFLOP, use_ieee_float32
from ddim_demo.models.unet.network import UNet

BATCH_SIZES = (16, 4, 1)  # Captured at load time. Every batch is split into these sizes.
WARMUP_CALL_COUNT = 3


class _GraphRegistry(list[torch.cuda.CUDAGraph]):
    """All graphs of one device, kept alive while any network on that device is alive.

    Destroying a graph frees cuBLAS workspaces that others may still use (pytorch issue 193402).
    """


_registries_by_device: WeakValueDictionary[torch.device, _GraphRegistry] = WeakValueDictionary()


class GraphedNetwork:
    """A UNet in one dtype, with a CUDA graph for each of `BATCH_SIZES` that its config allows."""

    def __init__(self, fused_network: UNet, dtype: torch.dtype) -> None:
        config, device = fused_network.config, fused_network.conv_in.weight.device
        # The graphs read this network's weights, so it must stay alive.
        self._network = to_mixed_precision(fused_network, dtype)
        self._registry = _registries_by_device.setdefault(device, _GraphRegistry())
        batch_sizes = [size for size in BATCH_SIZES if size <= config.max_batch_size]
        with torch.cuda.device(device):
            self._graphs_by_batch_size = {
                size: _CapturedGraph(self._network, size, self._registry) for size in batch_sizes
            }
            dynamic_batch_size = batch_sizes[0]
            dynamic_batch_graph = self._graphs_by_batch_size[dynamic_batch_size]
            self._batcher = DynamicBatcher(dynamic_batch_graph.replay, dynamic_batch_size)
            x = sample_gaussian(config.shape, range(batch_sizes[0])).to(device)
            for batch_size in batch_sizes:
                check_batches_agree(self, x[:batch_size])
            # Padding a batch is free for a small network. A large one pays for every padded row.
            is_small = config.estimated_gflop <= SMALL_NETWORK_GFLOP
            can_batch = is_small and self._batcher.is_batch_invariant(x)
            self.max_concurrency = dynamic_batch_size if can_batch else 1

    def __call__(self, x: Tensor, t: int, label: int) -> Tensor:
        """Run `x` (N, C, H, W) in chunks of the captured batch sizes, largest first."""
        outputs = []
        for batch_size, graph in self._graphs_by_batch_size.items():
            while len(x) >= batch_size:
                outputs.append(graph.replay(x[:batch_size], t, label))
                x = x[batch_size:]
        return torch.cat(outputs)

    def forward_concurrent(self, x: Tensor, t: int, label: int) -> Tensor:
        """Run `x` (N, C, H, W) in fixed-size batches together with other threads' inputs."""
        return self._batcher(x, t, label)


def capture_networks(fused_network: UNet, dtypes: Sequence[torch.dtype]) -> list[GraphedNetwork]:
    """Return a `GraphedNetwork` for each of `dtypes`."""
    return [GraphedNetwork(fused_network, dtype) for dtype in dtypes]


class _CapturedGraph:
    """A CUDA graph for one batch size, with the static tensors that it reads and writes."""

    # A call outside inference mode cannot write to tensors that were created inside it.
    @torch.inference_mode(False)
    def __init__(self, network: UNet, batch_size: int, registry: _GraphRegistry) -> None:
        device = network.conv_in.weight.device
        self._x = torch.zeros(batch_size, *network.config.shape, device=device)
        self._t = torch.zeros(batch_size, dtype=torch.long, device=device)
        self._label = torch.zeros_like(self._t)
        self._graph = torch.cuda.CUDAGraph()
        self._lock = threading.Lock()
        registry.append(self._graph)
        side_stream = torch.cuda.Stream()
        side_stream.wait_stream(torch.cuda.current_stream())
        with use_ieee_float32(device):  # Its lock also serializes captures across threads.
            with torch.cuda.stream(side_stream):
                # Lazy initialization of libraries is not allowed during capture.
                for _ in range(WARMUP_CALL_COUNT):
                    network(self._x, self._t, self._label)
            torch.cuda.current_stream().wait_stream(side_stream)
            with torch.cuda.graph(
                self._graph, stream=side_stream, capture_error_mode="thread_local"
            ):
                self._output: Tensor = network(self._x, self._t, self._label)

    def replay(self, x: Tensor, t: Tensor | int, label: Tensor | int) -> Tensor:
        """Run the graph on `x`. `t` and `label` are scalars, or have one value per image."""
        with self._lock, torch.cuda.device(x.device):
            self._x[:], self._t[:], self._label[:] = x, t, label
            self._graph.replay()
            return self._output.clone()
