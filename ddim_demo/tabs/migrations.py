"""Migration of settings from links and records of earlier format versions."""

from collections.abc import Mapping
from typing import Any

LINK_VERSION = 4

# Defaults of version 1, which apply to a setting that such a link or record omits.
MODEL_OF_VERSION_1 = "cartoon-64"
DEFAULTS_OF_VERSION_1: dict[str, dict[str, Any]] = {
    "compare": {"seed": 21},
    "invert": {
        "refine": 2,
        "spacing": "trailing",
        "add_noise": False,
        "find_seed": False,
        "methods": True,
    },
    "interpolate": {
        "seed_a": 21,
        "seed_b": 19,
        "refine": 2,
        "spacing": "trailing",
        "add_noise": False,
    },
    "sweep": {"seed": 21},
    "puzzles": {"seed": 21},
    "mistakes": {"seed": 21},
}
# Defaults of versions 1 and 2.
DEFAULTS_OF_VERSION_2: dict[str, dict[str, Any]] = {"paths": {"score": False, "guesses": False}}
# Defaults of versions 1 to 3.
DEFAULTS_OF_VERSION_3: dict[str, dict[str, Any]] = {
    "interpolate": {"spacing": "quadratic"},
    "quality": {"calls": 5},
}
# Newest first, so that an older version's default takes precedence.
DEFAULTS_BY_LAST_VERSION = {
    3: DEFAULTS_OF_VERSION_3,
    2: DEFAULTS_OF_VERSION_2,
    1: DEFAULTS_OF_VERSION_1,
}


def migrate_settings(command: str, settings: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Fill in omitted settings whose default has changed since `version`.

    Args:
        command: The tab's `Tab.command`.
        settings: The stored values, which take precedence.
        version: Format version of the link or record.
    """
    legacy_defaults: dict[str, Any] = {}
    for last_version, defaults in DEFAULTS_BY_LAST_VERSION.items():
        if version <= last_version:
            legacy_defaults |= defaults.get(command, {})
    return {**legacy_defaults, **settings}
