"""As much of the Hub's protocol as uploads and downloads need, on loopback."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN, COMMIT = "a-stand-in-token", "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.private = {}, {}  # by repository


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.path.endswith("validate-yaml"):
            return self.answer({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer({"error": "Invalid token"}, 401)
        if self.path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization'] or 'me'}/{request['name']}"
            hub.files.setdefault(name, {})
            hub.private[name] = request.get("visibility") == "private" or bool(request.get("private"))
            return self.answer({"url": f"{hub.url}/{name}"})
        name, action = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)", self.path).groups()
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.answer(
                {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]}
            )
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                hub.files[name][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del hub.files[name][line["value"]["path"]]
        return self.answer({"commitUrl": f"{hub.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT})

    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        _, owner, repository, action, revision, file = [*path.split("/", 5), "", "", "", ""][:6]
        files = self.server.files.get(f"{owner}/{repository}")
        if repository == "gated":
            return self.answer({}, 403, {"X-Error-Code": "GatedRepo"})
        if files is None or (self.server.private[f"{owner}/{repository}"] and TOKEN not in str(self.headers)):
            return self.answer({}, 404, {"X-Error-Code": "RepoNotFound"})
        if revision not in ("", "main", COMMIT):
            return self.answer({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if action == "tree":
            listed = [name for name in files if name.startswith(file)]
            return self.answer(
                [
                    {"type": "file", "path": name, "size": len(files[name]), "oid": _id(files[name])}
                    for name in listed
                ]
            )
        if action != "resolve":
            return self.answer(
                {
                    "id": f"{owner}/{repository}",
                    "sha": COMMIT,
                    "siblings": [{"rfilename": name} for name in files],
                }
            )
        if file not in files:
            return self.answer({}, 404, {"X-Error-Code": "EntryNotFound"})
        return self.answer(files[file], headers={"ETag": _id(files[file])})

    do_HEAD = do_GET

    def answer(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _id(content):
    return hashlib.sha1(content).hexdigest()
