"""Support for user-defined samplers, which may be mutable, unhashable and stateful."""

import copy
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ddim_demo.diffusion.denoiser import Denoiser
from ddim_demo.diffusion.samplers import SAMPLERS, Sampler
from ddim_demo.diffusion.sampling import check_sampler
from ddim_demo.jobs.base import Trajectory
from ddim_demo.jobs.sampling import SampleJob
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.settings import DEFAULT_NUM_TIMESTEPS
from ddim_demo.utils.validation import check_display_name, quote_value

# A sampler class, or a function that returns a sampler.
type SamplerFactory = Callable[..., Sampler]

# The options with which a factory is called to validate it.
PROBE_OPTIONS = {"steps": 10, "eta": 0.0, "variance": "small", "spacing": "trailing", "clip": False}


def filter_sampler_options(factory: SamplerFactory, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `options` that `factory` accepts and that `functools.partial` has not bound."""
    parameters = inspect.signature(factory).parameters.keys() - getattr(factory, "keywords", {})
    return {name: value for name, value in options.items() if name in parameters}


def get_builtin_sampler_key(sampler: Sampler) -> str | None:
    """Return the key of a built-in sampler in `SAMPLERS`, or None for a custom sampler."""
    return next(
        (key for key, (_, builtin_class) in SAMPLERS.items() if type(sampler) is builtin_class),
        None,
    )


def check_sampler_factories(factories: Mapping[str, SamplerFactory]) -> None:
    """Validate the `samplers` argument of the public API, calling each factory once.

    Raises:
        UserError: If `factories` is not a mapping, a name cannot be displayed, or a factory does
            not accept `steps` or does not return a sampler.
    """
    if not isinstance(factories, Mapping):
        raise UserError(
            tr(
                "samplers must map names to sampler classes or functions, such as "
                '{{"custom": CustomSampler}}, got {value}.',
                value=quote_value(factories),
            )
        )
    for name, factory in factories.items():
        check_display_name(tr("A sampler's name"), name)
        if not callable(factory) or not filter_sampler_options(factory, {"steps": 1}):
            raise UserError(
                tr(
                    "samplers[{name}] must be a class or a function that takes steps=, because "
                    "the step count is set for each run, got {value}.",
                    name=quote_value(name),
                    value=quote_value(factory),
                )
            )
        check_sampler(factory(**filter_sampler_options(factory, PROBE_OPTIONS)))


@dataclass(frozen=True)
class CustomSampleJob(SampleJob):
    """A `SampleJob` with a custom sampler. `key` replaces `sampler` in equality and hashing."""

    sampler: Sampler = field(compare=False)
    key: Hashable = None

    def estimate_network_calls(self) -> int:
        """Assume one call per step: a run on a stub model could fail or mutate the sampler."""
        return (self.sampler.steps or DEFAULT_NUM_TIMESTEPS) * self.get_batch_size()

    def run(self, model: Denoiser, *inputs: Tensor) -> Iterator[Trajectory]:
        # A stateful sampler must start every run from its initial state.
        job_copy = replace(self, sampler=copy.deepcopy(self.sampler))
        return SampleJob.run(job_copy, model, *inputs)
