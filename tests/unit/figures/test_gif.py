"""Color accuracy of exported GIFs."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import ddim_demo as dd
from tests.support.helpers import find_tile_boxes, run_command


def list_displayed_frames(arrays, command):
    """Return, for each GIF frame, the (job name, trajectory index) of each panel."""
    if command == "compare":
        return [[("ddpm", index), ("ddim", index)] for index in range(len(arrays["ddim_t"]))]
    return [
        [(job_name, index)]
        for job_name in ("refined_up", "refined_down")
        for index in range(len(arrays[f"{job_name}_t"]))
    ]


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("compare", "--ddpm-steps 10 --ddim-steps 10"),
        ("compare", "--ddpm-steps 6 --ddim-steps 6 --seed 3 --show-eps"),
        ("invert", "--steps 5"),
    ],
)
@pytest.mark.slow
def test_quantization_preserves_x0_hat_colors_in_every_frame(tmp_path, command, flags):
    for name in ("a.gif", "a.npz"):
        run_command(command, *flags.split(), "--precision=float32", "--out", tmp_path / name)
    arrays = np.load(tmp_path / "a.npz")
    gif = Image.open(tmp_path / "a.gif")
    frames = [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    boxes = max(map(find_tile_boxes, frames), key=len)
    x0_hat_boxes = boxes[1 :: len(boxes) // 2] if command == "compare" else boxes[-1:]
    for frame, panels in zip(frames, list_displayed_frames(arrays, command), strict=True):
        if command == "invert" and frame is frames[-1]:
            x0_hat_boxes = boxes[-2:-1]  # The reconstruction equals x̂₀, and an error map follows.
        assert frame[0, 0].tolist() == [255, 255, 255]
        for (y, x, _), (job_name, index) in zip(x0_hat_boxes, panels, strict=True):
            expected = np.array(dd.to_image(torch.tensor(arrays[f"{job_name}_x0_hat"][index, 0])))
            error = frame[y : y + 256 : 4, x : x + 256 : 4].astype(float) - expected
            psnr = 10 * np.log10(255**2 / np.mean(error**2))
            assert psnr >= 35
            patch_color_bias = error.reshape(8, 8, 8, 8, 3).mean((1, 3))
            assert np.abs(patch_color_bias).max() < 4
