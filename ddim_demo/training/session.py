"""A training session: its loss history, periodic checkpoints and divergence detection."""

import logging
import math
import time
from pathlib import Path
from typing import Any

import torch

from ddim_demo.models.checkpoint.io import save_checkpoint
from ddim_demo.training.state import TrainingState, write_state
from ddim_demo.training.trainer import Trainer
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr

log = logging.getLogger(__name__)

# The largest ratio of evaluation loss to lowest saved loss at which a checkpoint is saved, for the
# EMA network and for the trained network. The latter's loss rises temporarily whenever a run is
# resumed with a larger budget, which raises the learning rate.
MAX_LOSS_RATIOS = torch.tensor([1.2, 2.0])
STEPS_PER_SYNC = {"cpu": 1, "cuda": 20, "mps": 5}


class DivergenceError(UserError):
    """The loss is non-finite or far above the saved checkpoint's, which must not be replaced."""


class TrainingSession:
    """Runs a `Trainer`, records its losses and elapsed time, and saves checkpoints.

    Args:
        trainer: A new trainer, into which `state` is loaded.
        output_directory: Directory of the checkpoint and the training state.
        identity: The settings and input digests that a resumed run must match.
        state: The saved state to resume from, or None for a new run.
    """

    def __init__(
        self,
        trainer: Trainer,
        output_directory: Path,
        identity: dict[str, Any],
        state: TrainingState | None,
    ) -> None:
        self._trainer, self._settings = trainer, trainer.settings
        self._output_directory, self._identity = output_directory, identity
        self.losses: list[float] = state["losses"].tolist() if state else []
        self.elapsed_seconds: float = state["seconds"] if state else 0.0
        if state:
            trainer.load_state_dict(state["learner"])
        # Before the first save, the baseline is 1: the loss of a network that outputs zero.
        self._lowest_losses = trainer.compute_evaluation_losses() if state else torch.ones(2)
        self._saved_step = len(self.losses)
        self._last_save_attempt_seconds = self.elapsed_seconds

    def take_steps(self, elapsed_seconds: float) -> None:
        """Queue several steps on the device, then synchronize once to read their losses.

        Args:
            elapsed_seconds: Rank 0's elapsed time, so that all ranks use the same learning rate.

        Raises:
            DivergenceError: If the last loss is not finite.
        """
        start_time, losses = time.monotonic(), []
        step_count = STEPS_PER_SYNC[self._trainer.device.type]
        for step in range(len(self.losses), len(self.losses) + step_count):
            progress = self._settings.compute_progress(step, elapsed_seconds)
            if progress < 1:
                losses.append(self._trainer.take_step(step, progress))
        self.losses += torch.stack(losses).tolist()
        self.elapsed_seconds += time.monotonic() - start_time
        if not math.isfinite(self.losses[-1]):
            raise self._make_divergence_error(tr("is not finite"))

    def save_if_due(self) -> list[float] | None:
        """Try to save every `save_every` seconds. Return the loss history if saved, else None."""
        if self.elapsed_seconds - self._last_save_attempt_seconds < self._settings.save_every:
            return None
        self._last_save_attempt_seconds = self.elapsed_seconds
        try:
            return self.save()
        except DivergenceError as error:  # The loss may recover as the learning rate decays.
            log.warning("%s Training continues.", error)
            return None

    def save(self) -> list[float]:
        """Write the training state and the EMA checkpoint, and return the loss history.

        Raises:
            DivergenceError: If an evaluation loss is NaN or exceeds `MAX_LOSS_RATIOS`.
        """
        evaluation_losses = self._trainer.compute_evaluation_losses()
        ratios = evaluation_losses / self._lowest_losses
        if not (ratios <= MAX_LOSS_RATIOS).all():  # The comparison is also false for NaN.
            raise self._make_divergence_error(
                tr("is {ratio:.1f} times its minimum", ratio=float(ratios.max()))
            )
        # Write the state first: `read_state` rejects a non-empty directory that lacks it.
        state = {
            "identity": self._identity,
            "learner": self._trainer.state_dict(),
            "losses": torch.tensor(self.losses),
            "seconds": self.elapsed_seconds,
        }
        write_state(self._output_directory, state)
        dtype = torch.float16 if self._settings.half else torch.float32
        save_checkpoint(
            self._output_directory, self._trainer.ema_network, self._trainer.schedule_config, dtype
        )
        self._lowest_losses = torch.minimum(self._lowest_losses, evaluation_losses)
        self._saved_step = len(self.losses)
        return list(self.losses)

    def _make_divergence_error(self, condition: str) -> DivergenceError:
        outcome = (
            tr("the checkpoint of step {step} is kept", step=self._saved_step)
            if self._saved_step
            else tr("no checkpoint is saved")
        )
        return DivergenceError(
            tr(
                "The loss {condition} at step {step}, so {outcome}. Run the command again with a "
                "lower --rate.",
                condition=condition,
                step=len(self.losses),
                outcome=outcome,
            )
        )
