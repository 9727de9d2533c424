"""Inputs that the application passes to tabs in addition to their settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ddim_demo.jobs.custom_samplers import SamplerFactory
from ddim_demo.models.base import Model

# Returns the `QualityFigure` settings "real" and "real_source" for a model, or no settings.
type ReferenceReader = Callable[[Model], Mapping[str, Any]]


@dataclass(frozen=True)
class TabContext:
    """Inputs that are not settings, so links and records do not store them.

    Attributes:
        custom_samplers: The user's samplers, by name. Each replaces a built-in one of that name.
        read_reference_grid: Supplies the reference images that the Quality tab shows.
    """

    custom_samplers: Mapping[str, SamplerFactory] = field(default_factory=dict)
    read_reference_grid: ReferenceReader | None = None


EMPTY_CONTEXT = TabContext()
