"""The job queue's results, priorities and caching, and the server's warmup and model cache."""

import gc
import pickle
import threading
import time
import weakref
from contextlib import closing
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch

import ddim_demo as dd
from ddim_demo.jobs.base import Job, Trajectory
from ddim_demo.jobs.inputs import NoiseJob
from ddim_demo.jobs.sampling import SampleJob
from ddim_demo.serving.job_queue import JobQueue
from ddim_demo.serving.model_cache import ModelCache
from ddim_demo.serving.warmup import precompute_jobs
from ddim_demo.tabs import Trajectories2D
from ddim_demo.tabs.compare import Compare
from ddim_demo.utils.disk_cache import DiskCache
from tests.support.helpers import RecordingModel, run_python, sample_final, wait_until

TOY_MODEL = Trajectories2D(shape="ring").get_builtin_model()


class PinnedRecordingModel(RecordingModel):
    def resolve_identity(self):
        return self  # The delegated method would return the inner model, which records nothing.


@dataclass(frozen=True)
class SlowJob(Job):
    """A job whose every step sleeps 1 ms, calls the model once, and appends `name` to `log`."""

    name: str
    step_count: int
    log: list = field(compare=False)

    def estimate_network_calls(self):
        return self.step_count

    def run(self, model):
        for step in range(1, self.step_count + 1):
            time.sleep(0.001)
            model(torch.zeros(1, *model.shape), 0)
            self.log.append(self.name)
            yield Trajectory(output=torch.zeros(1) if step == self.step_count else None)


def make_comparison_jobs(model, **overrides):
    return Compare(**{"ddpm_steps": 30, "ddim_steps": 5} | overrides).make_jobs(model)


def run_comparison(job_queue, model, **overrides):
    return job_queue.run_jobs(model, make_comparison_jobs(model, **overrides))


def run_job(job_queue, job, model=TOY_MODEL):
    return job_queue.run_jobs(model, {"a": job})["a"]


def wait_until_idle(job_queue):
    wait_until(lambda: not job_queue.is_busy)


def test_comparison_results_match_python_api(tiny):
    results = run_comparison(JobQueue(), tiny, seed=3, eta=0.5)
    for name, sampler in (("ddpm", dd.DDPM(30)), ("ddim", dd.DDIM(5, 0.5))):
        expected = sample_final(tiny, dd.noise(tiny, [3]), sampler, [3])
        assert torch.equal(results[name].output, expected)
        assert results[name].network_call_count == sampler.steps and results[name].seconds > 0
    assert pickle.loads(pickle.dumps(results))["ddim"].frames[0].t == 999


def test_changing_ddim_settings_reuses_cached_ddpm_result(tiny):
    job_queue, model = JobQueue(), PinnedRecordingModel(tiny)
    first = run_comparison(job_queue, model)
    second = run_comparison(job_queue, model, eta=0.3, ddim_steps=7, frames=4)
    assert len(model.timesteps) == 30 + 5 + 7
    assert second["ddpm"].is_cached and not second["ddim"].is_cached
    assert not first["ddpm"].is_cached
    assert second["ddpm"].seconds == first["ddpm"].seconds


def test_noise_seed_affects_ddpm_but_not_ddim(tiny):
    first, second = (run_comparison(JobQueue(), tiny, noise_seed=seed) for seed in (1, 2))
    assert torch.equal(first["ddim"].output, second["ddim"].output)
    assert torch.equal(first["ddpm"].frames[0].x_t, second["ddpm"].frames[0].x_t)
    assert not torch.allclose(first["ddpm"].output, second["ddpm"].output, atol=0.1)


@pytest.mark.parametrize("step_count", [200, 1000])
def test_frame_count_is_bounded(step_count):
    results = run_comparison(JobQueue(), TOY_MODEL, ddpm_steps=step_count)
    assert len(results["ddpm"].frames) == 101


def test_identical_concurrent_requests_run_job_once():
    job_queue, log, outputs = JobQueue(), [], []

    def request_job():
        outputs.append(run_job(job_queue, SlowJob("a", 100, log)).output)

    threads = [threading.Thread(target=request_job) for _ in range(30)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(log) == 100 and len(outputs) == 30


def test_short_job_preempts_long_jobs_that_report_queue_positions():
    job_queue, log = JobQueue(), []
    first, second = (
        job_queue.stream_updates(TOY_MODEL, {"a": SlowJob(name, 10**6, log)}) for name in "AB"
    )
    with closing(first), closing(second):
        assert [next(first).queue_position, next(second).queue_position] == [0, 1]
        assert run_job(job_queue, SlowJob("short", 50, log)).network_call_count == 50
    assert "B" not in log and "A" not in log[log.index("short") :][:50]


def test_long_job_is_not_starved_by_short_jobs(monkeypatch):
    monkeypatch.setattr("ddim_demo.serving.job_request.DEADLINE_WORK_FACTOR", 1)
    job_queue, log = JobQueue(), []
    with closing(job_queue.stream_updates(TOY_MODEL, {"a": SlowJob("long", 1000, log)})) as updates:
        next(updates)
        for index in range(5):
            run_job(job_queue, SlowJob(f"short {index}", 300, log))
    assert log[: log.index("short 4")].count("long") == 1000


def test_first_two_jobs_of_request_are_interleaved():
    log = []
    JobQueue().run_jobs(TOY_MODEL, {name: SlowJob(name, 200, log) for name in ("ddim", "ddpm")})
    assert {"ddim", "ddpm"} == set(log[:100]) == set(log[-200:])


def test_competing_requests_get_short_job_and_first_frames_before_long_jobs_continue(monkeypatch):
    monkeypatch.setattr("ddim_demo.serving.job_queue.TIME_SLICE_SECONDS", 0)
    job_queue = JobQueue()
    blocker = job_queue.stream_updates(TOY_MODEL, {"a": SlowJob("blocker", 10**6, [])})
    jobs = make_comparison_jobs(TOY_MODEL, ddpm_steps=1000, ddim_steps=50)
    with closing(blocker):
        next(blocker)
        ddim, ddpm = (job_queue.get_running_job(TOY_MODEL, job) for job in jobs.values())
        ddpm_frame_counts, run_time_slice = [], ddim.run_time_slice

        def record_slice(seconds):
            run_time_slice(seconds)
            ddpm_frame_counts.append(len(ddpm.trajectory.frames))

        monkeypatch.setattr(ddim, "run_time_slice", record_slice)
        job_queue.run_jobs(TOY_MODEL, jobs)
    assert ddpm_frame_counts[-1] in (1, 2)


def test_requests_with_equal_deadlines_run_in_arrival_order():
    job_queue, log = JobQueue(), []
    with job_queue._lock:  # No time slice completes, so both arrive at the same virtual time.
        requests = [
            job_queue._add_request(TOY_MODEL, {"a": SlowJob(name, 100, log)}) for name in "AB"
        ]
    assert all(request.done_event.wait(60) for request in requests)
    assert log == ["A"] * 100 + ["B"] * 100


def test_canceled_job_pauses_and_resumes_on_next_request():
    job_queue, log = JobQueue(), []
    job = SlowJob("a", 1500, log)
    updates = job_queue.stream_updates(TOY_MODEL, {"a": job}, is_active=lambda: not log)
    assert not any(update.is_finished for update in updates)
    wait_until_idle(job_queue)
    assert 0 < len(log) < 1500
    assert run_job(job_queue, job).network_call_count == len(log) == 1500


def test_full_cache_evicts_oldest_result(tiny):
    job_queue = JobQueue(cache_bytes=1_000_000)  # The size of about three comparisons.
    for seed in range(6):
        run_comparison(job_queue, tiny, seed=seed)
    wait_until_idle(job_queue)
    assert run_comparison(job_queue, tiny, seed=5)["ddpm"].is_cached
    assert not run_comparison(job_queue, tiny, seed=0)["ddpm"].is_cached


def test_job_error_is_raised_to_caller_and_not_cached(tiny):
    class FailOnceModel(PinnedRecordingModel):
        def __call__(self, x, t):
            self.timesteps.append(t)
            return self.model(x, t) if len(self.timesteps) > 1 else 1 / 0

    job_queue, model = JobQueue(), FailOnceModel(tiny)
    with pytest.raises(ZeroDivisionError):
        run_comparison(job_queue, model)
    assert run_comparison(job_queue, model)["ddim"].network_call_count == 5


def test_warmup_loads_results_from_disk_unless_corrupt(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    expected = run_comparison(JobQueue(), tiny)["ddpm"].output

    def count_launch_calls():
        job_queue, model = JobQueue(), PinnedRecordingModel(tiny)
        precompute_jobs(job_queue, model, make_comparison_jobs(tiny))
        assert torch.equal(run_comparison(job_queue, model)["ddpm"].output, expected)
        return len(model.timesteps)

    assert [count_launch_calls(), count_launch_calls()] == [35, 0]
    (entry_path,) = tmp_path.glob("*/*/*")
    with entry_path.open("r+b") as file:
        file.seek(entry_path.stat().st_size // 2)
        file.write(bytes(4096))
    assert count_launch_calls() == 35


def test_warmup_preserves_measured_time_of_each_job(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = PinnedRecordingModel(tiny)
    # On this fake clock, a call at timestep t takes t seconds, so that the time cannot be derived
    # from the call count.
    clock = SimpleNamespace(perf_counter=lambda: sum(model.timesteps))
    monkeypatch.setattr("ddim_demo.serving.job_execution.time", clock)
    for _ in ("computed", "read from disk"):
        job_queue = JobQueue()
        precompute_jobs(job_queue, model, make_comparison_jobs(tiny))
        results = run_comparison(job_queue, model)
        assert results["ddpm"].seconds == sum(tiny.schedule.levels(30, "trailing"))
        assert results["ddim"].seconds == 999 + 799 + 599 + 399 + 199


def test_disk_cache_evicts_least_recently_used_but_never_newest_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache = DiskCache("test", megabytes=1)
    for key in "abc":
        cache.write(key, bytes(400_000))
        time.sleep(0.02)  # Longer than the resolution of file timestamps.
        cache.read("a")
    assert [key for key in "abc" if cache.read(key)] == ["a", "c"]
    time.sleep(0.02)
    cache.write("d", bytes(2_000_000))
    assert [key for key in "abcd" if cache.read(key)] == ["d"]


def test_idle_queue_frees_results_after_ttl(tiny, monkeypatch):
    monkeypatch.setattr("ddim_demo.serving.job_queue.CACHE_TTL_SECONDS", 2)
    job_queue = JobQueue()
    output_reference = weakref.ref(run_comparison(job_queue, tiny)["ddim"].output)
    gc.collect()
    assert output_reference() is not None
    wait_until(lambda: output_reference() is None)


def test_network_call_count_is_measured_not_estimated(tiny):
    @dataclass(frozen=True)
    class VariableCallSampler(dd.DDIM):
        def step(self, step_input, draw_noise, previous):
            if step_input.t > 600:
                step_input.model(step_input.x_t, step_input.t)
            return super().step(step_input, draw_noise)

    job = SampleJob(NoiseJob(0), VariableCallSampler(10))
    assert run_job(JobQueue(), job, tiny).network_call_count == 14


def test_model_cache_accepts_only_public_names_of_configured_models(tiny_directory):
    models = ModelCache([str(tiny_directory)], lambda source, _: dd.load(source, "cpu", "float32"))
    assert models.names == [models.fetch_model("tiny").result().name] == ["tiny"]
    for name in (str(tiny_directory), "cartoon-64", "google/ddpm-cifar10-32"):
        with pytest.raises(ValueError, match="must be one of tiny"):
            models.fetch_model(name)


def test_requests_for_same_job_share_queue_position():
    job_queue, log = JobQueue(), []
    streams = [
        job_queue.stream_updates(TOY_MODEL, {"a": SlowJob(name, 10**6, log)}) for name in "AAAB"
    ]
    queue_positions = [next(stream).queue_position for stream in streams]
    for stream in streams:
        stream.close()
    assert queue_positions == [0, 0, 0, 1]


def test_store_result_finishes_running_job():
    job_queue, job = JobQueue(), SlowJob("a", 10**6, [])
    updates = job_queue.stream_updates(TOY_MODEL, {"a": job})
    next(updates)
    trajectory = Trajectory(output=torch.ones(1), network_call_count=10**6, seconds=1.5)
    job_queue.store_result(TOY_MODEL, job, trajectory)
    assert [*updates][-1].results["a"].seconds == 1.5


def test_sequential_jobs_reuse_one_worker_thread():
    class ThreadLog(list):
        def append(self, _):
            super().append(threading.current_thread())

    job_queue, threads = JobQueue(), ThreadLog()
    for name in "abc":
        run_job(job_queue, SlowJob(name, 1, threads))
        wait_until_idle(job_queue)
    assert len(threads) == 3 and len(set(threads)) == 1


@pytest.mark.slow
def test_interpreter_exit_does_not_wait_for_running_job():
    program = (
        "from tests.unit.serving.test_job_queue import TOY_MODEL, JobQueue, SlowJob\n"
        "updates = JobQueue().stream_updates(TOY_MODEL, {'a': SlowJob('a', 10**9, [])})\n"
        "next(updates)"
    )
    assert run_python(program).returncode == 0


def test_system_exit_in_job_does_not_block_later_jobs():
    class ExitingLog(list):
        def append(self, _):
            raise SystemExit

    job_queue = JobQueue()
    with pytest.raises(SystemExit):
        run_job(job_queue, SlowJob("a", 1, ExitingLog()))
    assert run_job(job_queue, SlowJob("b", 1, [])).network_call_count == 1
