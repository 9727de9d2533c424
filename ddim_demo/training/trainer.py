"""The training step, and the network, EMA and optimizer state that it updates."""

import copy
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ddim_demo.diffusion.noise import derive_seed
from ddim_demo.images.dataset import Dataset
from ddim_demo.models.checkpoint.scheduler_config import ScheduleConfig
from ddim_demo.models.device import has_fast_bfloat16
from ddim_demo.models.unet.network import UNet
from ddim_demo.training.batches import BatchSampler
from ddim_demo.training.losses import WeightedMSELoss, compute_mse
from ddim_demo.training.muon import Muon
from ddim_demo.training.settings import TrainingSettings
from ddim_demo.utils.distributed import get_rank

WARMUP_STEP_COUNT = 50
DECAY_FRACTION = 0.6  # The learning rate decays linearly to 0 over this last part of the budget.
TIMESTEP_BIN_COUNT = 20  # Each bin has a separate running mean of the loss.
EVALUATION_IMAGE_COUNT = 32


class Trainer:
    """Trains `network` in place, and maintains `ema_network`, which is saved as the model."""

    def __init__(
        self,
        settings: TrainingSettings,
        dataset: Dataset,
        network: UNet,
        schedule_config: ScheduleConfig,
        device: torch.device,
    ) -> None:
        self.settings, self.device = settings, device
        self.schedule_config, schedule = schedule_config, schedule_config.build_schedule()
        self.batch_sampler = BatchSampler(
            dataset, settings, network.config.shape, schedule.T, device
        )
        alpha_bars = [schedule.alpha_bar(t) for t in range(schedule.T)]
        alpha_bar = torch.tensor(alpha_bars, dtype=torch.float64)[:, None, None, None]
        self.signal_scale = alpha_bar.sqrt().float().to(device)
        self.noise_scale = (1 - alpha_bar).sqrt().float().to(device)

        self.network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.ema_network = copy.deepcopy(self.network).requires_grad_(False)
        for module in self.network.modules():
            if isinstance(module, nn.Dropout):
                module.p = settings.dropout
        self._ema_parameter_lists = (
            list(self.ema_network.parameters()),
            list(self.network.parameters()),
        )
        self.running_mean_loss = torch.ones(TIMESTEP_BIN_COUNT, device=device)
        self.loss_function = (
            compute_mse
            if dataset.loss_weight_mask is None
            else WeightedMSELoss(dataset.loss_weight_mask, settings.mirror).to(device)
        )
        self.uses_bfloat16 = has_fast_bfloat16(device)

        muon_weights, adamw_weights = _split_weights(self.network)
        muon_dtype = torch.bfloat16 if self.uses_bfloat16 else torch.float32
        self.optimizers = [
            Muon(muon_weights, settings.rate, muon_dtype),
            torch.optim.AdamW(
                adamw_weights, settings.rate / 5, (0.9, 0.99), weight_decay=0, fused=True
            ),
        ]
        # The network with its DistributedDataParallel and torch.compile wrappers.
        self._training_module: Any = self.network
        if dist.is_initialized():
            self._training_module = nn.parallel.DistributedDataParallel(self._training_module)
        if settings.compile:
            self._training_module = torch.compile(self._training_module, dynamic=False)

    def take_step(self, step: int, progress_fraction: float) -> Tensor:
        """Take one optimizer step without synchronizing with the device.

        Args:
            step: Zero-based step index, which seeds the batch.
            progress_fraction: The used fraction of the budget, in [0, 1).

        Returns:
            The mean loss of the batch before normalization, as a scalar on the device.
        """
        losses, t = self._compute_losses(self._training_module, step)
        self._normalize_losses(losses, t).backward()

        warmup_factor = (step + 1) / WARMUP_STEP_COUNT
        learning_rate_factor = min(warmup_factor, (1 - progress_fraction) / DECAY_FRACTION, 1)
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * learning_rate_factor
            optimizer.step()
            optimizer.zero_grad()
        update_ema = get_ema_multi_avg_fn(decay=min(0.999, (step + 1) / (step + 9)))
        update_ema(*self._ema_parameter_lists, step)
        return losses.detach().mean()

    @torch.no_grad()
    def compute_evaluation_losses(self) -> Tensor:
        """Return the losses of the EMA and of the network on fixed batches, without dropout."""
        steps = range(math.ceil(EVALUATION_IMAGE_COUNT / self.settings.batch))
        losses = [
            torch.cat([self._compute_losses(network, step)[0] for step in steps]).mean()
            for network in (self.ema_network, self.network.eval())
        ]
        self.network.train()
        return torch.stack(losses).cpu()

    def _compute_losses(self, network: nn.Module, step: int) -> tuple[Tensor, Tensor]:
        """Return the loss (N,) and the timestep (N,) of each image in the batch of `step`.

        The batch and the dropout masks are seeded by `step`, so a resumed run reproduces them.
        """
        accelerators = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(accelerators, device_type=self.device.type):
            torch.manual_seed(derive_seed(self.settings.seed, step, get_rank()))
            x_0, t, eps, labels = self.batch_sampler.sample_batch(step)
            signal_scale, noise_scale = self.signal_scale[t], self.noise_scale[t]
            x_t = signal_scale * x_0 + noise_scale * eps
            x_t = x_t.contiguous(memory_format=torch.channels_last)
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bfloat16):
                prediction = network(x_t, t, labels)
        velocity = signal_scale * eps - noise_scale * x_0
        targets = {"epsilon": eps, "v_prediction": velocity, "sample": x_0}
        target = targets[self.schedule_config.prediction_type]
        return self.loss_function(prediction.float() - target), t

    def _normalize_losses(self, losses: Tensor, t: Tensor) -> Tensor:
        """Return the mean of `losses`, each divided by the running mean of its timestep bin.

        Otherwise the timesteps with the largest loss would dominate the gradient. This also updates
        the running means.
        """
        bins = t * TIMESTEP_BIN_COUNT // len(self.signal_scale)
        loss = (losses / self.running_mean_loss[bins]).mean()
        bin_means = self.running_mean_loss.scatter_reduce(
            0, bins, losses.detach(), "mean", include_self=False
        )
        if dist.is_initialized():
            dist.all_reduce(bin_means)
            bin_means /= dist.get_world_size()
        self.running_mean_loss.lerp_(bin_means, 0.02)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return the state needed to resume. Its keys are stored in training-state.pt."""
        return {
            "network": self.network.state_dict(),
            "average": self.ema_network.state_dict(),
            "optimisers": [optimizer.state_dict() for optimizer in self.optimizers],
            "typical_loss": self.running_mean_loss,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.ema_network.load_state_dict(state["average"])
        for optimizer, optimizer_state in zip(self.optimizers, state["optimisers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        self.running_mean_loss.copy_(state["typical_loss"])


def _split_weights(network: UNet) -> tuple[list[Tensor], list[Tensor]]:
    """Return the hidden layers' weight matrices for Muon, and all other parameters for AdamW."""
    muon_weights: list[Tensor] = []
    adamw_weights: list[Tensor] = []
    for name, weight in network.named_parameters():
        is_hidden_matrix = weight.ndim > 1 and "block" in name and "time" not in name
        (muon_weights if is_hidden_matrix else adamw_weights).append(weight)
    return muon_weights, adamw_weights
