"""Requests to the judge's server. Deadlines are totals, so a server that trickles bytes is as late as a silent one."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

import httpx

from headway.config import agents
from headway.config.tables import Deadlines
from headway.rewards.judge import prompt
from headway.rewards.judge.prompt import Verdict, VerdictError
from headway.runtime import http
from headway.runtime.remote import DownError, Remote
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import OverdueError, now, pause, wait
from headway.types import Message
from headway.utils.text import scrub, shorten, summarize

_TRIES = 3  # of a request that a server which is up has failed, and of one that outages have interrupted
_FIRST_PROBE_SECONDS = 30.0
_LARGEST_ANSWER = 4 << 20


class _BusyError(Exception):
    def __init__(self, retry_after: str) -> None:
        super().__init__("kept answering 429")
        self.seconds = float(retry_after) if retry_after.isdecimal() else 0.0


class _RefusedError(VerdictError):
    """The server is up, and will not take this request."""


class Client:
    def __init__(self, settings: agents.Judge, deadlines: Deadlines, reporter: Reporter) -> None:
        self._settings, self._seconds = settings, deadlines.judge
        key = agents.secret(settings.key_env, "judge.key_env") if settings.key_env else None
        url = httpx.URL(settings.url)
        self._url = url.copy_with(path=f"{url.path.rstrip('/').removesuffix('/chat/completions')}/chat/completions")
        self._http = http.client(
            settings.url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=deadlines.judge + 1,
            limits=httpx.Limits(max_connections=settings.concurrency + 1),
        )
        self._takes_schema: bool | None = None  # unknown until the server has first answered
        self.remote = Remote("judge", f"at {agents.address(settings.url)}", self._probe, deadlines, reporter)
        self.tokens = Counter[str]()

    async def close(self) -> None:
        self.remote.close()
        await wait(self._http.aclose(), what="the end of its connections", whom="the judge", seconds=self._seconds)

    async def judge(self, messages: list[Message], count: int, answers: list[str]) -> list[Verdict]:
        """Return a verdict for each of `count` episodes, and leave what was said in `answers`. Raises VerdictError."""
        await self.remote.ready()
        deadline, failures, outages, delay = now() + self._seconds, 0, 0, 0.25
        while True:
            try:
                answers.append(await self._ask(messages, count, bool(self._takes_schema), deadline - now()))
                return prompt.read(answers[-1], count)
            except _BusyError as busy:
                error, delay = str(busy), max(delay, busy.seconds / 2)
            except VerdictError as bad:
                error, failures = str(bad), failures + (_TRIES if isinstance(bad, _RefusedError) else 1)
            except DownError as down:
                if await self.remote.recover() and (outages := outages + 1) <= _TRIES:
                    deadline = now() + self._seconds
                    continue
                error, failures = str(down), failures + 1
            if failures >= _TRIES or now() + (delay := 2 * delay) >= deadline:
                raise VerdictError(error)
            await pause(delay)

    async def _probe(self) -> None:
        """Ask for the start of a verdict. A server that refuses the schema is from then on asked without it."""
        messages: list[Message] = [{"role": "user", "content": "Answer in JSON."}]
        first = self._takes_schema is None
        seconds = min(self._seconds, _FIRST_PROBE_SECONDS) if first else self._seconds
        for schema in [True, False] if first else [bool(self._takes_schema)]:
            try:
                await self._ask(messages, 1, schema, seconds, max_completion_tokens=16)
            except _BusyError:
                pass
            except _RefusedError as refusal:
                problem = str(refusal)
                continue
            self._takes_schema = schema
            return
        raise DownError(problem)

    async def _ask(self, messages: list[Message], count: int, schema: bool, seconds: float, **more: Any) -> str:
        body = {"model": self._settings.model, "messages": messages} | more | self._settings.args
        body = ({"response_format": prompt.response_format(count)} if schema else {}) | body
        try:
            response, data = await wait(
                self._post(body), what="a verdict", whom=f"the {self.remote.name}", seconds=seconds
            )
        except (OverdueError, httpx.TimeoutException):
            raise DownError(f"gave no whole answer in {seconds:.1f} s") from None
        except httpx.HTTPError as error:
            raise DownError(f"could not be reached ({summarize(error)})") from None
        code, said = response.status_code, shorten(" ".join(scrub(data[:4000].decode(errors="replace")).split()), 300)
        if code == 429:
            raise _BusyError(response.headers.get("retry-after", ""))
        if code != 200:
            raise (_RefusedError if code in (400, 413, 422) else DownError)(f"answered {code} ({said})")
        try:
            answer = json.loads(data)
            content, usage = answer["choices"][0]["message"]["content"], answer.get("usage") or {}
            self.tokens.update({name: int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens")})
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise DownError(f"answered with something other than a chat completion ({said})") from None
        return str(content or "")

    async def _post(self, body: dict[str, Any]) -> tuple[httpx.Response, bytes]:
        data = bytearray()
        async with self._http.stream("POST", self._url, json=body) as response:
            async for piece in response.aiter_bytes():
                data += piece
                if len(data) > _LARGEST_ANSWER:
                    raise DownError(f"answered with over {_LARGEST_ANSWER >> 20} MB")
        return response, bytes(data)
