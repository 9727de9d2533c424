"""An adapter from diffusers' LDM, DiT and Stable Diffusion pipelines, which it does not import."""

import copy
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from ddim_demo.models.checkpoint.scheduler_config import ScheduleConfig
from ddim_demo.models.class_labels import MAX_LABEL_LENGTH, check_distinct
from ddim_demo.models.device import lock_device, use_ieee_float32
from ddim_demo.models.user_function import use_eval_mode
from ddim_demo.models.wrapped import DEFAULT_NAME, WrappedModel, wrap
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.validation import check_display_name, check_integer, quote_value

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _ComponentNames:
    """The attributes of a pipeline that hold its modules."""

    network: str
    autoencoder: str
    text_encoder: str | None = None


COMPONENT_NAMES = {
    "LDMPipeline": _ComponentNames("unet", "vqvae"),
    "LDMTextToImagePipeline": _ComponentNames("unet", "vqvae", "bert"),
    "DiTPipeline": _ComponentNames("transformer", "vae"),
    "StableDiffusionPipeline": _ComponentNames("unet", "vae", "text_encoder"),
}
# A UNet with any of these needs another input, such as LCM's guidance scale or IP-Adapter's image.
EXTRA_INPUT_CONFIG_KEYS = (
    "time_cond_proj_dim",
    "class_embed_type",
    "num_class_embeds",
    "addition_embed_type",
    "encoder_hid_dim_type",
)
LDM_TOKEN_COUNT = 77  # LDMTextToImagePipeline pads to this length, whatever its tokenizer's is.
MAX_IMAGE_SIZE = 2048


def wrap_pipeline(
    pipeline: Any,
    prompts: Sequence[str] | str | None = None,
    *,
    height: int | None = None,
    width: int | None = None,
    name: str = DEFAULT_NAME,
) -> WrappedModel:
    """Wrap a diffusers LDM, DiT or Stable Diffusion 1 or 2 pipeline as a model.

    The model runs the pipeline's network and autoencoder on their current device and in their
    dtype, except that a float16 autoencoder with `force_upcast` is copied to float32. Of the
    scheduler, it uses only the noise schedule and the prediction type. Stable Diffusion's safety
    checker is not run.

    Args:
        pipeline: An `LDMPipeline`, `LDMTextToImagePipeline`, `DiTPipeline` or
            `StableDiffusionPipeline`. Subclasses are not supported.
        prompts: One prompt or several, which become `model.labels`. A text-to-image pipeline
            requires them, and its null label is the empty prompt. For DiT they select classes,
            each by a name in `pipeline.labels` or by its index, and default to all classes.
        height: Image height in pixels, for a text-to-image pipeline. Defaults to the pipeline's.
        width: Image width in pixels, for a text-to-image pipeline. Defaults to the pipeline's.
        name: Name shown on the page and in figures.

    Returns:
        A latent model with an encoder. `dd.guided(model, prompt, scale)` selects a prompt.

    Raises:
        UserError: If the pipeline, its network or its scheduler is not supported, or another
            argument is invalid.

    Example:
        ```python
        model = dd.wrap_pipeline(pipeline, prompts=["a cat", "a dog"])
        dd.figure("compare", dd.guided(model, "a cat", 7.5)).save("compare.png")
        ```
    """
    component_names = _get_component_names(pipeline)
    network = _get_module(pipeline, component_names.network)
    autoencoder = _ScaledAutoencoder(_get_module(pipeline, component_names.autoencoder))
    _check_network_inputs(pipeline, network.config, autoencoder.latent_channels)
    schedule_config = _parse_scheduler_config(pipeline.scheduler)
    is_text_to_image = component_names.text_encoder is not None
    if not is_text_to_image:
        _check_omitted(pipeline, "has a fixed image size", height=height, width=width)
    shape = _compute_latent_shape(network.config, autoencoder.downscale_factor, height, width)

    labels: list[str] | None = None
    if component_names.text_encoder:
        labels = _parse_prompts(prompts)
        text_encoder = _get_module(pipeline, component_names.text_encoder)
        embeddings = _encode_prompts(pipeline, text_encoder, [*labels, ""])
        embeddings = embeddings.to(network.device, network.dtype)
        network = _ConditionedNetwork(network, "encoder_hidden_states", embeddings)
    elif component_names.network == "transformer":
        class_count = network.config.num_embeds_ada_norm  # Also the index of the null class.
        labels, indices = _select_classes(pipeline.labels, class_count, prompts)
        class_indices = torch.tensor([*indices, class_count], device=network.device)
        network = _ConditionedNetwork(network, "class_labels", class_indices)
    else:
        _check_omitted(pipeline, "is unconditional", prompts=prompts)

    if getattr(pipeline, "safety_checker", None) is not None:
        log.warning("wrap_pipeline does not run the safety checker, so images are not filtered.")
    return wrap(
        network,
        schedule_config.build_schedule(),
        shape,
        schedule_config.prediction_type,
        name,
        labels=labels,
        null_label=len(labels) if labels else None,
        decode=autoencoder.decode,
        encode=autoencoder.encode,
    )


class _ConditionedNetwork(nn.Module):
    """Passes row y of `conditions` to `network`, as the argument named `keyword`."""

    conditions: Tensor

    def __init__(self, network: nn.Module, keyword: str, conditions: Tensor) -> None:
        super().__init__()
        self.network, self.keyword = network, keyword
        self.register_buffer("conditions", conditions)

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Any:
        return self.network(x, timestep=t, **{self.keyword: self.conditions[y]})


class _ScaledAutoencoder(nn.Module):
    """A diffusers autoencoder, with its latents scaled as the network expects them."""

    def __init__(self, autoencoder: Any) -> None:
        super().__init__()
        config = autoencoder.config
        # force_upcast declares that the activations can overflow float16.
        needs_float32 = autoencoder.dtype == torch.float16 and config.get("force_upcast")
        self.autoencoder: Any = copy.deepcopy(autoencoder).float() if needs_float32 else autoencoder
        self.scaling_factor: float = config.scaling_factor
        self.latent_channels: int = config.get("vq_embed_dim") or config.latent_channels
        self.downscale_factor: int = 2 ** (len(config.block_out_channels) - 1)

    def decode(self, latents: Tensor) -> Tensor:
        return self.autoencoder.decode(latents / self.scaling_factor).sample

    def encode(self, images: Tensor) -> Tensor:
        """Return the mode of a VAE's posterior, or a VQ model's latents before quantization."""
        output = self.autoencoder.encode(images)
        latents = output.latent_dist.mode() if "latent_dist" in output else output.latents
        return latents * self.scaling_factor


def _get_component_names(pipeline: object) -> _ComponentNames:
    # A subclass may change the network's inputs, and a custom pipeline may reuse a class name.
    pipeline_class = type(pipeline)
    module_name, class_name = pipeline_class.__module__, pipeline_class.__name__
    if class_name in COMPONENT_NAMES and module_name.startswith("diffusers."):
        return COMPONENT_NAMES[class_name]
    actual = f"{module_name}.{class_name}" if class_name in COMPONENT_NAMES else class_name
    raise UserError(
        f"pipeline must be an instance of one of diffusers' {', '.join(COMPONENT_NAMES)}, got "
        f"{actual}. Pass any other network to dd.wrap."
    )


def _get_module(pipeline: object, attribute: str) -> Any:
    module = getattr(pipeline, attribute)
    if module is None:
        raise UserError(f"pipeline.{attribute} must be a module, got None.")
    if any(parameter.is_meta for parameter in module.parameters()):
        raise UserError(
            f"pipeline.{attribute} must have its weights in memory, got weights on the meta "
            "device. Use pipeline.to(device) instead of sequential CPU offloading."
        )
    return module


def _check_network_inputs(pipeline: object, network_config: Any, latent_channels: int) -> None:
    """Raise `UserError` if the network needs more than latents, a timestep and a prompt."""
    class_name = type(pipeline).__name__
    if network_config.in_channels != latent_channels:
        raise UserError(
            f"The network of this {class_name} must take the autoencoder's {latent_channels} "
            f"latent channels, got in_channels={network_config.in_channels}. Inpainting, depth and "
            "upscaling networks are not supported."
        )
    for key in EXTRA_INPUT_CONFIG_KEYS:
        if (value := network_config.get(key)) is not None:
            raise UserError(
                f"The network of this {class_name} has {key}={value!r}, so it needs an input that "
                "wrap_pipeline cannot provide. Pass it to dd.wrap, in a module that adds the input."
            )


def _parse_scheduler_config(scheduler: Any) -> ScheduleConfig:
    if not hasattr(scheduler, "alphas_cumprod"):
        raise UserError(
            "pipeline.scheduler must have a β schedule, as DDIMScheduler does, got "
            f"{type(scheduler).__name__}."
        )
    # The other keys are sampling options, or obsolete keys that diffusers keeps and ignores.
    keys = scheduler.config.keys() & ScheduleConfig.model_fields.keys()
    return ScheduleConfig.parse({key: scheduler.config[key] for key in keys})


def _check_omitted(pipeline: object, reason: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise UserError(
                f"{name} must be omitted, since {type(pipeline).__name__} {reason}, got "
                f"{quote_value(value)}."
            )


def _compute_latent_shape(
    network_config: Any, downscale_factor: int, height: int | None, width: int | None
) -> list[int]:
    sample_size = network_config.sample_size
    default_sizes = [sample_size] * 2 if isinstance(sample_size, int) else sample_size
    shape = [network_config.in_channels, *default_sizes]
    for axis, name, size in ((1, "height", height), (2, "width", width)):
        if size is not None:
            check_integer(name, size, downscale_factor, MAX_IMAGE_SIZE)
            if size % downscale_factor:
                raise UserError(f"{name} must be a multiple of {downscale_factor}, got {size}.")
            shape[axis] = size // downscale_factor
    return shape


def _parse_prompts(prompts: object) -> list[str]:
    prompts = [prompts] if isinstance(prompts, str) else prompts
    if not isinstance(prompts, Sequence) or not prompts:
        raise UserError(
            'prompts must be a non-empty list of strings, such as ["a cat", "a dog"], got '
            f"{quote_value(prompts)}."
        )
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, str) and not prompt.strip():
            raise UserError(
                f"prompts[{index}] must not be blank, got {prompt!r}. The null label is always "
                "added, and a model without dd.guided uses it."
            )
        check_display_name(f"prompts[{index}]", prompt, MAX_LABEL_LENGTH)
    check_distinct("prompts", prompts)
    return list(prompts)


def _encode_prompts(pipeline: Any, text_encoder: Any, prompts: list[str]) -> Tensor:
    """Return the embeddings (N, tokens, channels) that the pipeline computes for `prompts`."""
    tokenizer, device = pipeline.tokenizer, text_encoder.device
    is_ldm = type(pipeline).__name__ == "LDMTextToImagePipeline"
    max_token_count = LDM_TOKEN_COUNT if is_ldm else tokenizer.model_max_length
    for index, prompt in enumerate(prompts):
        # A textual inversion's placeholder can expand to several tokens.
        text = prompt if is_ldm else pipeline.maybe_convert_prompt(prompt, tokenizer)
        if (token_count := len(tokenizer(text, verbose=False).input_ids)) > max_token_count:
            raise UserError(
                f"prompts[{index}] must have at most {max_token_count} tokens, got {token_count} "
                f"in {quote_value(prompt)}."
            )

    def encode_prompt(prompt: str) -> Tensor:
        if is_ldm:
            tokens = tokenizer(prompt, padding="max_length", max_length=max_token_count)
            return text_encoder(torch.tensor([tokens.input_ids], device=device))[0]
        return pipeline.encode_prompt(prompt, device, 1, do_classifier_free_guidance=False)[0]

    with (
        lock_device(device),
        torch.no_grad(),
        use_ieee_float32(device),
        use_eval_mode(text_encoder),
    ):
        return torch.cat([encode_prompt(prompt) for prompt in prompts])


def _select_classes(
    indices_by_name: dict[str, int], class_count: int, prompts: object
) -> tuple[list[str], list[int]]:
    """Return the labels and the class indices that `prompts` selects from a DiT's classes.

    `indices_by_name` has several synonyms for most classes. A name that two classes share, such as
    "crane", maps to the later one, which can leave the earlier one with only its index.
    """
    if prompts is None:
        synonyms = defaultdict(list)
        for name, index in indices_by_name.items():
            synonyms[index].append(name)
        indices = list(range(class_count))
        return [", ".join(synonyms[index]) or str(index) for index in indices], indices
    if isinstance(prompts, list | tuple | range):
        prompts = [str(prompt) if isinstance(prompt, Integral) else prompt for prompt in prompts]
    labels = _parse_prompts(prompts)
    indices_by_label = {str(index): index for index in range(class_count)} | indices_by_name
    for index, label in enumerate(labels):
        if label not in indices_by_label:
            raise UserError(
                f"prompts[{index}] must be a class name in pipeline.labels, or a class index in "
                f"[0, {class_count - 1}], got {quote_value(label)}."
            )
    return labels, [indices_by_label[label] for label in labels]
