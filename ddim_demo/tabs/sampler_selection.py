"""Base classes for tabs with a sampler menu, which can include user-defined samplers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from ddim_demo.diffusion.samplers import DDIM, SAMPLERS
from ddim_demo.figures.style import get_sampler_color
from ddim_demo.jobs.base import Job
from ddim_demo.jobs.custom_samplers import CustomSampleJob, SamplerFactory, filter_sampler_options
from ddim_demo.jobs.sampling import SampleJob
from ddim_demo.tabs.base import Tab
from ddim_demo.tabs.context import EMPTY_CONTEXT, TabContext
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.settings import DEFAULT_NUM_TIMESTEPS, SettingSpec, define_setting


def get_sampler_titles(samplers: Mapping[str, tuple[str, SamplerFactory]]) -> dict[str, str]:
    """Return the display title of each sampler in a registry, by key."""
    return {key: title for key, (title, _) in samplers.items()}


def define_right_sampler() -> Any:
    """Declare the `sampler` setting of a `DDPMComparisonTab`."""
    return define_setting(
        "ddim",
        tr("Second sampler"),
        tr("Sampler to compare with DDPM"),
        names=get_sampler_titles(SAMPLERS),
        choices=tuple(SAMPLERS),
    )


class SamplerSelectionTab(Tab):
    """A tab whose `sampler` setting selects a built-in sampler or a custom one from the context.

    Attributes:
        builtin_samplers: The title and factory of each built-in sampler, by key.
    """

    builtin_samplers: ClassVar[Mapping[str, tuple[str, SamplerFactory]]] = SAMPLERS

    # Each subclass declares this field itself, because field order is the order of the controls.
    if TYPE_CHECKING:
        sampler: str

    @classmethod
    def get_specs(
        cls, T: int = DEFAULT_NUM_TIMESTEPS, context: TabContext = EMPTY_CONTEXT
    ) -> dict[str, SettingSpec]:
        """Put any custom samplers first in the menu, and select the first of them."""
        specs, custom_names = super().get_specs(T, context), list(context.custom_samplers)
        if custom_names:
            menu_spec = specs["sampler"]
            specs["sampler"] = replace(
                menu_spec,
                default=custom_names[0],
                choices=tuple(dict.fromkeys([*custom_names, *menu_spec.choices])),
                names={
                    key: title for key, title in menu_spec.names.items() if key not in custom_names
                },
            )
            if "ddim_steps" in specs:
                specs["ddim_steps"] = replace(specs["ddim_steps"], label=tr("Steps"))
        return specs

    @classmethod
    def list_advanced_settings(cls, context: TabContext) -> tuple[str, ...]:
        """Move the sampler menu out of the "More" section if there are custom samplers."""
        main_settings = {"sampler"} if context.custom_samplers else set()
        return tuple(name for name in cls.advanced_settings if name not in main_settings)

    def list_custom_samplers(self) -> list[str]:
        return [self.sampler] if self.sampler in self._context.custom_samplers else []

    @property
    def sampler_title(self) -> str:
        """The display title of the selected sampler."""
        if self.list_custom_samplers():
            return self.sampler
        title, _ = self.builtin_samplers[self.sampler]
        return title

    @property
    def sampler_factory(self) -> SamplerFactory:
        """The class or function that constructs the selected sampler."""
        if self.list_custom_samplers():
            return self._context.custom_samplers[self.sampler]
        _, factory = self.builtin_samplers[self.sampler]
        return factory


class DDPMComparisonTab(SamplerSelectionTab):
    """A tab with DDPM on the left, and the selected sampler on the right at `ddim_steps` steps."""

    labeling_settings = ("sampler",)

    if TYPE_CHECKING:
        ddim_steps: int
        eta: float

    @property
    def right_job_name(self) -> str:
        """The name of the right column's job. The left column's job is named "ddpm"."""
        if self.list_custom_samplers():
            return "own"
        return "ddpm_right" if self.sampler == "ddpm" else self.sampler

    def get_setting_labels(self) -> dict[str, str]:
        """Name `ddim_steps` after the selected sampler."""
        if self.sampler_title == "DDPM":  # "DDPM steps" is the left column's label.
            return {"ddim_steps": tr("Second DDPM steps")}
        return {"ddim_steps": tr("{sampler} steps", sampler=self.sampler_title)}

    def list_unused_settings(self) -> set[str]:
        """Return `eta` if the sampler does not accept it, or if DDIM takes only its last step."""
        is_single_ddim_step = self.sampler_factory is DDIM and self.ddim_steps == 1
        return {"eta"} if is_single_ddim_step or "eta" not in self.get_right_options() else set()

    def get_right_options(self) -> dict[str, Any]:
        """Return the settings that `sampler_factory` accepts, as keyword arguments."""
        options = self.model_dump(include={"eta", "variance", "spacing", "clip"})
        return filter_sampler_options(self.sampler_factory, {"steps": self.ddim_steps, **options})

    def make_right_job(self, x_T_job: Job, noise_seed: int, frame_count: int) -> SampleJob:
        """Construct the selected sampler from the settings, and return the job that runs it.

        Args:
            x_T_job: The job whose output is the initial noise x_T.
            noise_seed: Seed of the noise that a stochastic sampler adds at each step.
            frame_count: Maximum number of intermediate frames to record.
        """
        options = self.get_right_options()
        sampler = self.sampler_factory(**options)
        if self.list_custom_samplers():
            cache_key = self.sampler, *options.items()
            return CustomSampleJob(x_T_job, sampler, noise_seed, frame_count, cache_key)
        if self.sampler_factory is DDIM and self.eta == 0:
            noise_seed = 0  # No noise is added, so all seeds can share one cached result.
        return SampleJob(x_T_job, sampler, noise_seed, frame_count)

    def format_right_title(self) -> str:
        """Return the right column's title, which includes η if the sampler accepts it."""
        if "eta" in self.get_right_options():
            return tr("{name}, η = {eta:g}", name=self.sampler_title, eta=self.eta)
        return self.sampler_title

    def get_right_color(self) -> str:
        """Return the name of the right column's color."""
        return get_sampler_color(None if self.list_custom_samplers() else self.sampler)
