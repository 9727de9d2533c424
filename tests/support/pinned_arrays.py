"""Compare a figure's float32 arrays with values pinned from a float64 run."""

import json
import re

import numpy as np

FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
# Both bounds are about four times the largest difference between float32 and float64 that was
# measured on the stored figures, since other CPUs and torch versions sum in a different order.
ACCUMULATED_ERROR = 2048 * FLOAT32_EPSILON  # Of the network's output, over a short run.
ELEMENT_ERROR = 96 * FLOAT32_EPSILON  # Of x_t itself, before magnification.
# A "sample:N" input is quantized to 8 bits, so rounding can move a few of its pixels by one grey
# level. Moving the three closest to a boundary changed pinned values by up to 3e-4.
QUANTIZATION_ERROR = 1e-3


def compute_magnification(name, arrays):
    """Return the factor by which array `name` magnifies the rounding of x_t, for each element.

    x̂₀ = (x_t − √(1−ᾱ)·ε̂) / √ᾱ divides it by √ᾱ, a factor of 157 at t = 999.
    ε̂ = (x_t − √ᾱ·x̂₀) / √(1−ᾱ) divides it by √(1−ᾱ), a factor of 100 at t = 0.
    """
    magnification = np.ones(arrays[name].shape)
    match = re.fullmatch(r"(?P<job>.+)_(?P<quantity>x0_hat|eps)", name)
    if match and f"{match['job']}_t" in arrays:
        for frame_index, t in enumerate(arrays[f"{match['job']}_t"]):
            if t >= 0:  # t = -1 is the clean image, which is not derived by either formula.
                alpha_bar = arrays["alpha_bar"][t]
                variance = alpha_bar if match["quantity"] == "x0_hat" else 1 - alpha_bar
                magnification[frame_index] = variance**-0.5
    return magnification


def assert_matches_pins(arrays, pins_path):
    settings = json.loads(arrays["record"].item())["settings"]
    input_error = QUANTIZATION_ERROR if settings.get("picture", "").startswith("sample:") else 0
    for name, pin in json.loads(pins_path.read_text()).items():
        assert name in arrays
        assert list(arrays[name].shape) == pin["shape"], name
        indices = np.linspace(0, arrays[name].size - 1, len(pin["values"])).astype(int)
        actual, expected = arrays[name].ravel()[indices], np.array(pin["values"])
        magnification = compute_magnification(name, arrays).ravel()[indices]
        tolerance = ACCUMULATED_ERROR * np.maximum(np.abs(expected), 1)
        tolerance += ELEMENT_ERROR * magnification + input_error
        matches = (np.abs(actual - expected) <= tolerance) | (np.isnan(actual) & np.isnan(expected))
        assert matches.all(), (
            f"{name} at flat indices {indices[~matches]}: got {actual[~matches]}, "
            f"expected {expected[~matches]} within {tolerance[~matches]}"
        )
