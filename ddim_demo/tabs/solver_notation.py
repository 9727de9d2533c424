"""The step equations of DDPM and of the solvers that a tab can compare it with."""

from ddim_demo.diffusion.samplers import DPMSolver, Heun
from ddim_demo.figures.scene import Equation
from ddim_demo.utils.i18n import tr

DDPM_STEP = Equation(
    tr("DDPM step (Ho et al., algorithm 2)"),
    r"x_s = (x_t - \beta\,\hat\varepsilon\,/\sqrt{1-\bar\alpha_t})\,/\sqrt{1-\beta} + \sigma z",
)
DPM_SOLVER_STEP = Equation(
    tr("DPM-Solver++(2M) step (Lu et al.)"),
    r"x_s = \sqrt{(1-\bar\alpha_s)/(1-\bar\alpha_t)}\,x_t + \sqrt{\bar\alpha_s}\,(1-e^{-h})\,D",
)
HEUN_STEP = Equation(
    tr("Heun step (Karras et al.)"),
    r"x_s/\sqrt{\bar\alpha_s} = x_t/\sqrt{\bar\alpha_t}"
    r" + (\rho_s-\rho_t)\,(\hat\varepsilon+\hat\varepsilon_s)/2",
)
DDPM_SYMBOLS = ("β = 1 − ᾱ_t/ᾱ_s", tr("σ: std of the added noise"))
# The equations that follow `DDPM_STEP`, and their additional symbols, by sampler class.
SOLVER_NOTATION: dict[object, tuple[tuple[Equation, ...], tuple[str, ...]]] = {
    DPMSolver: (
        (DPM_SOLVER_STEP,),
        (
            tr("h: half the step's increase in log signal-to-noise ratio"),
            tr("D: x̂₀ extrapolated from the last two steps"),
        ),
    ),
    Heun: ((HEUN_STEP,), ("ρ_t = √((1 − ᾱ_t)/ᾱ_t)", tr("ε̂_s: ε̂ after a trial DDIM step to s"))),
}


def get_solver_notation(sampler_class: object) -> tuple[tuple[Equation, ...], tuple[str, ...]]:
    """Return the equations of DDPM and of `sampler_class` if it has any, and their symbols."""
    equations, symbols = SOLVER_NOTATION.get(sampler_class, ((), ()))
    return (DDPM_STEP, *equations), (*DDPM_SYMBOLS, *symbols)
