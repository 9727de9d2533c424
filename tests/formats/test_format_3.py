"""Format 3 figures, links and quality.json load, with every stored name. See stored/README.md."""

import json
from urllib.parse import parse_qsl

import numpy as np
import pytest
from PIL import Image

import ddim_demo as dd
from ddim_demo.evaluation.results import Curves, load_stored_curves
from ddim_demo.figures.record import Record
from ddim_demo.models.checkpoint.resolve import list_bundled_models
from ddim_demo.tabs import TABS
from ddim_demo.web.links import Link
from tests.support import interface
from tests.support.helpers import extract_tiles, run_command
from tests.support.paths import STORED_DIRECTORY
from tests.support.pinned_arrays import assert_matches_pins

FIGURE_DIRECTORY = STORED_DIRECTORY / "figures-3"
LINKS = json.loads((STORED_DIRECTORY / "links-3.json").read_text())
BUNDLED_IDENTITIES = {"faces-64": "ba21272084392560", "cartoon-64": "b5fa560af772fa06"}
SLOW_FIGURES = ("sweep", "quality", "edit-files")
FIGURE_PATHS = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.stem in SLOW_FIGURES))
    for path in sorted(FIGURE_DIRECTORY.glob("*.png"))
]
# Figures whose stored panel consists of images rather than a plot or a table.
IMAGE_FIGURES = ("compare", "compare-heun", "edit", "interpolate", "invert", "side-by-side")


def read_record_json(path):
    with Image.open(path) as image:
        return json.loads(image.text["ddim-demo"])


def assert_contains(actual, expected, path="value"):
    """Assert that parsed JSON `actual` equals `expected`, except for additional keys."""
    if isinstance(expected, dict):
        for key, child in expected.items():
            assert key in actual, f"{path}.{key} is missing"
            assert_contains(actual[key], child, f"{path}.{key}")
    elif isinstance(expected, list):
        for index, (item, child) in enumerate(zip(actual, expected, strict=True)):
            assert_contains(item, child, f"{path}[{index}]")
    else:
        assert actual == expected, path


def test_every_released_command_has_stored_figure_and_link():
    commands = {name.split()[1] for name in interface.read_snapshot() if name.startswith("link")}
    records = map(read_record_json, FIGURE_DIRECTORY.glob("*.png"))
    recorded_commands = {record["experiment"] for record in records}
    assert recorded_commands >= commands - {"quality"} | {"quality_figure", "side_by_side"}
    assert {dict(parse_qsl(link[1:]))["tab"] for link in LINKS.values()} == commands


@pytest.mark.parametrize("figure_path", FIGURE_PATHS)
def test_redo_reproduces_stored_arrays_and_record(figure_path, tmp_path):
    run_command("redo", figure_path, "--device", "cpu", "--out", tmp_path / "redone.npz")
    arrays = dict(np.load(tmp_path / "redone.npz"))
    assert_matches_pins(arrays, figure_path.with_suffix(".json"))
    expected_record = read_record_json(figure_path)
    assert expected_record.pop("format") == 3
    del expected_record["shared"]  # It depends on the machine's core count.
    assert_contains(json.loads(arrays["record"].item()), expected_record, "record")


@pytest.mark.parametrize("name", IMAGE_FIGURES)
def test_redo_reproduces_stored_panel_images(name, tmp_path):
    stored_path = FIGURE_DIRECTORY / f"{name}.png"
    run_command("redo", stored_path, "--device", "cpu", "--out", tmp_path / "redone.png")
    actual, expected = extract_tiles(tmp_path / "redone.png"), extract_tiles(stored_path)
    assert len(actual) == len(expected) > 0
    assert np.abs(np.array(actual) - expected).max() <= 1


@pytest.fixture(scope="module")
def bundled_models():
    return {name: dd.load(f"bundled:{name}", "cpu", "float32") for name in list_bundled_models()}


@pytest.mark.parametrize("name", LINKS)
def test_stored_link_matches_recorded_settings(name, bundled_models):
    link = Link(dict(parse_qsl(LINKS[name].removeprefix("?"))))
    record = Record.read(FIGURE_DIRECTORY / f"{name}.png")
    tab_class = link.parse_tab(TABS)
    settings = tab_class.from_values(link.parse_settings(tab_class, 1000)).model_dump()
    if name == "quality":  # Its figure records samplers and curves in place of the tab's settings.
        assert_contains(settings, {"calls": 2, "seed": 30, "sampler": "heun"})
    else:
        assert tab_class.command == record.experiment
        assert_contains(settings, record.settings)
    if tab_class.uses_network:
        model = link.apply_guidance(bundled_models[link.parse_model_name(list(bundled_models))])
        assert (model.name, model.guidance.label, model.guidance.scale) == (
            record.model,
            record.label,
            record.scale,
        )
    assert link.parse_language("zh") == record.look.lang
    assert link.errors == []


@pytest.mark.parametrize("version", ["2", "3"])
def test_interpolate_link_without_spacing_uses_version_default(version):
    link = Link({"v": version, "tab": "interpolate", "seed_a": "7", "seed_b": "11"})
    assert link.parse_settings(TABS["interpolate"], 1000)["spacing"] == "quadratic"


def test_stored_quality_json_round_trips_without_loss():
    text = (STORED_DIRECTORY / "quality-3.json").read_text()
    rewritten = Curves.model_validate_json(text).model_dump_json(by_alias=True)
    assert_contains(json.loads(rewritten), json.loads(text))


def test_bundled_models_keep_their_identities_and_curves(bundled_models):
    assert {
        name: model.provenance.identity for name, model in bundled_models.items()
    } == BUNDLED_IDENTITIES
    for name, model in bundled_models.items():
        assert load_stored_curves(model).model_identity == BUNDLED_IDENTITIES[name]


def assert_none_removed(current_names, *categories):
    expected = {name for name in interface.read_snapshot() if name.split()[0] in categories}
    assert {name.split()[0] for name in expected} == set(categories)
    assert sorted(expected - set(current_names)) == []


def test_no_flag_is_removed_or_renamed():
    assert_none_removed(interface.list_flag_names(), "flag")


def test_no_link_key_or_choice_is_removed_or_renamed():
    assert_none_removed(interface.list_link_names(), "link")


@pytest.mark.slow
def test_no_exported_file_key_is_removed_or_renamed(tiny_directory, tmp_path):
    names = interface.list_file_names(tiny_directory, tmp_path)
    assert_none_removed(names, "npz", "record", "quality.json")
