"""A smoke test for hosts' Python and library versions: import, one figure, the page served.

It imports only pytest and requirements.txt, and nothing from tests/ or benchmarks/:

    python -m pytest --noconftest -n0 tests/integration/test_smoke.py
"""

import importlib
import io
import json
import pkgutil
from contextlib import closing

import httpx
import numpy as np
import pytest
from gradio_client.utils import apply_diff
from PIL import Image

import ddim_demo as dd

# The first would run the command, and the second needs ZeroGPU's `spaces` package.
UNIMPORTABLE_MODULES = ("ddim_demo.__main__", "ddim_demo.serving.zerogpu")
SETTINGS = {"seed": 3, "ddpm_steps": 4, "ddim_steps": 2, "frames": 2}


@pytest.fixture(scope="module")
def model():
    return dd.load(device="cpu", precision="float32")


def test_every_module_imports_and_the_command_line_builds(capsys):
    for module in pkgutil.walk_packages(dd.__path__, "ddim_demo."):
        if module.name not in UNIMPORTABLE_MODULES:
            importlib.import_module(module.name)
    with pytest.raises(SystemExit) as exit_info:
        importlib.import_module("ddim_demo.cli").app(["--help"])
    assert exit_info.value.code == 0
    assert "--port" in capsys.readouterr().out


def test_figure_contains_record_and_sampler_output(model, tmp_path):
    figure = dd.figure("compare", model, progress=False, **SETTINGS)
    figure.save(tmp_path / "compare.png")
    with Image.open(tmp_path / "compare.png") as image:
        record = json.loads(image.text["ddim-demo"])
    assert record["model_identity"] == "ba21272084392560"
    assert record["settings"].items() >= SETTINGS.items()
    expected = dd.final(dd.sample(model, dd.noise(model, [3]), dd.DDIM(2)))
    np.testing.assert_allclose(figure.results["ddim"].output, expected, atol=1e-4)


def run_tab(client, command, request):
    """Send `request` through Gradio's queue as the page does, and return the last message."""
    events = client.get("/config").json()["dependencies"]
    (event_index,) = (event["id"] for event in events if event["api_name"] == command)
    session = {"session_hash": command}
    body = {"data": [request], "fn_index": event_index, **session}
    client.post("/gradio_api/queue/join", json=body).raise_for_status()
    message = None
    with client.stream("GET", "/gradio_api/queue/data", params=session) as stream:
        for line in filter(None, stream.iter_lines()):
            event = json.loads(line.removeprefix("data:"))
            if event["msg"] == "process_generating":
                (update,) = event["output"]["data"]
                message = update if message is None else apply_diff(message, update)
            elif event["msg"] == "process_completed":
                break
    return message


def test_page_is_served_on_loopback_and_runs_tabs(model):
    Image.new("RGB", (8, 8), "red").save(png_file := io.BytesIO(), "PNG")
    with (
        closing(dd.launch(model, block=False)) as page,
        httpx.Client(base_url=page.url, timeout=120, trust_env=False) as client,
    ):
        assert page.url.startswith("http://127.0.0.1:") and page.share_url is None
        assert "DDPM and DDIM" in client.get("/").text
        upload_name = client.post("/upload", content=png_file.getvalue()).json()["upload_id"]
        for command, settings in (("compare", SETTINGS), ("step", {"picture": upload_name})):
            message = run_tab(client, command, {"model": model.name, "settings": settings})
            assert message["state"] == "done", message["status"]
