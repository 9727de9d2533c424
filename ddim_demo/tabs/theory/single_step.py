"""The "One step" tab: the three terms of a DDIM step (equation 12 of Song et al.)."""

from typing import Self

from pydantic import model_validator

from ddim_demo.diffusion.identities import split_ddim_step
from ddim_demo.diffusion.noise import make_step_noise
from ddim_demo.diffusion.samplers import DDIM
from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP
from ddim_demo.figures.formatting import format_number
from ddim_demo.figures.scene import Equation, Grid, Heading, Scene, Tile, TileRow
from ddim_demo.images.sources import ImageField
from ddim_demo.jobs.base import Job, Results
from ddim_demo.jobs.image_loading import make_x0_job
from ddim_demo.jobs.inputs import AddNoiseJob, NoiseJob
from ddim_demo.jobs.sampling import StepJob
from ddim_demo.models.base import Model
from ddim_demo.tabs.base import (
    THEORY_GROUP,
    Tab,
    define_eta,
    define_image,
    define_seed,
    define_timestep,
)
from ddim_demo.tabs.notation import DDIM_SIGMA, DDIM_STEP, define_symbols
from ddim_demo.utils.i18n import concatenate_phrases, tr
from ddim_demo.utils.validation import ParameterError

HEADERS = (
    tr("Predicted x₀"),
    tr("Direction to x_t"),
    tr("Random noise"),
    tr("Input and output"),
)
DDPM_STEP = Equation(
    tr("DDPM step (η = 1), α = ᾱ_t / ᾱ_s"),
    r"x_s = \dfrac{1}{\sqrt{\alpha}}"
    r"\left(x_t - \dfrac{1-\alpha}{\sqrt{1-\bar\alpha_t}}\,\hat\varepsilon\right) + \sigma z",
)
TEXT = (
    concatenate_phrases(
        [
            tr(
                "**The DDIM step** from timestep $t$ to any lower timestep $s$ (Song et al., eq. "
                "12):"
            ),
            DDIM_STEP.to_markdown(),
        ]
    ),
    concatenate_phrases(
        [
            tr("**η scales the random noise**, from none at 0 to DDPM's at 1 (eq. 16):"),
            DDIM_SIGMA.to_markdown(),
        ]
    ),
    concatenate_phrases(
        [
            tr(
                "**The DDPM step**, with {definition}, is the case η = 1:",
                definition=r"${\alpha = \bar\alpha_t/\bar\alpha_s}$",
            ),
            DDPM_STEP.to_markdown(),
        ]
    ),
)


class SingleStep(Tab):
    """Show the three terms of one DDIM step (Song et al., eq. 12)."""

    command = "step"
    label = tr("One step")
    group = THEORY_GROUP
    text = TEXT
    advanced_settings = ("seed", "picture")
    static_site_values = {"t": (400, 800), "s": (0, 200, 350), "eta": (0, 0.25, 0.5, 0.75, 1)}

    t: int = define_timestep(400, tr("From timestep t"), tr("Start of the step"))
    s: int = define_timestep(
        200, tr("To timestep s"), tr("End of the step; −1 is x₀"), low=CLEAN_TIMESTEP
    )
    eta: float = define_eta(0.5)
    seed: int = define_seed(100, tr("Seed"), tr("Added noise ε and z"))
    picture: ImageField = define_image(
        "sample:10", tr("Image"), tr("Clean image x₀: an example or an upload")
    )

    @model_validator(mode="after")
    def _check_descending_timesteps(self) -> Self:
        if self.s >= self.t:
            message = tr("s must be below t = {t}, got {s}.", t=self.t, s=self.s)
            raise ParameterError(message, "s", self.s)
        return self

    def make_jobs(self, model: Model) -> dict[str, Job]:
        x_t_job = AddNoiseJob(make_x0_job(self.picture, model), NoiseJob(self.seed), self.t)
        return {"guess": StepJob(x_t_job, DDIM(eta=self.eta), self.t, self.s, self.seed)}

    def build_scene(self, model: Model, results: Results) -> Scene:
        title = tr(
            "One DDIM step from t = {t} to s = {s}, η = {eta:g}",
            t=self.t,
            s=format_number(self.s, 6),
            eta=self.eta,
        )
        frames, x_s = results["guess"].frames, results["guess"].output
        if x_s is None:
            return Scene(title, [])
        step_input = frames[0].to_step_input(self.s, model)
        z = make_step_noise(step_input.x_t, [self.seed])()  # The same noise that the job drew.
        coefficients, terms = zip(*split_ddim_step(self.eta, step_input, z), strict=True)
        x0_coefficient, eps_coefficient, sigma = coefficients

        unweighted_tiles = [
            Tile(step_input.x0_hat, "x̂₀"),
            Tile(step_input.eps, "ε̂"),
            Tile(z, "z"),
            Tile(step_input.x_t, tr("{symbol} at t = {t}", symbol="x_t", t=self.t)),
        ]
        weighted_tiles = [
            Tile(terms[0], f"{x0_coefficient:.3f} · x̂₀"),
            Tile(terms[1], f"+ {eps_coefficient:.3f} · ε̂"),
            Tile(terms[2], f"+ {sigma:.3f} · z"),
            Tile(x_s, "= x_s"),
        ]
        rows = [
            TileRow(tr("unweighted"), unweighted_tiles),
            TileRow(tr("weighted"), weighted_tiles, "ddim"),
        ]
        return Scene(
            title,
            [[Grid(Heading(), rows, HEADERS)]],
            tr(
                "η only splits the noise variance between ε̂ and z: {direction:.3f}² + "
                "{sigma:.3f}² ≈ {total:.3f} = 1 − ᾱ_s at every η.",
                direction=eps_coefficient,
                sigma=sigma,
                total=1 - step_input.alpha_bar_s,
            ),
            arrays={
                "z": z,
                "x_s": x_s,
                "coefficients": [x0_coefficient, eps_coefficient, sigma],
                "terms": [term.numpy() for term in terms],
            },
            equations=(DDIM_STEP, DDIM_SIGMA, DDPM_STEP),
            symbols=define_symbols("x_t", "s", "alpha_bar", "x0_hat", "eps", "z"),
        )
