"""`dd.quality`, which evaluates samplers against reference images or long DDPM runs."""

import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

from cachetools import LRUCache, cached

from ddim_demo.api.figures import compute_figure, validate_image_model
from ddim_demo.api.reference_data import ReferenceDirectory, make_grid_settings
from ddim_demo.evaluation.custom_metric import MeasureFunction
from ddim_demo.evaluation.evaluate import measure_curves, measure_reference_images
from ddim_demo.evaluation.plan import DEFAULT_SAMPLE_COUNT, EvaluationPlan, MetricName
from ddim_demo.evaluation.results import SAMPLE_GRID_SIZE
from ddim_demo.figures.export import Figure
from ddim_demo.figures.export_options import ExportOptions
from ddim_demo.jobs.custom_samplers import SamplerFactory, check_sampler_factories
from ddim_demo.models.base import Model
from ddim_demo.tabs import Quality
from ddim_demo.tabs.context import ReferenceReader
from ddim_demo.tabs.quality_figure import QualityFigure, fit_sampler_to_budget
from ddim_demo.utils.atomic_write import Input, InputFile
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import ENGLISH, tr
from ddim_demo.utils.validation import reraise_as_parameter_error

log = logging.getLogger(__name__)

DirectoryPath = str | os.PathLike[str]

CACHED_GRID_COUNT = 16  # One grid of reference images for each class.


def quality(
    model: Model,
    samplers: Mapping[str, SamplerFactory],
    *,
    data: DirectoryPath | None = None,
    steps: Iterable[int] | None = None,
    samples: int = DEFAULT_SAMPLE_COUNT,
    long_steps: int | None = None,
    measure: MetricName | MeasureFunction = "sliced",
    inception_weights: str | os.PathLike[str] | None = None,
    lang: str = ENGLISH,
    progress: bool = True,
    **settings: Any,
) -> Figure:
    """Measure each sampler's sample quality and diversity against its network evaluations (NFE).

    The figure shows a grid of 12 samples for each sampler, and one curve for each sampler over
    `steps`. If `samplers` includes DDPM and DDIM, it states how many NFE DDPM needs to match DDIM.
    Otherwise it compares each sampler with long DDPM runs. Samples of a loaded model and a built-in
    sampler are cached on disk between calls.

    Args:
        model: A model from `dd.load`, `dd.wrap` or `dd.guided`, with shape (1 or 3, H, W).
        samplers: One to six sampler factories by display name, such as `{"DDIM": dd.DDIM}`. Each
            is a class or a function that takes `steps=`, not a sampler instance.
        data: A directory of at least 8 reference images. For a guided model, the subdirectory
            named after its class is used if there is one. None uses long DDPM runs of `model` as
            the reference.
        steps: One to ten step counts to evaluate, each in [1, T]. Defaults to 3, 5, 10, 20 and 50,
            capped at T.
        samples: The number of samples for each point of a curve, in [8, 50000].
        long_steps: The step count of the long DDPM runs, in [1, T]. Defaults to 10 times the
            largest of `steps`, capped at T.
        measure: "sliced" for the sliced Wasserstein distance, "dinov2" for a kernel distance
            between DINOv2 features, "fid" or "kid". Lower is better, and all but the first download
            a network. Or a function `measure(samples, reference)` of two uint8 NumPy arrays
            (N, H, W, C) that returns a number. It is called once for each point.
        inception_weights: The file of torch-fidelity's Inception weights, for "fid" and "kid".
            None downloads it.
        lang: The figure's language, as a tag such as "en" or "zh-CN".
        progress: Whether to show a progress bar when the run takes more than two seconds.
        **settings: Any of these settings of the sample grids.

            - `calls`: The budget of network evaluations for each image, in [1, T]. Defaults to 10.
            - `seed`: The first of 12 consecutive seeds. Defaults to 0.

    Returns:
        A figure, which a notebook displays inline. `figure.save(path)` writes it as PNG, PDF, SVG,
        HTML, NPZ or CSV, and never overwrites a reference image.

    Raises:
        ValueError: If an argument or a setting is invalid, or `data` has too few readable images.

    Example:
        ```python
        dd.quality(model, {"DDIM": dd.DDIM, "Heun": dd.Heun}, data="images").save("quality.png")
        ```
    """
    model, export_options = validate_image_model(model), ExportOptions.from_values(lang=lang)
    check_sampler_factories(samplers)
    plan = EvaluationPlan.from_values(model, steps, samples, long_steps, measure, inception_weights)
    call_budget = Quality.from_values(settings, model.schedule.T).calls
    grid_samplers = {
        name: fit_sampler_to_budget(sampler_factory, call_budget, model)
        for name, sampler_factory in samplers.items()
    }
    tab = QualityFigure.from_samplers(grid_samplers, settings, model)
    reference_directory = None if data is None else ReferenceDirectory(data)
    measured_settings = measure_quality(model, samplers, reference_directory, plan, progress)
    inputs: list[Input] = [reference_directory] if reference_directory else []
    if plan.inception_weights:
        inputs.append(InputFile(plan.inception_weights))
    return compute_figure(
        tab.model_copy(update=measured_settings), model, export_options, progress, inputs
    )


def measure_quality(
    model: Model,
    samplers: Mapping[str, SamplerFactory],
    reference_directory: ReferenceDirectory | None,
    plan: EvaluationPlan,
    progress: bool,
) -> dict[str, Any]:
    """Return the `QualityFigure` settings of a new measurement, including "curves"."""
    metric = plan.load_metric(model)
    if reference_directory is None:
        return {"curves": measure_curves(model, samplers, metric, None, plan, progress)}
    files, source = reference_directory.list_files(model)
    with reraise_as_parameter_error("data", source.format_path()):
        reference = measure_reference_images(files, metric, plan.sample_count, progress)
    source = source.model_copy(update={"fingerprint": reference.fingerprint})
    curves = measure_curves(model, samplers, metric, reference, plan, progress)
    curves = curves.model_copy(update={"data": source})
    return {"curves": curves, **make_grid_settings(reference.first_images, source)}


def make_reference_reader(data: DirectoryPath | None, model_name: str) -> ReferenceReader | None:
    """Return the reader of the images in `data` that the page shows for the model `model_name`."""
    if data is None:
        return None
    reference_directory = ReferenceDirectory(data)

    @cached(
        LRUCache(CACHED_GRID_COUNT),
        key=lambda model: (model.name, model.image_shape, model.guidance.label),
    )
    def read_reference_grid(model: Model) -> dict[str, Any]:
        if model.name != model_name:
            return {}
        try:
            files, source = reference_directory.list_files(model)
            return make_grid_settings(files.read_images(SAMPLE_GRID_SIZE), source)
        except ValueError as error:  # Its message names the server's path.
            log.warning("%s", error)
            raise UserError(
                tr("The reference data directory contains no readable images.")
            ) from None

    return read_reference_grid
