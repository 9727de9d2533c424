"""Measurement and estimation of network call counts.

A network call count is what the literature calls NFE, the number of function evaluations. It is
not derived from the step count, because a sampler may call the network any number of times per
step.
"""

import threading
from typing import Any

import torch
from cachetools import LRUCache, cached
from torch import Tensor

from ddim_demo.diffusion.denoiser import Denoiser
from ddim_demo.diffusion.samplers import Sampler
from ddim_demo.diffusion.sampling import final, sample
from ddim_demo.diffusion.schedule import Schedule


class CountingModel:
    """A model wrapper that accumulates `network_call_count` over all batch elements.

    Args:
        model: The noise predictor to wrap.
        calls_per_prediction: Network calls in one prediction for one batch element, which is 2
            with classifier-free guidance.
    """

    def __init__(self, model: Denoiser, calls_per_prediction: int = 1) -> None:
        self.network_call_count = 0
        self._model = model
        self._calls_per_prediction = calls_per_prediction

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, x: Tensor, t: int) -> Tensor:
        self.network_call_count += self._calls_per_prediction * len(x)
        return self._model(x, t)


@cached(LRUCache(1024), lock=threading.Lock())
def estimate_sampler_calls(sampler: Sampler, step_count: int) -> int:
    """Estimate the network calls per image that `sampler` makes in `step_count` steps.

    The estimate is a linear extrapolation from a one-step and a two-step run on a stub model.
    """
    one_step_calls = _count_calls(sampler, [250])
    two_step_calls = _count_calls(sampler, [500, 250])
    return one_step_calls + (step_count - 1) * (two_step_calls - one_step_calls)


def _count_calls(sampler: Sampler, timesteps: list[int]) -> int:
    model = CountingModel(_IdentityModel())
    final(sample(model, torch.ones(1, *model.shape), sampler, [0], timesteps))
    return model.network_call_count


class _IdentityModel:
    schedule, shape, device = Schedule.linear(), (3, 8, 8), torch.device("cpu")

    def __call__(self, x: Tensor, t: int) -> Tensor:
        return x
