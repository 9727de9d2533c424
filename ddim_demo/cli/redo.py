"""The `redo` command, which reproduces a figure from its record."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from ddim_demo.cli.figures import check_output_path, write_figure
from ddim_demo.cli.model_file import is_model_file, load_model_flag
from ddim_demo.cli.options import (
    DeviceOption,
    ExportFlags,
    OutOption,
    PredictionOption,
    ScheduleOption,
    add_flags,
    expand_user_path,
)
from ddim_demo.figures.record import FIRST_FORMAT_WITH_OVERRIDES, Record
from ddim_demo.models.base import Model
from ddim_demo.models.checkpoint.overrides import serialize_overrides
from ddim_demo.models.checkpoint.resolve import BUNDLED_PREFIX, list_bundled_models
from ddim_demo.models.checkpoint.scheduler_config import NO_OVERRIDES, CheckpointOverrides
from ddim_demo.models.execution import select_execution_mode
from ddim_demo.models.guided import resolve_guidance
from ddim_demo.models.unet_model import load
from ddim_demo.tabs import RECORDED_TABS
from ddim_demo.tabs.migrations import migrate_settings
from ddim_demo.utils.atomic_write import InputFile
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import join_sentences, join_with_template, tr, translate
from ddim_demo.utils.validation import check_choice, quote_value

log = logging.getLogger(__name__)


def redo_figure(
    figure: Annotated[
        Path,
        typer.Argument(
            callback=expand_user_path, metavar="FIGURE", help="A PNG that ddim-demo exported."
        ),
    ],
    out: OutOption,
    export_flags: ExportFlags,
    model: Annotated[
        str | None,
        typer.Option(
            help="The figure's model, if it is not bundled: a directory, a Hub id or "
            "file.py:function."
        ),
    ] = None,
    schedule: ScheduleOption = None,
    prediction: PredictionOption = None,
    device: DeviceOption = None,
) -> None:
    """Reproduce an exported PNG from the settings stored in it."""
    record = Record.read(figure)
    export_options = export_flags.apply_to(record.look)
    check_choice(tr("The figure's command"), record.experiment, RECORDED_TABS)
    _check_reproducible(record)
    tab_class = RECORDED_TABS[record.experiment]
    inputs = [InputFile(figure)]
    check_output_path(out, tab_class, inputs)
    settings = migrate_settings(record.experiment, record.settings, record.format)
    flag_overrides = CheckpointOverrides(schedule, prediction)
    loaded_model = (
        _load_recorded_model(record, model, flag_overrides, device)
        if tab_class.uses_network
        else None
    )
    tab, bound_model = tab_class.bind_model(settings, loaded_model)
    _check_fingerprint(record, bound_model)
    if bound_model.execution.compute_dtype != record.arithmetic:
        warning = tr(
            "The figure was computed in {recorded_dtype!r} and is redone in {current_dtype!r}, so "
            "rounding will differ.",
            recorded_dtype=record.arithmetic,
            current_dtype=bound_model.execution.compute_dtype,
        )
        log.warning("%s", translate(warning, export_options.lang))
    write_figure(tab, bound_model, out, export_options, inputs)


redo_command = add_flags(redo_figure)


def _check_reproducible(record: Record) -> None:
    """Raise `UserError` if the figure used a custom sampler."""
    dependencies = [tr("the sampler {name!r:.100}", name=name) for name in record.own_samplers]
    if dependencies:
        raise UserError(
            tr(
                "This figure needs {dependencies}, which only the Python program that made it "
                "defines. Run that program again.",
                dependencies=join_with_template(tr("{first} and {second}"), dependencies),
            )
        )


def _load_recorded_model(
    record: Record,
    model_source: str | None,
    flag_overrides: CheckpointOverrides,
    device: str | None,
) -> Model:
    """Load `model_source`, or the bundled model that `record` names, as the figure used it."""
    # The record is untrusted, so it must not run code, start a download or open a directory.
    if model_source and is_model_file(model_source):
        model = load_model_flag(model_source, device, "auto", flag_overrides).base
    elif record.wrapped:
        raise UserError(
            tr(
                "This figure was made with the wrapped model {model!r:.100}. Give the function "
                "that returns it with --model file.py:function.",
                model=record.model,
            )
        )
    elif model_source is None and record.model not in list_bundled_models():
        raise UserError(
            tr(
                "This figure was made with the model {model!r:.100}, which is not bundled. If you "
                "trust it, give its directory or Hub id with --model.",
                model=record.model,
            )
        )
    else:
        overrides: dict[str, Any] = {**record.overrides, **serialize_overrides(flag_overrides)}
        model = load(
            model_source or f"{BUNDLED_PREFIX}{record.model}",
            device,
            "float32" if record.precision == "float32" else "auto",
            **overrides,
        )
    if not record.wrapped:
        _check_identity(record, model, has_override_flags=flag_overrides != NO_OVERRIDES)
    recorded_model = select_execution_mode(model, has_concurrent_runs=record.shared)
    return resolve_guidance(recorded_model, record.label, record.scale)


def _check_fingerprint(record: Record, model: Model) -> None:
    """Raise `UserError` if `record` has a fingerprint that `model` does not match."""
    if record.fingerprint and not record.fingerprint.is_same_model(model.compute_fingerprint()):
        raise UserError(
            tr(
                "This figure needs {model!r:.100}, but {name} is another model. Check its "
                "weights, schedule and prediction type.",
                model=record.model,
                name=model.name,
            )
        )


def _check_identity(record: Record, model: Model, has_override_flags: bool) -> None:
    if model.provenance.identity != record.model_identity:
        mismatch = tr(
            "This figure needs {model!r:.100} with the identity {model_identity}, but {name} "
            "has '{identity}'. Give the matching checkpoint with --model.",
            model=record.model,
            model_identity=quote_value(record.model_identity),
            name=model.name,
            identity=model.provenance.identity,
        )
        hint = ""
        if record.format < FIRST_FORMAT_WITH_OVERRIDES:
            hint = tr("If it was made with --schedule or --prediction, repeat those flags.")
        elif has_override_flags:
            hint = tr("Omit --schedule and --prediction, since the figure records its own.")
        raise UserError(join_sentences(mismatch, hint))
