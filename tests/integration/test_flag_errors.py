"""Tests that a command's error names the flag, the rejected value and the constraint."""

import re
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import ddim_demo as dd
from ddim_demo import cli
from ddim_demo.cli.options import add_flags
from ddim_demo.tabs import TABS
from ddim_demo.training.settings import TrainingSettings
from ddim_demo.utils.i18n import translate
from ddim_demo.utils.settings import Settings, define_setting
from tests.support.helpers import run_command

SETTINGS_BY_COMMAND = {**TABS, "train": TrainingSettings}


@pytest.fixture
def get_error(tiny_directory, tmp_path, monkeypatch):
    """Return a function that runs a command which must fail, and returns its message."""
    monkeypatch.chdir(tmp_path)

    def get_error(command, *flags):
        required_arguments = {"paths": [], "train": ["images"]}
        arguments = required_arguments.get(
            command, ["--model", tiny_directory, "--precision=float32"]
        )
        with pytest.raises(ValueError, match="--") as raised:
            run_command(command, *arguments, "--out=output.png", *flags)
        return str(raised.value)

    return get_error


@pytest.mark.parametrize("command", SETTINGS_BY_COMMAND)
def test_every_invalid_setting_is_reported_under_its_flag(get_error, command):
    specs = SETTINGS_BY_COMMAND[command].get_specs()
    # A bool flag takes no value, and --focus is a path that only the training run opens.
    names = [name for name, spec in specs.items() if spec.type is not bool and name != "focus"]
    assert names
    for name in names:
        flag = f"--{name.replace('_', '-')}"
        message = get_error(command, f"{flag}=bad!")
        assert re.match(f"(Invalid )?{flag} ", message) and "'bad!'" in message, message


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            "invert --steps 1,000",
            r"--steps must be an integer in \[1, 1000\], written without commas, got '1,000'\.",
        ),
        ("compare --eta 0,5", r"--eta must be a number in \[0, 1\], written without commas"),
        ("sweep --steps 1,000", "Invalid --steps '1,000': .* without thousands separators"),
        ("quality --steps 1,000", "--steps must be .* without thousands separators, got '1,000'"),
        ("compare --ddim-steps 1001", r"--ddim-steps must be .* in \[1, 1000\], got 1001"),
        ("compare --sampler x", "--sampler must be one of .*ddim.*, got 'x'"),
        (
            "sweep --steps 1,2,3,4,5,6,7,8,9",
            "Invalid --steps '1,2,3,4,5,6,7,8,9': Step counts must have at most 8",
        ),
        ("step --t 10 --s 20", "Invalid --s 20: .* below t = 10"),
        ("puzzles --t 10 --u 20", "Invalid --u 20: .* t > u > s"),
        ("step --picture shape:star", "Invalid --picture 'shape:star': .* shape:heart"),
        ("edit --mask absent.png", "Invalid --mask 'absent.png': There is no file"),
        ("step --out a.jpg", "Invalid --out 'a.jpg': .* one of png, pdf"),
        ("step --panel 0", "--panel must be a positive integer, got 0"),
        ("step --picture shape:heart --panel 99", r"Invalid --panel 99: .* in \[1, \d+\]"),
        ("step --picture shape:heart --moment 5", "Invalid --moment 5.0: .* no player"),
        ("step --lang xx", "Invalid --lang 'xx': .* one of en, zh"),
        ("step --device tpu", "Invalid --device 'tpu': .* cpu"),
        ("train --device tpu", "Invalid --device 'tpu': .* cpu"),
        ("step --schedule x", "Invalid --schedule 'x': .* one of cosine, linear"),
        ("step --prediction x", "Invalid --prediction 'x': .* one of epsilon, v"),
        ("step --model faces-64 --label x", "Invalid --label 'x': .* one of black hair"),
        (
            "step --model faces-64 --label glasses --scale 99",
            r"Invalid --scale 99.0: .* in \[0, 20\]",
        ),
        ("step --scale 2", "--scale 2 requires --label"),
        ("quality --samples 3", r"Invalid --samples 3: .* in \[8, 50000\]"),
        ("quality --steps 2,5000", r"Invalid --steps 5000: .* in \[1, 1000\]"),
        ("quality --long-steps 0", r"Invalid --long-steps 0: .* in \[1, 1000\]"),
        ("quality --curves-of x", "Invalid --curves-of 'x': .* one of .*ddim"),
        ("quality --data absent", "Invalid --data 'absent': .* Give a directory of images"),
    ],
)
def test_error_names_flag_value_and_constraint(get_error, arguments, expected):
    message = get_error(*arguments.split())
    assert re.match(expected, message), message


def test_image_flag_rejects_directory(get_error):
    Path("photos").mkdir()
    assert re.match(
        "Invalid --picture 'photos': .*directory", get_error("step", "--picture=photos")
    )


def test_data_flag_rejects_archive(get_error):
    Path("images.zip").touch()
    message = get_error("quality", "--data=images.zip")
    assert re.match(r"Invalid --data 'images\.zip': .* is a file, .* extract it", message)


def test_flag_error_is_translated(get_error):
    message = translate(get_error("noising", "--steps=1001"), "zh")
    assert message == "--steps必须是从 1 到 1000 的整数，而不是 1001。"


def test_library_error_names_setting_instead_of_flag(tiny):
    with pytest.raises(ValueError, match=r"^Steps must be an integer in \[1, 1000\], got 0"):
        dd.figure("noising", tiny, steps=0)


@pytest.mark.parametrize(
    ("hint", "role", "expected"),
    [
        ("", "default", "Source. [default: a]"),
        ("A hint", "default", "Source. A hint. [default: a]"),
        ("A full sentence.", "default", "<str> A full sentence. [default: a]"),
        ("", "image", "Source. An image file, or an example such as sample:3 or shape:heart."),
    ],
)
def test_help_line_is_well_formed_with_or_without_hint(hint, role, expected):
    class ExampleSettings(Settings):
        source: str = define_setting("a", "Source", hint, role=role)

    app = typer.Typer(rich_markup_mode=None)
    app.command()(add_flags(lambda **values: None, ExampleSettings))
    assert expected in " ".join(CliRunner().invoke(app, ["--help"]).output.split())


def test_internal_value_error_is_not_reported_as_user_error(monkeypatch):
    def raise_internal_error(**_):
        raise ValueError("internal")

    monkeypatch.setattr(cli, "configure_process", lambda: None)
    monkeypatch.setattr(cli, "app", raise_internal_error)
    with pytest.raises(ValueError, match="internal"):
        cli.main()
