"""Tests that a figure records its checkpoint overrides, and that `redo` applies them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

import ddim_demo as dd
from ddim_demo.figures.record import PNG_KEY, Record
from tests.support.helpers import run_command, save_random_checkpoint

STEP_ARGUMENTS = ("step", "--picture=shape:heart", "--precision=float32")


@pytest.fixture(autouse=True)
def enter_work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_redo_reproduces(path, *flags):
    run_command("redo", path, *flags, "--out=redone.png")
    assert Path("redone.png").read_bytes() == Path(path).read_bytes()


def rewrite_record(path, removed_keys=(), **changes):
    with Image.open(path) as image:
        record, metadata = json.loads(image.text[PNG_KEY]) | changes, PngImagePlugin.PngInfo()
        for key in removed_keys:
            del record[key]
        metadata.add_itxt(PNG_KEY, json.dumps(record))
        image.save(path, pnginfo=metadata)


def test_schedule_override_of_bundled_model_is_recorded_and_reproduced_with_warning():
    flags = ["--schedule=cosine", "--precision=float32", "--picture=shape:heart", "--steps=2"]
    run_command("noising", *flags, "--out=figure.png")
    assert Record.read(Path("figure.png")).overrides == {"schedule": "cosine"}
    assert_redo_reproduces("figure.png")
    run_command("redo", "figure.png", "--out=figure.html")
    assert "schedule = cosine contradicts the checkpoint" in Path("figure.html").read_text("utf-8")


def test_redo_reproduces_python_schedule_and_prediction_overrides(tiny_directory):
    schedule = dd.Schedule.linear(500, 1e-3, 0.03)
    model = dd.load(tiny_directory, "cpu", "float32", schedule=schedule, prediction="sample")
    dd.figure("step", model, picture="shape:heart").save("figure.png")
    assert_redo_reproduces("figure.png", "--model", tiny_directory)


def test_null_label_flag_selects_unconditional_class_and_is_reproduced():
    unet = save_random_checkpoint("model", num_class_embeds=3)
    flags = ["--model=model", "--null-label=0", "--label=2", "--scale=2"]
    run_command(*STEP_ARGUMENTS, *flags, "--out=figure.png")
    assert Record.read(Path("figure.png")).overrides == {"null_label": 0}
    assert_redo_reproduces("figure.png", "--model=model")

    run_command("redo", "figure.png", "--model=model", "--out=figure.npz")
    arrays = np.load("figure.npz")
    x_t, t = torch.tensor(arrays["guess_x_t"][0]), int(arrays["guess_t"][0])
    unconditional, conditional = (unet(x_t, t, torch.tensor([index])).sample for index in (0, 2))
    np.testing.assert_allclose(
        arrays["guess_eps"][0], unconditional + 2 * (conditional - unconditional), atol=1e-4
    )


def test_redo_of_format_3_figure_requires_repeating_override_flags(tiny_directory):
    run_command(*STEP_ARGUMENTS, "--model", tiny_directory, "--schedule=cosine", "--out=figure.png")
    expected = Path("figure.png").read_bytes()
    rewrite_record("figure.png", ["overrides"], format=3)
    with pytest.raises(ValueError, match="--schedule or --prediction, repeat those flags"):
        run_command("redo", "figure.png", "--model", tiny_directory, "--out=redone.png")
    run_command(
        "redo", "figure.png", "--model", tiny_directory, "--schedule=cosine", "--out=redone.png"
    )
    assert Path("redone.png").read_bytes() == expected


def test_redo_rejects_flag_that_contradicts_record(tiny_directory):
    run_command(*STEP_ARGUMENTS, "--model", tiny_directory, "--schedule=cosine", "--out=figure.png")
    with pytest.raises(ValueError, match="Omit --schedule"):
        run_command(
            "redo", "figure.png", "--model", tiny_directory, "--schedule=linear", "--out=redone.png"
        )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"name": "someone/model"}, "corrupt"),
        ({"schedule": {"a": 1}}, "corrupt"),
        ({"schedule": 5}, "schedule must be one of"),
        ({"prediction": [0.1]}, "prediction must be one of"),
    ],
)
def test_redo_rejects_invalid_recorded_overrides(tiny_directory, overrides, message):
    run_command(*STEP_ARGUMENTS, "--model", tiny_directory, "--out=figure.png")
    rewrite_record("figure.png", overrides=overrides)
    with pytest.raises(ValueError, match=message):
        run_command("redo", "figure.png", "--model", tiny_directory, "--out=redone.png")


def test_default_model_and_redo_ignore_local_checkpoint_with_same_name(tiny_directory):
    shutil.copytree(tiny_directory, "faces-64")
    run_command(*STEP_ARGUMENTS, "--out=figure.png")
    assert Record.read(Path("figure.png")).model_identity == "ba21272084392560"
    assert_redo_reproduces("figure.png")
