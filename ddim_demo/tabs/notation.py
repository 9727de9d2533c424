"""The equations and symbols that several tabs share. Each is defined once, for every format."""

from ddim_demo.figures.scene import Equation
from ddim_demo.utils.i18n import join_with_template, tr

FORWARD_PROCESS = Equation(
    tr("Forward process"),
    r"x_t = \sqrt{\bar\alpha_t}\,x_0 + \sqrt{1-\bar\alpha_t}\,\varepsilon",
)
PREDICTED_X0 = Equation(
    tr("Predicted x₀"),
    r"\hat x_0 = (x_t - \sqrt{1-\bar\alpha_t}\,\hat\varepsilon)\,/\sqrt{\bar\alpha_t}",
)
DDIM_STEP = Equation(
    tr("DDIM step (Song et al., eq. 12)"),
    r"x_s = \sqrt{\bar\alpha_s}\,\hat x_0 + \sqrt{1-\bar\alpha_s-\sigma^2}\,\hat\varepsilon"
    r" + \sigma z",
)
DDIM_SIGMA = Equation(
    tr("Noise scale (eq. 16); η = 1 is DDPM"),
    r"\sigma = \eta\,\sqrt{(1-\bar\alpha_s)/(1-\bar\alpha_t)}\,\sqrt{1-\bar\alpha_t/\bar\alpha_s}",
)
CLASSIFIER_FREE_GUIDANCE = Equation(
    tr("Classifier-free guidance"),
    r"\hat\varepsilon = \hat\varepsilon_\emptyset"
    r" + w\,(\hat\varepsilon_c-\hat\varepsilon_\emptyset)",
)

SYMBOL_DEFINITIONS = {
    "x_0": tr("x₀: clean image"),
    "x_t": tr("x_t: noisy image at timestep t"),
    "x_T": tr("x_T: initial noise"),
    "s": tr("s: next timestep, below t"),
    "alpha_bar": tr("ᾱ_t: signal fraction (α_t in the DDIM paper)"),
    "eps": tr("ε̂: predicted noise"),
    "x0_hat": tr("x̂₀: predicted clean image"),
    "z": tr("z: new Gaussian noise"),
    "nfe": tr("NFE: network evaluations"),
}


def define_symbols(*keys: str, extra: tuple[str, ...] = ()) -> str:
    """Return the `Scene.symbols` text for keys of `SYMBOL_DEFINITIONS`, then any `extra` ones."""
    definitions = [*(SYMBOL_DEFINITIONS[key] for key in keys), *extra]
    return join_with_template(tr("{first}; {second}"), definitions)
