"""Tests that `dd.launch` changes the proxy variables only while its page is running."""

import gc
import os
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import patch

import gradio as gr
import httpx
import pytest

import ddim_demo as dd
from ddim_demo.utils.proxy_environment import override_proxies, prepare_proxies
from tests.support.fake_servers import BrokenProxy, serve_on_loopback


def snapshot_environment():
    """Return a copy of `os.environ` without the variable that pytest updates in each phase."""
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


@pytest.fixture(autouse=True)
def original_environment():
    """Point the proxy variables at a failing proxy on loopback, and yield a snapshot."""
    with serve_on_loopback(BrokenProxy) as proxy, patch.dict(os.environ):
        for name in list(os.environ):
            if name.lower().endswith("_proxy") or name == "GRADIO_SERVER_NAME":
                del os.environ[name]
        os.environ["HTTP_PROXY"] = proxy.url
        os.environ["all_proxy"] = proxy.url.replace("http", "socks")  # noqa: SIM112
        os.environ["no_proxy"] = ".example"
        yield snapshot_environment()


def is_loopback_exempt():
    return os.environ["no_proxy"] == ".example,localhost,127.0.0.1"


def test_override_sets_the_same_variables_as_prepare_proxies(original_environment):
    restore_proxies = override_proxies()
    overridden_environment = snapshot_environment()
    restore_proxies()
    assert snapshot_environment() == original_environment
    prepare_proxies()
    assert snapshot_environment() == overridden_environment != original_environment


def test_variables_are_restored_when_last_override_ends(original_environment):
    restore_first, restore_second = override_proxies(), override_proxies()
    restore_first()
    restore_first()  # A repeated call must not end the second override.
    assert is_loopback_exempt()
    restore_second()
    assert snapshot_environment() == original_environment


@pytest.mark.parametrize("overrides_again", [False, True])
def test_restore_keeps_changes_by_the_caller(original_environment, overrides_again):
    restore_first = override_proxies()
    os.environ["no_proxy"] = ".changed.example"
    del os.environ["all_proxy"], original_environment["all_proxy"]  # noqa: SIM112
    if overrides_again:
        override_proxies()()
    restore_first()
    assert snapshot_environment() == original_environment | {"no_proxy": ".changed.example"}


@pytest.mark.slow
@pytest.mark.parametrize("in_repl", [False, True])
def test_launch_restores_variables_on_close(tiny, original_environment, monkeypatch, in_repl):
    if in_repl:  # `block=True` returns immediately there, with the page still running.
        monkeypatch.setattr("sys.ps1", ">>> ", raising=False)
    with closing(dd.launch(tiny, block=in_repl)) as page:
        gc.collect()
        assert is_loopback_exempt()
        assert httpx.get(page.url, timeout=60).status_code == 200
    assert snapshot_environment() == original_environment


@pytest.mark.slow
def test_blocking_launch_restores_variables_on_interrupt(tiny, original_environment, monkeypatch):
    block_thread = gr.Blocks.block_thread

    def raise_interrupt(_seconds):
        raise KeyboardInterrupt

    def block_until_interrupted(blocks):
        assert is_loopback_exempt()
        with monkeypatch.context() as context:
            context.setattr("gradio.blocks.time", SimpleNamespace(sleep=raise_interrupt))
            block_thread(blocks)

    monkeypatch.setattr(gr.Blocks, "block_thread", block_until_interrupted)
    monkeypatch.delattr("sys.ps1", raising=False)
    with closing(dd.launch(tiny)):
        assert snapshot_environment() == original_environment


def test_failed_launch_restores_variables(tiny, original_environment, tmp_path):
    with pytest.raises(ValueError, match="missing does not exist"):
        dd.launch(tiny, data=tmp_path / "missing", block=False)
    assert snapshot_environment() == original_environment


@pytest.mark.slow
def test_launch_with_unloadable_model_restores_variables(original_environment, tmp_path):
    with pytest.raises(ValueError, match="checkpoint"):
        dd.launch([tmp_path], block=False)
    assert snapshot_environment() == original_environment
