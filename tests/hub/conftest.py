"""A mock of the Hub on loopback, and an empty cache, for this process's huggingface-hub."""

import hashlib
import json
import re
import threading
import time
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download, hf_api
from huggingface_hub.utils import _http

from jaxformers.hub import client

_FILE = re.compile(r"/(?P<name>.+?)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")
_API = re.compile(r"/api/models/(?P<name>.+?)(/(?P<kind>revision|tree)/(?P<revision>[^/]+)(/(?P<under>.+))?)?")


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.cache, self.url = cache, f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.requests = []
        self.mirror = False
        """Whether a missing file gets a bare 404."""
        self.fault = lambda method, path: None
        """Gives "drop", a status, or a status and headers, for a request that should go wrong."""

    def publish(self, name, files):
        """Add a commit to the main branch, and return it."""
        files = {f: c if isinstance(c, bytes) else json.dumps(c).encode() for f, c in files.items()}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits.setdefault(name, {})[commit] = files
        return commit

    def cached(self):
        """Every file of the cache that another library would read."""
        paths = [path for path in self.cache.glob("models--*/**/*") if path.is_file()]
        return {str(path): path.read_bytes() for path in paths if ".jaxformers-absent" not in path.parts}

    def go_offline(self):
        constants.HF_HUB_OFFLINE = True
        _new_session()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        fault = hub.fault(self.command, path)
        if fault == "hang up":
            return None
        if isinstance(fault, int | tuple):
            return self.answer(*(fault if isinstance(fault, tuple) else (fault,)))
        asked = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not asked or asked["name"] not in hub.commits:
            return self.answer(404) if hub.mirror else self.answer(401, {"X-Error-Code": "RepoNotFound"})
        commits = hub.commits[asked["name"]]
        commit = list(commits)[-1] if asked["revision"] in (None, "main") else asked["revision"]
        if commit not in commits:
            return self.missing("RevisionNotFound", {})
        files, headers = commits[commit], {"X-Repo-Commit": commit}
        if asked.re is _API:
            return self.describe(asked, commit, files)
        if asked["file"] not in files:
            return self.missing("EntryNotFound", headers)
        content = files[asked["file"]]
        return self.answer(200, headers | {"ETag": hashlib.sha1(content).hexdigest()}, content, drop=fault == "drop")

    do_HEAD = do_GET

    def describe(self, asked, commit, files):
        if asked["kind"] == "tree":
            listed = {file: content for file, content in files.items() if file.startswith(asked["under"] or "")}
            body = [{"type": "file", "path": f, "size": len(c), "oid": "0" * 40} for f, c in listed.items()]
        else:
            body = {"id": asked["name"], "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        self.answer(200, {}, json.dumps(body).encode())

    def missing(self, code, headers):
        self.answer(404, {} if self.server.mirror else headers | {"X-Error-Code": code})

    def answer(self, status, headers=None, content=b"", drop=False):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[: len(content) // 2] if drop else content)

    def log_message(self, *arguments):
        pass


def _new_session():
    """Before version 1, a session keeps the offline setting that it was made with."""
    if hasattr(_http, "reset_sessions"):
        _http.reset_sessions()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub(tmp_path / "cache")
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(server.cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(file_download, name, value, raising=False)  # Old versions keep copies there.
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    impatient = types.SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
    for module in (_http, file_download, client):
        monkeypatch.setattr(module, "time", impatient, raising=False)
    assert huggingface_hub.hf_hub_url("a/b", "c").startswith(server.url)
    _new_session()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    _new_session()
