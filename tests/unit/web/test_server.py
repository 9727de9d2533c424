"""The HTTP server: network access, request validation, cancellation, uploads and exports."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import ddim_demo as dd
from benchmarks.client import PageClient
from benchmarks.common import run_server
from ddim_demo.figures.export import Figure
from ddim_demo.web.handlers import MAX_CONCURRENT_GIF_EXPORTS, Handlers
from tests.support.helpers import make_audited_environment, wait_until
from tests.support.images import UPRIGHT_IMAGE


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def server(work_directory, tiny_directory):
    environment = make_audited_environment(work_directory) | {
        "CI": "",
        "DDIM_DEMO_MODELS": f"{tiny_directory} cartoon-64",
        "DDIM_DEMO_MAX_CALLS": "5000",
    }
    with run_server("--device=cpu", **environment) as server:
        yield server


def test_server_binds_to_loopback_and_opens_no_external_connection(server, work_directory):
    assert PageClient(server.url).run_tab("compare", "tiny")["state"] == "done"
    audit_lines = (work_directory / "connections.log").read_text().splitlines()
    assert "socket.bind 127.0.0.1" in audit_lines
    targets = {line.split()[1] for line in audit_lines}
    assert targets <= {"127.0.0.1", "localhost", "::1", "openvino"}


def test_server_validates_requests_that_bypass_widgets(server, tiny_directory, work_directory):
    client = PageClient(server.url)
    UPRIGHT_IMAGE.save(work_directory / "private.png")
    for tab, settings, expected_message in [
        ("compare", {"frames": 10_000}, "in [2, 16], got 10000"),
        ("compare", {"model": str(tiny_directory)}, "must be one of tiny, cartoon-64"),
        ("compare", {"model": ["tiny"]}, "must be an object with a string model"),
        ("interpolate", {"steps": 1000}, "allows 5000"),
        ("invert", {"picture": f"upload:{work_directory / 'private.png'}"}, "Upload it again"),
        ("invert", {"picture": "data:image/png;base64,AAAA"}, "not an image"),
    ]:
        assert expected_message in client.run_tab(tab, **settings)["status"]


def test_run_is_cancelled_when_client_disconnects(server):
    request = {"model": "cartoon-64", "settings": {"steps": 800, "frames": 3}}
    messages = PageClient(server.url).stream_messages("interpolate", request)
    next(message for message in messages if message.get("progress_fraction"))
    messages.close()
    assert any(server.process.cpu_percent(0.5) < 25 for _ in range(100))
    # A run that had finished instead would now be served from the cache.
    assert next(PageClient(server.url).stream_messages("interpolate", request))["state"] == "busy"


@pytest.mark.slow
def test_upload_leaves_no_file_after_server_is_killed(tiny_directory, tmp_path):
    temp_directory, image_path = tmp_path / "temp", tmp_path / "image.png"
    temp_directory.mkdir()
    UPRIGHT_IMAGE.save(image_path)
    flags = [f"--model={tiny_directory}", "--precision=float32"]
    with run_server(*flags, TMPDIR=str(temp_directory)) as server:
        client = PageClient(server.url)
        upload_id = client.upload(image_path)
        assert client.run_tab("step", "tiny", picture=upload_id)["state"] == "done"
    # `run_server` kills the process, so no cleanup code has run.
    contents = [path.read_bytes() for path in temp_directory.rglob("*") if path.is_file()]
    assert not any(image_path.read_bytes() in content for content in contents)


@pytest.mark.slow
def test_pending_exports_of_one_client_do_not_block_another_client(tiny, monkeypatch):
    pending_count = 2 * MAX_CONCURRENT_GIF_EXPORTS
    received_payloads, blocked_figures, release_event = [], [], threading.Event()
    export_figure = Handlers.export_figure

    def record_export(handlers, tab_class, payload, http_request):
        received_payloads.append(payload)
        return export_figure(handlers, tab_class, payload, http_request)

    def render_fake_gif(figure, _format):
        if figure.record.look.title == "blocked":
            blocked_figures.append(figure)
            release_event.wait()
        return b"GIF"

    def export_gifs(url, title, count):
        request = {
            "model": "tiny",
            "format": "gif",
            "settings": {"ddpm_steps": 1, "ddim_steps": 1},
            "export_options": {"title": title},
        }
        responses = PageClient(url).request_exports("compare", [request] * count)
        return [response["content"] for response in responses]

    monkeypatch.setattr(Handlers, "export_figure", record_export)
    monkeypatch.setattr(Figure, "to_bytes", render_fake_gif)
    with closing(dd.launch(tiny, block=False)) as page, ThreadPoolExecutor(2) as executor:
        try:
            pending_exports = executor.submit(export_gifs, page.url, "blocked", pending_count)
            wait_until(lambda: blocked_figures and len(received_payloads) == pending_count)
            time.sleep(0.5)  # Lets any export that is not serialized reach `to_bytes`.
            assert len(executor.submit(export_gifs, page.url, "other", 1).result(timeout=30)) == 1
            assert len(blocked_figures) == 1
        finally:
            release_event.set()
        assert len(pending_exports.result()) == pending_count
