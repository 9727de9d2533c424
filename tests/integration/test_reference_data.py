"""Which reference images a quality measurement uses, and how the figure names them."""

import json
import os
import unicodedata
from pathlib import Path

import pytest
import torch

import ddim_demo as dd
from ddim_demo.api.figures import compute_figure
from ddim_demo.api.quality import make_reference_reader
from ddim_demo.evaluation.results import load_stored_curves
from ddim_demo.figures.export_options import ExportOptions
from ddim_demo.figures.record import Record
from ddim_demo.tabs import TABS
from ddim_demo.tabs.context import TabContext
from ddim_demo.tabs.quality_figure import REFERENCE
from ddim_demo.utils.disk_cache import DiskCache
from tests.support.helpers import edit_json, run_command, save_random_checkpoint
from tests.support.images import make_disc_images

ALL_IMAGES_NOTICE = "All images are used"


@pytest.fixture(autouse=True)
def isolate_work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "colors"
    save_random_checkpoint(directory, {"prediction_type": "v_prediction"}, num_class_embeds=4)
    edit_json(directory / "unet/config.json", _labels=["red", "blue", "café"])
    return directory


@pytest.fixture(scope="module")
def model(checkpoint_directory):
    return dd.load(checkpoint_directory, "cpu", "float32")


def write_images(directory, count, seed):
    """Write `count` images of the model's size to `directory`, and return them."""
    Path(directory).mkdir(parents=True)
    images = make_disc_images(count, seed, size=16)
    for index, image in enumerate(images):
        dd.to_image(image).save(Path(directory, f"{index}.png"))
    return images


def run_quality(checkpoint_directory, *flags):
    """Return the command's output and the curves that its figure shows."""
    model_flags = ["--model", checkpoint_directory, "--precision=float32", "--calls=1"]
    output = run_command("quality", *model_flags, *flags, "--out=figure.npz", "--json=curves.json")
    return output, json.loads(Path("curves.json").read_text())


def measure_quality(model, data):
    return dd.quality(model, {"DDIM": dd.DDIM}, data=data, steps=[1], samples=8, calls=1)


def is_subset(images, candidates):
    return all(any(torch.equal(image, candidate) for candidate in candidates) for image in images)


def test_class_is_scored_against_matching_subdirectory(checkpoint_directory):
    write_images("d/red", 9, 0)
    write_images("d/blue", 11, 1)
    flags = ["--label=red", "--samples=8", "--steps=1"]
    output, curves = run_quality(checkpoint_directory, *flags, "--data=d")
    _, expected = run_quality(checkpoint_directory, *flags, "--data=d/red")
    assert curves["real_pictures"] == 9 and curves["curves"] == expected["curves"]
    assert "Reference data: d/red." in output and ALL_IMAGES_NOTICE not in output


def test_figure_reports_when_class_is_scored_against_all_images(model):
    write_images("d/blue", 11, 1)
    figure = measure_quality(dd.guided(model, "red"), "d")
    assert figure.record.settings["curves"]["real_pictures"] == 11
    assert figure.scene.conclusion.endswith(
        "Reference data: d. All images are used, not only those of the class red."
    )
    for name in ("panel.svg", "panel.html"):
        figure.save(name, panel=4)
        assert "Reference data: d." in Path(name).read_text("utf-8")
    assert ALL_IMAGES_NOTICE not in measure_quality(model, "d").scene.conclusion


def test_class_directory_matches_in_any_unicode_normalization(model):
    images = write_images(unicodedata.normalize("NFD", "d/café"), 9, 0)
    write_images("d/blue", 11, 1)
    assert is_subset(
        measure_quality(dd.guided(model, "café"), "d").results[REFERENCE].output, images
    )


def test_page_shows_reference_images_of_selected_class(model):
    images = {"red": write_images("d/red", 9, 0), "blue": write_images("d/blue", 11, 1)}
    context = TabContext(read_reference_grid=make_reference_reader("d", model.name))
    for label in ("red", "blue", "café"):
        figure = compute_figure(
            TABS["quality"].from_values({"calls": 1}, context=context),
            dd.guided(model, label),
            ExportOptions(),
            progress=False,
        )
        displayed_images = figure.results[REFERENCE].output
        assert (ALL_IMAGES_NOTICE in figure.scene.conclusion) == (label not in images)
        if label in images:
            assert is_subset(displayed_images, images[label])
        else:
            assert len(displayed_images) == 12


def test_unreadable_data_path_is_logged_but_omitted_from_client_error(model, caplog):
    Path("private").mkdir()
    context = TabContext(read_reference_grid=make_reference_reader("private", model.name))
    tab = TABS["quality"].from_values({"calls": 1}, context=context)
    with pytest.raises(ValueError, match="contains no readable images") as exception_info:
        tab.make_jobs(model)
    assert "private" in caplog.text and "private" not in str(exception_info.value)


@pytest.mark.parametrize("new_name", ["new", "other/old"])
def test_new_data_replaces_stored_curves_of_any_size(checkpoint_directory, new_name):
    write_images("old", 12, 0)
    write_images(new_name, 9, 1)
    run_quality(checkpoint_directory, "--data=old", "--samples=16", "--steps=1")
    _, expected = run_quality(checkpoint_directory, "--data", new_name, "--samples=8", "--steps=1")
    output, curves = run_quality(checkpoint_directory)
    assert curves == expected and curves["real_pictures"] == 9
    assert f"Reference data: {Path(new_name).name}." in output


def test_smaller_measurement_of_same_data_does_not_replace_stored_curves(checkpoint_directory):
    write_images("d", 12, 0)
    _, expected = run_quality(checkpoint_directory, "--data=d", "--samples=16", "--steps=1")
    Path("d").rename("renamed")
    run_quality(checkpoint_directory, "--data=renamed", "--samples=8", "--steps=1")
    assert run_quality(checkpoint_directory)[1] == expected


def test_curves_without_data_source_load_and_are_replaced_by_new_data(checkpoint_directory, model):
    write_images("d", 12, 0)
    flags = ["--label=red", "--data=d", "--steps=1"]
    _, curves = run_quality(checkpoint_directory, *flags, "--samples=16")
    del curves["data"]
    guided_model = dd.guided(model, "red")
    DiskCache("quality", 1).write(guided_model.provenance.identity, json.dumps(curves).encode())
    assert ALL_IMAGES_NOTICE in run_quality(checkpoint_directory, "--label=red")[0]
    run_quality(checkpoint_directory, *flags, "--samples=8")
    assert load_stored_curves(guided_model).samples == 8


@pytest.mark.parametrize(
    ("name", "expected"), [("$x_t$ <b>", "$x_t$ <b>"), (os.fsdecode(b"a\xcd\xff\nb"), "a???b")]
)
def test_figure_contains_sanitized_directory_name_and_no_path(model, name, expected):
    write_images(Path("private", name), 9, 0)
    figure = measure_quality(model, Path("private", name).absolute())
    figure.save("figure.png")
    assert f"Reference data: {expected}." in figure.scene.conclusion
    assert "private" not in Record.read(Path("figure.png")).model_dump_json()
