"""Requests to the judge's server. Deadlines are totals, so a server that trickles bytes is as late as a silent one."""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import Any

import httpx
from PIL import Image

from headway import content
from headway.config import agents
from headway.config.tables import Deadlines
from headway.errors import InputError
from headway.picture import Picture, png_of
from headway.rewards.judge import answers as provider
from headway.rewards.judge import prompt
from headway.rewards.judge.answers import BusyError, QuotaError, RefusedError, StatusError
from headway.rewards.judge.prompt import Verdict, VerdictError
from headway.rewards.judge.rate_limit import RateLimit
from headway.runtime import http
from headway.runtime.remote import DownError, Remote
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import OverdueError, now, offload, pause, wait
from headway.types import Message
from headway.utils.text import summarize

_TOP_UP = "Add credit or use another key, and run the same command to resume."
_TRIES = 3  # of a request that a server which is up has failed, and of one that outages have interrupted
_FIRST_PROBE_SECONDS = 30.0
_LARGEST_ANSWER = 4 << 20
# How a probe is kept short. Mistral knows only the second name, and GPT-5 refuses a limit that its thought outruns.
_PROBE_LIMITS: list[dict[str, int]] = [{"max_completion_tokens": 16}, {"max_tokens": 16}, {}]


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
        is_azure_deployment = "/openai/deployments/" in base_path and not (key or "").startswith(
            "eyJ"
        )  # no Entra token
        headers = {"api-key": key} if is_azure_deployment else {"Authorization": f"Bearer {key}"}
        self._http = http.client(
            settings.url,
            headers=headers if key else {},
            timeout=deadlines.judge + 1,
            limits=httpx.Limits(max_connections=settings.concurrency + 1),
        )
        self._takes_schema: bool | None = None  # unknown until the server has first answered
        self.remote = Remote("judge", f"at {agents.address(settings.url)}", self._probe, deadlines, reporter)
        self._probe_limit = _PROBE_LIMITS[0]
        self._rate_limit = RateLimit(self.remote, deadlines.outage, reporter)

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
            await self._ask(_for_openai(with_picture), 1, False, self._seconds, self._probe_limit)
            self._takes_pictures = True
        except (BusyError, QuotaError):
            return
        except (RefusedError, StatusError) as refusal:  # llama.cpp refuses with a 500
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
        schema = bool(self._takes_schema)
        while True:
            try:
                answers.append(await self._ask_for_verdict(messages, count, schema, deadline - now(), tokens))
                return prompt.read(answers[-1], count)
            except BusyError as busy:
                await self._rate_limit.wait_out(busy)
                deadline = now() + self._seconds
                continue
            except QuotaError as spent:
                raise await self.remote.giving_up(DownError(str(spent)), _TOP_UP) from None
            except RefusedError as refusal:
                if schema and "schema" in str(refusal).lower():  # a larger group makes a larger one
                    schema = False
                    continue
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

    async def _ask_for_verdict(
        self, messages: list[Message], count: int, schema: bool, seconds: float, tokens: Counter[str]
    ) -> str:
        answer = await self._ask(messages, count, schema, seconds, {})
        self._rate_limit.got_through()
        tokens.update(prompt_tokens=answer.prompt_tokens, completion_tokens=answer.completion_tokens)
        characters = sum(len(message["content"]) for message in messages if isinstance(message["content"], str))
        if answer.has_cut(characters):
            raise RefusedError(
                f"read only {answer.prompt_tokens:,} tokens of a request of {characters:,} characters, so it has cut "
                "the rest. Raise its context (for Ollama, OLLAMA_CONTEXT_LENGTH), or lower judge.max_chars"
            )
        return answer.text

    async def _probe(self) -> None:
        """Ask for the start of a verdict. The first probe finds out in which form the server takes that."""
        messages: list[Message] = [{"role": "user", "content": "Answer in JSON, in a few words."}]
        if self._takes_schema is None:
            seconds = min(self._seconds, _FIRST_PROBE_SECONDS)
            forms = [(schema, limit) for schema in (True, False) for limit in _PROBE_LIMITS]
        else:
            seconds = self._seconds
            forms = [(self._takes_schema, limit) for limit in _PROBE_LIMITS]
        for schema, limit in forms:
            try:
                await self._ask(messages, 1, schema, seconds, limit)
            except BusyError:
                pass
            except QuotaError as spent:
                raise DownError(str(spent)) from None
            except RefusedError as refusal:
                problem = str(refusal)
                continue
            self._takes_schema, self._probe_limit = schema, limit
            return
        raise DownError(problem)

    async def _ask(
        self, messages: list[Message], count: int, schema: bool, seconds: float, limit: dict[str, int]
    ) -> provider.Answer:
        """Make one request. Raises BusyError, QuotaError, RefusedError or DownError."""
        has_own_limit = self._settings.args.keys() & {"max_completion_tokens", "max_tokens"}
        body = {"model": self._settings.model, "messages": messages, **({} if has_own_limit else limit)}
        body |= self._settings.args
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
        return provider.read(response.status_code, response.headers, data)

    async def _post(self, body: dict[str, Any]) -> tuple[httpx.Response, bytes]:
        data = bytearray()
        async with self._http.stream("POST", self._url, json=body) as response:
            async for piece in response.aiter_bytes():
                data += piece
                if len(data) > _LARGEST_ANSWER:
                    raise DownError(f"answered with over {_LARGEST_ANSWER >> 20} MB")
        return response, bytes(data)
