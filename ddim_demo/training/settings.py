"""Training hyperparameters. Each field is a flag of `ddim-demo train`."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import field_validator

from ddim_demo.diffusion.noise import MAX_SEED
from ddim_demo.diffusion.parameterization import parse_prediction_type
from ddim_demo.models.checkpoint.scheduler_config import ScheduleConfig
from ddim_demo.models.unet.config import UNetConfig
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.settings import Settings, define_setting
from ddim_demo.utils.validation import parse_integers

DEFAULT_STEP_COUNT = 20_000
ATTENTION_RESOLUTION = 8  # Blocks at this resolution have attention, as does the middle block.
# These fields may change when a run is resumed. All others are part of its identity.
RESUMABLE_FIELDS = {
    "steps",
    "minutes",
    "save_every",
    "compile",
    "half",
    "rate",
    "dropout",
    "focus",
    "low_levels",
}
# With --from, the pretrained model determines these fields.
PRETRAINED_MODEL_FIELDS = {
    "patch_size",
    "grey",
    "widths",
    "blocks",
    "groups",
    "prediction",
    "schedule",
}
FINE_TUNING_LEARNING_RATE = 0.004


class TrainingSettings(Settings):
    """The architecture, augmentation, optimizer and budget of a training run."""

    steps: int | None = define_setting(
        None,
        tr("Steps"),
        f"Stop after this many optimiser steps; {DEFAULT_STEP_COUNT} without --steps or --minutes.",
        1,
        10**9,
    )
    minutes: float | None = define_setting(
        None,
        tr("Minutes"),
        "Stop after this training time, summed over resumed sessions.",
        0.001,
        10**6,
    )
    # None keeps the size of the --from model.
    size: int | None = define_setting(
        64,
        tr("Size"),
        "The side in pixels to which images are cropped and resized. With --from, the default is "
        "that model's.",
        4,
        1024,
    )
    patch_size: int = define_setting(
        1,
        tr("Patch size"),
        "The side in pixels of the patches that are stacked into channels (space-to-depth).",
        1,
        8,
    )
    crop: float = define_setting(
        1.0, tr("Crop"), "Random crops keep at least this fraction of the image's side.", 0.5, 1
    )
    dropout: float = define_setting(
        0.0, tr("Dropout"), "Dropout probability in residual blocks.", 0, 0.9
    )
    grey: bool = define_setting(False, tr("Greyscale"), "Train on one channel instead of three.")
    flip: bool = define_setting(
        False, tr("Flip"), "Augment with random horizontal flips, which suits faces but not text."
    )
    classes: bool = define_setting(
        False, tr("Classes"), "Train a class-conditional model, with one class per subdirectory."
    )
    mirror: bool = define_setting(
        False, tr("Mirror"), "Also input the horizontally flipped image, which helps with symmetry."
    )
    focus: str = define_setting(
        "", tr("Focus"), "A mask image whose white pixels have 5 times the weight in the loss."
    )
    low_levels: bool = define_setting(
        False, tr("Low timesteps"), "Sample 3/4 of the training timesteps from t < T/2."
    )
    widths: str = define_setting(
        "16,48,80,128,128",
        tr("Widths"),
        "Comma-separated channel counts, from the highest resolution down.",
    )
    blocks: int = define_setting(1, tr("Blocks"), "Residual blocks at each resolution.", 1, 8)
    groups: int = define_setting(8, tr("Groups"), "The group count of each GroupNorm layer.", 1, 64)
    prediction: Literal["v", "epsilon"] = define_setting(
        "v", tr("Prediction"), "The training target: v, or the noise ε."
    )
    schedule: Literal["linear", "cosine"] = define_setting(
        "linear", tr("Schedule"), "The noise schedule β_t."
    )
    batch: int = define_setting(16, tr("Batch size"), "Images per step in each process.", 1, 4096)
    rate: float = define_setting(
        0.01,
        tr("Learning rate"),
        "Muon's learning rate; AdamW uses a fifth of it. With --from, the default is "
        f"{FINE_TUNING_LEARNING_RATE}.",
        1e-6,
        1,
    )
    seed: int = define_setting(
        0, tr("Seed"), "The seed of the initial weights and of every batch.", 0, MAX_SEED
    )
    save_every: float = define_setting(
        120, tr("Save interval"), "Seconds between checkpoints.", 0, 10**6
    )
    half: bool = define_setting(False, tr("Half precision"), "Store the weights in float16.")
    compile: bool = define_setting(
        False, tr("Compile"), "Use torch.compile, which needs a C++ compiler."
    )

    @field_validator("widths")
    @classmethod
    def _normalize_widths(cls, widths: str) -> str:
        return ",".join(map(str, parse_integers(tr("Widths"), widths)))

    @classmethod
    def from_fine_tuning_values(cls, values: Mapping[str, Any]) -> Self:
        """Validate the flags of a --from run, which defaults to a lower learning rate.

        Raises:
            UserError: If `values` contains one of `PRETRAINED_MODEL_FIELDS`.
        """
        conflicting_fields = sorted(PRETRAINED_MODEL_FIELDS & values.keys())
        if conflicting_fields:
            raise UserError(
                tr(
                    "--{flag} cannot be given with --from, since the pretrained model determines "
                    "it.",
                    flag=conflicting_fields[0].replace("_", "-"),
                )
            )
        return cls.from_values({"rate": FINE_TUNING_LEARNING_RATE, "size": None, **values})

    def resize_config(self, source: UNetConfig) -> UNetConfig:
        """Return the pretrained config `source` at `size`. The weights do not depend on it."""
        if self.size is None:
            return source
        grid_size = self._get_grid_size(source.patch_size, len(source.block_out_channels))
        return source.model_copy(update={"sample_size": grid_size})

    def _get_grid_size(self, patch_size: int, resolution_count: int) -> int:
        """Return `size` in patches, and check that every downsampling can halve it."""
        assert self.size is not None
        divisor = patch_size * 2 ** (resolution_count - 1)
        if self.size % divisor:
            raise UserError(
                tr(
                    "--size {size} must be a multiple of {divisor}, for a network of {count} "
                    "resolutions (--widths) and patch size {patch_size}. Use --size {suggestion}.",
                    size=self.size,
                    divisor=divisor,
                    count=resolution_count,
                    patch_size=patch_size,
                    suggestion=math.ceil(self.size / divisor) * divisor,
                )
            )
        return self.size // patch_size

    def build_unet_config(self) -> UNetConfig:
        """Build the config of a new network, without classes or a mirrored input."""
        widths = parse_integers(tr("Widths"), self.widths)
        if widths[0] % 2 or any(not width or width % self.groups for width in widths):
            raise UserError(
                tr(
                    "--widths {widths} must be positive multiples of --groups {groups}, and the "
                    "first must be even.",
                    widths=self.widths,
                    groups=self.groups,
                )
            )
        grid_size = self._get_grid_size(self.patch_size, len(widths))
        channels = (1 if self.grey else 3) * self.patch_size**2
        resolutions = [grid_size // 2**depth for depth in range(len(widths))]
        prefixes = [
            "Attn" if resolution == ATTENTION_RESOLUTION else "" for resolution in resolutions
        ]
        return UNetConfig.parse(
            {
                "sample_size": grid_size,
                "in_channels": channels,
                "out_channels": channels,
                "block_out_channels": widths,
                "down_block_types": [f"{prefix}DownBlock2D" for prefix in prefixes],
                "up_block_types": [f"{prefix}UpBlock2D" for prefix in reversed(prefixes)],
                "layers_per_block": self.blocks,
                "attention_head_dim": None,
                "norm_num_groups": self.groups,
                "attn_norm_num_groups": self.groups,
                "resnet_time_scale_shift": "scale_shift",
            }
            | ({"_patch_size": self.patch_size} if self.patch_size > 1 else {})
        )

    def build_schedule_config(self) -> ScheduleConfig:
        """Build the scheduler config of a new network."""
        return ScheduleConfig(
            num_train_timesteps=1000,
            beta_schedule="linear" if self.schedule == "linear" else "squaredcos_cap_v2",
            beta_start=1e-4,
            beta_end=0.02,
            prediction_type=parse_prediction_type(self.prediction),
        )

    def get_identity(self) -> dict[str, Any]:
        """Return the settings that a resumed run must match."""
        return self.model_dump(exclude=RESUMABLE_FIELDS)

    def compute_progress(self, step: int, elapsed_seconds: float) -> float:
        """Return the used fraction of `steps` or of `minutes`, whichever is larger, in [0, 1]."""
        time_fraction = elapsed_seconds / 60 / self.minutes if self.minutes else 0
        max_steps = self.steps or (None if self.minutes else DEFAULT_STEP_COUNT)
        step_fraction = step / max_steps if max_steps else 0
        return min(max(step_fraction, time_fraction), 1)
