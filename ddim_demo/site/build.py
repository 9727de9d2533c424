"""Computing the site, and writing it so that a folder never holds half of one."""

import hashlib
import json
from importlib.resources import files
from pathlib import Path
from typing import Any

from ddim_demo.figures import fonts
from ddim_demo.figures.viewer import build_viewer_script, read_viewer_asset
from ddim_demo.figures.viewer.document import render_document
from ddim_demo.figures.viewer.encoder import SceneEncoder
from ddim_demo.figures.viewer.markdown import render_markdown_columns
from ddim_demo.jobs.protected_inputs import list_checkpoint_inputs
from ddim_demo.models.base import Model
from ddim_demo.serving.job_queue import JobQueue
from ddim_demo.site.controls import combinations, control_values
from ddim_demo.tabs import Tabs
from ddim_demo.tabs.base import Tab
from ddim_demo.tabs.migrations import LINK_VERSION, migrate_settings
from ddim_demo.utils.atomic_write import check_writable, write_atomically
from ddim_demo.utils.directory_lock import lock_directory
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import (
    ENGLISH,
    concatenate_phrases,
    join_with_dots,
    parse_marked_phrases,
    tr,
    translate,
)
from ddim_demo.utils.progress import DELAY_SECONDS, iter_with_progress
from ddim_demo.utils.settings import DEFAULT_NUM_TIMESTEPS

INDEX, DATA = "index.html", "ddim-data"
LOCK_FILE_NAME = ".ddim-site.lock"
GENERATOR = "ddim-demo site"
TITLE = tr("DDPM and DDIM")


def check_output_directory(out: Path) -> None:
    """Files beside the site are left alone, and only a site of ours is replaced."""
    index = out / INDEX
    if out.is_file():
        raise UserError(tr("{out} is a file. Give a folder for the site.", out=out))
    if index.exists() and f'content="{GENERATOR}"'.encode() not in index.read_bytes():
        raise UserError(
            tr("{index} is not from ddim-demo site. Choose another folder.", index=index)
        )
    check_writable(index)


def build_site(tabs: Tabs, model: Model, out: Path, seeds: int, language: str) -> None:
    """Write the site to `out`, which is locked because a build deletes other builds' files."""
    check_writable(out / INDEX, list_checkpoint_inputs(model))
    busy_message = tr(
        "Another ddim-demo site is writing to {out}. Wait for it, or choose another --out.", out=out
    )
    with lock_directory(out / LOCK_FILE_NAME, busy_message):
        _write_site(tabs, model, out, seeds, language)


def _write_site(tabs: Tabs, model: Model, out: Path, seeds: int, language: str) -> None:
    scheduler, entries = JobQueue(), []
    for tab_class in iter_with_progress(tabs.values(), len(tabs), "tab", DELAY_SECONDS):
        entries.append(_tab_entry(tab_class, model, scheduler, out, seeds, language))
    # As a tab's other settings are: a label, and the one value that the site has.
    scale = "" if model.guidance.scale is None else f"{model.guidance.scale:g}"
    labels = translate({"model": tr("Model"), "label": tr("Label"), "scale": tr("Scale")}, language)
    values = {"model": model.name, "label": model.guidance.label, "scale": scale}
    fixed = {name: [labels[name], values[name]] for name in labels}
    constants = {"TABS": entries, "DATA": DATA, "MODEL": fixed, "LINK_VERSION": LINK_VERSION}
    script = build_viewer_script(constants, _own("site.js"))
    body = concatenate_phrases(
        [_own("site.html"), "<template>", read_viewer_asset("viewer.html"), "</template>"]
    )
    # Its scenes come later, and may need any of the font.
    later = "" if language == ENGLISH else "".join(fonts.get_characters())
    index = render_document(TITLE, body, script, language, _own("site.css"), GENERATOR, later)
    write_atomically(out / INDEX, index.encode(), list_checkpoint_inputs(model))
    in_use = {name for entry in entries for names in entry["files"] for name in names}
    for path in (out / DATA).glob(f"{'[0-9a-f]' * 16}.js"):
        if path.stem not in in_use:
            path.unlink()


def _tab_entry(
    tab_class: type[Tab], chosen: Model, scheduler: JobQueue, out: Path, seeds: int, language: str
) -> dict[str, Any]:
    """A scene's file holds the pictures that no earlier scene has brought."""
    T = chosen.schedule.T if tab_class.uses_network else DEFAULT_NUM_TIMESTEPS
    declared, values = tab_class.get_specs(T), control_values(tab_class, T, seeds)
    every = combinations(values)
    encoder, file_of = SceneEncoder(held=(), include_timings=False), dict[str, str]()
    needed: list[list[str]] = [[] for _ in every]

    def changes(index: int) -> int:
        return sum(value != declared[name].default for name, value in every[index].items())

    for index in sorted(range(len(every)), key=changes):  # so the defaults need one file
        try:
            tab, model = tab_class.bind_model(
                every[index], chosen if tab_class.uses_network else None
            )
            scene = tab.build_scene(model, scheduler.run_jobs(model, tab.make_jobs(model)))
        except UserError as error:  # such as a run that diverges, on this model
            needed[index] = [_write({"error": translate(str(error), language)}, out, chosen)]
            continue
        encoded = encoder.encode(translate(scene, language))
        uses = encoded.pop("uses").split()
        footer = translate(join_with_dots([model.name, *model.list_warnings()]), language)
        name = _write(encoded | {"footer": footer}, out, chosen)
        file_of |= dict.fromkeys(uses - file_of.keys(), name)
        needed[index] = [name, *sorted({file_of[key] for key in uses} - {name})]

    controls = [
        {key: vars(declared[name])[key] for key in ("name", "label", "description", "default")}
        | {"values": listed, "names": list(map(declared[name].format_value, listed))}
        for name, listed in values.items()
    ]
    entry = {
        "command": tab_class.command,
        "label": tab_class.label,
        "group": tab_class.group or tab_class.label,
        "lesson": render_markdown_columns(translate(tab_class.text, language)),
        "controls": controls,
        "others": {
            name: [one.label, one.default] for name, one in declared.items() if name not in values
        },
        "legacyDefaults": {
            version: migrate_settings(tab_class.command, {}, version)
            for version in range(1, LINK_VERSION)
        },
        "files": needed,
    }
    return translate(entry, language)


def _write(content: dict[str, str], out: Path, model: Model) -> str:
    """As a script, which a browser loads from disk too. Its name changes with its content."""
    text = json.dumps(content)
    name = hashlib.sha256(text.encode()).hexdigest()[:16]
    script = f"document.currentScript.content = {text};"
    write_atomically(out / DATA / f"{name}.js", script.encode(), list_checkpoint_inputs(model))
    return name


def _own(name: str) -> str:
    return parse_marked_phrases(files(__package__).joinpath(name).read_text(encoding="utf-8"))
