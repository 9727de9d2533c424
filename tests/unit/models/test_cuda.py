"""Tests that need a GPU. They run offline and with `--noconftest`, for `benchmarks.gpu`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median

import pytest
import torch
from PIL import Image

import ddim_demo as dd
from ddim_demo.diffusion.metrics import psnr
from ddim_demo.images.dataset import Dataset
from ddim_demo.training.initialization import create_initial_network
from ddim_demo.training.loop import train
from ddim_demo.training.settings import TrainingSettings
from ddim_demo.training.trainer import Trainer
from tests.support.helpers import compute_relative_error, sample_final, save_random_checkpoint

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

TRAINING_SETTINGS = {"size": 8, "widths": "8,16", "groups": 2, "batch": 8}
AUGMENTATION_SETTINGS = {"crop": 0.8, "flip": True, "dropout": 0.1}


@pytest.fixture(scope="module")
def gpu_model():
    return dd.load(device="cuda")


@pytest.fixture(scope="module")
def reference_model():
    return dd.load(device="cpu", precision="float32")


@contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_cuda_graphs_match_diffusers_at_any_batch_size(tmp_path):
    reference_unet = save_random_checkpoint(tmp_path)
    model = dd.load(tmp_path, "cuda")
    assert model.backend.runtime == "CUDA graphs"

    def compute_error(batch_size):
        x, t = dd.noise(model, range(batch_size)), 5 * batch_size
        return compute_relative_error(model(x, t), reference_unet(x.cpu(), t).sample)

    with ThreadPoolExecutor(4) as executor:
        assert max(executor.map(compute_error, [1, 2, 5, 21, 64, 150] * 2)) < 5e-3


@pytest.mark.parametrize("sampler", [dd.DDIM(10), dd.DDPM(10), dd.Heun(5)], ids=repr)
def test_samples_match_cpu(gpu_model, reference_model, sampler):
    seeds = range(4)
    expected, float16, float32 = (
        sample_final(dd.guided(model, "glasses"), dd.noise(model, seeds), sampler, seeds).cpu()
        for model in (reference_model, gpu_model, gpu_model.in_float32)
    )
    assert gpu_model.execution.compute_dtype == "float16"
    assert median(map(psnr, float16, expected)) > 45
    assert compute_relative_error(float32, expected) < 1e-4


def test_dynamic_batching_is_bitwise_independent_of_concurrent_runs(gpu_model):
    model = gpu_model.shared

    def sample_seed(seed):
        return sample_final(model, dd.noise(model, [seed]), dd.DDPM(3 + seed), [seed])

    with ThreadPoolExecutor(8) as executor:
        concurrent_samples = list(executor.map(sample_seed, range(8)))
    assert model.execution.max_concurrency == 16
    assert all(torch.equal(x, sample_seed(seed)) for seed, x in enumerate(concurrent_samples))


def test_sampling_steps_do_not_synchronize(gpu_model):
    steps = dd.sample(gpu_model, dd.noise(gpu_model, range(5)), dd.DDPM(5), range(5))
    with forbid_synchronization():
        x_0 = dd.final(steps)
    assert x_0.isfinite().all()


def test_training_steps_do_not_synchronize():
    settings = TrainingSettings.from_values(TRAINING_SETTINGS | AUGMENTATION_SETTINGS)
    images = torch.randint(256, (5, 3, 10, 10), dtype=torch.uint8)
    dataset = Dataset(images, (), torch.zeros(5, dtype=torch.long))
    network = create_initial_network(settings.build_unet_config(), 0)
    trainer = Trainer(
        settings, dataset, network, settings.build_schedule_config(), torch.device("cuda")
    )
    trainer.take_step(0, 0)
    with forbid_synchronization():
        loss = trainer.take_step(1, 0)
    assert loss.isfinite()


def test_training_reduces_loss_and_resumes(tmp_path):
    for index in range(8):
        Image.new("RGB", (16, 16), (30 * index, 0, 200)).save(tmp_path / f"{index}.png")
    for step_count in (70, 150):
        settings = TrainingSettings.from_values(
            TRAINING_SETTINGS | AUGMENTATION_SETTINGS | {"steps": step_count}
        )
        *_, progress = train(tmp_path, tmp_path / "model", settings, "cuda")
    losses = progress.saved_losses
    assert len(losses) == 150 and sum(losses[-20:]) < 0.4 * sum(losses[:20])
