"""The "Four mistakes" tab: incorrect DDIM implementations compared with the correct one."""

from ddim_demo.diffusion.faulty_samplers import IncorrectDDIM, Mistake
from ddim_demo.diffusion.metrics import compute_error_map, rmse
from ddim_demo.diffusion.samplers import DDIM
from ddim_demo.figures.formatting import format_number
from ddim_demo.figures.scene import Grid, Heading, Scene, TileRow
from ddim_demo.figures.tiles import ERROR_SCALE, make_error_tile, make_output_tile
from ddim_demo.jobs.base import Job, Results, decode_outputs
from ddim_demo.jobs.inputs import NoiseJob
from ddim_demo.jobs.sampling import SampleJob
from ddim_demo.models.base import Model
from ddim_demo.tabs.base import DEFAULT_SEED, THEORY_GROUP, Tab, define_seed, define_steps
from ddim_demo.tabs.notation import DDIM_STEP, define_symbols
from ddim_demo.utils.i18n import join_sentences, join_with_template, tr

# The title and explanation of each mistake.
MISTAKES: dict[Mistake, tuple[str, str]] = {
    "neighbour": (
        tr("1. Skip timesteps, but use s = t − 1"),
        tr("Each step removes the noise of only one timestep."),
    ),
    "clamp": (
        tr("2. Clip x_t to [−1, 1]"),
        tr("In training, x_t exceeds that range."),
    ),
    "variance": (
        tr("3. Multiply z by σ² (η = 1)"),
        tr("σ < 1, so too little noise is added."),
    ),
    "stale": (
        tr("4. Clip x̂₀, keep the old ε̂"),
        tr("ε̂ must be recomputed from the clipped x̂₀."),
    ),
}
MIN_VISIBLE_RMSE = 0.01  # For pixel values in [0, 1].


class Mistakes(Tab):
    """Compare four common DDIM implementation mistakes with the correct sampler."""

    command = "mistakes"
    label = tr("Four mistakes")
    group = THEORY_GROUP
    has_concurrent_runs = True
    static_site_values = {"seed": (), "steps": (10, 50)}

    seed: int = define_seed(DEFAULT_SEED, tr("Seed"), tr("Initial noise and step noise"))
    steps: int = define_steps(50, tr("Steps"), tr("Steps per sample"))

    def make_jobs(self, model: Model) -> dict[str, Job]:
        x_T_job = NoiseJob(self.seed)
        jobs: dict[str, Job] = {}
        for mistake in MISTAKES:
            eta = 1.0 if mistake == "variance" else 0.0  # At η = 0, σ² equals σ.
            correct_sampler = DDIM(self.steps, eta, clip=mistake == "stale")
            incorrect_sampler = IncorrectDDIM(self.steps, eta, mistake=mistake)
            jobs[f"{mistake}_right"] = SampleJob(x_T_job, correct_sampler, self.seed)
            jobs[f"{mistake}_wrong"] = SampleJob(x_T_job, incorrect_sampler, self.seed)
        return jobs

    def build_scene(self, model: Model, results: Results) -> Scene:
        panels, arrays, invisible_numbers = [], {}, []
        for number, (mistake, (title, explanation)) in enumerate(MISTAKES.items(), 1):
            correct, incorrect = results[f"{mistake}_right"], results[f"{mistake}_wrong"]
            if mistake == "stale" and model.autoencoder:
                explanation = tr("Latents exceed [−1, 1], so clipping harms both runs.")
            error_tile = make_error_tile(None, tr("abs error"))
            if outputs := decode_outputs(model, [correct, incorrect]):
                arrays[f"{mistake}_error"] = error_map = compute_error_map(*outputs)
                error = rmse(*outputs)
                error_tile = make_error_tile(
                    error_map, tr("RMSE {rmse}", rmse=format_number(error, 2))
                )
                if error < MIN_VISIBLE_RMSE:
                    invisible_numbers.append(str(number))
                    explanation = join_sentences(explanation, tr("Barely visible here."))
            tiles = [
                make_output_tile(correct, tr("correct")),
                make_output_tile(incorrect, tr("incorrect")),
                error_tile,
            ]
            panels.append(
                Grid(Heading(title), [TileRow("", tiles)], scale=ERROR_SCALE, footnote=explanation)
            )
        summary = tr("None of these raises an exception.")
        if invisible_numbers:
            summary = tr(
                "None of these raises an exception, and here the effect of {numbers} is barely "
                "visible.",
                numbers=join_with_template(tr("{first} and {second}"), invisible_numbers),
            )
        return Scene(
            tr("Four common mistakes in implementing DDIM"),
            [panels[:2], panels[2:]],
            join_sentences(summary, tr("The maps show the absolute error, on [0, 1].")),
            arrays=arrays,
            equations=(DDIM_STEP,),
            symbols=define_symbols(
                "x_t",
                "s",
                "alpha_bar",
                "x0_hat",
                "eps",
                "z",
                extra=(
                    tr("σ: std of the step's noise"),
                    tr("maps: abs error; RMSE: its root mean square"),
                ),
            ),
        )
