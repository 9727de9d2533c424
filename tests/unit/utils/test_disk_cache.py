"""Tests that a disk cache's key covers the source code that computes the entry."""

import json
import shutil
from pathlib import Path

import pytest

import ddim_demo as dd
from ddim_demo.utils.disk_cache import DiskCache, hash_sources
from tests.support.helpers import run_python, save_random_checkpoint

SAMPLING_PROGRAM = """
import json, sys
import ddim_demo as dd
from ddim_demo.evaluation.sample_cache import iter_sample_batches

model = dd.load(sys.argv[1], "cpu", "float32")
cache_hits = []
((images, _),) = iter_sample_batches(
    model, lambda: dd.DDIM(2), range(2), lambda _, hit: cache_hits.append(hit)
)
print(json.dumps({"sum": float(images.sum()), "cached": all(cache_hits)}))
"""


def test_pattern_that_matches_no_file_raises():
    with pytest.raises(FileNotFoundError, match=r"'moved/\*\.py' matches no file"):
        hash_sources("diffusion/*.py", "moved/*.py")


def test_many_small_writes_stay_near_capacity(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache = DiskCache("entries", megabytes=0.1)
    for index in range(333):
        cache.write(str(index), bytes(500))
    stored_bytes = sum(path.stat().st_size for path in (tmp_path / "ddim-demo/entries").iterdir())
    assert 95_000 < stored_bytes < 103_000


@pytest.mark.slow
def test_cached_samples_are_reused_until_source_code_changes(tmp_path, monkeypatch):
    package_directory = shutil.copytree(Path(dd.__file__).parent, tmp_path / "ddim_demo")
    save_random_checkpoint(tmp_path / "model", {"prediction_type": "v_prediction"})
    monkeypatch.chdir(tmp_path)  # `python -c` then imports the copy.

    def run_sampling():
        process = run_python(SAMPLING_PROGRAM, "model", XDG_CACHE_HOME=str(tmp_path / "cache"))
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    original = run_sampling()
    assert run_sampling() == {"sum": original["sum"], "cached": True}
    with (package_directory / "diffusion/parameterization.py").open(
        "a", encoding="utf-8"
    ) as source:
        source.write("\ndef to_eps(output, prediction, x_t, alpha_bar):\n    return x_t\n")
    changed = run_sampling()
    assert not changed["cached"] and changed["sum"] != original["sum"]
