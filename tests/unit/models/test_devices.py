"""Device selection, locking, precision flags and forking. GPUs are faked in these tests."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ddim_demo as dd
from ddim_demo.jobs.inputs import NoiseJob
from ddim_demo.jobs.sampling import SampleJob
from ddim_demo.models.checkpoint.io import Checkpoint
from ddim_demo.models.device import lock_device, select_device
from ddim_demo.serving.job_queue import JobQueue
from tests.support.helpers import run_python


def patch_devices(monkeypatch, has_cuda, has_mps, cuda_error_message=None):
    original_ones = torch.ones

    def create_ones_on_cpu(*size, device):
        if cuda_error_message and device.type == "cuda":
            raise RuntimeError(cuda_error_message)
        return original_ones(*size)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.mps, "is_available", lambda: has_mps)
    monkeypatch.setattr(torch, "ones", create_ones_on_cpu)


@pytest.mark.parametrize(
    ("has_cuda", "has_mps", "expected_type"),
    [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")],
)
def test_default_device_is_cuda_then_mps_then_cpu(monkeypatch, has_cuda, has_mps, expected_type):
    patch_devices(monkeypatch, has_cuda, has_mps)
    assert select_device().type == expected_type
    with pytest.raises(ValueError, match=r"device must be available .* got 'tpu'"):
        select_device("tpu")


def test_small_network_defaults_to_cpu_instead_of_mps(monkeypatch):
    patch_devices(monkeypatch, has_cuda=False, has_mps=True)
    monkeypatch.setattr(
        "ddim_demo.models.unet_model.UNetModel",
        lambda name, checkpoint, device, precision: device.type,
    )
    assert [dd.load(), dd.load(device="mps"), dd.load(precision="float32")] == ["cpu", "mps", "mps"]
    monkeypatch.setattr("ddim_demo.models.unet_model.SMALL_NETWORK_GFLOP", 1)
    assert dd.load() == "mps"


def test_gpu_without_torch_kernels_falls_back_to_cpu(monkeypatch, caplog):
    message = "CUDA error: no kernel image is available\nSearch for…"
    patch_devices(monkeypatch, has_cuda=True, has_mps=False, cuda_error_message=message)
    assert select_device().type == "cpu"
    assert "cannot run on device 'cuda': CUDA error: no kernel image" in caplog.text
    with pytest.raises(ValueError, match="no kernel image"):
        select_device("cuda")


def test_single_threaded_device_serializes_loading_and_sampling(tiny, tiny_directory, monkeypatch):
    monkeypatch.setattr("ddim_demo.models.device.SINGLE_THREADED_DEVICE_TYPES", {"cpu"})
    device_lock = threading.Lock()
    operations, overlapping_operations, unlocked_operations = [], [], []
    original_get_network = Checkpoint.get_network

    def use_device(operation):
        operations.append(operation)
        # An overlap depends on thread scheduling, but ownership of the lock does not.
        if not lock_device(tiny.device)._is_owned():
            unlocked_operations.append(operation)
        if device_lock.acquire(blocking=False):
            time.sleep(0.01)
            device_lock.release()
        else:
            overlapping_operations.append(operation)

    class DeviceUsingSampler(dd.DDIM):
        def step(self, step_input, draw_noise, previous):
            # Excludes the dry run that counts network calls, which has another shape.
            if step_input.x_t.shape[1:] == tiny.shape:
                use_device("step")
            return super().step(step_input, draw_noise)

    def get_network(checkpoint):
        use_device("load")
        return original_get_network(checkpoint)

    monkeypatch.setattr(Checkpoint, "get_network", get_network)
    jobs = {"sample": SampleJob(NoiseJob(0), DeviceUsingSampler(60))}
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(JobQueue().run_jobs, tiny, jobs)
        while not future.done():
            dd.load(tiny_directory, "cpu", "float32")
    assert future.result()["sample"].network_call_count == operations.count("step") == 60
    assert "load" in operations[operations.index("step") :]
    assert unlocked_operations == []
    assert overlapping_operations == []


REDUCED_PRECISION_PROGRAM = """
import torch, ddim_demo as dd
from ddim_demo.models.device import use_ieee_float32
backends = torch.backends
def get_matmul_precisions():
    return backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision
model = dd.load(precision="float32", device="cpu")
x = dd.noise(model, [0])
expected = model(x, 500)
for reduce_precision in (
    lambda: torch.set_float32_matmul_precision("high"),
    lambda: torch.set_float32_matmul_precision("medium"),
    lambda: setattr(backends, "fp32_precision", "tf32"),
):
    reduce_precision()
    previous_precisions = get_matmul_precisions()
    with use_ieee_float32(torch.device("cuda")):
        assert backends.cuda.matmul.fp32_precision == backends.cudnn.conv.fp32_precision == "ieee"
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(x, 500), expected)
    assert get_matmul_precisions() == previous_precisions
"""


def test_float32_ignores_and_restores_global_precision_flags():
    process = run_python(REDUCED_PRECISION_PROGRAM)
    assert process.returncode == 0, process.stderr


FORK_PROGRAM = """
import os, signal, sys, threading, time, torch, ddim_demo as dd
models = [dd.load(device="cpu", precision=precision) for precision in ("auto", "float32")]
def sample_all_models():
    return [dd.final(dd.sample(model, dd.noise(model, range(4)), dd.DDIM(2))) for model in models]
expected = sample_all_models()
def call_until_forked(model, x):
    while not has_forked:
        model(x, 5)
has_forked = False
for model in models:
    threading.Thread(target=call_until_forked, args=(model, dd.noise(model, [0]))).start()
time.sleep(0.2)
child_pid, has_forked = os.fork(), True
if child_pid == 0:
    signal.alarm(30)
    torch.testing.assert_close(sample_all_models(), expected, atol=0.05, rtol=0)
    print("sampled")
    sys.exit()
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.slow
def test_forked_process_can_sample():
    process = run_python(FORK_PROGRAM)
    assert (process.returncode, process.stdout) == (0, "sampled\n"), process.stderr
