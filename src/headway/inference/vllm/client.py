"""Requests to one vLLM server. It is alive only while it produces tokens, whatever /health says."""

from __future__ import annotations

import json
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import httpx
import numpy as np

from headway.config.agents import address
from headway.config.tables import Deadlines, Sampling
from headway.errors import InputError
from headway.runtime.waiting import OverdueError, now, wait
from headway.types import Completion, Finish, Floats, common_length
from headway.utils.text import redact, shorten, summarize

T = TypeVar("T")

_STREAM_INTERVAL = 16  # tokens in one event. Reading an event for each token would limit all the servers together
_GENERATE = "/inference/v1/generate"  # takes token ids with pictures, which /v1/completions does not
_FOR_PICTURES = (
    "For pictures it needs --enable-scale-out, and the options of images.processor as --mm-processor-kwargs."
)


class PictureInputs(NamedTuple):
    """A prompt with pictures, as vLLM takes it."""

    token_ids: list[int]  # with one placeholder for each picture, which the server expands
    parts: list[dict[str, str]]


class ReplicaError(Exception):
    """The server is not sampling. The message completes a sentence that starts with its name."""


class SilentError(ReplicaError):
    """The server made no progress in time. It may be deadlocked, or only in a pass that takes longer than allowed."""


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Weights:
    """One version of the policy, on disk. Its name is never used again, so no prefix cache can confuse two."""

    version: int
    name: str
    family: str  # the start of the names of all this run's versions
    folder: Path
    adapter: bool  # whether the folder holds a LoRA adapter, and not full weights
    probe: list[int]  # a few tokens, by whose log-probs we see which weights a server uses
    expected: Floats  # the learner's log-probs of the probe's tokens after the first
    earlier: list[Floats]  # those under earlier versions


class Client:
    """Loads weights into one vLLM server, and asks it for completions. Every request has a deadline."""

    def __init__(self, url: str, key: str | None, deadlines: Deadlines) -> None:
        """url: a URL, or the path of a Unix socket."""
        socket = url if url.startswith("/") else None
        self.address = socket or address(url)
        self._deadlines = deadlines
        self.name = f"vLLM server at {self.address}"
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.AsyncClient(
            base_url="http://localhost" if socket else url.rstrip("/").removesuffix("/v1"),
            transport=httpx.AsyncHTTPTransport(uds=socket, limits=limits, trust_env=False),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=None,
            trust_env=False,
        )
        self.patience = deadlines.stall  # seconds to wait for a token
        self.weights: Weights | None = None  # those that it is known to use
        self._context: int | None = None  # the most tokens that it takes in a prompt and its completion
        self._model = ""  # the name by which requests ask for the current weights
        self._last_token_at = now()  # when it last produced a token
        self._warm = False  # whether it has finished a completion

    async def answers(self) -> None:
        """Raise ReplicaError unless the server lists its models."""
        await self._models()

    def require_context(self, tokens: int) -> None:
        """Raise InputError if the server is known to take fewer tokens than this."""
        if self._context and tokens > self._context:
            raise InputError(
                f"The {self.name} reads at most {self._context} tokens, and a prompt with its reply may have {tokens}. "
                "Lower max_prompt_tokens or sampling.max_new_tokens (with turns, episodes.max_tokens), or give the "
                "server more memory or a larger --max-model-len."
            )

    async def command(self, path: str) -> None:
        """POST to a route that takes no body, such as /wake_up. It may take as long as a startup."""
        await self._call("POST", path, path, slow=True)

    async def load(self, weights: Weights) -> None:
        """Have the server take the weights, and see by their log-probs that it uses them."""
        self.weights = None
        slow = not (self._warm and weights.adapter)
        names = await self._models()
        old_adapters = [name for name in names if name.startswith(weights.family)]
        for name in old_adapters:
            await self._call("POST", "/v1/unload_lora_adapter", "the old adapter's removal", {"lora_name": name})
        what = f"version {weights.version} to load"
        folder = str(weights.folder)
        if weights.adapter:
            body: dict[str, Any] = {"lora_name": weights.name, "lora_path": folder}
            await self._call("POST", "/v1/load_lora_adapter", what, body, slow=slow)
        else:  # the engine must stand still while its weights change, and forget what it cached under the old ones
            await self.command("/pause?mode=abort&clear_cache=true")
            body = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
            await self._call("POST", "/collective_rpc", what, body, slow=slow)
            await self.command("/resume")
        self._model = weights.name if weights.adapter else names[0]
        await self._verify_in_use(weights)
        self.weights = weights

    async def _verify_in_use(self, weights: Weights) -> None:
        """Raise ReplicaError unless the probe's log-probs are near the learner's, and fit no earlier version better."""
        choice = await self._run_probe(weights, prompt_logprobs=0)
        entries = zip(choice["prompt_logprobs"][1:], weights.probe[1:], strict=True)
        found = np.array([entry[str(token)]["logprob"] for entry, token in entries])

        def gap_to(logprobs: Floats) -> float:
            return float(np.abs(found - logprobs).mean())

        gap = gap_to(weights.expected)
        limits = [2 * gap_to(earlier) + 0.05 for earlier in weights.earlier]
        if not gap < min([0.3, *limits]):  # NaN fails too
            raise ReplicaError(
                f"acknowledged version {weights.version} but does not use it: its log-probs are off by {gap:.2f}"
            )

    async def check_logprobs(self, sampling: Sampling) -> None:
        """Raise InputError unless the server reports the kind of log-prob that this run needs.

        A log-prob cannot be rescaled afterwards.
        """
        tempered = sampling.temperature != 1
        if not (tempered or sampling.reshapes):
            return
        plain = await self._top_logprob(temperature=1.0)
        if tempered:
            changed = await self._top_logprob(temperature=sampling.temperature)
        else:
            changed = await self._top_logprob(top_k=1)
        processed = abs(plain - changed) >= 1e-6 * abs(plain)
        if tempered and not processed:
            raise InputError(
                f"The {self.name} ignores temperature in its log-probs. "
                "Start it with --logprobs-mode processed_logprobs."
            )
        if not tempered and changed == 0 and plain < 0:  # top-k left one token, and gave it all the probability
            raise InputError(
                f"The {self.name} gives log-probs from after top_p, top_k and repetition_penalty. "
                "Start it with --logprobs-mode raw_logprobs."
            )

    async def complete(
        self,
        body: dict[str, Any],
        eos_ids: frozenset[int],
        pictures: PictureInputs | None,
        interrupted: Callable[[], bool],
    ) -> Completion:
        """Return one completion. `body` is a request to /v1/completions, with the prompt as token ids.

        Once interrupted() is true, it is cut off after the next tokens to arrive.
        """
        assert self.weights
        self.require_context(len(body["prompt"]) + body["max_tokens"])
        fixed = {"model": self._model, "cache_salt": self.weights.name, "stream": True, "return_token_ids": True}
        body = body | {"stream_interval": _STREAM_INTERVAL, "logprobs": 0}
        if pictures:
            prompt = body.pop("prompt")
            request = {"token_ids": pictures.token_ids, "content_parts": pictures.parts, "sampling_params": body}
            stream = self._stream(_GENERATE, request | fixed, eos_ids, interrupted, prompt)
        else:
            stream = self._stream("/v1/completions", body | fixed, eos_ids, interrupted)
        completion = await self._timed(stream, "tokens", not self._warm, lambda: self._last_token_at)
        self._warm = True  # its first requests may have to compile
        return completion

    async def _stream(
        self,
        path: str,
        body: dict[str, Any],
        eos_ids: frozenset[int],
        interrupted: Callable[[], bool],
        expanded: list[int] | None = None,
    ) -> Completion:
        """Read a streamed completion. `expanded` is the prompt that the server must make of one with pictures."""
        ids: list[int] = []
        logprobs: list[float] = []
        reason = None
        async with self._http.stream("POST", path, json=body) as response:
            if response.status_code != 200:
                await response.aread()
                self._raise_for_status(response)
            async for line in response.aiter_lines():
                event = _event_in(line)
                if expanded and event["choices"]:
                    self._require_same_prompt(event["prompt_token_ids"], expanded)
                    expanded = None  # only the first event has it
                for choice in event["choices"]:
                    reason = choice["finish_reason"] or reason
                    if choice["token_ids"]:
                        ids += choice["token_ids"]
                        logprobs += _logprobs_in(choice["logprobs"])
                        self._last_token_at = now()
                has_tokens = any(choice["token_ids"] for choice in event["choices"])
                if has_tokens and reason is None and interrupted():
                    reason = "length"
                    break  # which closes the connection, so the server drops the request
        aborted = reason not in ("stop", "length")
        if aborted or not ids or len(ids) != len(logprobs):  # never train on an aborted completion
            raise ReplicaError(f"ended a reply with {reason}, {len(ids)} tokens and {len(logprobs)} log-probs")
        finish: Finish
        if ids[-1] in eos_ids:
            finish = "eos"
        elif reason == "stop":
            finish = "stop"
        else:
            finish = "length"
        sampled = np.ones(len(ids), np.bool_)
        return Completion(
            ids=np.array(ids, np.int32), sampled=sampled, logprobs=np.array(logprobs, np.float32), finish=finish
        )

    def _require_same_prompt(self, found: list[int], expected: list[int]) -> None:
        if found != expected:
            raise InputError(
                f"The {self.name} made other tokens of a prompt with pictures than the model's processor did "
                f"({len(found)} and {len(expected)}, which differ from token {common_length(found, expected)} on). "
                f'{_FOR_PICTURES} If it has those, use sampler = "builtin".'
            )

    async def _models(self) -> list[str]:
        """Return the names of the base model and of its adapters, and note the context."""
        response = await self._call("GET", "/v1/models", "its models")
        try:
            models = response.json()["data"]
            self._context = models[0].get("max_model_len")
            return [model["id"] for model in models]
        except (ValueError, LookupError, TypeError) as error:
            raise ReplicaError(f"did not list its models as vLLM does ({summarize(error)})") from None

    async def _top_logprob(self, **options: Any) -> float:
        assert self.weights
        choice = await self._run_probe(self.weights, logprobs=1, **options)
        return float(max(choice["logprobs"]["top_logprobs"][0].values()))

    async def _run_probe(self, weights: Weights, **options: Any) -> Any:
        """Ask for one token after the probe, and return the response's only choice."""
        body = {"model": self._model, "cache_salt": weights.name, "prompt": weights.probe, "max_tokens": 1} | options
        response = await self._call("POST", "/v1/completions", "log-probs", body, slow=not self._warm)
        return response.json()["choices"][0]

    async def _call(
        self, method: str, path: str, what: str, body: object = None, *, slow: bool = False
    ) -> httpx.Response:
        response = await self._timed(self._http.request(method, path, json=body), what, slow, None)
        self._raise_for_status(response)
        return response

    async def _timed(self, work: Coroutine[Any, Any, T], what: str, slow: bool, moved: Callable[[], float] | None) -> T:
        """Await a request under a deadline, and turn its failures into ReplicaError.

        A `slow` one gets as long as a startup. `moved` gives the time of the last progress, which renews the deadline.
        """
        seconds = self._deadlines.startup if slow else self.patience
        try:
            return await wait(work, what=what, whom=f"the {self.name}", seconds=seconds, moved=moved)
        except OverdueError:
            raise SilentError(f"made no progress for {seconds:.1f} s when asked for {what}") from None
        except httpx.HTTPError as error:
            raise ReplicaError(f"could not be reached ({summarize(error)})") from None
        except (ValueError, LookupError, TypeError) as error:
            raise ReplicaError(f"answered in a form that vLLM 0.32 does not use ({summarize(error)})") from None

    def _raise_for_status(self, response: httpx.Response) -> None:
        """Raise InputError for a status that the user must fix, and ReplicaError for any other but 200."""
        code = response.status_code
        if code == 200:
            return
        path = response.url.path
        one_line = " ".join(response.text.split())
        problem = f"answered {code} to {path} ({shorten(redact(one_line), 400)})"
        if code == 400 and "stop" in response.text:
            raise InputError(f"The {self.name} {problem}. For more stop strings, start it with VLLM_MAX_STOP_STRINGS.")
        if code in (400, 403) and path == _GENERATE:
            raise InputError(f"The {self.name} {problem}. {_FOR_PICTURES}")
        if code in (400, 401, 403) or (code == 404 and path not in ("/v1/completions", _GENERATE)):
            raise InputError(
                f"The {self.name} {problem}. It must see the run folder, and needs --enable-lora with "
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 for an adapter, or VLLM_SERVER_DEV_MODE=1 for full weights."
            )
        raise ReplicaError(problem)


def _event_in(line: str) -> Any:
    """Return the event in one line of a streamed response. A line that holds no JSON gives one with no choices."""
    if not line.startswith("data: {"):
        return {"choices": []}
    payload = line.removeprefix("data: ")
    event = json.loads(payload)
    if "choices" not in event:
        raise ReplicaError(f"failed in mid-reply ({shorten(payload, 300)})")
    return event


def _logprobs_in(given: dict[str, Any]) -> list[float]:
    """Return the sampled tokens' log-probs, which the two routes write differently."""
    values = given["token_logprobs"] if "token_logprobs" in given else [entry["logprob"] for entry in given["content"]]
    return list(map(float, values))
