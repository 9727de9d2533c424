"""The Compare tab: DDPM on the left and DDIM, or another sampler, on the right, from one x_T.

A change of η takes this path:

1. The new value is validated into the field `Compare.eta`.
2. `Compare.make_jobs` calls `make_right_job` (in `sampler_selection.py`), which returns
   `SampleJob(NoiseJob(seed), DDIM(steps, eta, ...), ...)`.
3. That job runs `DDIM.step` (in `diffusion/samplers.py`) at each timestep, where η scales σ, the
   std of the added noise. The DDPM job does not depend on η, so its cached result is reused.
4. `Compare.build_scene` shows both trajectories, and `Compare.format_commentary` explains them.
"""

import math
from dataclasses import replace
from itertools import pairwise, starmap

from ddim_demo.diffusion.metrics import rmse
from ddim_demo.diffusion.samplers import DDIM, DDPM, Variance
from ddim_demo.diffusion.sampling import get_timesteps
from ddim_demo.diffusion.schedule import Spacing
from ddim_demo.figures.comparison import SamplerColumn, build_comparison_scene
from ddim_demo.figures.formatting import format_number
from ddim_demo.figures.scene import Equation, Scene
from ddim_demo.jobs.base import Results, Trajectory, decode_outputs
from ddim_demo.jobs.inputs import NoiseJob
from ddim_demo.jobs.sampling import SampleJob, get_max_frame_count
from ddim_demo.models.base import MAX_INITIAL_SIGNAL, Model
from ddim_demo.tabs.base import (
    DEFAULT_SEED,
    define_eta,
    define_seed,
    define_spacing,
    define_steps,
)
from ddim_demo.tabs.notation import DDIM_SIGMA, DDIM_STEP, PREDICTED_X0, define_symbols
from ddim_demo.tabs.sampler_selection import DDPMComparisonTab, define_right_sampler
from ddim_demo.tabs.solver_notation import get_solver_notation
from ddim_demo.utils.i18n import join_sentences, tr
from ddim_demo.utils.settings import define_setting

SAME_X_T_SENTENCE = tr("Both start from the same x_T.")
VARIANCE_LABELS = {"small": tr("small"), "large": tr("large")}
# The commentary calls DDPM's x̂₀ unstable only if its path length ratio exceeds this value.
PATH_LENGTH_RATIO_THRESHOLD = 3


class Compare(DDPMComparisonTab):
    """Sample with DDPM and with DDIM, or another sampler, from the same initial noise x_T."""

    command = "compare"
    label = tr("Compare")
    has_player = True
    advanced_settings = ("sampler", "spacing", "variance", "noise_seed", "frames", "clip")
    self_evident_settings = ("sampler", "frames", "show_eps")
    static_site_values = {
        "seed": (),
        "ddpm_steps": (50, 1000),
        "ddim_steps": (5, 10, 50),
        "eta": (0, 0.5, 1),
    }

    seed: int = define_seed(DEFAULT_SEED, tr("Seed"), tr("Initial noise"))
    ddpm_steps: int = define_steps(1000, tr("DDPM steps"), tr("Number of sampling steps"))
    ddim_steps: int = define_steps(50, tr("DDIM steps"), tr("Number of sampling steps"))
    eta: float = define_eta(0.0)
    sampler: str = define_right_sampler()
    spacing: Spacing = define_spacing()
    variance: Variance = define_setting(
        "small",
        tr("DDPM variance"),
        tr("Posterior variance (small), or β (large)"),
        names=VARIANCE_LABELS,
    )
    noise_seed: int | None = define_seed(
        None, tr("Step-noise seed"), tr("Noise z; if empty, the main seed")
    )
    frames: int = define_setting(
        8, tr("Gallery frames"), tr("Timesteps shown per row"), low=2, high=16
    )
    clip: bool = define_setting(False, tr("Clip x̂₀"), tr("Clipping to [−1, 1] at each step"))
    show_eps: bool = define_setting(False, tr("Show ε̂"), tr("Predicted noise"))

    def make_jobs(self, model: Model) -> dict[str, SampleJob]:
        """Return one sampling job per column. Both use the same x_T and step-noise seed."""
        x_T_job = NoiseJob(self.seed)
        noise_seed = self.seed if self.noise_seed is None else self.noise_seed
        frame_count = get_max_frame_count(model)
        ddpm = DDPM(self.ddpm_steps, self.variance, self.spacing, self.clip)
        # The right column comes first because it usually has far fewer steps.
        return {
            self.right_job_name: self.make_right_job(x_T_job, noise_seed, frame_count),
            "ddpm": SampleJob(x_T_job, ddpm, noise_seed, frame_count),
        }

    def build_scene(self, model: Model, results: Results) -> Scene:
        jobs = self.make_jobs(model)

        def make_column(job_name: str, title: str, color: str) -> SamplerColumn:
            job = jobs[job_name]
            timesteps = job.get_frame_timesteps(model.schedule)
            step_count = len(get_timesteps(job.sampler, model.schedule))
            return SamplerColumn(title, color, timesteps, results[job_name], step_count)

        columns = [
            make_column(
                "ddpm", title="DDPM σ̂" if self.variance == "large" else "DDPM", color="ddpm"
            ),
            make_column(self.right_job_name, self.format_right_title(), self.get_right_color()),
        ]
        name = tr("your sampler") if self.list_custom_samplers() else self.sampler_title
        title = tr("DDPM and {name} sampling from the same x_T", name=name)
        scene = build_comparison_scene(title, columns, model.schedule, self.frames, self.show_eps)
        equations, symbols = self._get_notation()
        commentary = self.format_commentary(model, *columns)
        return replace(scene, commentary=commentary, equations=equations, symbols=symbols)

    def _get_notation(self) -> tuple[tuple[Equation, ...], str]:
        """Return the equations of the two samplers, and the definitions of the slide's symbols."""
        equations: tuple[Equation, ...]
        extra_symbols: tuple[str, ...]
        if self.sampler_factory is DDIM:
            equations, extra_symbols = (PREDICTED_X0, DDIM_STEP, DDIM_SIGMA), ()
            if self.variance == "large":
                extra_symbols = (tr("DDPM σ̂: η = 1, with √(1 − ᾱ_t/ᾱ_s) · z in place of σz"),)
        else:
            equations, extra_symbols = get_solver_notation(self.sampler_factory)
        keys = "x_T", "x_t", "x_0", "x0_hat", "eps", "s", "alpha_bar", "z", "nfe"
        return equations, define_symbols(*keys, extra=extra_symbols)

    def format_commentary(self, model: Model, left: SamplerColumn, right: SamplerColumn) -> str:
        """Return the "What to notice" text for the two columns' possibly unfinished runs."""
        schedule = model.schedule
        first_timestep = min(left.timesteps[0], right.timesteps[0])
        alpha_bar = schedule.alpha_bar(first_timestep)
        if first_timestep < schedule.top and math.sqrt(alpha_bar) > MAX_INITIAL_SIGNAL:
            return tr(
                "With this spacing and so few steps, sampling starts at t = {t}, where "
                "ᾱ = {alpha_bar}. The network expects signal at that timestep, but x_T is pure "
                "noise. Trailing spacing starts at t = {max_timestep}.",
                t=first_timestep,
                alpha_bar=format_number(alpha_bar),
                max_timestep=schedule.top,
            )
        if self.sampler_factory is not DDIM:
            return join_sentences(
                SAME_X_T_SENTENCE,
                tr("η has no effect on this sampler.") if self.list_unused_settings() else "",
                tr(
                    "Compare their NFE, then change the step-noise seed: it affects only a "
                    "stochastic sampler."
                ),
            )
        if 1 in (self.ddpm_steps, self.ddim_steps):
            return tr(
                "A run of one step adds no noise with either sampler. Its output is the first x̂₀, "
                "which estimates the mean of x₀ given x_T."
            )
        if self.eta == 0:
            left_ratio, right_ratio = (
                _compute_path_length_ratio(column.trajectory) for column in (left, right)
            )
            is_x0_unstable = left_ratio > max(PATH_LENGTH_RATIO_THRESHOLD, right_ratio)
            return join_sentences(
                SAME_X_T_SENTENCE,
                tr("DDPM adds new noise at each step but the last, so its x̂₀ fluctuates.")
                if is_x0_unstable
                else tr("DDPM adds new noise at each step but the last."),
                tr("DDIM at η = 0 is deterministic: x_T alone determines the image."),
            )
        if self.eta == 1 and self.variance == "small":
            return join_sentences(
                tr("At η = 1, the DDIM step equals the DDPM step."),
                self._describe_agreement(model, left.trajectory, right.trajectory),
            )
        if self.eta == 1:
            return tr(
                "At η = 1, DDIM is DDPM with the small variance. DDPM σ̂ has the same mean, but "
                "adds more noise at each step."
            )
        return tr(
            "At η > 0, DDIM is stochastic too: change the step-noise seed, and both samples "
            "change. The larger η is, the less x_T determines the image."
        )

    def _describe_agreement(self, model: Model, left: Trajectory, right: Trajectory) -> str:
        """Describe how closely DDIM at η = 1 matches DDPM, with the RMSE once both finish."""
        if self.ddim_steps != self.ddpm_steps:
            return tr("With the same number of steps, the samples differ only by rounding error.")
        if not (outputs := decode_outputs(model, [left, right])):
            return tr("With the same timesteps and step noise, only rounding error remains.")
        return tr(
            "With the same timesteps and step noise, only rounding error remains: RMSE {rmse:.3f}, "
            "for pixel values in [0, 1].",
            rmse=rmse(*outputs),
        )


def _compute_path_length_ratio(trajectory: Trajectory) -> float:
    """Return the path length of x̂₀ divided by its net displacement, or 0 if still running."""
    if trajectory.output is None:
        return 0
    x0_predictions = [frame.x0_hat for frame in trajectory.frames]
    path_length = sum(starmap(rmse, pairwise(x0_predictions)))
    displacement = rmse(x0_predictions[0], x0_predictions[-1])
    return path_length / max(displacement, 1e-6)
