"""Checkpoints saved by diffusers, in each supported architecture, schedule and file layout."""

import shutil

import diffusers
import numpy as np
import pytest
import torch
from diffusers.training_utils import EMAModel

import ddim_demo as dd
from ddim_demo.tabs import TABS
from tests.support.commands import get_quick_flags
from tests.support.helpers import (
    compute_relative_error,
    edit_json,
    run_command,
    save_random_checkpoint,
)
from tests.support.training import write_square_images

V_PREDICTION = {"prediction_type": "v_prediction"}
ZERO_SNR = {"rescale_betas_zero_snr": True}
ADM = {
    "down_block_types": ("ResnetDownsampleBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("ResnetUpsampleBlock2D", "AttnUpBlock2D"),
    "resnet_time_scale_shift": "scale_shift",
}
ADM_WITH_ATTENTION = {
    "block_out_channels": (8, 8, 16),
    "down_block_types": ("AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    "downsample_type": "resnet",
    "upsample_type": "resnet",
}
LEARNED_TIME = {"time_embedding_type": "learned", "num_train_timesteps": 1000}
# Each value is a scheduler config and a UNet config.
VARIANTS = {
    "sample": ({"prediction_type": "sample"}, {}),
    "learned variance": ({"variance_type": "learned_range"}, {"out_channels": 6}),
    "grayscale, learned variance": (
        {"variance_type": "learned"},
        {"in_channels": 1, "out_channels": 2},
    ),
    "zero SNR": (V_PREDICTION | ZERO_SNR, {}),
    "zero SNR, sample": ({"prediction_type": "sample"} | ZERO_SNR, {}),
    "sigmoid": ({"beta_schedule": "sigmoid"}, {}),
    "laplace": ({"beta_schedule": "laplace"}, {}),
    "fourier": ({}, {"time_embedding_type": "fourier"}),
    "learned time embedding": ({}, LEARNED_TIME),
    "timestep class embedding": ({}, {"class_embed_type": "timestep"}),
    "learned timestep class embedding": ({}, {"class_embed_type": "timestep"} | LEARNED_TIME),
    "identity class embedding": ({}, {"class_embed_type": "identity", "num_class_embeds": 4}),
    "ADM": ({}, ADM),
    "ADM with attention": ({}, ADM_WITH_ATTENTION),
    "no mid block": ({}, {"mid_block_type": None}),
    "mish": ({}, {"act_fn": "mish"}),
    "gelu": ({}, {"act_fn": "gelu"}),
}


def compute_diffusers_eps(directory, unet, x, t):
    """Derive ε̂ from the x̂₀ of diffusers' scheduler, for the class that `load_model` selects."""
    labels = {"timestep": torch.tensor([7]), "identity": torch.zeros(1, 32)}
    output = unet(x, t, labels.get(unet.config.class_embed_type)).sample
    scheduler = diffusers.DDPMScheduler.from_pretrained(directory / "scheduler", clip_sample=False)
    x0_hat = scheduler.step(output.double(), t, x.double()).pred_original_sample
    alpha_bar = scheduler.alphas_cumprod[t].double()
    return (x - alpha_bar.sqrt() * x0_hat) / (1 - alpha_bar).sqrt()


def load_model(directory, precision="float32"):
    """Load a checkpoint, conditioned on class 7 if it has classes."""
    model = dd.load(directory, "cpu", precision)
    return dd.guided(model, 7) if model.labels else model


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_variant_matches_diffusers_and_is_finite_on_every_tab(variant, tmp_path):
    scheduler_config, config = VARIANTS[variant]
    unet, model = save_random_checkpoint(tmp_path, scheduler_config, **config), load_model(tmp_path)
    x = dd.noise(model, [0, 1])
    for t in (1, 400, model.schedule.top):
        expected = compute_diffusers_eps(tmp_path, unet, x, t)
        assert compute_relative_error(model(x, t), expected) < 1e-3
    assert model(x, 0).isfinite().all()

    for command in [name for name, tab in TABS.items() if tab.uses_network]:
        flags = ["--model", tmp_path, "--precision=float32", "--out", tmp_path / "a.npz"]
        run_command(*get_quick_flags(command), *flags)
        arrays = np.load(tmp_path / "a.npz")
        image_keys = [name for name in arrays if name.endswith(("_end", "_x_t", "_x0_hat"))]
        assert image_keys and all(np.isfinite(arrays[name]).all() for name in image_keys)


@pytest.mark.parametrize(
    ("schedule", "config"),
    [
        ({"prediction_type": "sample"}, ADM | {"mid_block_type": None, "out_channels": 6}),
        (
            V_PREDICTION,
            ADM_WITH_ATTENTION | {"time_embedding_type": "fourier", "num_class_embeds": 9},
        ),
    ],
)
@pytest.mark.slow
def test_optional_layers_run_on_openvino(schedule, config, tmp_path):
    pytest.importorskip("openvino")
    save_random_checkpoint(tmp_path, schedule, **config)
    fast_model, reference_model = load_model(tmp_path, "auto"), load_model(tmp_path)
    assert fast_model.base.backend.runtime == "OpenVINO"
    for t in (0, 30, 999):
        x = dd.noise(fast_model, [t])
        assert (fast_model(x, t) - reference_model(x, t)).square().mean().sqrt() < 0.06


@pytest.mark.parametrize("rescale_options", [{}, ZERO_SNR])
@pytest.mark.parametrize(
    "name", ["linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid", "laplace"]
)
def test_beta_schedule_matches_diffusers(name, rescale_options, tmp_path):
    schedule = (
        V_PREDICTION
        | rescale_options
        | {"beta_schedule": name, "num_train_timesteps": 300, "beta_end": 0.05}
    )
    save_random_checkpoint(tmp_path, schedule)
    loaded_schedule = load_model(tmp_path).schedule
    expected = diffusers.DDPMScheduler(**schedule).alphas_cumprod.tolist()
    assert [loaded_schedule.alpha_bar(t) for t in range(300)] == pytest.approx(
        expected, rel=1e-3, abs=1e-9
    )
    assert loaded_schedule.levels(5)[0] == (298 if rescale_options else 299)


def test_zero_snr_timestep_is_rejected(tmp_path):
    save_random_checkpoint(tmp_path, V_PREDICTION | ZERO_SNR)
    with pytest.raises(ValueError, match="t must be at most 998, got 999"):
        dd.figure("step", load_model(tmp_path), t=999, picture="shape:heart")
    edit_json(tmp_path / "scheduler/scheduler_config.json", prediction_type="epsilon")
    with pytest.raises(ValueError, match=r"not ε.*rescale_betas_zero_snr"):
        dd.load(tmp_path)


def test_footer_reports_unused_learned_variance(tmp_path):
    save_random_checkpoint(
        tmp_path, {"variance_type": "learned"}, out_channels=6, num_class_embeds=8
    )
    figure = dd.compare(load_model(tmp_path), {"DDPM": dd.DDPM(2)})
    assert "learned variance replaced by a fixed one" in figure.footer


@pytest.fixture(scope="module")
def training_run(tmp_path_factory):
    """Save a pipeline with an intermediate checkpoint, as diffusers' training example does."""
    run_directory = tmp_path_factory.mktemp("private") / "run"
    networks = {
        "unet": save_random_checkpoint(
            run_directory, V_PREDICTION | {"beta_schedule": "squaredcos_cap_v2"}
        )
    }
    for name in ("unet", "unet_ema"):
        unet = networks[f"checkpoint-500/{name}"] = diffusers.UNet2DModel.from_config(
            networks["unet"].config
        ).requires_grad_(False)
        ema = EMAModel(unet.parameters(), model_cls=type(unet), model_config=unet.config)
        (ema if name == "unet_ema" else unet).save_pretrained(
            run_directory / "checkpoint-500" / name
        )
    return run_directory, networks


@pytest.mark.parametrize(
    ("path", "network", "name"),
    [
        ("", "unet", "run"),
        ("model_index.json", "unet", "run"),
        ("unet", "unet", "run/unet"),
        ("unet/config.json", "unet", "run/unet"),
        ("unet/diffusion_pytorch_model.safetensors", "unet", "run/unet"),
        ("checkpoint-500", "checkpoint-500/unet_ema", "run/checkpoint-500"),
        ("checkpoint-500/unet", "checkpoint-500/unet", "run/checkpoint-500/unet"),
        ("checkpoint-500/unet_ema", "checkpoint-500/unet_ema", "run/checkpoint-500/unet_ema"),
    ],
)
def test_every_path_in_training_run_loads(training_run, path, network, name):
    run_directory, networks = training_run
    model = load_model(run_directory / path)
    x = dd.noise(model, [0])
    expected = compute_diffusers_eps(run_directory, networks[network], x, 400)
    assert compute_relative_error(model(x, 400), expected) < 1e-4
    assert model.name == name


@pytest.mark.parametrize("safe_serialization", [True, False])
@pytest.mark.parametrize("max_shard_size", ["30KB", "1GB"])
@pytest.mark.parametrize(
    ("dtype", "variant"),
    [(torch.float16, None), (torch.float16, "fp16"), (torch.bfloat16, "bf16")],
)
def test_sharded_and_half_precision_weights_load(
    tmp_path, dtype, variant, max_shard_size, safe_serialization
):
    unet = save_random_checkpoint(tmp_path).to(dtype)
    shutil.rmtree(tmp_path / "unet")
    options = {"max_shard_size": max_shard_size, "safe_serialization": safe_serialization}
    unet.save_pretrained(tmp_path / "unet", variant=variant, **options)
    files = list((tmp_path / "unet").iterdir())
    assert (len(files) > 2) == (max_shard_size == "30KB")
    x = torch.randn(1, 3, 16, 16)
    for path in (tmp_path, *files):
        assert compute_relative_error(load_model(path)(x, 400), unet.float()(x, 400).sample) < 1e-4


def test_missing_shard_and_shard_outside_directory_are_rejected(tmp_path):
    unet = save_random_checkpoint(tmp_path)
    shutil.rmtree(tmp_path / "unet")
    unet.save_pretrained(tmp_path / "unet", max_shard_size="30KB")
    (shard := next(tmp_path.glob("unet/*-00002-*"))).rename(tmp_path / shard.name)
    with pytest.raises(ValueError, match=shard.name):
        dd.load(tmp_path)
    edit_json(next(tmp_path.glob("unet/*.index.json")), weight_map={"a": f"../{shard.name}"})
    with pytest.raises(ValueError, match="must list files in the same directory"):
        dd.load(tmp_path)


def test_checkpoint_without_scheduler_config_requires_overrides(training_run, tmp_path):
    run_directory, _ = training_run
    # This scheduler config may belong to another model, so it must be ignored.
    shutil.copytree(run_directory / "scheduler", tmp_path / "scheduler")
    unet_directory = shutil.copytree(run_directory / "unet", tmp_path / "downloaded")
    for overrides in ({}, {"schedule": "cosine"}, {"prediction": "v"}):
        with pytest.raises(ValueError, match="--schedule and --prediction"):
            dd.load(unet_directory, **overrides)

    nested_directory = shutil.copytree(unet_directory, tmp_path / "alice/unet")
    assert (
        dd.load(nested_directory, "cpu", "float32", schedule="linear", prediction="v").name
        == "unet"
    )

    pipeline_model, x = load_model(run_directory), torch.randn(1, 3, 16, 16)
    for schedule in ("cosine", dd.Schedule.cosine()):
        model = dd.load(
            unet_directory, "cpu", "float32", schedule=schedule, prediction="v_prediction"
        )
        assert model.provenance.identity == pipeline_model.provenance.identity
        assert torch.equal(model(x, 500), pipeline_model(x, 500))
    custom_model = dd.load(run_directory, "cpu", "float32", schedule=dd.Schedule([0.1, 0.5]))
    assert custom_model.schedule.alpha_bar(1) == pytest.approx(0.45)
    assert custom_model.prediction == "v_prediction"

    original_file, redone_file = tmp_path / "a.png", tmp_path / "b.png"
    flags = ["--model", unet_directory, "--schedule=cosine", "--prediction=v", "--out"]
    run_command("mistakes", "--steps=2", "--precision=float32", *flags, original_file)
    run_command("redo", original_file, *flags, redone_file)
    assert original_file.read_bytes() == redone_file.read_bytes()


def test_unet_of_latent_pipeline_is_rejected(tmp_path):
    save_random_checkpoint(tmp_path)
    shutil.copytree(tmp_path / "unet", tmp_path / "vqvae")
    with pytest.raises(ValueError, match="latents"):
        dd.load(tmp_path / "unet")


@pytest.mark.parametrize(
    "variant", ["sample", "learned variance", "fourier", "timestep class embedding"]
)
def test_fine_tuning_starts_from_pretrained_function(variant, tmp_path):
    scheduler_config, config = VARIANTS[variant]
    save_random_checkpoint(tmp_path / "from", scheduler_config, **config)
    flags = ["--from", tmp_path / "from", "--steps=1", "--rate=1e-6", "--device=cpu"]
    run_command(
        "train", write_square_images(tmp_path / "images"), "--out", tmp_path / "tuned", *flags
    )
    pretrained_model, tuned_model = load_model(tmp_path / "from"), load_model(tmp_path / "tuned")
    x = dd.noise(pretrained_model, [0])
    tolerance = 0.2 if pretrained_model.labels else 1e-3
    assert compute_relative_error(tuned_model(x, 400), pretrained_model(x, 400)) < tolerance
