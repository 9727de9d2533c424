"""The setting values for which the static site precomputes scenes."""

from dataclasses import replace
from itertools import product
from typing import Any

from ddim_demo.tabs.base import Tab
from ddim_demo.utils.settings import SettingSpec


def list_control_values(tab_class: type[Tab], T: int, seed_count: int) -> dict[str, list[Any]]:
    """Return the selectable values of each setting in `tab_class.static_site_values`.

    Args:
        tab_class: The tab.
        T: The model's number of training timesteps, to which the values are adapted.
        seed_count: The number of consecutive seeds for a setting that lists no values.
    """
    specs = tab_class.get_specs()
    return {
        name: _adapt_values(specs[name], values, T, seed_count)
        for name, values in tab_class.static_site_values.items()
    }


def _adapt_values(spec: SettingSpec, values: tuple[Any, ...], T: int, seed_count: int) -> list[Any]:
    """Adapt each value to `T` as the default is adapted, and remove duplicates."""
    adapted_values = (
        replace(spec, default=value).adapt_to_schedule(T).default
        for value in values or range(spec.default, spec.default + seed_count)
    )
    return list(dict.fromkeys(adapted_values))


def list_combinations(values: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Return the Cartesian product. The last setting varies fastest, as `site.js` expects."""
    return [
        dict(zip(values, combination, strict=True)) for combination in product(*values.values())
    ]
