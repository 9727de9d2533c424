"""`dd.wrap_pipeline`. tests/integration/test_reference_samplers.py compares its images."""

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ddim_demo as dd
from ddim_demo.utils.errors import UserError
from tests.support import pipelines
from tests.support.helpers import compute_relative_error, run_python
from tests.support.images import make_disc_images
from tests.support.pipelines import PROMPTS


@pytest.fixture
def stable_diffusion(tmp_path):
    return pipelines.make_stable_diffusion_pipeline(tmp_path)


@pytest.fixture(scope="module")
def dit():
    return pipelines.make_dit_pipeline()


def predict_eps(model, label=0):
    return dd.guided(model, label, 1)(dd.noise(model, [0, 1]), 500)


def test_prompts_become_labels_and_are_encoded_once(stable_diffusion):
    calls = []
    stable_diffusion.text_encoder.register_forward_hook(lambda *_: calls.append(None))
    model = dd.wrap_pipeline(stable_diffusion, PROMPTS, name="tiny")
    dd.final(dd.sample(dd.guided(model, "a dog"), dd.noise(model, [0]), dd.DDIM(3)))
    assert (model.name, model.labels, model.null_label) == ("tiny", ("a cat", "a dog"), 2)
    assert (model.shape, model.image_shape) == ((4, 8, 8), (3, 16, 16))
    assert len(calls) == 3


def test_bare_string_is_one_prompt(stable_diffusion):
    assert dd.wrap_pipeline(stable_diffusion, "a cat").labels == ("a cat",)


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (None, "prompts must be a non-empty list.*got None"),
        ([], r"prompts must be a non-empty list.*got \[\]"),
        ({"a cat"}, "prompts must be a non-empty list"),
        ("", r"prompts\[0\] must not be blank"),
        (["a cat", " "], r"prompts\[1\] must not be blank"),
        (["a cat", 3], r"prompts\[1\] must be one line.*got 3"),
        (["a\ncat"], r"prompts\[0\] must be one line"),
        (["a" * 301], r"prompts\[0\] must be one line of at most 300 characters"),
        (["a cat", "a dog", "a cat"], "prompts must be distinct, got 'a cat' 2 times"),
        (["a" * 14, "a" * 15], r"prompts\[1\] must have at most 16 tokens, got 17"),
    ],
)
def test_invalid_prompts_are_rejected(stable_diffusion, prompts, message):
    with pytest.raises(UserError, match=message):
        dd.wrap_pipeline(stable_diffusion, prompts)


def test_ldm_rejects_prompt_that_it_would_truncate(tmp_path):
    with pytest.raises(UserError, match=r"prompts\[1\] must have at most 77 tokens, got 78"):
        dd.wrap_pipeline(pipelines.make_ldm_text_pipeline(tmp_path), ["a " * 75, "a " * 76])


def test_unconditional_pipeline_has_no_labels_and_rejects_prompts():
    pipeline = pipelines.make_ldm_pipeline()
    assert dd.wrap_pipeline(pipeline).labels == ()
    with pytest.raises(UserError, match="prompts must be omitted, since LDMPipeline is uncond"):
        dd.wrap_pipeline(pipeline, PROMPTS)


def test_dit_labels_list_synonyms_or_index(dit):
    model = dd.wrap_pipeline(dit)
    assert (len(model.labels), model.null_label) == (1000, 1000)
    labels = [model.labels[index] for index in (0, 1, 134, 517, 999)]
    assert labels == ["Tinca tinca, tench", "goldfish", "134", "crane", "tissue"]


@settings(max_examples=10)
@given(st.lists(st.integers(0, 999), min_size=1, max_size=3, unique=True))
def test_dit_selection_keeps_each_class(dit, class_indices):
    model = dd.wrap_pipeline(dit, class_indices)
    x, t = dd.noise(model, [0]), torch.tensor([500])
    for label, class_index in zip([*model.labels, None], [*class_indices, 1000], strict=True):
        actual = (dd.guided(model, label, 1) if label else model)(x, 500)
        expected = dit.transformer(x, t, torch.tensor([class_index])).sample[:, :4]
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("prompt", ["a unicorn", 1000, -1])
def test_dit_rejects_unknown_class(dit, prompt):
    with pytest.raises(UserError, match=rf"prompts\[1\] .* in \[0, 999\], got '{prompt}'"):
        dd.wrap_pipeline(dit, ["goldfish", prompt])


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ({"height": 15}, "height must be a multiple of 2, got 15"),
        ({"width": 0}, r"width must be an integer in \[2, 2048\], got 0"),
        ({"width": 10**6}, r"width must be an integer in \[2, 2048\], got 1000000"),
    ],
)
def test_invalid_size_is_rejected(stable_diffusion, size, message):
    with pytest.raises(UserError, match=message):
        dd.wrap_pipeline(stable_diffusion, PROMPTS, **size)


def test_size_is_rejected_where_it_is_fixed(dit):
    with pytest.raises(UserError, match=r"height must be omitted, since DiTPipeline .* got 32"):
        dd.wrap_pipeline(dit, height=32)


@pytest.mark.parametrize(
    "class_name",
    [
        "DDPMScheduler",
        "PNDMScheduler",
        "LMSDiscreteScheduler",
        "EulerAncestralDiscreteScheduler",
        "EulerDiscreteScheduler",
        "HeunDiscreteScheduler",
        "DPMSolverMultistepScheduler",
        "UniPCMultistepScheduler",
    ],
)
def test_schedule_and_prediction_come_from_any_beta_scheduler(tmp_path, class_name):
    pipeline = pipelines.make_stable_diffusion_2_pipeline(tmp_path)
    # Configs that early diffusers releases saved have keys such as "timesteps".
    config = {**pipeline.scheduler.config, "timesteps": 1000}
    pipeline.scheduler = getattr(diffusers, class_name).from_config(config)
    model = dd.wrap_pipeline(pipeline, PROMPTS)
    alpha_bars = [model.schedule.alpha_bar(t) for t in range(model.schedule.T)]
    np.testing.assert_allclose(alpha_bars, pipeline.scheduler.alphas_cumprod, rtol=1e-5)
    assert model.prediction == "v_prediction"


def test_schedule_follows_trained_betas_and_zero_terminal_snr(stable_diffusion):
    stable_diffusion.scheduler = diffusers.DDIMScheduler(
        50,
        trained_betas=np.linspace(0.01, 0.3, 50),
        rescale_betas_zero_snr=True,
        prediction_type="v_prediction",
    )
    schedule = dd.wrap_pipeline(stable_diffusion, PROMPTS).schedule
    np.testing.assert_allclose(schedule.betas, stable_diffusion.scheduler.betas, atol=1e-5)
    assert schedule.top == 48


@pytest.mark.parametrize(
    "class_name", ["FlowMatchEulerDiscreteScheduler", "EDMEulerScheduler", "IPNDMScheduler"]
)
def test_scheduler_without_beta_schedule_is_rejected(stable_diffusion, class_name):
    stable_diffusion.scheduler = getattr(diffusers, class_name)()
    with pytest.raises(UserError, match=f"must have a β schedule.* got {class_name}"):
        dd.wrap_pipeline(stable_diffusion, PROMPTS)


def test_encoder_matches_image_to_image_pipeline(stable_diffusion):
    # At the smallest variance, the pipeline's sample of the posterior equals its mode.
    stable_diffusion.vae.quant_conv.bias[4:] = -100
    images = make_disc_images(2, seed=0, size=16)
    pipeline = diffusers.StableDiffusionImg2ImgPipeline(
        **stable_diffusion.components, requires_safety_checker=False
    )
    pipeline.scheduler.add_noise = lambda latents, *_: latents
    expected = pipeline.prepare_latents(images, None, 2, 1, torch.float32, "cpu")
    torch.testing.assert_close(dd.wrap_pipeline(stable_diffusion, PROMPTS).encode(images), expected)


def test_encoder_is_deterministic(stable_diffusion):
    model, images = dd.wrap_pipeline(stable_diffusion, PROMPTS), make_disc_images(2, 0, size=16)
    assert torch.equal(model.encode(images), model.encode(images))


def test_vq_round_trip_matches_autoencoder():
    pipeline, images = pipelines.make_ldm_pipeline(), make_disc_images(2, seed=0, size=16)
    pipeline.vqvae.quantize.embedding.weight.normal_(std=0.3)  # The scale of the encoder's output.
    model = dd.wrap_pipeline(pipeline)
    torch.testing.assert_close(model.decode(model.encode(images)), pipeline.vqvae(images).sample)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_pipeline_runs_in_its_dtype(stable_diffusion, dtype):
    expected_model = dd.wrap_pipeline(stable_diffusion, PROMPTS)
    x = dd.noise(expected_model, [0])
    expected_eps, expected_image = predict_eps(expected_model), expected_model.decode(x)
    model = dd.wrap_pipeline(stable_diffusion.to(dtype=dtype), PROMPTS)
    assert f"torch.{model.execution.compute_dtype}" == str(dtype)
    tolerance = 10 * torch.finfo(dtype).eps
    assert 0 < compute_relative_error(predict_eps(model), expected_eps) < tolerance
    assert compute_relative_error(model.decode(x), expected_image) < tolerance


@pytest.mark.parametrize("force_upcast", [True, False])
def test_force_upcast_prevents_float16_overflow(stable_diffusion, force_upcast):
    stable_diffusion.vae = vae = pipelines.make_autoencoder(force_upcast=force_upcast)
    vae.post_quant_conv.weight.fill_(30_000)
    model = dd.wrap_pipeline(stable_diffusion.to(dtype=torch.float16), PROMPTS)
    assert bool(model.decode(dd.noise(model, [0])).isfinite().all()) == force_upcast
    assert vae.dtype == torch.float16


def test_modules_run_in_eval_mode_and_keep_their_mode(tmp_path):
    pipeline = pipelines.make_ldm_text_pipeline(tmp_path)
    pipeline.unet = pipelines.make_text_unet(sample_size=4, dropout=0.5)
    expected = predict_eps(dd.wrap_pipeline(pipeline, PROMPTS))
    modules = [pipeline.unet.train(), pipeline.bert.train()]
    assert torch.equal(predict_eps(dd.wrap_pipeline(pipeline, PROMPTS)), expected)
    assert all(module.training for module in modules)


def test_identity_follows_network_weights(stable_diffusion):
    model = dd.wrap_pipeline(stable_diffusion, PROMPTS)
    identity = model.resolve_identity().provenance.identity
    assert model.resolve_identity().provenance.identity == identity
    stable_diffusion.unet.conv_out.bias.add_(1)
    assert model.resolve_identity().provenance.identity != identity


def test_safety_checker_causes_warning(stable_diffusion, caplog):
    dd.wrap_pipeline(stable_diffusion, PROMPTS)
    assert "safety checker" not in caplog.text
    stable_diffusion.safety_checker = torch.nn.Identity()
    dd.wrap_pipeline(stable_diffusion, PROMPTS)
    assert "does not run the safety checker" in caplog.text


@pytest.mark.parametrize(
    "class_name",
    [
        "DDPMPipeline",
        "FluxPipeline",
        "LDMSuperResolutionPipeline",
        "StableDiffusion3Pipeline",
        "StableDiffusionInpaintPipeline",
        "StableDiffusionXLPipeline",
    ],
)
def test_other_pipeline_is_rejected_by_name(class_name):
    with pytest.raises(UserError, match=f"StableDiffusionPipeline, got {class_name}\\."):
        dd.wrap_pipeline(object.__new__(getattr(diffusers, class_name)), PROMPTS)


@pytest.mark.parametrize("class_name", ["CustomPipeline", "StableDiffusionPipeline"])
def test_subclass_is_rejected_by_name(stable_diffusion, class_name):
    subclass = type(class_name, (diffusers.StableDiffusionPipeline,), {"__module__": "custom"})
    with pytest.raises(UserError, match=f"got (custom.)?{class_name}"):
        dd.wrap_pipeline(subclass(**stable_diffusion.components), PROMPTS)


@pytest.mark.parametrize(
    ("unet_config", "message"),
    [
        ({"in_channels": 9}, "4 latent channels, got in_channels=9"),
        ({"time_cond_proj_dim": 8}, "has time_cond_proj_dim=8"),
        ({"num_class_embeds": 3}, "has num_class_embeds=3"),
    ],
)
def test_unet_with_other_inputs_is_rejected(stable_diffusion, unet_config, message):
    stable_diffusion.unet = pipelines.make_text_unet(**unet_config)
    with pytest.raises(UserError, match=f"StableDiffusionPipeline .*{message}"):
        dd.wrap_pipeline(stable_diffusion, PROMPTS)


def test_missing_or_offloaded_module_is_rejected(stable_diffusion):
    stable_diffusion.text_encoder = None
    with pytest.raises(UserError, match=r"pipeline\.text_encoder must be a module, got None"):
        dd.wrap_pipeline(stable_diffusion, PROMPTS)
    stable_diffusion.unet.to("meta")
    with pytest.raises(UserError, match=r"pipeline\.unet .* meta device"):
        dd.wrap_pipeline(stable_diffusion, PROMPTS)


@pytest.mark.slow
def test_package_imports_neither_diffusers_nor_transformers():
    program = "import sys, ddim_demo; print({'diffusers', 'transformers'} & set(sys.modules))"
    assert run_python(program).stdout.strip() == "set()"
