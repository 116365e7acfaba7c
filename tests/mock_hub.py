"""A hub on loopback that serves one folder as a repository."""

import hashlib
import http.server
import json
import re
import threading
from contextlib import contextmanager, suppress
from urllib.parse import unquote

import huggingface_hub

COMMIT = "1" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        hub.requests.append(self.path)
        path, status, body = unquote(self.path.partition("?")[0]), 200, b""
        headers = {"X-Repo-Commit": hub.commit, "ETag": hashlib.sha1(path.encode()).hexdigest()}
        paths = (file for file in hub.folder.rglob("*") if file.is_file())
        files = {file.relative_to(hub.folder).as_posix(): file for file in paths}
        if hub.failure:
            status, headers = hub.failure, {}
        elif "/tree/" in path and hub.lists:
            entries = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": "2" * 40}
                for name, file in files.items()
            ]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/") and hub.lists:
            body = json.dumps({"id": hub.name, "sha": hub.commit}).encode()
        elif (name := re.sub(".*/resolve/[^/]+/", "", path)) in files:
            body = files[name].read_bytes()
            asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if asked and hub.serves_ranges:
                status, body = 206, body[int(asked[1]) : int(asked[2]) + 1]
            if self.command == "GET" and not asked:
                hub.downloads.append(name)
        else:
            status = 404
            headers = {} if hub.is_mirror else headers | {"X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # The client may have had all that it wanted.
                self.wfile.write(body)

    def do_GET(self):
        self.do_HEAD()


@contextmanager
def serving_hub(name, folder, cache, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.name, server.folder, server.commit = name, folder, COMMIT
        # The paths of all requests, and the names of the files that were fetched whole.
        server.requests, server.downloads = [], []
        server.failure, server.is_mirror = None, False
        server.lists = server.serves_ranges = True
        endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
