"""Patches, random crops, dropout, batched Muon and fine-tuning at another size."""

from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from diffusers import UNet2DModel
from hypothesis import given
from hypothesis import strategies as st

import ddim_demo as dd
from ddim_demo.images.dataset import Dataset
from ddim_demo.training import session
from ddim_demo.training.batches import BatchSampler, crop_randomly
from ddim_demo.training.loop import train
from ddim_demo.training.muon import Muon
from ddim_demo.training.settings import TrainingSettings
from tests.support.helpers import compute_relative_error, edit_json, save_random_checkpoint
from tests.support.training import read_weights, run_training, write_square_images


@pytest.fixture
def data_directory(tmp_path):
    return write_square_images(tmp_path / "images")


@pytest.mark.parametrize("precision", ["float32", pytest.param("auto", marks=pytest.mark.slow)])
def test_patch_network_with_learned_variance_matches_diffusers(tmp_path, precision):
    reference = save_random_checkpoint(
        tmp_path, sample_size=(8, 4), in_channels=12, out_channels=24
    )
    edit_json(tmp_path / "unet/config.json", _patch_size=2)
    model = dd.load(tmp_path, "cpu", precision)
    x = dd.noise(model, [0, 1])
    expected = F.pixel_shuffle(reference(F.pixel_unshuffle(x, 2), 300).sample, 2)[:, :3]
    assert model.shape == (3, 16, 8)
    assert (model.backend.runtime == "OpenVINO") == (precision == "auto")
    assert compute_relative_error(model.in_float32(x, 300), expected) < 1e-4


def test_trained_patch_network_loads_in_diffusers(data_directory, tmp_path):
    list(run_training(data_directory, tmp_path / "out", patch_size=2, mirror=True, steps=3))
    model = dd.load(tmp_path / "out", "cpu", "float32")
    reference = UNet2DModel.from_pretrained(tmp_path / "out/unet").requires_grad_(False)
    x, t = dd.noise(model, [0]), torch.tensor([500])
    patches = F.pixel_unshuffle(torch.cat([x, x.flip(3)], 1), 2)
    assert model.shape == (3, 8, 8) and reference.config.sample_size == 4
    expected = F.pixel_shuffle(reference(patches, t).sample, 2)
    assert compute_relative_error(model.network(x, t), expected) < 1e-4


@given(min_crop=st.floats(0.5, 0.99), seed=st.integers(0, 100))
def test_random_crops_stay_in_bounds_and_preserve_aspect_ratio(min_crop, seed):
    torch.manual_seed(seed)
    centers = (torch.arange(64) + 0.5) / 32 - 1
    coordinates = torch.stack(torch.meshgrid(centers, centers, indexing="ij"))
    crops = crop_randomly(coordinates.expand(200, -1, -1, -1), (2, 8, 8), min_crop)
    heights, widths = (crops[:, :, -1, -1] - crops[:, :, 0, 0]).T / 2 * 8 / 7
    torch.testing.assert_close(heights, widths, atol=0.005, rtol=0)
    assert heights.min() == pytest.approx(min_crop, abs=0.02)
    assert heights.max() == pytest.approx(1, abs=0.02)
    assert (crops.mean((2, 3)).abs() + heights[:, None]).max() < 1.005


def test_null_class_samples_entire_partly_labeled_dataset():
    torch.manual_seed(0)
    images = torch.tensor([255, 0, 0, 0], dtype=torch.uint8).view(4, 1, 1, 1)
    dataset = Dataset(images, ("white",), torch.tensor([0, 1, 1, 1]))
    settings = TrainingSettings.from_values({"batch": 4096})
    sampler = BatchSampler(dataset, settings, (1, 1, 1), 1000, torch.device("cpu"))
    x_0, _, _, labels = sampler.sample_batch(0)
    is_white = x_0.flatten() == 1
    assert is_white[labels == 0].all()
    assert is_white[labels == 1].float().mean() == pytest.approx(1 / 4, abs=0.03)


def test_augmented_run_resumes_bitwise_and_dropout_changes_it(data_directory, tmp_path):
    settings = {"steps": 6, "crop": 0.8, "dropout": 0.3, "flip": True}
    list(run_training(data_directory, tmp_path / "uninterrupted", **settings))
    interrupted = run_training(data_directory, tmp_path / "resumed", save_every=0, **settings)
    list(islice(interrupted, 3))
    interrupted.close()
    list(run_training(data_directory, tmp_path / "resumed", **settings))
    list(run_training(data_directory, tmp_path / "no-dropout", **settings | {"dropout": 0}))
    expected = read_weights(tmp_path / "uninterrupted")
    torch.testing.assert_close(read_weights(tmp_path / "resumed"), expected, atol=0, rtol=0)
    no_dropout_weights = read_weights(tmp_path / "no-dropout")
    assert not torch.equal(no_dropout_weights["conv_out.weight"], expected["conv_out.weight"])


def test_steps_per_sync_does_not_change_weights(data_directory, tmp_path, monkeypatch):
    list(run_training(data_directory, tmp_path / "single", steps=7))
    monkeypatch.setitem(session.STEPS_PER_SYNC, "cpu", 3)
    updates = run_training(data_directory, tmp_path / "grouped", steps=7)
    assert [progress.step for progress in updates] == [3, 6, 7]
    torch.testing.assert_close(
        read_weights(tmp_path / "grouped"), read_weights(tmp_path / "single"), atol=0, rtol=0
    )


def test_batched_muon_matches_torch_muon():
    torch.manual_seed(0)
    shapes = [(8, 4, 3, 3), (8, 4, 3, 3), (12, 4), (8, 4, 3, 3), (12, 4)]
    initial = [0.1 * torch.randn(shape) for shape in shapes]
    actual, expected = [x.clone() for x in initial], [x.flatten(1).clone() for x in initial]
    optimizers = Muon(actual, 0.1, torch.float32), torch.optim.Muon(expected, 0.1, 0.02)
    for _ in range(3):
        for index, (weight, matrix) in enumerate(zip(actual, expected, strict=True)):
            weight.grad = 10**index * torch.randn_like(weight)
            matrix.grad = weight.grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    for initial_weight, weight, matrix in zip(initial, actual, expected, strict=True):
        actual_update = (weight - initial_weight).flatten(1)
        expected_update = matrix - initial_weight.flatten(1)
        # torch's Muon iterates in bfloat16.
        assert compute_relative_error(actual_update, expected_update) < 0.05


def run_fine_tuning(data_directory, output_directory, source, **values):
    """Fine-tune `source`, and return the step numbers that `train` yields."""
    settings = TrainingSettings.from_fine_tuning_values(
        {"batch": 2, "steps": 1, "rate": 1e-6} | values
    )
    return [
        progress.step
        for progress in train(data_directory, output_directory, settings, "cpu", str(source))
    ]


def test_fine_tuning_at_another_size_preserves_weights(data_directory, tmp_path):
    list(run_training(data_directory, tmp_path / "source", patch_size=2, steps=2))
    run_fine_tuning(data_directory, tmp_path / "large", tmp_path / "source", size=24)
    assert dd.load(tmp_path / "large", "cpu", "float32").shape == (3, 24, 24)
    torch.testing.assert_close(read_weights(tmp_path / "large"), read_weights(tmp_path / "source"))
    with pytest.raises(ValueError, match="--size 10 must be a multiple of 4"):
        run_fine_tuning(data_directory, tmp_path / "odd", tmp_path / "source", size=10)


def test_format_1_state_of_fine_tuning_run_resumes(data_directory, tmp_path):
    list(run_training(data_directory, tmp_path / "source", steps=2))
    run_fine_tuning(data_directory, tmp_path / "out", tmp_path / "source")
    state = torch.load(tmp_path / "out/training-state.pt")
    del state["identity"]["crop"], state["identity"]["patch_size"]
    state["identity"]["size"] = 64  # Format 1 stored the unused default.
    torch.save(state | {"format": 1}, tmp_path / "out/training-state.pt")
    assert run_fine_tuning(data_directory, tmp_path / "out", tmp_path / "source", steps=2) == [2]
