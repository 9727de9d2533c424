"""The config of diffusers' `UNet2DModel`: which keys are supported, ignored or rejected.

The defaults are those of diffusers, since older files omit the keys that were added later.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from ddim_demo.models.config_file import ConfigFile
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr

DownBlockType = Literal["DownBlock2D", "AttnDownBlock2D", "ResnetDownsampleBlock2D"]
UpBlockType = Literal["UpBlock2D", "AttnUpBlock2D", "ResnetUpsampleBlock2D"]

MAX_ACTIVATION_SIZE = 2**24  # Number of values in the first layer's output for one batch.
DEFAULT_CLASS_COUNT = 1000  # For class_embed_type "timestep", which accepts any class index.


class UNetConfig(ConfigFile):
    """The architecture of a UNet, as stored in its `config.json`."""

    ignored = frozenset(
        {"dropout"}  # Disabled during sampling.
        | {"decay", "min_decay", "inv_gamma", "power", "use_ema_warmup"}  # EMA state in unet_ema.
        | {"optimization_step", "update_after_step"}
    )

    sample_size: PositiveInt | tuple[PositiveInt, PositiveInt]
    in_channels: int = 3
    out_channels: int = 3
    block_out_channels: tuple[PositiveInt, ...] = Field((224, 448, 672, 896), min_length=1)
    down_block_types: tuple[DownBlockType, ...] = ("DownBlock2D", *("AttnDownBlock2D",) * 3)
    up_block_types: tuple[UpBlockType, ...] = (*("AttnUpBlock2D",) * 3, "UpBlock2D")
    layers_per_block: PositiveInt = 2
    attention_head_dim: PositiveInt | None = 8
    add_attention: bool = True
    norm_num_groups: PositiveInt = 32
    attn_norm_num_groups: PositiveInt | None = None  # Applies only to the mid block.
    norm_eps: float = 1e-5
    downsample_padding: Literal[0, 1] = 1
    center_input_sample: bool = False
    flip_sin_to_cos: bool = True
    freq_shift: int = 0
    time_embedding_dim: PositiveInt | None = None
    resnet_time_scale_shift: Literal["default", "scale_shift"] = "default"
    num_class_embeds: PositiveInt | None = None

    # Few checkpoints change these defaults.
    act_fn: Literal["silu", "swish", "mish", "gelu", "relu"] = "silu"
    time_embedding_type: Literal["positional", "learned", "fourier"] = "positional"
    num_train_timesteps: PositiveInt | None = None  # Size of a learned time embedding.
    class_embed_type: Literal["timestep", "identity"] | None = None
    mid_block_type: Literal["UNetMidBlock2D"] | None = "UNetMidBlock2D"
    mid_block_scale_factor: Annotated[float, Field(ge=1, le=1)] = 1
    downsample_type: Literal["conv", "resnet"] = "conv"  # Applies only to attention blocks.
    upsample_type: Literal["conv", "resnet"] = "conv"

    # Extensions of this project. diffusers ignores keys that start with an underscore.
    # The input is x concatenated with x.flip(3) along the channels.
    mirrored_input: bool = Field(False, alias="_mirrored_input")
    # Each patch of patch_size² pixels is rearranged into channels. sample_size counts patches.
    patch_size: PositiveInt = Field(1, alias="_patch_size")
    # If there is one name fewer than classes, the last class is the null class.
    class_names: tuple[str, ...] | None = Field(None, alias="_labels", min_length=1)

    @property
    def grid_size(self) -> tuple[int, int]:
        """Height and width of the first layer's input, in patches."""
        size = self.sample_size
        return (size, size) if isinstance(size, int) else size

    @property
    def patch_channels(self) -> int:
        """Number of values in one patch of the image, and so of the prediction."""
        return self.in_channels // (2 if self.mirrored_input else 1)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Shape (C, H, W) of one image."""
        height, width = (self.patch_size * size for size in self.grid_size)
        return self.patch_channels // self.patch_size**2, height, width

    @property
    def class_count(self) -> int:
        """Number of classes, including the null class.

        It is 0 for class_embed_type "identity", whose embeddings are not in the checkpoint.
        """
        if self.class_embed_type == "timestep":
            default_count = self.num_train_timesteps or DEFAULT_CLASS_COUNT
            return self.num_class_embeds or len(self.class_names or ()) or default_count
        return 0 if self.class_embed_type else self.num_class_embeds or 0

    @property
    def labels(self) -> tuple[str, ...]:
        """The class names, which default to the class indices."""
        return self.class_names or tuple(map(str, range(self.class_count)))

    @property
    def has_null_class(self) -> bool:
        """Whether the last class is the null class of classifier-free guidance."""
        return self.class_count == len(self.labels) + 1

    @property
    def max_batch_size(self) -> int:
        """Largest batch for one network call, which bounds the memory of the activations."""
        height, width = self.grid_size
        return max(MAX_ACTIVATION_SIZE // (self.block_out_channels[0] * height * width), 1)

    @property
    def timestep_feature_count(self) -> int:
        """Dimension of the output of `time_proj`."""
        return self.block_out_channels[0] * (2 if self.time_embedding_type == "fourier" else 1)

    @property
    def time_channels(self) -> int:
        """Dimension of the time embedding."""
        return self.time_embedding_dim or 4 * self.block_out_channels[0]

    @property
    def estimated_gflop(self) -> float:
        """Cost of one network call on one image, accurate to about a third."""
        patch_count = self.grid_size[0] * self.grid_size[1]
        block_costs = (
            patch_count / 4**depth * channels**2
            for depth, channels in enumerate(self.block_out_channels)
        )
        return 110 * (self.layers_per_block + 1) * sum(block_costs) / 1e9

    @property
    def mid_attention_group_count(self) -> int | None:
        """Number of GroupNorm groups in the mid block's attention, or None for no GroupNorm.

        With "scale_shift", diffusers omits this layer unless `attn_norm_num_groups` is set.
        """
        default_count = self.norm_num_groups if self.resnet_time_scale_shift == "default" else None
        return self.attn_norm_num_groups or default_count

    def uses_resnet_resampling(self, block_type: DownBlockType | UpBlockType) -> bool:
        """Return whether `block_type` resamples in a residual block instead of a convolution."""
        resampling_type = self.downsample_type if "Down" in block_type else self.upsample_type
        return "Resnet" in block_type or ("Attn" in block_type and resampling_type == "resnet")

    def simplify(self) -> Self:
        """Return a copy with no learned variance, and with a lookup table as class embedding."""
        simplified_values = {
            "out_channels": self.patch_channels,
            "class_embed_type": None,
            "num_class_embeds": self.class_count or None,
        }
        changes = {
            name: value for name, value in simplified_values.items() if value != getattr(self, name)
        }
        return self.model_copy(update=changes)

    def list_warnings(self) -> list[str]:
        """Return a phrase for each feature of the checkpoint that `simplify` approximates."""
        conditions = {
            tr("learned variance replaced by a fixed one"): self.out_channels > self.patch_channels,
            tr("class embedding set to zero"): self.class_embed_type == "identity",
        }
        return [warning for warning, applies in conditions.items() if applies]

    @model_validator(mode="before")
    @classmethod
    def _require_sample_size(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("sample_size") is None:
            raise UserError(
                "sample_size is missing from the UNet's config.json. "
                "Set it to the size of the training images, in pixels."
            )
        return values

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        self._check_image_channels()
        self._check_class_names()
        self._check_blocks()
        return self

    def _check_image_channels(self) -> None:
        grayscale_channels = self.patch_size**2 * (2 if self.mirrored_input else 1)
        if self.in_channels not in (grayscale_channels, 3 * grayscale_channels):
            raise UserError(
                f"in_channels must be {grayscale_channels} (grayscale) or "
                f"{3 * grayscale_channels} (RGB), got {self.in_channels}. "
                "Latents and other inputs are not supported."
            )
        if self.out_channels not in (self.patch_channels, 2 * self.patch_channels):
            raise UserError(
                f"out_channels must be {self.patch_channels}, or {2 * self.patch_channels} with a "
                f"learned variance, for in_channels = {self.in_channels}, got {self.out_channels}."
            )

    def _check_class_names(self) -> None:
        distinct_count = len(set(self.labels))
        has_duplicates = distinct_count < len(self.labels)
        if self.class_count - distinct_count not in (0, 1) or has_duplicates or "" in self.labels:
            raise UserError(
                "_labels must have a distinct, non-empty name for each of num_class_embeds = "
                f"{self.num_class_embeds} classes, or for all but the last, got "
                f"{list(self.labels)!r:.80}."
            )

    def _check_blocks(self) -> None:
        block_channels = self.block_out_channels
        lengths = len(block_channels), len(self.down_block_types), len(self.up_block_types)
        if len(set(lengths)) > 1:
            raise UserError(
                "block_out_channels, down_block_types and up_block_types must have the same "
                f"length, got lengths {lengths}."
            )
        if block_channels[0] % 2 or any(count % self.norm_num_groups for count in block_channels):
            raise UserError(
                f"block_out_channels must be multiples of norm_num_groups = {self.norm_num_groups}"
                f", and the first must be even, got {block_channels}."
            )
        downsampling_factor = 2 ** (len(block_channels) - 1)
        if any(size % downsampling_factor for size in self.grid_size):
            raise UserError(
                f"sample_size must be a multiple of {downsampling_factor} for a network with "
                f"{len(block_channels)} resolutions, got {self.sample_size}."
            )
