"""Tiny diffusers pipelines with random weights, built without any download."""

import json
import string

import diffusers
import torch
import transformers
from diffusers.pipelines.latent_diffusion.pipeline_latent_diffusion import (
    LDMBertConfig,
    LDMBertModel,
)

from tests.support.helpers import TINY_UNET_CONFIG

PROMPTS = ["a cat", "a dog"]
# As in ImageNet, most classes have synonyms, and two are named "crane".
DIT_CLASSES = {0: "tench, Tinca tinca", 1: "goldfish", 134: "crane", 517: "crane", 999: "tissue"}
CLIP_TOKEN_COUNT = 16
# With "trailing", DDIMScheduler visits the timesteps of dd.DDIM if the step count divides T.
SCHEDULER_CONFIG = {
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "clip_sample": False,
    "timestep_spacing": "trailing",
}


def perturb_weights(module, std=0.05):
    """Add noise to every weight, so that no layer is zero or the identity."""
    for weight in module.eval().requires_grad_(False).parameters():
        weight.add_(std * torch.randn_like(weight))
    return module


def make_autoencoder(autoencoder_class=diffusers.AutoencoderKL, block_count=2, **config):
    """Return an autoencoder that divides the image size by 2 ** (block_count − 1)."""
    defaults = {
        "block_out_channels": (8,) * block_count,
        "down_block_types": ("DownEncoderBlock2D",) * block_count,
        "up_block_types": ("UpDecoderBlock2D",) * block_count,
        "norm_num_groups": 4,
        "latent_channels": 4,
        "scaling_factor": 0.7,
    }
    return perturb_weights(autoencoder_class(**defaults | config))


def make_text_unet(**config):
    defaults = TINY_UNET_CONFIG | {
        "sample_size": 8,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "cross_attention_dim": 16,
        "attention_head_dim": 2,
    }
    return perturb_weights(diffusers.UNet2DConditionModel(**defaults | config))


def make_scheduler(**config):
    return diffusers.DDIMScheduler(**SCHEDULER_CONFIG | config)


def make_ldm_pipeline():
    torch.manual_seed(0)
    vqvae = make_autoencoder(diffusers.VQModel, vq_embed_dim=3, num_vq_embeddings=64)
    vqvae.quantize.embedding.weight.normal_(std=20)  # The scale of a random UNet's samples.
    unet = perturb_weights(diffusers.UNet2DModel(**TINY_UNET_CONFIG | {"sample_size": 8}))
    return diffusers.LDMPipeline(vqvae, unet, make_scheduler(beta_start=0.0015, beta_end=0.0195))


def make_ldm_text_pipeline(directory):
    torch.manual_seed(0)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "dog"]
    (directory / "vocab.txt").write_text("\n".join(tokens))
    config = LDMBertConfig(
        vocab_size=len(tokens),
        d_model=16,
        encoder_layers=1,
        encoder_ffn_dim=16,
        encoder_attention_heads=2,
        head_dim=8,
    )
    return diffusers.LDMTextToImagePipeline(
        make_autoencoder(block_count=4),  # This pipeline requires a downscale factor of 8.
        perturb_weights(LDMBertModel(config), std=0.5),
        transformers.BertTokenizer.from_pretrained(directory),
        make_text_unet(sample_size=4),
        make_scheduler(beta_schedule="linear"),
    )


def make_dit_pipeline():
    torch.manual_seed(0)
    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, out_channels=8, num_layers=2, sample_size=8
    )
    scheduler = make_scheduler(beta_schedule="linear", beta_start=1e-4, beta_end=0.02)
    return diffusers.DiTPipeline(
        perturb_weights(transformer), make_autoencoder(), scheduler, DIT_CLASSES
    )


def make_stable_diffusion_pipeline(directory, prediction_type="epsilon", **unet_config):
    """Return a pipeline whose tokenizer has one token for each letter."""
    torch.manual_seed(0)
    tokens = [letter + suffix for letter in string.ascii_lowercase for suffix in ("", "</w>")]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    (directory / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    (directory / "merges.txt").write_text("#version: 0.2\n")
    config = transformers.CLIPTextConfig(
        vocab_size=len(tokens),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=CLIP_TOKEN_COUNT,
        bos_token_id=len(tokens) - 2,
        eos_token_id=len(tokens) - 1,
    )
    return diffusers.StableDiffusionPipeline(
        make_autoencoder(),
        perturb_weights(transformers.CLIPTextModel(config), std=0.5),
        transformers.CLIPTokenizer.from_pretrained(directory, model_max_length=CLIP_TOKEN_COUNT),
        make_text_unet(**unet_config),
        make_scheduler(prediction_type=prediction_type, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def make_stable_diffusion_2_pipeline(directory):
    return make_stable_diffusion_pipeline(directory, "v_prediction", use_linear_projection=True)
