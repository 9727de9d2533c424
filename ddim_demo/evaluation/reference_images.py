"""Reading of reference images in batches."""

from collections.abc import Callable, Iterator
from itertools import batched, islice
from pathlib import Path
from random import Random

import torch
from torch import Tensor

from ddim_demo.evaluation.batch_sampling import BATCH_SIZE
from ddim_demo.images.dataset import iter_images, list_files
from ddim_demo.models.checkpoint.paths import contains_checkpoint


class ReferenceFiles:
    """The files under `directory`, outside checkpoint directories, in a fixed random order.

    Args:
        directory: The data directory, which is searched recursively.
        image_shape: The (C, H, W) to which the images are center-cropped and resized.
        is_excluded: Returns whether to skip a file.
    """

    def __init__(
        self,
        directory: Path,
        image_shape: tuple[int, ...],
        is_excluded: Callable[[Path], bool] = lambda _: False,
    ) -> None:
        self._directory, self._image_shape, self._is_excluded = directory, image_shape, is_excluded
        paths = list_files(directory, contains_checkpoint)
        self._paths = Random(0).sample(paths, len(paths))

    @property
    def file_count(self) -> int:
        """An upper bound on the number of images, since a file may be excluded or unreadable."""
        return len(self._paths)

    def iter_batches(self, max_count: int | None = None) -> Iterator[Tensor]:
        """Yield up to `max_count` images in batches of shape (N, *image_shape), in [-1, 1].

        Raises:
            UserError: If no file is a readable image.
        """
        paths = (path for path in self._paths if not self._is_excluded(path))
        images = (image for _, image in iter_images(self._directory, paths, self._image_shape))
        return map(torch.cat, batched(islice(images, max_count), BATCH_SIZE))

    def read_images(self, max_count: int | None = None) -> Tensor:
        """Return the images of `iter_batches` as one tensor."""
        return torch.cat(list(self.iter_batches(max_count)))
