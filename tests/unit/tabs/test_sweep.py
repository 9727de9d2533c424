"""The solver error that the Steps × η tab plots."""

import numpy as np
import torch

import ddim_demo as dd
from ddim_demo.models.base import Execution, Model, Provenance

DATA_STD = 0.3


class GaussianModel(Model):
    """The exact noise predictor for N(0, DATA_STD²), with its input rounded to `dtype`."""

    def __init__(self, dtype):
        self._dtype = dtype
        super().__init__(
            name="gaussian",
            schedule=dd.Schedule.linear(),
            shape=(1, 8, 8),
            device=torch.device("cpu"),
            provenance=Provenance("gaussian"),
            execution=Execution("auto", str(dtype).removeprefix("torch."), 0),
        )

    @property
    def in_float32(self):
        return GaussianModel(torch.float32)

    def predict_eps(self, x, t, label=None):
        alpha_bar = self.schedule.alpha_bar(t)
        variance = alpha_bar * DATA_STD**2 + 1 - alpha_bar
        return x.to(self._dtype).float() * (1 - alpha_bar) ** 0.5 / variance


def test_solver_error_of_bfloat16_model_is_free_of_rounding():
    actual, expected = (
        dd.figure("sweep", GaussianModel(dtype), progress=False).scene.arrays["dpm_solver_curve"][1]
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert actual == expected
    assert len(actual) == 5 and (np.diff(actual[1:]) < 0).all()
