"""A client with no browser, which uses Gradio's queue protocol as the page does."""

import json
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from gradio_client.utils import apply_diff

# A reverse proxy adds this header, so the server treats the client as remote.
REMOTE_HEADERS = {"X-Forwarded-For": "192.0.2.1"}


class PageClient:
    def __init__(self, url: str, headers: dict[str, str] | None = None) -> None:
        self._http = httpx.Client(base_url=url, headers=headers, timeout=300, trust_env=False)
        self._session = {"session_hash": uuid.uuid4().hex}
        events = self._http.get("/config").json()["dependencies"]
        self._events = {event["api_name"]: event["id"] for event in events}

    def stream_messages(self, tab: str, request: object) -> Iterator[dict[str, Any]]:
        """Yield a run's messages. Closing the generator is like closing the browser tab."""
        self._join_queue(tab, data=[request])
        message = None
        for event in self._stream_events():
            if event["msg"] == "process_generating":
                (diff,) = event["output"]["data"]
                message = diff if message is None else apply_diff(message, diff)
                yield dict(message)
            elif event["msg"] == "process_completed":
                return

    def upload(self, path: Path) -> str:
        """Upload an image, and return the setting value that refers to it."""
        response = self._http.post("/upload", params={"name": path.name}, content=path.read_bytes())
        return str(response.raise_for_status().json()["upload_id"])

    def run_tab(self, tab: str, model: object = "cartoon-64", **settings: object) -> dict[str, Any]:
        return [*self.stream_messages(tab, {"model": model, "settings": settings})][-1]

    def request_exports(self, tab: str, requests: list[object]) -> Iterator[dict[str, Any]]:
        """Submit all `requests`, then yield each response as it arrives."""
        for request in requests:
            self._join_queue(f"{tab}_export", data=[], event_data={"request": request})
        for event in self._stream_events():
            if event["msg"] == "process_completed":
                yield event["output"]["data"][0]

    def _join_queue(self, name: str, **body: object) -> None:
        body |= {"fn_index": self._events[name], **self._session}
        self._http.post("/gradio_api/queue/join", json=body).raise_for_status()

    def _stream_events(self) -> Iterator[dict[str, Any]]:
        with self._http.stream("GET", "/gradio_api/queue/data", params=self._session) as stream:
            for line in filter(None, stream.iter_lines()):
                yield json.loads(line.removeprefix("data:"))
