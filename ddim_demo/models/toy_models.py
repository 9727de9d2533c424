"""2D toy models: Gaussian mixtures with a built-in or a user-drawn shape."""

import hashlib
from functools import lru_cache

from torch import Tensor

from ddim_demo.models.base import Execution, Model, Provenance
from ddim_demo.models.gaussian_mixture import GaussianMixture
from ddim_demo.models.toy_shapes import (
    LINE_STD,
    POINT_COUNT,
    SHAPE_NAMES,
    Polyline,
    Shape,
    make_components,
    resample_polylines,
)
from ddim_demo.utils.i18n import tr

TOY_LABEL = tr("top")  # The class of the components whose y is above the mean.


class MixtureModel(Model):
    """A `GaussianMixture` as a `Model`, with one class, `TOY_LABEL`, and a null class."""

    def __init__(self, name: str, identity: str, means: Tensor, std: float) -> None:
        self.mixture = mixture = GaussianMixture(means, std, POINT_COUNT)
        self.conditional_mixture = GaussianMixture(
            means[means[:, 1] > means[:, 1].mean() + 1e-3], std, POINT_COUNT
        )
        super().__init__(
            name=tr("exact Gaussian mixture ({name})", name=name),
            schedule=mixture.schedule,
            shape=mixture.shape,
            device=mixture.device,
            provenance=Provenance(identity),
            # The estimate reflects the time per call, which is mostly overhead.
            execution=Execution("float32", "float32", estimated_gflop=0.1),
            labels=(TOY_LABEL,),
            null_label=1,
        )

    def predict_eps(self, x: Tensor, t: int, label: int | None = None) -> Tensor:
        return (self.mixture if label is None else self.conditional_mixture)(x, t)


@lru_cache(32)
def get_toy_model(shape: Shape | tuple[Polyline, ...]) -> MixtureModel:
    """Return the model for a built-in shape's name, or for polylines in data coordinates."""
    if isinstance(shape, str):
        return MixtureModel(SHAPE_NAMES[shape], shape, *make_components(shape))
    identity = hashlib.sha256(repr(shape).encode()).hexdigest()[:16]
    return MixtureModel(tr("your drawing"), identity, resample_polylines(shape), LINE_STD)
