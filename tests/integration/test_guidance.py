"""Tests of class conditioning, classifier-free guidance and the mirrored input channels."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import ddim_demo as dd
from ddim_demo.figures.record import Record
from ddim_demo.serving.job_queue import JobQueue
from ddim_demo.tabs import TABS, Compare
from ddim_demo.training.initialization import create_initial_network, extend_config
from tests.support.commands import get_quick_flags
from tests.support.helpers import (
    compute_relative_error,
    edit_json,
    run_command,
    sample_final,
    save_random_checkpoint,
)
from tests.support.models import on_each_device
from tests.support.training import TRAINING_FLAGS, read_weights

COLORS = {"blue": (0, 0, 255), "red": (255, 0, 0)}


@pytest.fixture(scope="module")
def pets_directory(tmp_path_factory):
    """A random checkpoint with two labeled classes, a null class and mirrored input channels."""
    directory = tmp_path_factory.mktemp("classes") / "pets"
    save_random_checkpoint(directory, num_class_embeds=3, in_channels=6)
    edit_json(directory / "unet/config.json", _labels=["cat", "dog"], _mirrored_input=True)
    return directory


@pytest.fixture(scope="module")
def pets(pets_directory):
    return dd.load(pets_directory, "cpu", "float32")


def predict_with_diffusers(directory, x, t, class_index):
    unet = diffusers.UNet2DModel.from_pretrained(directory / "unet").requires_grad_(False)
    return unet(torch.cat([x, x.flip(3)], 1), t, torch.tensor([class_index] * len(x))).sample


@pytest.mark.parametrize("scale", [0, 0.5, 1, 3])
def test_guidance_matches_formula_on_diffusers_unet(pets_directory, pets, scale):
    x = dd.noise(pets, [0, 1])
    eps_dog, eps_null = (predict_with_diffusers(pets_directory, x, 400, index) for index in (1, 2))
    assert pets.labels == ("cat", "dog") and compute_relative_error(pets(x, 400), eps_null) < 1e-4
    expected = eps_null + scale * (eps_dog - eps_null)
    for label in ("dog", 1):
        assert compute_relative_error(dd.guided(pets, label, scale)(x, 400), expected) < 1e-4


@on_each_device
@pytest.mark.slow
def test_guidance_runs_on_accelerated_backend(pets_directory, pets, device):
    accelerated_model = dd.load(pets_directory, device)
    assert accelerated_model.backend.runtime != "PyTorch"
    for batch_size in (1, 5):
        x = dd.noise(pets, range(batch_size))
        eps_cat, eps_dog = (dd.guided(pets, label, 2)(x, 300) for label in pets.labels)
        error = compute_relative_error(dd.guided(accelerated_model, "dog", 2)(x, 300), eps_dog)
        assert error < 0.05 and error < compute_relative_error(eps_cat, eps_dog) / 3


@pytest.mark.parametrize(("scale", "call_count"), [(0, 4), (1, 4), (3, 8)])
def test_guidance_calls_are_counted_and_cached_per_label_and_scale(pets, scale, call_count):
    job_queue, tab, forward_calls = JobQueue(), Compare(ddpm_steps=1, ddim_steps=4), []
    job_queue.run_jobs(dd.guided(pets, "dog", 2), tab.make_jobs(pets))
    model = dd.guided(pets, "cat", scale)
    with pets.network.register_forward_hook(lambda *_: forward_calls.append(1)):
        results = job_queue.run_jobs(model, tab.make_jobs(model))
    assert results["ddim"].network_call_count == call_count
    assert len(forward_calls) == call_count * 5 // 4
    with pytest.raises(ValueError, match=f"takes {len(forward_calls)} network evaluations"):
        tab.check_cost(model, 4)


def test_with_name_preserves_identity_and_guidance(pets):
    model = dd.guided(pets, "dog", 2)
    renamed = model.copy_with_name("pets (2)")
    assert (renamed.name, renamed.base.name, pets.name) == ("pets (2)", "pets (2)", "pets")
    assert renamed.provenance.identity == model.provenance.identity
    assert (renamed.guidance.label, renamed.guidance.scale) == ("dog", 2)


def test_checkpoint_without_null_class_requires_label_and_scale_one(tmp_path):
    unet = save_random_checkpoint(tmp_path, num_class_embeds=4)
    model = dd.load(tmp_path, "cpu", "float32")
    x = dd.noise(model, [0])
    assert model.labels == ("0", "1", "2", "3")
    expected = unet(x, 9, torch.tensor([3])).sample
    assert compute_relative_error(dd.guided(model, 3)(x, 9), expected) < 1e-4
    with pytest.raises(ValueError, match="guidance needs a null class"):
        dd.guided(model, 3, 2.0)
    with pytest.raises(ValueError, match="needs a label"):
        model(x, 9)


@pytest.mark.parametrize(
    ("label", "scale", "message"),
    [
        ("cow", 3, "one of cat, dog, got 'cow'"),
        (2, 3, r"\[0, 1\], got 2"),
        ("cat", -1, r"\[0, 20\]"),
    ],
)
def test_invalid_label_or_scale_is_rejected(pets, tiny, label, scale, message):
    with pytest.raises(ValueError, match=message):
        dd.guided(pets, label, scale)
    with pytest.raises(ValueError, match="has no classes"):
        dd.guided(tiny, label, scale)


@pytest.mark.parametrize("command", [name for name, tab in TABS.items() if tab.uses_network])
def test_commands_apply_and_record_label_and_scale(pets_directory, tmp_path, command):
    arguments = [*get_quick_flags(command), "--model", pets_directory, "--precision=float32"]
    run_command(*arguments, "--label=dog", "--scale=2.5", "--out", tmp_path / "guided.npz")
    run_command(*arguments, "--out", tmp_path / "unguided.npz")
    guided, unguided = np.load(tmp_path / "guided.npz"), np.load(tmp_path / "unguided.npz")
    assert json.loads(str(guided["record"])).items() >= {"label": "dog", "scale": 2.5}.items()
    assert any(
        not np.array_equal(guided[key], unguided[key]) for key in unguided if key.endswith("_end")
    )


def test_redo_reproduces_guided_figure(pets_directory, tmp_path):
    flags = [
        "--model",
        pets_directory,
        "--precision=float32",
        "--label=cat",
        "--picture=shape:heart",
    ]
    run_command("step", *flags, "--out", tmp_path / "a.png")
    run_command("redo", tmp_path / "a.png", "--model", pets_directory, "--out", tmp_path / "b.png")
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()
    assert Record.read(tmp_path / "b.png").scale == 3


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """A dataset with one subdirectory per class, and one unlabeled image."""
    directory = tmp_path_factory.mktemp("images")
    for name, color in COLORS.items():
        (directory / name / "nested").mkdir(parents=True)
        Image.new("RGB", (8, 8), color).save(directory / name / "nested/a.png")
    Image.new("RGB", (8, 8), "white").save(directory / "unlabeled.png")
    return directory


@pytest.fixture(scope="module")
def trained_checkpoint(data_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("trained") / "model"
    flags = ["--classes", "--mirror", "--steps=300", *TRAINING_FLAGS]
    run_command("train", data_directory, "--out", output_directory, *flags)
    return output_directory


@pytest.mark.slow
def test_training_learns_classes_and_saves_diffusers_compatible_unet(trained_checkpoint):
    model = dd.load(trained_checkpoint, "cpu", "float32")
    x_T = dd.noise(model, range(24))
    assert model.labels == ("blue", "red")
    actual = model.network(x_T, torch.tensor([7]), torch.tensor([1]))
    assert (
        compute_relative_error(actual, predict_with_diffusers(trained_checkpoint, x_T, 7, 1)) < 1e-4
    )

    def sample_redness(model):
        red, _, blue = sample_final(model, x_T, dd.DDIM(10)).mean((2, 3)).T
        return red - blue

    assert sample_redness(dd.guided(model, "red", 1)).min() > 1
    assert sample_redness(dd.guided(model, "blue", 1)).max() < -1
    # Unconditional samples include both classes.
    unconditional_redness = sample_redness(model)
    assert unconditional_redness.min() < -0.5 and unconditional_redness.max() > 0.5


def test_added_inputs_and_classes_start_near_zero_and_existing_weights_are_copied(tiny, pets):
    x, t = dd.noise(tiny, [0]), torch.tensor([300])
    extended = create_initial_network(
        extend_config(tiny.network.config, True, ("a",)), 0, tiny.network
    )
    error = compute_relative_error(extended(x, t, torch.tensor([0])).detach(), tiny.network(x, t))
    assert 0 < error < 0.05

    config = pets.network.config
    relabeled_config = extend_config(config, False, ("ant", "cow", "dog"))
    relabeled = create_initial_network(relabeled_config, 0, pets.network)
    torch.testing.assert_close(
        relabeled(x, t, torch.tensor([2])), pets.network(x, t, torch.tensor([1]))
    )
    unconditional = create_initial_network(extend_config(config, False, ()), 0, pets.network)
    torch.testing.assert_close(unconditional(x, t), pets.network(x, t, torch.tensor([2])))


def test_fine_tuning_starts_from_source_and_rejects_mismatched_resume(
    data_directory, trained_checkpoint, tmp_path
):
    output_directory = tmp_path / "output"

    def run_fine_tuning(source, steps, *extra_flags, data=data_directory):
        flags = ["--classes", "--batch=4", "--device=cpu", f"--steps={steps}", *extra_flags]
        return run_command("train", data, "--from", source, "--out", output_directory, *flags)

    run_fine_tuning(trained_checkpoint, 2)
    key = "mid_block.resnets.0.conv1.weight"
    tuned_weight = read_weights(output_directory)[key]
    assert compute_relative_error(tuned_weight, read_weights(trained_checkpoint)[key]) < 0.01
    assert "step 3" in run_fine_tuning(trained_checkpoint, 3)
    other_checkpoint = shutil.copytree(trained_checkpoint, tmp_path / "other")
    edit_json(other_checkpoint / "scheduler/scheduler_config.json", beta_end=0.03)
    with pytest.raises(ValueError, match="another --from"):
        run_fine_tuning(other_checkpoint, 4)
    with pytest.raises(ValueError, match="--patch-size cannot be given with --from"):
        run_fine_tuning(trained_checkpoint, 4, "--patch-size=2")
    with pytest.raises(ValueError, match="trained with --size omitted, not 16"):
        run_fine_tuning(trained_checkpoint, 4, "--size=16")
    renamed_data = shutil.copytree(data_directory, tmp_path / "renamed")
    (renamed_data / "blue").rename(renamed_data / "azure")
    with pytest.raises(ValueError, match="other images"):
        run_fine_tuning(trained_checkpoint, 4, data=renamed_data)
    with pytest.raises(ValueError, match="requires images in subdirectories"):
        run_fine_tuning(trained_checkpoint, 4, data=data_directory / "red/nested")
