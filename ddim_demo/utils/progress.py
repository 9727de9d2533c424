"""Progress bars."""

from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

BAR_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
DELAY_SECONDS = 2  # Shorter work shows no bar.


def make_progress_bar(
    label: str, total: float, enabled: bool = True, initial: float = 0, delay: float = DELAY_SECONDS
) -> "tqdm[Any]":
    """Return a bar that shows the completed fraction of `total` and the remaining time."""
    return tqdm(
        total=total,
        initial=initial,
        desc=label,
        bar_format=BAR_FORMAT,
        delay=delay,
        disable=not enabled,
    )


def iter_with_progress[Item](
    items: Iterable[Item], total: int, unit: str, delay: float = 0
) -> Iterator[Item]:
    """Yield `items`, with a bar that counts them. It appears when iteration starts."""
    yield from tqdm(items, total=total, unit=unit, delay=delay)
