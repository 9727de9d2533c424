"""Base class for figures of samplers that are passed by name through the Python API."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, PrivateAttr, TypeAdapter, field_validator

from ddim_demo.diffusion.samplers import SAMPLERS, Sampler
from ddim_demo.diffusion.sampling import check_sampler, get_timesteps
from ddim_demo.jobs.base import Job
from ddim_demo.jobs.custom_samplers import CustomSampleJob, get_builtin_sampler_key
from ddim_demo.jobs.sampling import SampleJob
from ddim_demo.models.base import Model
from ddim_demo.tabs.base import Tab
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.settings import define_setting
from ddim_demo.utils.validation import check_choice, check_display_name, quote_value

MAX_SAMPLER_COUNT = 6  # The number that fits on one slide.


class SamplerSpec(BaseModel, frozen=True):
    """A sampler as stored in a record. The field names are stored keys.

    Attributes:
        name: The display name that the user gave it.
        kind: Its key in `SAMPLERS`, or None for a custom sampler, of which only `name` is stored.
        options: Constructor arguments of a built-in sampler.
    """

    name: str
    kind: str | None = None
    options: dict[str, Any] = {}

    @classmethod
    def from_sampler(cls, name: str, sampler: Sampler) -> Self:
        """Describe `sampler`, with its options validated if it is built in."""
        sampler_key = get_builtin_sampler_key(sampler)
        options = vars(_build_sampler(sampler_key, vars(sampler))) if sampler_key else {}
        return cls(name=name, kind=sampler_key, options=options)


def _build_sampler(sampler_key: str | None, options: Mapping[str, Any]) -> Sampler:
    """Construct the built-in sampler `sampler_key` from unvalidated `options`."""
    check_choice(tr("A sampler's kind"), sampler_key, SAMPLERS)
    _, sampler_class = SAMPLERS[str(sampler_key)]
    sampler: Sampler = TypeAdapter(sampler_class).validate_python(options)
    return sampler


class NamedSamplers(Tab):
    """A tab that runs a list of samplers. It is not on the page."""

    samplers: list[SamplerSpec] = define_setting(
        [], tr("Samplers"), tr("Samplers in display order")
    )
    _custom_samplers: dict[str, Sampler] = PrivateAttr({})

    @field_validator("samplers")
    @classmethod
    def _check_sampler_count(cls, samplers: list[SamplerSpec]) -> list[SamplerSpec]:
        if not 1 <= len(samplers) <= MAX_SAMPLER_COUNT:
            raise UserError(
                tr(
                    "samplers must contain from 1 to {max_count} samplers, got {count}.",
                    max_count=MAX_SAMPLER_COUNT,
                    count=len(samplers),
                )
            )
        return samplers

    @classmethod
    def from_samplers(
        cls, samplers: Mapping[str, Sampler], settings: Mapping[str, Any], model: Model
    ) -> Self:
        """Create a tab from sampler instances.

        Args:
            samplers: Built-in or custom samplers by display name, from left to right.
            settings: Unvalidated values of the other settings.
            model: The model whose schedule the samplers and settings must fit.

        Raises:
            UserError: If a name, a sampler or a setting is invalid.
        """
        if not isinstance(samplers, Mapping):
            raise UserError(
                tr(
                    'samplers must map names to samplers, as in {{"DDIM": dd.DDIM(20)}}, '
                    "got {samplers}.",
                    samplers=quote_value(samplers),
                )
            )
        for name, sampler in samplers.items():
            check_display_name(tr("A sampler's name"), name)
            check_sampler(sampler)
            get_timesteps(sampler, model.schedule)  # Raises for invalid steps or spacing.
        specs = [SamplerSpec.from_sampler(name, sampler) for name, sampler in samplers.items()]
        tab = cls.from_values({**settings, "samplers": specs}, model.schedule.T)
        tab._custom_samplers.update(
            {spec.name: samplers[spec.name] for spec in specs if not spec.kind}
        )
        return tab

    def list_custom_samplers(self) -> list[str]:
        return list(self._custom_samplers)

    def make_sample_jobs(
        self, x_T_job: Job, noise_seed: int, frame_count: int
    ) -> dict[str, SampleJob]:
        """Return one job per sampler, in the order of `samplers`.

        Args:
            x_T_job: The job whose output is the initial noise x_T.
            noise_seed: Seed of the noise that a stochastic sampler adds at each step.
            frame_count: Maximum number of intermediate frames to record.
        """
        jobs: dict[str, SampleJob] = {}
        for number, spec in enumerate(self.samplers, 1):
            # A job name becomes a file name inside an .npz archive.
            job_name = spec.name if spec.name.isidentifier() else str(number)
            if sampler := self._custom_samplers.get(spec.name):
                cache_key = spec.name, sampler.steps
                jobs[job_name] = CustomSampleJob(
                    x_T_job, sampler, noise_seed, frame_count, cache_key
                )
            else:
                sampler = _build_sampler(spec.kind, spec.options)
                jobs[job_name] = SampleJob(x_T_job, sampler, noise_seed, frame_count)
        return jobs
