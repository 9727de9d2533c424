"""The files in examples/, on tiny networks, through Python, the command line and the page."""

import base64
import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import ddim_demo as dd
from ddim_demo.cli.model_file import load_model_flag
from ddim_demo.evaluation.results import Curves
from ddim_demo.serving.context import ServerContext
from ddim_demo.tabs import TABS
from ddim_demo.web.handlers import Handlers
from ddim_demo.web.locale import LanguageResolver
from ddim_demo.web.uploads import UploadStore
from tests.support import pipelines
from tests.support.examples import (
    EXAMPLES_DIRECTORY,
    call_load_model,
    copy_example,
    enter_directory,
    load_example,
    run_script,
    save_lucidrains_checkpoint,
    save_openai_checkpoint,
)
from tests.support.helpers import run_command
from tests.support.images import make_disc_images

pytestmark = pytest.mark.slow

TRAINABLE_EXAMPLES = ["tutorial_unet", "class_conditional_unet", "latent_unet", "flow_unet"]
EXAMPLES = [*TRAINABLE_EXAMPLES, "lucidrains_unet", "openai_unet", "stable_diffusion"]
TAB_SETTINGS = {
    "compare": {"ddpm_steps": 3, "ddim_steps": 2},
    "invert": {"steps": 2, "refine": 1, "picture": "shape:heart"},
    "edit": {"picture": "shape:heart", "level": 100},
    "interpolate": {"steps": 2, "frames": 3},
    "quality": {"calls": 2},
}


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """Return a directory with two classes of eight images, and one image without a class."""
    directory = tmp_path_factory.mktemp("images")
    subdirectories = ["cat"] * 8 + ["dog"] * 8 + [""]
    for index, image in enumerate(make_disc_images(len(subdirectories), seed=0)):
        (directory / subdirectories[index]).mkdir(exist_ok=True)
        dd.to_image(image[None]).save(directory / subdirectories[index] / f"{index}.png")
    return directory


def prepare_example(name, directory):
    """Write the files that the example loads, and return the path of its edited copy."""
    match name:
        case "lucidrains_unet":
            constants, _ = save_lucidrains_checkpoint(directory)
        case "openai_unet":
            constants, _ = save_openai_checkpoint(directory)
        case "stable_diffusion":
            pipelines.make_stable_diffusion_pipeline(directory).save_pretrained(directory / "sd")
            constants = {"PIPELINE_NAME": "sd", "PROMPTS": pipelines.PROMPTS}
        case "latent_unet":
            torch.manual_seed(0)
            pipelines.make_autoencoder().save_pretrained(directory / "vae")
            constants = {"VAE_NAME": "vae", "LATENT_SHAPE": (4, 8, 8)}
        case _:
            constants = {"IMAGE_SIZE": 16}
    return copy_example(name, directory, constants)


@pytest.fixture(scope="module", params=EXAMPLES)
def example_path(request, tmp_path_factory, image_directory):
    path = prepare_example(request.param, tmp_path_factory.mktemp(request.param))
    if request.param in TRAINABLE_EXAMPLES:
        run_script(path, image_directory, "--steps", 2)
    return path


@pytest.fixture(scope="module")
def model(example_path):
    return call_load_model(example_path)


@pytest.fixture(scope="module")
def page_handlers(example_path):
    with enter_directory(example_path.parent):
        page_model = load_model_flag(f"{example_path}:load_model", None, "auto")
    server_context, resolve_language = (
        ServerContext([page_model.copy_with_name("example")]),
        LanguageResolver("en"),
    )
    return Handlers(server_context, UploadStore(resolve_language), resolve_language)


def run_example_command(example_path, *arguments):
    with enter_directory(example_path.parent):
        run_command(*arguments, "--model", f"{example_path.name}:load_model")


def format_flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def read_outputs(npz_content):
    """Return the final state of each job in an exported .npz."""
    with np.load(io.BytesIO(npz_content)) as arrays:
        return {key: arrays[key] for key in arrays if key.endswith("_end")}


def assert_outputs_match(actual, expected):
    # The quality command also measures curves, so it has one more output: the baseline's images.
    assert actual.keys() >= expected.keys() and len(expected) >= 2
    for key, output in expected.items():
        assert np.isfinite(output).all() and output.std() > 0
        np.testing.assert_allclose(actual[key], output, atol=1e-3 * np.abs(output).max())


def test_every_example_is_tested_and_documented():
    assert {path.stem for path in EXAMPLES_DIRECTORY.glob("*.py")} == set(EXAMPLES)
    readme = (EXAMPLES_DIRECTORY / "README.md").read_text("utf-8")
    assert all(f"({name}.py)" in readme for name in EXAMPLES)


@pytest.mark.parametrize("command", TAB_SETTINGS)
def test_python_command_line_and_page_agree(example_path, model, page_handlers, command):
    settings = TAB_SETTINGS[command]
    expected = read_outputs(dd.figure(command, model, progress=False, **settings).to_bytes("npz"))

    flags = format_flags(settings) + (["--samples=8", "--steps=1"] if command == "quality" else [])
    run_example_command(example_path, command, *flags, f"--out={command}.npz")
    command_outputs = read_outputs(example_path.with_name(f"{command}.npz").read_bytes())
    assert_outputs_match(command_outputs, expected)

    http_request = SimpleNamespace(
        session_hash="session", headers={}, query_params={}, client=SimpleNamespace(host="::1")
    )
    payload = {"model": "example", "settings": settings, "format": "npz", **vars(model.guidance)}
    *_, message = page_handlers.stream_run(TABS[command], payload, http_request)
    assert message["state"] == "done", message["status"]
    response = page_handlers.export_figure(TABS[command], payload, http_request)
    assert_outputs_match(read_outputs(base64.b64decode(response["content"])), expected)


def test_quality_measures_against_reference_images(model, image_directory):
    figure = dd.quality(
        model, {"DDIM": dd.DDIM}, data=image_directory, steps=[2], samples=8, long_steps=3, calls=2
    )
    curves = Curves.model_validate(figure.record.settings["curves"])
    (point,) = curves.curves[0].points
    assert point.calls == 2 * model.guidance.network_call_count
    assert point.distance[0] > curves.floor[0] > 0  # An untrained network is far from the data.


def test_redo_reproduces_figure(example_path):
    flags = format_flags(TAB_SETTINGS["interpolate"])
    run_example_command(example_path, "interpolate", *flags, "--out=original.png")
    run_example_command(example_path, "redo", "original.png", "--out=redone.png")
    original, redone = (example_path.with_name(name) for name in ("original.png", "redone.png"))
    assert np.array_equal(Image.open(original), Image.open(redone))


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "stable_diffusion"])
def test_missing_weights_are_an_error(tmp_path, name):
    path = prepare_example(name, tmp_path)
    for weights_path in tmp_path.rglob("*.pt"):
        weights_path.unlink()
    with pytest.raises(FileNotFoundError, match=r"\.pth?'"):
        call_load_model(path)


@pytest.mark.parametrize("name", ["tutorial_unet", "flow_unet"])
def test_training_learns_the_data(tmp_path, name):
    """With one image as the data, a correct loss and wrapper recover it from a noisy copy."""
    Image.new("RGB", (8, 8), (200, 40, 90)).save(tmp_path / "image.png")
    path = copy_example(name, tmp_path, {"IMAGE_SIZE": 8})
    run_script(path, tmp_path, "--steps", 100)
    model = call_load_model(path)
    x_0 = dd.read_image(tmp_path / "image.png", model).to(model.device)
    x_t = model.schedule.add_noise(x_0, dd.noise(model, range(4)), 400)
    x0_hat = dd.final(dd.sample(model, x_t, dd.DDIM(), levels=[400]))
    assert (x0_hat - x_0).square().mean() < 0.1 * (x_t - x_0).square().mean()


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("tutorial_unet", ["missing"], "must contain image files, got missing"),
        ("tutorial_unet", [".", "--steps=0"], "--steps must be at least 1, got 0"),
        ("flow_unet", ["."], "flow.pth already exists"),
        ("class_conditional_unet", ["."], "must have a subdirectory of images for each class"),
    ],
)
def test_training_rejects_invalid_arguments(tmp_path, capsys, name, arguments, message):
    Image.new("RGB", (8, 8)).save(tmp_path / "image.png")
    (tmp_path / "flow.pth").write_text("earlier weights")
    with pytest.raises(SystemExit) as error:
        run_script(copy_example(name, tmp_path, {}), *arguments)
    assert message in capsys.readouterr().err + str(error.value)
    assert [path.read_text() for path in tmp_path.glob("*.pth")] == ["earlier weights"]


def test_class_names_come_from_subdirectories(tmp_path, image_directory):
    path = prepare_example("class_conditional_unet", tmp_path)
    run_script(path, image_directory, "--steps", 1)
    model = call_load_model(path)
    assert (model.labels, model.null_label) == (("cat", "dog"), 2)


def test_openai_example_follows_its_flags(tmp_path):
    flags = {"class_cond": True, "rescale_timesteps": True, "diffusion_steps": 4000}
    constants, network = save_openai_checkpoint(tmp_path, **flags)
    model = load_example("openai_unet", tmp_path, constants)
    x = dd.noise(model, [0]).cpu()
    expected_eps, _variance = network(x, torch.tensor([500.0]), torch.tensor([207])).chunk(2, 1)
    torch.testing.assert_close(dd.guided(model, 207)(x, 2000).cpu(), expected_eps)
    assert model.schedule.T == 4000
