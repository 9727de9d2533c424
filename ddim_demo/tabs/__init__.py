"""The tabs, one module each. A tab defines settings, the jobs they require, and a scene."""

from collections.abc import Mapping

from ddim_demo.tabs.base import Tab
from ddim_demo.tabs.compare import Compare
from ddim_demo.tabs.edit import Edit
from ddim_demo.tabs.interpolate import Interpolate
from ddim_demo.tabs.invert import Invert
from ddim_demo.tabs.quality import Quality
from ddim_demo.tabs.quality_figure import QualityFigure
from ddim_demo.tabs.sampler_comparison import SamplerComparison
from ddim_demo.tabs.sweep import Sweep
from ddim_demo.tabs.theory.derivation import Derivation
from ddim_demo.tabs.theory.equivalences import Equivalences
from ddim_demo.tabs.theory.forward_process import ForwardProcess
from ddim_demo.tabs.theory.mistakes import Mistakes
from ddim_demo.tabs.theory.non_markovian import NonMarkovian
from ddim_demo.tabs.theory.single_step import SingleStep
from ddim_demo.tabs.trajectories_2d import Trajectories2D

Tabs = Mapping[str, type[Tab]]  # Keyed by `Tab.command`.

# The registry, in page order. CLI commands, links, exports and `redo` are derived from it.
TABS: dict[str, type[Tab]] = {
    tab.command: tab
    for tab in (
        Compare,
        Invert,
        Edit,
        Interpolate,
        Quality,
        Sweep,
        Trajectories2D,
        ForwardProcess,
        SingleStep,
        Derivation,
        NonMarkovian,
        Equivalences,
        Mistakes,
    )
}
# Every class that `Record.experiment` can name, including those that are not on the page.
RECORDED_TABS: Tabs = TABS | {tab.command: tab for tab in (SamplerComparison, QualityFigure)}
