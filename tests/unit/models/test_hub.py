"""Checkpoint downloads from a fake Hub server on loopback."""

import re
import shutil
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter
from playwright.sync_api import expect

import ddim_demo as dd
from benchmarks.common import run_server
from ddim_demo.models.checkpoint.hub import disable_hub_telemetry
from tests.support.browser import (
    QUICK_QUERY,
    get_number_input,
    get_viewer,
    open_page,
    select_option,
)
from tests.support.fake_servers import FakeHub, serve_on_loopback
from tests.support.helpers import run_python, save_random_checkpoint

WEIGHT_FILE = "unet/diffusion_pytorch_model.safetensors"


def make_hub_environment(hub, **variables):
    # An inherited timeout can be too large for httpcore2, which then fails to connect.
    return {"HF_ENDPOINT": hub.url, "HF_HUB_ETAG_TIMEOUT": "60", **variables}


@pytest.fixture
def hub(tmp_path):
    save_random_checkpoint(tmp_path / "repo", {"num_train_timesteps": 4000, "beta_end": 0.005})
    with serve_on_loopback(FakeHub, directory=tmp_path / "repo", released=threading.Event()) as hub:
        hub.environment = make_hub_environment(hub, HF_HUB_CACHE=str(tmp_path / "downloads"))
        yield hub
        hub.released.set()


@pytest.fixture
def server(hub, tmp_path):
    save_random_checkpoint(tmp_path / "short", {"num_train_timesteps": 200, "beta_end": 0.1})
    models = f"cartoon-64 some/model {tmp_path / 'short'}"
    with run_server(
        "--precision=float32", DDIM_DEMO_MODELS=models, **hub.environment
    ) as running_server:
        yield running_server


LOAD_PROGRAM = """
import sys, ddim_demo as dd
for name in sys.argv[1:]:
    try:
        model = dd.load(name, "cpu", "float32")
        print(model.name, model.provenance.identity)
    except ValueError as error:
        print(error)
"""


def test_download_fetches_two_configs_and_weights_once(hub):
    hub.released.set()
    urls = ["https://huggingface.co/some/model", "hf.co/some/model/tree/main/unet?x=1"]
    process = run_python(LOAD_PROGRAM, "some/model", *urls, **hub.environment)
    identity = dd.load(hub.directory, "cpu", "float32").provenance.identity
    assert process.stdout.splitlines() == [f"some/model {identity}"] * 3, process.stderr
    assert hub.requested_paths == [
        "unet/config.json",
        "scheduler/scheduler_config.json",
        WEIGHT_FILE,
    ]


@pytest.mark.slow
def test_download_sends_no_telemetry_and_restores_setting(tiny_directory, tmp_path):
    program = """
import os, ddim_demo as dd
dd.load("some/model", "cpu", "float32")
from huggingface_hub import constants
print(constants.HF_HUB_DISABLE_TELEMETRY, os.environ["HF_HUB_DISABLE_TELEMETRY"])
"""
    user_agents, released = [], threading.Event()
    released.set()

    class RecordingHub(FakeHub):
        def send_reply(self, *args, **kwargs):
            user_agents.append(self.headers["User-Agent"])
            super().send_reply(*args, **kwargs)

    opt_outs = ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK")
    with serve_on_loopback(RecordingHub, directory=tiny_directory, released=released) as hub:
        environment = make_hub_environment(hub, HF_HOME=str(tmp_path))
        environment |= {"HF_HUB_CACHE": str(tmp_path / "hub")} | dict.fromkeys(opt_outs, "0")
        process = run_python(program, **environment)
    assert process.stdout.split() == ["False", "0"], process.stderr
    assert WEIGHT_FILE in hub.requested_paths
    assert [agent for agent in user_agents if re.search("torch/|agent/", agent)] == []


def test_overlapping_downloads_restore_telemetry_setting(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    with ExitStack() as first_download:
        first_download.enter_context(disable_hub_telemetry())
        with disable_hub_telemetry():
            first_download.close()
            assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY
    assert not huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY


@pytest.mark.slow
def test_shards_without_scheduler_download_only_with_overrides(hub):
    hub.released.set()
    unet = save_random_checkpoint(hub.directory)
    shutil.rmtree(hub.directory)
    unet.save_pretrained(hub.directory, max_shard_size="30KB")
    assert "--schedule" in run_python(LOAD_PROGRAM, "some/model", **hub.environment).stdout
    assert hub.requested_paths == ["config.json"]
    program = LOAD_PROGRAM.replace('"float32"', '"float32", schedule="linear", prediction="v"')
    process = run_python(program, "some/model", "some/model", **hub.environment)
    identity = dd.load(
        hub.directory, "cpu", "float32", schedule="linear", prediction="v"
    ).provenance.identity
    assert process.stdout.splitlines() == [f"some/model {identity}"] * 2, process.stderr
    assert sorted(hub.requested_paths) == sorted(file.name for file in hub.directory.iterdir())


@pytest.mark.slow
def test_gated_repository_and_non_main_branch_report_errors(hub):
    process = run_python(
        LOAD_PROGRAM, "gated/model", "https://huggingface.co/a/b/tree/ema", **hub.environment
    )
    gated_error, branch_error = process.stdout.splitlines()
    assert "Log in" in gated_error and "accept its terms" in gated_error
    assert "was not found" in branch_error


def test_xet_download_progress_is_monotonic(tiny_directory, monkeypatch):
    def report_fake_download(repo, name, tqdm_class):
        if tqdm_class:
            options = {"reconstruction_desc": name, "total": 100, "log_level": 0}
            with XetDownloadProgressReporter(tqdm_class=tqdm_class, **options) as reporter:
                for received, written in ((30, 0), (60, 10), (90, 20), (90, 100)):
                    report = SimpleNamespace(
                        total_transfer_bytes_completed=received,
                        total_bytes_completed=written,
                        total_bytes=100,
                        total_bytes_completion_rate=None,
                        total_transfer_bytes_completion_rate=None,
                    )
                    reporter.update_progress(report)
                    reporter.transfer_bar.refresh()
                    reporter.reconstruction_bar.refresh()
        return str(tiny_directory / name)

    repo_files = [path.relative_to(tiny_directory).as_posix() for path in tiny_directory.rglob("*")]
    fractions = []
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo: repo_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", report_fake_download)
    dd.load(
        "xet/model",
        "cpu",
        "float32",
        on_bytes=lambda completed, total: fractions.append(completed / total),
    )
    assert fractions == sorted(fractions) and {0.3, 0.6, 1} <= set(fractions)


def test_ranges_and_defaults_follow_last_selected_model_during_download(page, hub):
    view = open_page(page, QUICK_QUERY)
    select_option(page, "Model", "some/model")
    expect(view.locator(".status")).to_contain_text("Downloading some/model: 0 of")
    select_option(page, "Model", "short")
    expect(get_number_input(page, "DDIM steps")).to_have_attribute("max", "200")
    hub.released.set()
    page.wait_for_timeout(2000)
    expect(get_number_input(page, "DDIM steps")).to_have_attribute("max", "200", timeout=1000)
    # The value from the link is in range, so it is preserved.
    expect(get_number_input(page, "DDIM steps")).to_have_value("10")

    select_option(page, "Model", "some/model")
    expect(get_number_input(page, "DDIM steps")).to_have_attribute("max", "4000")
    page.get_by_role("tab", name="The maths").click()
    page.get_by_role("tab", name="One step").click()
    expect(get_viewer(page, "step")).to_contain_text("at t = 1600")  # The CLI default for T = 4000.
    # Wait for pending requests: navigating away can log errors when Gradio closes the session.
    expect(page.get_by_label("Example sample 4").last).to_have_css(
        "background-image", re.compile("data:")
    )
    assert "at t = 1600" in open_page(page, "?tab=step&model=some/model", "step").inner_text()
