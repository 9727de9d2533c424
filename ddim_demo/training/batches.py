"""Random training batches, sampled and augmented on the training device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ddim_demo.images.conversion import from_uint8
from ddim_demo.images.dataset import Dataset
from ddim_demo.training.settings import TrainingSettings

# Label dropout trains the unconditional prediction that classifier-free guidance requires.
LABEL_DROPOUT_PROBABILITY = 0.15
MAX_GPU_MEMORY_FRACTION = 0.25  # A larger dataset stays in host memory.


def get_uncropped_shape(shape: tuple[int, int, int], min_crop: float) -> tuple[int, int, int]:
    """Return the shape to store images at, so that the smallest crop is not upsampled."""
    channels, height, width = shape
    return channels, math.ceil(height / min_crop), math.ceil(width / min_crop)


def crop_randomly(images: Tensor, shape: tuple[int, int, int], min_crop: float) -> Tensor:
    """Crop each image at a random position and scale, and resample it to `shape`.

    Args:
        images: Batch (N, C, H, W) in [-1, 1].
        shape: Shape (C, H', W') of each output image.
        min_crop: Smallest fraction of the height and width that a crop keeps.
    """
    scale = images.new_empty(len(images), 1, 1).uniform_(min_crop, 1)
    offset = images.new_empty(len(images), 2, 1).uniform_(-1, 1) * (1 - scale)
    transform = torch.cat([scale * torch.eye(2, device=images.device), offset], dim=2)
    grid = F.affine_grid(transform, [len(images), *shape], align_corners=False)
    return F.grid_sample(images, grid, "bicubic", "border", align_corners=False).clamp(-1, 1)


class BatchSampler:
    """Samples training batches with the device's default random generator."""

    def __init__(
        self,
        dataset: Dataset,
        settings: TrainingSettings,
        shape: tuple[int, int, int],
        timestep_count: int,
        device: torch.device,
    ) -> None:
        self._settings, self._shape, self._device = settings, shape, device
        self._timestep_count, self._null_label = timestep_count, len(dataset.labels)
        is_too_large = device.type == "cuda" and (
            dataset.images.nbytes > MAX_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
        )
        self._images = dataset.images if is_too_large else dataset.images.to(device)
        self._labels = dataset.classes.to(device)
        self._is_partly_labeled = bool(dataset.labels) and self._null_label in dataset.classes

    def sample_batch(self, step: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return x_0 (N, *shape), t (N,), ε (N, *shape) and the class indices (N,).

        The order of the random draws determines the batches of a `--seed`, so add new draws last.
        """
        batch_size, device = self._settings.batch, self._device
        indices = torch.randint(len(self._images), (batch_size,), device=device)
        is_flipped = (
            torch.rand(batch_size, 1, 1, 1, device=device) < 0.5 if self._settings.flip else None
        )
        t, eps = self._sample_timesteps(step), torch.randn(batch_size, *self._shape, device=device)
        is_dropped = torch.rand(batch_size, device=device) < LABEL_DROPOUT_PROBABILITY
        labels = self._labels[indices].masked_fill(is_dropped, self._null_label)
        if self._is_partly_labeled:
            # Otherwise the unlabeled images would dominate the null class, and unconditional
            # samples would lack the labeled classes.
            null_indices = torch.randint(len(self._images), (batch_size,), device=device)
            indices = torch.where(labels == self._null_label, null_indices, indices)

        x_0 = from_uint8(self._images[indices.to(self._images.device)].to(device))
        if is_flipped is not None:
            x_0 = torch.where(is_flipped, x_0.flip(3), x_0)
        if self._settings.crop < 1:
            x_0 = crop_randomly(x_0, self._shape, self._settings.crop)
        return x_0, t, eps, labels

    def _sample_timesteps(self, step: int) -> Tensor:
        """Sample one timestep from each of `batch` equal intervals (stratified sampling)."""
        batch_size, T = self._settings.batch, self._timestep_count
        jitter = torch.randint(T, (batch_size,), device=self._device)
        t = (torch.arange(batch_size, device=self._device) * T + jitter) // batch_size
        if self._settings.low_levels:
            # Halve every other timestep, so that 3/4 of all timesteps are below T/2.
            t[step % 2 :: 2] //= 2
        return t
