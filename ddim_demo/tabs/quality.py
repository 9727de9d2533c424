"""The "Many seeds" tab, which selects samplers and delegates to a `QualityFigure`."""

from collections.abc import Mapping
from functools import partial

from pydantic import PrivateAttr

from ddim_demo.diffusion.samplers import DDPM, SAMPLERS
from ddim_demo.evaluation.results import Curves, load_stored_curves
from ddim_demo.figures.export import Figure
from ddim_demo.figures.scene import Scene
from ddim_demo.jobs.base import Job, Results
from ddim_demo.jobs.custom_samplers import SamplerFactory
from ddim_demo.models.base import Model
from ddim_demo.tabs.base import QUALITY_GROUP
from ddim_demo.tabs.quality_figure import QualityFigure, fit_sampler_to_budget
from ddim_demo.tabs.sampler_selection import SamplerSelectionTab, get_sampler_titles
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.settings import define_setting

QUALITY_SAMPLERS: Mapping[str, tuple[str, SamplerFactory]] = {
    **SAMPLERS,
    "sigma_hat": ("DDPM σ̂", partial(DDPM, variance="large")),
}
BASELINE_SAMPLER_KEYS = ("ddpm", "ddim")
SELECTABLE_SAMPLER_KEYS = [key for key in QUALITY_SAMPLERS if key not in BASELINE_SAMPLER_KEYS]


class Quality(SamplerSelectionTab):
    """Plot each sampler's quality and diversity against NFE, with 12 of its samples."""

    command = "quality"
    label = tr("Many seeds")
    group = QUALITY_GROUP
    has_curves = True
    builtin_samplers = QUALITY_SAMPLERS
    static_site_values = {
        "calls": (3, 5, 10, 20),
        "seed": (0, 12),
        "sampler": tuple(SELECTABLE_SAMPLER_KEYS),
    }

    calls: int = QualityFigure.model_fields["calls"]  # type: ignore[assignment]
    seed: int = QualityFigure.model_fields["seed"]  # type: ignore[assignment]
    sampler: str = define_setting(
        SELECTABLE_SAMPLER_KEYS[0],
        tr("Third sampler"),
        "",
        names=get_sampler_titles(QUALITY_SAMPLERS),
        choices=tuple(SELECTABLE_SAMPLER_KEYS),
    )
    _figure_tabs: dict[str, QualityFigure] = PrivateAttr({})

    def get_sampler_factories(self) -> dict[str, SamplerFactory]:
        """Return the factories of DDPM, DDIM and the selected sampler, by title."""
        baselines = dict(QUALITY_SAMPLERS[key] for key in BASELINE_SAMPLER_KEYS)
        return baselines | {self.sampler_title: self.sampler_factory}

    def make_figure_tab(
        self,
        model: Model,
        curves: Curves | None,
        sampler_factories: Mapping[str, SamplerFactory] | None = None,
    ) -> QualityFigure:
        """Create the `QualityFigure` for these settings, which plots `curves` unless it is None.

        `sampler_factories` replaces the samplers of the grids.
        """
        samplers = {
            title: fit_sampler_to_budget(factory, self.calls, model)
            for title, factory in (sampler_factories or self.get_sampler_factories()).items()
        }
        settings = self.model_dump(exclude={"sampler"}) | {"curves": curves}
        if read_reference_grid := self._context.read_reference_grid:
            settings |= read_reference_grid(model)
        return QualityFigure.from_samplers(samplers, settings, model)

    def filter_curves(self, curves: Curves | None) -> Curves | None:
        """Filter `curves` to the displayed built-in samplers. Return None if no curve remains."""
        if not curves:
            return None
        builtin_titles = self.get_sampler_factories().keys() - self._context.custom_samplers.keys()
        visible_curves = [curve for curve in curves.curves if curve.title in builtin_titles]
        return curves.model_copy(update={"curves": visible_curves}) if visible_curves else None

    def _get_figure_tab(self, model: Model) -> QualityFigure:
        """Return the delegate, cached so that curves stored during a run cannot change its jobs."""
        identity = model.provenance.identity
        if identity not in self._figure_tabs:
            # A class without curves of its own shows those of the unconditional model.
            curves = self.filter_curves(load_stored_curves(model) or load_stored_curves(model.base))
            self._figure_tabs[identity] = self.make_figure_tab(model, curves)
        return self._figure_tabs[identity]

    def make_jobs(self, model: Model) -> dict[str, Job]:
        return self._get_figure_tab(model).make_jobs(model)

    def build_scene(self, model: Model, results: Results) -> Scene:
        return self._get_figure_tab(model).build_scene(model, results)

    def build_figure(self, model: Model, results: Results) -> Figure:
        return self._get_figure_tab(model).build_figure(model, results)
