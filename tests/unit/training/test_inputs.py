"""Training rejects unusable input before it writes anything, and names the cause."""

import os
import shlex
import signal
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import ddim_demo as dd
from ddim_demo.cli import app
from ddim_demo.images import dataset
from ddim_demo.utils.errors import UserError
from tests.support.helpers import run_command

FLAGS = ["--size=8", "--widths=8,16", "--groups=2", "--batch=2", "--device=cpu", "--steps=1"]


@pytest.fixture(autouse=True)
def work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_images(directory, count=2, low=0, high=255, dtype=np.uint8):
    os.makedirs(directory)  # noqa: PTH103
    for index in range(count):
        values = np.random.default_rng(index).uniform(low, high, (8, 8)).astype(dtype)
        Image.fromarray(values).save(f"{directory}/{index}.tiff")


def assert_rejected(tmp_path, pattern, *arguments):
    paths_before = set(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=pattern):
        run_command("train", *FLAGS, "--out", "runs/model", *arguments)
    assert set(tmp_path.rglob("*")) == paths_before


@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(1000, 1400, np.float32), (-1, 1, np.float32), (0, 1e6, np.int32)]
)
def test_values_that_would_be_clipped_are_rejected(tiny, tmp_path, caplog, low, high, dtype):
    save_images("images", low=low, high=high, dtype=dtype)
    with pytest.raises(UserError, match=r"0\.tiff has values from \S+ to \S+, but"):
        dd.read_image("images/0.tiff", tiny)
    assert_rejected(tmp_path, "contains no readable image", "images")
    assert "1.tiff has values from" in caplog.text


@pytest.mark.parametrize(("high", "max_uint8_value"), [(1400, 5), (4095, 16)])
def test_low_contrast_data_is_rejected_with_value_range(tmp_path, high, max_uint8_value):
    save_images("images", high=high, dtype=np.uint16)
    assert_rejected(tmp_path, f"no contrast.* from 0 to {max_uint8_value} of 255", "images")


@pytest.mark.parametrize(("high", "dtype"), [(1, np.float32), (65535, np.uint16)])
def test_full_range_float_and_16_bit_data_trains(high, dtype):
    save_images("images", high=high, dtype=dtype)
    assert "Trained to step 1" in run_command("train", "images", "--out", "model", *FLAGS)


def test_split_layout_is_rejected_and_suggested_directory_trains(tmp_path):
    for split in ("train", "Val"):
        save_images(f"split/{split}/cat", count=3)
        save_images(f"split/{split}/train", count=2)  # A class may be called "train".
    assert_rejected(tmp_path, r"splits \(Val, train\).* pass split/train ", "split", "--classes")
    output = run_command("train", "split/train", "--classes", "--out", "model", *FLAGS)
    assert output.startswith("Images: 5. Classes: cat (3), train (2).")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such a name")
def test_non_utf8_class_directory_is_rejected(tmp_path):
    save_images(os.fsdecode(b"images/" + "猫".encode("gbk") + b"\xff"))
    assert_rejected(tmp_path, r"class directory '.*\\xff' in images", "images", "--classes")


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["--size=28", "--widths=8,8,8,8"], "--size 28 must be a multiple of 8.* Use --size 32"),
        (["--size=10", "--patch-size=2"], "--size 10 must be a multiple of 4.* Use --size 12"),
        (["--widths=8,15"], "--widths 8,15 must be positive multiples of --groups 2"),
        (["--focus=images"], "images is a directory"),
    ],
)
def test_invalid_flag_error_names_flag_and_constraint(tmp_path, arguments, pattern):
    save_images("images")
    assert_rejected(tmp_path, pattern, "images", *arguments)


def test_archive_is_rejected_with_hint_to_extract(tmp_path):
    (tmp_path / "images.zip").write_bytes(b"PK")
    assert_rejected(tmp_path, r"images\.zip is a file.* extract it", "images.zip")


def test_rejected_run_leaves_no_lock_file(tmp_path):
    save_images("images")
    save_images("runs/model")
    assert_rejected(tmp_path, "is not empty", "images")


def test_focus_mask_is_never_overwritten_by_preview(tmp_path):
    save_images("images")
    run_command("train", "images", "--out", "runs/model", *FLAGS)
    focus = "--focus=runs/model/samples.png"
    assert_rejected(tmp_path, "would replace the input", "images", "--steps=2", focus)


@pytest.fixture
def default_sigint_handler():
    """A shell starts background jobs with SIGINT ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("default_sigint_handler")
def test_sigint_during_dataset_loading_exits_without_writing(tmp_path, monkeypatch):
    save_images("images", count=5)
    read_paths = []

    def read_and_interrupt(path, shape):
        read_paths.append(path)
        signal.raise_signal(signal.SIGINT)
        return torch.randn(1, *shape)

    monkeypatch.setattr(dataset, "read_pixels", read_and_interrupt)
    result = CliRunner().invoke(app, ["train", "images", "--out", "model", *FLAGS])
    assert (result.exit_code, len(read_paths)) == (130, 1)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("name", ["faces-64", "my model's run", "-x"])
def test_printed_command_loads_trained_model(name):
    save_images("images")
    output = run_command("train", "images", f"--out={name}", *FLAGS)
    _, flag, argument = shlex.split(output.partition("Try it: ")[2].splitlines()[0])
    assert flag == "--model" and not argument.startswith("-")
    assert dd.load(argument, "cpu", "float32").shape == (3, 8, 8)
