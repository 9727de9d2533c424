"""Serialization and description of the `load` keywords that override a checkpoint's configs."""

import math
from typing import Any

from ddim_demo.diffusion.schedule import Schedule
from ddim_demo.models.checkpoint.scheduler_config import (
    SCHEDULE_NAMES,
    CheckpointOverrides,
    ScheduleConfig,
)
from ddim_demo.models.config_file import CheckpointError
from ddim_demo.utils.i18n import tr

BETA_KEYS = (
    "num_train_timesteps",
    "beta_schedule",
    "beta_start",
    "beta_end",
    "trained_betas",
    "rescale_betas_zero_snr",
    "snr_shift_scale",
)
BETA_RELATIVE_TOLERANCE = 1e-3  # diffusers computes β in float32.


def serialize_overrides(overrides: CheckpointOverrides) -> dict[str, Any]:
    """Return the provided keywords as JSON values. A `Schedule` becomes its list of β."""
    keywords = {name: value for name, value in vars(overrides).items() if value is not None}
    if isinstance(overrides.schedule, Schedule):
        keywords["schedule"] = list(overrides.schedule.betas)
    if overrides.null_label is not None:
        keywords["null_label"] = int(overrides.null_label)
    return keywords


def describe_overrides(
    overrides: CheckpointOverrides,
    effective_config: ScheduleConfig,
    saved_config: dict[str, Any] | None,
) -> list[str]:
    """Return a phrase for each override, which flags any contradiction with the checkpoint.

    Args:
        overrides: The keywords that the user provided.
        effective_config: The scheduler config with `overrides` applied.
        saved_config: The checkpoint's scheduler config, or None if it has none.
    """
    phrases = []
    if overrides.schedule is not None:
        schedule = effective_config.build_schedule()
        conflict = None if saved_config is None else _find_schedule_conflict(schedule, saved_config)
        phrases.append(_format_override("schedule", _describe_schedule(schedule), conflict))
    if overrides.prediction is not None:
        prediction = effective_config.prediction_type
        saved_prediction = (
            prediction if saved_config is None else saved_config.get("prediction_type", "epsilon")
        )
        conflict = None if saved_prediction == prediction else str(saved_prediction)[:40]
        phrases.append(_format_override("prediction", prediction, conflict))
    if overrides.null_label is not None:
        phrases.append(_format_override("null_label", str(overrides.null_label), None))
    return phrases


def _format_override(keyword: str, value: str, conflicting_value: str | None) -> str:
    if conflicting_value is None:
        return tr("override: {keyword} = {value}", keyword=keyword, value=value)
    return tr(
        "override: {keyword} = {value} contradicts the checkpoint, which was trained with {saved}",
        keyword=keyword,
        value=value,
        saved=conflicting_value,
    )


def _find_schedule_conflict(schedule: Schedule, saved_config: dict[str, Any]) -> str | None:
    """Describe the β of `saved_config`, or return None if they equal those of `schedule`."""
    try:
        beta_settings = {key: saved_config[key] for key in BETA_KEYS if key in saved_config}
        saved_schedule = _build_schedule(beta_settings)
    except CheckpointError:
        return tr("an unsupported schedule")
    return (
        None if _have_same_betas(schedule, saved_schedule) else _describe_schedule(saved_schedule)
    )


def _describe_schedule(schedule: Schedule) -> str:
    for name, beta_schedule in SCHEDULE_NAMES.items():
        if _have_same_betas(schedule, _build_schedule({"beta_schedule": beta_schedule})):
            return name
    first, last = schedule.betas[0], schedule.betas[-1]
    return tr("(β from {first:.3g} to {last:.3g}, T = {T})", first=first, last=last, T=schedule.T)


def _build_schedule(beta_settings: dict[str, Any]) -> Schedule:
    # x₀-prediction is valid with every schedule, including one with a zero terminal SNR.
    return ScheduleConfig.parse(beta_settings | {"prediction_type": "sample"}).build_schedule()


def _have_same_betas(first: Schedule, second: Schedule) -> bool:
    return first.T == second.T and all(
        math.isclose(*betas, rel_tol=BETA_RELATIVE_TOLERANCE)
        for betas in zip(first.betas, second.betas, strict=True)
    )
