"""Dynamic batching, which merges concurrent calls into one batch to increase GPU utilization."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ddim_demo.models.device import synchronize_device


@dataclass(eq=False)
class _BatchRow:
    """The inputs for one image, and its output once a batch has computed it."""

    x: Tensor
    t: int
    label: int
    output: Tensor | None = None


class DynamicBatcher:
    """Run the inputs of several threads in batches of a fixed size.

    Every batch is padded to `batch_size`. Kernel selection depends on the batch size, so without
    padding a row's rounding would depend on the number of concurrent calls.

    Args:
        forward: Maps x (B, C, H, W), t (B,) and label (B,) to an output (B, C, H, W).
        batch_size: B.
    """

    def __init__(
        self, forward: Callable[[Tensor, Tensor, Tensor], Tensor], batch_size: int
    ) -> None:
        self._forward, self.batch_size = forward, batch_size
        self._pending_rows: list[_BatchRow] = []
        self._run_lock = threading.Lock()

    def __call__(self, x: Tensor, t: int, label: int) -> Tensor:
        """Enqueue the images of `x` (N, C, H, W), and block until their outputs are computed."""
        rows = [_BatchRow(image, t, label) for image in x]
        self._pending_rows.extend(rows)
        with self._run_lock:  # The previous lock holder may have computed these rows already.
            try:
                while rows[-1].output is None:
                    self._run_batch(self._pending_rows[: self.batch_size])
            except BaseException:
                # Unfinished rows would otherwise be part of every later batch.
                for row in rows:
                    if row.output is None:
                        self._pending_rows.remove(row)
                raise
        return torch.stack([row.output for row in rows if row.output is not None])

    def is_batch_invariant(self, x: Tensor) -> bool:
        """Return whether a row's output is bitwise independent of its index and of other rows.

        This runs `x[0]` at the first index with only padding, and then at the last index after
        `x[1:]` at another timestep.
        """
        first_row, last_row = _BatchRow(x[0], 0, 0), _BatchRow(x[0], 0, 0)
        self._run_batch([first_row])
        self._run_batch([*(_BatchRow(image, 1, 0) for image in x[1 : self.batch_size]), last_row])
        return torch.equal(first_row.output, last_row.output)  # type: ignore[arg-type]

    def _run_batch(self, rows: list[_BatchRow]) -> None:
        padded_rows = rows + rows[-1:] * (self.batch_size - len(rows))
        x = torch.stack([row.x for row in padded_rows])
        t, label = torch.tensor([(row.t, row.label) for row in padded_rows], device=x.device).T
        outputs = self._forward(x, t, label)
        synchronize_device(x.device)  # Other threads enqueue the next batch during this wait.
        for row, output in zip(rows, outputs, strict=False):
            row.output = output
        del self._pending_rows[: len(rows)]
