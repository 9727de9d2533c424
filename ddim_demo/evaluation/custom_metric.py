"""An adapter from the user's `measure(samples, reference)` to a metric."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ddim_demo.evaluation.metrics import DistanceMetric, Estimate
from ddim_demo.images.conversion import to_uint8
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.validation import MAX_NAME_LENGTH, make_value_error

type MeasureFunction = Callable[[NDArray[np.uint8], NDArray[np.uint8]], float]

MAX_IMAGE_SET_BYTES = 10**10  # A set is one array. This holds 50,000 images of 256×256.


def get_max_image_count(image_shape: tuple[int, ...]) -> int:
    """Return the size of the largest set of images that a `MeasureFunction` can receive."""
    return MAX_IMAGE_SET_BYTES // math.prod(image_shape)


class CustomMetric(DistanceMetric):
    """Calls `function` once per point. It has no standard error, no floor and no direction."""

    is_custom = True

    def __init__(self, function: MeasureFunction, image_shape: tuple[int, ...]) -> None:
        self._function, self._image_shape = function, image_shape
        name = str(getattr(function, "__name__", ""))
        self.title = name[:MAX_NAME_LENGTH] if name.isidentifier() else "measure"

    def get_max_reference_count(self, sample_count: int) -> int:
        return get_max_image_count(self._image_shape)

    def extract_features(self, images: Tensor) -> Tensor:
        return to_uint8(images).permute(0, 2, 3, 1)

    def estimate_distance(self, features: Tensor, reference: Tensor) -> Estimate:
        reference_array = reference.numpy()
        reference_array.flags.writeable = False  # Every point receives the same memory.
        result: Any = self._function(features.numpy(), reference_array)
        value = result.item() if getattr(result, "shape", None) == () else result
        if not isinstance(value, Real) or not math.isfinite(value):
            raise make_value_error(tr("The result of measure"), tr("a finite number"), result)
        return Estimate(float(value), math.nan)
