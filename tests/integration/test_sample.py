"""`ddim-demo sample`: its outputs, resuming, refusals, write failures and torchrun."""

import errno
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ddim_demo as dd
from ddim_demo.cli.options import ModelFlags
from ddim_demo.evaluation import sample_writer
from ddim_demo.evaluation.sample_output import LOCK_FILE_NAME, RECORD_FILE_NAME
from ddim_demo.utils.directory_lock import lock_directory
from tests.support.helpers import run_command, run_python, sample_final, save_random_checkpoint

MODEL_FILE_SOURCE = """
import os
import torch
import ddim_demo as dd

def load_gray():
    def network(x, t):
        if "CALL_LOG" in os.environ:
            with open(os.environ["CALL_LOG"] + os.environ.get("RANK", ""), "a") as log_file:
                print(len(x), file=log_file)
        return float(os.environ.get("GAIN", 1)) * x.tanh()
    return dd.wrap(network, dd.Schedule.linear(), (1, 6, 8), "v")

def load_latent_flow():
    def network(u, tau, y):
        return u.tanh() * tau[:, None, None, None] + 0.2 * y[:, None, None, None]
    def decode(latents):
        return torch.nn.functional.interpolate(latents[:, :3], scale_factor=2)
    options = {"labels": ["cat", "dog"], "null_label": 2, "decode": decode}
    return dd.wrap(network, dd.Schedule.flow(), (4, 4, 4), "flow", **options)

def load_diverging():
    return dd.wrap(lambda x, t: x / (t[0] > 500), dd.Schedule.linear(), (1, 6, 8))

def load_rank_dependent():
    os.environ["GAIN"] = os.environ["RANK"]
    return load_gray()
"""
GRAY_FLAGS = ("--model=models.py:load_gray", "--steps=3", "--eta=1", "--count=40")
# Runs the command, and sends itself SIGKILL in the fsync call whose index is its first argument.
KILLED_PROGRAM = """
import itertools, os, signal, sys
from ddim_demo.__main__ import main

call_indices, kill_index = itertools.count(), int(sys.argv.pop(1))
def fsync(descriptor):
    if next(call_indices) == kill_index:
        os.ftruncate(descriptor, 20)
        os.kill(os.getpid(), signal.SIGKILL)
os.fsync = fsync
main()
"""
FILE_SIZE_LIMIT_PROGRAM = """
import resource
from ddim_demo.__main__ import main

resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
main()
"""


@pytest.fixture(autouse=True)
def work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # A model file adds its directory.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    Path("models.py").write_text(MODEL_FILE_SOURCE)


def compute_expected_pixels(model, sampler, seeds):
    """Sample each seed alone through the public API, and return uint8 (N, H, W, C)."""
    states = [sample_final(model, dd.noise(model, [seed]), sampler, [seed]) for seed in seeds]
    return np.stack([np.atleast_3d(dd.to_image(model.decode(x))) for x in states])


def read_output(name):
    if name.endswith(".npz"):
        with np.load(name) as arrays:
            return arrays["arr_0"]
    return np.stack([np.atleast_3d(Image.open(path)) for path in sorted(Path(name).glob("*.png"))])


def assert_same_images(actual, expected):
    assert actual.dtype == np.uint8 and actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).max() <= 1 and expected.std(0).mean() > 10


def assert_complete_gray_output(name):
    model = ModelFlags("models.py:load_gray").load_model()
    assert_same_images(read_output(name), compute_expected_pixels(model, dd.DDIM(3, 1), range(40)))
    assert not [*Path().rglob(".partial-*"), *Path().glob("*.parts"), *Path().rglob("*.lock")]


def read_files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def run_two_ranks(*flags, **environment):
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --standalone --local-addr=127.0.0.1"
    command = [sys.executable, *torchrun.split(), "-m", "ddim_demo", "sample", *flags]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | environment
    )


@pytest.mark.parametrize("name", ["samples", "samples.npz"])
@pytest.mark.parametrize(
    ("flags", "sampler"),
    [
        ("--eta=0.5 --spacing=leading --clip", dd.DDIM(3, 0.5, "leading", clip=True)),
        ("--sampler=sigma_hat", dd.DDPM(3, "large")),
        ("--sampler=heun", dd.Heun(3)),
    ],
)
def test_output_equals_library_samples(tiny, tiny_directory, name, flags, sampler):
    model_flags = ["--model", tiny_directory, "--precision=float32", "--device=cpu"]
    seed_flags = ["--first-seed=95", "--count=18", "--steps=3"]
    run_command("sample", *model_flags, *seed_flags, *flags.split(), "--out", name)
    assert_same_images(read_output(name), compute_expected_pixels(tiny, sampler, range(95, 113)))
    if name == "samples":
        file_names = sorted(path.name for path in Path(name).iterdir())
        assert file_names == [RECORD_FILE_NAME, *(f"{seed:06d}.png" for seed in range(95, 113))]


def test_seed_gives_image_of_compare_tab(tiny, tiny_directory):
    flags = ["--model", tiny_directory, "--precision=float32", "--sampler=ddpm", "--steps=4"]
    run_command("sample", *flags, "--count=8", "--out=samples")
    figure = dd.figure("compare", tiny, seed=7, ddpm_steps=4, ddim_steps=1, progress=False)
    expected = np.array(dd.to_image(figure.results["ddpm"].output), int)
    assert np.abs(np.array(Image.open("samples/000007.png")) - expected).max() <= 1


def test_guided_latent_flow_model_gives_same_images_to_sample_and_quality():
    flags = ["--model=models.py:load_latent_flow", "--label=dog", "--scale=2", "--steps=3"]
    run_command("sample", *flags, "--count=20", "--out=samples.npz")
    model = dd.guided(ModelFlags("models.py:load_latent_flow").load_model(), "dog", 2)
    pixels = read_output("samples.npz")
    assert pixels.shape == (20, 8, 8, 3)
    assert_same_images(pixels, compute_expected_pixels(model, dd.DDIM(3), range(20)))

    def count_differences(samples, reference):
        return np.count_nonzero(samples != pixels)

    figure = dd.quality(model, {"DDIM": dd.DDIM}, steps=[3], samples=20, measure=count_differences)
    assert figure.scene.arrays["curve_1"][:3, 0].tolist() == [3, 6, 0]
    assert figure.scene.arrays["long_run"][2, 0] > 0


def test_npz_can_be_streamed_as_openai_evaluator_does():
    run_command("sample", *GRAY_FLAGS, "--out=samples.npz")
    with np.load("samples.npz") as arrays, arrays.zip.open("arr_0.npy") as member:
        assert np.lib.format.read_magic(member) == (1, 0)
        assert np.lib.format.read_array_header_1_0(member) == ((40, 6, 8, 1), False, np.uint8)
        assert json.loads(arrays["record"].item())["settings"]["eta"] == 1


def test_finished_batches_are_released(monkeypatch):
    references, live_counts, sample_batch = [], [], sample_writer.sample_batch

    def sample_and_count(*arguments):
        batch = sample_batch(*arguments)
        references.append(weakref.ref(batch.pixels))
        live_counts.append(sum(reference() is not None for reference in references))
        return batch

    monkeypatch.setattr(sample_writer, "sample_batch", sample_and_count)
    run_command("sample", *GRAY_FLAGS, "--count=160", "--out=samples.npz")
    assert len(live_counts) == 10 and max(live_counts) <= 3


@pytest.mark.parametrize("name", ["samples", "samples.npz"])
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--steps=4", "steps = 3, not 4"),
        ("--eta=0", "eta = 1.0, not 0.0"),
        ("--clip", "clip = False, not True"),
        ("--first-seed=1", "first_seed = 0, not 1"),
        ("--count=39", "count = 40, not 39"),
        ("--model=models.py:load_latent_flow", "another model"),
    ],
)
def test_other_settings_are_refused_and_nothing_changes(name, flag, message):
    run_command("sample", *GRAY_FLAGS, "--out", name)
    files = read_files()
    with pytest.raises(ValueError, match=message):
        run_command("sample", *GRAY_FLAGS, flag, "--out", name)
    assert read_files() == files
    assert "Kept from an earlier run: 40." in run_command("sample", *GRAY_FLAGS, "--out", name)
    assert read_files() == files


@pytest.mark.parametrize("flag", ["--label=cat", "--scale=4"])
def test_other_guidance_is_refused(flag):
    flags = ["--model=models.py:load_latent_flow", "--label=dog", "--steps=1", "--out=samples"]
    run_command("sample", *flags)
    with pytest.raises(ValueError, match=f"made with {flag[2:7]} = "):
        run_command("sample", *flags, flag)


def test_checkpoint_is_recognized_by_content_and_not_by_path():
    flags = ["--precision=float32", "--steps=1", "--count=1", "--out=samples"]
    save_random_checkpoint("first")
    run_command("sample", "--model=first", *flags)
    Path("first").rename("second")
    assert "Kept from" in run_command("sample", "--model=second", *flags)
    with pytest.raises(ValueError, match="another model"):
        run_command("sample", "--model=second", "--prediction=v", *flags)


def test_wrapped_model_resumes_despite_rounding_but_not_with_other_weights(monkeypatch):
    run_command("sample", *GRAY_FLAGS, "--out=samples")
    monkeypatch.setenv("GAIN", "1.000001")
    assert "Kept from" in run_command("sample", *GRAY_FLAGS, "--out=samples")
    monkeypatch.setenv("GAIN", "1.1")
    with pytest.raises(ValueError, match="another model"):
        run_command("sample", *GRAY_FLAGS, "--out=samples")


def test_larger_count_extends_directory_but_not_npz():
    run_command("sample", *GRAY_FLAGS, "--count=20", "--out=samples")
    inode = Path("samples/000019.png").stat().st_ino
    assert "Kept from an earlier run: 20." in run_command("sample", *GRAY_FLAGS, "--out=samples")
    assert_complete_gray_output("samples")
    assert Path("samples/000019.png").stat().st_ino == inode
    run_command("sample", *GRAY_FLAGS, "--count=20", "--out=samples.npz")
    with pytest.raises(ValueError, match="count = 20, not 40"):
        run_command("sample", *GRAY_FLAGS, "--out=samples.npz")


@pytest.mark.parametrize("name", ["photos", "arrays.npz", "text.npz", "models.py", "corrupt"])
def test_unrelated_content_is_never_overwritten(name):
    for path in map(
        Path, ["photos/000000.png", "text.npz", "corrupt/0.png", f"corrupt/{RECORD_FILE_NAME}"]
    ):
        path.parent.mkdir(exist_ok=True)
        path.write_text("the user's")
    np.savez("arrays.npz", np.zeros(3))
    files = read_files()
    with pytest.raises(ValueError, match=r"did not write|not a directory"):
        run_command("sample", *GRAY_FLAGS, "--out", name)
    assert read_files() == files


def test_concurrent_run_is_refused():
    lock = lock_directory(Path("samples", LOCK_FILE_NAME), "")
    with lock, pytest.raises(ValueError, match="Another run is writing to samples"):
        run_command("sample", *GRAY_FLAGS, "--out=samples")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--count=0", "--count 0: count must be an integer in [1, 1000000]"),
        ("--first-seed=4294967290", "first_seed must be an integer in [0, 4294967256]"),
        ("--steps=1001", "--steps 1001: steps must be an integer in [1, 1000]"),
        ("--steps=0", "--steps 0"),
        ("--eta=nan", "--eta nan"),
        ("--sampler=euler", "--sampler 'euler'"),
        ("--sampler=heun", "--eta does not apply to --sampler heun"),
        ("--out=grid.png", "a directory of PNGs or an .npz"),
    ],
)
def test_invalid_flag_is_rejected_and_nothing_is_written(flag, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        run_command("sample", *GRAY_FLAGS, "--out=samples", flag)
    assert list(Path().iterdir()) == [Path("models.py")]


def test_failed_run_without_samples_does_not_reserve_output():
    with pytest.raises(ValueError, match="DDIM diverged with steps=3"):
        run_command("sample", *GRAY_FLAGS, "--model=models.py:load_diverging", "--out=samples")
    run_command("sample", *GRAY_FLAGS, "--out=samples")
    assert_complete_gray_output("samples")


# The record is write 0, the 40 images are writes 1 to 40, and the .npz is write 41.
@pytest.mark.parametrize(
    ("name", "write_count"),
    [("samples", 0), ("samples", 21), ("samples.npz", 21), ("samples.npz", 41)],
)
def test_full_disk_keeps_finished_samples_and_resumes(monkeypatch, name, write_count):
    write_indices = itertools.count()

    def fsync(descriptor):
        if next(write_indices) >= write_count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left on device"):
        patch.setattr(os, "fsync", fsync)
        run_command("sample", *GRAY_FLAGS, "--out", name)
    assert len(list(Path().rglob("*.png"))) == max(write_count - 1, 0)
    assert not Path("samples.npz").exists() and not list(Path().rglob(".partial-*"))
    run_command("sample", *GRAY_FLAGS, "--out", name)
    assert_complete_gray_output(name)


@pytest.mark.slow
def test_write_that_kernel_truncates_gives_one_line_error_and_resumes():
    process = run_python(FILE_SIZE_LIMIT_PROGRAM, "sample", *GRAY_FLAGS, "--out=samples.npz")
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert "File too large. Finished samples are kept." in process.stderr
    assert "Kept from an earlier run: 40." in run_command(
        "sample", *GRAY_FLAGS, "--out=samples.npz"
    )
    assert_complete_gray_output("samples.npz")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "write_index"), [("samples", 25), ("samples.npz", 41)])
def test_run_resumes_after_sigkill_during_write(name, write_index):
    process = run_python(KILLED_PROGRAM, write_index, "sample", *GRAY_FLAGS, "--out", name)
    assert process.returncode == -signal.SIGKILL, process.stderr
    assert list(Path().rglob(".partial-*")) and not Path("samples.npz").exists()
    kept_count = len(list(Path().rglob("*.png")))
    assert write_index - 1 - sample_writer.WRITER_THREAD_COUNT <= kept_count <= write_index + 8
    with pytest.raises(ValueError, match="steps = 3, not 2"):
        run_command("sample", *GRAY_FLAGS, "--steps=2", "--out", name)
    assert f"earlier run: {kept_count}." in run_command("sample", *GRAY_FLAGS, "--out", name)
    assert_complete_gray_output(name)


@pytest.mark.slow
def test_two_ranks_split_seeds_and_equal_one_process():
    process = run_two_ranks(*GRAY_FLAGS, "--out=samples.npz", CALL_LOG="calls")
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("seeds 0 to 39") == 1
    assert_complete_gray_output("samples.npz")
    # Loading calls the network with at most two images.
    batch_sizes = [[int(n) for n in np.loadtxt(f"calls{rank}") if n > 2] for rank in (0, 1)]
    assert batch_sizes == [[16] * 3 + [8] * 3, [16] * 3]
    assert "Kept from" in run_command("sample", *GRAY_FLAGS, "--out=samples.npz")


@pytest.mark.slow
def test_ranks_with_different_models_are_refused():
    process = run_two_ranks("--model=models.py:load_rank_dependent", "--out=samples.npz")
    assert process.returncode != 0 and "Every rank needs the same model" in process.stderr
    assert not Path("samples.npz").exists() and not list(Path().rglob("*.png"))


def test_model_without_null_class_requires_a_label():
    Path("classes.py").write_text(
        "import ddim_demo as dd\n"
        "def load_model():\n"
        "    return dd.wrap(lambda x, t, y: x, dd.Schedule.linear(), (1, 4, 4), labels=2)\n"
    )
    with pytest.raises(ValueError, match="--label must name a class"):
        run_command("sample", "--model=classes.py:load_model", "--out=samples")
