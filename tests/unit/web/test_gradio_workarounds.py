"""The server-side Gradio behavior on which `gradio_workarounds.py` depends."""

import inspect
import re
from contextlib import closing
from pathlib import Path

import gradio as gr
import httpx
import pytest
from gradio import queueing
from gradio.state_holder import SessionState

import ddim_demo as dd
from benchmarks.client import PageClient
from ddim_demo import web
from ddim_demo.figures import viewer
from ddim_demo.web import gradio_workarounds
from ddim_demo.web import server as web_server
from ddim_demo.web.static import read_static_asset
from tests.support.css import parse_selectors

VIEWER_DIRECTORY = Path(viewer.__file__).parent
WEB_DIRECTORY = Path(web.__file__).parent
PRIVATE_ACCESS = re.compile(r"(?<!\bself)\._[a-zA-Z]\w*|\b(?:get|set)attr\([^)]*[\"']_[a-zA-Z]")


def test_app_style_sheets_select_only_app_classes():
    source = " ".join(
        path.read_text()
        for path in (*WEB_DIRECTORY.rglob("*"), *VIEWER_DIRECTORY.iterdir())
        if path.suffix in (".py", ".js", ".html")
    )
    source_tokens = set(re.findall(r"[\w-]+", source))
    for css in (read_static_asset("page.css"), viewer.read_viewer_asset("viewer.css")):
        class_names = set(re.findall(r"\.([a-z][\w-]*)", " ".join(parse_selectors(css))))
        assert len(class_names) > 10
        assert not {name for name in class_names if name.removeprefix("is-") not in source_tokens}
        assert "data-command" not in css


def test_only_workarounds_module_accesses_private_attributes():
    paths = [
        path for path in WEB_DIRECTORY.rglob("*.py") if PRIVATE_ACCESS.search(path.read_text())
    ]
    assert paths == [WEB_DIRECTORY / "gradio_workarounds.py"]


def test_queue_polling_interval_is_configurable():
    blocks = gr.Blocks().queue()
    default_interval = blocks._queue.sleep_when_free
    gradio_workarounds.reduce_queue_polling(blocks)
    assert blocks._queue.sleep_when_free > default_interval
    assert "sleep(self.sleep_when_free)" in inspect.getsource(queueing.Queue)


def test_gradio_error_message_is_extracted_without_quotes():
    error = gr.Error("Quota exceeded.")
    assert isinstance(error, ValueError) and str(error) == "'Quota exceeded.'"
    assert gradio_workarounds.get_gradio_error_message(error) == "Quota exceeded."


def test_gradio_upload_route_rejects_files(server):
    files = {"files": ("a.png", b"an image")}
    response = httpx.post(f"{server.url}/gradio_api/upload", files=files, trust_env=False)
    assert response.status_code == 413


@pytest.fixture
def launched_blocks(tiny, monkeypatch):
    """Yield the `gr.Blocks` that `dd.launch` serves."""
    serve, launched = web_server.serve, []

    def record_blocks(*args, **kwargs):
        launched.append(serve(*args, **kwargs))
        return launched[-1]

    monkeypatch.setattr(web_server, "serve", record_blocks)
    with closing(dd.launch(tiny, block=False)):
        yield launched[0]


def test_session_does_not_retain_results_of_first_request(launched_blocks):
    client = PageClient(launched_blocks.local_url)
    asset_keys = client.run_tab("compare", "tiny", ddpm_steps=2, ddim_steps=2)["asset_keys"]
    (session,) = launched_blocks.state_holder.session_data.values()
    assert asset_keys and asset_keys not in str(session.config_values)
    assert launched_blocks.state_holder.capacity <= 100


def test_sessions_of_other_gradio_apps_retain_values(launched_blocks):
    PageClient(launched_blocks.local_url).run_tab("compare", "tiny", ddpm_steps=2, ddim_steps=2)
    with gr.Blocks() as other_blocks:
        output = gr.HTML(elem_classes=gradio_workarounds.SCRIPT_OUTPUT_CLASS)
    session = SessionState(other_blocks)
    session._update_value_in_config(output._id, "retained value")
    assert "retained value" in str(session.config_values)
