"""The base class of all models, and its metadata."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from ddim_demo.diffusion.denoiser import check_batch, needs_derivative
from ddim_demo.diffusion.guidance import count_guidance_calls
from ddim_demo.diffusion.schedule import Schedule
from ddim_demo.models.autoencoder import Autoencoder
from ddim_demo.models.device import lock_device
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.fingerprint import Fingerprint
from ddim_demo.utils.i18n import join_with_dots, tr
from ddim_demo.utils.validation import check_integer

# A larger √ᾱ at the first timestep causes a warning. It is 0.006 for the DDPM paper's schedule,
# 0.055 for ε-prediction on the cosine schedule, and 0.068 for Stable Diffusion, whose resulting
# bias is described by Lin et al. 2023.
MAX_INITIAL_SIGNAL = 0.06


@dataclass(frozen=True)
class Provenance:
    """A model's identity, and the files and overrides that it was loaded from."""

    identity: str  # Models with equal identities compute the same function.
    overrides: dict[str, Any] = field(default_factory=dict)  # See `Model.overrides`.
    source_files: tuple[Path, ...] = ()  # Absolute paths of the checkpoint's files.
    is_persistent: bool = True  # Whether `identity` is valid in other processes, and so on disk.


@dataclass(frozen=True)
class Execution:
    """A model's precision, cost and concurrency. See `execution.select_execution_mode`."""

    precision: str  # The requested precision.
    compute_dtype: str  # The dtype that `precision` resolved to.
    estimated_gflop: float  # Cost of one network call on one image.
    max_concurrency: int = 1  # Number of runs that may use the device at the same time.


@dataclass(frozen=True)
class Guidance:
    """The class label and the guidance scale of a model. Both are None without guidance."""

    label: str | None = None
    scale: float | None = None

    @property
    def network_call_count(self) -> int:
        """Network evaluations (NFE) per noise prediction."""
        return 1 if self.scale is None else count_guidance_calls(self.scale)


@dataclass(eq=False, repr=False)
class Model:
    """A `Denoiser` that can be cached, queued and recorded. `model(x, t)` returns ε̂.

    Samplers need only `schedule`, `shape`, `device` and the call. Subclasses implement
    `predict_eps`.

    Attributes:
        name: The name that clients see, so never a path.
        schedule: The noise schedule that the network was trained on.
        shape: The shape of one state x_t, such as (3, 64, 64), or (4, 32, 32) for latents.
        device: The device that the network runs on.
        labels: The class names, without the null class.
        null_label: The index of the unconditional class, which guidance requires.
        autoencoder: The autoencoder of a latent model, or None in pixel space.
    """

    name: str
    schedule: Schedule
    shape: tuple[int, ...]
    device: torch.device
    provenance: Provenance
    execution: Execution
    labels: tuple[str, ...] = ()
    null_label: int | None = None
    guidance: Guidance = field(default_factory=Guidance)
    autoencoder: Autoencoder | None = None

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape of one decoded sample, which is `shape` in pixel space."""
        return self.autoencoder.image_shape if self.autoencoder else self.shape

    @property
    def can_encode(self) -> bool:
        """Whether `encode` is available. It is, except for a latent model without an encoder."""
        return self.autoencoder is None or self.autoencoder.has_encoder

    @property
    def overrides(self) -> dict[str, Any]:
        """The keywords of `load` that overrode the checkpoint's configs, as JSON values."""
        return self.provenance.overrides

    @property
    def cache_key(self) -> tuple[str, str, str, int]:
        """A key that is equal only for models with bitwise equal outputs."""
        compute_dtype, concurrency = self.execution.compute_dtype, self.execution.max_concurrency
        return self.provenance.identity, self.device.type, compute_dtype, concurrency

    @property
    def has_null_class(self) -> bool:
        """Whether the model can make the unconditional prediction that guidance requires."""
        return self.null_label is not None

    @property
    def class_indices(self) -> list[int]:
        """The network's class index for each of `labels`."""
        class_count = len(self.labels) + self.has_null_class
        return [index for index in range(class_count) if index != self.null_label]

    @property
    def base(self) -> "Model":
        """This model without its class label and guidance."""
        return self

    @property
    def in_float32(self) -> "Model":
        """This model in float32, for computations that amplify rounding error."""
        return self

    @property
    def shared(self) -> "Model":
        """This model in throughput mode, for concurrent runs.

        A single run is slower in this mode, and its floating-point rounding differs.
        """
        return self

    def resolve_identity(self) -> "Model":
        """Return this model with an `identity` that is a valid cache key for one request.

        Only a wrapped network can change after the model is created, so other models return self.
        """
        return self

    def bind_source_file(self, source_file: Path) -> "Model":
        """Return this model for a caller that never modifies it, and that got it from a file."""
        source_files = *self.provenance.source_files, source_file
        return self._copy_with(provenance=replace(self.provenance, source_files=source_files))

    def copy_with_name(self, name: str) -> "Model":
        """Return the same model, with the same identity, under another public name."""
        return self._copy_with(name=name)

    def _copy_with(self, **changes: object) -> Self:
        variant = copy.copy(self)
        vars(variant).update(changes)
        return variant

    def __call__(self, x: Tensor, t: int) -> Tensor:
        """Predict the noise ε̂ in `x`.

        Args:
            x: Floating-point batch of shape (N, *shape).
            t: Timestep in [0, T − 1], as an integer or a one-element tensor.

        Returns:
            ε̂ on the model's device, with the shape of `x` and at least float32 precision.
        """
        t = t.item() if isinstance(t, Tensor) and t.numel() == 1 else t  # type: ignore[assignment]
        check_integer("t", t, 0, self.schedule.T - 1)
        check_batch(self.shape, x)
        with lock_device(self.device):
            x = x.to(self.device, torch.promote_types(x.dtype, torch.float32))
            return self.predict_eps(x if needs_derivative(x) else x.detach(), int(t))

    def predict_eps(self, x: Tensor, t: int, label: int | None = None) -> Tensor:
        """Return ε̂ for arguments that the caller has validated.

        Args:
            x: Batch of shape (N, *shape) on the model's device.
            t: Timestep in [0, T − 1].
            label: One of `class_indices`, or None for the unconditional prediction.
        """
        raise NotImplementedError

    def resolve_class_index(self, label: int | None) -> int | None:
        """Return the index to pass to the network for `label`, or None if it has no classes."""
        if label is None and self.labels and not self.has_null_class:
            raise UserError(
                f"{self.name} is class-conditional and needs a label: use dd.guided(model, label). "
                "If it was trained with a null class, pass that index as null_label=."
            )
        return self.null_label if label is None else label

    def decode(self, x: Tensor) -> Tensor:
        """Convert states to images. In pixel space, this returns `x`.

        Args:
            x: Floating-point batch of shape (N, *shape).

        Returns:
            Images of shape (N, *image_shape) on the device of `x`, nominally in [−1, 1].
        """
        check_batch(self.shape, x)
        return self.autoencoder.decode(x) if self.autoencoder else x

    def encode(self, images: Tensor) -> Tensor:
        """Convert images to x₀. In pixel space, this returns `images`.

        Args:
            images: Floating-point batch of shape (N, *image_shape), in [−1, 1].

        Returns:
            A batch of shape (N, *shape), on the device of `images`.

        Raises:
            UserError: If the model has a decoder and no encoder.
        """
        if not self.can_encode:
            raise UserError(f"{self.name} has no encoder. Pass encode= to dd.wrap.")
        check_batch(self.image_shape, images, "images")
        return self.autoencoder.encode(images) if self.autoencoder else images

    def decode_cached(self, states: Sequence[Tensor]) -> list[Tensor]:
        """Decode batches that are never modified, such as job results. Each is decoded once."""
        return self.autoencoder.decode_cached(states) if self.autoencoder else list(states)

    def compute_fingerprint(self, label: int | None = None) -> Fingerprint | None:
        """Return a wrapped model's fingerprint for class `label`. Other models need none."""
        return None

    def get_class_identity(self, label: int) -> str:
        """Return the identity of this model given class `label`."""
        return f"{self.provenance.identity} {label}"

    def list_warnings(self) -> list[str]:
        """Return short translatable phrases about conditions that affect the samples."""
        first_timestep, warnings = self.schedule.top, []
        if first_timestep < self.schedule.T - 1:
            warnings.append(tr("sampling starts at t = {t}", t=first_timestep))
        signal_scale = math.sqrt(self.schedule.alpha_bar(first_timestep))
        if signal_scale > MAX_INITIAL_SIGNAL:
            warnings.append(
                tr(
                    "√ᾱ = {signal:.2f} at t = {t}, not 0: starting from pure noise biases every "
                    "sampler towards grey, deterministic ones most",
                    signal=signal_scale,
                    t=first_timestep,
                )
            )
        return warnings

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):
            raise UserError(
                f"Model.{name} cannot be changed, since the backend and cached results depend on "
                "it. Edit the checkpoint's config, and load it again."
            )
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: object) -> Self:
        # Models are immutable, and a deep-copied sampler may reference one.
        return self

    def describe(self) -> str:
        """Return the name, device, compute dtype and warnings as one translatable line."""
        summary = tr("{name} on {device}", name=self.name, device=self.device.type.upper())
        return join_with_dots([summary, self.execution.compute_dtype, *self.list_warnings()])

    def __repr__(self) -> str:
        # Convert the `Phrase` to a plain str, since some tools cannot serialize the subclass.
        return str.__str__(self.describe())
