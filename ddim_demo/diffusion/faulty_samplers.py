"""DDIM with four deliberate bugs that are common in tutorial implementations."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from ddim_demo.diffusion.samplers import DDIM, DrawNoise, StepInput

Mistake = Literal["neighbour", "clamp", "variance", "stale"]  # These are also npz key prefixes.


@dataclass(frozen=True)
class IncorrectDDIM(DDIM):
    """A DDIM sampler with the bug that `mistake` selects."""

    mistake: Mistake = "neighbour"

    def step(
        self, step_input: StepInput, draw_noise: DrawNoise, previous: StepInput | None = None
    ) -> Tensor:
        match self.mistake:
            case "neighbour":
                # Uses ᾱ_{t−1} instead of ᾱ_s, although the run skips timesteps.
                alpha_bar_s = step_input.model.schedule.alpha_bar(step_input.t - 1)
                return super().step(replace(step_input, alpha_bar_s=alpha_bar_s), draw_noise)
            case "clamp":
                # Clamps x_s instead of x̂₀, although Gaussian noise exceeds [−1, 1].
                return super().step(step_input, draw_noise).clamp(-1, 1)
            case "variance":
                # Adds σ² · z instead of σ · z.
                sigma = self.sigma(step_input.alpha_bar_t, step_input.alpha_bar_s)
                return super().step(step_input, lambda: sigma * draw_noise())
            case "stale":
                # Clamps x̂₀ without recomputing ε̂ from it.
                x0_hat = step_input.x0_hat.clamp(-1, 1)
                return super().step(replace(step_input, x0_hat=x0_hat), draw_noise)
