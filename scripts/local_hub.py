"""Serves folders on loopback as the Hugging Face Hub serves repositories, for the real client."""

import hashlib
import json
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

REPOSITORY = r"(?P<repository>[\w-][\w.-]*/[\w-][\w.-]*)"


class LocalHub(ThreadingHTTPServer):
    """The repository `OWNER/NAME` is the folder `root/OWNER/NAME`."""

    def __init__(self, root: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.commit = root, "1" * 40
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[tuple[str, str]] = []  # each one's method and path
        self.earlier: dict[str, Path] = {}  # the root of each earlier commit
        self.refusals: dict[str, tuple[int, dict[str, str]]] = {}  # of a repository's files

    def move_on(self) -> None:
        """Keep the repositories as they are, and begin their next commit."""
        kept = self.root.with_name(f"{self.root.name}-{self.commit}")
        self.earlier[self.commit] = shutil.copytree(self.root, kept)
        self.commit = str(len(self.earlier) + 1) * 40

    def files_of(self, repository: str, commit: str) -> dict[str, Path]:
        folder = self.earlier.get(commit, self.root) / repository
        files = (path for path in sorted(folder.rglob("*")) if path.is_file())
        return {path.relative_to(folder).as_posix(): path for path in files}


@contextmanager
def serving(root: Path) -> Iterator[LocalHub]:
    with LocalHub(root) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: LocalHub

    def do_GET(self) -> None:
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        api = re.fullmatch(rf"/api/models/{REPOSITORY}(/(?P<what>revision|tree)/.*)?", path)
        request = api or re.fullmatch(rf"/{REPOSITORY}/resolve/[^/]+/(?P<file>.+)", path)
        self.commit = next((old for old in self.server.earlier if old in path), self.server.commit)
        files = self.server.files_of(request["repository"], self.commit) if request else {}
        if not request or not files:
            self._begin(404, {"X-Error-Code": "RepoNotFound"})
        elif api and api["what"] == "tree":
            self._send_json([_tree_entry(name, file) for name, file in files.items()])
        elif api:
            siblings = [{"rfilename": name} for name in files]
            self._send_json({"id": api["repository"], "sha": self.commit, "siblings": siblings})
        elif refusal := self.server.refusals.get(request["repository"]):
            self._begin(*refusal)
        elif request["file"] in files:
            self._send_file(files[request["file"]])
        else:
            self._begin(404, {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def _send_json(self, content: Any) -> None:
        body = json.dumps(content).encode()
        self._begin(200, {"Content-Type": "application/json"}, len(body))
        self.wfile.write(body)

    def _send_file(self, path: Path) -> None:
        self._begin(200, {"ETag": f'"{_etag(path)}"'}, path.stat().st_size)
        if self.command == "GET":
            with path.open("rb") as file:
                shutil.copyfileobj(file, self.wfile)

    def _begin(self, status: int, headers: dict[str, str], length: int = 0) -> None:
        self.send_response(status)
        shared = {"X-Repo-Commit": self.commit, "Content-Length": str(length)}
        for name, value in (shared | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass


def _etag(path: Path) -> str:
    """Hash only a file's start, size and time, as a real model's content would take minutes."""
    stat = path.stat()
    with path.open("rb") as file:
        described = f"{path.name} {stat.st_size} {stat.st_mtime_ns}".encode() + file.read(2**16)
    return hashlib.sha1(described).hexdigest()


def _tree_entry(name: str, path: Path) -> dict[str, Any]:
    return {"type": "file", "path": name, "size": path.stat().st_size, "oid": _etag(path)}
