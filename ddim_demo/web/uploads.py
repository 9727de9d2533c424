"""Visitors' pictures, from the moment they arrive until they expire.

They lie in a temporary file with no name, which the system removes however the server ends.
"""

import io
import secrets
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from ddim_demo.images.conversion import check_file_size, read_image_file
from ddim_demo.images.sources import EmbeddedImage
from ddim_demo.models.base import Model
from ddim_demo.tabs.base import Tab
from ddim_demo.utils.errors import UserError
from ddim_demo.utils.i18n import tr
from ddim_demo.utils.ttl_cache import ThreadSafeTTLCache
from ddim_demo.web.blob_file import BlobFile
from ddim_demo.web.errors import error_message
from ddim_demo.web.locale import LanguageResolver

UPLOAD = "upload:"
KEPT_SECONDS = 3600
KEPT_BYTES = 2_000_000_000
CLIENT_QUOTA_BYTES = 200_000_000  # Four files of the maximum size.
MIN_CHARGED_BYTES = 1_000_000  # Bounds the number of uploads, whose decoded images stay in memory.
USUAL_SHAPE = (3, 64, 64)


class Client(NamedTuple):
    address: str  # A whole classroom may share one.
    page_id: str  # Chosen by the client, so it cannot be the only bound on a client's share.


class Upload:
    def __init__(self, name: str, file: IO[bytes], client: Client, blobs: BlobFile) -> None:
        """Copy `file` into `blobs`, until this object is collected.

        Raises:
            UserError: If `file` is not a readable image.
        """
        self._name, self.client, self._blobs = name, client, blobs
        self._lock = threading.Lock()
        file.seek(0)
        content = file.read()
        self._settings: dict[tuple[int, ...], EmbeddedImage] = {
            USUAL_SHAPE: self._decode_image(content, USUAL_SHAPE)
        }
        self.charged_bytes = max(len(content), MIN_CHARGED_BYTES)
        self.blob_id = blobs.add_blob(content)
        weakref.finalize(self, blobs.delete_blob, self.blob_id).atexit = False

    def as_setting(self, shape: tuple[int, ...]) -> EmbeddedImage:
        """Not read again at each move of a slider: a phone's photo takes longer than the run."""
        with self._lock:
            if shape not in self._settings:
                content = self._blobs.read_blob(self.blob_id)
                self._settings[shape] = self._decode_image(content, shape)
            return self._settings[shape]

    def _decode_image(self, content: bytes, shape: tuple[int, ...]) -> EmbeddedImage:
        return EmbeddedImage.from_tensor(read_image_file(io.BytesIO(content), self._name, shape))


class Uploads:
    def __init__(self, resolve_language: LanguageResolver) -> None:
        self._language_of = resolve_language
        self._blobs, self._lock = BlobFile(), threading.Lock()
        self._kept: ThreadSafeTTLCache[Upload] = ThreadSafeTTLCache(
            KEPT_BYTES, KEPT_SECONDS, lambda upload: upload.charged_bytes
        )
        self.route = Route("/upload", self._receive, methods=["POST"])

    async def _receive(self, request: Request) -> JSONResponse:
        """Answers with the picture's unguessable name, or with why it cannot be used.

        The query gives the file's `name`, the `page` that sends it, and the upload it `replaces`.
        """
        query = request.query_params
        file_name = query.get("name", "")[-80:] or tr("The file")
        client = Client(request.client.host if request.client else "", query.get("page", "")[:80])
        try:
            with tempfile.TemporaryFile() as file:
                async for chunk in request.stream():
                    check_file_size(file_name, file.tell() + len(chunk))
                    file.write(chunk)
                upload = await run_in_threadpool(Upload, file_name, file, client, self._blobs)
            name = await run_in_threadpool(self._store_upload, upload, query.get("replaces"))
        except ClientDisconnect:
            return JSONResponse({})
        except Exception as error:
            return JSONResponse({"error": error_message(error, self._language_of(request))})
        return JSONResponse({"picture": name})

    def _store_upload(self, upload: Upload, replaced_name: str | None) -> str:
        name = UPLOAD + secrets.token_urlsafe()
        with self._lock:
            self._kept.remove(replaced_name)
            while evicted_name := self._select_eviction(upload):
                self._kept.remove(evicted_name)
            self._kept.put(name, upload)
        return name

    def _select_eviction(self, new_upload: Upload) -> str | None:
        """Return the name of an upload to evict for `new_upload`, or None if it fits.

        A client over its quota loses its own oldest upload. If the store is full, the largest
        client of the largest address does.
        """
        stored = self._kept.list_items()
        bytes_by_client, bytes_by_address = Counter[Client](), Counter[str]()
        for upload in (*(upload for _, upload in stored), new_upload):
            bytes_by_client[upload.client] += upload.charged_bytes
            bytes_by_address[upload.client.address] += upload.charged_bytes

        if bytes_by_client[new_upload.client] > CLIENT_QUOTA_BYTES:
            candidates = [item for item in stored if item[1].client == new_upload.client]
        elif bytes_by_client.total() > KEPT_BYTES:
            candidates = stored
        else:
            return None
        name, _ = max(  # The first of equal items, and therefore the oldest.
            candidates,
            key=lambda item: (
                bytes_by_address[item[1].client.address],
                bytes_by_client[item[1].client],
            ),
        )
        return str(name)

    def put_in(
        self, values: Mapping[str, Any], tab_class: type[Tab], model: Model
    ) -> dict[str, Any]:
        """The values, with each upload's name replaced by the picture as this model sees it."""
        values = dict(values)
        for setting in tab_class.list_image_settings():
            name = str(values.get(setting))
            if name.startswith(UPLOAD):
                upload = self._kept.get(name)
                if upload is None:
                    raise UserError(
                        tr("The uploaded picture is no longer on the server. Upload it again.")
                    )
                values[setting] = upload.as_setting(model.shape)
        return values
