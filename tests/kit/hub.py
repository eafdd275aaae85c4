"""A stand-in for the Hugging Face hub on loopback: as much of its API as a push needs, with Git LFS for weights."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import ModelCard

TOKEN = "a-token-of-anns"  # not shaped like a real one, so that only knowing it can hide it
_PART = 20_000  # bytes; a larger file comes in parts


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)


class Hub:
    """`faults` maps a word in a path to an HTTP status, or to "hang". Only ann's repositories may be written."""

    def __init__(self):
        self.repositories, self.faults, self.requests, self.parts = {}, {}, [], {}
        self._stopped = threading.Event()
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, answer = hub._answer(self.path.partition("?")[0], self.headers.get("Authorization"), body)
                data = json.dumps(answer).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(data)))
                self.send_header("Content-Type", "application/json")
                self.send_header("ETag", hashlib.md5(body).hexdigest())
                self.end_headers()
                self.wfile.write(data)

            do_GET = do_POST = do_PUT = respond

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # a client that was killed
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def stop(self):
        self._stopped.set()
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, path, authorization, body):
        self.requests.append(path)
        fault = next((fault for word, fault in self.faults.items() if word in path), None)
        if fault == "hang":
            self._stopped.wait(240)
            return 500, {}
        if fault:
            return fault, {"error": f"cannot serve {authorization}".replace("Bearer ", "")}
        if path.startswith("/storage/"):
            _, _, oid, *part = path.split("/")
            if part:
                self.parts.setdefault(oid, {})[int(part[0])] = body
            return 200, {}
        if authorization != f"Bearer {TOKEN}":
            return 401, {"error": f"unknown token {authorization}".replace("Bearer ", "")}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path == "/api/validate-yaml":
            ModelCard(json.loads(body)["content"])
            return 200, {}
        if path.endswith("/info/lfs/objects/batch"):
            return 200, {"objects": [self._where_to_put(**each) for each in json.loads(body)["objects"]]}
        name, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?([^/]*).*", path).groups()
        if name not in self.repositories:
            return 404, {"error": "Repository not found"}
        return self._about(name, action, body)

    def _create(self, asked):
        name = f"{asked['organization']}/{asked['name']}"
        if asked["organization"] != "ann":
            return 403, {"error": "You don't have the rights to create a model under this namespace"}
        status = 409 if name in self.repositories else 200
        private = asked.get("visibility") == "private" or bool(asked.get("private"))
        self.repositories.setdefault(name, Repository(private))
        return status, {"url": f"{self.url}/{name}"}

    def _where_to_put(self, oid, size):
        place = f"{self.url}/storage/{oid}"
        parts = {str(number + 1): f"{place}/{number}" for number in range(-(-size // _PART))}
        upload = {"href": place, "header": {"chunk_size": str(_PART), **parts}}
        return {"oid": oid, "size": size, "actions": {"upload": upload if size > _PART else {"href": f"{place}/0"}}}

    def _about(self, name, action, body):
        repository = self.repositories[name]
        if action == "auth-check":
            return (200, {}) if name.startswith("ann/") else (403, {"error": "read only"})
        if action == "tree":
            return 200, [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in repository.files]
        if action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            return 200, {"files": [{"path": path, "uploadMode": x, "shouldIgnore": False} for path, x in modes.items()]}
        if action == "commit":
            for line in map(json.loads, body.splitlines()):
                self._apply(repository.files, line["key"], line["value"])
            return 200, {"commitUrl": f"{self.url}/{name}/commit/{'a' * 40}", "commitOid": "a" * 40}
        return 200, {"id": name, "private": repository.private}

    def _apply(self, files, kind, value):
        if kind == "file":
            files[value["path"]] = base64.b64decode(value["content"])
        elif kind == "lfsFile":
            files[value["path"]] = b"".join(part for _, part in sorted(self.parts[value["oid"]].items()))
        elif kind == "deletedFile":
            del files[value["path"]]
