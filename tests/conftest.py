"""Fixtures and settings for all tests."""

import os
from contextlib import suppress

import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from hypothesis import settings

import ddim_demo as dd
from ddim_demo.models.checkpoint.resolve import CIFAR_MODEL, locate_checkpoint
from ddim_demo.models.config_file import CheckpointError
from tests.support.helpers import save_random_checkpoint

pytest_plugins = ["tests.support.browser"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure():
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Each xdist worker has one core.


@pytest.hookimpl(tryfirst=True)  # Before `-m` deselects.
def pytest_collection_modifyitems(items):
    for item in items:
        if {"browser", "server", "cifar_directory"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory, worker_id, pytestconfig):
    """Give each run an empty cache, except for Hub downloads and converted OpenVINO graphs.

    A graph's key covers its weights and the code that converts it, so graphs persist between runs
    in pytest's cache directory. `pytest --cache-clear` deletes them.
    """
    base_directory = tmp_path_factory.getbasetemp()
    cache_home = (base_directory if worker_id == "master" else base_directory.parent) / "cache"
    (cache_home / "ddim-demo").mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):  # Another worker created the link.
        (cache_home / "ddim-demo/networks").symlink_to(pytestconfig.cache.mkdir("networks"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_CACHE", HF_HUB_CACHE)
        patch.setenv("XDG_CACHE_HOME", str(cache_home))
        yield


@pytest.fixture(scope="session")
def tiny_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "tiny"
    save_random_checkpoint(directory, {"prediction_type": "v_prediction"})
    return directory


@pytest.fixture(scope="session")
def tiny(tiny_directory):
    return dd.load(tiny_directory, "cpu", "float32")


@pytest.fixture(scope="session")
def cartoon():
    return dd.load("cartoon-64", "cpu")


@pytest.fixture(scope="session")
def faces():
    return dd.load(device="cpu")


@pytest.fixture(scope="session")
def cifar_directory():
    try:
        return locate_checkpoint(CIFAR_MODEL)
    except CheckpointError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def cifar(cifar_directory):
    return dd.load(cifar_directory, "cpu", "float32")
