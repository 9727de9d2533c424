"""The settings that `ddim-demo sample` stores with its output, and compares before it resumes."""

from typing import Any, Literal, Self

from pydantic import BaseModel

from ddim_demo.diffusion.samplers import Sampler
from ddim_demo.jobs.custom_samplers import get_builtin_sampler_key
from ddim_demo.models.base import Model
from ddim_demo.utils.fingerprint import Fingerprint
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.validation import quote_value


class SampleRecord(BaseModel, frozen=True):
    """What determines a set of samples. The field names are stored keys, and must not change.

    Attributes:
        format: The version of this schema.
        model: The model's name, which is not compared.
        model_identity: The checkpoint's `provenance.identity`.
        fingerprint: Identifies a wrapped model in place of `model_identity`.
        image_shape: The (C, H, W) of one image.
        arithmetic: The compute dtype. It depends on the device, and changes only the rounding.
        first_seed: The first of `count` consecutive seeds.
        count: The number of samples.
        settings: The class, the guidance scale, the precision, the sampler and its options.
    """

    format: Literal[1] = 1
    model: str
    model_identity: str
    fingerprint: Fingerprint | None
    image_shape: tuple[int, ...]
    arithmetic: str
    first_seed: int
    count: int
    settings: dict[str, Any]

    @classmethod
    def from_run(cls, model: Model, sampler: Sampler, seeds: range) -> Self:
        """Describe the samples of `seeds` from `model` and the built-in `sampler`."""
        return cls(
            model=model.name,
            model_identity=model.base.provenance.identity,
            fingerprint=model.compute_fingerprint(),
            image_shape=model.image_shape,
            arithmetic=model.execution.compute_dtype,
            first_seed=seeds.start,
            count=len(seeds),
            settings={
                "label": model.guidance.label,
                "scale": model.guidance.scale,
                "null_label": model.null_label,
                "precision": model.execution.precision,
                "sampler": get_builtin_sampler_key(sampler),
                **vars(sampler),
            },
        )

    @property
    def seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.count)

    def describe_difference(self, stored: Self, can_extend: bool) -> str:
        """Name the first setting in which `stored` differs from this record.

        Args:
            stored: The record of an existing output.
            can_extend: Whether this record may have a larger `count` than `stored`.

        Returns:
            A phrase such as "steps = 20, not 10", or "" if the records are compatible.
        """
        # A fingerprint also depends on the class.
        has_same_label = self.settings["label"] == stored.settings.get("label")
        if has_same_label and not self._has_same_model(stored):
            return tr("another model ({name!r:.100})", name=stored.model)
        requested_values, stored_values = (
            record.settings | {"first_seed": record.first_seed, "count": record.count}
            for record in (self, stored)
        )
        if can_extend and self.count > stored.count:
            del requested_values["count"]
        for name, value in requested_values.items():
            if value != stored_values.get(name):
                return tr(
                    "{name} = {stored_value}, not {value}",
                    name=name,
                    stored_value=quote_value(stored_values.get(name)),
                    value=quote_value(value),
                )
        return ""

    def _has_same_model(self, other: Self) -> bool:
        if not self.fingerprint:
            return self.model_identity == other.model_identity
        # A wrapped model's identity hashes exact outputs, which vary with the thread count.
        return self.image_shape == other.image_shape and self.fingerprint.is_same_model(
            other.fingerprint
        )
