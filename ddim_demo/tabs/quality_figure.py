"""The quality figure: a sample grid per sampler, and plots of diversity and distance."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from ddim_demo.diffusion.noise import MAX_SEED
from ddim_demo.diffusion.samplers import Sampler
from ddim_demo.diffusion.sampling import get_timesteps
from ddim_demo.evaluation.inception import (
    MIN_COMPARABLE_FID_SAMPLE_COUNT,
    FrechetInceptionDistance,
    KernelInceptionDistance,
)
from ddim_demo.evaluation.matching_nfe import summarize_matching_nfe
from ddim_demo.evaluation.metrics import Estimate, compute_pixel_std
from ddim_demo.evaluation.results import (
    SAMPLE_GRID_SIZE,
    Curve,
    Curves,
    DataSource,
    Point,
    get_current_title,
)
from ddim_demo.evaluation.significance import has_excess_diversity, summarize_curves
from ddim_demo.figures.formatting import format_nfe, format_steps_and_nfe
from ddim_demo.figures.scene import Equation, Grid, Heading, PanelRow, Plot, Scene, Series, TileRow
from ddim_demo.figures.style import get_sampler_color
from ddim_demo.figures.tiles import make_output_tile
from ddim_demo.images.sources import ImageField, ImageSource
from ddim_demo.jobs.base import Job, Results, Trajectory, decode_outputs
from ddim_demo.jobs.call_counting import estimate_sampler_calls
from ddim_demo.jobs.custom_samplers import SamplerFactory, get_builtin_sampler_key
from ddim_demo.jobs.image_loading import make_image_job
from ddim_demo.jobs.inputs import BatchJob, NoiseJob
from ddim_demo.jobs.sampling import PREVIEW_FRAME_COUNT
from ddim_demo.models.base import Model
from ddim_demo.tabs.base import SPACINGS, define_steps
from ddim_demo.tabs.named_samplers import NamedSamplers
from ddim_demo.tabs.notation import define_symbols
from ddim_demo.utils.i18n import join_sentences, join_with_commas, tr
from ddim_demo.utils.settings import define_setting

GRID_COLUMN_COUNT = 4
MAX_GRIDS_PER_ROW = 4
REFERENCE = "reference pictures"  # Not an identifier, so it cannot equal a sampler's job name.
# Plot titles, by the metric name stored in `Curves.measure`.
METRIC_TITLES = {
    "sliced Wasserstein": tr("Sliced Wasserstein distance"),
    "DINOv2 kernel": tr("DINOv2 kernel distance"),
}
DIVERSITY = Equation(tr("Diversity"), r"\mathrm{std}(x_0)\,/\,\mathrm{std}(x_{\mathrm{ref}})")
DIVERSITY_SYMBOLS = (
    tr("x₀: samples"),
    tr("ref: reference images"),
    tr("std: standard deviation across images, averaged over pixels"),
)
SIGMA_HAT_DEFINITION = tr("DDPM σ̂: DDPM with the larger of its two variances")
DPM_SOLVER_DEFINITION = tr("DPM-Solver++(2M): second-order DDIM (Lu et al.)")
SAMPLER_DEFINITIONS = {"σ̂": SIGMA_HAT_DEFINITION, "DPM-Solver": DPM_SOLVER_DEFINITION}
LINE_STYLES = ("o-", "s--", "D-.", "^--", "v-.", "P--")  # Distinguish curves of the same color.


class QualityFigure(NamedSamplers):
    """The figure of the Quality tab and `dd.quality`.

    The measured curves and reference images are settings, so `redo` does not need the dataset.
    """

    command = "quality_figure"
    label = tr("Quality")
    has_curves = True

    calls: int = define_steps(10, tr("NFE budget"), tr("Network evaluations per image"))
    seed: int = define_setting(
        0,
        tr("First seed"),
        tr("{count} seeds in all", count=SAMPLE_GRID_SIZE),
        0,
        MAX_SEED - SAMPLE_GRID_SIZE + 1,
        "seed",
    )
    curves: Curves | None = define_setting(None, tr("Curves"), tr("The measured quality curves"))
    real: list[ImageField] = define_setting([], tr("Real images"), tr("Images as data URLs"))
    real_source: DataSource | None = define_setting(
        None, tr("Reference data"), tr("The directory of the real images")
    )

    def list_images(self) -> list[ImageSource]:
        return self.real

    def make_jobs(self, model: Model) -> dict[str, Job]:
        x_T_job = BatchJob(tuple(NoiseJob(self.seed + index) for index in range(SAMPLE_GRID_SIZE)))
        jobs: dict[str, Job] = dict(self.make_sample_jobs(x_T_job, self.seed, PREVIEW_FRAME_COUNT))
        if reference_images := self.real or (self.curves and self.curves.long_run_pictures):
            jobs[REFERENCE] = BatchJob(
                tuple(
                    make_image_job(source, model) for source in reference_images[:SAMPLE_GRID_SIZE]
                )
            )
        return jobs

    def build_scene(self, model: Model, results: Results) -> Scene:
        grids = self._build_grids(model, results)
        row_length = len(grids) if len(grids) <= MAX_GRIDS_PER_ROW else (len(grids) + 1) // 2
        panel_rows: list[PanelRow] = [
            grids[:row_length],
            grids[row_length:],
            _build_plots(self.curves, self._curves_omit_class(model)) if self.curves else [],
        ]
        notes = join_sentences(
            *self._describe_curves(), *self._describe_spacings(), *self.describe_data(model)
        )
        titles = [*self._list_titles(), *(curve.title for curve in self._list_curves())]
        sampler_symbols = [
            definition
            for name, definition in SAMPLER_DEFINITIONS.items()
            if any(name in title for title in titles)
        ]
        return Scene(
            tr("Sample quality and diversity against NFE"),
            [panel_row for panel_row in panel_rows if panel_row],
            self.format_commentary(model, results),
            arrays=_convert_to_arrays(self.curves) if self.curves else {},
            conclusion=join_sentences(self._format_finding(model), notes),
            panel_conclusion=notes,
            equations=[DIVERSITY],
            symbols=define_symbols("nfe", extra=(*DIVERSITY_SYMBOLS, *sampler_symbols)),
        )

    def _list_titles(self) -> list[str]:
        return [get_current_title(spec.name, spec.kind) for spec in self.samplers]

    def _list_curves(self) -> list[Curve]:
        return self.curves.curves if self.curves else []

    def _curves_omit_class(self, model: Model) -> bool:
        """Return whether `model` has a class, but `curves` were measured without one."""
        if self.curves is None or model.guidance.label is None:
            return False
        return self.curves.model_identity == model.base.provenance.identity

    def _build_grids(self, model: Model, results: Results) -> list[Grid]:
        """Return one grid per sampler, then one of real images or of the long run, if any."""
        grids = []
        jobs = self.make_sample_jobs(NoiseJob(self.seed), self.seed, PREVIEW_FRAME_COUNT)
        for spec, title, (name, job) in zip(
            self.samplers, self._list_titles(), jobs.items(), strict=True
        ):
            step_count = len(get_timesteps(job.sampler, model.schedule))
            nfe = results[name].network_call_count // SAMPLE_GRID_SIZE
            shows_steps = nfe > step_count or model.guidance.label is not None
            cost = format_steps_and_nfe(step_count, nfe) if shows_steps else format_nfe(nfe)
            heading = Heading(title, get_sampler_color(spec.kind), cost, literal=True)
            grids.append(_build_sample_grid(heading, results[name]))
        if self.real:
            grids.append(
                _build_sample_grid(Heading(tr("Real images")), results[REFERENCE], is_decoded=True)
            )
        elif self.curves:
            caveat = tr("no class") if self._curves_omit_class(model) else tr("stored")
            subtitle = join_with_commas([format_nfe(self.curves.long_run.calls), caveat])
            heading = Heading("DDPM", "ddpm", subtitle)
            grids.append(_build_sample_grid(heading, results[REFERENCE], is_decoded=True))
        return grids

    def _format_finding(self, model: Model) -> str:
        """Compare DDPM with DDIM, and each custom sampler with the long run.

        If DDPM and DDIM cannot be compared, every curve is compared with the long run.
        """
        if not self.curves:
            return ""
        finding = summarize_matching_nfe(self.curves)
        other_curves = [curve for curve in self.curves.curves if not (finding and curve.kind)]
        if other_curves:
            summary = summarize_curves(self.curves.model_copy(update={"curves": other_curves}))
            finding = join_sentences(finding, summary)
        if finding and self._curves_omit_class(model):
            return tr("Without a class: {finding}", finding=finding)
        return finding

    def _describe_curves(self) -> list[str]:
        """Return sentences on the sample size, on missing curves and on diversity above 1."""
        if not self.curves:
            return []
        sentences = _describe_measurement(self.curves)
        curve_titles = {curve.title for curve in self.curves.curves}
        if missing_titles := [title for title in self._list_titles() if title not in curve_titles]:
            names = join_with_commas(missing_titles)
            sentences.append(tr("No curve was measured for {names}.", names=names))
        if has_excess_diversity(self.curves):
            sentences.append(tr("Diversity above 1 is no gain: noise and artefacts raise it too."))
        return sentences

    def _describe_spacings(self) -> list[str]:
        """Name each built-in sampler whose spacing differs from the first one's."""
        spacings = [
            (title, SPACINGS[spec.options["spacing"]])
            for title, spec in zip(self._list_titles(), self.samplers, strict=True)
            if "spacing" in spec.options
        ]
        return [
            tr(
                "{name}: {spacing} spacing, not {other}.",
                name=title,
                spacing=spacing,
                other=spacings[0][1],
            )
            for title, spacing in spacings
            if spacing != spacings[0][1]
        ]

    def describe_data(self, model: Model) -> list[str]:
        """Return sentences that name the reference data of the curves and of the image grid."""
        descriptions, label = [], model.guidance.label
        if self.curves and self.curves.real_pictures:
            curve_label = None if self._curves_omit_class(model) else label
            descriptions.append(_describe_source(self.curves.data, curve_label))
        if self.real:
            grid_description = _describe_source(self.real_source, label)
            if not any(descriptions):
                descriptions.append(grid_description)
            elif self.real_source and grid_description not in descriptions:
                name = self.real_source.format_path()
                descriptions.append(tr("The real images shown are from {name}.", name=name))
        return descriptions

    def format_commentary(self, model: Model, results: Results) -> str:
        """Return the "What to notice" text for possibly unfinished `results`."""
        outputs = decode_outputs(model, (results[name] for name in results if name != REFERENCE))
        pixel_stds = (compute_pixel_std(output.clamp(-1, 1)) / 2 for output in outputs)
        std_list = join_with_commas(
            tr("{std:.2f} for {name}", std=std, name=title)
            for title, std in zip(self._list_titles(), pixel_stds, strict=False)
        )
        measurement = tr(
            "Pixel std across these {count} seeds: {std_list}. Noise and artefacts raise it too, "
            "so a higher std is not always better.",
            count=SAMPLE_GRID_SIZE,
            std_list=std_list,
        )
        if not self.curves:
            curve_note = tr("No curves are stored. To measure them, run ddim-demo quality.")
        elif self._curves_omit_class(model):
            curve_note = tr("The curves were measured without a class, so they omit guidance.")
        else:
            curve_note = tr("Twelve seeds can mislead, so read the curves and their error bars.")
        return join_sentences(measurement if std_list else "", curve_note)


def fit_sampler_to_budget(sampler_factory: SamplerFactory, max_calls: int, model: Model) -> Sampler:
    """Construct the sampler with the most steps that fits a budget of network evaluations.

    Args:
        sampler_factory: Called as `sampler_factory(steps=...)`. A custom sampler is assumed to
            call the model once per step.
        max_calls: NFE budget per image. The sampler has at least one step regardless.
        model: With classifier-free guidance, one model call may cost two evaluations.
    """
    one_step_sampler = sampler_factory(steps=1)
    max_model_calls = max(max_calls // model.guidance.network_call_count, 1)
    if not get_builtin_sampler_key(one_step_sampler):
        return sampler_factory(steps=max_model_calls)
    steps = bisect_right(
        range(1, max_model_calls + 1),
        max_model_calls,
        key=partial(estimate_sampler_calls, one_step_sampler),
    )
    return sampler_factory(steps=steps)


def _describe_measurement(curves: Curves) -> list[str]:
    """Return sentences on the error bars, and on what limits a comparison with papers."""
    sentences = [tr("Bars: ± 1 standard error, {count} seeds.", count=curves.samples)]
    if curves.spacing:
        spacing = SPACINGS.get(curves.spacing, curves.spacing)
        sentences.append(tr("Timestep spacing of the curves: {spacing}.", spacing=spacing))
    if curves.is_custom_measure:
        return [*sentences, tr("A custom measure has no standard error.")]
    is_fid = curves.measure == FrechetInceptionDistance.title
    if is_fid and curves.samples < MIN_COMPARABLE_FID_SAMPLE_COUNT:
        sentences.append(
            tr(
                "FID is biased upwards at small N: under {count:,} samples it is not comparable "
                "with papers.",
                count=MIN_COMPARABLE_FID_SAMPLE_COUNT,
            )
        )
    if (is_fid or curves.measure == KernelInceptionDistance.title) and not curves.real_pictures:
        sentences.append(tr("Without real images, the values are not comparable with papers."))
    if curves.weights_digest:
        sentences.append(
            tr("Inception weights from a file (SHA-256 {digest}…).", digest=curves.weights_digest)
        )
    return sentences


def _make_distance_heading(curves: Curves) -> Heading:
    """Name the metric. FID's heading gives N, since its value depends on it."""
    if curves.is_custom_measure:
        return Heading(curves.measure, subtitle=f"N = {curves.samples:,}", literal=True)
    subtitle = tr("lower is better")
    if curves.measure == FrechetInceptionDistance.title:
        if curves.samples < MIN_COMPARABLE_FID_SAMPLE_COUNT or not curves.real_pictures:
            subtitle = tr("not comparable with papers")
        subtitle = join_with_commas([f"N = {curves.samples:,}", subtitle])
    return Heading(METRIC_TITLES.get(curves.measure, curves.measure), subtitle=subtitle)


def _describe_source(source: DataSource | None, label: str | None) -> str:
    """Name reference data, and say if it is not limited to the class `label`.

    `source` is None in what was stored before format 4, which always used every image.
    """
    name = tr("Reference data: {name}.", name=source.format_path()) if source else ""
    if label is None or (source and source.class_name):
        return name
    scope = tr("All images are used, not only those of the class {label}.", label=label)
    return join_sentences(name, scope)


def _build_sample_grid(heading: Heading, trajectory: Trajectory, is_decoded: bool = False) -> Grid:
    image_count = SAMPLE_GRID_SIZE if trajectory.output is None else len(trajectory.output)
    tiles = [
        replace(make_output_tile(trajectory, batch_index=index), is_decoded=is_decoded)
        for index in range(image_count)
    ]
    rows = [
        TileRow("", tiles[start : start + GRID_COLUMN_COUNT])
        for start in range(0, image_count, GRID_COLUMN_COUNT)
    ]
    return Grid(heading, rows)


def _build_plots(curves: Curves, omits_class: bool) -> list[Plot]:
    """Plot diversity and distance to the reference images against NFE."""
    diversity_series = _build_metric_series(curves, lambda point: point.variety, Estimate(1, 0))
    distance_series = _build_metric_series(curves, lambda point: point.distance, curves.floor)
    if curves.real_pictures:
        reference = tr("{count} real images", count=curves.real_pictures)
    else:
        reference = tr("{steps}-step DDPM", steps=curves.long_run.steps)
    x_label = tr("network evaluations (NFE)")
    if omits_class:
        x_label = tr("network evaluations (NFE), without a class")
    csv_note = tr("no class") if omits_class else ""
    diversity_definition = tr("pixel std relative to {reference}", reference=reference)
    return [
        Plot(
            Heading(tr("Diversity"), subtitle=diversity_definition),
            x_label,
            "",
            diversity_series,
            log_x=True,
            csv_note=csv_note,
        ),
        Plot(
            _make_distance_heading(curves),
            x_label,
            "",
            distance_series,
            log_x=True,
            log_y=all(y > 0 for series in distance_series for y in series.y),
            csv_note=csv_note,
        ),
    ]


def _build_metric_series(
    curves: Curves, get_metric: Callable[[Point], Estimate], reference_estimate: Estimate | None
) -> list[Series]:
    """Return one series per sampler, then horizontal lines for long DDPM and the real images."""
    all_call_counts = [point.calls for curve in curves.curves for point in curve.points]
    x_range = min(all_call_counts), max(all_call_counts)

    def make_series(label: str, points: list[Point], color: str, style: str) -> Series:
        values, errors = zip(*map(get_metric, points), strict=True)
        call_counts = [point.calls for point in points]
        return Series(
            label,
            call_counts,
            values,
            color,
            style,
            () if any(map(math.isnan, errors)) else errors,
            step_counts=[point.steps for point in points],
            call_counts=call_counts,
            sample_count=curves.samples,
        )

    series_list: list[Series] = []
    for curve in curves.curves:
        color = get_sampler_color(curve.kind)
        same_color_count = sum(series.color == color for series in series_list)
        style = LINE_STYLES[same_color_count % len(LINE_STYLES)]
        series = make_series(curve.title, curve.points, color, style)
        series_list.append(replace(series, literal=True))
    ddpm_label = tr("{steps}-step DDPM", steps=curves.long_run.steps)
    long_run_line = make_series(ddpm_label, [curves.long_run] * 2, "ddpm", ":")
    series_list.append(replace(long_run_line, x=x_range))
    if curves.real_pictures and reference_estimate:
        values, errors = zip(reference_estimate, reference_estimate, strict=True)
        series_list.append(Series(tr("real images"), x_range, values, "neutral", ":", errors))
    return series_list


def _convert_to_arrays(curves: Curves) -> dict[str, ArrayLike]:
    """Return .npz arrays with rows steps, NFE, distance, its error, diversity and its error."""
    points_by_name = {
        f"curve_{number}": curve.points for number, curve in enumerate(curves.curves, 1)
    }
    return {"floor": curves.floor or (math.nan, math.nan)} | {
        name: np.transpose(
            [[point.steps, point.calls, *point.distance, *point.variety] for point in points]
        )
        for name, points in (points_by_name | {"long_run": [curves.long_run]}).items()
    }
