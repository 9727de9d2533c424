"""Class conditioning and classifier-free guidance, as a wrapper around a model."""

from dataclasses import replace
from numbers import Integral

from torch import Tensor

from ddim_demo.diffusion.denoiser import make_model_error
from ddim_demo.diffusion.guidance import (
    DEFAULT_GUIDANCE_SCALE,
    MAX_GUIDANCE_SCALE,
    compute_guided_eps,
)
from ddim_demo.models.base import Guidance, Model
from ddim_demo.utils.fingerprint import Fingerprint
from ddim_demo.utils.i18n import LANGUAGES, tr, translate
from ddim_demo.utils.validation import (
    check_integer,
    check_number,
    describe_choices,
    make_value_error,
)

MAX_LABELS_IN_ERROR = 20


def guided(model: Model, label: str | int, scale: float | None = None) -> "GuidedModel":
    """Return `model` conditioned on one class, with classifier-free guidance.

    Args:
        model: A class-conditional model. Any previous label and scale are replaced.
        label: A name in `model.labels`, or a class index.
        scale: Guidance scale in [0, 20], where 1 is the plain conditional prediction. Defaults to
            3. For a model without a null class, 1 is the default and the only valid value.

    Raises:
        UserError: If `model` has no classes, or `label` or `scale` is invalid.
    """
    if not isinstance(model, Model):
        raise make_model_error(model)
    model = model.base
    if scale is None:
        scale = DEFAULT_GUIDANCE_SCALE if model.has_null_class else 1.0
    class_index = _get_class_index(label, model)
    check_number("scale", scale, 0, MAX_GUIDANCE_SCALE)
    if scale != 1 and not model.has_null_class:
        allowed = tr(
            "1 (classifier-free guidance needs a null class, which {name} lacks; if it was "
            "trained with one, pass its index as null_label=, or for a checkpoint as --null-label)",
            name=model.name,
        )
        raise make_value_error("scale", allowed, scale)
    return GuidedModel(model, class_index, float(scale))


def resolve_guidance(model: Model, label: str | None, scale: float | None) -> Model:
    """Apply the optional `label` and `scale` of a request or a command to `model`.

    Without `label`, a model that is already guided or can sample unconditionally is returned
    unchanged, and any other model is conditioned on class 0.
    """
    if label:
        return guided(model, label, scale)
    needs_label = model.labels and not (model.guidance.label or model.has_null_class)
    return guided(model, 0, scale) if needs_label else model


def _get_class_index(label: str | int, model: Model) -> int:
    if not model.labels:
        allowed = tr("omitted ({name} has no classes)", name=model.name)
        raise make_value_error("label", allowed, label)
    if isinstance(label, Integral):
        class_indices = model.class_indices
        check_integer("label", label, class_indices[0], class_indices[-1])
        if label == model.null_label:
            allowed = tr("a class other than the null class (for that, sample without a class)")
            raise make_value_error("label", allowed, int(label))
        return int(label)
    # The page displays translated class names, so every translation is accepted.
    for language in LANGUAGES:
        if label in (labels := translate(model.labels, language)):
            return model.class_indices[labels.index(str(label))]
    if (text := str(label)).isdecimal() and text in map(str, model.class_indices):  # From a flag.
        return int(text)
    ellipsis = ["…"] if len(model.labels) > MAX_LABELS_IN_ERROR else []
    choices = [*model.labels[:MAX_LABELS_IN_ERROR], *ellipsis]
    raise make_value_error("label", describe_choices(choices), label)


class GuidedModel(Model):
    """A model with a fixed class and guidance scale. Create one with `guided`."""

    def __init__(self, model: Model, class_index: int, scale: float) -> None:
        self._model, self._class_index, self._scale = model, class_index, scale
        identity = f"{model.get_class_identity(class_index)} {scale!r}"
        super().__init__(
            name=model.name,
            schedule=model.schedule,
            shape=model.shape,
            device=model.device,
            provenance=replace(model.provenance, identity=identity),
            execution=model.execution,
            labels=model.labels,
            null_label=model.null_label,
            guidance=Guidance(model.labels[model.class_indices.index(class_index)], scale),
            autoencoder=model.autoencoder,
        )

    @property
    def base(self) -> Model:
        return self._model

    @property
    def in_float32(self) -> Model:
        return guided(self._model.in_float32, self._class_index, self._scale)

    @property
    def shared(self) -> Model:
        return guided(self._model.shared, self._class_index, self._scale)

    def copy_with_name(self, name: str) -> Model:
        return guided(self._model.copy_with_name(name), self._class_index, self._scale)

    def resolve_identity(self) -> Model:
        return guided(self._model.resolve_identity(), self._class_index, self._scale)

    def compute_fingerprint(self, label: int | None = None) -> Fingerprint | None:
        return self._model.compute_fingerprint(self._class_index)

    def predict_eps(self, x: Tensor, t: int, label: int | None = None) -> Tensor:
        predict = self._model.predict_eps
        return compute_guided_eps(
            lambda: predict(x, t, self._class_index), lambda: predict(x, t), self._scale
        )

    def list_warnings(self) -> list[str]:
        if self.has_null_class:
            guidance = tr(
                "class: {label}, guidance scale {scale:g}",
                label=self.guidance.label,
                scale=self._scale,
            )
        else:
            guidance = tr(
                "class: {label}, unguided (the model has no null class)", label=self.guidance.label
            )
        return [*self._model.list_warnings(), guidance]
