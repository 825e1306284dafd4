"""A Hugging Face hub with one model, whose commits are folders."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler
from pathlib import Path

NAME = "owner/model"


class Hub:
    def __init__(self):
        self.requests, self._folders = [], {}

    def push(self, folder):
        """It becomes `main`, and has a tag of its own name. Returns the commit."""
        commit = hashlib.sha1(folder.encode()).hexdigest()
        self._folders |= dict.fromkeys((commit, folder, "main"), (commit, Path(folder).resolve()))
        return commit

    def answer(self, path):
        """The status, the headers and the body."""
        self.requests.append(path)
        path = path.partition("?")[0]
        if NAME not in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        kind, revision, file = [*path.partition(NAME)[2].split("/", 3)[1:], "", "", ""][:3]
        if (revision or "main") not in self._folders:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, folder = self._folders[revision or "main"]
        headers = {"X-Repo-Commit": commit}
        if kind == "resolve" and (folder / file).is_file():
            body = (folder / file).read_bytes()
            return 200, headers | {"ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body
        if file:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        files = [
            {"type": "file", "path": p.name, "size": p.stat().st_size, "oid": commit}
            for p in folder.iterdir()
        ]
        return (
            200,
            {},
            json.dumps(files if kind == "tree" else {"id": NAME, "sha": commit}).encode(),
        )

    def handler(self):
        answer = self.answer

        class Handler(BaseHTTPRequestHandler):
            def do_HEAD(self):
                status, headers, body = answer(self.path)
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(body)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                return body

            def do_GET(self):
                self.wfile.write(self.do_HEAD())

            def log_message(self, *_):
                pass

        return Handler
