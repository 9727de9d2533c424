"""The state of the controls that a run sends to the page."""

from types import SimpleNamespace

from ddim_demo.serving.context import ServerContext
from ddim_demo.tabs import Compare
from ddim_demo.utils.i18n import tr
from ddim_demo.web.handlers import Handlers
from ddim_demo.web.locale import LanguageResolver
from ddim_demo.web.uploads import UploadStore


def test_each_message_has_translated_labels_and_unused_settings(tiny, monkeypatch):
    monkeypatch.setattr(Compare, "get_setting_labels", lambda _: {"ddim_steps": tr("Steps")})
    monkeypatch.setattr(Compare, "list_unused_settings", lambda _: {"eta"})
    resolve_language = LanguageResolver("zh")
    server_context = ServerContext([tiny], "cpu")
    server_context.wait_for_usable_model()
    handlers = Handlers(server_context, UploadStore(resolve_language), resolve_language)
    http_request = SimpleNamespace(
        session_hash="session",
        headers={},
        query_params={},
        client=SimpleNamespace(host="127.0.0.1"),
    )
    payload = {"model": "tiny", "settings": {"ddpm_steps": 2, "ddim_steps": 2}}
    messages = list(handlers.stream_run(Compare, payload, http_request))
    assert messages[-1]["state"] == "done"
    for controls in (message["controls"] for message in messages):
        assert controls["ddim_steps"] == {"label": "步数", "is_unused": False}
        assert controls["ddpm_steps"] == {"label": "DDPM 步数", "is_unused": False}
        assert controls["eta"] == {"label": "η", "is_unused": True}
