"""Loading UNet weights from safetensors and PyTorch files, in current and legacy formats."""

import hashlib
import io
import pickle
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ddim_demo.models.checkpoint.paths import read_bytes
from ddim_demo.models.config_file import CheckpointError
from ddim_demo.models.unet.config import UNetConfig
from ddim_demo.models.unet.network import UNet

StateDict = dict[str, Tensor]

LEGACY_KEY_COMPONENTS = {
    "query": "to_q",
    "key": "to_k",
    "value": "to_v",
    "proj_attn": "to_out.0",
    "W": "weight",
}
# DistributedDataParallel and torch.compile add these to the keys of a state dict.
WRAPPER_KEY_COMPONENTS = ("module", "_orig_mod")
DESERIALIZATION_ERRORS = (
    safetensors.SafetensorError,
    pickle.UnpicklingError,
    RuntimeError,
    EOFError,
    OSError,
    TypeError,
    ValueError,
    LookupError,
)


def read_network(files: Sequence[Path], config: UNetConfig, digest: "hashlib._Hash") -> UNet:
    """Load weights into a UNet of `config.simplify()`, which computes the same prediction.

    Args:
        files: One weight file, or all shards.
        config: The UNet config as saved.
        digest: Updated with the bytes that are parsed. Each file is read once, so the digest
            describes the returned network even if another process replaces the files.

    Returns:
        A float32 network on the CPU, in eval mode and with frozen parameters.

    Raises:
        CheckpointError: If a file is corrupt, or a tensor is non-finite or mismatches `config`.
    """
    weights = {
        # Copy, since a parsed tensor may be unaligned or share its storage with others.
        _normalize_key(key): tensor.to(torch.float32, copy=True)
        for file in files
        for key, tensor in _read_state_dict(file, digest).items()
    }
    with torch.device("meta"):  # Skips random initialization.
        network = UNet(config.simplify())
        _check_weights(weights, _get_expected_shapes(network, config), files[0].name)
    # Drop the output channels of a learned variance.
    for key in ("conv_out.weight", "conv_out.bias"):
        weights[key] = weights[key][: network.config.out_channels]
    if config.class_embed_type == "timestep":
        weights["class_embedding.weight"] = _compute_class_embeddings(
            weights, network.time_proj, config.class_count
        )
    network.load_state_dict({key: weights[key] for key in network.state_dict()}, assign=True)
    return network.eval().requires_grad_(False)


def _get_expected_shapes(simplified_network: UNet, config: UNetConfig) -> dict[str, torch.Size]:
    """Return the shape of each tensor in a checkpoint of the unsimplified `config`."""
    modules = nn.ModuleDict(dict(simplified_network.named_children()))
    modules["conv_out"] = nn.Conv2d(config.block_out_channels[0], config.out_channels, 3)
    if config.class_embed_type == "timestep":
        modules["class_embedding"] = simplified_network.time_embedding
    return {key: tensor.shape for key, tensor in modules.state_dict().items()}


def _check_weights(
    weights: StateDict, expected_shapes: dict[str, torch.Size], file_name: str
) -> None:
    def describe_shape(shape: torch.Size | None) -> str:
        return "no tensor" if shape is None else f"shape {tuple(shape)}"

    for key in sorted(expected_shapes.keys() | weights.keys()):
        shape = weights[key].shape if key in weights else None
        if shape != expected_shapes.get(key):
            raise CheckpointError(
                f"{file_name} does not match the UNet config at {key}: expected "
                f"{describe_shape(expected_shapes.get(key))}, got {describe_shape(shape)}."
            )
        if not weights[key].isfinite().all():
            raise CheckpointError(f"{key} in {file_name} contains NaN or infinity.")


@torch.no_grad()
def _compute_class_embeddings(weights: StateDict, time_proj: nn.Module, class_count: int) -> Tensor:
    """Precompute the embedding table (class_count, D) for class_embed_type = "timestep".

    That type passes the class index through `time_proj` and a separate two-layer MLP.
    """

    def apply_linear(name: str, x: Tensor) -> Tensor:
        prefix = f"class_embedding.{name}"
        return F.linear(x, weights[f"{prefix}.weight"], weights[f"{prefix}.bias"])

    time_proj_weights = {key: weights[f"time_proj.{key}"] for key in time_proj.state_dict()}
    time_proj.load_state_dict(time_proj_weights, assign=True)
    features = time_proj(torch.arange(class_count))
    return apply_linear("linear_2", F.silu(apply_linear("linear_1", features)))


def _read_state_dict(path: Path, digest: "hashlib._Hash") -> StateDict:
    content = read_bytes(path)
    digest.update(content)
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load(content)
        weights = dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))
        if not all(isinstance(value, Tensor) for value in weights.values()):
            raise TypeError("The file is not a flat dict of tensors.")
    except DESERIALIZATION_ERRORS as error:
        raise CheckpointError(
            f"{path.name} is corrupt, or contains objects other than tensors."
        ) from error
    return weights


def _normalize_key(key: str) -> str:
    """Rename the legacy components of a state dict key, and remove those of wrappers."""
    return ".".join(
        LEGACY_KEY_COMPONENTS.get(component, component)
        for component in key.split(".")
        if component not in WRAPPER_KEY_COMPONENTS
    )
