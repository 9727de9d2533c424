"""The names that users' scripts, links and stored files depend on, one per line.

`python -m tests.support.interface` adds new names to the snapshot. It never removes one.
"""

import io
import json
import tempfile
from pathlib import Path

import numpy as np
import typer

import ddim_demo as dd
from ddim_demo.cli import app
from ddim_demo.tabs import TABS
from tests.support.helpers import run_command, save_random_checkpoint
from tests.support.paths import STORED_DIRECTORY

SNAPSHOT_PATH = STORED_DIRECTORY / "interface.txt"
# Short runs that, between them, enable every optional array of each command.
FIGURE_SETTINGS = [
    ("compare", {"ddpm_steps": 2, "ddim_steps": 2}),
    ("compare", {"ddpm_steps": 2, "ddim_steps": 2, "sampler": "heun"}),
    ("invert", {"steps": 2}),
    ("invert", {"steps": 2, "methods": True, "curve": True, "edit": "top"}),
    ("edit", {"level": 50}),
    ("interpolate", {"steps": 2, "frames": 3, "ddpm": True, "picture_a": "shape:house"}),
    ("sweep", {"steps": "2, 3"}),
    ("paths", {"ddpm_steps": 2, "ddim_steps": 2}),
    ("noising", {"steps": 2}),
    ("step", {}),
    ("puzzles", {"steps": 2}),
    ("markov", {"steps": 2}),
    ("beyond", {"steps": 3}),
    ("mistakes", {"steps": 3}),
]


def list_flag_names():
    root = typer.main.get_command(app)
    for command_name, command in {"serve": root, **root.commands}.items():
        for parameter in command.params:
            for flag in parameter.opts + parameter.secondary_opts:
                if flag.startswith("-"):
                    yield f"flag {command_name} {flag}"
            if parameter.envvar:
                yield f"flag {command_name} ${parameter.envvar}"


def list_link_names():
    for command_name, tab_class in TABS.items():
        for key, setting in tab_class.get_specs().items():
            yield f"link {command_name} {key}"
            yield from (f"link {command_name} {key}={choice}" for choice in setting.choices)


def list_key_paths(value, prefix=""):
    """Yield the dotted path of each key of a parsed JSON value, omitting list indices."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield prefix + key
            yield from list_key_paths(child, f"{prefix}{key}.")
    elif isinstance(value, list):
        for child in value:
            yield from list_key_paths(child, prefix)


def list_npz_names(command_name, file):
    with np.load(file) as arrays:
        yield from (f"npz {command_name} {key}" for key in arrays)
        record = json.loads(arrays["record"].item())
    for path in list_key_paths(record):
        yield f"record {command_name} {path}" if "settings." in path else f"record {path}"


def list_file_names(checkpoint_directory, work_directory):
    """Export each command's figure, and yield the keys of the files that were written."""
    model = dd.load(checkpoint_directory, "cpu", "float32")
    samplers = {"ddim": dd.DDIM(2), "ddpm": dd.DDPM(2), "solver": dd.DPMSolver(2), "h": dd.Heun(2)}
    figures = [("dd.compare", dd.compare(model, samplers, progress=False))]
    for command_name, settings in FIGURE_SETTINGS:
        models = [model] if TABS[command_name].uses_network else []
        figures.append((command_name, dd.figure(command_name, *models, progress=False, **settings)))
    for command_name, figure in figures:
        yield from list_npz_names(command_name, io.BytesIO(figure.to_bytes("npz")))

    npz_path, json_path = work_directory / "quality.npz", work_directory / "quality.json"
    flags = "--calls 2 --steps 1,2 --samples 8 --long-steps 3 --device cpu --precision float32"
    paths = ["--model", checkpoint_directory, "--out", npz_path, "--json", json_path]
    run_command("quality", *flags.split(), *paths)
    yield from list_npz_names("quality", npz_path)
    for path in list_key_paths(json.loads(json_path.read_text())):
        yield f"quality.json {path}"


def read_snapshot():
    return set(SNAPSHOT_PATH.read_text().splitlines())


def update_snapshot():
    with tempfile.TemporaryDirectory() as directory:
        save_random_checkpoint(Path(directory, "tiny"), {"prediction_type": "v_prediction"})
        file_names = list(list_file_names(Path(directory, "tiny"), Path(directory)))
    names = {*read_snapshot(), *list_flag_names(), *list_link_names(), *file_names}
    SNAPSHOT_PATH.write_text("".join(f"{name}\n" for name in sorted(names)))


if __name__ == "__main__":
    update_snapshot()
