"""Requests to the judge's server. Deadlines are totals, so a server that trickles bytes is as late as a silent one."""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from typing import Any

import httpx
from PIL import Image

from headway import content
from headway.config import agents
from headway.config.tables import Deadlines
from headway.errors import InputError
from headway.picture import Picture, png_of
from headway.rewards.judge import prompt
from headway.rewards.judge.prompt import Verdict, VerdictError
from headway.runtime import http
from headway.runtime.remote import DownError, Remote
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import OverdueError, now, offload, pause, wait
from headway.types import Message
from headway.utils.text import scrub, shorten, summarize

_TRIES = 3  # of a request that a server which is up has failed, and of one that outages have interrupted
_FIRST_PROBE_SECONDS = 30.0
_LARGEST_ANSWER = 4 << 20


class _BusyError(Exception):
    """The server is rate-limiting us. `seconds` is how long it asked us to wait, or 0."""

    def __init__(self, retry_after: str) -> None:
        super().__init__("kept answering 429")
        self.seconds = float(retry_after) if retry_after.isdecimal() else 0.0


class _RefusedError(VerdictError):
    """The server is up, and will not take this request."""


class _StatusError(DownError):
    """The server answered with the status of an error."""


def _for_openai(messages: list[Message]) -> list[Message]:
    return [message | {"content": content.as_openai(message["content"])} for message in messages]


class Client:
    """Asks an OpenAI-compatible server for verdicts. It retries with backoff, and waits out the server's outages."""

    def __init__(self, settings: agents.Judge, deadlines: Deadlines, reporter: Reporter) -> None:
        self._settings = settings
        self._seconds = deadlines.judge
        self._stall = deadlines.stall
        self._takes_pictures = False  # until it has answered a request that had some
        key = agents.secret(settings.key_env, "judge.key_env") if settings.key_env else None
        url = httpx.URL(settings.url)
        base_path = url.path.rstrip("/").removesuffix("/chat/completions")
        self._url = url.copy_with(path=f"{base_path}/chat/completions")
        self._http = http.client(
            settings.url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=deadlines.judge + 1,
            limits=httpx.Limits(max_connections=settings.concurrency + 1),
        )
        self._takes_schema: bool | None = None  # unknown until the server has first answered
        self.remote = Remote("judge", f"at {agents.address(settings.url)}", self._probe, deadlines, reporter)

    async def close(self) -> None:
        self.remote.close()
        await wait(self._http.aclose(), what="the end of its connections", whom="the judge", seconds=self._seconds)

    async def judge(
        self, messages: list[Message], count: int, answers: list[str], tokens: Counter[str]
    ) -> list[Verdict]:
        """Return a verdict for each of `count` episodes. Raises VerdictError.

        The text of each of the judge's answers, usable or not, is appended to `answers`, and its usage added to
        `tokens`. Raises InputError if the messages have pictures and the judge takes none.
        """
        if not content.pictures_in(messages):
            return await self._judge(messages, count, answers, tokens)
        encoded = await offload(
            lambda: _for_openai(messages), what="the judge's pictures", whom="Pillow", seconds=self._stall
        )
        try:
            return await self._judge(encoded, count, answers, tokens)
        except VerdictError:
            if not (answers or self._takes_pictures):
                await self._require_sight()
            raise
        finally:
            self._takes_pictures |= bool(answers)

    async def _require_sight(self) -> None:
        """Raise InputError if the server refuses a request with a small picture, and answers it without."""
        picture = Picture.of(png_of(Image.new("RGB", (64, 64), "gray")))
        with_picture = [{"role": "user", "content": content.of([picture, "Answer in JSON."])}]
        try:
            await self._ask(_for_openai(with_picture), 1, False, self._seconds, max_completion_tokens=16)
            self._takes_pictures = True
        except _BusyError:
            return
        except (_RefusedError, _StatusError) as refusal:  # llama.cpp refuses with a 500
            with contextlib.suppress(DownError):
                await self._probe()
                raise InputError(
                    f"The {self.remote.name} takes no pictures: it {refusal}. "
                    "Use a judge that does, or set judge.images = false to send it only the text."
                ) from None
        except DownError:
            return

    async def _judge(
        self, messages: list[Message], count: int, answers: list[str], tokens: Counter[str]
    ) -> list[Verdict]:
        await self.remote.ready()
        deadline = now() + self._seconds
        failures = 0
        outages = 0
        delay = 0.25
        while True:
            try:
                answers.append(await self._ask(messages, count, bool(self._takes_schema), deadline - now(), tokens))
                return prompt.read(answers[-1], count)
            except _BusyError as busy:
                error = str(busy)
                delay = max(delay, busy.seconds / 2)  # it is doubled below
            except _RefusedError as refusal:
                error = str(refusal)
                failures += _TRIES  # asking again would not help
            except VerdictError as bad:
                error = str(bad)
                failures += 1
            except DownError as down:
                was_down = await self.remote.recover()
                if was_down:
                    outages += 1
                    if outages <= _TRIES:
                        deadline = now() + self._seconds
                        continue
                error = str(down)
                failures += 1
            delay *= 2
            if failures >= _TRIES or now() + delay >= deadline:
                raise VerdictError(error)
            await pause(delay)

    async def _probe(self) -> None:
        """Ask for the start of a verdict. A server that refuses the schema is from then on asked without it."""
        messages: list[Message] = [{"role": "user", "content": "Answer in JSON."}]
        if self._takes_schema is None:
            seconds = min(self._seconds, _FIRST_PROBE_SECONDS)
            schema_choices = [True, False]
        else:
            seconds = self._seconds
            schema_choices = [self._takes_schema]
        for schema in schema_choices:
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

    async def _ask(
        self,
        messages: list[Message],
        count: int,
        schema: bool,
        seconds: float,
        tokens: Counter[str] | None = None,
        **more: Any,
    ) -> str:
        """Make one request, and return the text of the answer. Raises _BusyError, _RefusedError or DownError."""
        body = {"model": self._settings.model, "messages": messages} | more | self._settings.args
        if schema:
            body = {"response_format": prompt.response_format(count)} | body
        try:
            response, data = await wait(
                self._post(body), what="a verdict", whom=f"the {self.remote.name}", seconds=seconds
            )
        except (OverdueError, httpx.TimeoutException):
            raise DownError(f"gave no whole answer in {seconds:.1f} s") from None
        except httpx.HTTPError as error:
            raise DownError(f"could not be reached ({summarize(error)})") from None
        return self._read_response(response, data, Counter() if tokens is None else tokens)

    def _read_response(self, response: httpx.Response, data: bytes, tokens: Counter[str]) -> str:
        """Return the text of a chat completion, and count its tokens."""
        code = response.status_code
        beginning = scrub(data[:4000].decode(errors="replace"))
        excerpt = shorten(" ".join(beginning.split()), 300)
        if code == 429:
            raise _BusyError(response.headers.get("retry-after", ""))
        if code in (400, 413, 422):
            raise _RefusedError(f"answered {code} ({excerpt})")
        if code != 200:
            raise _StatusError(f"answered {code} ({excerpt})")
        try:
            answer = json.loads(data)
            text = answer["choices"][0]["message"]["content"]
            usage = answer.get("usage") or {}
            tokens.update({name: int(usage.get(name) or 0) for name in ("prompt_tokens", "completion_tokens")})
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise DownError(f"answered with something other than a chat completion ({excerpt})") from None
        return str(text or "")

    async def _post(self, body: dict[str, Any]) -> tuple[httpx.Response, bytes]:
        data = bytearray()
        async with self._http.stream("POST", self._url, json=body) as response:
            async for piece in response.aiter_bytes():
                data += piece
                if len(data) > _LARGEST_ANSWER:
                    raise DownError(f"answered with over {_LARGEST_ANSWER >> 20} MB")
        return response, bytes(data)
