"""A stand-in for the Hugging Face hub on loopback, which serves one folder as one repository."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0" * 20


@contextmanager
def serving(folder, repository):
    """Yields the endpoint, and the list of the files that have been downloaded."""
    downloaded = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked, _, rest = self.path.removeprefix("/").partition("/resolve/")
            self.name = rest.partition("/")[2]
            found = asked == repository and self.name in {path.name for path in folder.iterdir()}
            self.content = (folder / self.name).read_bytes() if found else b""
            self.send_response(200 if found else 404)
            if not found:
                self.send_header("X-Error-Code", "EntryNotFound" if asked == repository else "RepoNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha256(self.content).hexdigest()}"')
            self.send_header("Content-Length", str(len(self.content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            if self.content:
                downloaded.append(self.name)
            self.wfile.write(self.content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", downloaded
        finally:
            server.shutdown()
