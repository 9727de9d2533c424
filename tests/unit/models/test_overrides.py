"""The keywords of `dd.load` that override a checkpoint, and the warnings that a model reports."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import ddim_demo as dd
from ddim_demo.utils.errors import UserError
from tests.support.helpers import (
    compute_relative_error,
    edit_json,
    sample_final,
    save_random_checkpoint,
)

CLASS_COUNT = 4


@pytest.fixture(scope="module")
def conditional_checkpoint(tmp_path_factory):
    """Return the directory and the diffusers network of a checkpoint with unnamed classes."""
    directory = tmp_path_factory.mktemp("conditional") / "digits"
    return directory, save_random_checkpoint(directory, num_class_embeds=CLASS_COUNT)


def load_float32(directory, **overrides):
    return dd.load(directory, "cpu", "float32", **overrides)


@pytest.mark.parametrize("null_label", range(CLASS_COUNT))
def test_guidance_uses_provided_null_class(conditional_checkpoint, null_label):
    directory, unet = conditional_checkpoint
    model = load_float32(directory, null_label=null_label)
    x = dd.noise(model, [0])
    outputs = [unet(x, 400, torch.tensor([index])).sample for index in range(CLASS_COUNT)]
    class_indices = [index for index in range(CLASS_COUNT) if index != null_label]
    assert model.labels == tuple(map(str, class_indices))
    assert compute_relative_error(model(x, 400), outputs[null_label]) < 1e-4
    for index in class_indices:
        expected = outputs[null_label] + 3 * (outputs[index] - outputs[null_label])
        for label in (index, str(index)):
            guided = dd.guided(model, label).in_float32.shared
            assert guided.guidance.label == str(index)
            assert compute_relative_error(guided(x, 400), expected) < 1e-4
    with pytest.raises(UserError, match=f"label must be .*, got {null_label}"):
        dd.guided(model, null_label)


def test_null_label_changes_identity(conditional_checkpoint):
    directory, _ = conditional_checkpoint
    identities = {
        load_float32(directory, null_label=index).provenance.identity for index in (None, 0, 3)
    }
    assert len(identities) == 3


def test_null_label_is_excluded_from_labels(conditional_checkpoint, tmp_path):
    directory = shutil.copytree(conditional_checkpoint[0], tmp_path / "pets")
    edit_json(directory / "unet/config.json", _labels=["none", "ant", "cat", "dog"])
    assert load_float32(directory, null_label=0).labels == ("ant", "cat", "dog")
    edit_json(directory / "unet/config.json", _labels=["ant", "cat", "dog"])
    assert load_float32(directory, null_label=3).labels == ("ant", "cat", "dog")
    with pytest.raises(UserError, match=r"is 0, but _labels .* the last class, 3"):
        load_float32(directory, null_label=0)


@pytest.mark.parametrize("null_label", [-1, CLASS_COUNT, 1.0, True, "0"])
def test_invalid_null_label_is_rejected(conditional_checkpoint, tiny_directory, null_label):
    with pytest.raises(UserError, match=rf"null_label .* in \[0, 3\], got {null_label!r}"):
        load_float32(conditional_checkpoint[0], null_label=null_label)
    with pytest.raises(UserError, match=r"null_label .* at least 2 classes"):
        load_float32(tiny_directory, null_label=null_label)


def test_missing_null_class_errors_suggest_null_label(conditional_checkpoint):
    model = load_float32(conditional_checkpoint[0])
    with pytest.raises(UserError, match=r"null_label=.* --null-label"):
        dd.guided(model, 1, 3.0)
    with pytest.raises(UserError, match="null_label="):
        model(dd.noise(model, [0]), 9)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"schedule": "sigmoid", "prediction": "v"},
        {"schedule": dd.Schedule.cosine(), "null_label": np.int64(0)},
        {"schedule": dd.Schedule.scaled_linear(300).rescale_zero_terminal_snr(), "prediction": "v"},
    ],
)
def test_serialized_overrides_load_same_model(conditional_checkpoint, overrides):
    directory, _ = conditional_checkpoint
    model = dd.guided(load_float32(directory, **overrides), 1)
    assert model.overrides.keys() == overrides.keys()
    reloaded = dd.guided(load_float32(directory, **json.loads(json.dumps(model.overrides))), 1)
    assert reloaded.provenance.identity == model.provenance.identity
    assert reloaded.list_warnings() == model.list_warnings()
    x_T = dd.noise(model, [0])
    assert torch.equal(
        sample_final(reloaded, x_T, dd.DDIM(2)), sample_final(model, x_T, dd.DDIM(2))
    )


@pytest.mark.parametrize(
    ("saved_config", "overrides", "expected_override", "expected_conflict"),
    [
        ({}, {"schedule": "cosine"}, "schedule = cosine", "linear"),
        ({}, {"schedule": "linear"}, "schedule = linear", None),
        ({}, {"schedule": dd.Schedule.linear(2000)}, "T = 2000)", "linear"),
        ({"beta_end": 0.03}, {"schedule": "linear"}, "linear", "(β from 0.0001 to 0.03, T = 1000)"),
        ({"beta_schedule": "exp"}, {"schedule": "linear"}, "linear", "an unsupported schedule"),
        (
            {"trained_betas": diffusers.DDPMScheduler().betas.tolist()},
            {"schedule": "linear"},
            "schedule = linear",
            None,
        ),
        ({}, {"prediction": "v"}, "prediction = v_prediction", None),
        ({}, {"prediction": "epsilon"}, "prediction = epsilon", "v_prediction"),
    ],
)
def test_warnings_report_override_and_conflict(
    tiny_directory, tmp_path, saved_config, overrides, expected_override, expected_conflict
):
    directory = shutil.copytree(tiny_directory, tmp_path / "copy")
    edit_json(directory / "scheduler/scheduler_config.json", **saved_config)
    (warning,) = load_float32(directory, **overrides).list_warnings()
    override, _, conflict = warning.partition(
        " contradicts the checkpoint, which was trained with "
    )
    assert override.endswith(expected_override)
    assert conflict == (expected_conflict or "")


def test_overrides_without_scheduler_config_report_no_conflict(conditional_checkpoint, tmp_path):
    directory = shutil.copytree(conditional_checkpoint[0] / "unet", tmp_path / "bare")
    model = load_float32(directory, schedule="cosine", prediction="v", null_label=0)
    assert model.list_warnings() == [
        "override: schedule = cosine",
        "override: prediction = v_prediction",
        "override: null_label = 0",
    ]


MEAN, STD = 0.6, 0.3


def wrap_analytic_denoiser(schedule):
    """Return the analytic ε-prediction for independent pixels from N(MEAN, STD²)."""

    def predict_noise(x, t):
        alpha_bar = schedule.alpha_bar(int(t[0]))
        variance = alpha_bar * STD**2 + 1 - alpha_bar
        return (1 - alpha_bar) ** 0.5 * (x - alpha_bar**0.5 * MEAN) / variance

    return dd.wrap(predict_noise, schedule, (1, 8, 8))


@pytest.mark.parametrize("T", [100, 250, 300])
def test_residual_signal_at_first_timestep_is_reported(T):
    model = wrap_analytic_denoiser(dd.Schedule.linear(T))
    signal = float(diffusers.DDPMScheduler(T).alphas_cumprod[-1].sqrt())
    (warning,) = model.list_warnings()
    assert f"√ᾱ = {signal:.2f} at t = {T - 1}" in warning and "towards grey" in warning
    assert warning in model.describe()
    assert warning in dd.compare(model, {"DDIM": dd.DDIM(2)}, progress=False).footer

    # Both samplers are affine here, so the run from x_T = 0 with z = 0 gives their mean.
    class NoiselessDDPM(dd.DDPM):
        def step(self, step_input, draw_noise, previous):
            return super().step(step_input, lambda: 0 * step_input.x_t, previous)

    x_T = torch.zeros(1, *model.shape)
    ddim_bias, ddpm_bias = (
        1 - float(sample_final(model, x_T, sampler).mean()) / MEAN
        for sampler in (dd.DDIM(T), NoiselessDDPM())
    )
    # The correlation between x_0 and x_T.
    correlation = signal * STD / (signal**2 * STD**2 + 1 - signal**2) ** 0.5
    assert ddim_bias == pytest.approx(correlation, rel=0.05)
    assert ddpm_bias == pytest.approx(correlation**2, rel=0.01)


@pytest.mark.parametrize("schedule", [dd.Schedule.linear(), dd.Schedule.cosine()])
def test_standard_schedules_report_no_residual_signal(schedule):
    assert "√ᾱ" not in wrap_analytic_denoiser(schedule).describe()


@pytest.mark.slow
@pytest.mark.parametrize("width", [1366, 390])
def test_long_warnings_wrap_in_viewer(browser, tiny_directory, tmp_path, width):
    model = load_float32(tiny_directory, schedule=dd.Schedule.linear(250))
    dd.figure("compare", model, ddpm_steps=2, ddim_steps=2).save(tmp_path / "figure.html")
    with browser.new_page(viewport={"width": width, "height": 768}) as page:
        page.goto((tmp_path / "figure.html").as_uri())
        expect(page.locator(".footer-text")).to_contain_text("towards grey")
        warning_box, commentary_box = (
            page.locator(selector).bounding_box() for selector in (".footer-text", ".commentary")
        )
    assert warning_box["x"] >= 0 and warning_box["x"] + warning_box["width"] <= width
    assert commentary_box["width"] > 0.4 * width
