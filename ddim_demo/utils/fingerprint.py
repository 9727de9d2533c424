"""Fingerprints, which identify a model whose code is opaque.

Unlike a hash of its outputs, a fingerprint can be compared across devices and thread counts, whose
rounding differs.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

VALUES_PER_OUTPUT = 16
FLOAT32_TOLERANCE, HALF_PRECISION_TOLERANCE = 1e-3, 5e-2


@dataclass(frozen=True)
class Fingerprint:
    """A model's weights and outputs, in brief. The field names are stored keys.

    Attributes:
        dtype: The network's dtype.
        weights_digest: A digest of the parameters that are visible, which a plain function's are
            not.
        values: A few elements of each output for a fixed input.
    """

    dtype: str
    weights_digest: str
    values: tuple[float, ...]

    @classmethod
    def from_outputs(cls, dtype: str, weights_digest: str, outputs: Iterable[Tensor]) -> Self:
        values = []
        for output in outputs:
            indices = torch.arange(VALUES_PER_OUTPUT) * output.numel() // VALUES_PER_OUTPUT
            values += output.cpu().flatten()[indices].nan_to_num().tolist()
        return cls(dtype, weights_digest, tuple(values))

    def is_same_model(self, other: "Fingerprint | None") -> bool:
        """Return whether the two models differ only by rounding."""
        if other is None or len(self.values) != len(other.values):
            return False
        if self.dtype == other.dtype and self.weights_digest != other.weights_digest:
            return False
        is_float32 = {self.dtype, other.dtype} <= {"float32", "float64"}
        tolerance = FLOAT32_TOLERANCE if is_float32 else HALF_PRECISION_TOLERANCE
        return bool(np.allclose(self.values, other.values, tolerance, tolerance))


def hash_tensors(tensors: Iterable[Tensor], prefix: bytes = b"") -> str:
    """Return a 16-digit hex digest of `prefix` and the bytes of `tensors`."""
    digest = hashlib.sha256(prefix)
    for tensor in tensors:
        values = tensor.detach().to_dense().cpu().contiguous().flatten()
        digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
