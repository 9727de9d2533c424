"""The "Steps × η" tab: samples from one x_T over a grid of step counts and values of η."""

from pydantic import field_validator

from ddim_demo.diffusion.metrics import rmse
from ddim_demo.diffusion.samplers import DDIM, DDPM, SAMPLERS, DPMSolver, Sampler
from ddim_demo.figures.scene import Grid, Heading, Plot, Scene, Series, TileRow
from ddim_demo.figures.tiles import make_output_tile
from ddim_demo.jobs.base import Job, Results, decode_outputs
from ddim_demo.jobs.inputs import NoiseJob
from ddim_demo.jobs.sampling import SampleJob
from ddim_demo.models.base import Model
from ddim_demo.tabs.base import DEFAULT_SEED, QUALITY_GROUP, Tab, define_seed
from ddim_demo.tabs.notation import DDIM_SIGMA, DDIM_STEP, define_symbols
from ddim_demo.tabs.quality_figure import DPM_SOLVER_DEFINITION, SIGMA_HAT_DEFINITION
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import join_sentences, tr
from ddim_demo.utils.settings import define_setting
from ddim_demo.utils.validation import parse_integers

ETAS = (0.0, 0.2, 0.5, 1.0)
MAX_COLUMN_COUNT = 8
CONVERGED_STEPS = 250  # Minimum step count of the reference solution, if the schedule allows it.
DPM_SOLVER_TITLE, _ = SAMPLERS["dpm_solver"]
# The label and color of each grid row, by job name prefix.
ROW_STYLES = {
    **{f"eta_{eta:g}": (f"η = {eta:g}", "ddim") for eta in ETAS},
    "sigma_hat": ("DDPM σ̂", "ddpm"),
    "dpm_solver": (DPM_SOLVER_TITLE, "dpm_solver"),
}
# The label, color and matplotlib line style of each curve, by job name prefix.
CURVE_STYLES = {
    "eta_0": (tr("DDIM, uniform spacing"), "ddim", "o-"),
    "quadratic": (tr("DDIM, quadratic spacing"), "ddim", "s--"),
    "dpm_solver": (tr("{name}, quadratic spacing", name=DPM_SOLVER_TITLE), "dpm_solver", "D-"),
}


class Sweep(Tab):
    """Sample from one x_T at several step counts and values of η."""

    command = "sweep"
    label = tr("Steps × η")
    group = QUALITY_GROUP
    has_curves = True
    # In bfloat16, rounding exceeds the solver's error from about 50 steps on, and hides its decay.
    needs_float32 = True
    has_concurrent_runs = True
    static_site_values = {"seed": ()}

    seed: int = define_seed(DEFAULT_SEED, tr("Seed"), tr("Initial noise"))
    steps: str = define_setting(
        "5, 10, 20, 50, 100",
        tr("Step counts"),
        tr("Up to 8 comma-separated values"),
        role="step_counts",
    )

    @field_validator("steps")
    @classmethod
    def _check_column_count(cls, steps: str) -> str:
        column_count = len(set(parse_integers(tr("Step counts"), steps)))
        if column_count > MAX_COLUMN_COUNT:
            raise UserError(
                tr(
                    "Step counts must have at most {max_count} distinct values, got {count}.",
                    max_count=MAX_COLUMN_COUNT,
                    count=column_count,
                )
            )
        return steps

    def parse_step_counts(self) -> list[int]:
        """Return the distinct values of `steps` in ascending order."""
        return sorted(set(parse_integers(tr("Step counts"), self.steps)))

    def get_converged_steps(self, model: Model) -> int:
        """Return the step count of the DPM-Solver++(2M) run that approximates the ODE solution."""
        return min(max(CONVERGED_STEPS, 2 * self.parse_step_counts()[-1]), model.schedule.top + 1)

    def make_jobs(self, model: Model) -> dict[str, Job]:
        x_T_job, step_counts = NoiseJob(self.seed), self.parse_step_counts()
        # Start the longest job first, so that it does not run last while the other cores are idle.
        jobs: dict[str, Job] = {
            "converged": SampleJob(x_T_job, DPMSolver(self.get_converged_steps(model)))
        }
        for steps in step_counts:
            samplers: dict[str, Sampler] = {f"eta_{eta:g}": DDIM(steps, eta) for eta in ETAS}
            samplers |= {"sigma_hat": DDPM(steps, "large"), "dpm_solver": DPMSolver(steps)}
            for prefix, sampler in samplers.items():
                jobs[f"{prefix}_at_{steps}"] = SampleJob(x_T_job, sampler, self.seed)
        # Also run DDIM on DPM-Solver++'s spacing, to isolate the effect of the solver.
        for steps in step_counts:
            jobs[f"quadratic_at_{steps}"] = SampleJob(x_T_job, DDIM(steps, spacing="quadratic"))
        return jobs

    def build_scene(self, model: Model, results: Results) -> Scene:
        step_counts = self.parse_step_counts()
        rows = [
            TileRow(
                label,
                [make_output_tile(results[f"{prefix}_at_{steps}"]) for steps in step_counts],
                color,
            )
            for prefix, (label, color) in ROW_STYLES.items()
        ]
        headers = [str(len(model.schedule.levels(steps))) for steps in step_counts]
        grid = Grid(Heading(tr("Samples"), subtitle=tr("by step count")), rows, headers=headers)
        error_series = self._build_error_series(model, results)
        reference = tr(
            "RMSE to {name} at {steps} steps",
            name=DPM_SOLVER_TITLE,
            steps=self.get_converged_steps(model),
        )
        plot = Plot(
            Heading(tr("ODE solver error"), subtitle=tr("η = 0, lower is better")),
            tr("network evaluations (NFE)"),
            reference,
            tuple(error_series.values()),
            log_x=True,
            log_y=True,
        )
        return Scene(
            title=tr("DDIM from one x_T: step count against η"),
            panel_rows=[[grid, plot]],
            commentary=self.format_commentary(model, results),
            arrays={f"{name}_curve": [series.x, series.y] for name, series in error_series.items()},
            equations=[DDIM_STEP, DDIM_SIGMA],
            symbols=define_symbols(
                *("x_T", "s", "alpha_bar", "x0_hat", "eps", "z", "nfe"),
                extra=(
                    SIGMA_HAT_DEFINITION,
                    DPM_SOLVER_DEFINITION,
                    tr("RMSE: root mean squared error, for pixels in [0, 1]"),
                ),
            ),
        )

    def format_commentary(self, model: Model, results: Results) -> str:
        """Return the "What to notice" text for possibly unfinished `results`."""
        introduction = tr(
            "All runs share one x_T. From η = 0 down to σ̂, each row adds more noise per step."
        )
        step_counts = self.parse_step_counts()
        min_steps, max_steps = step_counts[0], step_counts[-1]
        names = [f"eta_{eta}_at_{steps}" for eta in (0, 1) for steps in (min_steps, max_steps)]
        outputs = decode_outputs(model, (results[name] for name in names))
        if min_steps == max_steps or not outputs:
            return introduction
        eta_0_rmse, eta_1_rmse = rmse(*outputs[:2]), rmse(*outputs[2:])
        measurement = tr(
            "The RMSE between the first and the last column is {eta_0_rmse:.2f} at η = 0, and "
            "{eta_1_rmse:.2f} at η = 1.",
            eta_0_rmse=eta_0_rmse,
            eta_1_rmse=eta_1_rmse,
        )
        is_eta_0_more_consistent = eta_1_rmse > 1.5 * eta_0_rmse
        conclusion = tr("At η = 0 the image is more consistent across step counts.")
        return join_sentences(
            introduction, measurement, conclusion if is_eta_0_more_consistent else ""
        )

    def _build_error_series(self, model: Model, results: Results) -> dict[str, Series]:
        """Return the RMSE to the converged sample against NFE, for each finished curve."""
        error_series = {}
        step_counts = tuple(len(model.schedule.levels(steps)) for steps in self.parse_step_counts())
        for prefix, (label, color, style) in CURVE_STYLES.items():
            trajectories = [results[f"{prefix}_at_{steps}"] for steps in self.parse_step_counts()]
            if images := decode_outputs(model, [*trajectories, results["converged"]]):
                *samples, converged_sample = images
                call_counts = tuple(trajectory.network_call_count for trajectory in trajectories)
                errors = tuple(rmse(sample, converged_sample) for sample in samples)
                error_series[prefix] = Series(
                    label,
                    call_counts,
                    errors,
                    color,
                    style,
                    step_counts=step_counts,
                    call_counts=call_counts,
                    sample_count=1,
                )
        return error_series
