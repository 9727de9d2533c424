"""Reading and writing training-state.pt, with checks that prevent overwriting another model."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from ddim_demo.models.checkpoint.paths import STATE_FILE
from ddim_demo.training.settings import TrainingSettings
from ddim_demo.utils.atomic_write import TEMP_FILE_PREFIX, write_atomically
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import join_with_template, tr

LOCK_FILE = ".training.lock"
FORMAT_VERSION = 2

TrainingState = dict[str, Any]


def write_state(output_directory: Path, state: TrainingState) -> None:
    """Write `state` and the format version atomically."""
    buffer = io.BytesIO()
    torch.save({"format": FORMAT_VERSION, **state}, buffer)
    write_atomically(output_directory / STATE_FILE, buffer.getvalue())


def read_state(output_directory: Path, settings: TrainingSettings) -> TrainingState | None:
    """Read the state to resume from, and delete the temporary files of a killed process.

    Returns:
        The state, or None if `output_directory` is empty except for hidden files.

    Raises:
        UserError: If the directory contains other files but no state, or the state is corrupt, has
            a newer format, or was trained with different `settings`.
    """
    path = output_directory / STATE_FILE
    if not path.exists():
        if any(not entry.name.startswith(".") for entry in output_directory.iterdir()):
            raise UserError(
                tr(
                    "{out} is not empty and has no training state to resume. Choose another --out.",
                    out=output_directory,
                )
            )
        return None
    state = _load_state_file(path)
    if state["format"] > FORMAT_VERSION:
        raise UserError(tr("{path} is from a newer ddim-demo. Upgrade to resume it.", path=path))
    if state["format"] == 1 and state["identity"].get("from"):
        state["identity"]["size"] = None  # Format 1 stored the default, which --from ignored.
    if differences := _list_changed_settings(state["identity"], settings):
        difference = join_with_template(tr("{first}; {second}"), differences)
        raise make_resume_mismatch_error(output_directory, difference)
    for stale_temp_file in list(output_directory.rglob(f"{TEMP_FILE_PREFIX}*")):
        stale_temp_file.unlink()
    return state


def make_resume_mismatch_error(output_directory: Path, difference: str) -> UserError:
    """Return the error for a saved run that was "trained with `difference`"."""
    return UserError(
        tr(
            "{out} contains a different model, trained with {difference}. Repeat its settings to "
            "resume it, or choose another --out.",
            out=output_directory,
            difference=difference,
        )
    )


def _list_changed_settings(saved_identity: dict[str, Any], settings: TrainingSettings) -> list[str]:
    """Return a phrase for each flag whose saved value differs from the one in `settings`."""
    field_names = TrainingSettings.model_fields
    saved_settings = TrainingSettings.from_values(
        {name: value for name, value in saved_identity.items() if name in field_names}
    )
    saved_values, current_values = map(_get_display_values, (saved_settings, settings))
    return [
        tr(
            "--{flag} {saved}, not {current}",
            flag=name.replace("_", "-"),
            saved=saved_values[name],
            current=current_value,
        )
        for name, current_value in current_values.items()
        if saved_values[name] != current_value
    ]


def _get_display_values(settings: TrainingSettings) -> dict[str, Any]:
    identity = settings.get_identity()
    return {name: tr("omitted") if value is None else value for name, value in identity.items()}


def _load_state_file(path: Path) -> TrainingState:
    try:
        with zipfile.ZipFile(path) as archive:  # `torch.load` does not verify the checksums.
            if archive.testzip():
                raise zipfile.BadZipFile
        state: TrainingState = torch.load(path, map_location="cpu", weights_only=True)
    except (
        RuntimeError,
        EOFError,
        OSError,
        LookupError,
        zipfile.BadZipFile,
        pickle.UnpicklingError,
    ) as error:
        raise UserError(tr("{path} is corrupt. Choose another --out.", path=path)) from error
    return state
