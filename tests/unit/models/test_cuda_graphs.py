"""Graph lifetime in the CUDA backend, with fake CUDA graphs on the CPU."""

import gc
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

import ddim_demo as dd
from ddim_demo.models.backends import cuda_graphs


@pytest.fixture
def graph_references(monkeypatch):
    """Fake CUDA graphs on the CPU, and return a list of weak references to those created."""
    references = []

    class FakeGraph:
        """Replays the captured network call by running it again."""

        def __init__(self):
            references.append(weakref.ref(self))

        def replay(self):
            self.output.copy_(self.network.forward(*self.inputs))

    @contextmanager
    def capture_graph(graph, **_):
        # The root module returns last, so its call is the one that remains recorded.
        def record_call(network, inputs, output):
            vars(graph).update(network=network, inputs=inputs, output=output)

        with torch.nn.modules.module.register_module_forward_hook(record_call):
            yield

    stream = SimpleNamespace(wait_stream=lambda _: None)
    fakes = {
        "CUDAGraph": FakeGraph,
        "graph": capture_graph,
        "device": nullcontext,
        "stream": nullcontext,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    return references


def assert_matches_eager_network(forward, model, batch_size):
    x = dd.noise(model, range(batch_size))
    expected = model.network(x, torch.tensor([7]))
    torch.testing.assert_close(forward(x, 7, 0), expected, atol=1e-4, rtol=0)


def test_cuda_graphs_are_destroyed_only_with_last_network(tiny, graph_references):
    first_network, second_network = cuda_graphs.capture_networks(tiny.network, [torch.float32] * 2)
    for batch_size in range(1, 41):
        assert_matches_eager_network(first_network, tiny, batch_size)
    assert_matches_eager_network(first_network.forward_concurrent, tiny, 20)
    del second_network
    gc.collect()
    assert len(graph_references) == 2 * len(cuda_graphs.BATCH_SIZES)
    assert all(reference() for reference in graph_references)
    del first_network
    gc.collect()
    assert not any(reference() for reference in graph_references)
