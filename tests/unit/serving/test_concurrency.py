"""Concurrent execution of jobs: determinism, concurrency limits and thread safety."""

import base64
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import psutil
import pytest
import torch

import ddim_demo as dd
from benchmarks.client import REMOTE_HEADERS, PageClient
from ddim_demo.figures.record import Record
from ddim_demo.jobs.base import Job, Trajectory
from ddim_demo.jobs.inputs import NoiseJob
from ddim_demo.jobs.sampling import SampleJob
from ddim_demo.serving.job_queue import JobQueue
from tests.support.helpers import compute_relative_error, run_command, run_python, sample_final


def test_result_is_bitwise_independent_of_concurrent_jobs(faces):
    model = faces.shared
    variants = [model, dd.guided(model, "glasses"), model.in_float32]
    cases = [(variants[seed % 3], seed, dd.DDIM(3 + seed, 0.5, "leading")) for seed in range(9)]
    job_queue = JobQueue()

    def request_sample(variant, seed, sampler):
        job = SampleJob(NoiseJob(seed), sampler, seed)
        return job_queue.run_jobs(variant, {"a": job})["a"].output

    with ThreadPoolExecutor(len(cases)) as executor:
        outputs = list(executor.map(request_sample, *zip(*cases, strict=True)))
    for (variant, seed, sampler), output in zip(cases, outputs, strict=True):
        expected = sample_final(variant, dd.noise(variant, [seed]), sampler, [seed])
        assert torch.equal(output, expected)
    x = dd.noise(model, range(5))
    assert torch.equal(model(x, 500)[3:4], model(x[3:4], 500))
    assert compute_relative_error(model(x[:1], 500), faces(x[:1], 500)) < 2e-2


@dataclass(frozen=True)
class ConcurrencyProbeJob(Job):
    """A job that adds the set of concurrently running job names to `snapshots`."""

    name: str
    running_names: set = field(compare=False)
    snapshots: set = field(compare=False)

    def run(self, model):
        self.running_names.add(self.name)
        time.sleep(0.1)
        self.snapshots.add(frozenset(self.running_names))
        self.running_names.remove(self.name)
        yield Trajectory(output=torch.zeros(1))


def test_jobs_reach_max_concurrency_and_all_core_job_runs_exclusively(faces):
    job_queue, running_names, snapshots = JobQueue(), set(), set()
    max_concurrency = faces.shared.execution.max_concurrency
    concurrent_jobs = {
        name: ConcurrencyProbeJob(name, running_names, snapshots)
        for name in map(str, range(2 * max_concurrency))
    }
    exclusive_job = ConcurrencyProbeJob("exclusive", running_names, snapshots)
    with ThreadPoolExecutor() as executor:
        executor.submit(job_queue.run_jobs, faces.shared, concurrent_jobs)
        job_queue.run_jobs(faces, {"exclusive": exclusive_job})
    assert max(map(len, snapshots)) == max_concurrency > 1
    assert [names for names in snapshots if "exclusive" in names] == [{"exclusive"}]


def test_remote_client_uses_shared_mode_and_redo_reproduces_figure(server, tmp_path):
    request = {"model": "faces-64", "settings": {"ddpm_steps": 8, "ddim_steps": 4}, "format": "png"}
    remote_path, redone_path = tmp_path / "remote.png", tmp_path / "redone.png"
    for path, headers in ((tmp_path / "local.png", {}), (remote_path, REMOTE_HEADERS)):
        response = next(PageClient(server.url, headers).request_exports("compare", [request]))
        path.write_bytes(base64.b64decode(response["content"]))
        assert Record.read(path).shared == bool(headers)
    run_command("redo", remote_path, "--device=cpu", "--out", redone_path)
    assert redone_path.read_bytes() == remote_path.read_bytes()


@pytest.mark.skipif(
    not hasattr(psutil.Process, "cpu_affinity") or len(psutil.Process().cpu_affinity()) < 2,
    reason="requires at least two cores and CPU affinity support",
)
@pytest.mark.slow
def test_openvino_graph_cache_key_depends_on_core_count(tiny, tiny_directory):
    from ddim_demo.models.backends.openvino_conversion import _make_cache_key

    program = (
        "import psutil, sys; psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:1])\n"
        "import ddim_demo as dd\n"
        "from ddim_demo.models.backends.openvino_conversion import _make_cache_key\n"
        "print(_make_cache_key(dd.load(sys.argv[1], 'cpu', 'float32').network, None))"
    )
    single_core_key = run_python(program, tiny_directory).stdout.strip()
    multi_core_key = _make_cache_key(tiny.network, None)
    assert single_core_key != multi_core_key and single_core_key[:80] == multi_core_key[:80]


@pytest.mark.slow
def test_concurrent_first_access_to_openvino_buffers_does_not_deadlock():
    program = """
import faulthandler, sys, threading
from ddim_demo.models.backends.openvino_runtime import ov
import openvino.opset13 as ops
x = ops.parameter([1], ov.Type.f32)
compiled = ov.Core().compile_model(ov.Model([ops.relu(x)], [x]), "CPU")
buffers = [compiled.create_infer_request().input_tensors[0] for _ in range(4)]
faulthandler.dump_traceback_later(20, exit=True)
sys.setswitchinterval(1e-6)
def read_buffer(buffer):
    while not all(thread.ident for thread in threads):
        pass
    buffer.data
threads = [threading.Thread(target=read_buffer, args=[buffer]) for buffer in buffers]
for thread in threads:
    thread.start()
"""
    process = run_python(program)
    assert process.returncode == 0, process.stderr
