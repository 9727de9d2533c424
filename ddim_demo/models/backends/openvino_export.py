"""Export of a UNet to an OpenVINO graph, with a test run. This runs in a converter process."""

import pickle
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import torch

from ddim_demo.diffusion.noise import sample_gaussian
from ddim_demo.models.backends.mixed_precision import to_mixed_precision
from ddim_demo.models.backends.openvino_runtime import OpenVinoNetwork, ov
from ddim_demo.models.backends.verification import check_batches_agree
from ddim_demo.models.device import MIN_CONCURRENT_BATCH_SIZE
from ddim_demo.models.unet.network import UNet


def export_and_check(exchange_file: IO[bytes], options: dict[str, str]) -> None:
    """Replace the network and dtype in `exchange_file` with their graph, and check that it runs.

    The graph is written before the check, which can crash, so a retry with other compiler
    `options` does not export it again.
    """
    exchange_file.seek(0)
    content = torch.load(exchange_file, weights_only=False)  # Written by the parent process.
    if not isinstance(content, SerializedGraph):
        content = _export_graph(*content)
        exchange_file.seek(0)
        exchange_file.truncate()
        torch.save(content, exchange_file, pickle_protocol=pickle.HIGHEST_PROTOCOL)
        exchange_file.flush()
    x = sample_gaussian(content.input_shape, range(MIN_CONCURRENT_BATCH_SIZE))
    check_batches_agree(OpenVinoNetwork(content.xml, content.weights, options), x)


@dataclass(frozen=True)
class SerializedGraph:
    """A network serialized in OpenVINO's IR format."""

    xml: bytes
    weights: bytes
    input_shape: tuple[int, ...]  # Shape (C, H, W) of one image.


def _export_graph(fused_network: UNet, dtype: torch.dtype) -> SerializedGraph:
    x = sample_gaussian(fused_network.config.shape, [0])
    t, label = (torch.zeros(1, dtype=torch.long) for _ in range(2))
    example_inputs = (x, t, label) if fused_network.class_embedding else (x, t)
    program = torch.export.export(
        to_mixed_precision(fused_network, dtype), example_inputs, strict=False
    )
    input_shapes = [tensor.shape for tensor in example_inputs]
    graph = ov.convert_model(program, input=input_shapes, share_weights=False)
    # OpenVINO serializes only to named files.
    with _defer_sigterm(), tempfile.TemporaryDirectory() as directory:
        xml_path = Path(directory, "graph.xml")
        ov.save_model(graph, xml_path, compress_to_fp16=False)
        weights = xml_path.with_suffix(".bin").read_bytes()
        return SerializedGraph(xml_path.read_bytes(), weights, fused_network.config.shape)


@contextmanager
def _defer_sigterm() -> Iterator[None]:
    """Delay SIGTERM until the block ends, so that its temporary directory is deleted."""
    received_signals: list[int] = []
    previous_handler = signal.signal(
        signal.SIGTERM, lambda number, _: received_signals.append(number)
    )
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        if received_signals:
            signal.raise_signal(signal.SIGTERM)
