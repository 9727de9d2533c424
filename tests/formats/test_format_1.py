"""Figures, noise and training results of version 0.1.0 are reproduced. See stored/README.md."""

import numpy as np
import pytest
import torch
from PIL import Image
from PIL.ImageColor import getrgb

import ddim_demo as dd
from ddim_demo.figures.record import Record
from ddim_demo.figures.style import LIGHT
from ddim_demo.images.sources import ShapeImage
from ddim_demo.jobs.image_loading import make_image_job
from tests.support.helpers import extract_tiles, run_command
from tests.support.paths import FORMAT_1_FIGURES
from tests.support.pinned_arrays import assert_matches_pins
from tests.support.training import read_weights, write_square_images

TILE_COUNTS = {
    "compare": 16,
    "compare-cifar": 8,
    "interpolate": 12,
    "interpolate-picture": 10,
    "invert": 13,
    "invert-refined": 10,
    "mistakes": 12,
    "noising": 8,
    "paths": 0,
    "puzzles": 3,
    "step": 8,
    "sweep": 12,
}
# Indices of the tiles that the changelog lists as changed.
TILES_CHANGED_BY_EDIT_MASK = {"invert": {11, 12}}
TILES_CHANGED_BY_FIXED_POINT_INVERSION = {
    "invert-refined": {5, 6, 7},
    "interpolate-picture": {1, 2, 4, 5, 7, 8},
}
CHANGED_TILES = TILES_CHANGED_BY_EDIT_MASK | TILES_CHANGED_BY_FIXED_POINT_INVERSION
# Indices of the tiles with an original image and its reconstruction.
RECONSTRUCTION_TILES = {"invert-refined": (4, 6), "interpolate-picture": (9, 2)}
SLOW_FIGURES = ("sweep", "compare-cifar")


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_FIGURES))
        for name in TILE_COUNTS
    ]
)
def stored_path(request):
    return FORMAT_1_FIGURES / f"{request.param}.png"


@pytest.fixture
def redo_figure(stored_path, request, tmp_path):
    """Return a function that redoes the stored figure into a file and returns that file's path."""
    model_flags = []
    if "cifar" in stored_path.name:
        model_flags = ["--model", request.getfixturevalue("cifar_directory")]

    def run_redo(file_name):
        output_path = tmp_path / file_name
        run_command("redo", stored_path, *model_flags, "--device", "cpu", "--out", output_path)
        return output_path

    return run_redo


def find_sampler_colors(figure_path):
    """Return the keys of the sampler colors that occur in a figure."""
    used_colors = {color[:3] for _, color in Image.open(figure_path).getcolors(2**24)}
    sampler_keys = ("ddpm", "ddim", "dpm_solver", "other")
    return {key for key in sampler_keys if getrgb(LIGHT[key]) in used_colors}


def sort_tiles_by_similarity(tiles, reference_tiles):
    """Pair tiles one to one, most similar first, since a slide's layout may change their order."""
    pairs = sorted(
        (np.abs(tile - reference).mean(), index, reference_index)
        for index, tile in enumerate(tiles)
        for reference_index, reference in enumerate(reference_tiles)
    )
    index_by_reference = {}
    for _, index, reference_index in pairs:
        if index not in index_by_reference.values():
            index_by_reference.setdefault(reference_index, index)
    return [tiles[index] for _, index in sorted(index_by_reference.items())]


def measure_point_cloud_chroma(figure_path):
    """Return the flattened 24 × 24 chroma maps of both point clouds, located by their borders."""
    pixels = np.array(Image.open(figure_path).convert("RGB"))
    is_border = (np.abs(pixels.astype(int) - getrgb(LIGHT["border"])) <= 12).all(2)
    top, *_, bottom = np.flatnonzero(is_border.mean(1) > 0.6).tolist()
    border_columns = np.flatnonzero(is_border[top:bottom].mean(0) > 0.9).tolist()
    left_edges = border_columns[0], border_columns[-1] - (bottom - top)
    chroma = Image.fromarray(np.ptp(pixels, axis=2))
    crops = (chroma.crop((left, top, left + bottom - top, bottom)) for left in left_edges)
    return np.array([crop.resize((24, 24), Image.Resampling.BOX) for crop in crops]).ravel()


@pytest.mark.slow
def test_redo_reproduces_stored_images(stored_path, redo_figure):
    name, redone_path = stored_path.stem, redo_figure("redone.png")
    # A point cloud has the same border as a tile, but is compared separately below.
    actual_tiles, expected_tiles = (
        ([], []) if name == "paths" else (extract_tiles(redone_path), extract_tiles(stored_path))
    )
    assert len(actual_tiles) == len(expected_tiles) == TILE_COUNTS[name]
    changed_indices = CHANGED_TILES.get(name, ())
    actual_tiles = sort_tiles_by_similarity(actual_tiles, expected_tiles)
    for index, (actual, expected) in enumerate(zip(actual_tiles, expected_tiles, strict=True)):
        assert index in changed_indices or np.abs(actual - expected).mean() < 0.2
    if name in TILES_CHANGED_BY_FIXED_POINT_INVERSION:
        original_index, reconstruction_index = RECONSTRUCTION_TILES[name]
        redone_mse, stored_mse = (
            np.square(tiles[original_index] - tiles[reconstruction_index]).mean()
            for tiles in (actual_tiles, expected_tiles)
        )
        assert redone_mse < stored_mse
    assert find_sampler_colors(redone_path) == find_sampler_colors(stored_path)
    if name == "paths":
        redone_chroma, stored_chroma = map(measure_point_cloud_chroma, (redone_path, stored_path))
        assert np.corrcoef(redone_chroma, stored_chroma)[0, 1] > 0.97


def test_redo_reproduces_stored_arrays(stored_path, redo_figure):
    assert_matches_pins(dict(np.load(redo_figure("redone.npz"))), stored_path.with_suffix(".json"))


def test_heart_example_matches_stored_pixels_exactly():
    """The outline must not depend on the Python version's floating-point rounding."""
    model = dd.load("bundled:cartoon-64", "cpu", "float32")
    (trajectory,) = make_image_job(ShapeImage("heart"), model).run(model)
    expected = extract_tiles(FORMAT_1_FIGURES / "noising.png")[0][::4, ::4]
    assert np.array_equal(dd.to_image(trajectory.output), expected)


class NoiseOnlySampler:
    steps, spacing, clip = 2, "trailing", False

    def step(self, step_input, draw_noise, previous):
        return draw_noise()


@pytest.mark.parametrize(
    ("seed", "expected"),
    [
        (0, [-1.12584, -0.67343, 1.78303, 1.84394]),
        (21, [-0.23858, -0.17071, -0.29975, 0.30268]),
        (2**32 - 1, [-2.6643, -0.40052, 0.16849, 0.92384]),
    ],
)
def test_noise_streams_match_released_values(cartoon, seed, expected):
    x_T = dd.noise(cartoon, [seed])
    x_after_first_step, x_after_second_step = (
        step.x_next for step in dd.sample(cartoon, x_T, NoiseOnlySampler(), [seed])
    )
    trajectory = torch.stack([x_T, x_after_first_step, x_after_second_step])
    values = trajectory.flatten(1)[[0, 0, 1, 2], [0, -1, 0, -1]]
    assert values.tolist() == pytest.approx(expected, abs=1e-4)


def test_training_losses_and_weights_match_released_values(tmp_path):
    flags = (
        "--size 8 --widths 8,16 --groups 2 --batch 4 --steps 6 --seed 3 --flip "
        "--prediction epsilon --schedule cosine --rate 0.02 --device cpu"
    )
    run_command(
        "train",
        write_square_images(tmp_path / "images"),
        *flags.split(),
        "--out",
        tmp_path / "out",
    )
    losses = torch.load(tmp_path / "out/training-state.pt")["losses"].tolist()
    assert losses == pytest.approx([0.9549, 0.8893, 1.0603, 0.939, 1.0854, 1.0201], rel=2e-3)
    weight_names = ("conv_out.weight", "mid_block.resnets.0.conv2.weight")
    norms = [float(read_weights(tmp_path / "out")[name].norm()) for name in weight_names]
    assert norms == pytest.approx([0.051367, 0.117574], rel=5e-3)


def test_format_2_paths_figure_is_redone_without_score_arrows(tmp_path):
    run_command(
        "redo",
        FORMAT_1_FIGURES.with_name("figures-2") / "paths.png",
        "--out",
        tmp_path / "redone.png",
    )
    settings = Record.read(tmp_path / "redone.png").settings
    assert (settings["shape"], settings["score"], settings["guesses"]) == ("moons", False, False)
