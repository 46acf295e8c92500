"""As much of the Hugging Face hub as its clients need, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

FILE = re.compile(r"/(?:datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.*)")
API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        url = urlsplit(self.path)
        if asked := API.fullmatch(url.path):
            name, kind, revision, inner = asked.groups()
        elif asked := FILE.fullmatch(url.path):
            (name, revision, inner), kind = asked.groups(), "file"
        else:
            return self.answer(404)
        if not (commits := self.server.commits.get(name)):
            return self.answer(404, error="RepoNotFound")
        commit = list(commits)[-1] if revision in (None, "main") else revision
        if commit not in commits:
            return self.answer(404, error="RevisionNotFound")
        folder = commits[commit]
        path = folder / unquote(inner or "")
        if not path.exists():
            return self.answer(404, error="EntryNotFound", commit=commit)
        if kind == "file":
            return self.answer(200, path.read_bytes(), commit=commit)
        if kind == "tree":
            is_deep = parse_qs(url.query.lower()).get("recursive") == ["true"]
            facts = [entry(x, folder) for x in sorted(path.glob("**/*" if is_deep else "*"))]
        elif kind == "paths-info":
            wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            facts = [entry(folder / x, folder) for x in wanted["paths"] if (folder / x).exists()]
        else:
            files = (str(x.relative_to(folder)) for x in folder.rglob("*") if x.is_file())
            facts = {"id": name, "sha": commit, "siblings": [{"rfilename": x} for x in files]}
        return self.answer(200, json.dumps(facts).encode())

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_POST(self):
        self.do_GET()

    def answer(self, status, content=b"", error=None, commit=None):
        self.send_response(status)
        for name, value in {"X-Error-Code": error, "X-Repo-Commit": commit}.items():
            if value:
                self.send_header(name, value)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def log_message(self, *arguments):
        pass


def entry(path, folder):
    kind = "file" if path.is_file() else "directory"
    name = str(path.relative_to(folder))
    return {"type": kind, "path": name, "size": path.stat().st_size, "oid": "0" * 40}


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {}
        # For the processes that are to use it.
        self.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_DATASETS_CACHE": str(home / "datasets"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_XET": "1",
        }

    def push(self, name, folder):
        """Returns the commit."""
        commit = hashlib.sha1(f"{name} {folder}".encode()).hexdigest()
        self.commits.setdefault(name, {})[commit] = folder
        return commit


@contextlib.contextmanager
def serving(home):
    with Hub(home) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
