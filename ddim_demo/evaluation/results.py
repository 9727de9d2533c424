"""The stored form of quality curves: a bundled model's quality.json, or a disk cache entry.

The field names of these models are stored keys, so renaming one breaks existing files.
"""

import math

from pydantic import BaseModel, ValidationError, field_validator

from ddim_demo.diffusion.samplers import SAMPLERS
from ddim_demo.evaluation.metrics import Estimate
from ddim_demo.images.sources import ImageField
from ddim_demo.models.base import Model
from ddim_demo.models.checkpoint.resolve import list_bundled_files
from ddim_demo.utils.disk_cache import DiskCache

QUALITY_FILE_NAME = "quality.json"
SAMPLE_GRID_SIZE = 12  # The number of images in each sample grid of a figure.
CACHE_MEGABYTES = 50
# Former titles of built-in samplers, by key. Stored curves and records still contain them.
LEGACY_SAMPLER_TITLES = {"dpm_solver": "DPM++ 2M"}


def get_current_title(stored_name: str, sampler_key: str | None) -> str:
    """Return `stored_name`, or the current title if it is a built-in sampler's former one."""
    if sampler_key and LEGACY_SAMPLER_TITLES.get(sampler_key) == stored_name:
        title, _ = SAMPLERS[sampler_key]
        return title
    return stored_name


class Point(BaseModel, frozen=True):
    """The metrics of one sampler at one step count.

    Attributes:
        steps: The step count.
        calls: The network call count per image.
        distance: The distance from the samples to the reference images. Lower is better.
        variety: The diversity: the samples' pixel std divided by that of the reference images.
    """

    steps: int
    calls: int
    distance: Estimate
    variety: Estimate

    @field_validator("distance", mode="before")
    @classmethod
    def _restore_unknown_error(cls, estimate: object) -> object:
        """Convert a null standard error to NaN, which JSON cannot hold."""
        match estimate:
            case [value, None]:
                return value, math.nan
        return estimate


class Curve(BaseModel, frozen=True):
    """The metrics of one sampler at several step counts.

    Attributes:
        name: The sampler's display name when it was measured. Display `title` instead.
        kind: The sampler key in `SAMPLERS`, or None for a custom sampler.
        points: One point per step count, in ascending order.
    """

    name: str
    kind: str | None
    points: list[Point]

    @property
    def title(self) -> str:
        """The sampler's current display name."""
        return get_current_title(self.name, self.kind)


class DataSource(BaseModel, frozen=True):
    """The origin of reference images. Figures are published, so it contains no path.

    Attributes:
        name: The base name of the data directory.
        class_name: The class subdirectory that was read, or None if all images were read.
        fingerprint: A digest of the pixels.
    """

    name: str
    class_name: str | None = None
    fingerprint: str = ""

    def format_path(self) -> str:
        return f"{self.name}/{self.class_name}" if self.class_name else self.name


class Curves(BaseModel, frozen=True):
    """The result of one evaluation, with the parameters that determine it.

    Attributes:
        model_identity: The evaluated model's `provenance.identity`.
        arithmetic: The compute dtype of the network.
        samples: The sample count per point. The samples use the seeds 0 to `samples - 1`.
        real_pictures: The reference image count, or 0 if the long run's samples are the reference.
        measure: The title of the distance metric.
        is_custom_measure: Whether the metric is the user's function, and `measure` its name.
        weights_digest: The start of the SHA-256 of the Inception weights, if they came from a file.
        margin: The non-inferiority margin: the largest negligible difference in distance. None if
            the metric has none.
        floor: The noise floor: the distance of `samples` images from the reference distribution.
            None if the metric has none.
        long_run: The baseline point, of DDPM with many steps.
        curves: One curve per sampler.
        long_run_pictures: The first `SAMPLE_GRID_SIZE` images of the long run.
        data: The source of the reference images. None if there are none, or if the curves were
            stored before format 4.
        spacing: The timestep spacing of every curve, if --spacing selected one.
    """

    model_identity: str
    arithmetic: str
    samples: int
    real_pictures: int
    measure: str
    is_custom_measure: bool = False
    weights_digest: str | None = None
    margin: float | None
    floor: Estimate | None
    long_run: Point
    curves: list[Curve]
    long_run_pictures: list[ImageField]
    data: DataSource | None = None
    spacing: str | None = None

    def write_to_cache(self) -> None:
        """Store the curves in the disk cache, for the page and for later commands.

        A measurement against other reference images always replaces the stored one. Otherwise, a
        measurement does not replace one with a higher `_get_priority`.
        """
        cache = DiskCache("quality", CACHE_MEGABYTES)
        previous = _parse_curves(cache.read(self.model_identity))
        if (
            previous is None
            or self._has_other_data(previous)
            or self._get_priority() >= previous._get_priority()
        ):
            cache.write(self.model_identity, self.model_dump_json().encode())

    def _has_other_data(self, other: "Curves") -> bool:
        if self.data is None:
            return False
        return other.data is None or self.data.fingerprint != other.data.fingerprint

    def _get_priority(self) -> tuple[bool, bool, int]:
        """Prefer the two curves that the page always shows, reference images, and more samples."""
        has_default_curves = {"ddpm", "ddim"} <= {curve.kind for curve in self.curves}
        point_count = sum(len(curve.points) for curve in self.curves)
        return has_default_curves, bool(self.real_pictures), self.samples * point_count


def _parse_curves(content: bytes | None) -> Curves | None:
    """Return None if `content` is missing or has the schema of an incompatible release."""
    try:
        return Curves.model_validate_json(content or b"")
    except ValidationError:
        return None


def load_stored_curves(model: Model) -> Curves | None:
    """Return the bundled curves of `model`, or else those in the disk cache, or else None."""
    identity = model.provenance.identity
    bundled_contents = [path.read_bytes() for path in list_bundled_files(QUALITY_FILE_NAME)]
    cached_content = DiskCache("quality", CACHE_MEGABYTES).read(identity)
    candidates = map(_parse_curves, [*bundled_contents, cached_content])
    return next(
        (curves for curves in candidates if curves and curves.model_identity == identity), None
    )
