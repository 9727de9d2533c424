"""Server startup: the listening address, tunnels, proxy variables and unusable models."""

import base64
import io
import json
import os
import shutil
import socket
from contextlib import closing
from urllib.parse import urlsplit

import gradio as gr
import httpx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ddim_demo as dd
from benchmarks.client import PageClient
from ddim_demo.serving.address import format_url_host
from ddim_demo.serving.context import ServerContext
from ddim_demo.serving.model_cache import assign_unique_names
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.proxy_environment import prepare_proxies
from tests.support.fake_servers import BrokenProxy, serve_on_loopback
from tests.support.helpers import run_command, run_python, save_random_checkpoint

TUNNEL_URL = "https://tunnel.invalid"
EXPENSIVE_REQUEST = {"model": "tiny", "settings": {"steps": 1000, "frames": 4}}


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch):
    """Replace `os.environ` with a copy that has no proxy or Gradio variables."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy") and not name.startswith("GRADIO_")
    }
    monkeypatch.setattr(os, "environ", environment)


@pytest.fixture(autouse=True)
def tunnel_ports(monkeypatch):
    """Replace Gradio's tunnel with a recorder of the ports that it would publish."""
    ports = []

    def record_tunnel(local_port, **_):
        ports.append(local_port)
        return TUNNEL_URL

    monkeypatch.setattr("gradio.networking.setup_tunnel", record_tunnel)
    return ports


@pytest.fixture
def run_server(monkeypatch, tiny_directory):
    """Return a function that runs the serve command in this process, and returns its `Blocks`."""
    started_blocks = []
    monkeypatch.setattr(gr.Blocks, "block_thread", lambda blocks: started_blocks.append(blocks))
    monkeypatch.setattr(ServerContext, "start_warmup", lambda *_: None)

    def run_server(*flags, models=(tiny_directory,)):
        model_flags = [f"--model={model}" for model in models]
        run_command(*model_flags, "--device=cpu", "--precision=float32", *flags)
        return started_blocks[-1]

    yield run_server
    for blocks in started_blocks:
        blocks.close(verbose=False)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get_first_message(url, headers=None):
    with closing(
        PageClient(url, headers).stream_messages("interpolate", EXPENSIVE_REQUEST)
    ) as messages:
        return next(messages)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["Kaggle", "Colab", "SageMaker", "GRADIO_SHARE"])
def test_no_platform_opens_tunnel_by_default(platform, run_server, tunnel_ports, monkeypatch):
    if platform == "Kaggle":
        os.environ["KAGGLE_KERNEL_RUN_TYPE"] = "Interactive"
    elif platform == "GRADIO_SHARE":
        os.environ["GRADIO_SHARE"] = "True"
    else:
        detector_name = "colab_check" if platform == "Colab" else "is_hosted_notebook"
        monkeypatch.setattr(gr.utils, detector_name, lambda: True)
    assert run_server().share_url is None
    assert tunnel_ports == []


@pytest.mark.slow
def test_share_opens_tunnel_and_limits_loopback_clients(run_server, tunnel_ports):
    blocks = run_server("--share")
    assert tunnel_ports == [blocks.server_port]
    assert "allows 6000" in get_first_message(blocks.local_url)["status"]


@pytest.mark.slow
@pytest.mark.parametrize("share", [False, True])
def test_launch_opens_tunnel_only_with_share(share, tiny, tunnel_ports):
    os.environ["KAGGLE_KERNEL_RUN_TYPE"] = "Interactive"
    os.environ.pop("HF_HUB_DISABLE_TELEMETRY", None)
    environment = dict(os.environ)
    with closing(dd.launch(tiny, block=False, **{"share": True} if share else {})) as page:
        assert page.share_url == (TUNNEL_URL if share else None)
        assert tunnel_ports == ([urlsplit(page.url).port] if share else [])
        assert get_first_message(page.url)["state"] == ("error" if share else "busy")
    assert os.environ == environment


def test_launch_rejects_non_boolean_share(tiny):
    with pytest.raises(UserError, match="share must be true or false, got 'no'"):
        dd.launch(tiny, block=False, share="no")


@pytest.mark.slow
def test_proxied_client_without_forwarded_for_header_is_limited(run_server):
    url = run_server().local_url
    assert get_first_message(url, {"Origin": url.rstrip("/"), "Referer": url})["state"] == "busy"
    for headers in (
        {"Origin": "https://course.example"},
        {"Referer": "https://course.example/ddim/"},
        {"X-Forwarded-Proto": "https"},
        {"Via": "1.1 proxy"},
    ):
        assert "allows 6000" in get_first_message(url, headers)["status"], headers


@pytest.mark.slow
def test_max_calls_limits_runs_and_exports_of_loopback_clients(run_server):
    url = run_server("--max-calls=100").local_url
    assert "allows 100" in get_first_message(url)["status"]
    (response,) = PageClient(url).request_exports(
        "interpolate", [EXPENSIVE_REQUEST | {"format": "npz"}]
    )
    assert "allows 100" in response["error"]


@pytest.mark.slow
def test_host_and_port_flags_override_gradio_environment_variables(run_server):
    port = find_free_port()
    os.environ |= {"GRADIO_SERVER_NAME": "127.0.0.1", "GRADIO_SERVER_PORT": str(port + 1)}
    url = run_server("--host=localhost", f"--port={port}").local_url
    assert url == f"http://localhost:{port}/"
    assert PageClient(url).run_tab("compare", "tiny", ddpm_steps=2, ddim_steps=2)["state"] == "done"


def test_occupied_port_error_names_flag(run_server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(UserError, match=f"--port {port} is in use"):
            run_server(f"--port={port}")


def test_invalid_host_error_names_flag(run_server):
    # An empty label fails IDNA encoding, so no DNS query is sent.
    with pytest.raises(UserError, match=r"--host '127\.\.1' is not an address of this machine"):
        run_server("--host=127..1")


def test_ipv6_host_is_bracketed_in_urls():
    hosts = ["::1", "[::1]", "0.0.0.0", "localhost"]
    assert list(map(format_url_host, hosts)) == ["[::1]", "[::1]", "0.0.0.0", "localhost"]


@pytest.mark.slow
@pytest.mark.parametrize("no_proxy", ["localhost,127.0.0.1,[::1]", "::1/128"])
def test_server_starts_with_ipv6_entries_in_no_proxy(no_proxy, run_server):
    with serve_on_loopback(BrokenProxy) as proxy:
        os.environ |= {"http_proxy": proxy.url, "no_proxy": no_proxy}
        assert httpx.get(run_server().local_url).status_code == 200
    assert proxy.requested_paths == []


@pytest.mark.parametrize(
    ("no_proxy", "expected"),
    [
        ("localhost,127.0.0.1,[::1]", "localhost,127.0.0.1,::1"),
        ("[::1], ::1/128 .example.com", "::1,.example.com,localhost,127.0.0.1"),
        ("10.0.0.0/8,fd00::/8,fe80::1%eth0", "10.0.0.0/8,fe80::1,localhost,127.0.0.1"),
        ("hub.example:8080,,", "hub.example:8080,localhost,127.0.0.1"),
        ("*", "*"),
    ],
)
@pytest.mark.parametrize("proxies", [{}, {"https_proxy": "http://127.0.0.1:1"}])
def test_no_proxy_retains_entries_that_httpx_supports(no_proxy, expected, proxies):
    os.environ |= proxies | {"NO_PROXY": no_proxy}
    prepare_proxies()
    assert os.environ["no_proxy"] == expected


NO_PROXY_ENTRIES = st.one_of(
    st.ip_addresses().map(str),
    st.ip_addresses(v=6).map("[{}]".format),
    st.builds("{}/{}".format, st.ip_addresses(), st.sampled_from([0, 8, 32, 64, 128])),
    st.sampled_from(["*", ".example.com", "*.example.com", "<local>", "例子.example", "[::1]:80"]),
    st.text("ab1.:-[]/%* "),
)


@given(st.lists(NO_PROXY_ENTRIES, max_size=5), st.sampled_from([",", ", ", " "]))
def test_httpx_parses_any_no_proxy_list(entries, separator):
    os.environ |= {"http_proxy": "http://127.0.0.1:1", "no_proxy": separator.join(entries)}
    prepare_proxies()
    with httpx.Client(verify=False) as client:  # It parses the list, and sends nothing.
        assert client._transport_for_url(httpx.URL("http://127.0.0.1:7860")) is client._transport


@pytest.fixture
def corrupt_directory(tiny_directory, tmp_path):
    directory = shutil.copytree(tiny_directory, tmp_path / "corrupt")
    (directory / "unet/diffusion_pytorch_model.safetensors").write_bytes(b"truncated")
    return directory


@pytest.mark.slow
def test_command_exits_with_load_error_if_only_model_is_unusable(tmp_path):
    (tmp_path / "weights.pth").write_bytes(b"weights")
    program = "from ddim_demo.__main__ import main; main()"
    process = run_python(program, "--model", tmp_path / "weights.pth", "--device=cpu")
    assert process.returncode == 1
    assert process.stderr.startswith("Error: ") and "weights.pth" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.slow
def test_server_stops_if_every_model_is_unusable(run_server, corrupt_directory, tmp_path, caplog):
    (tmp_path / "empty").mkdir()
    port = find_free_port()
    with pytest.raises(UserError, match="not a diffusers checkpoint"):
        run_server(f"--port={port}", models=[corrupt_directory, tmp_path / "empty"])
    assert "Failed to prepare the model 'corrupt'" in caplog.text
    with socket.socket() as client:
        assert client.connect_ex(("127.0.0.1", port)) != 0


def test_startup_succeeds_if_any_model_is_usable(corrupt_directory, tiny_directory):
    context = ServerContext([str(corrupt_directory), str(tiny_directory)], "cpu", "float32")
    context.wait_for_usable_model()
    assert context.models.get_if_loaded("tiny").name == "tiny"


def test_startup_check_does_not_download_non_default_hub_model(corrupt_directory, monkeypatch):
    requested_ids = []
    monkeypatch.setattr(
        "ddim_demo.models.checkpoint.resolve.fetch_hub_checkpoint",
        lambda hub_id, *_: requested_ids.append(hub_id),
    )
    ServerContext([str(corrupt_directory), "some/model"], "cpu", "float32").wait_for_usable_model()
    assert requested_ids == []


def export_arrays(url, command, request):
    (response,) = PageClient(url).request_exports(command, [request | {"format": "npz"}])
    assert "error" not in response
    arrays = dict(np.load(io.BytesIO(base64.b64decode(response["content"]))))
    return arrays, json.loads(arrays["record"].item())


@pytest.mark.slow
def test_null_label_enables_guidance_for_first_model(run_server, tiny_directory, tmp_path):
    save_random_checkpoint(
        tmp_path / "digits", {"prediction_type": "v_prediction"}, num_class_embeds=3
    )
    url = run_server("--null-label=0", models=[tmp_path / "digits", tiny_directory]).local_url
    settings = {"seed": 1, "ddpm_steps": 2, "ddim_steps": 2}
    request = {"model": "digits", "label": "2", "scale": 4, "settings": settings}
    arrays, _ = export_arrays(url, "compare", request)
    model = dd.guided(dd.load(tmp_path / "digits", "cpu", "float32", null_label=0), 2, 4)
    expected = dd.final(dd.sample(model, dd.noise(model, [1]), dd.DDIM(2)))
    np.testing.assert_allclose(arrays["ddim_end"], expected, atol=1e-4)


@pytest.mark.slow
def test_models_with_equal_names_get_separate_records_and_reference_images(tmp_path):
    save_random_checkpoint(tmp_path / "A/model", {"prediction_type": "v_prediction"})
    save_random_checkpoint(tmp_path / "B/model", {"prediction_type": "sample"})
    models = [dd.load(tmp_path / name / "model", "cpu", "float32") for name in "AB"]
    (tmp_path / "data").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(12, 16, 16, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"data/{index}.png")

    with closing(dd.launch(models, data=tmp_path / "data", block=False)) as page:
        records = [
            export_arrays(page.url, "quality", {"model": name, "settings": {"calls": 1}})[1]
            for name in ("model", "model (2)")
        ]
    assert [record["model"] for record in records] == ["model", "model (2)"]
    assert [record["model_identity"] for record in records] == [
        model.provenance.identity for model in models
    ]
    assert [len(record["settings"]["real"]) for record in records] == [12, 0]


def test_numbered_name_does_not_collide_with_existing_name():
    names = ["net", "net (3)", "net"]
    models = [dd.wrap(lambda x, t: x, dd.Schedule.linear(), (1, 8, 8), name=name) for name in names]
    assert assign_unique_names(models) == dict(zip([*names[:2], "net (4)"], models, strict=True))
