"""Tests that ε-prediction models on the cosine schedule start sampling below timestep T − 1."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ddim_demo as dd
from tests.support.helpers import run_command, run_python, sample_final, save_random_checkpoint
from tests.support.training import TRAINING_FLAGS, write_square_images

COSINE_CONFIG = {"beta_schedule": "squaredcos_cap_v2"}


@pytest.fixture(scope="module")
def trained_checkpoint(tmp_path_factory):
    """An ε-prediction, cosine-schedule model trained on blue and purple squares on white."""
    work_directory = tmp_path_factory.mktemp("cosine")
    data_directory = write_square_images(work_directory / "images")
    flags = ["--prediction=epsilon", "--schedule=cosine", "--steps=400", *TRAINING_FLAGS]
    run_command("train", data_directory, "--out", work_directory / "model", *flags)
    return work_directory / "model"


@pytest.mark.slow
def test_trained_model_loads_on_accelerated_backend_without_warning(tmp_path):
    data_directory, output_directory = write_square_images(tmp_path / "images"), tmp_path / "model"
    flags = ["--size=32", "--prediction=epsilon", "--schedule=cosine", "--steps=2", "--device=cpu"]
    run_command("train", data_directory, "--out", output_directory, *flags)
    program = "import sys, ddim_demo as dd; dd.load(sys.argv[1], 'cpu')"
    process = run_python(program, output_directory)
    assert (process.returncode, process.stderr) == (0, "")


@pytest.mark.parametrize(
    "sampler", [dd.DDIM(10), dd.DDIM(50), dd.DDPM(), dd.DDPM(1000), dd.DPMSolver(), dd.DDPM(10)]
)
@pytest.mark.slow
def test_samplers_with_default_settings_generate_images(trained_checkpoint, sampler):
    model = dd.load(trained_checkpoint, "cpu", "float32")
    images = sample_final(model, dd.noise(model, range(8)), sampler, range(8))
    assert images.abs().max() < 10  # A diverged run gives values in the hundreds.
    green = images[:, 1].clamp(-1, 1)
    # The contrast between the border and the center is 2 in the data, and 0 in noise.
    assert green[:, 0].mean() - green[:, 3:5, 3:5].mean() > 1


def test_training_sample_grid_shows_images(trained_checkpoint):
    green = np.array(Image.open(trained_checkpoint / "samples.png"))[..., 1]
    assert green[0::128].mean() - green[64::128, 64::128].mean() > 64  # Noise gives 0.
    assert np.isin(green, (0, 255)).mean() < 0.8  # A diverged run saturates every pixel.


@pytest.mark.parametrize("command", ["compare", "invert", "interpolate", "puzzles"])
def test_figure_commands_do_not_diverge(trained_checkpoint, tmp_path, command):
    output_path = tmp_path / "figure.npz"
    run_command(command, "--model", trained_checkpoint, "--precision=float32", "--out", output_path)
    arrays = np.load(output_path)
    assert max(np.abs(arrays[key]).max() for key in arrays if key.endswith("_end")) < 10


def test_start_timestep_is_largest_with_min_alpha_bar(tmp_path):
    save_random_checkpoint(tmp_path, COSINE_CONFIG)
    model = dd.load(tmp_path, "cpu", "float32")
    # This solves equation 17 of Nichol and Dhariwal 2021 for ᾱ = 0.003.
    angle = math.acos(0.003**0.5 * math.cos(0.008 / 1.008 * math.pi / 2))
    assert model.schedule.levels(10)[0] == int((angle * 2 / math.pi * 1.008 - 0.008) * 1000) - 1
    assert "sampling starts at t = 963" in repr(model) and type(repr(model)) is str
    # The model can still be evaluated at higher timesteps.
    assert model(dd.noise(model, [0]), 999).isfinite().all()


@pytest.mark.parametrize(
    "scheduler_config",
    [
        {},
        {"num_train_timesteps": 4000},
        {"beta_schedule": "scaled_linear"},
        COSINE_CONFIG | {"prediction_type": "v_prediction"},
    ],
)
def test_other_models_start_at_last_timestep(tmp_path, scheduler_config):
    save_random_checkpoint(tmp_path, scheduler_config)
    model = dd.load(tmp_path, "cpu", "float32")
    assert model.schedule.levels(7)[0] == model.schedule.T - 1


def test_start_timestep_depends_on_betas_not_schedule_name(tmp_path):
    save_random_checkpoint(tmp_path, {"trained_betas": list(dd.Schedule.cosine().betas)})
    assert dd.load(tmp_path, "cpu", "float32").schedule.levels(1) == [963]


@given(st.integers(1, 300), st.data(), st.sampled_from(["trailing", "leading", "quadratic"]))
def test_timesteps_are_distinct_and_limited_by_start_timestep(T, data, spacing):
    schedule, steps = dd.Schedule.cosine(T).limit_start_timestep(), data.draw(st.integers(1, T))
    timesteps = torch.tensor(schedule.levels(steps, spacing))
    assert len(timesteps) == min(steps, schedule.top + 1) and (timesteps.diff() < 0).all()
    assert timesteps[-1] >= 0 and timesteps[0] <= schedule.top
