"""Fake Hub and proxy servers on loopback."""

import hashlib
import json
import os
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import httpx


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_reply(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextmanager
def serve_on_loopback(handler, **attributes):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(
            attributes, url=f"http://127.0.0.1:{server.server_port}", requested_paths=[]
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class FakeHub(Handler):
    """Serves the server's `directory` as any repository. Weights wait until it is `released`."""

    def do_GET(self):
        path, directory = urlsplit(self.path).path, self.server.directory
        if "/tree/main" in path:
            files = [file for file in directory.rglob("*") if file.is_file()]
            names = [*(file.relative_to(directory).as_posix() for file in files), "modeling.py"]
            entries = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
            return self.send_reply(200, body=json.dumps(entries).encode())
        if "/gated/" in path:
            return self.send_reply(401, {"X-Error-Code": "GatedRepo"})
        name = path.partition("/resolve/")[2].partition("/")[2]
        if not name:
            return self.send_reply(404)
        content = (directory / name).read_bytes()
        digest = hashlib.sha1(content).hexdigest()
        self.send_reply(
            200, {"Content-Length": len(content), "ETag": digest, "X-Repo-Commit": "1" * 40}
        )
        if self.command == "GET":
            self.server.requested_paths.append(name)
            if name.endswith(".safetensors"):
                self.server.released.wait()
            self.wfile.write(content)
        return None

    do_HEAD = do_GET


class BrokenProxy(Handler):
    """Responds with 502, as a VPN client does for an unreachable address."""

    def do_GET(self):
        self.server.requested_paths.append(self.path)
        self.send_reply(502)

    do_HEAD = do_GET


class ReverseProxy(Handler):
    """Serves the server's `target` under /course/ddim, and nothing else. `is_cut` drops all."""

    def do_GET(self):
        if self.server.is_cut:
            return self.reset_connection()
        if not self.path.startswith("/course/ddim"):
            return self.send_reply(404)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = f"{self.server.target}/{self.path.removeprefix('/course/ddim').lstrip('/')}"
        headers = dict(self.headers) | {"X-Forwarded-Host": self.headers["Host"]}
        options = {"headers": headers, "content": body, "timeout": None, "trust_env": False}
        with (
            suppress(OSError, httpx.HTTPError),
            httpx.stream(self.command, url, **options) as reply,
        ):
            self.send_response(reply.status_code)
            for name, value in reply.headers.items():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            for chunk in reply.iter_raw():
                if self.server.is_cut:
                    return self.reset_connection()
                self.wfile.write(chunk)
        return None

    def reset_connection(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        os.close(self.connection.detach())

    do_POST = do_GET
