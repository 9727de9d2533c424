"""Checkpoint loading: agreement with diffusers, unsupported configs and corrupt files."""

import os
import shutil
import subprocess
import sys
import tempfile

import diffusers
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ddim_demo as dd
from tests.support.helpers import compute_relative_error, edit_json, save_random_checkpoint
from tests.support.models import generate_unet_configs
from tests.support.paths import REPOSITORY_ROOT

WEIGHT_FILE = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def checkpoint_directory(tiny_directory, tmp_path):
    """Return a copy of the tiny checkpoint that a test may modify."""
    return shutil.copytree(tiny_directory, tmp_path / "copy")


@settings(max_examples=30)
@given(generate_unet_configs(), st.integers(0, 999))
def test_unet_matches_diffusers_on_random_configs(config, t):
    with tempfile.TemporaryDirectory() as directory:
        unet = save_random_checkpoint(directory, **config)
        model = dd.load(directory, "cpu", "float32")
        x = dd.noise(model, [0, 1])
        assert compute_relative_error(model(x, t), unet(x, t).sample) < 1e-4


@pytest.mark.parametrize("t", [0, 400, 999])
def test_unet_matches_diffusers_on_cifar_weights(cifar, cifar_directory, t):
    unet = diffusers.UNet2DModel.from_pretrained(cifar_directory).requires_grad_(False)
    x = dd.noise(cifar, [t])
    assert compute_relative_error(cifar(x, t), unet(x, t).sample) < 1e-4


def test_unet_matches_diffusers_on_256_pixel_architecture(tmp_path):
    unet = save_random_checkpoint(
        tmp_path,
        sample_size=256,
        block_out_channels=(8, 8, 16, 16, 32, 32),
        down_block_types=("DownBlock2D",) * 4 + ("AttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D") + ("UpBlock2D",) * 4,
        layers_per_block=2,
        attention_head_dim=None,
        downsample_padding=0,
    )
    model = dd.load(tmp_path, "cpu", "float32")
    x = dd.noise(model, [0])
    assert compute_relative_error(model(x, 500), unet(x, 500).sample) < 1e-4


def test_diffusers_pipeline_matches_ddim_on_bundled_model():
    directory = REPOSITORY_ROOT / "checkpoints/cartoon-64"
    pipeline = diffusers.DDIMPipeline.from_pretrained(directory)
    expected = pipeline(
        generator=torch.manual_seed(3), num_inference_steps=10, output_type="np"
    ).images
    model = dd.load("cartoon-64", "cpu", "float32")
    actual = dd.final(dd.sample(model, dd.noise(model, [3]), dd.DDIM(10))).clamp(-1, 1) / 2 + 0.5
    assert compute_relative_error(actual.permute(0, 2, 3, 1), torch.from_numpy(expected)) < 1e-4
    assert sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) <= 10_000_000


def test_flat_layout_with_legacy_keys_in_bin_file_gives_same_output(
    tiny, checkpoint_directory, tmp_path
):
    flat_directory = tmp_path / "flat"
    flat_directory.mkdir()
    shutil.copy(checkpoint_directory / "scheduler/scheduler_config.json", flat_directory)
    (flat_directory / "config.json").write_text(
        (checkpoint_directory / "unet/config.json").read_text(), "utf-8-sig"
    )
    weights = safetensors.torch.load_file(checkpoint_directory / "unet" / WEIGHT_FILE)
    legacy_names = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    for current_name, legacy_name in legacy_names.items():
        weights = {key.replace(current_name, legacy_name): value for key, value in weights.items()}
    torch.save(weights, flat_directory / "diffusion_pytorch_model.bin")
    x = dd.noise(tiny, [0])
    assert (
        compute_relative_error(dd.load(flat_directory, "cpu", "float32")(x, 9), tiny(x, 9)) < 1e-5
    )


def test_trained_betas_define_schedule(tmp_path):
    save_random_checkpoint(tmp_path, {"num_train_timesteps": 3, "trained_betas": [0.1, 0.5, 0.9]})
    model = dd.load(tmp_path, "cpu", "float32")
    assert model.schedule.alpha_bar(2) == pytest.approx(0.9 * 0.5 * 0.1)
    assert [step.t for step in dd.sample(model, dd.noise(model, [0]), dd.DDPM())] == [2, 1, 0]


@pytest.mark.parametrize(
    "name", ["DDIM", "DDPM", "PNDM", "DPMSolverMultistep", "EulerDiscrete", "UniPCMultistep"]
)
def test_sampling_options_in_scheduler_config_are_ignored(tiny, checkpoint_directory, name):
    getattr(diffusers, f"{name}Scheduler")(prediction_type="v_prediction").save_config(
        checkpoint_directory / "scheduler"
    )
    edit_json(
        checkpoint_directory / "scheduler/scheduler_config.json", thresholding=True, steps_offset=1
    )
    assert (
        dd.load(checkpoint_directory, "cpu", "float32").provenance.identity
        == tiny.provenance.identity
    )


@pytest.mark.parametrize(
    ("component", "setting", "value"),
    [
        ("scheduler", "prediction_type", "flow_prediction"),
        ("scheduler", "beta_schedule", "exp"),
        ("scheduler", "trained_betas", [0.5] * 999 + [1.0]),
        ("scheduler", "trained_betas", [0.5]),
        ("scheduler", "snr_shift_scale", 3.0),
        ("scheduler", "_class_name", "ScoreSdeVeScheduler"),
        ("unet", "_class_name", "UNet2DConditionModel"),
        ("unet", "out_channels", 4),
        ("unet", "in_channels", 4),
        ("unet", "in_channels", 6),
        ("unet", "_labels", ["a", "b"]),
        ("unet", "class_embed_type", "projection"),
        ("unet", "down_block_types", ["SkipDownBlock2D", "DownBlock2D"]),
        ("unet", "time_embedding_type", "learned"),
        ("unet", "act_fn", "tanh"),
        ("unet", "sample_size", None),
        ("unet", "mid_block_scale_factor", 1.41),
        ("unet", "sample_size", 15),
        ("unet", "unknown_setting", 1),
    ],
)
def test_unsupported_setting_is_named_in_error(checkpoint_directory, component, setting, value):
    edit_json(next((checkpoint_directory / component).glob("*.json")), **{setting: value})
    with pytest.raises(ValueError, match=setting):
        dd.load(checkpoint_directory)


class MkdirOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bin_file_cannot_execute_code(checkpoint_directory):
    (checkpoint_directory / "unet" / WEIGHT_FILE).unlink()
    torch.save(
        {"conv_in.bias": MkdirOnUnpickle(checkpoint_directory / "marker")},
        checkpoint_directory / "unet/diffusion_pytorch_model.bin",
    )
    with pytest.raises(ValueError, match="objects other than tensors"):
        dd.load(checkpoint_directory)
    assert not (checkpoint_directory / "marker").exists()


@pytest.mark.parametrize(
    ("corrupt_checkpoint", "message"),
    [
        (lambda path: os.truncate(path / "unet" / WEIGHT_FILE, 5000), "is corrupt"),
        (lambda path: (path / "unet" / WEIGHT_FILE).unlink(), WEIGHT_FILE),
        (lambda path: shutil.rmtree(path / "scheduler"), "scheduler_config.json"),
        (lambda path: (path / "unet/config.json").write_text("{"), "not a JSON object"),
        (
            lambda path: edit_json(path / "unet/config.json", layers_per_block=2),
            "does not match the UNet config",
        ),
        (lambda path: shutil.copytree(path / "unet", path / "vqvae"), "latents"),
        (shutil.rmtree, "Model .* was not found"),
    ],
)
def test_invalid_checkpoint_error_names_cause(checkpoint_directory, corrupt_checkpoint, message):
    corrupt_checkpoint(checkpoint_directory)
    with pytest.raises(ValueError, match=message):
        dd.load(checkpoint_directory)


def test_offline_mode_loads_bundled_model_and_reports_hub_failure(tmp_path):
    program = """
import sys, ddim_demo as dd
print(dd.load(precision="float32").shape, "gradio" in sys.modules, "diffusers" in sys.modules)
dd.load("google/ddpm-cifar10-32")
"""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    process = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert "(3, 64, 64) False False" in process.stdout
    assert "Check the network connection" in process.stderr.splitlines()[-1]


def test_loaded_weights_are_independent_of_file(checkpoint_directory):
    model = dd.load(checkpoint_directory, "cpu", "float32")
    x = dd.noise(model, [0])
    expected = model(x, 9)
    # Overwrite in place, as cp does.
    with (checkpoint_directory / "unet" / WEIGHT_FILE).open("r+b") as file:
        file.write(bytes(os.fstat(file.fileno()).st_size))
    assert torch.equal(model(x, 9), expected)


def test_default_model_card_example_matches_guided_ddim(monkeypatch):
    directory = REPOSITORY_ROOT / "checkpoints/faces-64"
    monkeypatch.chdir(directory.parents[1])
    example_code = (
        (directory / "README.md").read_text("utf-8").split("```python")[1].partition("```")[0]
    )
    exec(example_code, namespace := {})
    model = dd.guided(dd.load(device="cpu", precision="float32"), "red hair", 3)
    actual = dd.final(dd.sample(model, dd.noise(model, [0]), dd.DDIM(20)))
    assert compute_relative_error(actual, namespace["x"]) < 1e-3
    assert sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) <= 10_000_000
