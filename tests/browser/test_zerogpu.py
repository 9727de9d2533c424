"""The page on a ZeroGPU Space, tested with a fake of the `spaces` package."""

import re
import shutil

import numpy as np
import pytest
import safetensors.torch
from playwright.sync_api import expect

import ddim_demo as dd
from benchmarks.client import PageClient
from benchmarks.common import run_server
from ddim_demo.tabs.base import DEFAULT_SEED
from tests.support.browser import (
    QUICK_QUERY,
    get_number_input,
    get_viewer,
    open_page,
    read_pixels,
    wait_for_rerun,
)
from tests.support.helpers import sample_final
from tests.support.paths import REPOSITORY_ROOT


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory, tiny_directory):
    """A directory with the fake `spaces` module and a checkpoint whose output overflows."""
    directory = tmp_path_factory.mktemp("space")
    shutil.copy(REPOSITORY_ROOT / "tests/support/fake_spaces.py", directory / "spaces.py")
    checkpoint_directory = shutil.copytree(tiny_directory, directory / "divergent")
    weights_path = checkpoint_directory / "unet/diffusion_pytorch_model.safetensors"
    weights = safetensors.torch.load(weights_path.read_bytes())
    scaled_weights = {name: 1e30 * weight for name, weight in weights.items()}
    safetensors.torch.save_file(scaled_weights, weights_path)
    return directory


@pytest.fixture(scope="module")
def server(work_directory, tiny_directory):
    with run_server(
        DDIM_DEMO_MODELS=f"cartoon-64 {tiny_directory} {work_directory / 'divergent'}",
        SPACES_ZERO_GPU="true",
        SPACE_ID="someone/ddim",
        CUDA_VISIBLE_DEVICES="",
        PYTHONPATH=str(work_directory),
        QUOTA_LOG_PATH=str(work_directory / "quota.log"),
    ) as running_server:
        yield running_server


@pytest.fixture
def read_quota_charges(work_directory):
    """A function that returns the seconds charged for each GPU call since the test started."""
    log_path = work_directory / "quota.log"
    log_path.write_text("")
    return lambda: [int(seconds) for seconds in log_path.read_text().split()]


def read_displayed_quota_seconds(view):
    return int(re.search(r"(\d+) s of your", view.locator(".status").inner_text())[1])


def test_bundled_model_uses_no_quota(page, read_quota_charges):
    view = open_page(page, QUICK_QUERY)
    assert not read_quota_charges()
    wait_for_rerun(view, lambda: get_number_input(page, "DDIM steps").fill("7"))
    assert not read_quota_charges()


def test_only_run_button_uses_quota_and_results_are_cached(page, read_quota_charges, tiny):
    page.goto("/?tab=invert&model=tiny")
    expect(get_viewer(page, "invert").locator(".status")).to_contain_text("Press Run")
    page.get_by_role("tab", name="Compare").click()
    view, run_button = get_viewer(page), page.get_by_role("button", name="Run")
    expect(view).to_have_attribute("data-state", "waiting")
    wait_for_rerun(view, lambda: get_number_input(page, "DDPM steps").fill("200"), "waiting")
    displayed_seconds = read_displayed_quota_seconds(view)
    assert not read_quota_charges()

    wait_for_rerun(view, run_button.click)
    expected = dd.to_image(sample_final(tiny, dd.noise(tiny, [DEFAULT_SEED]), dd.DDIM(50)))
    assert np.abs(read_pixels(view.locator(".stage img").nth(2)) - expected).max() <= 1
    wait_for_rerun(view, lambda: get_number_input(page, "η").fill("1"), "waiting")
    wait_for_rerun(view, run_button.click)
    wait_for_rerun(view, lambda: get_number_input(page, "η").fill("0"))
    with page.expect_download():
        view.locator("[data-format=npz]").dispatch_event("click")
    first_charge, second_charge = read_quota_charges()
    assert displayed_seconds == first_charge > second_charge


def test_quota_charge_equals_displayed_estimate(page, read_quota_charges):
    page.goto("/?tab=step&model=tiny&picture=shape:heart")
    view = get_viewer(page, "step")
    expect(view).to_have_attribute("data-state", "waiting")
    displayed_seconds = read_displayed_quota_seconds(view)
    wait_for_rerun(view, page.get_by_role("button", name="Run").click)
    page.wait_for_timeout(1000)  # The page now requests the example thumbnails.
    assert read_quota_charges() == [displayed_seconds]


def test_exporting_finished_edit_uses_no_additional_quota(page, read_quota_charges):
    page.goto("/?tab=edit&model=tiny&picture=shape:heart")
    view = get_viewer(page, "edit")
    expect(view).to_have_attribute("data-state", "waiting")
    wait_for_rerun(view, page.get_by_role("button", name="Run").click)
    with page.expect_download():
        view.locator("[data-format=npz]").dispatch_event("click")
    assert len(read_quota_charges()) == 1


def test_quota_and_user_error_messages_reach_client(server):
    client = PageClient(server.url)
    response = client.run_tab("sweep", "tiny", steps="300")
    assert response["status"] == "You have exceeded your ZeroGPU quota."
    response = client.run_tab("compare", "divergent", ddpm_steps=2)
    assert response["status"].startswith("The run diverged")


def test_copied_link_points_to_space_url(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    view = open_page(page, QUICK_QUERY)
    view.get_by_role("button", name="Link").click()
    expect(view.locator(".message")).to_contain_text("copied")
    link = page.evaluate("navigator.clipboard.readText()")
    assert link.startswith("https://huggingface.co/spaces/someone/ddim?v=4&lang=en&tab=compare&")
