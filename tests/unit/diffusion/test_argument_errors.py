"""Tests that invalid arguments raise before iteration starts, with the constraint and the value."""

import math

import pytest
import torch

import ddim_demo as dd


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, x: dd.sample(model, x, dd.DDIM(0)), r"^steps .* \[1, 1000\], got 0"),
        (lambda model, x: dd.sample(model, x, dd.DDPM(1001)), r"\[1, 1000\], got 1001"),
        (lambda model, x: dd.sample(model, x, dd.DDIM(2.5)), r"integer .* got 2\.5"),
        (
            lambda model, x: dd.sample(model, x, dd.DDIM(spacing="even")),
            "^spacing .* trailing, leading, quadratic",
        ),
        (lambda model, x: dd.DDIM(eta=1.5), r"^eta .* \[0, 1\], got 1\.5"),
        (lambda model, x: dd.DDIM(eta=math.nan), r"^eta .* \[0, 1\], got nan"),
        (lambda model, x: dd.DDPM(variance="learned"), "^variance .* small, large"),
        (lambda model, x: dd.noise(model, [None]), r"^seeds\[0\] .* \[0, 4294967295\], got None"),
        (lambda model, x: dd.noise(model, [0, -1]), r"^seeds\[1\] .* got -1"),
        (lambda model, x: dd.noise(model, [2**32 + 21]), r"seeds.* 4294967295\], got 4294967317"),
        (lambda model, x: dd.noise(model, 7), r"^seeds .* list.*\[7\], got 7"),
        (lambda model, x: dd.sample(model, x, dd.DDPM(), [1, 2]), r"seeds.* batch size 1, got 2"),
        (lambda model, x: dd.sample(model, x[0], dd.DDIM()), r"^x_T .* \(N, 3, 16, 16\)"),
        (lambda model, x: dd.sample(model, x * math.nan, dd.DDIM()), "^x_T .* finite"),
        (lambda model, x: dd.invert(model, x, refine=-1), "refine"),
        (lambda model, x: dd.invert(model, (x.clamp(-1, 1) + 1) * 127.5), "^x_0 .* from 0 to 255"),
        (lambda model, x: dd.final([]), "steps is empty"),
        (lambda model, x: dd.to_image(x[0] * math.nan), "NaN"),
        (lambda model, x: dd.to_image(x[0].to(torch.uint8)), "floating-point .* torch.uint8"),
        (lambda model, x: dd.to_image(torch.cat([x, x])), "one image at a time"),
        (lambda model, x: dd.to_image(x[0].permute(1, 2, 0)), r"got \(16, 16, 3\)"),
        (lambda model, x: model(x, 1000), r"\[0, 999\]"),
        (lambda model, x: model(x.to(torch.uint8), 5), "floating-point .* torch.uint8"),
        (lambda model, x: model(x.numpy(), 5), "tensor.* ndarray"),
        (
            lambda model, x: setattr(model, "schedule", dd.Schedule.cosine()),
            "schedule cannot be changed",
        ),
    ],
)
def test_invalid_argument_raises_eagerly(tiny, call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny, dd.noise(tiny, [0]))


@pytest.mark.parametrize(
    ("timesteps", "message"),
    [
        ([300, 600], "got 600 after 300"),
        ([5, 5], "strictly decreasing"),
        ([1000], r"^levels\[0\] .* \[0, 999\], got 1000"),
        ([2.5], "must be an integer"),
        ([], "non-empty list"),
        (10, "non-empty list"),
    ],
)
def test_invalid_timesteps_raise_eagerly(tiny, timesteps, message):
    with pytest.raises(ValueError, match=message):
        dd.sample(tiny, dd.noise(tiny, [0]), dd.DDIM(), levels=timesteps)
