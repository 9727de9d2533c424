"""Resolving a model's name, and reading its files."""

import ast
import json
import shutil
from pathlib import Path

import diffusers
import pytest
import safetensors.torch
import torch

import ddim_demo as dd
from ddim_demo.models.checkpoint import weights
from ddim_demo.models.checkpoint.io import open_checkpoint
from ddim_demo.models.checkpoint.resolve import (
    DEFAULT_MENU,
    get_public_name,
    list_bundled_models,
    locate_checkpoint,
)
from ddim_demo.utils.errors import UserError
from tests.support.helpers import save_random_checkpoint

WEIGHT_FILE = "unet/diffusion_pytorch_model.safetensors"
FACES_IDENTITY = "ba21272084392560"


def load_float32(*name):
    return dd.load(*name, device="cpu", precision="float32")


def replace_weights(directory):
    """Atomically replace the checkpoint's weights with different ones, as `train` does."""
    tensors = safetensors.torch.load((directory / WEIGHT_FILE).read_bytes())
    tensors["conv_out.bias"] += 1
    safetensors.torch.save_file(tensors, directory / "new")
    (directory / "new").replace(directory / WEIGHT_FILE)


def test_identity_describes_loaded_weights(tiny, tiny_directory, tmp_path, monkeypatch):
    directory = shutil.copytree(tiny_directory, tmp_path / "copy")
    with monkeypatch.context() as patch:
        # `_check_weights` runs directly after the files are parsed.
        patch.setattr(weights, "_check_weights", lambda *_: replace_weights(directory))
        model = load_float32(directory)
    x = dd.noise(tiny, [0])
    assert torch.equal(model(x, 9), tiny(x, 9))
    assert (
        model.provenance.identity
        == tiny.provenance.identity
        != load_float32(directory).provenance.identity
    )


def test_checkpoint_network_matches_cached_identity(tiny, tiny_directory, tmp_path):
    checkpoint = open_checkpoint(shutil.copytree(tiny_directory, tmp_path / "copy"))
    assert checkpoint.get_identity() == tiny.provenance.identity
    replace_weights(tmp_path / "copy")
    assert torch.equal(checkpoint.get_network().conv_out.bias, tiny.network.conv_out.bias)


def test_source_files_lists_every_file_of_sharded_pipeline(tmp_path, monkeypatch):
    unet = save_random_checkpoint(tmp_path / "model")
    shutil.rmtree(tmp_path / "model/unet")
    unet.save_pretrained(tmp_path / "model/unet", max_shard_size="30KB")
    monkeypatch.chdir(tmp_path)
    expected = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert sorted(load_float32("model").provenance.source_files) == expected


@pytest.fixture
def shadowing_directory(tiny_directory, tmp_path, monkeypatch):
    """Change to a directory that has a checkpoint under each bundled model's name."""
    for name in list_bundled_models():
        shutil.copytree(tiny_directory, tmp_path / name)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("shadowing_directory")
def test_ambiguous_name_is_rejected_and_explicit_forms_load(tiny):
    with pytest.raises(UserError, match=r"Pass \./faces-64 for .* bundled:faces-64 for"):
        load_float32("faces-64")
    assert load_float32("./faces-64").provenance.identity == tiny.provenance.identity
    assert load_float32(Path("faces-64")).provenance.identity == tiny.provenance.identity
    model = load_float32("bundled:faces-64")
    assert (model.name, model.provenance.identity) == ("faces-64", FACES_IDENTITY)


@pytest.mark.usefixtures("shadowing_directory")
def test_defaults_select_bundled_models_in_any_directory():
    assert load_float32().provenance.identity == FACES_IDENTITY
    assert {
        get_public_name(source): locate_checkpoint(source) for source in DEFAULT_MENU[:2]
    } == list_bundled_models()


def test_bundled_name_is_unambiguous_without_local_checkpoint(tmp_path, monkeypatch):
    (tmp_path / "faces-64").mkdir()  # Such as a directory of training images.
    for directory in (tmp_path, list_bundled_models()["faces-64"].parent):
        monkeypatch.chdir(directory)
        assert locate_checkpoint("faces-64") == list_bundled_models()["faces-64"]
    with pytest.raises(UserError, match="Model 'bundled:other' was not found"):
        locate_checkpoint("bundled:other")


@pytest.mark.parametrize("name", ["weights.pth", "weights.pt", "last.ckpt", "model.safetensors"])
@pytest.mark.parametrize("other_config", [None, {"lr": 0.001}])
def test_weights_without_diffusers_config_suggest_wrap(tmp_path, name, other_config):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / name)
    if other_config:
        (tmp_path / "config.json").write_text(json.dumps(other_config))
    with pytest.raises(UserError, match=rf"^{name} is not part of .*dd\.wrap\("):
        load_float32(tmp_path / name)
    with pytest.raises(UserError, match=r"not a diffusers checkpoint.*dd\.wrap\("):
        load_float32(tmp_path)


def list_beta_scheduler_defaults():
    """Return the default config of each diffusers scheduler that has a `beta_schedule`.

    The source is parsed, since some schedulers can be imported only with scipy or torchsde.
    """
    configs = []
    for file in sorted(Path(diffusers.schedulers.__file__).parent.glob("scheduling_*.py")):
        for node in ast.parse(file.read_text("utf-8")).body:
            for method in node.body if isinstance(node, ast.ClassDef) else ():
                if getattr(method, "name", None) == "__init__":
                    pairs = zip(method.args.args[::-1], method.args.defaults[::-1], strict=False)
                    sources = {argument.arg: ast.unparse(default) for argument, default in pairs}
                    if "beta_schedule" in sources:
                        config = {key: eval(source) for key, source in sources.items()}
                        configs.append(config | {"_class_name": node.name})
    return configs


def test_sampling_options_of_every_diffusers_scheduler_are_ignored(tmp_path):
    training_config = {
        "beta_schedule": "squaredcos_cap_v2",  # The only one that every scheduler has.
        "beta_start": 1e-4,
        "beta_end": 0.02,
        "snr_shift_scale": 1.0,
    }
    save_random_checkpoint(tmp_path, {"beta_schedule": training_config["beta_schedule"]})
    expected_identity, identities = load_float32(tmp_path).provenance.identity, {}
    for defaults in list_beta_scheduler_defaults():
        config = {key: training_config.get(key, value) for key, value in defaults.items()}
        (tmp_path / "scheduler/scheduler_config.json").write_text(json.dumps(config))
        identities[config["_class_name"]] = load_float32(tmp_path).provenance.identity
    assert {"RePaintScheduler", "LCMScheduler", "DPMSolverSDEScheduler"} <= identities.keys()
    assert set(identities.values()) == {expected_identity}


def test_pipeline_with_repaint_scheduler_loads(tmp_path):
    unet = save_random_checkpoint(tmp_path / "ddpm")
    scheduler = diffusers.RePaintScheduler.from_pretrained(tmp_path / "ddpm/scheduler", eta=0.5)
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(tmp_path / "repaint")
    assert (
        load_float32(tmp_path / "repaint").provenance.identity
        == load_float32(tmp_path / "ddpm").provenance.identity
    )
