"""The real rewards with real user-code processes, driven from the test's own process. No model is loaded."""

import asyncio
import contextlib
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np

from headway.agents.chat import Chat
from headway.config import settings
from headway.controller import metrics
from headway.controller.user_code import UserCode
from headway.data.loader import seed_of
from headway.data.renderer import Renderer
from headway.model_ref import ModelRefs, locate
from headway.rewards.calls import TrainerState
from headway.runtime.launch.launcher import LocalSite
from headway.runtime.reporter import Reporter
from headway.types import Completion, Rollout, Task

PATIENCE = 120


def reply_of(ids):
    count = len(ids)
    sampled, logprobs = np.ones(count, np.bool_), np.zeros(count, np.float32)
    return Completion(ids=np.array(ids, np.int32), sampled=sampled, logprobs=logprobs, finish="eos")


class Notes(Reporter):
    """Keeps every warning and incident."""

    def __init__(self):
        super().__init__(None, lambda notice: self.said.append(notice.text))
        self.said, self.incidents = [], []

    async def incident(self, incident, **options):
        self.incidents.append(incident)
        await super().incident(incident, **options)

    @property
    def text(self):
        return "\n".join(self.said)


class Scoring:
    """Start it with `with`. Settings are as in a file in `folder`, which is also where modules are found."""

    def __init__(self, folder, row=None, **given):
        defaults = {"model": "m", "data": ["x"], "user_code": {"workers": 1}}
        with contextlib.chdir(folder):
            self.config = settings.load(None, defaults | given)
        self.notes, self._folder, self._row = Notes(), folder, row or {}
        self.user_code = UserCode(self.config, self.notes, LocalSite, "cpu", restarted=False)
        self._runner, self.step = asyncio.Runner(), 0

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.push(self)
            self.run(self.user_code.start([str(self._folder)], {}, None))
            self.user_code.rewards.check(SimpleNamespace(columns=["prompt", "n", *self._row], name="data.jsonl"))
            stack.pop_all()
        return self

    def __exit__(self, *_):
        self.run(self.user_code.close())
        self._runner.close()

    def run(self, work, seconds=PATIENCE):
        return self._runner.run(asyncio.wait_for(work, seconds))

    def task(self, n):
        return Task(row=n, prompt=f"Row {n}", prompt_ids=np.array([5], np.int32), columns={"n": n, **self._row})

    def score(self, *texts):
        """Score a step with a group for each list of texts. Return its groups, and keep what was logged."""
        sampled = [
            [Rollout(group=n, task=self.task(n), completion=reply_of([7] * len(text)), text=text) for text in group]
            for n, group in enumerate(texts)
        ]
        return self.score_rollouts(sampled)

    def score_rollouts(self, sampled):
        state = TrainerState(global_step=self.step, max_steps=99, epoch=0.0)
        self.run(self.user_code.code.warn_of_edits())
        groups, logged = self.run(self.user_code.rewards.score(sampled, state, None))
        self.logged = metrics.of_logged([logged])
        self.step += 1
        return groups

    def totals(self, *texts):
        return [score.total for group in self.score(*texts) for score in group.scores]

    def play(self, call, episodes, seconds=PATIENCE):
        """Play episodes in which the model makes this one tool call and then says "done". Return their attempts."""
        return self.converse([call, "done"], episodes, seconds)

    def converse(self, replies, episodes=1, seconds=PATIENCE, first_says=None):
        """Play episodes in which the model says these in turn, and then the last for ever. `read` keeps its contexts.

        The first episode may begin with another reply.
        """
        source = locate(self.config.model, "model")
        renderer = Renderer(self.config, ModelRefs(policy=source, tokenizer=source))
        chat, turns, self.read = Chat(renderer, self.config.episodes), Counter(), []

        async def sample(turn):
            self.read.append(renderer.decode([*turn.prompt_ids.tolist(), *turn.earlier]))
            reply = replies[min(turns[turn.episode], len(replies) - 1)]
            reply = first_says if first_says and turn.seed == seed_of(0, 1) else reply
            turns[turn.episode] += 1
            await asyncio.sleep(0.01)
            return reply_of([*renderer.encode(reply), 0])

        work = self.user_code.episodes.play(0, self.task(0), list(range(episodes)), chat, sample, lambda _: None)
        return self.run(work, seconds)


def results_of(rollouts):
    return [message["content"] for rollout in rollouts for message in rollout.messages if message["role"] == "tool"]


class Server:
    """Answers "1" to any GET. `mode` may be "silent", or an HTTP status. `script` has modes for the next requests."""

    def __init__(self):
        self.mode, self.script, self.requests, self.port = "200", [], 0, 0
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/"

    def start(self):
        self.mode = "200"
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), type("Handler", (_Handler,), {"owner": self}))
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def stop(self):
        self.mode = "stopped"
        self._server.shutdown()
        self._server.server_close()

    def fail_until_noticed(self, mode, notes):
        """Fail in this way until the run says that it is waiting for this server."""
        send = notes.send

        def hear(notice):
            send(notice)
            if "Waiting up to" in notice.text:
                self.start() if self.mode == "stopped" else setattr(self, "mode", "200")

        notes.send = hear
        self.stop() if mode == "stopped" else setattr(self, "mode", mode)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.owner.requests += 1
        mode = self.owner.script.pop(0) if self.owner.script else self.owner.mode
        if mode == "silent":
            time.sleep(20)
            return
        self.send_response(int(mode))
        self.end_headers()
        self.wfile.write(b"1")
