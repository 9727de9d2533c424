"""`dd.wrap` with labels, a learned variance, a flow and an autoencoder."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ddim_demo as dd
from ddim_demo.utils.errors import UserError
from tests.support.helpers import sample_final
from tests.support.latent_models import (
    DATA_STD,
    IMAGE_SHAPE,
    LATENT_SHAPE,
    SCHEDULE,
    decode_by_upsampling,
    encode_by_pooling,
    make_latent_model,
    predict_class_eps,
)

SHAPE = 3, 8, 8
FLOW_MEAN = 0.4


def predict_gaussian_velocity(u, tau):
    """Return E[ε − x₀ | u] for data from N(FLOW_MEAN, DATA_STD²)."""
    tau = tau.view(-1, 1, 1, 1).to(u)
    variance = (1 - tau) ** 2 * DATA_STD**2 + tau**2
    return (tau - (1 - tau) * DATA_STD**2) / variance * (u - (1 - tau) * FLOW_MEAN) - FLOW_MEAN


@given(st.integers(2, 2000), st.floats(0, 1))
def test_flow_schedule_is_uniform_in_flow_time(T, fraction):
    schedule, t = dd.Schedule.flow(T), round(fraction * (T - 1))
    signal_scale, noise_scale = schedule.alpha_bar(t) ** 0.5, (1 - schedule.alpha_bar(t)) ** 0.5
    assert noise_scale / (signal_scale + noise_scale) == pytest.approx((t + 1) / T)
    assert schedule.top == T - 2


@pytest.mark.parametrize("schedule", [dd.Schedule.flow(), SCHEDULE], ids=["flow", "linear"])
@given(fraction=st.floats(0, 1))
def test_flow_network_gives_the_optimal_eps_on_any_schedule(schedule, fraction):
    model = dd.wrap(predict_gaussian_velocity, schedule, SHAPE, "flow")
    x, t = dd.noise(model, [0]).double(), round(fraction * schedule.top)
    alpha_bar = schedule.alpha_bar(t)
    variance = alpha_bar * DATA_STD**2 + 1 - alpha_bar
    expected = math.sqrt(1 - alpha_bar) * (x - math.sqrt(alpha_bar) * FLOW_MEAN) / variance
    torch.testing.assert_close(model(x, t), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("sampler", [dd.DDIM(200), dd.DDPM(), dd.Heun(30), dd.DPMSolver(50)])
def test_flow_model_samples_its_distribution(sampler):
    model = dd.wrap(predict_gaussian_velocity, dd.Schedule.flow(), SHAPE, "flow")
    samples = sample_final(model, dd.noise(model, range(16)), sampler, range(16))
    assert samples.mean() == pytest.approx(FLOW_MEAN, abs=0.02)
    assert samples.std() == pytest.approx(DATA_STD, abs=0.02)


def test_flow_model_inversion_recovers_x_T():
    model = dd.wrap(predict_gaussian_velocity, dd.Schedule.flow(), SHAPE, "flow")
    x_T = dd.noise(model, [0])
    x_0 = sample_final(model, x_T, dd.DDIM(20, spacing="quadratic"))
    recovered = dd.final(dd.invert(model, x_0, 20, refine=3, spacing="quadratic"))
    torch.testing.assert_close(recovered, x_T, atol=0.02, rtol=0)


def test_learned_variance_is_dropped_and_reported():
    model = dd.wrap(lambda x, t: torch.cat([2 * x, x * torch.nan], 1), SCHEDULE, SHAPE)
    x = dd.noise(model, [0, 1])
    assert torch.equal(model(x, 5), 2 * x)
    assert "learned variance" in repr(model)


def test_guidance_matches_its_formula_and_has_a_gradient():
    model = make_latent_model()
    x, t = dd.noise(model, [0, 1]).requires_grad_(), torch.tensor([300, 300])
    conditional, unconditional = (predict_class_eps(x, t, torch.tensor([y, y])) for y in (1, 2))
    expected = unconditional + 4 * (conditional - unconditional)
    actual = dd.guided(model, "dark", 4)(x, 300)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(model(x, 300), unconditional)
    torch.testing.assert_close(
        *torch.autograd.grad(model.decode(actual).square().sum(), x),
        *torch.autograd.grad(decode_by_upsampling(expected).square().sum(), x),
    )


@given(st.integers(1, 6), st.data())
def test_class_named_by_its_index_passes_that_index(class_count, data):
    null_label = data.draw(st.none() | st.integers(0, class_count))
    model = dd.wrap(
        lambda x, t, y: y.view(-1, 1).expand_as(x).float(),
        SCHEDULE,
        (2,),
        labels=class_count,
        null_label=null_label,
    )
    assert len(model.labels) == class_count and str(null_label) not in model.labels
    for label in model.labels:
        assert dd.guided(model, label, 1)(torch.zeros(1, 2), 0)[0, 0] == int(label)


def test_inverting_under_one_label_and_sampling_under_another_shifts_the_mean():
    model, sampler = make_latent_model(), dd.DDIM(20, spacing="quadratic")
    x_0 = 0.5 + DATA_STD * dd.noise(model, [0])
    x_T = dd.final(dd.invert(dd.guided(model, "bright", 1), x_0, 20, 3, "quadratic"))
    edited = sample_final(dd.guided(model, "dark", 1), x_T, sampler)
    torch.testing.assert_close(edited, x_0 - 1, atol=0.02, rtol=0)


def test_conditional_model_without_null_class_requires_a_label():
    model = make_latent_model(null_label=None)
    with pytest.raises(UserError, match=r"needs a label: use dd\.guided"):
        model(dd.noise(model, [0]), 0)


def test_pixel_model_encodes_and_decodes_as_the_identity(tiny):
    x = dd.noise(tiny, [0])
    assert tiny.decode(x) is x and tiny.encode(x) is x and tiny.image_shape == tiny.shape


def test_read_image_returns_the_latent_of_the_file(tmp_path):
    image = torch.randint(256, (1, *IMAGE_SHAPE), generator=torch.Generator().manual_seed(0))
    dd.to_image(image / 127.5 - 1).save(tmp_path / "image.png")
    x_0 = dd.read_image(tmp_path / "image.png", dd.guided(make_latent_model(), "dark"))
    torch.testing.assert_close(x_0, encode_by_pooling(image / 127.5 - 1))


def test_decoder_runs_in_its_own_dtype_and_in_eval_mode():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Conv2d(4, 3, 1), nn.Dropout()).double()

        def decode(self, latents):
            return self.layers(latents)

    decoder = Decoder()
    model = make_latent_model(decode=decoder.decode, encode=None)
    x = dd.noise(model, [0])
    torch.testing.assert_close(model.decode(x), decoder.layers[0](x.double()).float().detach())
    assert decoder.layers[1].training


def test_identity_follows_the_decoders_weights():
    class Network(nn.Conv2d):
        def forward(self, x, t):
            return super().forward(x)

    decoder = nn.Conv2d(4, 3, 1)
    model = dd.wrap(Network(4, 4, 1), SCHEDULE, LATENT_SHAPE, decode=decoder)
    initial_key = model.resolve_identity().cache_key
    assert model.resolve_identity().cache_key == initial_key
    decoder.bias.data += 1
    assert model.resolve_identity().cache_key != initial_key


def test_in_float32_runs_a_copy_of_a_half_precision_network():
    class Network(nn.Conv2d):
        def predict(self, x, t):
            return self(x)

    network = Network(3, 3, 1).half()
    model = dd.wrap(network.predict, SCHEDULE, SHAPE).in_float32
    x = dd.noise(model, [0])
    expected = torch.conv2d(x, network.weight.float(), network.bias.float())
    torch.testing.assert_close(model(x, 0), expected, atol=1e-6, rtol=0)
    assert (model.execution.compute_dtype, network.weight.dtype) == ("float32", torch.float16)


def test_large_images_are_decoded_in_bounded_batches():
    batch_sizes = []

    def decode(latents):
        batch_sizes.append(len(latents))
        return latents[:, :1, :1, :1].expand(-1, -1, 256, 256)

    model = make_latent_model(decode=decode, encode=None)
    x = dd.noise(model, range(9))
    assert torch.equal(model.decode(x)[:, 0, -1, -1], x[:, 0, 0, 0])
    assert batch_sizes[1:] == [4, 4, 1]


def test_edit_resizes_a_pixel_mask_to_every_latent_that_it_touches():
    model = make_latent_model()
    x_0, mask = 0.3 * dd.noise(model, [0]), torch.zeros(IMAGE_SHAPE[1:], dtype=torch.bool)
    mask[7:9, 12] = True
    is_changed = (dd.edit(model, x_0, mask) != x_0).any(1)[0]
    assert is_changed.nonzero().tolist() == [[1, 3], [2, 3]]
    assert torch.equal(dd.edit(model, x_0, is_changed), dd.edit(model, x_0, mask))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"decode": lambda x: x}, r"\(1, 1 or 3, H, W\).* got \(1, 4, 8, 8\)"),
        ({"decode": lambda x: x[0, :3]}, r"\(1, 1 or 3, H, W\).* got \(3, 8, 8\)"),
        ({"decode": lambda x: x[:, :3].byte()}, "decode must return a floating-point.*uint8"),
        ({"decode": "vae"}, "decode must be a module or a function, got 'vae'"),
        ({"decode": None}, "encode requires decode"),
        ({"encode": lambda x: x}, r"encode must return shape \(1, 4, 8, 8\).* \(1, 3, 32, 32\)"),
        ({"encode": lambda x: (x,)}, "encode must return a floating-point tensor.* got tuple"),
        ({"labels": "cat"}, "labels must be a class count or a list of names.* got 'cat'"),
        ({"labels": ["cat", "cat"]}, "distinct, got 'cat' 2 times"),
        ({"labels": ["cat", ""]}, r"labels\[1\]"),
        ({"labels": 0}, "labels must be.* got 0"),
        ({"labels": None}, "null_label=2 requires labels"),
        ({"null_label": 5}, r"null_label \(with 2 labels\) must be .*0.*2.* got 5"),
        ({"labels": 3}, "failed on class index 3, the last one for 3 labels and null_label=2"),
        ({"prediction": "velocity"}, "flow.* got 'velocity'"),
    ],
)
def test_invalid_argument_raises_error_with_expected_and_actual_value(arguments, message):
    with pytest.raises(UserError, match=message):
        make_latent_model(**arguments)


def test_wrong_channel_count_names_both_shapes():
    with pytest.raises(UserError, match=r"\(2, 4, 8, 8\), or \(2, 8, 8, 8\).* got \(2, 3, 8, 8\)"):
        dd.wrap(lambda x, t: x[:, :3], SCHEDULE, LATENT_SHAPE)


def test_decode_and_encode_reject_the_other_space():
    model = make_latent_model()
    with pytest.raises(UserError, match=r"\(N, 4, 8, 8\), got \(1, 3, 32, 32\)"):
        model.decode(torch.zeros(1, *IMAGE_SHAPE))
    with pytest.raises(UserError, match=r"\(N, 3, 32, 32\), got \(1, 4, 8, 8\)"):
        model.encode(dd.noise(model, [0]))
    with pytest.raises(UserError, match="mine has no encoder"):
        make_latent_model(encode=None).encode(torch.zeros(1, *IMAGE_SHAPE))


def test_model_file_is_fingerprinted_once_per_label(tmp_path):
    timesteps = []

    def predict_eps(x, t, label):
        timesteps.append(t)
        return x * label[:, None, None, None]

    (source_file := tmp_path / "model.py").touch()
    model = dd.wrap(predict_eps, dd.Schedule.linear(), (1, 4, 4), labels=2, null_label=2)
    model = model.bind_source_file(source_file)
    fingerprints = [model.compute_fingerprint(label) for label in (0, 1)]
    timesteps.clear()
    assert [model.compute_fingerprint(label) for label in (0, 1)] == fingerprints
    assert fingerprints[0] != fingerprints[1] and not timesteps


@pytest.mark.parametrize("is_training", [True, False])
def test_function_with_active_dropout_is_reported(is_training):
    dropout = nn.Dropout(0.1).train(is_training)
    model = dd.wrap(lambda x, t: dropout(x), dd.Schedule.linear(), (3, 8, 8))
    assert (".eval()" in model.describe()) == is_training


def test_failed_test_call_names_shape_and_labels():
    convolution, schedule = nn.Conv2d(3, 3, 1), dd.Schedule.linear()
    with pytest.raises(UserError, match=r"shape must be one sample's \(C, H, W\)"):
        dd.wrap(lambda x, t: convolution(x), schedule, (8, 8, 3))
    with pytest.raises(UserError, match="needs labels="):
        dd.wrap(lambda x, t, y: x, schedule, (3, 8, 8))
