"""A teacher on the user's vLLM server, which is given whole sequences and asked for their `prompt_logprobs`."""

from __future__ import annotations

from typing import Any

import httpx
import numpy as np

from headway.config import agents
from headway.config.teacher import Teacher
from headway.controller.inputs import Inputs
from headway.errors import InputError, did_you_mean
from headway.events import Incident
from headway.runtime import http
from headway.runtime.remote import DownError, Remote
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import OverdueError, Slots, each, now, pause, wait
from headway.types import Floats, TrainingSample
from headway.utils.text import scrub, shorten, summarize

_TRIES = 4  # of one sequence
_COMPARED_TOKENS = 512  # spread evenly over the vocabulary; all added tokens are compared too


class ServerTeacher:
    """A TeacherBackend that waits out its server's outages."""

    def __init__(self, settings: Teacher, inputs: Inputs, reporter: Reporter, *, restarted: bool) -> None:
        assert settings.url
        self._settings = settings
        self._inputs = inputs
        self._reporter = reporter
        self._restarted = restarted
        self._deadlines = inputs.config.deadlines
        self._model = settings.model
        self._slots = Slots(settings.concurrency)  # shared by the groups that are graded at once
        self._answered_at: float | None = None
        key = agents.secret(settings.key_env, "teacher.key_env") if settings.key_env else None
        self._http = http.client(
            settings.url,
            base_url=settings.url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=None,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )
        self._remote = Remote("teacher", f"at {agents.address(settings.url)}", self._probe, self._deadlines, reporter)

    async def open(self) -> None:
        await self._remote.try_first(patiently=self._restarted)
        self._reporter.notice(f"The teacher is {self._model}, at {agents.address(str(self._settings.url))}")

    async def logprobs(self, sequences: list[TrainingSample], what: str) -> list[Floats]:
        async def one(sequence: TrainingSample) -> Floats:
            async with self._slots.held():
                return await self._with_retries(sequence, what)

        return await each(sequences, one, at_once=self._settings.concurrency)

    async def close(self) -> None:
        self._remote.close()
        await wait(
            self._http.aclose(), what="the end of its connections", whom="the teacher", seconds=self._deadlines.stall
        )

    async def _with_retries(self, sequence: TrainingSample, what: str) -> Floats:
        last_id = len(self._inputs.renderer.tokenizer) - 1  # the policy's embedding may be padded past it
        ids = np.minimum(np.concatenate([sequence.prompt_ids, sequence.ids]), last_id).tolist()
        for attempt in range(_TRIES):
            await self._remote.ready()
            try:
                return (await self._logprobs_of(ids, what))[-len(sequence.ids) :][sequence.loss_mask]
            except DownError as error:
                problem = error
            if not await self._remote.recover():
                await pause(2.0**attempt / 4)
        incident = Incident(
            kind="gave-up-teacher",
            summary=f"The {self._remote.name} is up, but for a sequence of {len(ids)} tokens it {problem}.",
            action=f"Gave up after {_TRIES} tries.",
            advice="Look at its log. If it ran out of memory, lower teacher.concurrency or its "
            "--gpu-memory-utilization. If it is only slow, raise deadlines.stall. The same command resumes.",
        )
        raise await self._reporter.giving_up(incident)

    async def _logprobs_of(self, ids: list[int], what: str) -> Floats:
        """Return the log-prob of each token after the first. Raises DownError or InputError."""
        body = {"model": self._model, "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
        answer = await self._call("POST", "/v1/completions", what, body)
        try:
            entries = zip(answer["choices"][0]["prompt_logprobs"][1:], ids[1:], strict=True)
            found = np.array([entry[str(token)]["logprob"] for entry, token in entries], np.float32)
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"The {self._remote.name} gives no `prompt_logprobs`, as vLLM does. Use a vLLM server."
            ) from None
        self._answered_at = now()
        return found

    async def _probe(self) -> None:
        """See that the server has the model, with the policy's vocabulary. It may come back with another."""
        self._answered_at = None
        listed = await self._call("GET", "/v1/models", "its models", slow=False)
        try:
            names = [str(model["id"]) for model in listed["data"]]
            self._model = self._model or names[0]
        except (LookupError, TypeError):
            raise DownError("did not list its models as vLLM does") from None
        if self._model not in names:
            raise InputError(
                f'The {self._remote.name} has no model "{self._model}".{did_you_mean(self._model, names)} '
                f"Set teacher.model to one of: {shorten(', '.join(names), 300)}."
            )
        await self._require_same_vocabulary()
        await self._logprobs_of(self._inputs.renderer.encode("A trial text."), "a first answer")

    async def _require_same_vocabulary(self) -> None:
        """The server does not give its vocabulary, so have it read a spread of the policy's ids."""
        renderer = self._inputs.renderer
        size = min(len(renderer.tokenizer), renderer.vocabulary)
        spread = np.linspace(0, size - 1, _COMPARED_TOKENS).astype(int).tolist()
        ids = sorted({*spread, *(number for number in renderer.tokenizer.added_tokens_decoder if number < size)})
        body = {"model": self._model, "tokens": ids}
        answer = await self._call("POST", "/detokenize", "its vocabulary", body, slow=False)
        if not isinstance(answer, dict) or answer.get("prompt") != renderer.tokenizer.decode(ids):
            raise InputError(
                f"The {self._remote.name} has another vocabulary than the policy, whose tokens it must read. "
                "Choose a teacher of the same family, or have it write replies for `sft`."
            )

    async def _call(self, method: str, path: str, what: str, body: object = None, *, slow: bool = True) -> Any:
        """Return the server's JSON. A `slow` request may have to wait for compiling, if none has been answered yet."""
        cold = slow and self._answered_at is None
        seconds = min(self._deadlines.startup, self._deadlines.outage) if cold else self._deadlines.stall
        try:
            response = await wait(
                self._http.request(method, path, json=body),
                what=what,
                whom=f"the {self._remote.name}",
                seconds=seconds,
                moved=lambda: self._answered_at or 0.0,  # it takes them in turn
            )
            if response.status_code == 200:
                return response.json()
        except OverdueError:
            raise DownError(f"gave no answer for {seconds:.1f} s when asked for {what}") from None
        except httpx.HTTPError as error:
            raise DownError(f"could not be reached ({scrub(summarize(error))})") from None
        except ValueError:
            raise DownError(f"answered {path} with something other than JSON") from None
        problem = f"answered {response.status_code} to {path} ({shorten(scrub(' '.join(response.text.split())), 400)})"
        if response.status_code in (400, 401, 403, 404):
            raise InputError(
                f"The {self._remote.name} {problem}. It must be a vLLM server with the policy's vocabulary and room "
                "for a whole episode (--max-model-len). If it wants a key, set teacher.key_env."
            )
        raise DownError(problem)
