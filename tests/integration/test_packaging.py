"""The built wheel, and the benchmarks' optional dependencies."""

import importlib
import pkgutil
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from PIL import Image

import benchmarks
from tests.support.helpers import run_python
from tests.support.paths import REPOSITORY_ROOT

BUILD_INPUTS = ("pyproject.toml", "requirements.txt", "README.md", "LICENSE")
FIGURE_PROGRAM = """
import ddim_demo as dd
model = dd.load(precision="float32")
dd.figure("compare", model, ddpm_steps=2, ddim_steps=2, lang="zh").save("figure.png")
print(*model.provenance.source_files, dd.__file__, sep="\\n")
"""


def list_package_files(root):
    paths = (root / "ddim_demo").rglob("*")
    return {path.relative_to(root) for path in paths if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.slow
def test_wheel_contains_every_package_file_and_runs_outside_checkout(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    for name in ("ddim_demo", "checkpoints"):
        shutil.copytree(
            REPOSITORY_ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in BUILD_INPUTS:
        shutil.copy(REPOSITORY_ROOT / name, source)
    pip_wheel = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-index"]
    subprocess.run([*pip_wheel, "--no-build-isolation", "-w", tmp_path, source], check=True)
    (wheel_path,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        wheel.extractall(installed)
    assert list_package_files(source) <= list_package_files(installed)

    output = subprocess.check_output(
        [sys.executable, "-c", FIGURE_PROGRAM], cwd=installed, text=True
    )
    assert all(path.startswith(str(installed)) for path in output.splitlines())
    with Image.open(installed / "figure.png") as figure:
        assert "ddim-demo" in figure.text


@pytest.mark.parametrize(("python_version", "is_installed"), [("3.12", True), ("3.15", False)])
def test_bench_extra_requires_onnxruntime_only_where_it_has_wheels(python_version, is_installed):
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    requirements = map(Requirement, project["optional-dependencies"]["bench"])
    (marker,) = (item.marker for item in requirements if item.name == "onnxruntime")
    assert marker.evaluate({"python_version": python_version}) == is_installed


@pytest.mark.slow
def test_benchmarks_omit_onnx_peer_without_onnxruntime():
    process = run_python(
        "import sys; sys.modules['onnxruntime'] = None\n"
        "from benchmarks import speed; print(*speed.peers.CPU_PEERS)"
    )
    assert process.stdout.split() == ["OpenVINO"], process.stderr


def test_every_benchmark_module_imports():
    names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__, "benchmarks.")]
    assert "benchmarks.speed" in names
    for name in names:
        assert importlib.import_module(name).__doc__
