"""The coordinates in which a DDIM step is an Euler step: their equations and their text."""

from dataclasses import dataclass

from ddim_demo.diffusion.equivalences import Coordinates
from ddim_demo.figures.scene import Equation
from ddim_demo.tabs.notation import DDIM_SIGMA, DDIM_STEP
from ddim_demo.utils.i18n import tr

ODE_STATE = Equation(tr("ODE state"), r"y_t = x_t/\sqrt{\bar\alpha_t}")
ODE_TIME = Equation(tr("ODE time"), r"\rho_t = \sqrt{1/\bar\alpha_t-1}")
ODE_STEP = Equation(
    tr("DDIM at η = 0: an Euler step"),
    r"y_s = y_t + (\rho_s-\rho_t)\,\hat\varepsilon",
)
FLOW_STATE = Equation(
    tr("Flow-matching state"), r"u_t = \dfrac{x_t}{\sqrt{\bar\alpha_t}+\sqrt{1-\bar\alpha_t}}"
)
FLOW_TIME = Equation(
    tr("Time: 0 is data, 1 is noise"),
    r"\tau_t = \dfrac{\sqrt{1-\bar\alpha_t}}{\sqrt{\bar\alpha_t}+\sqrt{1-\bar\alpha_t}}",
)
FLOW_STEP = Equation(
    tr("DDIM at η = 0: an Euler step"),
    r"u_s = u_t + (\tau_s-\tau_t)(\hat\varepsilon-\hat x_0)",
)
POINT_SYMBOLS = (
    tr("x_t: a point at timestep t"),
    tr("x̂₀: predicted clean point"),
    tr("grey: density"),
)


@dataclass(frozen=True)
class CoordinateText:
    """The text of the "2-D paths" tab that depends on its `coordinates` setting.

    Attributes:
        name: The entry in the menu.
        title: The end of the scene's title.
        explanation: The end of the commentary.
        definitions: The equations of the coordinates.
        ddim_equations: The DDIM step in these coordinates.
        symbols: The definitions of symbols that only these coordinates need.
    """

    name: str
    title: str
    explanation: str
    definitions: tuple[Equation, ...]
    ddim_equations: tuple[Equation, ...]
    symbols: tuple[str, ...]


COORDINATE_TEXTS: dict[Coordinates, CoordinateText] = {
    "x": CoordinateText(
        tr("x (diffusion)"),
        tr("paths of x_t"),
        tr("x̂₀ is a weighted mean of the data, so a long step can end between modes."),
        (),
        (DDIM_STEP, DDIM_SIGMA),
        (),
    ),
    "y": CoordinateText(
        tr("y (ODE)"),
        tr("paths of the ODE's y"),
        tr(
            "In y = x_t / √ᾱ_t, DDIM at η = 0 is Euler's method on the probability-flow ODE: each "
            "step points at x̂₀. The samples are the same as in x. The view zooms in as t falls, "
            "so drawing is off."
        ),
        (ODE_STATE, ODE_TIME),
        (ODE_STEP,),
        (tr("the view zooms in as t falls"),),
    ),
    "u": CoordinateText(
        tr("u (flow)"),
        tr("paths of flow matching's u"),
        tr(
            "In u = x_t / (√ᾱ_t + √(1 − ᾱ_t)), DDIM at η = 0 is flow matching with Euler's method: "
            "each step points at x̂₀. The samples are the same as in x."
        ),
        (FLOW_STATE, FLOW_TIME),
        (FLOW_STEP,),
        (),
    ),
}
