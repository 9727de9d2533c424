"""FID and KID against torch-fidelity's own results. The Inception weights are random."""

import hashlib
import json
import sys
from pathlib import Path
from statistics import mean, stdev
from urllib.error import URLError

import pytest
import torch
import torch_fidelity
from torch_fidelity import feature_extractor_inceptionv3 as inception_module
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric

import ddim_demo as dd
from ddim_demo.evaluation import inception
from ddim_demo.evaluation.inception import FrechetInceptionDistance, KernelInceptionDistance
from ddim_demo.evaluation.metrics import estimate_with_jackknife
from tests.support.helpers import run_command
from tests.support.images import make_disc_images

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    """Random weights, scaled so that the features neither vanish nor overflow."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inception_module, "load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(torch.nn.Module, "load_state_dict", lambda *_: None)
        network = torch_fidelity.FeatureExtractorInceptionV3("random", ["2048"])
    generator = torch.Generator().manual_seed(0)
    for weight in network.parameters():
        if weight.ndim == 4:
            torch.nn.init.kaiming_normal_(weight, generator=generator)
    path = tmp_path_factory.mktemp("inception") / "weights.pth"
    torch.save(network.state_dict(), path)
    return path


@pytest.fixture(autouse=True)
def download_urls(monkeypatch):
    """Replace the download with a failing one, and return the URLs that were requested."""
    urls = []

    def fail_download(url, **_):
        urls.append(url)
        raise URLError("offline")

    monkeypatch.setattr(inception_module, "load_state_dict_from_url", fail_download)
    return urls


@pytest.fixture(scope="module")
def metrics(weights_path):
    return {
        "fid": FrechetInceptionDistance(CPU, weights_path),
        "kid": KernelInceptionDistance(CPU, weights_path),
    }


@pytest.mark.slow
def test_command_equals_library_on_files_of_sample_command(
    tiny_directory, weights_path, tmp_path, monkeypatch, download_urls
):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for index, image in enumerate(make_disc_images(8, 0, size=16)):
        dd.to_image(image).save(f"data/{index}.png")
    flags = ["--model", tiny_directory, "--precision=float32", "--steps=2"]
    run_command("sample", *flags, "--count=8", "--out=samples")
    expected = torch_fidelity.calculate_metrics(
        input1="samples",
        input2="data",
        fid=True,
        kid=True,
        kid_subset_size=8,
        feature_extractor_weights_path=str(weights_path),
        cuda=False,
        cache=False,
        save_cpu_ram=True,
        verbose=False,
    )
    flags += ["--data=data", "--samples=8", "--curves-of=ddim", "--long-steps=1", "--calls=1"]
    flags += ["--inception-weights", weights_path, "--json=curves.json", "--out=curves.csv"]
    digest = hashlib.sha256(weights_path.read_bytes()).hexdigest()[:8]
    for measure, key in (
        ("fid", torch_fidelity.KEY_METRIC_FID),
        ("kid", torch_fidelity.KEY_METRIC_KID_MEAN),
    ):
        output = run_command("quality", *flags, "--measure", measure)
        curves = json.loads(Path("curves.json").read_text())
        value, error = curves["curves"][0]["points"][0]["distance"]
        assert value == pytest.approx(expected[key], rel=1e-4) and abs(value) > 1e-2 and error > 0
        assert ("not comparable with papers" in output) == (measure == "fid")
        assert digest in output and "Compared with" not in output
    assert not download_urls


@pytest.mark.slow
def test_gray_image_has_features_of_its_rgb_form(metrics):
    gray = make_disc_images(1, 0, size=16)[:, :1]
    actual, expected = map(metrics["fid"].extract_features, (gray, gray.repeat(1, 3, 1, 1)))
    assert actual.shape == (1, 2048) and torch.allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "reference_count"), [(9, 100), (100, 9), (100, 100)])
def test_fid_error_equals_jackknife_of_library_fid(metrics, count, reference_count):
    features = torch.randn(count + reference_count, 24, generator=torch.manual_seed(0)).double()
    samples, reference = 1.3 * features[:count] + 0.2, features[count:]

    def compute_library_fid(subset):
        statistics = map(fid_features_to_statistics, (subset, reference))
        return fid_statistics_to_metric(*statistics, False)[torch_fidelity.KEY_METRIC_FID]

    actual = metrics["fid"].estimate_distance(
        samples, metrics["fid"].summarize_reference(reference)
    )
    assert actual == pytest.approx(estimate_with_jackknife(compute_library_fid, samples), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("measure", "count"), [("fid", 32), ("fid", 400), ("kid", 32), ("kid", 400)]
)
def test_standard_error_matches_std_of_repeated_draws(metrics, measure, count, monkeypatch):
    monkeypatch.setattr(inception, "KID_SUBSET_SIZE", 50)
    generator, metric = torch.Generator().manual_seed(0), metrics[measure]
    reference = metric.summarize_reference(torch.randn(400, 64, generator=generator))
    values, errors = zip(
        *(
            metric.estimate_distance(0.5 + torch.randn(count, 64, generator=generator), reference)
            for _ in range(40)
        ),
        strict=True,
    )
    assert 0.75 < mean(errors) / stdev(values) < 1.6


@pytest.mark.slow
def test_fid_and_kid_read_more_reference_images_than_default_subset(metrics):
    assert all(metric.get_max_reference_count(8) >= 202_599 for metric in metrics.values())


def test_weights_are_requested_only_for_fid_and_failure_names_flag(tiny, download_urls):
    options = {"steps": [1], "samples": 8, "calls": 1}
    dd.quality(tiny, {"DDIM": dd.DDIM}, **options)
    assert not download_urls
    with pytest.raises(ValueError, match=r"could not be downloaded .*offline.*--inception-weights"):
        dd.quality(tiny, {"DDIM": dd.DDIM}, measure="fid", **options)
    assert download_urls == [inception_module.URL_INCEPTION_V3]


def test_missing_library_names_extra(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_fidelity", None)
    with pytest.raises(ValueError, match=r"ddim-demo\[fid\]"):
        dd.quality(tiny, {"DDIM": dd.DDIM}, measure="kid")


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("content", ["text", "other_network", "code"])
def test_invalid_weights_file_is_rejected_without_running_it(tiny, tmp_path, content):
    path, marker_path = tmp_path / "weights.pth", tmp_path / "marker"
    if content == "text":
        path.write_text("<html>")
    else:
        objects = {"other_network": {}, "code": CreatesFileWhenUnpickled(marker_path)}
        torch.save(objects[content], path)
    with pytest.raises(ValueError, match="is not a state dict of torch-fidelity's Inception"):
        dd.quality(tiny, {"DDIM": dd.DDIM}, measure="fid", inception_weights=path)
    assert not marker_path.exists()
