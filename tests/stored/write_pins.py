"""Write NAME.json beside each given figure: samples of its npz arrays, computed in float64.

Usage: PYTHONPATH=RELEASE python tests/stored/write_pins.py FIGURE.png...

RELEASE is a checkout of commit c07d887, whose internals this script patches.
"""

import json
import math
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from ddim_demo.jobs.job import Trajectory
from ddim_demo.jobs.starts import TensorJob
from ddim_demo.models.sources import CIFAR_MODEL
from tests.helpers import run

from ddim_demo.jobs import examples
from ddim_demo.models import loading

VALUE_COUNT = 24
HEART_OUTLINE = Path(__file__).parents[2] / "ddim_demo/images/heart_outline.py"


def patch_release_to_float64():
    def run_tensor_job(job, model, *inputs):
        output = job.tensor(model, *inputs)
        yield Trajectory(end=output.double() if output.is_floating_point() else output)

    def predict_eps(model, x, t, label=None):
        label = len(model.labels) if label is None else label
        output = model.network.double()(x.double(), *torch.tensor([[t], [label]]))
        return loading.as_eps(output, model.prediction, x, model.schedule.alpha_bar(t))

    def lerp(start, end, weight):
        return torch.lerp(start, end.to(start), torch.as_tensor(weight, dtype=start.dtype))

    cdist = torch.cdist  # Neither it nor lerp promotes a float32 argument.
    torch.Tensor.lerp = lerp
    torch.cdist = lambda a, b: cdist(a, b.to(a))
    TensorJob.run, loading.UNetModel.eps = run_tensor_job, predict_eps
    # The release computes these at run time, with a result that depends on the Python version.
    vertices = runpy.run_path(str(HEART_OUTLINE))["HEART_VERTICES"]
    examples._on_heart = lambda angle: vertices[round(angle * 60 / math.pi)]


def write_pins(figure_path):
    model_flags = ["--model", CIFAR_MODEL] if "cifar" in figure_path.name else []
    with tempfile.TemporaryDirectory() as directory:
        npz_path = Path(directory) / "arrays.npz"
        run("redo", figure_path, *model_flags, "--device", "cpu", "--out", npz_path)
        arrays = dict(np.load(npz_path))
    del arrays["record"]
    lines = []
    for name, array in arrays.items():
        indices = np.linspace(0, array.size - 1, min(VALUE_COUNT, array.size)).astype(int)
        values = [float(f"{value:.7g}") for value in array.ravel()[indices]]
        pin = json.dumps({"shape": array.shape, "values": values}, separators=(",", ":"))
        lines.append(f"{json.dumps(name)}:{pin}")
    figure_path.with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    patch_release_to_float64()
    for argument in sys.argv[1:]:
        write_pins(Path(argument))
