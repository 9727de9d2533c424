"""Resolution of a model name to a checkpoint path: bundled, local, or on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from ddim_demo.models.checkpoint.hub import (
    DownloadProgressCallback,
    fetch_hub_checkpoint,
    parse_hub_id,
)
from ddim_demo.models.checkpoint.paths import (
    find_pipeline_directory,
    get_directory,
    has_scheduler_config,
    has_unet_config,
)
from ddim_demo.models.checkpoint.scheduler_config import NO_OVERRIDES, CheckpointOverrides
from ddim_demo.models.config_file import CheckpointError
from ddim_demo.utils.i18n import tr

BUNDLED_PREFIX = "bundled:"  # Selects a bundled model, whatever the working directory contains.
MODEL_FILE_PATTERN = re.compile(r"(?P<path>.+\.py)(:(?P<function>.*))?")
DEFAULT_MODEL = "faces-64"  # The public name, as in links and records.
DEFAULT_SOURCE = f"{BUNDLED_PREFIX}{DEFAULT_MODEL}"
CIFAR_MODEL = "google/ddpm-cifar10-32"
DEFAULT_MENU = (DEFAULT_SOURCE, f"{BUNDLED_PREFIX}cartoon-64", CIFAR_MODEL)
# Maps each class name of the default model to its translatable phrase.
BUNDLED_LABELS: dict[str, str] = {
    label: label
    for label in (
        tr("black hair"),
        tr("blond hair"),
        tr("brown hair"),
        tr("glasses"),
        tr("grey hair"),
        tr("no glasses"),
        tr("red hair"),
    )
}

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
# checkpoints/ is inside the package in a wheel, and next to it in a source checkout.
_BUNDLE_DIRECTORIES = (
    _PACKAGE_DIRECTORY / "checkpoints",
    _PACKAGE_DIRECTORY.parent / "checkpoints",
)


class ModelNotFoundError(CheckpointError):
    """The name in `args[0]` is not a bundled model, an existing path or a Hub id."""

    def __str__(self) -> str:
        return (
            f"Model '{self.args[0]}' was not found. Pass a checkpoint directory, a Hub id such as "
            f"{CIFAR_MODEL}, or one of: {', '.join(list_bundled_models())}."
        )


def list_bundled_models() -> dict[str, Path]:
    """Return the pipeline directory of each bundled model, by name."""
    return {file.parent.name: file.parent for file in list_bundled_files("model_index.json")}


def is_bundled(source: str) -> bool:
    """Return whether `source` is a bundled model's name, with or without `BUNDLED_PREFIX`."""
    return source.removeprefix(BUNDLED_PREFIX) in list_bundled_models()


def list_bundled_files(file_name: str) -> list[Path]:
    """Return the path of `file_name` in each bundled model that has it."""
    return [path for directory in _BUNDLE_DIRECTORIES for path in directory.glob(f"*/{file_name}")]


def locate_checkpoint(
    name: str | os.PathLike[str],
    overrides: CheckpointOverrides = NO_OVERRIDES,
    on_bytes: DownloadProgressCallback | None = None,
) -> Path:
    """Return the local path of a checkpoint. Only an uncached Hub id causes network access.

    Args:
        name: A bundled model's name, a checkpoint path, or a Hub id or URL.
        overrides: Applied when the configs of a Hub model are validated.
        on_bytes: Download progress callback, or None.

    Raises:
        CheckpointError: If `name` is unknown or ambiguous, or the download fails.
    """
    source = _resolve_source(name)
    return source if isinstance(source, Path) else fetch_hub_checkpoint(source, overrides, on_bytes)


def get_public_name(name: str | os.PathLike[str]) -> str:
    """Return the model name shown to clients, which omits the pipeline's parent directories."""
    source = _resolve_source(name)
    if not isinstance(source, Path):
        return source
    directory, pipeline_directory = get_directory(source), find_pipeline_directory(source)
    # An ancestor without a scheduler config is not part of the model, so its name is private.
    is_public = directory == pipeline_directory or has_scheduler_config(pipeline_directory)
    root_directory = pipeline_directory.parent if is_public else pipeline_directory
    return directory.relative_to(root_directory).as_posix()


def lacks_scheduler_config(name: str) -> bool:
    """Return whether `name` is a local checkpoint without a scheduler config."""
    source = _resolve_source(name)
    return isinstance(source, Path) and not has_scheduler_config(find_pipeline_directory(source))


def _resolve_source(name: str | os.PathLike[str]) -> Path | str:
    """Return a local path, or a Hub id as a string."""
    if isinstance(name, str) and is_bundled(name):
        directory = list_bundled_models()[name.removeprefix(BUNDLED_PREFIX)]
        if not name.startswith(BUNDLED_PREFIX):
            _check_unambiguous(name, directory)
        return directory
    if MODEL_FILE_PATTERN.fullmatch(str(name)):
        raise CheckpointError(
            f"{Path(name).name} is Python code, which runs only when the --model flag names it on "
            "the command line. In Python, import the function and call it."
        )
    if name and Path(name).expanduser().exists():
        return Path(name).expanduser()
    if isinstance(name, str) and (repo_id := parse_hub_id(name)):
        return repo_id
    raise ModelNotFoundError(name)


def _check_unambiguous(name: str, bundled_directory: Path) -> None:
    path = Path(name)
    if path.is_dir() and has_unet_config(path) and not path.samefile(bundled_directory):
        raise CheckpointError(
            f"Model '{name}' is ambiguous: it is both a bundled model and a checkpoint in the "
            f"working directory. Pass ./{name} for the checkpoint, or {BUNDLED_PREFIX}{name} for "
            "the bundled model."
        )
