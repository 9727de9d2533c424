"""The training loop: convergence, resuming, interruption, divergence and loss weighting."""

import json
import shutil
import signal
import subprocess
import sys
import time
from itertools import islice

import diffusers
import pytest
import torch
from PIL import Image

import ddim_demo as dd
from ddim_demo.images.dataset import read_dataset
from ddim_demo.training.initialization import create_initial_network
from ddim_demo.training.loop import train
from ddim_demo.training.losses import WeightedMSELoss
from ddim_demo.training.muon import orthogonalize
from ddim_demo.training.settings import TrainingSettings
from ddim_demo.training.trainer import Trainer
from tests.support.helpers import compute_relative_error, run_command, run_python
from tests.support.paths import STORED_DIRECTORY
from tests.support.training import (
    SMALL_SETTINGS,
    TRAINING_FLAGS,
    read_weights,
    run_training,
    write_square_images,
)


@pytest.fixture
def data_directory(tmp_path):
    return write_square_images(tmp_path / "images")


def make_train_command(data_directory, output_directory, python_options=()):
    arguments = ["train", data_directory, "--out", output_directory, *TRAINING_FLAGS]
    return [sys.executable, *python_options, "-m", "ddim_demo", *arguments]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    "overrides", [{}, {"prediction": "epsilon", "schedule": "cosine", "grey": True}]
)
def test_loss_decreases_and_diffusers_loads_checkpoint(data_directory, tmp_path, overrides):
    losses = [
        progress.loss
        for progress in run_training(data_directory, tmp_path / "out", steps=150, **overrides)
    ]
    assert len(losses) == 150 and sum(losses[-20:]) < 0.4 * sum(losses[:20])

    model = dd.load(tmp_path / "out", "cpu", "float32")
    pipeline = diffusers.DDIMPipeline.from_pretrained(tmp_path / "out")
    x, t = dd.noise(model, [0]), torch.tensor([500])
    assert compute_relative_error(model.network(x, t), pipeline.unet(x, t).sample.detach()) < 1e-4
    assert pipeline.scheduler.config.prediction_type == model.prediction
    # Denoising works only if the training target matches the saved prediction_type.
    x_t = model.schedule.add_noise(dd.read_image(data_directory / "1.png", model), x, 500)
    assert (model(x_t, 500) - x).square().mean() < 0.3


def test_resumed_run_matches_uninterrupted_run_bitwise(data_directory, tmp_path):
    list(run_training(data_directory, tmp_path / "uninterrupted", steps=20))
    interrupted = run_training(data_directory, tmp_path / "resumed", steps=20, save_every=0)
    list(islice(interrupted, 8))
    interrupted.close()
    resumed = run_training(data_directory, tmp_path / "resumed", steps=20)
    assert [progress.step for progress in resumed] == list(range(9, 21))
    torch.testing.assert_close(
        read_weights(tmp_path / "resumed"), read_weights(tmp_path / "uninterrupted"), atol=0, rtol=0
    )


@pytest.mark.slow
def test_command_resumes_after_sigkill(data_directory, tmp_path):
    output_directory = tmp_path / "out"
    command = make_train_command(data_directory, output_directory)
    (data_directory / "notes.txt").write_text("not an image")
    with subprocess.Popen(
        [*command, "--save-every=0", "--steps=100000"], stderr=subprocess.DEVNULL
    ) as process:
        while not (output_directory / "samples.png").exists() and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    saved_losses = torch.load(output_directory / "training-state.pt")["losses"]
    resumed = subprocess.run(
        [*command, f"--steps={len(saved_losses) + 3}"], capture_output=True, text=True
    )
    assert f"step {len(saved_losses) + 3}" in resumed.stdout and "notes.txt" in resumed.stderr
    assert torch.equal(
        torch.load(output_directory / "training-state.pt")["losses"][:-3], saved_losses
    )
    assert Image.open(output_directory / "loss.png").width > 300
    assert not list(output_directory.rglob(".partial*"))


@pytest.mark.slow
def test_torchrun_ranks_train_on_different_batches(data_directory, tmp_path):
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --standalone --local-addr=127.0.0.1"
    command = make_train_command(data_directory, tmp_path / "distributed", torchrun.split())
    process = subprocess.run([*command, "--steps=10"], capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Trained to step 10") == 1, process.stderr
    single_process_losses = [
        progress.loss for progress in run_training(data_directory, tmp_path / "single", steps=10)
    ]
    distributed_losses = torch.load(tmp_path / "distributed/training-state.pt")["losses"].tolist()
    # Rank 0 samples the same batches as a single process, but rank 1 contributes gradients.
    assert distributed_losses[0] == pytest.approx(single_process_losses[0], rel=1e-3)
    assert distributed_losses[-1] != pytest.approx(single_process_losses[-1], rel=1e-4)


@pytest.mark.slow
def test_every_torchrun_rank_reports_the_error_of_rank_zero(data_directory, tmp_path):
    (tmp_path / "out").touch()
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --standalone --local-addr=127.0.0.1"
    command = make_train_command(data_directory, tmp_path / "out", torchrun.split())
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert "--out must be a directory" in process.stderr
    assert "broadcast_object_list" not in process.stderr


def test_time_limit_stops_training(data_directory, tmp_path):
    *_, final_progress = run_training(data_directory, tmp_path / "out", steps=None, minutes=0.005)
    assert final_progress.progress_fraction == 1
    assert torch.load(tmp_path / "out/training-state.pt")["seconds"] >= 0.3


def test_different_model_is_never_overwritten(data_directory, tiny_directory, tmp_path):
    trained_directory = tmp_path / "trained"
    unrelated_directory = shutil.copytree(tiny_directory, tmp_path / "unrelated")
    list(run_training(data_directory, trained_directory, steps=2))
    files_before = read_files(trained_directory), read_files(unrelated_directory)
    with pytest.raises(ValueError, match="is not empty"):
        list(run_training(data_directory, unrelated_directory))
    with pytest.raises(ValueError, match="--prediction v, not epsilon"):
        list(run_training(data_directory, trained_directory, prediction="epsilon"))
    (data_directory / "1.png").unlink()
    with pytest.raises(ValueError, match="other images"):
        list(run_training(data_directory, trained_directory))
    assert (read_files(trained_directory), read_files(unrelated_directory)) == files_before


def test_concurrent_runs_cannot_share_output_directory(data_directory, tmp_path):
    first_run = run_training(data_directory, tmp_path / "out")
    next(first_run)
    with pytest.raises(ValueError, match="Another training"):
        next(run_training(data_directory, tmp_path / "out"))
    first_run.close()


def test_directory_without_images_is_rejected(tmp_path):
    (tmp_path / "notes.txt").write_text("not an image")
    with pytest.raises(ValueError, match="contains no readable image"):
        list(run_training(tmp_path, tmp_path / "out"))


def test_stored_format_1_state_resumes(data_directory, tmp_path):
    stored_directory = STORED_DIRECTORY / "training-1"
    saved_settings = json.loads((stored_directory / "recipe.json").read_text())
    shutil.copytree(stored_directory, tmp_path / "out")
    settings = TrainingSettings.from_values(saved_settings | {"steps": 4, "rate": 0.005})
    assert [
        progress.step for progress in train(data_directory, tmp_path / "out", settings, "cpu")
    ] == [3, 4]


@pytest.mark.parametrize("shape", [(16, 72), (72, 16)])
def test_orthogonalize_approximates_polar_factor(shape):
    matrix = torch.randn(shape, generator=torch.manual_seed(0))
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    assert compute_relative_error(orthogonalize(matrix[None])[0], u @ v) < 0.3


@pytest.mark.parametrize("save_every", [0, 1000])
@pytest.mark.slow
def test_divergence_preserves_checkpoint_and_lower_rate_resumes(
    data_directory, tmp_path, save_every
):
    output_directory = tmp_path / "out"
    *_, initial_progress = run_training(data_directory, output_directory, steps=100)
    files_before = read_files(output_directory)
    with pytest.raises(ValueError, match=r"step 100 is kept.*lower --rate"):
        list(
            run_training(data_directory, output_directory, steps=200, rate=1, save_every=save_every)
        )
    assert read_files(output_directory) == files_before
    losses = [
        progress.loss
        for progress in run_training(data_directory, output_directory, steps=200, rate=0.005)
    ]
    assert len(losses) == 100
    assert sum(losses[-10:]) / 10 < 1.5 * sum(initial_progress.saved_losses[-10:]) / 10


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_stop_signal_saves_checkpoint_and_exits(data_directory, tmp_path, signal_number):
    output_directory = tmp_path / "out"
    command = make_train_command(data_directory, output_directory)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        stderr = b""
        while b"step" not in stderr and process.poll() is None:
            stderr += process.stderr.read1()
        process.send_signal(signal_number)
        stdout, _ = process.communicate()
    steps = len(torch.load(output_directory / "training-state.pt")["losses"])
    assert f"saved at step {steps}" in stdout.decode() and process.returncode == 130
    assert dd.load(output_directory, "cpu", "float32").shape == (3, 8, 8)


@pytest.mark.slow
def test_write_failure_prints_one_line_and_preserves_checkpoint(data_directory, tmp_path):
    output_directory = tmp_path / "out"
    list(run_training(data_directory, output_directory, steps=2))
    files_before = read_files(output_directory)
    program = (
        "from resource import *; from ddim_demo.__main__ import main;"
        "setrlimit(RLIMIT_FSIZE, (50_000, 50_000)); main()"
    )
    process = run_python(
        program, "train", data_directory, "--out", output_directory, "--steps=3", *TRAINING_FLAGS
    )
    assert (
        process.stderr.strip()
        == f"Error: {output_directory}/training-state.pt cannot be written: File too large."
    )
    assert read_files(output_directory) == files_before
    assert not list(output_directory.glob(".partial*"))


def test_corrupt_state_is_rejected(data_directory, tmp_path):
    list(run_training(data_directory, tmp_path / "out", steps=2))
    with (tmp_path / "out/training-state.pt").open("r+b") as file:
        weight = torch.load(file)["learner"]["network"]["conv_in.bias"]
        file.seek(0)
        file.seek(file.read().index(weight.numpy().tobytes()))
        file.write(bytes(8))
    with pytest.raises(ValueError, match="is corrupt"):
        list(run_training(data_directory, tmp_path / "out", steps=3))


def test_checkpoint_directories_are_excluded_from_dataset(data_directory, tmp_path):
    def train_and_get_fingerprint(output_directory, steps):
        assert f"step {steps}" in run_command(
            "train", data_directory, "--out", output_directory, f"--steps={steps}", *TRAINING_FLAGS
        )
        return torch.load(output_directory / "training-state.pt")["identity"]["pictures"]

    fingerprint = train_and_get_fingerprint(data_directory / "m", 1)
    assert (
        train_and_get_fingerprint(data_directory / "m2", 1)
        == fingerprint
        == train_and_get_fingerprint(data_directory / "m", 2)
    )


def test_version_0_1_state_with_legacy_dataset_fingerprint_resumes(data_directory, tmp_path):
    (data_directory / "m").mkdir()
    shutil.copy(data_directory / "1.png", data_directory / "m/samples.png")
    list(run_training(data_directory, tmp_path / "out", steps=1))
    (data_directory / "m/training-state.pt").touch()
    assert [
        progress.step for progress in run_training(data_directory, tmp_path / "out", steps=2)
    ] == [2]


def test_widths_are_normalized_on_resume(data_directory, tmp_path):
    list(run_training(data_directory, tmp_path / "out", steps=1))
    state = torch.load(tmp_path / "out/training-state.pt")
    state["identity"]["widths"] = " 8,  16"  # Version 0.1.0 stored the flag verbatim.
    torch.save(state, tmp_path / "out/training-state.pt")
    for steps, widths in ((2, "8, 16"), (3, "8，16")):
        updates = run_training(data_directory, tmp_path / "out", steps=steps, widths=widths)
        assert [progress.step for progress in updates] == [steps]


def test_focus_mask_weights_loss_by_pixel(data_directory, tmp_path):
    def compute_first_loss(focus):
        output_directory = tmp_path / str(len(list(tmp_path.iterdir())))
        return next(
            run_training(
                data_directory, output_directory, prediction="epsilon", batch=256, focus=str(focus)
            )
        ).loss

    Image.new("L", (8, 8), 255).save(full_mask_file := tmp_path / "full.png")
    (left_mask := Image.new("L", (8, 8))).paste(255, (0, 0, 4, 8))
    left_mask.save(left_mask_file := tmp_path / "left.png")
    assert (
        compute_first_loss(full_mask_file)
        == pytest.approx(compute_first_loss(""))
        != compute_first_loss(left_mask_file)
    )


def test_low_timestep_oversampling_distribution(data_directory):
    settings = TrainingSettings.from_values(SMALL_SETTINGS | {"low_levels": True})
    config = settings.build_unet_config()
    dataset = read_dataset(data_directory, config.shape, False, lambda _: False)
    network = create_initial_network(config, 0)
    trainer = Trainer(
        settings, dataset, network, settings.build_schedule_config(), torch.device("cpu")
    )
    timesteps = torch.cat([trainer.batch_sampler.sample_batch(step)[1] for step in range(200)])
    assert timesteps.float().histc(4, 0, 1000).div(1600).tolist() == pytest.approx(
        [3 / 8, 3 / 8, 1 / 8, 1 / 8]
    )


def test_weighted_loss_penalizes_asymmetric_errors():
    mask, symmetric_errors = -torch.ones(1, 1, 4, 4), torch.zeros(1, 1, 4, 4)
    mask[..., 0, [0, 3]] = symmetric_errors[..., 0, [0, 3]] = 1
    asymmetric_errors = symmetric_errors * torch.tensor([1, 0, 0, -1])
    weighted_loss, penalized_loss = WeightedMSELoss(mask, False), WeightedMSELoss(mask, True)
    assert (
        weighted_loss(symmetric_errors)
        == weighted_loss(asymmetric_errors)
        == penalized_loss(symmetric_errors)
    )
    assert weighted_loss(symmetric_errors).item() == pytest.approx(2 * 5 / (2 * 5 + 14))
    assert (
        penalized_loss(asymmetric_errors) - weighted_loss(asymmetric_errors)
    ).item() == pytest.approx(200 * 2 / 16)
