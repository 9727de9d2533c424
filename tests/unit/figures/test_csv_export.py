"""The CSV export: its rows against independent values, and names that must stay text."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ddim_demo as dd
from ddim_demo.evaluation.results import load_stored_curves
from ddim_demo.figures.csv_export import escape_cell, format_csv
from ddim_demo.figures.scene import Heading, Plot, Series
from ddim_demo.tabs import TABS
from tests.support.helpers import RecordingModel, read_csv_rows, run_command, sample_final
from tests.support.interface import FIGURE_SETTINGS


@pytest.fixture
def csv_path(tmp_path):
    return tmp_path / "curves.csv"


@pytest.mark.slow
def test_quality_command_writes_one_row_per_stored_point(faces, csv_path):
    run_command("quality", "--calls=1", "--out", csv_path)
    curves, rows = load_stored_curves(faces), read_csv_rows(csv_path, "Sliced Wasserstein distance")
    assert list(rows[0]) == ["metric", "sampler", "steps", "nfe", "value", "standard_error", "n"]
    points = [(curve.title, point) for curve in curves.curves[:3] for point in curve.points]
    expected = [
        [title, point.steps, point.calls, *point.distance, curves.samples]
        for title, point in [*points, ("1000-step DDPM", curves.long_run)]
    ]
    expected.append(["real images", "", "", *curves.floor, ""])
    assert [list(row.values())[1:] for row in rows] == [list(map(str, row)) for row in expected]


def test_sweep_rows_equal_independent_rmse(tiny, csv_path):
    dd.figure("sweep", tiny, steps="2, 5", seed=1, progress=False).save(csv_path)
    rows = read_csv_rows(csv_path)
    assert [(row["steps"], row["nfe"], row["n"]) for row in rows] == [
        ("2", "2", "1"),
        ("5", "5", "1"),
    ] * 3
    sample, converged = (
        sample_final(tiny, dd.noise(tiny, [1]), sampler).clamp(-1, 1) / 2
        for sampler in (dd.DDIM(5), dd.DPMSolver(250))
    )
    expected = float((sample - converged).square().mean().sqrt())
    assert float(rows[1]["value"]) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_invert_rows_count_inversion_and_reconstruction_calls(tiny, csv_path):
    figure = dd.figure("invert", tiny, steps=2, curve=True, refine=2, add_noise=False)
    figure.save(csv_path)
    rows = {row["sampler"]: row for row in read_csv_rows(csv_path) if row["steps"] == "10"}
    assert rows["Song et al., Table 2 (CIFAR-10)"]["value"] == "0.014"
    model = RecordingModel(tiny)
    x_T = dd.final(dd.invert(model, figure.results["original"].output, 10, refine=2))
    sample_final(model, x_T, dd.DDIM(10))
    assert int(rows["Fixed-point inversion"]["nfe"]) == len(model.timesteps)


def test_panel_option_selects_one_plot_with_its_x_column(tiny, csv_path):
    figure = dd.figure("noising", tiny, steps=2, progress=False)
    figure.save(csv_path, panel=2)
    rows = read_csv_rows(csv_path)
    assert len(rows) == 1000 + 2
    assert all(float(row["value"]) == tiny.schedule.alpha_bar(int(row["timestep"])) for row in rows)
    with pytest.raises(ValueError, match="panel 1 has none"):
        figure.save(csv_path, panel=1)


@pytest.mark.slow
@pytest.mark.parametrize("command", dict(FIGURE_SETTINGS))
def test_tab_offers_csv_exactly_if_it_can_have_curves(tiny, command, csv_path):
    models = [tiny] if TABS[command].uses_network else []
    figure = dd.figure(command, *models, progress=False, **dict(FIGURE_SETTINGS)[command])
    if "csv" in TABS[command].list_formats():
        figure.save(csv_path)
        assert len(read_csv_rows(csv_path)) > 3
    else:
        with pytest.raises(ValueError, match="A CSV needs curves"):
            figure.save(csv_path)
        assert not csv_path.exists()


def test_sampler_name_is_escaped_and_negative_value_stays_number(tiny, csv_path):
    options = {"steps": [1], "samples": 8, "calls": 1, "measure": lambda *_: -1.5}
    dd.quality(tiny, {'=1+1, "η"': dd.DDIM}, **options).save(csv_path)
    assert '"measure","\'=1+1, ""η""",1,1,-1.5,,8\r\n'.encode() in csv_path.read_bytes()


@pytest.mark.parametrize("name", ["+a", "-a", "@a", " =a", "＝a", "007", "1e5", "1-2", "TRUE"])
def test_name_that_spreadsheet_would_convert_gets_apostrophe(name):
    assert escape_cell(name) == f"'{name}"


@pytest.mark.parametrize("name", ["DDIM η = 0", "1000-step DDPM", "DPM-Solver++(2M)", ""])
def test_ordinary_name_is_unchanged(name):
    assert escape_cell(name) == name


@given(st.text('=+-@;," a1'), st.sampled_from(",;"))
def test_no_cell_starts_formula_with_either_delimiter(name, delimiter):
    content = format_csv([Plot(Heading(name), "", "", [Series(name, [1], [2])])])
    _, row = csv.reader(io.StringIO(content.decode("utf-8-sig")), delimiter=delimiter)
    assert not any(cell.strip().startswith(tuple("=+-@")) for cell in row)
    assert delimiter == ";" or row[1].replace("'", "") == name
