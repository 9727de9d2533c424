"""The `quality` command, which plots stored curves or measures new ones."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from ddim_demo.api.quality import measure_quality
from ddim_demo.api.reference_data import ReferenceDirectory
from ddim_demo.cli.console import print_message
from ddim_demo.cli.curve_samplers import describe_cost, select_curve_samplers
from ddim_demo.cli.curve_table import format_curve_table
from ddim_demo.cli.figures import check_output_path, write_figure
from ddim_demo.cli.options import ExportFlags, ModelFlags, OutOption, add_flags, expand_user_path
from ddim_demo.diffusion.schedule import Spacing
from ddim_demo.evaluation.plan import (
    DEFAULT_SAMPLE_COUNT,
    DEFAULT_STEP_COUNTS,
    LONG_RUN_STEP_FACTOR,
    EvaluationPlan,
    MetricName,
)
from ddim_demo.evaluation.results import QUALITY_FILE_NAME, load_stored_curves
from ddim_demo.evaluation.significance import summarize_curves
from ddim_demo.figures.export_options import ExportOptions
from ddim_demo.jobs.protected_inputs import list_checkpoint_inputs
from ddim_demo.models.checkpoint.resolve import list_bundled_files
from ddim_demo.tabs.named_samplers import MAX_SAMPLER_COUNT
from ddim_demo.tabs.quality import QUALITY_SAMPLERS, Quality
from ddim_demo.utils.atomic_write import (
    Input,
    InputFile,
    check_writable,
    resolve_path,
    write_atomically,
)
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.validation import parse_integers, reraise_as_parameter_error


def _make_option(description: str, default: object = None) -> Any:
    return typer.Option(
        help=description, show_default=str(default).strip("()") if default else False
    )


def plot_quality(
    out: OutOption,
    model_flags: ModelFlags,
    export_flags: ExportFlags,
    data: Annotated[
        Path | None,
        _make_option("A directory of reference images.", "samples of the DDPM baseline"),
    ] = None,
    steps: Annotated[
        str | None, _make_option("Comma-separated step counts to measure.", DEFAULT_STEP_COUNTS)
    ] = None,
    samples: Annotated[
        int | None,
        _make_option("The number of samples per point of a curve.", DEFAULT_SAMPLE_COUNT),
    ] = None,
    long_steps: Annotated[
        int | None,
        _make_option(
            "The step count of the DDPM baseline.",
            f"{LONG_RUN_STEP_FACTOR} times the largest of --steps",
        ),
    ] = None,
    measure: Annotated[
        MetricName | None,
        _make_option(
            "The metric: the sliced Wasserstein distance, a kernel distance between DINOv2 "
            "features, FID or KID. All but the first download a network.",
            "sliced",
        ),
    ] = None,
    inception_weights: Annotated[
        Path | None, _make_option("The Inception weights file for FID or KID.", "downloaded")
    ] = None,
    curves_of: Annotated[
        str | None,
        _make_option(
            f"Comma-separated samplers to measure: {', '.join(QUALITY_SAMPLERS)}.",
            "ddpm, ddim and --sampler",
        ),
    ] = None,
    etas: Annotated[
        str | None,
        _make_option(
            "Comma-separated values of η. Each adds a DDIM curve, and a table is printed."
        ),
    ] = None,
    spacing: Annotated[
        Spacing | None, _make_option("The timestep spacing of every curve.", "each sampler's own")
    ] = None,
    json: Annotated[Path | None, _make_option("Also write the curves to this JSON file.")] = None,
    **values: Any,
) -> None:
    """Plot sample quality and diversity against NFE.

    The figure also shows 12 samples of each sampler. Stored curves are plotted if there are any.
    Otherwise they are measured, as they are with any of --data, --steps, --samples, --long-steps,
    --measure, --curves-of, --etas and --spacing.
    """
    export_options = export_flags.apply_to(ExportOptions())
    json_path = expand_user_path(json) if json else None
    reference_directory = ReferenceDirectory(data) if data else None
    inputs: list[Input] = [reference_directory] if reference_directory else []
    if inception_weights:
        inputs.append(InputFile(inception_weights))
    _check_outputs(out, json_path, inputs)
    model = model_flags.load_model()
    tab = Quality.from_values(values, model.schedule.T)
    measurement_flags = data, steps, samples, long_steps, measure, inception_weights, curves_of
    has_sampler_variants = etas is not None or spacing is not None
    needs_measurement = has_sampler_variants or any(flag is not None for flag in measurement_flags)
    curves = None if needs_measurement else tab.filter_curves(load_stored_curves(model))
    inputs += list_checkpoint_inputs(model)
    if curves:
        inputs += map(InputFile, list_bundled_files(QUALITY_FILE_NAME))
    _check_outputs(out, json_path, inputs)
    measured_settings, grid_samplers = {}, None
    if curves is None:
        samplers = select_curve_samplers(curves_of, etas, spacing, tab.sampler)
        step_counts = None if steps is None else parse_integers("--steps", steps)
        sample_count = DEFAULT_SAMPLE_COUNT if samples is None else samples
        plan = EvaluationPlan.from_values(
            model, step_counts, sample_count, long_steps, measure or "sliced", inception_weights
        )
        print_message(describe_cost(model, samplers, plan, bool(data)), export_options.lang)
        measured_settings = measure_quality(
            model, samplers, reference_directory, plan, progress=True
        )
        curves = measured_settings.pop("curves").model_copy(update={"spacing": spacing})
        if has_sampler_variants:  # The page's grids cannot show these, so they are not stored.
            grid_samplers = dict(list(samplers.items())[:MAX_SAMPLER_COUNT])
        else:
            curves.write_to_cache()
    if json_path:
        write_atomically(json_path, curves.model_dump_json().encode(), inputs)
    figure_tab = tab.make_figure_tab(model, curves, grid_samplers)
    figure_tab = figure_tab.model_copy(update=measured_settings)
    figure = write_figure(figure_tab, model, out, export_options, inputs)
    if etas is not None:
        typer.echo(format_curve_table(curves))
    print_message(figure.scene.conclusion, export_options.lang)
    baseline_summary = summarize_curves(curves)
    if baseline_summary not in figure.scene.conclusion:
        print_message(baseline_summary, export_options.lang)


def _check_outputs(figure_path: Path, json_path: Path | None, inputs: Sequence[Input]) -> None:
    check_output_path(figure_path, Quality, inputs)
    if json_path:
        with reraise_as_parameter_error("json", json_path):
            check_writable(json_path, inputs)
            if resolve_path(json_path) == resolve_path(figure_path):
                raise UserError(tr("--out and --json name the same file. Choose another name."))


quality_command = add_flags(plot_quality, Quality)
