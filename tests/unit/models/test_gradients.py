"""Differentiating a model with respect to its input."""

import diffusers
import pytest
import torch

import ddim_demo as dd
from ddim_demo.utils.errors import UserError
from tests.support.helpers import compute_relative_error, sample_final, save_random_checkpoint
from tests.support.models import requires_openvino

TIMESTEP = 800


@pytest.fixture(scope="module")
def conditional_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("conditional")
    save_random_checkpoint(directory, num_class_embeds=3)
    return directory


@pytest.fixture(scope="module")
def unet(tiny_directory):
    return diffusers.UNet2DModel.from_pretrained(tiny_directory / "unet")


@pytest.fixture(scope="module")
def models(tiny, conditional_directory, unet):
    with torch.inference_mode():
        conditional = dd.load(conditional_directory, "cpu", "float32", null_label=0)
    return {
        "loaded": tiny,
        "guided": dd.guided(conditional, 2),
        "wrapped module": dd.wrap(unet, tiny.schedule, tiny.shape),
        "wrapped function": dd.wrap(lambda x, t: x.sin(), tiny.schedule, tiny.shape, "sample"),
    }


def predict_x0(model, x_t):
    return model.schedule.x0_from_eps(x_t, model(x_t, TIMESTEP), TIMESTEP)


def compute_gradient(model, x_t, weights):
    x_t = x_t.clone().requires_grad_()
    return torch.autograd.grad((weights * predict_x0(model, x_t)).sum(), x_t)[0]


@pytest.mark.parametrize("model_type", ["loaded", "guided", "wrapped module", "wrapped function"])
def test_gradient_matches_finite_differences(models, model_type):
    model, step_size = models[model_type], 0.01
    x_t, weights, *directions = dd.noise(model, range(8)).double().split(1)
    gradient = compute_gradient(model, x_t, weights)
    differences = [
        predict_x0(model, x_t + step_size * direction)
        - predict_x0(model, x_t - step_size * direction)
        for direction in directions
    ]
    expected = (weights * torch.cat(differences)).sum((1, 2, 3)) / (2 * step_size)
    actual = (gradient * torch.cat(directions)).sum((1, 2, 3))
    assert compute_relative_error(actual, expected) < 0.01


@requires_openvino
@pytest.mark.slow
def test_fast_model_runs_eagerly_only_for_gradients(tiny, tiny_directory):
    fast_model = dd.load(tiny_directory, "cpu")
    assert fast_model.backend.runtime == "OpenVINO"
    x_t, weights = dd.noise(tiny, [0, 1]).split(1)
    expected = compute_gradient(tiny, x_t, weights)
    for model in (fast_model, fast_model.shared, fast_model.in_float32):
        assert torch.equal(compute_gradient(model, x_t, weights), expected)
    eager_calls = []
    fast_model.network.register_forward_hook(lambda *_: eager_calls.append(1))
    sample_final(fast_model, x_t.requires_grad_(), dd.DDIM(2))
    with torch.no_grad():
        fast_model(x_t, TIMESTEP)
    assert eager_calls == []


def test_sampling_builds_no_autograd_graph(models, unet):
    model, requires_grad_flags = models["wrapped module"], []

    def record_requires_grad(module, inputs, output):
        requires_grad_flags.append(output.requires_grad)

    with unet.conv_out.register_forward_hook(record_requires_grad):
        sample_final(model, dd.noise(model, [0]).requires_grad_(), dd.Heun(2))
    assert requires_grad_flags == [False] * 3


def test_forward_mode_derivatives_are_not_dropped(tiny):
    model = dd.wrap(lambda x, t: x.sin(), tiny.schedule, tiny.shape)
    x_t, direction = dd.noise(model, [0, 1]).split(1)
    _, derivative = torch.func.jvp(lambda x: model(x, TIMESTEP), (x_t,), (direction,))
    torch.testing.assert_close(derivative, x_t.cos() * direction)


def test_differentiating_detached_output_raises(tiny):
    model = dd.wrap(lambda x, t: x.detach().sin(), tiny.schedule, tiny.shape, "v")
    with pytest.raises(UserError, match="output of network is detached"):
        model(dd.noise(model, [0]).requires_grad_(), TIMESTEP)
