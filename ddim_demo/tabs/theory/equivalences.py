"""The "Beyond DDIM" tab: DDIM as score-based, ODE and flow-matching sampling, and guidance."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise

import torch
from torch import Tensor

from ddim_demo.diffusion.equivalences import compute_score, take_flow_step, take_ode_step
from ddim_demo.diffusion.guidance import compute_guided_eps
from ddim_demo.diffusion.noise import sample_gaussian
from ddim_demo.diffusion.samplers import DDIM, StepInput
from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP
from ddim_demo.figures.formatting import format_label_heading, format_number
from ddim_demo.figures.scene import (
    Equation,
    Grid,
    Heading,
    PanelRow,
    PointCloud,
    Scene,
    Table,
    TileRow,
)
from ddim_demo.figures.tiles import make_output_tile
from ddim_demo.jobs.base import Job, Results, Trajectory
from ddim_demo.jobs.guidance import GuidanceJob
from ddim_demo.jobs.inputs import NoiseJob
from ddim_demo.jobs.sampling import SampleJob, get_max_frame_count
from ddim_demo.models.base import Model
from ddim_demo.models.toy_models import TOY_LABEL, get_toy_model
from ddim_demo.models.toy_shapes import VIEW_HALF_WIDTH
from ddim_demo.tabs.base import DEFAULT_SEED, THEORY_GROUP, Tab, define_seed, define_steps
from ddim_demo.tabs.coordinates import FLOW_STEP, ODE_STEP
from ddim_demo.tabs.density_2d import compute_density_grid
from ddim_demo.tabs.notation import CLASSIFIER_FREE_GUIDANCE, define_symbols
from ddim_demo.utils.i18n import concatenate_phrases, tr

GUIDANCE_SCALES = (0, 0.5, 1, 2, 4, 8)
TOY_GUIDANCE_SCALES = (0, 0.5, 1, 4)
SCORE_CHECK_TIMESTEPS = (50, 250, 600)  # On the toy mixture's schedule.
TOY_GUIDANCE_EXPLANATION = tr(
    "This model does not support classifier-free guidance, so a 2-D Gaussian mixture (grey) "
    "replaces it. The class is the top three components."
)
SCORE = Equation(tr("Score"), r"\nabla \log p_t(x) = -\hat\varepsilon\,/\sqrt{1-\bar\alpha_t}")
EULER_STEPS = Equation(
    tr("DDIM at η = 0 as Euler steps: ODE, and flow matching"),
    rf"{ODE_STEP.tex},\quad {FLOW_STEP.tex}",
)
ODE_DEFINITIONS = "y = x/√ᾱ, ρ = √(1/ᾱ − 1)"
FLOW_DEFINITIONS = "u = y/(1 + ρ), τ = ρ/(1 + ρ)"
TEXT = (
    concatenate_phrases(
        [
            tr("**The score**, the gradient of the log density, is the predicted noise, rescaled:"),
            SCORE.to_markdown(),
        ]
    ),
    concatenate_phrases(
        [
            tr(
                "**ODE.** DDIM at η = 0 is Euler's method in {state} and {time}:",
                state=r"${y = x/\sqrt{\bar\alpha}}$",
                time=r"${\rho = \sqrt{1/\bar\alpha-1}}$",
            ),
            ODE_STEP.to_markdown(),
        ]
    ),
    concatenate_phrases(
        [
            tr(
                "**Flow matching** takes the same step in {state} and {time}:",
                state=r"${u = y/(1+\rho)}$",
                time=r"${\tau = \rho/(1+\rho)}$",
            ),
            FLOW_STEP.to_markdown(),
        ]
    ),
    concatenate_phrases(
        [
            tr(
                r"**Classifier-free guidance**, with class $c$, no class $\emptyset$ and scale $w$:"
            ),
            CLASSIFIER_FREE_GUIDANCE.to_markdown(),
        ]
    ),
)


@dataclass(frozen=True)
class ToyMixtureJob(GuidanceJob):
    """A guided job on the 2-D ring mixture, for when the selected model has no null class."""

    def get_base_model(self, model: Model) -> Model:
        return get_toy_model("ring")


class Equivalences(Tab):
    """Relate DDIM to the score, an ODE and flow matching, and vary the guidance scale."""

    command = "beyond"
    label = tr("Beyond DDIM")
    group = THEORY_GROUP
    has_concurrent_runs = True
    text = TEXT
    static_site_values = {"seed": (), "steps": (5, 20)}

    seed: int = define_seed(DEFAULT_SEED, tr("Seed"), tr("Initial noise"))
    steps: int = define_steps(20, tr("Steps"), tr("Steps per sample"))

    def make_jobs(self, model: Model) -> dict[str, Job]:
        sample_job = SampleJob(NoiseJob(self.seed), DDIM(self.steps))
        jobs: dict[str, Job] = {
            "ddim": replace(sample_job, max_frame_count=get_max_frame_count(model))
        }
        if model.has_null_class:
            label = _get_class_label(model)
            return jobs | {
                f"scale_{w:g}": GuidanceJob(sample_job, label, w) for w in GUIDANCE_SCALES
            }
        toy_steps = min(self.steps, get_toy_model("ring").schedule.T)
        toy_job = replace(sample_job, sampler=DDIM(toy_steps))
        return jobs | {
            f"scale_{w:g}": ToyMixtureJob(toy_job, TOY_LABEL, w) for w in TOY_GUIDANCE_SCALES
        }

    def list_model_notes(self, model: Model) -> list[str]:
        """Omit the selected guidance scale if the figure has its own scales."""
        return (model.base if model.has_null_class else model).list_warnings()

    def build_scene(self, model: Model, results: Results) -> Scene:
        step_inputs = _make_float64_step_inputs(model, results["ddim"])
        ddim_reference = tr("DDIM steps of this model")
        # Each check is (name, reference, max abs error). The error is None until there is a step.
        checks = [
            (
                tr("Score"),
                tr("exact score of a 2-D Gaussian mixture"),
                _compute_score_error(0, self.seed),
            ),
            (tr("ODE"), ddim_reference, _compute_step_error(take_ode_step, step_inputs)),
            (tr("Flow matching"), ddim_reference, _compute_step_error(take_flow_step, step_inputs)),
            (
                tr("Guidance"),
                tr("exact score of p(x)·p(c | x)⁴, for w = 4"),
                _compute_score_error(4, self.seed),
            ),
        ]
        rows = [
            [name, reference, "…" if error is None else format_number(error, 2)]
            for name, reference, error in checks
        ]
        table = Table(
            Heading(tr("Numerical check of each equation"), subtitle=tr("in float64")),
            [["", tr("compared with"), tr("max abs error")], *rows],
        )
        guidance_row = (
            _build_image_row(model, results)
            if model.has_null_class
            else _build_point_cloud_row(results)
        )
        return Scene(
            tr("DDIM as ODE and flow matching; classifier-free guidance"),
            [guidance_row, [table]],
            tr(
                "The errors are rounding, so the first three are DDIM in other notation. Guidance "
                "changes ε̂: w = 0 is unconditional, w = 1 is conditional, and w > 1 exaggerates "
                "the class."
            ),
            conclusion="" if model.has_null_class else TOY_GUIDANCE_EXPLANATION,
            arrays={
                "gaps": [error or 0 for _, _, error in checks],
                "density": _compute_ring_density(),
            },
            equations=(SCORE, EULER_STEPS, CLASSIFIER_FREE_GUIDANCE),
            symbols=define_symbols(
                "x_T",
                "s",
                "alpha_bar",
                "eps",
                "x0_hat",
                extra=(
                    tr("p: density of the noisy image x"),
                    ODE_DEFINITIONS,
                    FLOW_DEFINITIONS,
                    tr("w: guidance scale (1 is conditional sampling)"),
                    tr("c: class"),
                    tr("∅: no class"),
                ),
            ),
        )


def _make_float64_step_inputs(model: Model, trajectory: Trajectory) -> list[StepInput]:
    """Return the step from each frame to the next, in float64 to minimize rounding error."""
    step_inputs = []
    for frame, next_frame in pairwise(trajectory.frames):
        step_input = frame.to_step_input(next_frame.t, model)
        x_t, eps = step_input.x_t.double(), step_input.eps.double()
        x0_hat = model.schedule.x0_from_eps(x_t, eps, step_input.t)
        step_inputs.append(replace(step_input, x_t=x_t, eps=eps, x0_hat=x0_hat))
    return step_inputs


def _get_class_label(model: Model) -> str:
    return model.guidance.label or model.labels[-1]


def _compute_step_error(
    take_step: Callable[[StepInput], Tensor], step_inputs: list[StepInput]
) -> float | None:
    """Return the max abs error between `take_step` and DDIM's step, or None without inputs."""
    differences = (
        take_step(step_input) - DDIM().step(step_input, step_input.eps.clone)
        for step_input in step_inputs
    )
    return max((float(difference.abs().max()) for difference in differences), default=None)


@lru_cache(64)  # `build_scene` is called many times per run.
def _compute_score_error(w: float, seed: int) -> float:
    """Return the max abs error between the score from ε̂ at guidance scale `w` and autograd's.

    This uses the ring mixture because its density, unlike a network's, is known.
    """
    ring, errors = get_toy_model("ring"), []
    x = sample_gaussian(ring.shape, [seed]).double()

    def compute_guided_log_density(x: Tensor, t: int) -> Tensor:
        """Return log p(x) + w log p(c | x) up to a constant, using p(c | x) ∝ p(x | c) / p(x)."""
        log_p = ring.mixture.compute_log_density(x, t)
        return (log_p + w * (ring.conditional_mixture.compute_log_density(x, t) - log_p)).sum()

    for t in SCORE_CHECK_TIMESTEPS:
        gradient = torch.autograd.functional.jacobian(partial(compute_guided_log_density, t=t), x)
        eps = compute_guided_eps(ring.conditional_mixture(x, t).clone, ring.mixture(x, t).clone, w)
        score = compute_score(eps, ring.schedule.alpha_bar(t))
        errors.append(float((score - gradient).abs().max()))
    return max(errors)


def _build_image_row(model: Model, results: Results) -> PanelRow:
    tiles = [make_output_tile(results[f"scale_{w:g}"], f"w = {w:g}") for w in GUIDANCE_SCALES]
    title = format_label_heading(_get_class_label(model))
    heading = Heading(title, subtitle=tr("class c, same x_T"), literal=True)
    return [Grid(heading, [TileRow("", tiles)])]


def _compute_ring_density() -> Tensor:
    return compute_density_grid(get_toy_model("ring").mixture, CLEAN_TIMESTEP)


def _build_point_cloud_row(results: Results) -> PanelRow:
    return [
        PointCloud(
            Heading(f"w = {w:g}", "ddim", tr("class: {label}", label=TOY_LABEL)),
            _compute_ring_density(),
            torch.empty(1, 0, 2) if (points := results[f"scale_{w:g}"].output) is None else points,
            VIEW_HALF_WIDTH,
        )
        for w in TOY_GUIDANCE_SCALES
    ]
