"""`load`, and the model class that runs a checkpoint's UNet."""

import os
from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor

from ddim_demo.diffusion.denoiser import needs_derivative
from ddim_demo.diffusion.parameterization import to_eps
from ddim_demo.diffusion.schedule import Schedule
from ddim_demo.models.backends.selection import create_eager_backend, create_fast_backend
from ddim_demo.models.base import Execution, Model, Provenance
from ddim_demo.models.checkpoint.hub import DownloadProgressCallback
from ddim_demo.models.checkpoint.io import Checkpoint, open_checkpoint
from ddim_demo.models.checkpoint.overrides import serialize_overrides
from ddim_demo.models.checkpoint.resolve import (
    BUNDLED_LABELS,
    DEFAULT_SOURCE,
    get_public_name,
    locate_checkpoint,
)
from ddim_demo.models.checkpoint.scheduler_config import CheckpointOverrides
from ddim_demo.models.device import SMALL_NETWORK_GFLOP, Precision, lock_device, select_device
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.shutdown import guard_against_exit
from ddim_demo.utils.validation import check_choice


def load(
    name: str | os.PathLike[str] = DEFAULT_SOURCE,
    device: str | torch.device | None = None,
    precision: Precision = "auto",
    on_bytes: DownloadProgressCallback | None = None,
    *,
    schedule: Schedule | str | list[float] | None = None,
    prediction: str | None = None,
    null_label: int | None = None,
) -> "UNetModel":
    """Load a bundled model, a diffusers checkpoint or a model from the Hugging Face Hub.

    Args:
        name: A bundled model's name, a checkpoint path, or a Hub id.
        device: Defaults to the first available of CUDA, MPS and CPU.
        precision: "auto" for the fast path, or "float32" for eager PyTorch.
        on_bytes: Called during a download with the received and the total byte count.
        schedule: A schedule's name, a `Schedule` or a list of β. Overrides the scheduler config.
        prediction: "epsilon", "v" or "sample". Overrides the scheduler config.
        null_label: The class index that means "no class". Enables classifier-free guidance.

    Returns:
        A noise predictor. `model(x_t, t)` returns ε̂ for a batch of shape (N, *model.shape).

    Raises:
        UserError: If an argument is invalid, or the checkpoint is missing or unsupported. It is a
            subclass of `ValueError`.
    """
    if not isinstance(name, str | os.PathLike):
        raise UserError(
            f"name must be a bundled model's name, a path or a Hub id, got {type(name).__name__}. "
            "For a network in memory, use dd.wrap(network, schedule, shape)."
        )
    check_choice("precision", precision, get_args(Precision))
    schedule = Schedule(schedule) if isinstance(schedule, list) else schedule
    with guard_against_exit():
        selected_device = select_device(device)
    overrides = CheckpointOverrides(schedule, prediction, null_label)
    checkpoint = open_checkpoint(locate_checkpoint(name, overrides, on_bytes), overrides)
    is_small = checkpoint.unet_config.estimated_gflop <= SMALL_NETWORK_GFLOP
    if device is None and selected_device.type == "mps" and is_small and precision == "auto":
        # MPS has no fast path, so kernel launches dominate the time of a small network.
        selected_device = torch.device("cpu")
    with guard_against_exit(), lock_device(selected_device):
        return UNetModel(get_public_name(name), checkpoint, selected_device, precision)


class UNetModel(Model):
    """A checkpoint's UNet as a noise predictor. It converts v and x₀ predictions to ε̂."""

    def __init__(
        self, name: str, checkpoint: Checkpoint, device: torch.device, precision: Precision
    ) -> None:
        config, schedule = checkpoint.unet_config, checkpoint.schedule_config.build_schedule()
        self.prediction = checkpoint.schedule_config.prediction_type
        self._checkpoint_warnings = checkpoint.list_warnings()
        with torch.inference_mode(False):  # Autograd cannot use inference tensors.
            self.network = checkpoint.get_network().to(device)
        self.backend = (
            create_fast_backend(self.network, schedule, self.prediction)
            if precision == "auto"
            else create_eager_backend(self.network)
        )
        super().__init__(
            name=name,
            schedule=schedule,
            shape=config.shape,
            device=device,
            provenance=Provenance(
                checkpoint.get_identity(),
                serialize_overrides(checkpoint.overrides),
                checkpoint.source_files,
            ),
            execution=Execution(precision, self.backend.compute_dtype, config.estimated_gflop),
            labels=tuple(BUNDLED_LABELS.get(label, label) for label in checkpoint.labels),
            null_label=checkpoint.null_label,
        )

    @property
    def in_float32(self) -> Model:
        backend = self.backend.float32_variant
        execution = replace(self.execution, compute_dtype="float32")
        return self._copy_with(backend=backend, execution=execution) if backend else self

    @property
    def shared(self) -> Model:
        execution = replace(self.execution, max_concurrency=self.backend.max_concurrency)
        return self if execution == self.execution else self._copy_with(execution=execution)

    def predict_eps(self, x: Tensor, t: int, label: int | None = None) -> Tensor:
        label = self.resolve_class_index(label) or 0  # An unconditional network ignores it.
        batches = x.float().split(self.network.config.max_batch_size)
        # The fast paths are opaque to autograd.
        backend = create_eager_backend(self.network) if needs_derivative(x) else self.backend
        is_concurrent = self.execution.max_concurrency > 1
        forward = backend.forward_concurrent if is_concurrent else backend.forward
        outputs = [forward(batch, t, label) for batch in batches]
        output = (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).to(x.dtype)
        return to_eps(output, self.prediction, x, self.schedule.alpha_bar(t))

    def list_warnings(self) -> list[str]:
        return [*self._checkpoint_warnings, *super().list_warnings()]
