"""A failed download names its real cause. The real client talks to a stand-in for the hub, on loopback."""

import hashlib
import json
import resource
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from huggingface_hub import close_session, constants
from huggingface_hub.utils import _http

from loftshard.base.errors import UserError
from loftshard.base.hub import why_download_failed
from loftshard.data.readers.hub import hub_revision
from loftshard.hf.hub import locate, weight_files

COMMIT = "0123abcd" * 5
FILES = {"config.json": b'{"model_type": "llama"}', "model.safetensors": bytes(2**20)}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        part, status, headers = self.server.fault
        if part in path and status is None:
            return  # the connection closes with no answer
        if part in path:
            body = b"{}"
        elif not path.startswith(("/api/models/", "/owner/")):
            status, headers, body = 404, {}, b"{}"
        elif "/resolve/" in path:
            status, body = 200, FILES[path.rpartition("/")[2]]
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        else:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in FILES.items()
            ]
            info = {"id": "owner/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            status, headers, body = 200, {}, json.dumps(tree if "/tree/" in path else info).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fault = ("nothing", None, {})
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": lambda _: None}))
        close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    close_session()


def download():
    return weight_files(locate("owner/model"))


@pytest.mark.parametrize(
    ("part", "status", "code", "cause"),
    [
        ("/", 401, "RepoNotFound", "was not found on the Hugging Face hub"),
        ("/", 404, "RevisionNotFound", "no such revision"),
        ("/resolve/", 403, "GatedRepo", "is gated. Accept its terms at .*/owner/model"),
        ("safetensors", 401, "GatedRepo", "is gated"),
        ("safetensors", 403, "", r"refused access \(HTTP 403"),
        ("/", 429, "", "rate limit"),
        ("safetensors", 503, "", "a fault of its own"),
        ("/", None, "", "the connection to .* failed .* Check the network"),
        ("safetensors", None, "", "the connection to .* failed .* Check the network"),
    ],
)
def test_the_hubs_answer_is_explained_and_a_second_try_succeeds(hub, part, status, code, cause):
    hub.fault = (part, status, {"X-Error-Code": code})
    with pytest.raises(UserError, match=f"owner/model .*{cause}"):
        download()
    if part == "/":
        with pytest.raises(UserError, match=cause):
            hub_revision("owner/data")
    hub.fault = ("nothing", None, {})
    assert download()[0].read_bytes() == FILES["model.safetensors"]


def test_offline_the_cache_serves_what_it_has_and_the_setting_is_named(hub, monkeypatch):
    (weights,) = download()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert download() == [weights]
    weights.unlink()
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        download()


def test_a_write_that_fails_names_the_cache_and_not_the_network(hub, tmp_path):
    location, limits = locate("owner/model"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
    try:
        with pytest.raises(UserError, match=f"the cache {tmp_path}/cache cannot be written"):
            weight_files(location)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    from_xet = RuntimeError("Data processing error: IO Error: No space left on device (os error 28)")
    assert "(No space left on device). Set HF_HUB_CACHE" in why_download_failed(from_xet, "owner/model")
