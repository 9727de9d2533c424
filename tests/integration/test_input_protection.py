"""Tests that no interface overwrites a file that its output was computed from."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import ddim_demo as dd
from ddim_demo.evaluation.results import QUALITY_FILE_NAME
from ddim_demo.figures.record import Record
from ddim_demo.models.checkpoint.resolve import list_bundled_models
from tests.support.helpers import run_command
from tests.support.images import make_disc_images

OVERWRITE_ERROR = "would replace the input"
MEASUREMENT_FLAGS = ("--samples=8", "--steps=1", "--long-steps=1", "--calls=1")
CHECKPOINT_FILES = (
    "model_index.json",
    "scheduler/scheduler_config.json",
    "unet/config.json",
    "unet/diffusion_pytorch_model.safetensors",
)


@pytest.fixture(autouse=True)
def enter_work_directory(tmp_path, tiny_directory, monkeypatch):
    """Change to a directory with the checkpoint `model`, the image `input.png` and `images/`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shutil.copytree(tiny_directory, "model")
    Path("images").mkdir()
    for index, image in enumerate(make_disc_images(10, 0)):
        dd.to_image(image).save(f"images/{index}.png")
    dd.to_image(make_disc_images(1, 1)).save("input.png")


def run_with_model(*arguments):
    return run_command(*arguments, "--model=model", "--precision=float32")


def assert_input_protected(input_path, write_output):
    content = Path(input_path).read_bytes()
    with pytest.raises(ValueError, match=OVERWRITE_ERROR):
        write_output()
    assert Path(input_path).read_bytes() == content


def forbid_sampling(monkeypatch):
    def fail_test(*_):
        pytest.fail("sampling started before the output was checked")

    monkeypatch.setattr("ddim_demo.models.unet_model.UNetModel.predict_eps", fail_test)


@pytest.fixture(params=["same", "absolute", "tilde", "parent", "symlink", "directory", "hard link"])
def make_alias(request):
    """Return a function that gives another path to the same file, with the suffix .png."""

    def make_alias(path):
        alias = Path("alias.png")
        match request.param:
            case "symlink":
                alias.symlink_to(path)
            case "hard link":
                alias.hardlink_to(path)
            case "directory":
                Path("linked").symlink_to(".")
                alias = Path("linked", path)
            case path_form:
                prefixes = {"same": "", "absolute": Path.cwd(), "tilde": "~", "parent": "new/.."}
                alias = Path(prefixes[path_form], path)
        return alias

    return make_alias


def test_save_rejects_every_alias_of_input_image(tiny, make_alias):
    figure = dd.figure("step", tiny, picture="input.png")
    assert_input_protected("input.png", lambda: figure.save(make_alias("input.png")))


def test_command_rejects_every_alias_of_input_image(make_alias, monkeypatch):
    forbid_sampling(monkeypatch)
    arguments = ["step", "--picture=input.png", "--out", make_alias("input.png")]
    assert_input_protected("input.png", lambda: run_with_model(*arguments))


@pytest.mark.parametrize("flag", ["--out", "--json"])
def test_quality_rejects_every_alias_of_reference_image(make_alias, flag, monkeypatch):
    forbid_sampling(monkeypatch)
    outputs = {"--out": "figure.png", flag: make_alias("images/0.png")}
    arguments = ["quality", "--data=images", *(f"{key}={path}" for key, path in outputs.items())]
    assert_input_protected("images/0.png", lambda: run_with_model(*arguments))


def test_symlinked_reference_image_is_protected(monkeypatch):
    forbid_sampling(monkeypatch)
    Path("images/linked.png").symlink_to("../input.png")
    assert_input_protected(
        "input.png", lambda: run_with_model("quality", "--data=images", "--out=input.png")
    )


@pytest.mark.parametrize("setting", ["picture", "painted", "mask"])
@pytest.mark.parametrize("argument_type", ["path", "Pillow image", "converted", "tensor"])
def test_save_protects_input_image_of_any_argument_type(tiny, setting, argument_type, monkeypatch):
    image_path = Path("input.png").absolute()
    with Image.open("input.png") as pil_image:
        arguments = {
            "path": Path("input.png"),
            "Pillow image": pil_image,
            "converted": pil_image.convert("RGB"),
            "tensor": dd.read_image("input.png", tiny),
        }
        settings = {"picture": "shape:heart", "level": 0, setting: arguments[argument_type]}
        figure = dd.figure("edit", tiny, **settings)
    monkeypatch.chdir("images")
    assert_input_protected(image_path, lambda: figure.save(image_path))


def test_quality_figure_protects_every_reference_image(tiny):
    for index, image in enumerate(make_disc_images(10, 2)):  # More images than the figure embeds.
        dd.to_image(image).save(f"images/more-{index}.png")
    figure = dd.quality(tiny, {"DDIM": dd.DDIM}, data="images", steps=[1], samples=8, calls=1)
    for path in Path("images").iterdir():
        assert_input_protected(path, lambda path=path: figure.save(path))


def test_redo_protects_source_of_embedded_image(monkeypatch):
    run_with_model("step", "--picture=input.png", "--out=figure.png")
    forbid_sampling(monkeypatch)
    assert_input_protected(
        "input.png", lambda: run_command("redo", "figure.png", "--model=model", "--out=input.png")
    )


@pytest.mark.parametrize("name", CHECKPOINT_FILES)
def test_checkpoint_files_are_protected_in_every_interface(name, monkeypatch):
    path = Path("model", name)
    Path("link.png").symlink_to(path)
    figure = dd.figure("step", dd.load("model", "cpu", "float32"), picture="shape:heart")
    figure.save("figure.png")
    forbid_sampling(monkeypatch)
    assert_input_protected(path, lambda: figure.save("link.png"))
    assert_input_protected(path, lambda: run_with_model("step", "--out=link.png"))
    assert_input_protected(path, lambda: run_with_model("quality", "--out=new.png", "--json", path))
    assert_input_protected(
        path, lambda: run_command("redo", "figure.png", "--model=model", "--out=link.png")
    )


def test_json_flag_protects_stored_curves(monkeypatch):
    stored_path = Path(
        shutil.copy(list_bundled_models()["cartoon-64"] / QUALITY_FILE_NAME, "stored.json")
    )
    for module in ("evaluation.results", "cli.quality"):
        monkeypatch.setattr(f"ddim_demo.{module}.list_bundled_files", lambda _: [stored_path])
    arguments = ["--model=cartoon-64", "--precision=float32", "--calls=1", "--out=figure.npz"]
    assert_input_protected(
        stored_path, lambda: run_command("quality", *arguments, "--json", stored_path)
    )


def test_out_and_json_must_differ():
    with pytest.raises(ValueError, match="--out and --json name the same file"):
        run_with_model("quality", *MEASUREMENT_FLAGS, "--out=a.png", "--json=images/../a.png")


def test_quality_can_be_rerun_with_its_outputs_in_the_data_directory():
    outputs = ["--out=images/figure.png", "--json=images/curves.json"]
    sources = []
    for _ in range(2):
        run_with_model("quality", "--data=images", *MEASUREMENT_FLAGS, *outputs)
        curves = json.loads(Path("images/curves.json").read_text())
        assert curves["real_pictures"] == 10
        sources.append(curves["data"])
    assert sources[0] == sources[1]


def test_figure_overwrites_its_previous_output(tiny):
    for seed in (1, 2):
        run_with_model("step", "--picture=input.png", "--seed", seed, "--out=command.png")
        dd.figure("step", tiny, picture="input.png", seed=seed).save("library.png")
        for name in ("command.png", "library.png"):
            assert Record.read(Path(name)).settings["seed"] == seed
