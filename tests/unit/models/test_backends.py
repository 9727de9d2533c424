"""The fast backends: agreement with eager float32, fallback, and the cache of OpenVINO graphs."""

import errno
import gc
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings

import ddim_demo as dd
from ddim_demo.diffusion.metrics import psnr
from ddim_demo.models.backends import selection
from ddim_demo.models.backends.fusion import fuse_network
from ddim_demo.models.backends.mixed_precision import to_mixed_precision
from ddim_demo.models.backends.verification import OutputMismatchError, check_batches_agree
from tests.support.helpers import (
    compute_relative_error,
    make_audited_environment,
    sample_final,
    save_random_checkpoint,
)
from tests.support.models import (
    generate_unet_configs,
    on_each_device,
    requires_cuda,
    requires_openvino,
)

FAST_RUNTIMES = {"cpu": "OpenVINO", "cuda": "CUDA graphs"}
HALF_DTYPES = {"cpu": "bfloat16", "cuda": "float16"}
CONVERSION_MODULE = "ddim_demo.models.backends.openvino_conversion"


@pytest.fixture
def start_converter_spy(tmp_path, monkeypatch):
    """Use an empty graph cache, and return a spy on the function that starts a converter."""
    from ddim_demo.models.backends import openvino_conversion

    spy = Mock(wraps=openvino_conversion._start_converter)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(openvino_conversion, "_start_converter", spy)
    return spy


def assert_runs_eagerly(model, reference_model):
    x = dd.noise(reference_model, [0])
    assert model.backend.runtime == "PyTorch"
    assert torch.equal(model(x, 5), reference_model(x, 5))


@settings(max_examples=15)
@given(generate_unet_configs())
def test_fused_network_matches_diffusers(config):
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        reference_unet = save_random_checkpoint(checkpoint_directory, **config)
        model = dd.load(checkpoint_directory, "cpu", "float32")
        x, t = dd.noise(model, [0, 1]), torch.tensor([3, 870])
        fused_network, expected = fuse_network(model.network, 1000), reference_unet(x, t).sample
        bfloat16_network = to_mixed_precision(fused_network, torch.bfloat16)
        assert compute_relative_error(bfloat16_network(x, t), expected) < 5e-2
        assert compute_relative_error(fused_network(x, t), expected) < 1e-4


@on_each_device
@pytest.mark.parametrize("is_half_precision", [True, False], ids=["16-bit", "float32"])
def test_fast_backend_runs_and_matches_eager_at_any_batch_size(
    tiny, tiny_directory, device, is_half_precision, monkeypatch
):
    if not is_half_precision:
        monkeypatch.setattr(selection, "has_fast_bfloat16", lambda device: False)
    elif device == "cpu" and not torch.cpu._is_avx512_bf16_supported():
        pytest.skip("this CPU has no native bfloat16")
    model = dd.load(tiny_directory, device)
    if device == "cuda" and not is_half_precision:
        model = model.in_float32
    gc.collect()  # The backend must not depend on temporary tensors of its compilation.
    assert model.backend.runtime == FAST_RUNTIMES[device]
    expected_dtype = HALF_DTYPES[device] if is_half_precision else "float32"
    assert model.execution.compute_dtype == expected_dtype
    eager_forward_hook = Mock(return_value=None)
    model.network.register_forward_hook(eager_forward_hook)

    def compute_error(batch_size):
        x, t = dd.noise(tiny, range(batch_size)), 100 * batch_size
        return compute_relative_error(model(x, t), tiny(x, t))

    with ThreadPoolExecutor(4) as executor:
        max_error = max(executor.map(compute_error, [1, 2, 5, 9, 1, 3] * 3))
    eager_forward_hook.assert_not_called()
    if is_half_precision:
        assert 1e-5 < max_error < 3e-2  # The lower bound shows that the 16-bit network ran.
    else:
        assert max_error < 1e-4


@on_each_device
@pytest.mark.slow
def test_every_x0_prediction_has_psnr_above_30_db(cifar, cifar_directory, device):
    fast_model, x_T = dd.load(cifar_directory, device), dd.noise(cifar, [1])
    trajectories = (dd.sample(model, x_T, dd.DDIM(40)) for model in (fast_model, cifar))
    assert fast_model.backend.runtime == FAST_RUNTIMES[device]
    for actual, expected in zip(*trajectories, strict=True):
        assert psnr(actual.x0_hat.cpu(), expected.x0_hat) > 30


@on_each_device
def test_bundled_model_samples_match_eager_float32(device):
    fast_model, eager_model = dd.load(device=device), dd.load(device="cpu", precision="float32")
    actual, expected = (
        sample_final(model, dd.noise(model, range(8)), dd.DDIM(10)).cpu()
        for model in (fast_model, eager_model)
    )
    assert fast_model.backend.runtime == FAST_RUNTIMES[device]
    assert median(map(psnr, actual, expected)) > 35


@requires_cuda
def test_float32_on_cuda_matches_cpu(tiny, tiny_directory):
    cuda_model, x_T = dd.load(tiny_directory, "cuda", "float32"), dd.noise(tiny, [0])
    actual, expected = (sample_final(model, x_T, dd.DDPM(10), [0]) for model in (cuda_model, tiny))
    assert compute_relative_error(actual, expected) < 1e-4


def test_low_noise_timesteps_and_float32_variant_run_in_float32(faces):
    eager_model = dd.load(device="cpu", precision="float32")
    x_0 = sample_final(faces, dd.noise(faces, [0]), dd.DDIM(5))
    x_t = {t: faces.schedule.add_noise(x_0, dd.noise(faces, [1]), t) for t in (0, 300)}
    assert compute_relative_error(faces(x_t[0], 0), eager_model(x_t[0], 0)) < 1e-3
    float32_model = dd.guided(faces, "glasses").in_float32
    expected = dd.guided(eager_model, "glasses")(x_t[300], 300)
    assert compute_relative_error(float32_model(x_t[300], 300), expected) < 1e-4
    assert float32_model.execution.compute_dtype == "float32"
    assert eager_model.in_float32 is eager_model


@requires_openvino
@pytest.mark.slow
def test_output_is_independent_of_earlier_calls(caplog):
    used_model, unused_model = dd.load(device="cpu"), dd.load(device="cpu")
    x_T = dd.noise(used_model, range(6))
    gradient_images = torch.linspace(-1, 1, 64).expand(6, 3, 64, 64)
    used_model(gradient_images, 0)  # This input has the largest relative rounding error.
    assert torch.equal(used_model(x_T, 900), unused_model(x_T, 900))
    assert not caplog.text


def test_batch_above_max_batch_size_is_split(tiny, tiny_directory, monkeypatch):
    monkeypatch.setattr("ddim_demo.models.unet.config.MAX_ACTIVATION_SIZE", 2 * 8 * 16 * 16)
    model, x, batch_sizes = dd.load(tiny_directory, "cpu", "float32"), dd.noise(tiny, range(5)), []
    expected = tiny(x, 7)
    model.network.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    assert compute_relative_error(model(x, 7), expected) < 1e-5
    assert batch_sizes == [2, 2, 1]


@pytest.mark.parametrize("error_factor", [1.5, torch.nan])
def test_check_batches_agree_detects_errors_in_batched_output(error_factor):
    def forward(x, t, label):
        return x * error_factor if len(x) > 1 else x

    with pytest.raises(OutputMismatchError, match="against the unbatched output"):
        check_batches_agree(forward, torch.ones(4, 3))


@requires_openvino
@pytest.mark.parametrize("error_factor", [1.5, torch.nan])
@pytest.mark.slow
def test_output_mismatch_falls_back_to_eager(
    tiny, tiny_directory, monkeypatch, caplog, error_factor
):
    def fuse_and_corrupt(network, T):
        fused_network = fuse_network(network, T)
        corrupted_weight = fused_network.conv_out.weight * error_factor
        fused_network.conv_out.weight = torch.nn.Parameter(corrupted_weight, False)
        return fused_network

    monkeypatch.setattr(selection, "fuse_network", fuse_and_corrupt)
    assert_runs_eagerly(dd.load(tiny_directory, "cpu"), tiny)
    assert "OutputMismatchError: The relative error against" in caplog.text


def test_missing_openvino_falls_back_to_eager(tiny, tiny_directory, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, CONVERSION_MODULE, None)
    assert_runs_eagerly(dd.load(tiny_directory, "cpu"), tiny)
    assert "ModuleNotFoundError" in caplog.text


@requires_openvino
@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Exception from src/inference/src/cpp/core.cpp"),
        torch.OutOfMemoryError("CUDA out of memory"),
        MemoryError(),
        OSError(errno.ENOSPC, "No space left on device"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_environment_error_falls_back_to_eager(tiny, tiny_directory, monkeypatch, caplog, error):
    monkeypatch.setattr(f"{CONVERSION_MODULE}.convert_networks", Mock(side_effect=error))
    assert_runs_eagerly(dd.load(tiny_directory, "cpu"), tiny)
    assert "The fast path is off" in caplog.text
    assert f"{type(error).__name__}: {error}" in caplog.text


@requires_openvino
@pytest.mark.parametrize(
    "error_type", [TypeError, AttributeError, KeyError, ValueError, ZeroDivisionError]
)
def test_programming_error_propagates_from_load(tiny_directory, monkeypatch, error_type):
    monkeypatch.setattr(selection, "fuse_network", Mock(side_effect=error_type("injected bug")))
    with pytest.raises(error_type, match="injected bug"):
        dd.load(tiny_directory, "cpu")


@requires_openvino
def test_converter_crash_falls_back_to_eager(tiny, tiny_directory, tmp_path, monkeypatch, caplog):
    (tmp_path / "sitecustomize.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert_runs_eagerly(dd.load(tiny_directory, "cpu"), tiny)
    assert "The fast path is off" in caplog.text
    assert not list(tmp_path.glob("ddim-demo/*/*"))


@requires_openvino
@pytest.mark.slow
def test_openvino_sends_no_telemetry(tiny_directory, tmp_path):
    program = "import sys, ddim_demo as dd; print(dd.load(sys.argv[1], 'cpu').backend.runtime)"
    # OpenVINO disables telemetry in CI, so the environment must not indicate CI.
    ci_variables = ("CI", "TF_BUILD", "JENKINS_URL")
    environment = {name: value for name, value in os.environ.items() if name not in ci_variables}
    environment |= make_audited_environment(tmp_path) | {"HOME": str(tmp_path)}
    command = [sys.executable, "-c", program, tiny_directory]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.stdout.split() == ["OpenVINO"], process.stderr
    assert set((tmp_path / "connections.log").read_text().splitlines()) == {"import openvino"}
    assert not (tmp_path / "intel").exists()  # Telemetry stores its client id there.


@requires_openvino
@pytest.mark.slow
def test_graph_is_cached_and_reconverted_if_corrupted(
    tiny, tiny_directory, tmp_path, start_converter_spy
):
    x = dd.noise(tiny, [0])
    expected = dd.load(tiny_directory, "cpu")(x, 5)
    graph_count, cached_model = start_converter_spy.call_count, dd.load(tiny_directory, "cpu")
    assert torch.equal(cached_model(x, 5), expected)
    assert start_converter_spy.call_count == graph_count > 0
    cache_entry = max(tmp_path.rglob("*"), key=lambda path: path.stat().st_size)
    with cache_entry.open("r+b") as file:
        file.seek(-300, os.SEEK_END)
        file.write(bytes(64))
    assert torch.equal(cached_model(x, 5), expected)
    assert torch.equal(dd.load(tiny_directory, "cpu")(x, 5), expected)
    assert start_converter_spy.call_count == graph_count + 1


@requires_openvino
def test_graph_cache_key_depends_only_on_unet_and_backend_sources(tiny, tmp_path, monkeypatch):
    from ddim_demo.models.backends import openvino_conversion

    package_directory = shutil.copytree(Path(dd.__file__).parent, tmp_path / "ddim_demo")
    monkeypatch.setattr("ddim_demo.utils.disk_cache.PACKAGE_DIRECTORY", package_directory)
    keys = []
    for source_path in (
        "web/page.py",
        "tabs/compare.py",
        "models/unet/layers.py",
        "models/backends/fusion.py",
    ):
        (package_directory / source_path).write_text("changed")
        keys.append(openvino_conversion._make_cache_key(tiny.network, torch.float32))
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3


@requires_openvino
@pytest.mark.slow
def test_openvino_runs_without_writable_cache(tiny_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "ddim-demo").write_text("This file prevents creating the cache directory.")
    assert dd.load(tiny_directory, "cpu").backend.runtime == "OpenVINO"
