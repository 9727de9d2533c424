"""The "Why it works" tab: numerical checks of the derivation of the DDIM step."""

from dataclasses import astuple
from itertools import pairwise
from math import sqrt
from typing import Self

from pydantic import model_validator

from ddim_demo.diffusion.identities import (
    compose_two_steps,
    compute_marginal,
    compute_max_error_to_ddpm,
    solve_mean_coefficients,
)
from ddim_demo.diffusion.noise import make_step_noise
from ddim_demo.diffusion.samplers import DDIM, DDPM
from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP
from ddim_demo.figures.formatting import format_number, format_step_count
from ddim_demo.figures.scene import Equation, Grid, Heading, Scene, Table, TileRow
from ddim_demo.figures.tiles import make_output_tile
from ddim_demo.jobs.base import Job, Results, Trajectory
from ddim_demo.jobs.inputs import NoiseJob
from ddim_demo.jobs.sampling import SampleJob, get_max_frame_count
from ddim_demo.models.base import Model
from ddim_demo.tabs.base import (
    DEFAULT_SEED,
    THEORY_GROUP,
    Tab,
    define_eta,
    define_seed,
    define_steps,
    define_timestep,
)
from ddim_demo.tabs.notation import define_symbols
from ddim_demo.utils.i18n import concatenate_phrases, tr
from ddim_demo.utils.validation import ParameterError

CAPTIONS = {"ddpm": "DDPM", "ddim_eta_1": "DDIM, η = 1", "ddim_eta_0": "DDIM, η = 0"}
LINEAR_STEP = Equation(
    tr("A linear step (DDIM: x̂₀ replaces x₀)"), r"x_s = k\,x_0 + m\,x_t + \sigma z"
)
MEAN_COEFFICIENTS = Equation(
    tr("The k and m that keep the marginal"),
    r"m = \sqrt{\dfrac{1-\bar\alpha_s-\sigma^2}{1-\bar\alpha_t}},\quad"
    r" k = \sqrt{\bar\alpha_s} - m\sqrt{\bar\alpha_t}",
)
TWO_STEP_VARIANCE = Equation(
    tr("Two steps t → u → s, with x₀ fixed"),
    r"\sigma^2 = \sigma_2^2 + \dfrac{1-\bar\alpha_s-\sigma_2^2}{1-\bar\alpha_u}\,\sigma_1^2",
)
TEXT = (
    concatenate_phrases(
        [
            tr(
                "**The derivation.** The network needs only that $x_s$ has the marginal "
                "distribution of training, given $x_0$. Try a linear step with Gaussian noise $z$:"
            ),
            LINEAR_STEP.to_markdown(),
        ]
    ),
    concatenate_phrases(
        [
            tr(
                r"**Match the mean and variance.** $\sigma$ stays free, and $\hat x_0$ in place of "
                r"$x_0$ gives the DDIM step."
            ),
            MEAN_COEFFICIENTS.to_markdown(),
        ]
    ),
    concatenate_phrases(
        [
            tr(
                r"**Two steps** ${t \to u \to s}$ with $x_0$ fixed and stds $\sigma_1$, $\sigma_2$ "
                r"are one such step. Its $\sigma$ is the direct step's at η = 0 and 1:"
            ),
            TWO_STEP_VARIANCE.to_markdown(),
        ]
    ),
)


class Derivation(Tab):
    """Check that a DDIM step keeps the marginals, and that η = 1 is DDPM."""

    command = "puzzles"
    label = tr("Why it works")
    group = THEORY_GROUP
    text = TEXT
    advanced_settings = ("seed", "steps")
    static_site_values = {"eta": (0.25, 0.5, 0.75), "seed": ()}

    t: int = define_timestep(600, tr("From timestep t"), tr("Start of the step"))
    u: int = define_timestep(400, tr("Via timestep u"), tr("Intermediate timestep"))
    s: int = define_timestep(200, tr("To timestep s"), tr("End of the step"))
    eta: float = define_eta(0.5)
    seed: int = define_seed(DEFAULT_SEED, tr("Seed"), tr("Initial noise and step noise"))
    steps: int = define_steps(25, tr("Steps"), tr("Steps per sample"))

    @model_validator(mode="after")
    def _check_descending_timesteps(self) -> Self:
        if not self.t > self.u > self.s:
            message = tr(
                "Timesteps must satisfy t > u > s, got t = {t}, u = {u}, s = {s}.",
                t=self.t,
                u=self.u,
                s=self.s,
            )
            parameter = "u" if self.u >= self.t else "s"
            raise ParameterError(message, parameter, getattr(self, parameter))
        return self

    def make_jobs(self, model: Model) -> dict[str, Job]:
        x_T_job = NoiseJob(self.seed)
        return {
            "ddpm": SampleJob(x_T_job, DDPM(self.steps), self.seed, get_max_frame_count(model)),
            "ddim_eta_1": SampleJob(x_T_job, DDIM(self.steps, 1.0), self.seed),
            "ddim_eta_0": SampleJob(x_T_job, DDIM(self.steps)),
        }

    def build_scene(self, model: Model, results: Results) -> Scene:
        alpha_bar_t, alpha_bar_u, alpha_bar_s = map(
            model.schedule.alpha_bar, (self.t, self.u, self.s)
        )
        etas = sorted({0.0, self.eta, 1.0})
        marginal_rows, two_step_rows = [], []
        for eta in etas:
            sigma = DDIM(eta=eta).sigma(alpha_bar_t, alpha_bar_s)
            k, m = solve_mean_coefficients(alpha_bar_t, alpha_bar_s, sigma)
            marginal_rows.append([eta, sigma, k, m, *compute_marginal(alpha_bar_t, k, m, sigma)])
            two_steps = compose_two_steps(eta, alpha_bar_t, alpha_bar_u, alpha_bar_s)
            two_step_rows.append([eta, *astuple(two_steps)])
        max_errors = self.compute_max_errors(model, results["ddpm"], etas)

        expected_marginal = f"√ᾱ_s = {sqrt(alpha_bar_s):.4f}, 1 − ᾱ_s = {1 - alpha_bar_s:.4f}"
        marginal_table = Table(
            Heading(tr("Marginal of x_s"), subtitle=expected_marginal),
            [
                ["η", "σ", "k", "m", tr("mean / x₀"), tr("variance")],
                *_format_rows(marginal_rows, 4),
            ],
        )
        two_step_table = Table(
            Heading(tr("Two steps and one step"), subtitle=f"{self.t} → {self.u} → {self.s}"),
            [
                ["η", tr("coefficient of ε"), tr("σ of two steps"), tr("σ of one step")],
                *_format_rows(two_step_rows, 6),
            ],
        )
        steps = format_step_count(len(model.schedule.levels(self.steps)))
        tiles = [make_output_tile(results[name], caption) for name, caption in CAPTIONS.items()]
        sample_grid = Grid(
            Heading(tr("η = 1 is DDPM"), subtitle=tr("{steps}, same x_T and z", steps=steps)),
            [TileRow("", tiles)],
        )
        error_rows = [
            [f"η = {eta:g}", format_number(max_errors[eta], 2) if max_errors else "…"]
            for eta in etas
        ]
        error_table = Table(
            Heading(tr("DDIM vs DDPM step"), subtitle=tr("same x_t, ε̂ and z")),
            [["DDIM", tr("max abs difference")], *error_rows],
        )
        return Scene(
            tr("The DDIM step keeps the marginals of training at every η"),
            [[marginal_table, two_step_table], [sample_grid, error_table]],
            tr(
                "Every η gives x_s the mean and variance of training. At η = 1, DDIM equals DDPM "
                "up to rounding. Only η separates them: DDPM too can be written with x̂₀, and can "
                "skip timesteps."
            ),
            arrays={
                "matching": marginal_rows,
                "two_steps": two_step_rows,
                "gaps": list(max_errors.items()),
            },
            equations=(LINEAR_STEP, MEAN_COEFFICIENTS, TWO_STEP_VARIANCE),
            symbols=define_symbols(
                "x_0",
                "x_t",
                "x_T",
                "s",
                "alpha_bar",
                "x0_hat",
                "eps",
                "z",
                extra=(
                    tr("ε: the noise in x_t"),
                    tr("σ₁, σ₂: noise std of t → u and u → s"),
                ),
            ),
        )

    def compute_max_errors(
        self, model: Model, ddpm_trajectory: Trajectory, etas: list[float]
    ) -> dict[float, float]:
        """Compare one DDIM step with one DDPM step from each frame of `ddpm_trajectory`.

        Returns:
            The max abs error over all frames for each η in `etas`, or {} until the run finishes.
        """
        if ddpm_trajectory.output is None:
            return {}
        next_timestep = dict(pairwise([*model.schedule.levels(self.steps), CLEAN_TIMESTEP]))
        step_inputs = [
            frame.to_step_input(next_timestep[frame.t], model)
            for frame in ddpm_trajectory.frames[:-1]
        ]
        z = make_step_noise(ddpm_trajectory.output, [self.seed])()
        return {
            eta: max(compute_max_error_to_ddpm(eta, step_input, z) for step_input in step_inputs)
            for eta in etas
        }


def _format_rows(rows: list[list[float]], decimals: int) -> list[list[str]]:
    """Format rows that start with η, with `decimals` digits for the other values."""
    return [[f"{eta:g}", *(f"{value:.{decimals}f}" for value in values)] for eta, *values in rows]
