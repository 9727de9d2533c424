"""Reading and writing checkpoints in diffusers' directory layout."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ddim_demo.models.checkpoint.overrides import describe_overrides
from ddim_demo.models.checkpoint.paths import (
    LATENT_CONFIG_FILES,
    SCHEDULER_CONFIG_FILES,
    UNET_CONFIG_FILES,
    WEIGHT_FILES,
    find_first_file,
    find_pipeline_directory,
    get_unet_directory,
    list_source_files,
    list_weight_files,
    read_json,
)
from ddim_demo.models.checkpoint.scheduler_config import (
    NO_OVERRIDES,
    CheckpointOverrides,
    ScheduleConfig,
)
from ddim_demo.models.checkpoint.weights import read_network
from ddim_demo.models.config_file import CheckpointError
from ddim_demo.models.unet.config import UNetConfig
from ddim_demo.models.unet.network import UNet
from ddim_demo.utils.atomic_write import write_atomically
from ddim_demo.utils.validation import check_integer

DIFFUSERS_CONFIG_KEYS = ("_class_name", "sample_size", "block_out_channels")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint with validated configs. The weights are read once, on first use."""

    unet_config: UNetConfig
    schedule_config: ScheduleConfig
    saved_scheduler_config: dict[str, Any] | None  # Before overrides.
    weight_files: Sequence[Path]
    source_files: tuple[Path, ...]  # Configs, shard index and weights.
    overrides: CheckpointOverrides

    @property
    def null_label(self) -> int | None:
        """The index of the null (unconditional) class, or None if the network has none."""
        if self.overrides.null_label is not None:
            return int(self.overrides.null_label)
        return len(self.unet_config.labels) if self.unet_config.has_null_class else None

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of all classes except the null class, in index order."""
        names = self.unet_config.labels
        return tuple(name for index, name in enumerate(names) if index != self.null_label)

    def list_warnings(self) -> list[str]:
        """Return translatable phrases about the overrides and the UNet config."""
        override_warnings = describe_overrides(
            self.overrides, self.schedule_config, self.saved_scheduler_config
        )
        return [*override_warnings, *self.unet_config.list_warnings()]

    def get_identity(self) -> str:
        """Return a 16-digit hex digest of the weight files, the configs and `null_label`.

        Exported figures store the digest, so its inputs must not change between releases.
        """
        return self._identity_and_network[0]

    def get_network(self) -> UNet:
        """Return the network that `get_identity` describes. Every call returns the same module."""
        return self._identity_and_network[1]

    @cached_property
    def _identity_and_network(self) -> tuple[str, UNet]:
        digest = hashlib.sha256()
        network = read_network(self.weight_files, self.unet_config, digest)
        configs = self.unet_config, self.schedule_config
        settings = [config.model_dump(exclude_defaults=True) for config in configs]
        if self.overrides.null_label is not None:
            settings.append({"null_label": self.null_label})
        digest.update(json.dumps(settings, sort_keys=True).encode())
        return digest.hexdigest()[:16], network


def open_checkpoint(path: Path, overrides: CheckpointOverrides = NO_OVERRIDES) -> Checkpoint:
    """Validate a checkpoint's configs and locate its weights, without reading the weights.

    Args:
        path: A pipeline directory, a UNet directory, or a file in either.
        overrides: Values that take precedence over the saved configs.

    Raises:
        CheckpointError: If a file is missing or malformed, or the model is not supported.
    """
    reject_latent_model(lambda file_name: (find_pipeline_directory(path) / file_name).exists())
    configs = read_configs(path, overrides)
    return Checkpoint(*configs, list_weight_files(path), list_source_files(path), overrides)


def reject_latent_model(has_file: Callable[[str], bool]) -> None:
    """Raise `CheckpointError` if a pipeline contains an autoencoder.

    Args:
        has_file: Returns whether a path relative to the pipeline directory exists.
    """
    for file_name in LATENT_CONFIG_FILES:
        if has_file(file_name):
            raise CheckpointError(
                f"The pipeline contains {file_name}, so its network operates on latents. Load it "
                "with diffusers in a function that returns dd.wrap_pipeline(pipeline), and pass "
                "--model file.py:function. See examples/stable_diffusion.py."
            )


def read_configs(
    path: Path, overrides: CheckpointOverrides
) -> tuple[UNetConfig, ScheduleConfig, dict[str, Any] | None]:
    """Read and validate the configs of the checkpoint at `path`.

    Returns:
        The UNet config, the scheduler config with `overrides` applied, and the saved scheduler
        config, which is None if the checkpoint has none.
    """
    unet_values = _read_unet_config(path)
    if (class_name := unet_values.get("_class_name", "UNet2DModel")) != "UNet2DModel":
        raise CheckpointError(
            f"_class_name must be 'UNet2DModel', got {class_name!r:.80}. For another network, pass "
            "--model file.py:function, for a function that returns a model from dd.wrap."
        )
    scheduler_file = find_first_file(find_pipeline_directory(path), SCHEDULER_CONFIG_FILES)
    saved_scheduler_config = read_json(scheduler_file) if scheduler_file else None
    schedule_config = overrides.build_schedule_config(saved_scheduler_config)
    unet_config = UNetConfig.parse(unet_values)
    if unet_config.time_embedding_type == "learned":
        _check_learned_embedding_size(unet_config, schedule_config.num_train_timesteps)
    if overrides.null_label is not None:
        _check_null_label(overrides.null_label, unet_config)
    return unet_config, schedule_config, saved_scheduler_config


def _read_unet_config(path: Path) -> dict[str, Any]:
    config_file = find_first_file(get_unet_directory(path), UNET_CONFIG_FILES)
    values = read_json(config_file) if config_file else {}
    # Other libraries also write a config.json next to their weights.
    if not values.keys().isdisjoint(DIFFUSERS_CONFIG_KEYS):
        return values
    if path.is_file():
        cause = (
            f"{path.name} is not part of a diffusers checkpoint: its directory has no diffusers "
            "config.json that defines the network."
        )
    else:
        cause = "The directory is not a diffusers checkpoint: it has no UNet config.json."
    raise CheckpointError(
        f"{cause} To use other weights, load them into their network in a function that returns "
        "dd.wrap(network, schedule, shape), and pass --model file.py:function. See "
        "examples/tutorial_unet.py."
    )


def _check_learned_embedding_size(config: UNetConfig, timestep_count: int) -> None:
    """Check that the embedding table has a row for each timestep and class index it embeds."""
    min_row_count = max(timestep_count, config.class_count if config.class_embed_type else 0)
    if (config.num_train_timesteps or 0) < min_row_count:
        raise CheckpointError(
            'With time_embedding_type = "learned", num_train_timesteps in the UNet config must be '
            f"at least {min_row_count}, got {config.num_train_timesteps}."
        )


def _check_null_label(null_label: int, config: UNetConfig) -> None:
    class_count = config.class_count
    if class_count < 2:
        raise CheckpointError(
            "null_label (--null-label) requires a network with at least 2 classes, but this one "
            f"has {class_count}. Omit it."
        )
    check_integer("null_label (--null-label)", null_label, 0, class_count - 1)
    if config.has_null_class and null_label != class_count - 1:
        raise CheckpointError(
            f"null_label (--null-label) is {null_label}, but _labels in the UNet's config.json "
            f"makes the last class, {class_count - 1}, the null class. Omit null_label, or give "
            f"_labels a name for each of the {class_count} classes."
        )


def save_checkpoint(
    directory: Path,
    network: UNet,
    schedule_config: ScheduleConfig,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Write `network` to `directory` as a `DDIMPipeline`, with the weights cast to `dtype`.

    Each file is replaced atomically.
    """
    weights = {
        name: tensor.to("cpu", dtype).contiguous() for name, tensor in network.state_dict().items()
    }
    write_atomically(
        directory / WEIGHT_FILES[0], safetensors.torch.save(weights, metadata={"format": "pt"})
    )
    # With these options, diffusers' DDIMScheduler matches this package's DDIM.
    sampling_options = {"clip_sample": False, "timestep_spacing": "trailing"}
    configs_by_file = {
        UNET_CONFIG_FILES[0]: {"_class_name": "UNet2DModel"}
        | network.config.model_dump(exclude_unset=True, by_alias=True),
        SCHEDULER_CONFIG_FILES[0]: {"_class_name": "DDIMScheduler"}
        | schedule_config.model_dump(exclude_unset=True)
        | sampling_options,
        "model_index.json": {
            "_class_name": "DDIMPipeline",
            "scheduler": ["diffusers", "DDIMScheduler"],
            "unet": ["diffusers", "UNet2DModel"],
        },
    }
    for file_name, config in configs_by_file.items():
        write_atomically(directory / file_name, f"{json.dumps(config, indent=2)}\n".encode())
