"""Validation of the `labels` and `null_label` arguments of `wrap`."""

from collections import Counter
from collections.abc import Collection, Sequence
from numbers import Integral

from ddim_demo.utils.errors import UserError
from ddim_demo.utils.validation import check_display_name, check_integer, quote_value

MAX_LABEL_COUNT = 100_000
MAX_LABEL_LENGTH = 300  # A label may be a prompt. CLIP's 77 tokens are about this long.


def parse_labels(labels: Sequence[str] | int | None, null_label: int | None) -> tuple[str, ...]:
    """Return the class names. Given a count, each class is named by its index.

    Raises:
        UserError: If `labels` is not a count or a list of distinct names, or `null_label` is not
            an index from 0 to the number of labels.
    """
    if labels is None:
        if null_label is not None:
            raise UserError(f"null_label={null_label!r} requires labels, which is None.")
        return ()
    if isinstance(labels, Integral):
        check_integer("labels", labels, 1, MAX_LABEL_COUNT)
        index_count = int(labels) + (null_label is not None)
        names = [str(index) for index in range(index_count) if index != null_label][: int(labels)]
    elif isinstance(labels, Sequence) and labels and not isinstance(labels, str):
        names = list(labels)
    else:
        raise UserError(
            'labels must be a class count or a list of names, such as ["cat", "dog"], got '
            f"{quote_value(labels)}."
        )
    for index, name in enumerate(names):
        check_display_name(f"labels[{index}]", name, MAX_LABEL_LENGTH)
    check_distinct("labels", names)
    if null_label is not None:
        check_integer(f"null_label (with {len(names)} labels)", null_label, 0, len(names))
    return tuple(map(str, names))


def check_distinct(name: str, values: Collection[object]) -> None:
    """Raise `UserError` if a value occurs more than once in `values`."""
    for value, count in Counter(values).most_common(1):
        if count > 1:
            raise UserError(f"{name} must be distinct, got {quote_value(value)} {count} times.")
