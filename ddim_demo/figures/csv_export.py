"""Export of a figure's curves as CSV, with one row per point."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

from ddim_demo.figures.scene import Plot, Series

COLUMNS = ("metric", "sampler", "steps", "nfe", "value", "standard_error", "n")
# A spreadsheet evaluates a cell that starts with one of these characters, or its full-width form.
# In some locales a semicolon starts a new cell, whatever the quoting.
FORMULA_START = re.compile(r"""(?:^|(?<=;))(?=[\s"]*[=+\-@＝＋－＠])""")
# Text that a spreadsheet would convert to a number, a date, a time or a boolean.
NON_TEXT_VALUE = re.compile(r"\s*[$.(]*\d[\d\s.,:/%)eE+\-]*|true|false", re.IGNORECASE)


def format_csv(plots: Sequence[Plot]) -> bytes:
    """Return the points of `plots` as CSV.

    Args:
        plots: The plots to export. Each distinct `x_column` adds a column, as does a note.

    Returns:
        UTF-8 with a byte order mark, without which Excel misreads η and σ̂.
    """
    columns = list(dict.fromkeys([*COLUMNS, *(plot.x_column for plot in plots if plot.x_column)]))
    columns += ["note"] if any(plot.csv_note for plot in plots) else []
    buffer = io.StringIO()
    csv.writer(buffer).writerow(columns)
    writer = csv.DictWriter(buffer, columns, restval=None, quoting=csv.QUOTE_STRINGS)
    for plot in plots:
        for series in plot.series:
            writer.writerows(_iter_rows(plot, series))
    return buffer.getvalue().encode("utf-8-sig")


def escape_cell(text: str) -> str:
    """Insert an apostrophe wherever a spreadsheet would read `text` as anything but text."""
    return f"'{text}" if NON_TEXT_VALUE.fullmatch(text) else FORMULA_START.sub("'", text)


def _iter_rows(plot: Plot, series: Series) -> Iterator[dict[str, object]]:
    values_by_column: dict[str, Sequence[float]] = {
        "steps": series.step_counts,
        "nfe": series.call_counts,
        "value": series.y,
        "standard_error": series.errors,
    }
    if plot.x_column and not series.is_reference_line:
        values_by_column[plot.x_column] = series.x
    for index in range(1 if series.is_reference_line else len(series.y)):
        yield {
            "metric": escape_cell(plot.heading.title),
            "sampler": escape_cell(series.label),
            "n": series.sample_count,
            **({"note": plot.csv_note} if plot.csv_note else {}),
            **{column: values[index] for column, values in values_by_column.items() if values},
        }
