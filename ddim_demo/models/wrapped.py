"""An adapter from any PyTorch module or function to `Model`."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn

from ddim_demo.diffusion.equivalences import compute_coordinate_scale, compute_tau
from ddim_demo.diffusion.noise import sample_gaussian
from ddim_demo.diffusion.parameterization import PREDICTION_TYPES_BY_NAME, to_eps
from ddim_demo.diffusion.schedule import Schedule
from ddim_demo.models.autoencoder import Autoencoder
from ddim_demo.models.base import Execution, Model, Provenance
from ddim_demo.models.class_labels import parse_labels
from ddim_demo.models.device import lock_device, measure_gflop, select_device
from ddim_demo.models.user_function import UserFunction
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.fingerprint import Fingerprint, hash_tensors
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.validation import check_choice, check_display_name, quote_value

DEFAULT_NAME = "mine"
MAX_BATCH_SIZE = 16
MAX_REPEAT_ERROR = 2e-3  # Relative. GPU kernels can round differently from call to call.


def wrap(
    network: Callable[..., Any],
    schedule: Schedule,
    shape: Sequence[int],
    prediction: str = "epsilon",
    name: str = DEFAULT_NAME,
    device: str | torch.device | None = None,
    *,
    labels: Sequence[str] | int | None = None,
    null_label: int | None = None,
    decode: Callable[[Tensor], Any] | None = None,
    encode: Callable[[Tensor], Any] | None = None,
) -> "WrappedModel":
    """Wrap a module or a function as a model.

    Args:
        network: Called as `network(x, t)` with a batch (N, *shape) and a LongTensor (N,) of
            timesteps in [0, T − 1]. With `labels`, it also gets a LongTensor (N,) of class indices.
            Returns a tensor of the batch's shape, or an object with one in `.sample`. An output
            with twice the channels has a learned variance in its second half, which is ignored.
        schedule: The noise schedule that the network was trained with.
        shape: Shape of one sample, such as (3, 64, 64), or of one latent, such as (4, 32, 32).
        prediction: What the network predicts: "epsilon", "v", "sample" or "flow". A flow network
            is called as `network(u, τ)` at u = (1 − τ)·x₀ + τ·ε, with τ as float32 (N,) in (0, 1],
            and returns ε − x₀.
        name: Name shown on the page and in figures.
        device: Device of the network's input. Defaults to that of a module's parameters.
        labels: The class names in index order, or their count. Neither includes the null class.
        null_label: The class index that means "no class", from 0 to the number of `labels`.
            Enables classifier-free guidance.
        decode: Maps latents (N, *shape) to images (N, 1 or 3, H, W) in [−1, 1].
        encode: The deterministic reverse of `decode`. Inversion and editing of images need it.

    Raises:
        UserError: If an argument is invalid, or a test call returns the wrong shape.
    """
    if isinstance(network, Model):
        raise UserError(f"network must be a module or a function, got the model {network.name}.")
    user_network = UserFunction("network", network)
    if not isinstance(schedule, Schedule):
        raise UserError(
            "schedule must be a dd.Schedule, such as dd.Schedule.linear() or dd.Schedule(betas), "
            f"got {quote_value(schedule)}."
        )
    dimensions = tuple(shape) if isinstance(shape, Sequence) else ()
    if not dimensions or not all(isinstance(size, Integral) and size > 0 for size in dimensions):
        raise UserError(
            "shape must be one sample's dimensions as positive integers, such as (3, 64, 64), got "
            f"{quote_value(shape)}."
        )
    shape = tuple(map(int, dimensions))
    check_choice("prediction", prediction, [*PREDICTION_TYPES_BY_NAME, "flow"])
    check_display_name("name", name)
    class_names = parse_labels(labels, null_label)
    user_network.device = select_device(device or user_network.device)

    autoencoder = None
    if decode is not None:
        decoder = UserFunction("decode", decode, user_network)
        encoder = None if encode is None else UserFunction("encode", encode, user_network)
        autoencoder = Autoencoder(decoder, encoder, shape, user_network.device)
    elif encode is not None:
        raise UserError("encode requires decode, which is None.")
    null_label = None if null_label is None else int(null_label)
    return WrappedModel(
        user_network, schedule, shape, prediction, name, class_names, null_label, autoencoder
    )


class WrappedModel(Model):
    """A model that calls a user-provided network. Create one with `wrap`."""

    def __init__(
        self,
        network: UserFunction,
        schedule: Schedule,
        shape: tuple[int, ...],
        prediction: str,
        name: str,
        labels: tuple[str, ...],
        null_label: int | None,
        autoencoder: Autoencoder | None,
    ) -> None:
        self._network, self.prediction = network, prediction
        self._instance_id = uuid4()  # Represents the network's code, which cannot be hashed.
        self._cache: dict[Hashable, Any] | None = None  # Only a model file cannot change.
        schedule = schedule.limit_start_timestep() if prediction == "epsilon" else schedule

        # Test calls raise any shape or label error immediately. The last one is timed.
        x, t = sample_gaussian(shape, [0, 1]).to(network.device), schedule.top
        output = self._make_test_call(x, t, schedule, 0 if labels else None)
        repeated_output = self._call_network(x, t, schedule, 0 if labels else None)
        self._is_random = bool((repeated_output - output).norm() > MAX_REPEAT_ERROR * output.norm())
        self._has_learned_variance = output.shape != x.shape
        last_index = len(labels) - (null_label is None) if labels else None
        try:
            _, gflop = measure_gflop(
                lambda: self._call_network(x[:1], t, schedule, last_index), network.device
            )
        except (IndexError, RuntimeError) as error:
            if not labels:
                raise
            raise UserError(
                f"network failed on class index {last_index}, the last one for {len(labels)} "
                f"labels and null_label={null_label}: {error}"
            ) from error

        dtype_name = str(network.dtype).removeprefix("torch.")
        super().__init__(
            name=name,
            schedule=schedule,
            shape=shape,
            device=network.device,
            provenance=Provenance(self._instance_id.hex[:16], is_persistent=False),
            execution=Execution(dtype_name, dtype_name, gflop),
            labels=labels,
            null_label=null_label,
            autoencoder=autoencoder,
        )

    def predict_eps(self, x: Tensor, t: int, label: int | None = None) -> Tensor:
        label = self.resolve_class_index(label)
        outputs = [
            self._call_network(batch, t, self.schedule, label) for batch in x.split(MAX_BATCH_SIZE)
        ]
        output, alpha_bar = torch.cat(outputs)[:, : x.shape[1]], self.schedule.alpha_bar(t)
        if self.prediction == "flow":
            u = x / compute_coordinate_scale("u", alpha_bar)
            return u + (1 - compute_tau(alpha_bar)) * output
        return to_eps(output, PREDICTION_TYPES_BY_NAME[self.prediction], x, alpha_bar)

    def _make_test_call(self, x: Tensor, t: int, schedule: Schedule, label: int | None) -> Tensor:
        try:
            return self._call_network(x, t, schedule, label)
        except (TypeError, RuntimeError) as error:
            signature = "network(x, t)" if label is None else "network(x, t, y)"
            raise UserError(
                f"The test call {signature} failed for x of shape {tuple(x.shape)}. shape must "
                f"be one sample's (C, H, W), and a network that takes y needs labels=. {error}"
            ) from error

    def _call_network(self, x: Tensor, t: int, schedule: Schedule, label: int | None) -> Tensor:
        """Return the network's raw output for x_t = `x`, which may include a learned variance."""
        time: float = t
        if self.prediction == "flow":
            alpha_bar = schedule.alpha_bar(t)
            x, time = x / compute_coordinate_scale("u", alpha_bar), compute_tau(alpha_bar)
        conditions = [time] if label is None else [time, label]
        output = self._network(
            x, *(torch.full([len(x)], value, device=x.device) for value in conditions)
        )
        shape_with_variance = len(x), 2 * x.shape[1], *x.shape[2:]
        if output.shape not in (x.shape, shape_with_variance):
            raise UserError(
                f"network must return a tensor of its input's shape {tuple(x.shape)}, or "
                f"{shape_with_variance} with a learned variance, got {tuple(output.shape)}."
            )
        return output

    def list_warnings(self) -> list[str]:
        conditions = {
            tr("learned variance replaced by a fixed one"): self._has_learned_variance,
            tr("random output: call .eval() to turn off dropout"): self._is_random,
        }
        return [text for text, applies in conditions.items() if applies] + super().list_warnings()

    @property
    def in_float32(self) -> Model:
        """A 16-bit module is copied: once for a model file, and otherwise each time."""
        if self._network.dtype not in (torch.float16, torch.bfloat16):
            return self
        network = self._compute_once("float32", self._network.copy_to_float32)
        return self._copy_with(
            _network=network, execution=replace(self.execution, compute_dtype="float32")
        )

    def compute_fingerprint(self, label: int | None = None) -> Fingerprint:
        return self._compute_once(("fingerprint", label), lambda: self._measure_fingerprint(label))

    def _measure_fingerprint(self, label: int | None) -> Fingerprint:
        outputs = self._compute_probe_outputs(label)
        outputs.append(torch.tensor(self.schedule.alpha_bar(self.schedule.top // 2)))
        # Buffers are left out, since they may be computed values such as prompt embeddings.
        with lock_device(self.device):
            weights_digest = hash_tensors(self._get_modules().parameters())
        return Fingerprint.from_outputs(self.execution.compute_dtype, weights_digest, outputs)

    def get_class_identity(self, label: int) -> str:
        """Include a persistent model's output for `label`, since its function may hide weights."""
        identity = super().get_class_identity(label)
        if not self.provenance.is_persistent:
            return identity
        digest = self._compute_once(label, lambda: hash_tensors([self._predict_probe(label)]))
        return digest + identity

    def resolve_identity(self) -> Model:
        """Hash all parameters and buffers. A function gets a unique identity instead."""
        if self.provenance.is_persistent:
            return self
        has_weights = self._network.is_module and self._network.module.state_dict()
        instance_id = self._instance_id if has_weights else uuid4()
        identity = self._hash_state(instance_id.bytes)
        return self._copy_with(provenance=Provenance(identity, is_persistent=False))

    def bind_source_file(self, source_file: Path) -> Model:
        """Make the identity persistent. Outputs represent the weights that a function hides."""
        settings = self.schedule.betas, self.shape, self.prediction, self.labels, self.null_label
        description = repr((settings, hash_tensors(self._compute_probe_outputs(None)))).encode()
        identity = self._hash_state(source_file.read_bytes() + description)
        return self._copy_with(
            provenance=Provenance(identity, source_files=(source_file,)), _cache={}
        )

    def _compute_once[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return `compute()`, which is cached under `key` if the model cannot change."""
        cache = {} if self._cache is None else self._cache
        key = key, self.execution.compute_dtype  # `in_float32` shares the cache.
        if key not in cache:
            cache[key] = compute()
        value: Value = cache[key]
        return value

    def _compute_probe_outputs(self, label: int | None) -> list[Tensor]:
        """Return the probe's ε̂ without and with `label`, and the autoencoder's probe outputs."""
        outputs = [self._predict_probe(index) for index in dict.fromkeys([None, label])]
        return outputs + (self.autoencoder.probe_outputs if self.autoencoder else [])

    def _predict_probe(self, label: int | None) -> Tensor:
        """Return ε̂ for a fixed input. None selects the null class, or else class 0."""
        if label is None and self.labels and not self.has_null_class:
            label = 0
        x = sample_gaussian(self.shape, [0]).to(self.device)
        # At a low timestep ε̂ depends mostly on the weights, and at a high one mostly on x.
        return self.predict_eps(x, self.schedule.top // 10, label)

    def _get_modules(self) -> nn.Module:
        autoencoder_modules = self.autoencoder.modules if self.autoencoder else []
        return nn.ModuleList([self._network.module, *autoencoder_modules])

    def _hash_state(self, prefix: bytes) -> str:
        modules = self._get_modules()
        with lock_device(self.device):
            return hash_tensors([*modules.parameters(), *modules.buffers()], prefix)
