"""Upload storage: size limits, expiry, and quotas that protect other clients' uploads."""

import io
import weakref

import numpy as np
import pytest
from PIL import Image
from starlette.applications import Starlette
from starlette.testclient import TestClient

from ddim_demo.images.conversion import from_data_url, read_image_file
from ddim_demo.tabs import Invert
from ddim_demo.utils.errors import UserError
from ddim_demo.web import uploads
from ddim_demo.web.locale import LanguageResolver
from tests.support.helpers import wait_until

MEGABYTE = 1_000_000


def encode_png(seed=0):
    pixels = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class UploadServer:
    def __init__(self, model):
        self.store, self.model = uploads.UploadStore(LanguageResolver()), model
        self.app = Starlette(routes=[self.store.route])

    def upload_images(self, page_id, count=1, address="192.0.2.1", content=None, **query):
        """Return the upload ids. The app runs in-process, so `address` only labels the request."""
        with TestClient(self.app, client=(address, 1)) as client:
            options = {"params": {"page": page_id, **query}, "content": content or encode_png()}
            return [client.post("/upload", **options).json().get("upload_id") for _ in range(count)]

    def read_image(self, upload_id):
        values = self.store.resolve_uploads({"picture": upload_id}, Invert, self.model)
        return from_data_url(values["picture"].data_url, self.model.shape)

    def is_stored(self, upload_id):
        try:
            self.read_image(upload_id)
        except UserError:
            return False
        return True


@pytest.fixture
def server(tiny):
    return UploadServer(tiny)


@pytest.mark.slow
def test_client_over_quota_evicts_only_its_oldest_uploads(server):
    (other_id,) = server.upload_images("other")
    upload_ids = server.upload_images("busy", 205)
    assert server.is_stored(other_id)
    assert list(map(server.is_stored, upload_ids)) == [False] * 5 + [True] * 200


@pytest.mark.slow
def test_clients_sharing_an_address_keep_all_uploads(server, tiny):
    upload_ids = [
        server.upload_images(str(seed), 7, content=encode_png(seed)) for seed in range(30)
    ]
    for seed, student_ids in enumerate(upload_ids):
        expected = read_image_file(io.BytesIO(encode_png(seed)), "image", tiny.shape)
        assert all(server.read_image(upload_id).equal(expected) for upload_id in student_ids)


def test_full_store_evicts_from_address_with_most_bytes(tiny, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_TOTAL_BYTES", 10 * MEGABYTE)
    server = UploadServer(tiny)
    other_ids = server.upload_images("other", 3, address="192.0.2.2")
    upload_ids = [server.upload_images(f"page {index}")[0] for index in range(12)]
    assert all(map(server.is_stored, other_ids))
    assert list(map(server.is_stored, upload_ids)) == [False] * 5 + [True] * 7


def test_large_upload_is_charged_by_size(server, monkeypatch):
    monkeypatch.setattr(uploads, "CLIENT_QUOTA_BYTES", 5 * MEGABYTE)
    upload_ids = server.upload_images("page", 5)
    upload_ids += server.upload_images("page", content=encode_png().ljust(3 * MEGABYTE, b"\0"))
    assert list(map(server.is_stored, upload_ids)) == [False] * 3 + [True] * 3


def test_upload_is_deleted_once_replacement_is_accepted(server):
    (first_id,) = server.upload_images("page")
    assert server.upload_images("page", content=b"not an image", replaces=first_id) == [None]
    assert server.is_stored(first_id)
    (second_id,) = server.upload_images("page", replaces=first_id)
    assert (server.is_stored(first_id), server.is_stored(second_id)) == (False, True)
    database = server.store._blobs._database
    wait_until(lambda: database.execute("SELECT count(*) FROM blobs").fetchall() == [(1,)])


def test_oversized_upload_is_rejected(server):
    with TestClient(server.app) as client:
        response = client.post("/upload?name=big.png", content=bytes(50 * MEGABYTE + 1))
    assert response.json() == {"error": "big.png is larger than 50 MB."}


def test_upload_expires_on_idle_server(tiny, monkeypatch):
    monkeypatch.setattr(uploads, "UPLOAD_TTL_SECONDS", 2)
    server, content = UploadServer(tiny), encode_png()
    (upload_id,) = server.upload_images("page", content=content)
    upload_ref, blobs = weakref.ref(server.store._cache.get(upload_id)), server.store._blobs
    assert blobs.read_blob(upload_ref().blob_id) == content
    wait_until(lambda: not blobs._database.execute("SELECT id FROM blobs").fetchall())
    with pytest.raises(UserError, match="Upload it again"):
        server.read_image(upload_id)
    assert upload_ref() is None
