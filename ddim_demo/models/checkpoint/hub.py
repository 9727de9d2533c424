"""Checkpoint downloads from the Hugging Face Hub.

`huggingface_hub` is slow to import, so each function imports it lazily.
"""

import io
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from tqdm import tqdm

from ddim_demo.models.checkpoint.io import open_checkpoint, read_configs, reject_latent_model
from ddim_demo.models.checkpoint.paths import (
    SCHEDULER_CONFIG_FILES,
    UNET_CONFIG_FILES,
    WEIGHT_FILES,
    list_shard_names,
)
from ddim_demo.models.checkpoint.scheduler_config import CheckpointOverrides
from ddim_demo.models.config_file import CheckpointError

DownloadProgressCallback = Callable[
    [int, int], None
]  # Receives the downloaded and the total byte count.

REPO_ID_PATTERN = r"(?P<repo_id>\w[\w.-]*/\w[\w.-]*)"
# Matches URLs of the main branch only, since another branch may contain different weights.
REPO_URL_PATTERN = (
    rf"(https?://)?(www\.)?(huggingface|hf)\.co/{REPO_ID_PATTERN}"
    r"(/(tree|blob|resolve)/main(/.*)?)?/?([?#].*)?"
)

_telemetry_lock = threading.Lock()
_saved_telemetry_flags: list[bool] = []


@contextmanager
def disable_hub_telemetry() -> Iterator[None]:
    """Turn the Hub client's telemetry off, and restore the caller's setting afterwards.

    The client reads HF_HUB_DISABLE_TELEMETRY only on import, so this sets its constant. Downloads
    can overlap: the last one to finish pops the value that the first one saved.
    """
    from huggingface_hub import constants

    with _telemetry_lock:
        _saved_telemetry_flags.append(constants.HF_HUB_DISABLE_TELEMETRY)
        constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    finally:
        with _telemetry_lock:
            constants.HF_HUB_DISABLE_TELEMETRY = _saved_telemetry_flags.pop()


def parse_hub_id(name: str) -> str | None:
    """Return OWNER/NAME if `name` is a repository id or URL, and None otherwise."""
    name = name.strip()
    match = re.fullmatch(REPO_URL_PATTERN, name) or re.fullmatch(REPO_ID_PATTERN, name)
    return match["repo_id"] if match else None


def fetch_hub_checkpoint(
    repo_id: str, overrides: CheckpointOverrides, on_bytes: DownloadProgressCallback | None
) -> Path:
    """Return the snapshot directory of a Hub model, downloading it unless it is cached.

    Args:
        repo_id: OWNER/NAME.
        overrides: Applied to the configs, which are validated before the weights are downloaded.
        on_bytes: Progress callback for weight files, or None.

    Raises:
        CheckpointError: If the download fails or the model is not supported.
    """
    snapshot_directory = _find_cached_snapshot(repo_id, overrides)
    return snapshot_directory or _download_snapshot(repo_id, overrides, on_bytes)


def _find_cached_snapshot(repo_id: str, overrides: CheckpointOverrides) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for file_name in WEIGHT_FILES:
        if isinstance(cached_path := try_to_load_from_cache(repo_id, file_name), str):
            snapshot_directory = _get_snapshot_directory(cached_path, file_name)
            try:
                open_checkpoint(snapshot_directory, overrides)
            except CheckpointError:
                return None  # An earlier download was incomplete.
            return snapshot_directory
    return None


@disable_hub_telemetry()
def _download_snapshot(
    repo_id: str, overrides: CheckpointOverrides, on_bytes: DownloadProgressCallback | None
) -> Path:
    """Download only the two configs and one set of weights, and never any code."""
    from huggingface_hub import hf_hub_download, list_repo_files

    def select_file(candidates: tuple[str, ...]) -> str:
        file_name = next((name for name in candidates if name in repo_files), None)
        if file_name is None:
            raise CheckpointError(
                f"{repo_id} is not a diffusers checkpoint: it has no {candidates[0]}."
            )
        return file_name

    def download_file(file_name: str) -> Path:
        """Download one file and return the snapshot directory."""
        is_json = file_name.endswith(".json")
        tqdm_class = _make_tqdm_class(on_bytes) if on_bytes and not is_json else None
        cached_path = hf_hub_download(repo_id, file_name, tqdm_class=tqdm_class)
        return _get_snapshot_directory(cached_path, file_name)

    try:
        repo_files = set(list_repo_files(repo_id))
        reject_latent_model(repo_files.__contains__)
        snapshot_directory = download_file(select_file(UNET_CONFIG_FILES))
        if repo_files.intersection(SCHEDULER_CONFIG_FILES):
            download_file(select_file(SCHEDULER_CONFIG_FILES))
        # Reject an unsupported config before the slow download of the weights.
        read_configs(snapshot_directory, overrides)
        weight_file = select_file(WEIGHT_FILES)
        for shard_name in list_shard_names(download_file(weight_file) / weight_file):
            download_file(str(PurePosixPath(weight_file).with_name(shard_name)))
        return snapshot_directory
    except CheckpointError:
        raise
    except Exception as error:  # The HTTP client's exception types vary between Hub releases.
        raise CheckpointError(_describe_download_error(repo_id, error)) from error


def _describe_download_error(repo_id: str, error: Exception) -> str:
    """Describe `error` without its message, which may contain a path or a proxy password."""
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

    if isinstance(error, GatedRepoError):
        return (
            f"{repo_id} is gated. Log in with `hf auth login`, and accept its terms on its Hub "
            "page."
        )
    if isinstance(error, RepositoryNotFoundError):
        return f"{repo_id} is neither a local directory nor a public Hub repository."
    if isinstance(error, HfHubHTTPError):
        return f"The Hub request for {repo_id} failed with HTTP {error.response.status_code}."
    if isinstance(error, OSError) and error.strerror:
        return f"{repo_id} could not be downloaded: {error.strerror}."
    return (
        f"{repo_id} could not be downloaded from the Hugging Face Hub. Check the network "
        f"connection ({type(error).__name__})."
    )


def _get_snapshot_directory(cached_path: str, file_name: str) -> Path:
    return Path(cached_path).parents[file_name.count("/")]


def _make_tqdm_class(on_bytes: DownloadProgressCallback) -> type:
    """Return a tqdm subclass that reports to `on_bytes` instead of printing.

    Xet creates two bars, for bytes received and for bytes written. The larger count is reported.
    """
    completed_bytes, total_bytes = 0, 0

    class CallbackProgressBar(tqdm):  # type: ignore[type-arg]
        def __init__(self, **options: Any) -> None:
            total, initial = options.get("total"), options.get("initial", 0)
            super().__init__(total=total, initial=initial, file=io.StringIO())

        def display(self, *_: Any, **__: Any) -> None:  # type: ignore[override]
            nonlocal completed_bytes, total_bytes
            total_bytes = total_bytes or int(self.total or 0)
            completed_bytes = min(max(completed_bytes, int(self.n)), total_bytes)
            on_bytes(completed_bytes, total_bytes)

    return CallbackProgressBar
