"""File locations in the layouts that diffusers and its training example write.

run/                 pipeline: model_index.json, scheduler/ and unet/
  unet/              config.json, and the weights as one file or as shards with an index
  checkpoint-500/    unet/ and unet_ema/, without a scheduler
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ddim_demo.models.config_file import CheckpointError

# Candidate paths in order of preference. Pipelines use subdirectories; older uploads are flat.
UNET_CONFIG_FILES = ("unet/config.json", "config.json")
SCHEDULER_CONFIG_FILES = ("scheduler/scheduler_config.json", "scheduler_config.json")
WEIGHT_FILES = tuple(
    f"{directory}diffusion_pytorch_model{suffix}"
    for directory in ("unet/", "")
    for variant in ("", ".fp16", ".bf16")
    for extension in ("safetensors", "bin")
    for suffix in (f"{variant}.{extension}", f".{extension}.index{variant}.json")
)
LATENT_CONFIG_FILES = ("vae/config.json", "vqvae/config.json")

PIPELINE_SUBDIRECTORY_PATTERN = re.compile(r"unet|unet_ema|checkpoint[-_]\w+")
SHARD_PATTERN = re.compile(r".*-\d+-of-\d+\..*")
STATE_FILE = "training-state.pt"


def get_directory(path: Path) -> Path:
    """Return the resolved directory `path`, or the resolved parent of the file `path`.

    The file itself is not resolved: in the Hub's cache it is a symlink into the blob directory.
    """
    return (path if path.is_dir() else path.parent).resolve()


def find_pipeline_directory(path: Path) -> Path:
    """Return the pipeline directory that contains `path`.

    The search ascends only from directories with diffusers' standard names, so that it cannot
    select the scheduler config of an unrelated model.
    """
    directory = get_directory(path)
    while PIPELINE_SUBDIRECTORY_PATTERN.fullmatch(directory.name):
        if has_scheduler_config(directory):
            break
        directory = directory.parent
    return directory


def get_unet_directory(path: Path) -> Path:
    """Return the directory in which to search for the UNet's config and weights.

    In an intermediate training checkpoint this is unet_ema/, since the final pipeline gets the
    EMA weights.
    """
    directory = get_directory(path)
    uses_ema = (directory / "unet_ema").is_dir() and not has_scheduler_config(directory)
    return directory / "unet_ema" if uses_ema else directory


def has_unet_config(path: Path) -> bool:
    return find_first_file(get_unet_directory(path), UNET_CONFIG_FILES) is not None


def has_scheduler_config(directory: Path) -> bool:
    return find_first_file(directory, SCHEDULER_CONFIG_FILES) is not None


def list_weight_files(path: Path) -> list[Path]:
    """Return the checkpoint's weight file, or all of its shards.

    If `path` is a weight file or a shard index, it takes precedence over `WEIGHT_FILES`.
    """
    file = _find_weights_or_index(path)
    return [_require_file(file.parent, (name,)) for name in list_shard_names(file)] or [file]


def _find_weights_or_index(path: Path) -> Path:
    is_config = path.suffix == ".json" and ".index." not in path.name
    if path.is_file() and not is_config and not SHARD_PATTERN.fullmatch(path.name):
        return path
    return _require_file(get_unet_directory(path), WEIGHT_FILES)


def list_source_files(path: Path) -> tuple[Path, ...]:
    """Return the absolute paths of the configs, shard index and weights of the checkpoint."""
    files = [
        find_first_file(get_unet_directory(path), UNET_CONFIG_FILES),
        find_first_file(find_pipeline_directory(path), SCHEDULER_CONFIG_FILES),
        find_first_file(find_pipeline_directory(path), ["model_index.json"]),
        _find_weights_or_index(path),
        *list_weight_files(path),
    ]
    return tuple(dict.fromkeys(file.absolute() for file in files if file))


def list_shard_names(file: Path) -> list[str]:
    """Return the sorted file names in the shard index `file`, or [] if `file` is not JSON."""
    if file.suffix != ".json":
        return []
    weight_map = read_json(file).get("weight_map")
    names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    if not names or not all(re.fullmatch(r"\w[\w.-]*", name) for name in names):
        raise CheckpointError(f"weight_map in {file.name} must list files in the same directory.")
    return names


def find_first_file(directory: Path, names: Iterable[str]) -> Path | None:
    """Return the path of the first of `names` that is a file in `directory`, or None."""
    return next((directory / name for name in names if (directory / name).is_file()), None)


def _require_file(directory: Path, names: tuple[str, ...]) -> Path:
    file = find_first_file(directory, names)
    if file is None:
        raise CheckpointError(f"The directory is not a diffusers checkpoint: it has no {names[0]}.")
    return file


def read_bytes(path: Path) -> bytes:
    """Read a file, raising a `CheckpointError` that omits its directory on failure."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"{path.name} cannot be read: {error.strerror}.") from error


def read_json(path: Path) -> dict[str, Any]:
    """Parse a JSON object, raising a `CheckpointError` that omits its directory on failure."""
    content = read_bytes(path)
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{path.name} is not a JSON object ({error}).") from error


def contains_checkpoint(directory: Path) -> bool:
    """Return whether `directory` contains a training state or model weights."""
    return any((directory / name).exists() for name in (STATE_FILE, *WEIGHT_FILES))
