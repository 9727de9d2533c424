"""Tests that the solved notebook runs, and that the checks accept only correct answers."""

import nbformat
import pytest
import torch
from nbclient import NotebookClient

import ddim_demo as dd
from ddim_demo import homework
from tests.support.paths import REPOSITORY_ROOT

NOTEBOOK_DIRECTORY = REPOSITORY_ROOT / "notebooks"
CONVENTIONS_HINT = r"model\(x, lower\), as OpenAI's .* model\(x, upper\), as diffusers'"


def read_notebook(name):
    """Return the notebook, and its cells by id."""
    notebook = nbformat.read(NOTEBOOK_DIRECTORY / f"{name}.ipynb", 4)
    return notebook, {cell.id: cell for cell in notebook.cells}


def read_answer_sources(name):
    _, cells = read_notebook(name)
    return {cell.id: cell.source for cell in cells.values() if cell.id.startswith("answer-")}


@pytest.fixture(scope="module")
def namespace():
    """The globals that the setup cell defines."""
    _, cells = read_notebook("solutions")
    namespace = {"__name__": "__main__"}
    exec(cells["setup"].source, namespace)
    return namespace


@pytest.mark.slow
def test_solved_notebook_runs():
    notebook, cells = read_notebook("homework")
    for cell_id, solution in read_answer_sources("solutions").items():
        cells[cell_id].source = solution
    NotebookClient(notebook, timeout=300).execute()
    outputs = [cells[cell_id].outputs[0].text for cell_id in read_answer_sources("homework")]
    assert len(outputs) == 4 and all(output.startswith("Correct") for output in outputs)
    assert {"text/html", "image/png"} <= cells["ddim-figure"].outputs[-1].data.keys()


@pytest.mark.parametrize("cell_id", read_answer_sources("homework"))
def test_starter_code_fails_check(namespace, cell_id):
    with pytest.raises(homework.WrongAnswer):
        exec(read_answer_sources("homework")[cell_id], dict(namespace))


@pytest.mark.parametrize(
    ("exercise", "correct_code", "incorrect_code", "hint"),
    [
        ("ddim", "sqrt(alpha_bar_s)", "alpha_bar_s", r"coefficient of x̂₀ is 0\.\d+, but √ᾱ_s is"),
        ("ddim", " - sigma**2", "", r"η = 0\.5, the coefficient of ε̂"),
        ("ddim", "sigma * draw", "sigma**2 * draw", r"η = 0\.5, the coefficient of z"),
        ("ddim", "draw_noise()", "torch.randn_like(step_input.x_t)", "only from draw_noise"),
        ("ddim", "self.eta * sqrt(", "sqrt(self.eta * ", "of ε̂ is .*; the coefficient of z"),
        ("heun", "x_s, step_input.s", "x_s, step_input.t", "never evaluates .* timestep 400"),
        ("heun", "model(x_s,", "model(step_input.x_t,", "second ε̂ at DDIM's x_s"),
        ("heun", "(step_input.eps + eps_s) / 2", "eps_s", "2.00 times"),
        ("heun", "step_input.s == -1", "False", "ε̂ is undefined at timestep −1"),
        ("heun", "return x_s", "return step_input.x_t", "last step"),
        ("levels", "/ 0.5", "/ 5", r"The step from t = \d+ to s = -1 reduces it most"),
        ("levels", "range(10, 0, -1)", "range(9, 0, -1)", "must be 10 timesteps"),
        ("invert", "        lower = upper\n", "", "Start at timestep −1"),
        ("invert", "model(x, upper)", "model(x, lower)", CONVENTIONS_HINT),
        ("invert", "model(x, upper)", "model(x, max(lower, 0))", CONVENTIONS_HINT),
        ("invert", "reversed(timesteps)", "timesteps", "with an RMSE of"),
        ("invert", "reversed(timesteps)", "timesteps[::-2]", "with an RMSE of"),
    ],
)
def test_incorrect_answer_gets_hint(namespace, exercise, correct_code, incorrect_code, hint):
    solution = read_answer_sources("solutions")[f"answer-{exercise}"]
    assert correct_code in solution
    with pytest.raises(homework.WrongAnswer, match=hint):
        exec(solution.replace(correct_code, incorrect_code), dict(namespace))


class RearrangedDDIM:
    """Equation 12 with x̂₀ substituted, computed in float32 and in place."""

    def __init__(self, steps, eta):
        self.ddim = dd.DDIM(steps, eta)

    def step(self, step_input, draw_noise, previous):
        alpha_bar_t, alpha_bar_s = step_input.alpha_bar_t, step_input.alpha_bar_s
        x0_coefficient, eps_coefficient, sigma = self.ddim.get_coefficients(
            alpha_bar_t, alpha_bar_s
        )
        eps_coefficient -= x0_coefficient * (1 / alpha_bar_t - 1) ** 0.5
        x_s = step_input.x_t.mul_(x0_coefficient / alpha_bar_t**0.5).float()
        x_s += eps_coefficient * step_input.eps.float() + sigma * draw_noise().float()
        return x_s


def test_alternative_correct_answers_pass(capsys):
    homework.check_ddim(RearrangedDDIM)
    homework.check_heun(dd.Heun)
    homework.check_inversion(
        lambda model, x_0, timesteps: dd.final(dd.invert(model, x_0, len(timesteps), 2))
    )
    assert capsys.readouterr().out.count("Correct") == 3


def test_reported_std_ratio_matches_closed_form(namespace, capsys):
    solution_namespace = dict(namespace)
    exec(read_answer_sources("solutions")["answer-levels"], solution_namespace)
    angles = solution_namespace["angles"][solution_namespace["my_timesteps"]]
    expected_ratio = torch.cat([angles, torch.zeros(1)]).diff().cos().prod()
    assert f"{expected_ratio:.1%}" == "88.4%" and "88.4%" in capsys.readouterr().out
