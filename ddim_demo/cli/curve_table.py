"""Quality curves as a text table, in the layout of the DDIM paper's Table 1."""

from ddim_demo.evaluation.results import Curves


def format_curve_table(curves: Curves) -> str:
    """Return a Markdown table of the distances, with a row per sampler and a column per step count.

    The distances have their standard errors, and the first cell names the metric and N.
    """
    step_counts = [str(point.steps) for point in curves.curves[0].points]
    header = [f"{curves.measure}, N = {curves.samples}", *step_counts]
    rows = [
        [curve.title, *("{:.4g} ± {:.2g}".format(*point.distance) for point in curve.points)]
        for curve in curves.curves
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
