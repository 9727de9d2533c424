"""Tests of the figure commands, `redo`, the export formats and the examples in the docs."""

import json
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

import ddim_demo as dd
from ddim_demo.figures.heatmap import to_heatmap
from ddim_demo.figures.record import FORMAT, Record
from ddim_demo.figures.scene import Grid, Plot, PointCloud
from ddim_demo.figures.tiles import ERROR_SCALE
from ddim_demo.serving.job_queue import JobQueue
from ddim_demo.tabs import RECORDED_TABS, TABS
from ddim_demo.tabs.base import DEFAULT_SEED
from ddim_demo.utils.atomic_write import TEMP_FILE_PREFIX
from tests.support.commands import get_quick_flags
from tests.support.helpers import edit_json, extract_tiles, run_command, run_python, sample_final
from tests.support.paths import REPOSITORY_ROOT, STORED_DIRECTORY
from tests.support.training import TRAINING_FLAGS, write_square_images


class UnexpectedLoadError(Exception):
    """The command reached `load`."""


def raise_on_load(*_, **__):
    raise UnexpectedLoadError


@pytest.fixture
def export_figure(tiny_directory, tmp_path):
    """Return a function that runs a figure command and returns the output path."""

    def export_figure(command, file_name, *extra_flags, model=tiny_directory):
        model_flags = [] if command == "paths" else ["--model", model, "--precision", "float32"]
        output_path = tmp_path / file_name
        run_command(*get_quick_flags(command), *model_flags, *extra_flags, "--out", output_path)
        return output_path

    return export_figure


def rewrite_record(figure_path, **changes):
    """Apply `changes` to the record in a PNG file, and return its path."""
    image, metadata = Image.open(figure_path), PngImagePlugin.PngInfo()
    metadata.add_itxt("ddim-demo", json.dumps(json.loads(image.text["ddim-demo"]) | changes))
    image.save(figure_path, pnginfo=metadata)
    return figure_path


@pytest.mark.parametrize("command", TABS)
@pytest.mark.slow
def test_redo_reproduces_every_figure_byte_for_byte(
    export_figure, tiny_directory, tmp_path, command
):
    figure_path = export_figure(command, "a.png")
    run_command("redo", figure_path, "--model", tiny_directory, "--out", tmp_path / "b.png")
    assert figure_path.read_bytes() == (tmp_path / "b.png").read_bytes()
    assert str(tiny_directory.parent) not in Record.read(figure_path).model_dump_json()
    assert all(
        f"--{name.replace('_', '-')}" in run_command(command, "--help")
        for name in TABS[command].get_specs()
    )


@pytest.mark.slow
def test_redo_loads_bundled_model_without_model_flag(tmp_path):
    run_command("compare", "--ddpm-steps", 4, "--ddim-steps", 2, "--out", tmp_path / "a.png")
    run_command("redo", tmp_path / "a.png", "--out", tmp_path / "b.png")
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()


def test_figure_embeds_its_input_image(export_figure, tiny_directory, tmp_path):
    Image.effect_mandelbrot((90, 60), (-2, -1, 1, 1), 30).save(tmp_path / "input.jpg")
    figure_path = export_figure("invert", "a.png", "--picture", tmp_path / "input.jpg")
    (tmp_path / "input.jpg").unlink()
    run_command("redo", figure_path, "--model", tiny_directory, "--out", tmp_path / "b.png")
    assert figure_path.read_bytes() == (tmp_path / "b.png").read_bytes()


def test_png_contains_sample_pixels_exactly(export_figure, tiny):
    figure_pixels = np.array(Image.open(export_figure("compare", "a.png")).convert("RGB"))
    pil_image = dd.to_image(
        sample_final(tiny, dd.noise(tiny, [DEFAULT_SEED]), dd.DDIM(3, 0.5), [DEFAULT_SEED])[0]
    )
    tile = np.array(pil_image).repeat(16, 0).repeat(16, 1)[2:-2, 2:-2]  # Crop the border.
    corners = np.argwhere((figure_pixels == tile[0, 0]).all(2))
    assert any(np.array_equal(figure_pixels[y : y + 252, x : x + 252], tile) for y, x in corners)


def test_output_suffix_selects_format(export_figure):
    assert export_figure("compare", "a.PDF").read_bytes().startswith(b"%PDF")
    assert ElementTree.parse(export_figure("compare", "a.svg")).getroot().tag.endswith("svg")
    assert Image.open(export_figure("compare", "a.gif")).n_frames == 7
    # The interpolation plays forward, then backward.
    assert Image.open(export_figure("interpolate", "b.gif")).n_frames == 4
    for command, name in (("compare", "a.jpg"), ("sweep", "c.gif")):
        with pytest.raises(ValueError, match="must be one of png, pdf, svg"):
            export_figure(command, name)


def test_npz_contains_raw_tensors(export_figure, tiny):
    arrays = np.load(export_figure("compare", "a.npz"))
    steps = list(dd.sample(tiny, dd.noise(tiny, [DEFAULT_SEED]), dd.DDPM(6), [DEFAULT_SEED]))
    assert arrays["ddpm_t"].tolist() == [*(step.t for step in steps), -1]
    for field_name in ("x_t", "x0_hat", "eps"):
        assert np.array_equal(
            arrays[f"ddpm_{field_name}"][:-1],
            torch.stack([getattr(step, field_name) for step in steps]),
        )
    assert arrays["alpha_bar"][499] == pytest.approx(0.0785872, rel=1e-6)


def test_model_name_is_not_parsed_as_markup(export_figure, tiny_directory, tmp_path):
    model_directory = shutil.copytree(tiny_directory, tmp_path / "$x^{$ & x_t -- y")
    assert (
        ElementTree.parse(export_figure("step", "a.svg", model=model_directory))
        .getroot()
        .tag.endswith("svg")
    )
    assert (
        Record.read(export_figure("step", "a.png", model=model_directory)).model
        == model_directory.name
    )


def test_redo_never_loads_model_named_only_by_record(
    export_figure, tiny_directory, tmp_path, monkeypatch
):
    figure_path = export_figure("step", "a.png")
    monkeypatch.setattr("ddim_demo.cli.redo.load", raise_on_load)
    for name in ("someone/model", str(tiny_directory)):
        with pytest.raises(ValueError, match="--model"):
            run_command(
                "redo", rewrite_record(figure_path, model=name), "--out", tmp_path / "b.png"
            )
    with pytest.raises(UnexpectedLoadError):  # This verifies that `redo` calls the stub.
        run_command("redo", figure_path, "--model", tiny_directory, "--out", tmp_path / "b.png")


def test_redo_reports_identity_mismatch_and_invalid_records(
    export_figure, tiny_directory, tmp_path
):
    figure_path = export_figure("step", "a.png")
    other_directory = shutil.copytree(tiny_directory, tmp_path / "other")
    edit_json(other_directory / "scheduler/scheduler_config.json", beta_end=0.03)
    Image.new("RGB", (4, 4)).save(tmp_path / "no-record.png")

    def assert_redo_fails(figure_path, message):
        with pytest.raises(ValueError, match=message):
            run_command(
                "redo", figure_path, "--model", other_directory, "--out", tmp_path / "b.png"
            )

    assert_redo_fails(figure_path, "identity")
    assert_redo_fails(tmp_path / "no-record.png", "contains no settings")
    assert_redo_fails(tmp_path / "absent.png", "cannot be read")
    assert_redo_fails(rewrite_record(figure_path, settings=None), "settings is missing or invalid")
    assert_redo_fails(rewrite_record(figure_path, format=FORMAT + 1), "newer")
    assert not (tmp_path / "b.png").exists()


def test_stored_format_1_records_keep_every_setting():
    model = dd.load("cartoon-64", precision="float32")
    lines = (STORED_DIRECTORY / "records-1.jsonl").read_text().splitlines()
    for record in map(Record.model_validate_json, lines):
        tab_class = TABS[record.experiment]
        settings, bound_model = tab_class.bind_model(
            record.settings, model if tab_class.uses_network else None
        )
        assert settings.model_dump().items() >= record.settings.items()
        assert bound_model.provenance.identity == record.model_identity
    assert len(lines) == 9


def test_option_before_command_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="after the command"):
        run_command("--model", "other", "paths", "--out", tmp_path / "a.png")


def list_panels(scene):
    panel_rows = [
        *scene.rows_above_player,
        *scene.panel_rows,
        *(keyframe.panels for keyframe in scene.keyframes),
    ]
    return [panel for panel_row in panel_rows for panel in panel_row]


def list_displayed_arrays(panel):
    """Return the images, curves (without markers and dotted lines) or points of `panel`."""
    match panel:
        case Grid():
            tiles = [tile for row in panel.rows for tile in row.tiles if tile.image is not None]
            return [tile.image[tile.batch_index].numpy() for tile in tiles]
        case Plot():
            return [np.array(line.y) for line in panel.series if line.style not in ("o", ":")]
        case PointCloud():
            return [panel.points[0].numpy(), panel.density.numpy()]
    return []


@pytest.mark.parametrize("command", TABS)
@pytest.mark.slow
def test_npz_contains_every_displayed_array(export_figure, tiny, command):
    extra_flags = ["--curve"] if command == "invert" else []
    arrays = dict(np.load(export_figure(command, "a.npz", *extra_flags)))
    record = json.loads(str(arrays.pop("record")))
    tab, model = RECORDED_TABS[record["experiment"]].bind_model(
        record["settings"], None if command == "paths" else tiny
    )
    stored_arrays = [
        to_heatmap(torch.tensor(array) / ERROR_SCALE).numpy() if name.endswith("_error") else array
        for name, array in arrays.items()
    ]
    scene = tab.build_scene(model, JobQueue().run_jobs(model, tab.make_jobs(model)))
    displayed_arrays = [
        array for panel in list_panels(scene) for array in list_displayed_arrays(panel)
    ]
    assert displayed_arrays
    for displayed in displayed_arrays:
        candidates = [
            array.reshape(-1, displayed.size)
            for array in stored_arrays
            if array.shape[-displayed.ndim :] == displayed.shape
        ]
        assert any((rows == displayed.ravel()).all(1).any() for rows in candidates)


def test_step_npz_satisfies_ddim_equation_12(export_figure):
    arrays = np.load(export_figure("step", "a.npz", "--s", 150, "--eta", 1))
    alpha_bar_t, alpha_bar_s = arrays["alpha_bar"][[400, 150]]
    variance = (1 - alpha_bar_s) / (1 - alpha_bar_t) * (1 - alpha_bar_t / alpha_bar_s)
    x_s = (
        alpha_bar_s**0.5 * arrays["guess_x0_hat"][0]
        + (1 - alpha_bar_s - variance) ** 0.5 * arrays["guess_eps"][0]
    )
    for name in ("guess_end", "x_s"):
        np.testing.assert_allclose(arrays[name], x_s + variance**0.5 * arrays["z"], atol=1e-5)


@pytest.mark.parametrize(
    ("command", "flag"), [("invert", "--picture"), ("interpolate", "--picture-a"), ("redo", None)]
)
def test_out_flag_never_overwrites_input(export_figure, tmp_path, monkeypatch, command, flag):
    input_path = export_figure("paths", "input.png")
    original_bytes = input_path.read_bytes()
    (tmp_path / "link").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="would replace the input"):
        run_command(
            command, *filter(None, [flag]), "input.png", "--out", tmp_path / "link/input.png"
        )
    assert input_path.read_bytes() == original_bytes


def test_tilde_expands_to_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    write_square_images(tmp_path / "home/images")
    run_command("paths", "--ddpm-steps=2", "--out=~/a.png")
    run_command("redo", "~/a.png", "--out=~/b.npz")
    run_command("train", "~/images", "--out=~/model", "--steps=1", *TRAINING_FLAGS)
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert {"a.png", "b.npz", "model"} <= {path.name for path in (tmp_path / "home").iterdir()}


@pytest.fixture
def unwritable_path(tmp_path):
    """A path below a regular file, which not even root can create."""
    (tmp_path / "file").touch()
    return tmp_path / "file/output.png"


def assert_output_is_rejected(output_path, *arguments):
    with pytest.raises(OSError, match=r"file/output\.png.* cannot be written") as raised:
        run_command(*arguments, "--out", output_path)
    assert TEMP_FILE_PREFIX not in str(raised.value)


@pytest.mark.parametrize("command", ["compare", "quality"])
def test_unwritable_output_is_rejected_before_model_loads(
    unwritable_path, tmp_path, monkeypatch, command
):
    monkeypatch.setattr("ddim_demo.cli.model_file.load", raise_on_load)
    assert_output_is_rejected(unwritable_path, command)
    with pytest.raises(UnexpectedLoadError):  # This verifies that the command calls the stub.
        run_command(command, "--out", tmp_path / "writable.png")


def test_unwritable_output_is_rejected_before_dataset_is_read(unwritable_path, tmp_path):
    # Reading the missing dataset first would raise a UserError instead of an OSError.
    assert_output_is_rejected(unwritable_path, "train", tmp_path / "missing")


@pytest.mark.parametrize("encoding", ["cp1252", "gbk", "cp932"])
@pytest.mark.slow
def test_help_is_transliterated_for_legacy_code_pages(encoding):
    process = run_python(
        "from ddim_demo.__main__ import main; main()",
        "compare",
        "--help",
        PYTHONIOENCODING=encoding,
    )
    assert process.returncode == 0 and "Clip x^0" in process.stdout and "?" not in process.stdout, (
        process.stderr
    )


JUMP_SAMPLER_SOURCE = """
@dataclass(frozen=True)
class Jump:
    steps: int = 5
    spacing: str = "trailing"
    clip: bool = False

    def step(self, step_input, draw_noise, previous):
        return step_input.x0_hat

SAMPLERS["jump"] = ("Jump", Jump)
"""
SAMPLER_CHECK_PROGRAM = """
from ddim_demo.__main__ import main
from ddim_demo.tabs import Compare
from ddim_demo.web.links import Link
from ddim_demo.web.widgets import create_widget

dropdown = create_widget(Compare.get_specs()["sampler"], "compare")
print(dropdown.choices[-1], Link({"sampler": "jump"}).parse_settings(Compare, 1000))
main()
"""


@pytest.mark.slow
def test_registered_sampler_appears_in_dropdown_links_and_commands(
    tiny_directory, tmp_path, monkeypatch
):
    package_directory = shutil.copytree(Path(dd.__file__).parent, tmp_path / "ddim_demo")
    with (package_directory / "diffusion/samplers.py").open("a", encoding="utf-8") as source_file:
        source_file.write(JUMP_SAMPLER_SOURCE)
    monkeypatch.chdir(tmp_path)
    flags = ["--sampler=jump", "--ddpm-steps=2", "--ddim-steps=2", "--precision=float32"]
    process = run_python(
        SAMPLER_CHECK_PROGRAM,
        "compare",
        *flags,
        "--model",
        tiny_directory,
        "--out",
        tmp_path / "a.npz",
    )
    assert "('Jump', 'jump') {'sampler': 'jump'}" in process.stdout, process.stderr
    arrays = np.load(tmp_path / "a.npz")
    assert np.array_equal(arrays["jump_x_t"][1], arrays["jump_x0_hat"][0])


@pytest.mark.slow
def test_example_tab_in_architecture_doc_runs(tiny_directory, tmp_path):
    markdown = (REPOSITORY_ROOT / "docs/architecture.md").read_text("utf-8")
    tab_source = markdown.partition("## Adding a tab")[2].split("```")[1].removeprefix("python")
    page_source = "Page(TABS, Mock(names=['a']), Mock(tab_context=TabContext()), None)"
    program = [tab_source, "from ddim_demo.tabs import TABS; TABS['seeds'] = Seeds"]
    program += [
        "from unittest.mock import Mock",
        "from ddim_demo.tabs.context import TabContext",
        "from ddim_demo.web.page import Page",
        page_source,
        "from ddim_demo.__main__ import main; main()",
    ]
    flags = ["--model", tiny_directory, "--precision=float32", "--steps=2"]
    process = run_python("\n".join(program), "seeds", *flags, "--out", tmp_path / "a.png")
    assert process.returncode == 0 and len(extract_tiles(tmp_path / "a.png")) == 6, process.stderr


@pytest.mark.slow
def test_examples_in_python_doc_run(tmp_path, monkeypatch):
    markdown = (REPOSITORY_ROOT / "docs/python.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    exec(
        "\n".join(block.partition("```")[0] for block in markdown.split("```python")[1:]), namespace
    )
    assert (namespace["reconstruction"] - namespace["x_0"]).square().mean() < 0.01


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports need Python 3.15")
@pytest.mark.parametrize("command", [[], ["train"]])
def test_help_does_not_import_torch(command):
    program = "import sys; sys.modules['torch'] = None; from ddim_demo.__main__ import main; main()"
    process = run_python(program, *command, "--help")
    assert process.returncode == 0 and "--device" in process.stdout, process.stderr
