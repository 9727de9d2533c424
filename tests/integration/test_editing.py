"""Tests of image editing: SDEdit and inpainting, brush strokes, and the `edit` command."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import ddim_demo as dd
from ddim_demo.diffusion.metrics import mse
from ddim_demo.images.strokes import STROKE_LABELS, apply_strokes, parse_strokes
from ddim_demo.tabs import Edit
from ddim_demo.tabs.notation import CLASSIFIER_FREE_GUIDANCE
from ddim_demo.web.links import Link
from tests.support.helpers import edit_json, run_command, sample_final, save_random_checkpoint

LEFT_HALF_MASK = (torch.arange(8) < 4).expand(8, 8)
ALPHA_BARS = torch.tensor([dd.Schedule.linear().alpha_bar(t) for t in range(1000)])


def predict_constant_image_eps(x, t):
    """Return the optimal ε̂ for 8×8 images whose pixels all share one value from N(0, 0.5²)."""
    alpha_bar = ALPHA_BARS[t].view(-1, 1, 1, 1)
    x0_hat = 0.25 * alpha_bar.sqrt() * x.sum((2, 3), True) / (64 * 0.25 * alpha_bar + 1 - alpha_bar)
    return (x - alpha_bar.sqrt() * x0_hat) / (1 - alpha_bar).sqrt()


CONSTANT_IMAGE_MODEL = dd.wrap(predict_constant_image_eps, dd.Schedule.linear(), (1, 8, 8))


def test_resampling_makes_inpainted_region_match_known_region(monkeypatch):
    x_0 = torch.linspace(-0.8, 0.8, 32).view(-1, 1, 1, 1).expand(-1, 1, 8, 8)

    def compute_inpainting_error():
        # For constant images, the only correct output is x_0.
        return (dd.edit(CONSTANT_IMAGE_MODEL, x_0, LEFT_HALF_MASK) - x_0).abs().mean()

    error = compute_inpainting_error()
    monkeypatch.setattr("ddim_demo.diffusion.editing.RESAMPLE_COUNT", 0)
    assert error < 0.02 and error < compute_inpainting_error() / 1.5


def test_sdedit_timestep_determines_attenuation_of_guide():
    standard_normal_model = dd.wrap(
        lambda x, t: (1 - ALPHA_BARS[t[0]]).sqrt() * x, dd.Schedule.linear(), (1, 8, 8)
    )
    x_0, paint = torch.zeros(200, 1, 8, 8), torch.ones(1, 1, 8, 8)
    for t in (0, 200, 500):
        # For standard normal data, DDIM leaves x_t almost unchanged, so the mean stays √ᾱ_t.
        edited = dd.edit(standard_normal_model, x_0, LEFT_HALF_MASK, paint, level=t)
        assert float(edited[..., :4].mean()) == pytest.approx(ALPHA_BARS[t].item() ** 0.5, abs=0.08)


@given(st.integers(0, 2**32 - 1), st.booleans())
def test_edit_preserves_unmasked_pixels_and_ignores_masked_input(seed, has_paint):
    model = CONSTANT_IMAGE_MODEL
    x_0, paint, other_image = dd.noise(model, [seed, 1, 2]).tanh().split(1)
    mask, paint = other_image[0, 0] > 0, paint if has_paint else None
    edited = dd.edit(model, x_0, mask, paint, seed)
    assert torch.equal(edited[..., ~mask], x_0[..., ~mask])
    modified_x_0 = torch.where(mask, other_image, x_0)
    assert torch.equal(dd.edit(model, modified_x_0, mask, paint, seed), edited)
    assert not torch.equal(dd.edit(model, x_0, mask, paint, seed ^ 1), edited)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"mask": LEFT_HALF_MASK.float()}, r"dtype torch\.bool .* got torch\.float32"),
        ({"mask": None}, "got NoneType"),
        ({"mask": LEFT_HALF_MASK[:4]}, r"shape \(8, 8\)"),
        ({"paint": torch.zeros(1, 3, 8, 8)}, r"paint must be .* batch of shape \(N, 1, 8, 8\)"),
        ({"paint": torch.zeros(2, 1, 8, 8)}, r"len\(paint\) must be 1 or .* got 2"),
        ({"level": 5}, "level=5 requires paint"),
        ({"seed": 1.5}, "seed must be an integer"),
    ],
)
def test_edit_rejects_invalid_argument(kwargs, message):
    with pytest.raises(ValueError, match=message):
        dd.edit(CONSTANT_IMAGE_MODEL, torch.zeros(1, 1, 8, 8), **{"mask": LEFT_HALF_MASK} | kwargs)


def test_strokes_are_rasterized_with_position_width_and_order():
    strokes = parse_strokes("ff0000-20-0.50-100.50_redraw-50-25.50")
    image, paint_mask, inpaint_mask = apply_strokes(torch.zeros(1, 3, 40, 80), strokes)
    assert image[0, :, 20, 70].tolist() == [1, -1, -1] and not image[..., ~paint_mask].any()
    assert paint_mask[:, 70].nonzero()[[0, -1]].ravel().tolist() == pytest.approx([16, 23], abs=1)
    assert float(inpaint_mask.sum()) == pytest.approx(np.pi * 10**2, rel=0.2)
    assert inpaint_mask[20, 20] and not paint_mask[20, 20]


@pytest.mark.parametrize("text", ["hat", "000000-0-5.5", "000000-5", "000-5-5.5", "beard_" * 999])
def test_invalid_strokes_are_rejected(text):
    with pytest.raises(ValueError, match="stroke"):
        parse_strokes(text)


def test_stroke_limit_applies_to_expanded_presets():
    with pytest.raises(ValueError, match="Undo some"):
        parse_strokes("hair_" * 700)


@pytest.mark.slow
def test_edit_command_accepts_painted_copy_or_mask(tmp_path):
    image = Image.effect_mandelbrot((256, 256), (-2, -1, 1, 1), 30).convert("RGB")
    image.save(image_path := tmp_path / "image.png")
    ImageDraw.Draw(image).rectangle((16, 16, 47, 47), "red")
    image.save(painted_path := tmp_path / "painted.jpg", quality=70)
    mask = Image.new("1", (128, 128))
    mask.paste(1, (0, 96, 128, 128))
    mask.save(mask_path := tmp_path / "mask.png")

    def find_edited_box(*flags):
        """Run the command, and return the changed pixels' bounds [top, left, bottom, right]."""
        run_command("edit", "--picture", image_path, *flags, "--out", tmp_path / "figure.png")
        run_command("redo", tmp_path / "figure.png", "--out", tmp_path / "figure.npz")
        arrays = np.load(tmp_path / "figure.npz")
        coordinates = np.argwhere((arrays["edit_end"] != arrays["original_end"]).any((0, 1)))
        return [*coordinates.min(0), *coordinates.max(0)]

    assert find_edited_box("--painted", painted_path) == pytest.approx([0, 0, 16, 16], abs=1)
    assert find_edited_box("--mask", mask_path) == [48, 0, 63, 63]


@pytest.mark.parametrize(
    "mask", [LEFT_HALF_MASK, LEFT_HALF_MASK.float()[None], Image.fromarray(LEFT_HALF_MASK.numpy())]
)
def test_inpainting_figure_accepts_each_mask_type_and_ignores_sdedit_timestep(mask):
    model, x_0 = CONSTANT_IMAGE_MODEL, torch.zeros(1, 1, 8, 8)
    for t in (123, 456):
        results = dd.figure("edit", model, picture=x_0, mask=mask, level=t).results
        expected = dd.edit(model, results["original"].output, LEFT_HALF_MASK)
        assert torch.equal(results["edit"].output, expected)
        assert results["edit"].network_call_count == 51


@pytest.mark.slow
def test_guided_edit_changes_hair_color_from_same_x_T(faces):
    unguided = dd.figure("edit", faces, strokes="none").results
    assert torch.equal(unguided["edit"].output, unguided["original"].output)
    gray, red = (
        dd.figure("edit", dd.guided(faces, label), strokes="none").results
        for label in ("grey hair", "red hair")
    )
    assert torch.equal(red["original"].output, unguided["original"].output)
    assert torch.equal(red["x_T"].output, gray["x_T"].output)
    reconstruction = sample_final(faces, red["x_T"].output, dd.DDIM(20, spacing="quadratic"))
    assert mse(reconstruction, unguided["original"].output) < 1e-4
    gray_hair_rgb, red_hair_rgb = (
        results["relabelled"].output[0, :, 4:12, 24:40].mean((1, 2)) for results in (gray, red)
    )
    assert red_hair_rgb[0] - red_hair_rgb[2] > gray_hair_rgb[0] - gray_hair_rgb[2] + 0.5


@pytest.mark.parametrize(
    ("strokes", "expected_method"),
    [
        ("sunglasses", "SDEdit"),
        ("hair-mask", "Inpainting (RePaint)"),
        ("sunglasses_hair-mask", "SDEdit and inpainting (RePaint)"),
        ("none", "No edit"),
    ],
)
def test_edit_slide_names_method_that_ran(strokes, expected_method):
    model = dd.wrap(lambda x, t: 0.5 * x, dd.Schedule.linear(), (1, 32, 32))
    scene = dd.figure("edit", model, picture="shape:heart", strokes=strokes, level=321).scene
    heading = scene.static_rows[0][0].heading
    assert heading.title == expected_method and expected_method in scene.title
    has_sdedit = "SDEdit" in expected_method
    assert ("t₀ = 321" in heading.subtitle) == has_sdedit
    assert any("SDEdit" in equation.name for equation in scene.equations) == has_sdedit


@pytest.fixture(scope="module")
def conditional_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("conditional")
    save_random_checkpoint(directory, {"prediction_type": "v_prediction"}, num_class_embeds=3)
    edit_json(directory / "unet/config.json", _labels=["a", "b"])
    return dd.load(directory, "cpu", "float32")


@pytest.mark.parametrize(("scale", "has_guidance"), [(0, False), (1, False), (3, True)])
def test_edit_slide_names_guidance_only_if_it_ran(conditional_model, scale, has_guidance):
    model = dd.guided(conditional_model, "a", scale)
    figure = dd.figure("edit", model, picture="shape:heart")
    trajectory = figure.results["edit"]
    assert trajectory.network_call_count == (1 + has_guidance) * (len(trajectory.frames) - 1)
    assert ("classifier-free guidance" in figure.scene.title) == has_guidance
    assert (CLASSIFIER_FREE_GUIDANCE in figure.scene.equations) == has_guidance


def test_edit_commentary_recommends_mask_for_class_without_one(conditional_model):
    model = dd.guided(conditional_model, "a")
    for strokes, has_recommendation in (("none", True), ("hair-mask", False)):
        scene = dd.figure("edit", model, picture="shape:heart", strokes=strokes).scene
        assert (f"click {STROKE_LABELS['hair-mask']}" in scene.commentary) == has_recommendation


def test_stored_hair_preset_keeps_its_strokes():
    settings = Link({"v": "3", "tab": "edit", "strokes": "hair"}).parse_settings(Edit, 1000)
    expected = "redraw-36-0.12-100.12_redraw-26-8.30-8.100_redraw-26-92.30-92.100"
    assert parse_strokes(settings["strokes"]) == parse_strokes(expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [4, 10])  # The two examples with long, dark hair.
def test_hair_mask_with_class_replaces_all_hair_and_keeps_face(faces, seed):
    model = dd.guided(faces, "blond hair")
    results = dd.figure("edit", model, picture=f"sample:{seed}", strokes="hair-mask").results
    original, edited = (results[name].output[0] for name in ("original", "edit"))

    def count_dark_pixels(image):
        """Count the pixels whose 3×3 neighborhood is dark, which excludes outlines and eyes."""
        image = image.clone()
        image[:, 24:38, 16:48] = 1
        return int((torch.max_pool2d(image.mean(0, keepdim=True), 3, 1) < -0.4).sum())

    assert count_dark_pixels(original) > 300 and count_dark_pixels(edited) == 0
    eyes, mouth_and_chin = np.s_[:, 26:38, 18:46], np.s_[:, 38:54, 27:37]
    assert torch.equal(edited[eyes], original[eyes])
    assert torch.equal(edited[mouth_and_chin], original[mouth_and_chin])
