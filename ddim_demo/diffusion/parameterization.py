"""Conversion between a network's prediction types: ε, x_0, and v = √ᾱ · ε − √(1 − ᾱ) · x_0."""

from math import sqrt
from typing import Literal

from torch import Tensor

from ddim_demo.utils.validation import check_choice

PredictionType = Literal["epsilon", "v_prediction", "sample"]  # diffusers' `prediction_type`.

PREDICTION_TYPES_BY_NAME: dict[str, PredictionType] = {
    "epsilon": "epsilon",
    "v": "v_prediction",
    "v_prediction": "v_prediction",
    "sample": "sample",
}


def parse_prediction_type(name: str) -> PredictionType:
    """Return diffusers' name for a prediction type, or raise `UserError` if it is unknown."""
    check_choice("prediction", name, PREDICTION_TYPES_BY_NAME)
    return PREDICTION_TYPES_BY_NAME[name]


def to_eps(output: Tensor, prediction: PredictionType, x_t: Tensor, alpha_bar: float) -> Tensor:
    """Convert a network's output to ε̂.

    Args:
        output: ε̂, v̂ or x̂₀, according to `prediction`.
        prediction: The network's prediction type.
        x_t: The network's input, with the shape of `output`.
        alpha_bar: ᾱ at the timestep of `x_t`.
    """
    signal_scale, noise_scale = sqrt(alpha_bar), sqrt(1 - alpha_bar)
    if prediction == "v_prediction":
        return signal_scale * output + noise_scale * x_t
    if prediction == "sample":
        return (x_t - signal_scale * output) / noise_scale
    return output


def compute_loss_weight(prediction: PredictionType, snr: float) -> float:
    """Return the squared error of `prediction` divided by that of the x̂₀ that it implies.

    Args:
        prediction: The network's prediction type.
        snr: ᾱ / (1 − ᾱ) at the timestep of the network's input.
    """
    return {"epsilon": snr, "v_prediction": 1 + snr, "sample": 1.0}[prediction]


def compute_error_gain(prediction: PredictionType, alpha_bar: float) -> float:
    """Return the factor that multiplies an error in ε̂ on conversion to x̂₀, or in x̂₀ to ε̂.

    v-prediction returns 0, because neither of its conversions amplifies an error.
    """
    if prediction == "v_prediction":
        return 0.0
    sqrt_snr = sqrt(alpha_bar / (1 - alpha_bar))
    return sqrt_snr if prediction == "sample" else 1 / sqrt_snr
