"""Wrapped models against the samplers that their own libraries provide, from the same noise."""

import diffusers
import pytest
import torch

import ddim_demo as dd
from tests.support import pipelines
from tests.support.examples import load_example, save_lucidrains_checkpoint
from tests.support.helpers import TINY_UNET_CONFIG, sample_final
from tests.support.pipelines import PROMPTS, make_scheduler, perturb_weights

pytestmark = pytest.mark.slow  # Importing transformers takes several seconds.

TOLERANCE = 1e-3  # The maximum absolute error of a pixel in [−1, 1].
SEEDS = [3, 4]
STEP_COUNT = 5

TEXT_PIPELINE_FACTORIES = [
    pipelines.make_ldm_text_pipeline,
    pipelines.make_stable_diffusion_pipeline,
    pipelines.make_stable_diffusion_2_pipeline,
]


def run_pipeline(pipeline, *arguments, **options):
    """Return the pipeline's images for `SEEDS`, as (N, C, H, W) in [−1, 1]."""
    images = pipeline(
        *arguments,
        generator=[torch.Generator().manual_seed(seed) for seed in SEEDS],
        num_inference_steps=STEP_COUNT,
        output_type="np",
        **options,
    ).images
    return torch.from_numpy(images).permute(0, 3, 1, 2) * 2 - 1


def sample_images(model, levels=None):
    latents = dd.final(dd.sample(model, dd.noise(model, SEEDS), dd.DDIM(STEP_COUNT), levels=levels))
    return model.decode(latents).clamp(-1, 1)


def compute_max_error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.cpu() - expected.cpu()).abs().max())


def assert_images_match(actual, expected):
    assert (expected.abs() < 1).float().mean() > 0.1, "Clamping would hide any error."
    assert compute_max_error(*expected) > 100 * TOLERANCE, "The images must depend on the noise."
    assert compute_max_error(actual, expected) < TOLERANCE


def test_unconditional_ldm_matches_pipeline():
    pipeline = pipelines.make_ldm_pipeline()
    assert_images_match(sample_images(dd.wrap_pipeline(pipeline)), run_pipeline(pipeline, 2))


@pytest.mark.parametrize("scale", [1, 7.5])
@pytest.mark.parametrize("make_pipeline", TEXT_PIPELINE_FACTORIES)
def test_text_to_image_matches_pipeline(tmp_path, make_pipeline, scale):
    pipeline = make_pipeline(tmp_path)
    model = dd.wrap_pipeline(pipeline, PROMPTS)
    expected = [run_pipeline(pipeline, [prompt] * 2, guidance_scale=scale) for prompt in PROMPTS]
    assert compute_max_error(*expected) > 10 * TOLERANCE, "The images must depend on the prompt."
    for prompt, expected_images in zip(PROMPTS, expected, strict=True):
        assert_images_match(sample_images(dd.guided(model, prompt, scale)), expected_images)


@pytest.mark.parametrize("make_pipeline", TEXT_PIPELINE_FACTORIES)
def test_null_label_matches_empty_prompt_at_another_size(tmp_path, make_pipeline):
    pipeline, size = make_pipeline(tmp_path), {"height": 24, "width": 40}
    expected = run_pipeline(pipeline, ["", ""], guidance_scale=1, **size)
    assert_images_match(sample_images(dd.wrap_pipeline(pipeline, PROMPTS, **size)), expected)


@pytest.mark.parametrize("scale", [1, 4])
@pytest.mark.parametrize(
    ("prompts", "label", "class_index"),
    [(None, 134, 134), (None, "crane", 517), (["goldfish", "tench"], "tench", 0), ([7], "7", 7)],
)
def test_dit_matches_pipeline(prompts, label, class_index, scale):
    pipeline = pipelines.make_dit_pipeline()
    actual = sample_images(dd.guided(dd.wrap_pipeline(pipeline, prompts), label, scale))
    assert_images_match(actual, run_pipeline(pipeline, [class_index] * 2, guidance_scale=scale))
    other_class_images = run_pipeline(pipeline, [class_index + 1] * 2, guidance_scale=scale)
    assert compute_max_error(actual, other_class_images) > 10 * TOLERANCE


def test_stable_diffusion_matches_on_its_default_timesteps(tmp_path):
    """Its default spacing is "leading" with `steps_offset=1`, so it ends at t = 1 instead of 0."""
    pipeline = pipelines.make_stable_diffusion_pipeline(tmp_path)
    pipeline.scheduler = make_scheduler(timestep_spacing="leading", steps_offset=1)
    expected = run_pipeline(pipeline, [PROMPTS[0]] * 2, guidance_scale=7.5)
    model = dd.guided(dd.wrap_pipeline(pipeline, PROMPTS), PROMPTS[0], 7.5)
    assert_images_match(sample_images(model, levels=[801, 601, 401, 201, 1]), expected)


class FlowNetwork(torch.nn.Module):
    """A diffusers UNet, whose timestep is 1000 τ as in Stable Diffusion 3."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.unet = perturb_weights(diffusers.UNet2DModel(**TINY_UNET_CONFIG))

    def forward(self, u, tau):
        return self.unet(u, 1000 * tau).sample


@pytest.mark.parametrize("levels", [[998, 799, 599, 399, 199], [998, 950, 700, 20, 0], [499]])
def test_ddim_on_flow_matches_euler_scheduler(levels):
    """The scheduler starts at τ = 1 by default, where ε̂ does not determine x̂₀, so it gets our τ."""
    network, scheduler = FlowNetwork(), diffusers.FlowMatchEulerDiscreteScheduler()
    model = dd.wrap(network, dd.Schedule.flow(), (3, 16, 16), prediction="flow")
    taus = [(t + 1) / 1000 for t in levels]
    u = dd.noise(model, SEEDS)
    x_T = u / (taus[0] ** 2 + (1 - taus[0]) ** 2) ** 0.5  # The same state, at unit variance.
    scheduler.set_timesteps(sigmas=taus)
    for timestep in scheduler.timesteps:
        u = scheduler.step(network.unet(u, timestep).sample, timestep, u).prev_sample
    assert_images_match(dd.final(dd.sample(model, x_T, dd.DDIM(), levels=levels)), u)


@pytest.mark.parametrize("objective", ["pred_noise", "pred_v", "pred_x0"])
@pytest.mark.parametrize("beta_schedule", ["linear", "cosine", "sigmoid"])
def test_lucidrains_example_matches_package_ddim(tmp_path, objective, beta_schedule):
    """The package clips x̂₀, and starts at T − 1 even where ᾱ is too small for an ε-network."""
    constants, diffusion = save_lucidrains_checkpoint(
        tmp_path, objective=objective, beta_schedule=beta_schedule, sampling_timesteps=STEP_COUNT
    )
    model = load_example("lucidrains_unet", tmp_path, constants)
    torch.manual_seed(0)
    # Every state is compared, since a random ε-network's final image is almost entirely clipped.
    expected = diffusion.sample(batch_size=2, return_all_timesteps=True)[:, 1:] * 2 - 1
    x_T = torch.randn(2, *model.shape, generator=torch.Generator().manual_seed(0))
    # The cosine schedule's √ᾱ is 5e-5 at t = 999, where x̂₀ from a float32 ε̂ is off by about 1e-3.
    steps = dd.sample(model, x_T.double(), dd.DDIM(clip=True), levels=[999, 799, 599, 399, 199])
    assert_images_match(torch.stack([step.x_next for step in steps], dim=1), expected)


def test_lucidrains_example_matches_package_ddpm(tmp_path):
    constants, diffusion = save_lucidrains_checkpoint(tmp_path, timesteps=20)
    model = load_example("lucidrains_unet", tmp_path, constants)
    torch.manual_seed(0)
    expected = diffusion.sample(batch_size=2) * 2 - 1
    torch.manual_seed(0)  # Without seeds, both draw the per-step noise from the global generator.
    actual = sample_final(model, torch.randn(2, *model.shape), dd.DDPM(clip=True))
    assert_images_match(actual, expected)
