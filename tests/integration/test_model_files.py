"""`--model file.py:function`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import ddim_demo as dd
from ddim_demo.cli import app
from ddim_demo.cli.model_file import load_model_flag
from ddim_demo.evaluation.results import load_stored_curves
from ddim_demo.figures.record import Record
from ddim_demo.serving.context import ServerContext
from ddim_demo.utils.errors import UserError
from ddim_demo.web import server
from tests.support.helpers import run_command, run_python

SOURCE = """
from pathlib import Path

import ddim_demo as dd

Path(__file__).with_name("imported").touch()


def load_model():
    weight = float(Path(__file__).with_name("weight.txt").read_text())
    return dd.wrap(
        lambda x, t, y: x + weight * x.flip(1) / (1 + y.view(-1, 1, 1, 1)),
        dd.Schedule.linear(),
        (4, 8, 8),
        "v",
        labels=["cat", "dog"],
        null_label=2,
        decode=lambda latents: latents[:, :3].tanh(),
    )


def load_guided_model():
    return dd.guided(load_model(), "dog", 2)


def load_class_function():
    weight = float(Path(__file__).with_name("weight.txt").read_text())
    network = lambda x, t, y: x + weight * (y == 1).view(-1, 1, 1, 1)
    return dd.wrap(network, dd.Schedule.linear(), (1, 4, 4), "v", labels=["cat", "dog"])


def load_half_module():
    import torch

    class Network(torch.nn.Linear):
        def forward(self, x, t):
            return super().forward(x)

    network = Network(4, 4, bias=False)
    network.weight.data[:] = float(Path(__file__).with_name("weight.txt").read_text())
    return dd.wrap(network.half(), dd.Schedule.linear(), (1, 4, 4), "v")


def load_network():
    return lambda x, t: x
"""
MODEL_FLAG = "--model=code/network.py:load_model"
COMPARE = "compare", "--ddpm-steps=2", "--ddim-steps=2"


@pytest.fixture(autouse=True)
def model_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("code").mkdir()
    Path("code/network.py").write_text(SOURCE)
    Path("code/weight.txt").write_text("0.1")


def load_file(source="code/network.py:load_model"):
    return load_model_flag(source, None, "auto")


def test_redo_asks_for_the_model_and_reproduces_the_figure():
    run_command(*COMPARE, MODEL_FLAG, "--label=dog", "--scale=2", "--out=first.png")
    assert Record.read(Path("first.png")).model == "network.py:load_model"
    Path("code/imported").unlink()
    with pytest.raises(UserError, match=r"'network\.py:load_model'.* --model file\.py:function"):
        run_command("redo", "first.png", "--out=second.png")
    assert not Path("code/imported").exists()
    run_command("redo", "first.png", MODEL_FLAG, "--out=second.png")
    assert np.array_equal(Image.open("first.png"), Image.open("second.png"))


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("weight.txt", "0.1", "0.11"),
        ("network.py", "linear", "scaled_linear"),
        ("network.py", '"v"', '"sample"'),
        ("network.py", "tanh", "sin"),
    ],
)
def test_redo_refuses_a_model_with_other_outputs(file, old, new):
    dd.figure("compare", load_file(), ddpm_steps=2, ddim_steps=2).save("first.png")
    path = Path("code", file)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match="is another model"):
        run_command("redo", "first.png", MODEL_FLAG, "--out=second.npz")


def test_redo_accepts_edited_comments_and_other_rounding():
    run_command(*COMPARE, MODEL_FLAG, "--out=first.png")
    Path("code/network.py").write_text(f"# A comment.\n{SOURCE}")
    Path("code/weight.txt").write_text("0.100001")
    run_command("redo", "first.png", MODEL_FLAG, "--out=second.npz")
    assert json.loads(np.load("second.npz")["record"].item())["wrapped"]


def test_measured_curves_are_found_until_the_weights_change():
    run_command(
        "quality", MODEL_FLAG, "--samples=8", "--steps=1,2", "--calls=2", "--out=curves.npz"
    )
    assert load_stored_curves(load_file()).samples == 8
    Path("code/weight.txt").write_text("0.2")
    assert load_stored_curves(load_file()) is None


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ("dog", 2)),
        (["--label=cat"], ("cat", 2)),
        (["--label=0"], ("cat", 2)),
        (["--scale=5"], ("dog", 5)),
    ],
)
def test_flags_override_only_their_part_of_the_files_guidance(flags, expected):
    run_command(*COMPARE, "--model=code/network.py:load_guided_model", *flags, "--out=figure.npz")
    record = json.loads(np.load("figure.npz")["record"].item())
    assert (record["label"], record["scale"]) == expected


@pytest.mark.parametrize(
    ("flags", "new_weight"),
    [
        (["--model=code/network.py:load_class_function", "--label=dog"], "0.5"),
        (["--model=code/network.py:load_half_module"], "0.101"),
    ],
    ids=["one class", "float16"],
)
def test_changed_weights_are_not_resumed_redone_or_cached(flags, new_weight):
    sample_arguments = "sample", *flags, "--steps=2", "--count=2", "--out=samples"
    quality_arguments = "quality", *flags, "--samples=8", "--steps=2", "--calls=2"
    run_command(*sample_arguments)
    run_command("invert", *flags, "--steps=2", "--out=first.png")
    run_command("redo", "first.png", flags[0], "--out=second.npz")
    run_command(*quality_arguments, "--out=first.csv", "--json=first.json")
    Path("code/weight.txt").write_text(new_weight)
    with pytest.raises(UserError, match="another model"):
        run_command(*sample_arguments)
    with pytest.raises(UserError, match="another model"):
        run_command("redo", "first.png", flags[0], "--out=second.npz")
    run_command(*quality_arguments, "--out=second.csv", "--json=second.json")
    first, second = (json.loads(Path(f"{name}.json").read_text()) for name in ("first", "second"))
    assert first["curves"] != second["curves"]


def test_no_output_replaces_the_model_file():
    with pytest.raises(UserError, match=r"network\.py"):
        run_command("quality", MODEL_FLAG, "--samples=8", "--out=a.csv", "--json=code/network.py")
    assert Path("code/network.py").read_text() == SOURCE


def test_page_loads_the_file_once_and_reuses_results(monkeypatch):
    contexts = []
    monkeypatch.setattr(server, "serve", lambda context, *_, **__: contexts.append(context))
    run_command("--model=code/network.py:load_guided_model", "--model=cartoon-64")
    assert contexts[0].models.names == ["network.py:load_guided_model", "cartoon-64"]
    model = contexts[0].models.fetch_model("network.py:load_guided_model").result()
    assert (model.guidance.label, model.guidance.scale) == ("dog", 2)
    assert model.resolve_identity().cache_key == model.resolve_identity().cache_key


@pytest.mark.parametrize(
    "load",
    [
        dd.load,
        lambda source: ServerContext([source]),
        lambda source: ServerContext(["faces-64"], "cpu", "float32").models.fetch_model(source),
        lambda source: CliRunner(env={"DDIM_DEMO_MODELS": source}).invoke(
            app, catch_exceptions=False
        ),
    ],
    ids=["load", "launch", "request", "environment"],
)
def test_only_the_flag_runs_code(load):
    with pytest.raises(UserError, match=r"network\.py:load_model"):
        load("code/network.py:load_model")
    assert not Path("code/imported").exists()


def test_record_that_names_a_file_does_not_run_it(tiny):
    name = "code/network.py:load_model"
    dd.figure("compare", tiny.copy_with_name(name), ddpm_steps=2, ddim_steps=2).save("figure.png")
    with pytest.raises(UserError, match="not bundled"):
        run_command("redo", "figure.png", "--out=second.png")
    assert not Path("code/imported").exists()


def test_file_runs_like_a_script_with_siblings_dataclasses_and_no_arguments():
    Path("code/sibling_shape.py").write_text("SHAPE = 1, 4, 4")
    Path("code/script.py").write_text(
        "import argparse, dataclasses, ddim_demo as dd\n"
        "from sibling_shape import SHAPE\n"
        "argparse.ArgumentParser().parse_args()\n"
        "Config = dataclasses.make_dataclass('Config', [('size', 'int')], module=__name__)\n"
        "make = lambda: dd.wrap(lambda x, t: x, dd.Schedule.linear(), SHAPE, name='named')\n"
        "assert __name__ != '__main__'\n"
    )
    model = load_file("code/script.py:make")
    assert (model.name, model.shape) == ("named", (1, 4, 4))


@pytest.mark.slow
def test_exception_shows_only_the_users_traceback():
    Path("code/weight.txt").unlink()
    result = run_python(
        "from ddim_demo.__main__ import main; main()", *COMPARE, MODEL_FLAG, "--out=a.png"
    )
    assert result.returncode == 1
    assert 'network.py", line 10, in load_model' in result.stderr
    assert "FileNotFoundError" in result.stderr and "ddim_demo/cli" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model=code/network.py"], r"such as code.network\.py:load_model"),
        (["--model=code/absent.py:load_model"], r"no file code.absent\.py"),
        (["--model=code/network.py:absent"], "has no function absent"),
        (["--model=code/network.py:load_network"], r"load_network\(\) must return .* got function"),
        (["--model=code/broken.py:load_model"], r"(?s)broken\.py\", line 1.*SyntaxError"),
        ([MODEL_FLAG, "--schedule=cosine"], "--schedule cosine does not apply"),
        ([MODEL_FLAG, "--null-label=0"], "--null-label 0 does not apply"),
        ([MODEL_FLAG, "--label=bird"], "cat, dog.* got 'bird'"),
        *(
            ([f"--model=weights{suffix}"], r"--model file\.py:function.*tutorial_unet\.py")
            for suffix in (".pth", ".pt", ".ckpt")
        ),
        (["--model=pipeline"], r"wrap_pipeline.*examples/stable_diffusion\.py"),
    ],
)
def test_invalid_model_flag_names_the_cause(flags, message):
    Path("code/broken.py").write_text("def load_model(:")
    for suffix in (".pth", ".pt", ".ckpt"):
        torch.save({}, f"weights{suffix}")
    Path("pipeline/vae").mkdir(parents=True)
    Path("pipeline/vae/config.json").write_text("{}")
    with pytest.raises(UserError, match=message):
        run_command(*COMPARE, *flags, "--out=figure.png")
