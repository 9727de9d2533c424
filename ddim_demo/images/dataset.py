"""Loading of an image directory into memory."""

import hashlib
import logging
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ddim_demo.images.conversion import read_pixels, to_uint8
from ddim_demo.images.decoding import ImageDecodeError
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import join_sentences, join_with_commas, tr

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """Images with optional class labels.

    Attributes:
        images: A uint8 tensor of shape (N, C, H, W).
        labels: The sorted class names. Empty for an unconditional dataset.
        classes: Indices into `labels`, of shape (N,). `len(labels)` denotes no class.
        loss_weight_mask: Optional image in [-1, 1]. The loss weights its white pixels most.
    """

    images: Tensor
    labels: tuple[str, ...]
    classes: Tensor
    loss_weight_mask: Tensor | None = None

    def describe(self) -> str:
        """Return a sentence with the image count and, if there are classes, the count in each."""
        total = tr("Images: {count}.", count=len(self.images))
        if not self.labels:
            return total
        counts = self.classes.bincount(minlength=len(self.labels) + 1).tolist()
        named_counts = zip((*self.labels, tr("no class")), counts, strict=True)
        entries = [
            tr("{name} ({count})", name=name, count=count) for name, count in named_counts if count
        ]
        return join_sentences(total, tr("Classes: {classes}.", classes=join_with_commas(entries)))

    def compute_fingerprint(self) -> str:
        """Return the SHA-256 hex digest of the pixels and the class labels."""
        digest = hashlib.sha256(self.images.numpy().data)
        if self.labels:
            digest.update(repr((self.labels, self.classes.tolist())).encode())
        return digest.hexdigest()


def read_dataset(
    directory: Path,
    shape: tuple[int, ...],
    with_classes: bool,
    should_skip_directory: Callable[[Path], bool],
) -> Dataset:
    """Read the images in `directory` recursively. Files that fail to decode are logged and skipped.

    Args:
        directory: The root directory. Hidden files and directories are ignored.
        shape: The (C, H, W) to which images are center-cropped and resized.
        with_classes: Whether each top-level subdirectory is a class.
        should_skip_directory: Receives a resolved directory path, and returns True to exclude it.

    Raises:
        UserError: If `directory` is not a directory or has no readable image, or if `with_classes`
            is set and no image is in a subdirectory.
    """
    if directory.is_file():
        raise UserError(
            tr(
                "{path} is a file, not a directory of images. If it is an archive, extract it and "
                "give the extracted directory.",
                path=directory,
            )
        )
    if not directory.is_dir():
        raise UserError(tr("There is no directory {directory}.", directory=directory))
    images: list[Tensor] = []
    class_names = []
    for path, image in iter_images(directory, list_files(directory, should_skip_directory), shape):
        images.append(to_uint8(image))
        first_component, *remaining_components = path.relative_to(directory).parts
        has_class = with_classes and remaining_components
        # macOS may store file names in NFD, while typed text is in NFC.
        class_names.append(unicodedata.normalize("NFC", first_component) if has_class else "")
    labels = tuple(sorted(set(class_names) - {""}))
    if with_classes and not labels:
        raise UserError(
            tr(
                "--classes requires images in subdirectories, but {directory} has none.",
                directory=directory,
            )
        )
    index_by_name = {name: index for index, name in enumerate([*labels, ""])}
    class_indices = torch.tensor([index_by_name[name] for name in class_names])
    return Dataset(torch.cat(images), labels, class_indices)


def iter_images(
    directory: Path, paths: Iterable[Path], shape: tuple[int, ...]
) -> Iterator[tuple[Path, Tensor]]:
    """Yield each of `paths` with its (1, *shape) image. A file that fails to decode is logged.

    Raises:
        UserError: If no file is readable. The message names their `directory`.
    """
    has_image = False
    for path in paths:
        try:
            image = read_pixels(path, shape)
        except ImageDecodeError as error:
            log.warning("Skipped %s: %s", path, error)
            continue
        has_image = True
        yield path, image
    if not has_image:
        raise UserError(
            tr(
                "{directory} contains no readable image outside checkpoint directories.",
                directory=directory,
            )
        )


def list_files(directory: Path, should_skip_directory: Callable[[Path], bool]) -> list[Path]:
    """List the non-hidden files in `directory` recursively and sorted, following symlinks."""
    paths: list[Path] = []
    visited_directories: set[Path] = set()  # Guards against symlink cycles.
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True):
        resolved_parent = Path(parent).resolve()
        if resolved_parent in visited_directories or should_skip_directory(resolved_parent):
            subdirectories.clear()
            continue
        visited_directories.add(resolved_parent)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        paths += [Path(parent, name) for name in file_names if not name.startswith(".")]
    return sorted(paths)
