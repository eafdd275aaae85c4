"""The peers' reward functions, unedited, behind our own calling convention. This runs in the user-code worker."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from headway.core.errors import InputError, did_you_mean
from headway.core.functions import Function
from headway.core.types import as_messages
from headway.rollout import swift_stand_in
from headway.rollout.calls import ForeignSpec, RewardCall
from headway.runtime.waiting import settle

Log = Callable[[str, float], None]


class Foreign:
    def __init__(self, spec: ForeignSpec) -> None:
        self._spec = spec
        self.function = self._from_plugin(spec.function) if spec.dialect == "swift" else spec.function.load()
        if spec.dialect in ("tinyzero", "trlx"):
            assert self._tokenizer  # loaded now, since an import is not timed as a call is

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

    def _call(self, *arguments: Any, **offered: Any) -> Any:
        return settle(self.function(*arguments, **accepted_by(self.function, offered)))

    def _verl(self, call: RewardCall, columns: Mapping[str, list[Any]], log: Log) -> list[Any]:
        scores = []
        for number, text in enumerate(_texts(call)):
            row = {name: values[number] for name, values in columns.items()}
            if self._spec.dialect == "tinyzero":  # it reads the prompt too, special tokens and all
                text = self._tokenizer.decode(
                    [*call.prompt_ids[number].tolist(), *call.completion_ids[number].tolist()]
                )
            extra = (row.get("extra_info") or {}) | {
                "num_turns": 1 + max(1, len(_messages(call, number))),
                "rollout_reward_scores": {},
            }
            truth = row["reward_model"]["ground_truth"]
            score = self._call(
                data_source=row.get("data_source"), solution_str=text, ground_truth=truth, extra_info=extra, **call.args
            )
            for name, value in score.items() if isinstance(score, Mapping) else ():
                if isinstance(value, int | float):
                    log(name, value)
            scores.append(score["score"] if isinstance(score, Mapping) else score)
        return scores

    def _swift(self, call: RewardCall, columns: Mapping[str, list[Any]], log: Log) -> Any:
        cut_off = [finish == "length" for finish in call.finishes]
        offered = {
            "messages": [as_messages(prompt) + _messages(call, n) for n, prompt in enumerate(call.prompts)],
            "trainer_state": call.state,
            "response_token_ids": [ids.tolist() for ids in call.completion_ids],
            "finish_reason": ["length" if cut else "stop" for cut in cut_off],
            "is_truncated": cut_off,
        }
        scores = self._call(_texts(call), **{**columns, **offered})
        return [0.0 if score is None else score for score in scores] if isinstance(scores, list) else scores

    def _trlx(self, call: RewardCall, columns: Mapping[str, list[Any]], log: Log) -> Any:
        def padded(score: Any, length: int) -> Any:
            """A list is added token by token from the reply's first."""
            score = score.tolist() if hasattr(score, "tolist") else score
            if not isinstance(score, list):
                return score
            return score[0] if len(score) == 1 else [*score, *[0.0] * length][:length]

        scores = list(self._call(**self._trlx_texts(call), tokenizer=self._tokenizer, **columns, **call.args))
        lengths = [len(ids) for ids in call.completion_ids]
        return list(map(padded, scores, lengths)) if len(scores) == len(lengths) else scores

    def _trlx_metrics(self, call: RewardCall, columns: Mapping[str, list[Any]], log: Log) -> list[None]:
        for name, values in self._call(**self._trlx_texts(call), **columns).items() if call.state.evaluating else ():
            for value in values:
                log(name, value)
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
        offered = {"args": SimpleNamespace(**settings), **settings} | (
            {"tokenizer": self._tokenizer} if "tokenizer" in wanted else {}
        )
        return found(**{name: value for name, value in offered.items() if name in wanted})  # type: ignore[no-any-return]


def accepted_by(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_any or name in parameters}


def _messages(call: RewardCall, number: int) -> list[dict[str, Any]]:
    return [{"role": "assistant", "content": said}] if isinstance(said := call.completions[number], str) else said


def _texts(call: RewardCall) -> list[str]:
    return [_messages(call, number)[-1]["content"] for number in range(len(call.completions))]
