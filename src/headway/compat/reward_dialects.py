"""The peers' reward functions, unedited, behind our own calling convention. This runs in the user-code worker."""

from __future__ import annotations

import functools
import inspect
import math
import numbers
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

from headway.compat import swift_stand_in
from headway.config.functions import Function
from headway.errors import InputError, did_you_mean
from headway.model_ref import ModelRef
from headway.runtime.waiting import settle
from headway.types import as_messages
from headway.workers.calls import LoadedFunction, Spec
from headway.workers.signatures import signature_of, with_fingerprints

if TYPE_CHECKING:
    from headway.rewards.calls import RewardCall

_SUPPLIED = {
    "verl": ("data_source", "solution_str", "ground_truth", "extra_info"),
    "verl-batch": ("data_sources", "solution_strs", "ground_truths", "extra_infos"),
    "swift": (
        *("messages", "trainer_state", "response_token_ids", "finish_reason", "is_truncated"),
        *("prompt_id", "request_id", "trajectory_inputs"),
    ),
    "trlx": ("samples", "prompts", "outputs", "tokenizer"),
    "trlx-metrics": ("samples", "prompts", "outputs"),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class DialectSpec(Spec):
    """A reward function that was written for another trainer."""

    function: Function
    dialect: str
    args: Mapping[str, Any]
    tokenizer: ModelRef
    trust_remote_code: bool

    def load(self, name: str) -> LoadedFunction:
        reward = DialectReward(self)
        signature = with_fingerprints(reward.signature, self.function, reward.function, prefix=f"{self.dialect} ")
        return LoadedFunction(reward, signature)


class Log(Protocol):
    """Takes what a reward logs beside its scores."""

    def metric(self, name: object, value: Any) -> None: ...

    def extra(self, column: object, values: Iterable[Any]) -> None: ...


class DialectReward:
    def __init__(self, spec: DialectSpec) -> None:
        self._spec = spec
        self._used_args: tuple[str, ...] = ()
        self.function = self._from_plugin(spec.function) if spec.dialect == "swift" else spec.function.load()
        if spec.dialect in ("tinyzero", "trlx"):
            assert self._tokenizer  # loaded now, since an import is not timed as a call is
        self._convention = "verl" if spec.dialect == "tinyzero" else spec.dialect
        keywords = signature_of(self.function)
        if self._convention == "verl" and set(_SUPPLIED["verl-batch"]) & {
            *keywords.required,
            *(keywords.accepted or ()),
        }:
            self._convention = "verl-batch"
        # verl calls its own scorers by position, as in compute_score(model_output, ground_truth).
        self._reply_first = (
            self._convention == "verl"
            and keywords.required[1:2] == ["ground_truth"]
            and keywords.required[0] not in (*_SUPPLIED["verl"], *spec.args)
        )
        self.signature = replace(
            signature_of(self.function, positional=int(self._reply_first or spec.dialect == "swift")),
            supplied=_SUPPLIED[self._convention],
            gets_columns=not self._convention.startswith("verl"),
            used_args=self._used_args,
        )

    def __call__(self, call: RewardCall, columns: Mapping[str, list[Any]], log: Log) -> Any:
        dialects: dict[str, Callable[..., Any]] = {
            "verl": self._verl,
            "tinyzero": self._verl,
            "swift": self._swift,
            "trlx": self._trlx,
            "trlx-metrics": self._trlx_metrics,
        }
        return dialects[self._spec.dialect](call, columns, log)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return self._spec.tokenizer.load(AutoTokenizer, trust_remote_code=self._spec.trust_remote_code)

    def _call(self, offered: Mapping[str, Any], *arguments: Any) -> Any:
        keywords = {name: value for name, value in offered.items() if self.signature.takes(name)}
        return settle(self.function(*arguments, **keywords))

    def _verl(self, call: RewardCall, columns: Mapping[str, list[Any]], log: Log) -> Any:
        rows = [self._verl_row(call, columns, number) for number in range(len(call.completions))]
        if self._convention == "verl-batch":
            results = self._call({f"{name}s": [row[name] for row in rows] for name in rows[0]} | dict(call.args))
        elif self._reply_first:
            texts = [row.pop("solution_str") for row in rows]
            results = [self._call(row | dict(call.args), text) for row, text in zip(rows, texts, strict=True)]
        else:
            results = [self._call(row | dict(call.args)) for row in rows]
        if not isinstance(results, list | tuple):
            return results
        tables = [result if isinstance(result, Mapping) else {} for result in results]
        for name in dict.fromkeys(name for table in tables for name in table):
            values: list[Any] = [table.get(name) for table in tables]
            for value in filter(_is_number, values):
                log.metric(name, value.item() if hasattr(value, "item") else value)
            if any(value is not None and not _is_number(value) for value in values):
                log.extra(name, values)
        return [table.get("score", result) for table, result in zip(tables, results, strict=True)]

    def _verl_row(self, call: RewardCall, columns: Mapping[str, list[Any]], number: int) -> dict[str, Any]:
        row, messages = {name: values[number] for name, values in columns.items()}, _messages(call, number)
        text = messages[-1]["content"]
        if self._spec.dialect == "tinyzero":  # it reads the prompt too, special tokens and all
            text = self._tokenizer.decode([*call.prompt_ids[number].tolist(), *call.completion_ids[number].tolist()])
        added = {"num_turns": 1 + max(1, len(messages)), "rollout_reward_scores": {}}
        return {
            "data_source": row.get("data_source"),
            "solution_str": text,
            "ground_truth": row["reward_model"]["ground_truth"],
            "extra_info": (row.get("extra_info") or {}) | added,
        }

    def _swift(self, call: RewardCall, columns: Mapping[str, list[Any]], log: Log) -> Any:
        cut_off = [finish == "length" for finish in call.finishes]
        requests = [f"chatcmpl-{uuid.uuid4().hex}" for _ in call.prompts]
        by_reply = {
            "prompt_id": [f"prompt_{group}" for group in call.groups],
            "request_id": requests,
            **columns,
            "messages": [as_messages(prompt) + _messages(call, n) for n, prompt in enumerate(call.prompts)],
            "response_token_ids": [ids.tolist() for ids in call.completion_ids],
            "finish_reason": ["length" if cut else "stop" for cut in cut_off],
            "is_truncated": cut_off,
        }
        trajectories = {key: [{name: values[n] for name, values in by_reply.items()}] for n, key in enumerate(requests)}
        offered = {**by_reply, "trainer_state": call.state, "trajectory_inputs": trajectories, **call.args}
        scores = self._call(offered, _texts(call))
        return [0.0 if score is None else score for score in scores] if isinstance(scores, list) else scores

    def _trlx(self, call: RewardCall, columns: Mapping[str, list[Any]], log: Log) -> Any:
        def padded(score: Any, length: int) -> Any:
            """A list is added token by token from the reply's first."""
            score = score.tolist() if hasattr(score, "tolist") else score
            if not isinstance(score, list):
                return score
            return score[0] if len(score) == 1 else [*score, *[0.0] * length][:length]

        scores = list(self._call({**columns, **self._trlx_texts(call), "tokenizer": self._tokenizer, **call.args}))
        lengths = [len(ids) for ids in call.completion_ids]
        return list(map(padded, scores, lengths)) if len(scores) == len(lengths) else scores

    def _trlx_metrics(self, call: RewardCall, columns: Mapping[str, list[Any]], log: Log) -> list[None]:
        if call.state.evaluating:
            for name, values in self._call({**columns, **self._trlx_texts(call), **call.args}).items():
                for value in [values] if _is_number(values) else values:
                    log.metric(name, value)
        return [None] * len(call.prompts)

    def _trlx_texts(self, call: RewardCall) -> dict[str, list[str]]:
        prompts = [
            p if isinstance(p, str) else self._tokenizer.decode(ids.tolist())
            for p, ids in zip(call.prompts, call.prompt_ids, strict=True)
        ]
        outputs = [
            (text.rstrip() if finish == "stop" else text) + self._tokenizer.eos_token * (finish != "length")
            for text, finish in zip(_texts(call), call.finishes, strict=True)
        ]
        return {"prompts": prompts, "outputs": outputs, "samples": list(map(str.__add__, prompts, outputs))}

    def _from_plugin(self, function: Function) -> Callable[..., Any]:
        """The name is a key of the plugin's `orms`, whose value is a class."""
        registry = swift_stand_in.registry()
        if function.pickled is None:
            function.import_module()
            if function.name not in registry:
                hint = did_you_mean(function.name, registry) or f" It has: {', '.join(registry) or 'none'}."
                raise InputError(f'The plugin registers no "{function.name}" in orms.{hint}')
        found: Any = registry[function.name] if function.pickled is None else function.load()
        if not isinstance(found, type):
            return found  # type: ignore[no-any-return]
        wanted, settings = inspect.signature(found).parameters, self._spec.args
        self._used_args = tuple(name for name in settings if name in wanted or "args" in wanted)
        offered = {"args": SimpleNamespace(**settings), **settings} | (
            {"tokenizer": self._tokenizer} if "tokenizer" in wanted else {}
        )
        return found(**{name: value for name, value in offered.items() if name in wanted})  # type: ignore[no-any-return]


def _is_number(value: Any) -> bool:
    """NumPy's scalars and tensors of one element count."""
    single = hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1
    return isinstance(value.item() if single else value, numbers.Real)


def _messages(call: RewardCall, number: int) -> list[dict[str, Any]]:
    return [{"role": "assistant", "content": said}] if isinstance(said := call.completions[number], str) else said


def _texts(call: RewardCall) -> list[str]:
    return [_messages(call, number)[-1]["content"] for number in range(len(call.completions))]
