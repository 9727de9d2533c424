"""`DynamicBatcher`, which merges concurrent network calls into fixed-size batches."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ddim_demo.models.backends.dynamic_batching import DynamicBatcher
from tests.support.helpers import wait_until


@settings(max_examples=10)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=8))
def test_batches_have_fixed_size_and_per_row_timesteps_and_labels(row_counts):
    batch_sizes = []

    def forward(x, t, label):
        batch_sizes.append(len(x))
        return x + 1000 * t[:, None] + 100 * label[:, None]

    batcher = DynamicBatcher(forward, 4)
    calls = [
        (torch.arange(row_count)[:, None], index, 9 - index)
        for index, row_count in enumerate(row_counts)
    ]
    with ThreadPoolExecutor(len(calls)) as executor:
        outputs = list(executor.map(batcher, *zip(*calls, strict=True)))
    for (x, t, label), output in zip(calls, outputs, strict=True):
        assert torch.equal(output, x + 1000 * t + 100 * label)
    assert set(batch_sizes) == {4}


def test_pending_calls_are_merged_into_next_batch():
    batch_timesteps, unblock_event = [], threading.Event()

    def forward(x, t, label):
        batch_timesteps.append(t.tolist())
        unblock_event.wait()
        return x

    batcher = DynamicBatcher(forward, 3)
    with ThreadPoolExecutor(4) as executor:
        for t in range(4):
            executor.submit(batcher, torch.zeros(1, 1), t, 0)
            wait_until(lambda t=t: batch_timesteps and len(batcher._pending_rows) == t + 1)
        unblock_event.set()
    assert batch_timesteps == [[0, 0, 0], [1, 2, 3]]


def test_failed_call_does_not_affect_later_batches():
    batcher = DynamicBatcher(lambda x, t, label: x[:, t], 2)
    with pytest.raises(IndexError):
        batcher(torch.ones(1, 3), 7, 0)
    assert batcher(torch.ones(1, 3), 0, 0).shape == (1, 2)


def test_dependence_between_rows_is_detected():
    x = torch.arange(4.0)[:, None]
    assert DynamicBatcher(lambda x, t, label: x + t[:, None], 4).is_batch_invariant(x)
    assert not DynamicBatcher(lambda x, t, label: x + 1e-6 * t.sum(), 4).is_batch_invariant(x)
