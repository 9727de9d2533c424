"""Job queue caching for wrapped networks whose weights change between requests."""

import pytest
import torch

import ddim_demo as dd
from ddim_demo.jobs.inputs import NoiseJob
from ddim_demo.jobs.sampling import SampleJob
from ddim_demo.serving.job_queue import JobQueue
from tests.support.helpers import sample_final

SAMPLER = dd.DDIM(2)


class AffineNetwork(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(0.5))
        self.register_buffer("bias", torch.zeros(1, dtype=torch.bfloat16), persistent=False)

    def forward(self, x, t):
        return self.weight * x + self.bias


def wrap_network(network):
    return dd.wrap(network, dd.Schedule.linear(), (1, 4, 4))


def request_sample(job_queue, model):
    return job_queue.run_jobs(model, {"sample": SampleJob(NoiseJob(0), SAMPLER)})["sample"]


@pytest.mark.parametrize("tensor_name", ["weight", "bias"])
@pytest.mark.parametrize("is_module", [True, False], ids=["module", "function"])
def test_weight_update_invalidates_cached_result(is_module, tensor_name):
    network, job_queue = AffineNetwork(), JobQueue()
    model = wrap_network(network if is_module else network.forward)
    original = request_sample(job_queue, model)
    assert request_sample(job_queue, model).is_cached == is_module

    getattr(network, tensor_name).data.add_(0.25)  # `.data` bypasses the version counter.
    updated = request_sample(job_queue, model)
    assert torch.equal(updated.output, sample_final(model, dd.noise(model, [0]), SAMPLER))
    assert not torch.equal(updated.output, original.output)


def test_modules_with_equal_weights_have_different_identities():
    first, second = (wrap_network(AffineNetwork()) for _ in range(2))
    assert (
        first.resolve_identity().provenance.identity
        != second.resolve_identity().provenance.identity
    )
