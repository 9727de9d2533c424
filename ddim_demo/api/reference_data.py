"""The directory of reference images that `data=` and `--data` name."""

import os
import unicodedata
import warnings
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from ddim_demo.evaluation.reference_images import ReferenceFiles
from ddim_demo.evaluation.results import DataSource
from ddim_demo.figures.record import PNG_KEY
from ddim_demo.images.dataset import list_files
from ddim_demo.images.decoding import open_image
from ddim_demo.images.sources import EmbeddedImage
from ddim_demo.models.base import Model
from ddim_demo.models.checkpoint.paths import contains_checkpoint
from ddim_demo.utils.atomic_write import InputFile, resolve_path
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.validation import (
    CONTROL_CHARACTERS,
    MAX_NAME_LENGTH,
    reraise_as_parameter_error,
)


def make_grid_settings(images: Tensor, source: DataSource) -> dict[str, Any]:
    """Return the settings with which a `QualityFigure` shows the reference images `images`."""
    return {"real": list(map(EmbeddedImage.from_tensor, images)), "real_source": source}


class ReferenceDirectory:
    """Reference images, with an optional subdirectory for each class. It is an `Input`.

    A figure that ddim-demo exported into the directory is not a reference image.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser()
        self._resolved_path = resolve_path(self._path)  # The working directory may change.
        self._name = _format_name(Path(os.path.normpath(self._path.absolute())).name)
        with reraise_as_parameter_error("data", self._path):
            if self._path.is_file():
                raise UserError(
                    tr(
                        "{path} is a file, not a directory of images. If it is an archive, extract "
                        "it and give the extracted directory.",
                        path=path,
                    )
                )
            if not self._path.is_dir():
                raise UserError(
                    tr(
                        "The directory {path} does not exist. Give a directory of images.",
                        path=path,
                    )
                )

    def list_files(self, model: Model) -> tuple[ReferenceFiles, DataSource]:
        """Return the reference files of `model`, and their description without a fingerprint.

        If a subdirectory is named `model.guidance.label`, only its files are listed.
        """
        class_directory = self._find_class_directory(model.guidance.label)
        files = ReferenceFiles(
            class_directory or self._resolved_path, model.image_shape, _is_exported_figure
        )
        class_name = _format_name(class_directory.name) if class_directory else None
        return files, DataSource(name=self._name, class_name=class_name)

    def includes(self, file: Path) -> bool:
        """Return whether `file` is an image of any class, whether or not it was sampled."""
        metadata = _read_metadata(file)
        if metadata is None or PNG_KEY in metadata:
            return False
        paths = list_files(self._resolved_path, contains_checkpoint)
        return any(InputFile(path).includes(file) for path in paths)

    def _find_class_directory(self, label: str | None) -> Path | None:
        if label is None:
            return None
        expected_name = unicodedata.normalize("NFC", label)  # macOS may store names in NFD.
        for path in self._resolved_path.iterdir():
            if unicodedata.normalize("NFC", path.name) == expected_name and path.is_dir():
                return path
        return None


def _read_metadata(file: Path) -> dict[Any, Any] | None:
    """Return the metadata in an image's header, or None if `file` is not an image."""
    try:
        with warnings.catch_warnings(action="ignore"), open_image(file) as image:
            return image.info
    except Image.DecompressionBombError:
        return {}
    except Exception:  # Pillow's decoders raise many exception types on a corrupt file.
        return None


def _is_exported_figure(file: Path) -> bool:
    return file.is_file() and PNG_KEY in (_read_metadata(file) or {})


def _format_name(file_name: str) -> str:
    """Return `file_name` as one short line that JSON can hold, even if it is not UTF-8."""
    return CONTROL_CHARACTERS.sub("?", file_name)[:MAX_NAME_LENGTH]
