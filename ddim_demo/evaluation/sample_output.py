"""The outputs of `ddim-demo sample`: a directory of PNGs, or an .npz that is packed from one.

Each PNG is written atomically, so the files that exist are all the state that a resumed run needs.
"""

import io
import zipfile
import zlib
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import ValidationError
from torch import Tensor

from ddim_demo.evaluation.sample_record import SampleRecord
from ddim_demo.utils.atomic_write import (
    TEMP_FILE_PREFIX,
    open_atomically,
    resolve_path,
    write_atomically,
)
from ddim_demo.utils.directory_lock import lock_directory
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr

# Hidden, so that a program that reads the directory as a dataset finds only images.
RECORD_FILE_NAME, LOCK_FILE_NAME = ".ddim-demo.json", ".ddim-demo.lock"
PACKED_FILE_NAME = f"{TEMP_FILE_PREFIX}packed.npz"
STAGING_SUFFIX = ".parts"


class PngOutput:
    """A directory with one PNG per seed.

    Args:
        directory: It must be missing, empty, or the output of a run with the same settings.
        record: The settings of this run.
    """

    can_extend = True  # Whether a later run may raise the sample count.

    def __init__(self, directory: Path, record: SampleRecord) -> None:
        if directory.exists() and not directory.is_dir():
            raise UserError(tr("{path} exists, and is not a directory.", path=directory))
        self.directory, self.record = directory, record

    def lock(self) -> AbstractContextManager[None]:
        """Return a context manager that excludes other runs from this output."""
        message = tr("Another run is writing to {path}.", path=self.directory)
        return lock_directory(self.directory / LOCK_FILE_NAME, message)

    def prepare(self) -> None:
        """Verify the existing content, delete a killed run's temporary files and store the record.

        Raises:
            UserError: If the directory has samples of other settings, or unrelated files.
        """
        record_path = self.directory / RECORD_FILE_NAME
        # Hidden files are no content, so a run that failed before its first image reserves nothing.
        if any(not path.name.startswith(".") for path in self.directory.iterdir()):
            if not record_path.exists():
                raise _make_foreign_output_error(self.directory)
            self._check_record(record_path.read_bytes(), self.directory)
        for path in self.directory.glob(f"{TEMP_FILE_PREFIX}*"):
            path.unlink()
        write_atomically(record_path, self.record.model_dump_json(indent=2).encode())

    def has_image(self, seed: int) -> bool:
        return self._get_image_path(seed).exists()

    def write_image(self, seed: int, pixels: Tensor) -> None:
        """Write the uint8 image `pixels`, of shape (C, H, W)."""
        image = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())
        image.save(buffer := io.BytesIO(), "PNG", compress_type=zlib.Z_RLE)
        write_atomically(self._get_image_path(seed), buffer.getvalue())

    def finish(self) -> None:
        """Complete the output, after every image has been written."""

    def _get_image_path(self, seed: int) -> Path:
        return self.directory / f"{seed:06d}.png"

    def _check_record(self, stored_json: str | bytes, path: Path) -> None:
        try:
            stored_record = SampleRecord.model_validate_json(stored_json)
        except ValidationError:
            raise _make_foreign_output_error(path) from None
        if difference := self.record.describe_difference(stored_record, self.can_extend):
            raise UserError(
                tr(
                    "{path} holds samples made with {difference}. Repeat its settings, or choose "
                    "another output.",
                    path=path,
                    difference=difference,
                )
            )


class NpzOutput(PngOutput):
    """An .npz with `arr_0`, uint8 (N, H, W, C). Until it is complete, PNGs are staged beside it."""

    can_extend = False

    def __init__(self, path: Path, record: SampleRecord) -> None:
        self._path = resolve_path(path)
        self._is_packed = False
        super().__init__(self._path.with_name(self._path.name + STAGING_SUFFIX), record)

    def prepare(self) -> None:
        self._is_packed = self._path.exists()
        if self._is_packed:
            self._check_record(self._read_packed_record(), self._path)
        super().prepare()

    def has_image(self, seed: int) -> bool:
        return self._is_packed or super().has_image(seed)

    def finish(self) -> None:
        """Pack the PNGs, one at a time, and then delete them."""
        if not self._is_packed:
            # A kill leaves the temporary file in the staging directory, where `prepare` deletes it.
            self._pack_images(self.directory / PACKED_FILE_NAME)
            (self.directory / PACKED_FILE_NAME).replace(self._path)
        for seed in self.record.seeds:
            self._get_image_path(seed).unlink(missing_ok=True)
        with suppress(OSError):  # Windows cannot delete the open lock file.
            for name in (RECORD_FILE_NAME, LOCK_FILE_NAME):
                (self.directory / name).unlink()
            self.directory.rmdir()

    def _pack_images(self, path: Path) -> None:
        channels, height, width = self.record.image_shape
        shape = self.record.count, height, width, channels
        with open_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
            with archive.open("arr_0.npy", "w", force_zip64=True) as member:
                header = {"descr": "|u1", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                for seed in self.record.seeds:
                    member.write(self._read_pixels(seed))
            with archive.open("record.npy", "w") as member:
                np.save(member, self.record.model_dump_json())

    def _read_pixels(self, seed: int) -> bytes:
        path = self._get_image_path(seed)
        try:
            with Image.open(path) as image:
                return image.tobytes()
        except OSError as error:
            raise UserError(
                tr("{path} is corrupt. Delete it, and run the same command again.", path=path)
            ) from error

    def _read_packed_record(self) -> str:
        try:
            with zipfile.ZipFile(self._path) as archive, archive.open("record.npy") as member:
                return str(np.load(member))
        except (IsADirectoryError, KeyError, ValueError, zipfile.BadZipFile):
            raise _make_foreign_output_error(self._path) from None


def create_output(path: Path, record: SampleRecord) -> PngOutput:
    """Return the output for `path`: an .npz if it has that suffix, and otherwise a directory."""
    return NpzOutput(path, record) if path.suffix.lower() == ".npz" else PngOutput(path, record)


def _make_foreign_output_error(path: Path) -> UserError:
    return UserError(
        tr(
            "{path} has content that this version of ddim-demo sample did not write. Choose "
            "another output.",
            path=path,
        )
    )
