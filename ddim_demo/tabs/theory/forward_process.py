"""The "Adding noise" tab: the forward process and the training objective."""

from collections.abc import Sequence
from operator import mul

from torch import Tensor

from ddim_demo.diffusion.parameterization import PredictionType, compute_loss_weight
from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP, Schedule, Spacing
from ddim_demo.figures.formatting import format_timestep
from ddim_demo.figures.scene import Equation, Grid, Heading, Plot, Scene, Series, Tile, TileRow
from ddim_demo.images.sources import ImageField
from ddim_demo.jobs.base import Frame, Job, Results
from ddim_demo.jobs.image_loading import make_x0_job
from ddim_demo.jobs.inputs import NoiseJob
from ddim_demo.jobs.sampling import DenoiseJob, subsample_timesteps
from ddim_demo.models.base import Model
from ddim_demo.tabs.base import (
    THEORY_GROUP,
    Tab,
    define_image,
    define_seed,
    define_spacing,
    define_steps,
)
from ddim_demo.tabs.notation import FORWARD_PROCESS, define_symbols
from ddim_demo.utils.i18n import concatenate_phrases, tr

ValuesByPrediction = dict[PredictionType, tuple[float, ...]]

TITLE = tr("The training objective: one network serves DDPM and DDIM")
MAX_FRAME_COUNT = 10
LOSS_TIMESTEP_COUNT = 12
# The symbol, the formula of the loss weight, the color and the line style of each prediction type.
PREDICTION_STYLES: dict[PredictionType, tuple[str, str, str, str]] = {
    "v_prediction": ("v", "1 + SNR", "error", "s-"),
    "epsilon": ("ε", "SNR", "foreground", "o-"),
    "sample": ("x₀", "1", "muted", "^-"),
}
TRAINING_OBJECTIVE = Equation(
    tr("Objective (Ho et al., eq. 14), for any sampler"),
    r"L = \mathbb{E}_{x_0,\,t,\,\varepsilon}\,\Vert\hat\varepsilon(x_t, t)-\varepsilon\Vert^2",
)
LOSS_WEIGHTS = Equation(
    tr("The losses differ only by a weight"),
    r"\Vert\hat x_0-x_0\Vert^2 = \dfrac{\Vert\hat\varepsilon-\varepsilon\Vert^2}{\mathrm{SNR}}"
    r" = \dfrac{\Vert\hat v-v\Vert^2}{1+\mathrm{SNR}}",
)
TEXT = (
    concatenate_phrases(
        [
            tr(
                r"**The forward process** noises an image $x_0$ to any timestep $t$ directly, with "
                r"Gaussian noise $\varepsilon$:"
            ),
            FORWARD_PROCESS.to_markdown(),
        ]
    ),
    concatenate_phrases(
        [
            tr(
                "**One network serves both samplers.** No sampler appears in the training "
                "objective, only one $x_t$ at a time:"
            ),
            TRAINING_OBJECTIVE.to_markdown(),
        ]
    ),
    concatenate_phrases(
        [
            tr("**Predicting ε, x₀ or v** only reweights the timesteps:"),
            LOSS_WEIGHTS.to_markdown(),
        ]
    ),
)


class ForwardProcess(Tab):
    """Add noise to an image, and plot the training loss against the timestep."""

    command = "noising"
    label = tr("Adding noise")
    group = THEORY_GROUP
    has_curves = True
    text = TEXT
    advanced_settings = ("seed",)
    static_site_values = {"steps": (5, 10, 20, 50), "spacing": ("trailing", "leading", "quadratic")}

    picture: ImageField = define_image(
        "sample:10", tr("Image"), tr("Clean image x₀: an example or an upload")
    )
    steps: int = define_steps(10, tr("Steps"), tr("Timesteps that a sampler visits"))
    spacing: Spacing = define_spacing()
    seed: int = define_seed(100, tr("Seed"), tr("Added noise ε"))

    def make_jobs(self, model: Model) -> dict[str, Job]:
        timesteps = model.schedule.levels(self.steps, self.spacing)
        ascending_timesteps = tuple(reversed(subsample_timesteps(timesteps, MAX_FRAME_COUNT)))
        # Quadratic spacing is densest at low t, where the losses change fastest.
        loss_timesteps = model.schedule.levels(
            min(LOSS_TIMESTEP_COUNT, model.schedule.T), "quadratic"
        )
        x0_job, noise_job = make_x0_job(self.picture, model), NoiseJob(self.seed)
        return {
            "original": x0_job,
            "noised": DenoiseJob(x0_job, noise_job, ascending_timesteps),
            "loss": DenoiseJob(x0_job, noise_job, tuple(reversed(loss_timesteps))),
        }

    def build_scene(self, model: Model, results: Results) -> Scene:
        schedule = model.schedule
        frames, original = results["noised"].frames, results["original"].output
        if not frames or original is None:
            return Scene(TITLE, [])
        grid = Grid(
            Heading(),
            [
                TileRow("x_t", [Tile(original), *(Tile(frame.x_t) for frame in frames)]),
                TileRow("x̂₀", [Tile(original), *(Tile(frame.x0_hat) for frame in frames)]),
            ],
            headers=[format_timestep(t) for t in (CLEAN_TIMESTEP, *(frame.t for frame in frames))],
        )
        all_timesteps = tuple(range(schedule.T))
        sampled_timesteps = tuple(schedule.levels(self.steps, self.spacing))
        alpha_bars = tuple(map(schedule.alpha_bar, all_timesteps))
        sampled_alpha_bars = tuple(alpha_bars[t] for t in sampled_timesteps)
        schedule_plot = Plot(
            Heading(tr("Noise schedule")),
            tr("timestep t"),
            "ᾱ_t",
            (
                Series("", all_timesteps, alpha_bars, style="-"),
                Series(
                    tr("timesteps that a sampler visits"),
                    sampled_timesteps,
                    sampled_alpha_bars,
                    "ddim",
                    "o",
                ),
            ),
            x_column="timestep",
        )
        loss_frames = results["loss"].frames
        loss_timesteps = tuple(frame.t for frame in loss_frames)
        weights, losses = _compute_weights_and_losses(schedule, original, loss_frames)
        loss_plot = Plot(
            Heading(
                tr("Loss"), subtitle=tr("with {definition}", definition="v = √ᾱ·ε − √(1 − ᾱ)·x₀")
            ),
            tr("timestep t"),
            tr("mean squared error on this image"),
            tuple(
                Series(
                    tr("{symbol}-prediction", symbol=symbol),
                    loss_timesteps,
                    losses[prediction],
                    color,
                    style,
                )
                for prediction, (symbol, _, color, style) in PREDICTION_STYLES.items()
            ),
            log_y=True,
            x_column="timestep",
        )
        weight_plot = Plot(
            Heading(
                tr("Loss weight"), subtitle=tr("with {definition}", definition="SNR = ᾱ / (1 − ᾱ)")
            ),
            tr("timestep t"),
            tr("loss / x₀-prediction loss"),
            tuple(
                Series(f"{symbol}: {formula}", loss_timesteps, weights[prediction], color, style)
                for prediction, (symbol, formula, color, style) in PREDICTION_STYLES.items()
            ),
            log_y=True,
            x_column="timestep",
        )
        return Scene(
            TITLE,
            [[grid], [schedule_plot, loss_plot, weight_plot]],
            tr(
                "The three losses measure the same prediction. ε-prediction gives little weight to "
                "timesteps of low SNR, while the weight of v-prediction is never below 1. A "
                "sampler can skip timesteps without retraining."
            ),
            arrays={
                "beta": schedule.betas,
                "snr": tuple(map(schedule.snr, all_timesteps)),
                "levels": sampled_timesteps,
                **{f"{prediction}_loss": values for prediction, values in losses.items()},
                **{f"{prediction}_weight": values for prediction, values in weights.items()},
            },
            static_rows=[[grid], [schedule_plot, loss_plot]],
            equations=(FORWARD_PROCESS, TRAINING_OBJECTIVE, LOSS_WEIGHTS),
            symbols=define_symbols(
                "x_0",
                "x_t",
                "alpha_bar",
                extra=(
                    tr("ε: Gaussian noise"),
                    tr("a hat marks the network's prediction"),
                    tr("SNR: signal-to-noise ratio"),
                ),
            ),
        )


def _compute_weights_and_losses(
    schedule: Schedule, x_0: Tensor, frames: Sequence[Frame]
) -> tuple[ValuesByPrediction, ValuesByPrediction]:
    """Return each prediction type's loss weight and mean squared error at each of `frames`."""
    x0_losses = [float((frame.x0_hat - x_0).square().mean()) for frame in frames]
    weights = {
        prediction: tuple(
            compute_loss_weight(prediction, schedule.snr(frame.t)) for frame in frames
        )
        for prediction in PREDICTION_STYLES
    }
    losses = {
        prediction: tuple(map(mul, values, x0_losses)) for prediction, values in weights.items()
    }
    return weights, losses
