"""Formatting of numbers, timesteps and durations for labels."""

from ddim_demo.diffusion.schedule import CLEAN_TIMESTEP, Schedule
from ddim_demo.jobs.base import Trajectory
from ddim_demo.utils.i18n import join_with_commas, tr, tr_plural

SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
MAX_HEADING_LENGTH = 32


def format_label_heading(text: str) -> str:
    """Shorten a class label, which may be a long prompt. The footer has all of it."""
    return text if len(text) <= MAX_HEADING_LENGTH else f"{text[: MAX_HEADING_LENGTH - 1]}…"


def format_timestep(t: int) -> str:
    """Return a tile's caption, such as "t = 499"."""
    return "x₀" if t == CLEAN_TIMESTEP else f"t = {t}"


def format_timestep_label(schedule: Schedule, t: int, clean_label: str = "") -> str:
    """Return a label such as "t = 499, ᾱ = 0.0786". `clean_label` names `CLEAN_TIMESTEP`."""
    timestep = f"t = {t}" if t != CLEAN_TIMESTEP else clean_label or "x₀"
    alpha_bar = format_number(schedule.alpha_bar(t))
    return tr("{timestep}, ᾱ = {alpha_bar}", timestep=timestep, alpha_bar=alpha_bar)


def format_number(value: float, digits: int = 3) -> str:
    """Format `value` with `digits` significant digits, or in scientific notation below 0.001."""
    if value != 0 and abs(value) < 1e-3:
        return format_scientific(value)
    text = f"{value:.{digits}g}"
    if text == "1":  # ᾱ = 0.9999 must not be displayed as 1.
        text = f"{value:.{digits + 2}g}"
    return text.replace("-", "−")


def format_scientific(value: float) -> str:
    """Format `value` with two significant digits, such as "4.0×10⁻⁵"."""
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa}×10{str(int(exponent)).translate(SUPERSCRIPTS)}"


def format_step_count(count: int) -> str:
    return tr_plural("{count} step", "{count} steps", count)


def format_nfe(count: int) -> str:
    """Format a number of network evaluations."""
    return tr("{count} NFE", count=count)


def format_steps_and_nfe(step_count: int, network_call_count: int) -> str:
    """Return a run's cost, such as "10 steps, 20 NFE"."""
    return join_with_commas([format_step_count(step_count), format_nfe(network_call_count)])


def format_duration(*trajectories: Trajectory) -> str:
    """Format the total run time, and mark it as cached if every trajectory is."""
    seconds = sum(trajectory.seconds for trajectory in trajectories)
    text = tr("{seconds} s", seconds=format(seconds, ".2f" if seconds < 10 else ".1f"))
    is_cached = all(trajectory.is_cached for trajectory in trajectories)
    return tr("{time} (cached)", time=text) if is_cached else text
