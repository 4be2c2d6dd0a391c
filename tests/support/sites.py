"""Web servers on loopback, and what a package registry or a git host would serve from one."""

import io
import json
import subprocess
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Page(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append(f"{self.requestline}\n{self.headers}{body.decode('latin-1')}")
        page = self.server.pages.get(self.path.partition("?")[0])
        self.send_response(404 if page is None else 200)
        self.send_header("content-type", "text/html" if self.path.endswith("/") else "application/json")
        self.send_header("content-length", len(page or b""))
        self.end_headers()
        self.wfile.write(page or b"")

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    """Only 127.0.0.1 is the sandbox's own, so a Site at another address is reached through the proxy."""

    def __init__(self, address, tls=None):
        super().__init__((address, 0), Page)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.host = f"{address}:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.host}"
        self.pages, self.requests, self.connections = {"/": b"welcome"}, [], 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def verify_request(self, *_):
        self.connections += 1
        return True

    def add_wheel(self, name, files):
        """The index is here, and the wheel on the Site `files`."""
        data, info, file = io.BytesIO(), f"{name}-1.0.dist-info", f"/{name}-1.0-py3-none-any.whl"
        with zipfile.ZipFile(data, "w") as wheel:
            wheel.writestr(f"{name}.py", "ANSWER = 42\n")
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
        files.pages[file] = data.getvalue()
        self.pages[f"/simple/{name}/"] = f'<!DOCTYPE html><a href="{files.url}{file}">{file}</a>'.encode()

    def add_node_package(self, name):
        data, manifest = io.BytesIO(), {"name": name, "version": "1.0.0"}
        with tarfile.open(fileobj=data, mode="w:gz") as archive:
            for file, text in {
                "package.json": json.dumps(manifest),
                "index.js": "exports.answer = 42",
            }.items():
                entry = tarfile.TarInfo(f"package/{file}")
                entry.size = len(text)
                archive.addfile(entry, io.BytesIO(text.encode()))
        self.pages[f"/{name}.tgz"] = data.getvalue()
        versions = {"1.0.0": manifest | {"dist": {"tarball": f"{self.url}/{name}.tgz"}}}
        listing = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": versions}
        self.pages[f"/{name}"] = json.dumps(listing).encode()

    def add_repository(self, folder):
        """At /repo.git, with one commit, whose subject is `upstream`."""
        script = "git init -q && git -c user.name=a -c user.email=a@a.test commit -qm upstream --allow-empty"
        folder.mkdir()
        subprocess.run(f"{script} && git update-server-info", shell=True, cwd=folder, check=True)
        for path in filter(lambda path: path.is_file(), (folder / ".git").rglob("*")):
            self.pages[f"/repo.git/{path.relative_to(folder / '.git')}"] = path.read_bytes()


@pytest.fixture
def site(monkeypatch):
    for name in ("https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    made = []

    def make(address="127.0.0.2", tls=None):
        made.append(Site(address, tls))
        return made[-1]

    yield make
    for server in made:
        server.shutdown()
        server.server_close()
