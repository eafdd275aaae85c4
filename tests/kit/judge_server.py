"""A judge for injecting faults. While it behaves, it scores an episode by its share of the letter x."""

import contextlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def fair(episode):
    text = "".join(str(message["content"]) for message in episode)
    return text.count("x") / max(len(text), 1)


class Judge:
    def __init__(self):
        self.mode, self.script, self.requests, self.port = "", [], [], 0  # `script` has modes for the next requests
        self.busy = self.most_busy = 0
        self.provider = lambda body, headers: None  # one of kit.providers
        self.seconds = 0.02  # that an answer takes
        self.start()

    @property
    def settings(self):
        return {"url": f"http://127.0.0.1:{self.port}/v1", "model": "wise", "key_env": "PASS_PHRASE"}

    def start(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), type("Handler", (Handler,), {"judge": self}))
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        judge, body = self.judge, json.loads(self.rfile.read(int(self.headers["content-length"])))
        if instead := judge.provider(body, self.headers):
            return self.answer(instead[0], json.dumps(instead[1]))
        if self.headers["authorization"] != "Bearer open-sesame" and self.headers["api-key"] != "open-sesame":
            return self.answer(401, f"bad key {self.headers['authorization'].split()[-1]}")
        if body["model"] != "wise":
            return self.answer(404, "no such model")
        asked = body["messages"][-1]["content"]
        if isinstance(asked, list) and judge.mode.startswith("blind"):
            return self.answer(int(judge.mode.split()[1]), "image input is not supported")
        asked = asked if isinstance(asked, str) else "".join(part.get("text", "") for part in asked)
        shown = re.findall(r'^<episode id="(\d+)">\n(.*)$', asked, re.M)
        judge.requests += [body] * bool(shown)
        mode = judge.script.pop(0) if shown and judge.script else judge.mode
        if mode in ("silent", "trickling"):
            return self.dawdle(mode)
        if mode in ("429", "500") or (mode == "no schemas" and "response_format" in body):
            return self.answer(int(mode) if mode.isdigit() else 400, "no")
        judge.most_busy = max(judge.most_busy, judge.busy + 1)
        judge.busy += 1
        time.sleep(judge.seconds)
        judge.busy -= 1
        verdict = {
            n: {"explanation": "counted", "score": 15 if mode == "15" else fair(json.loads(text))}
            for n, text in shown[::-1]
        }
        content = "I like them all." if mode == "prose" else f"```json\n{json.dumps(verdict)}\n```"
        completion = {
            "choices": [{"message": {"content": content}}],
            "usage": {"prompt_tokens": 100, "completion_tokens": 7},
        }
        return self.answer(200, "<html>" if mode == "rubbish" else json.dumps(completion))

    def answer(self, code, text):
        self.send_response(code)
        self.end_headers()
        self.wfile.write(text.encode())

    def dawdle(self, mode):
        with contextlib.suppress(OSError):
            if mode == "trickling":
                self.answer(200, "")
            for _ in range(100):
                self.wfile.write(b" " * (mode == "trickling"))
                time.sleep(0.2)
