"""Only a `UserError` reaches a client. Any other exception is logged."""

import importlib
import pickle
import sys
from types import SimpleNamespace

import pytest
from pydantic import TypeAdapter

import ddim_demo as dd
from ddim_demo.jobs.inputs import NoiseJob
from ddim_demo.jobs.sampling import SampleJob
from ddim_demo.serving.context import ServerContext
from ddim_demo.site.build import build_site
from ddim_demo.tabs import Compare, ForwardProcess, Invert
from ddim_demo.utils.errors import UserError
from ddim_demo.web.handlers import Handlers
from ddim_demo.web.links import Link
from ddim_demo.web.locale import LanguageResolver
from ddim_demo.web.uploads import UploadStore

INTERNAL_ERROR_SUFFIX = "See the server log for details."
PRIVATE_TEXT = "/home/owner/private"
HTTP_REQUEST = SimpleNamespace(
    session_hash="session",
    headers={"host": "127.0.0.1"},
    query_params={},
    client=SimpleNamespace(host="127.0.0.1"),
)
PAYLOAD = {"model": "mine", "format": "npz"}


def raise_value_error(*_):
    raise ValueError(PRIVATE_TEXT)


def raise_validation_error():
    TypeAdapter(int).validate_python(PRIVATE_TEXT)


def raise_user_error():
    raise UserError("steps must be even.")


def wrap_failing_network(raise_error):
    """Return a model whose network passes the trial call of `dd.wrap`, at t = 999, then fails."""

    def predict_noise(x, t):
        if t[0] < 999:
            raise_error()
        return x

    return dd.wrap(predict_noise, dd.Schedule.linear(), (3, 8, 8), device="cpu")


def create_handlers(raise_error):
    server_context = ServerContext([wrap_failing_network(raise_error)], "cpu")
    return Handlers(server_context, UploadStore(LanguageResolver()), LanguageResolver())


@pytest.mark.parametrize("raise_error", [raise_value_error, raise_validation_error])
def test_internal_error_is_logged_and_not_sent(raise_error, caplog):
    handlers = create_handlers(raise_error)
    *_, message = handlers.stream_run(Compare, PAYLOAD, HTTP_REQUEST)
    for text in (
        message["status"],
        handlers.export_figure(Compare, PAYLOAD, HTTP_REQUEST)["error"],
    ):
        assert text.endswith(INTERNAL_ERROR_SUFFIX) and PRIVATE_TEXT not in text
    assert handlers.render_thumbnails(Invert, PAYLOAD, HTTP_REQUEST) == {}
    assert [PRIVATE_TEXT in str(record.exc_info[1]) for record in caplog.records] == [True] * 3


def test_user_error_is_sent_and_not_logged(caplog):
    *_, message = create_handlers(raise_user_error).stream_run(Compare, PAYLOAD, HTTP_REQUEST)
    assert (message["state"], message["status"]) == ("error", "steps must be even.")
    assert caplog.records == []


def test_internal_error_in_link_is_logged_and_not_sent(tiny, monkeypatch, caplog):
    class FailingTab(Compare):
        @classmethod
        def from_values(cls, values, *arguments):
            if "eta" in values:
                raise_value_error()
            return super().from_values(values, *arguments)

    monkeypatch.setattr("ddim_demo.web.links.parse_language", raise_value_error)
    link = Link({"lang": "zh", "seed": "5", "eta": "1"})
    assert (link.parse_language("en"), link.parse_settings(FailingTab, 1000)) == ("en", {"seed": 5})
    assert [error.endswith(INTERNAL_ERROR_SUFFIX) for error in link.errors] == [True] * 2
    assert PRIVATE_TEXT in caplog.text


def test_internal_error_aborts_site_build_and_is_not_published(tmp_path):
    model = wrap_failing_network(raise_value_error)
    with pytest.raises(ValueError, match=PRIVATE_TEXT):
        build_site({"noising": ForwardProcess}, model, tmp_path, 1, "en")
    assert list(tmp_path.iterdir()) == []


def test_internal_error_in_zerogpu_process_is_logged_and_not_sent(monkeypatch, caplog):
    spaces_stub = SimpleNamespace(GPU=lambda duration: lambda function: function)
    monkeypatch.setitem(sys.modules, "spaces", spaces_stub)
    zerogpu = importlib.import_module("ddim_demo.serving.zerogpu")
    monkeypatch.setitem(zerogpu._gpu_models, "mine", wrap_failing_network(raise_value_error))
    jobs = {"sample": SampleJob(NoiseJob(0), dd.DDIM(2))}
    *_, message = zerogpu._run_on_gpu(("mine", None, None), jobs, pickle.dumps({}))
    assert isinstance(pickle.loads(message), RuntimeError)
    assert PRIVATE_TEXT.encode() not in message and PRIVATE_TEXT in caplog.text
