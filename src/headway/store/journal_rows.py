"""Convert a step's groups to an Arrow table and back. A group is one row, so that its prompt is stored once."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np
import pyarrow as pa

from headway.types import Completion, Group, Parts, Score, Segment, Task
from headway.utils.progress import tick
from headway.utils.text import known_secrets, printable, redact

_EPISODE = pa.struct(
    [
        ("text", pa.string()),
        ("token_ids", pa.list_(pa.int32())),
        ("trained", pa.list_(pa.bool_())),
        ("sampler_logprobs", pa.list_(pa.float32())),
        ("finish", pa.string()),
        ("reward", pa.float64()),
        ("rewards", pa.map_(pa.string(), pa.float64())),
        ("token_rewards", pa.list_(pa.float64())),
        ("failure", pa.string()),
        ("extras", pa.string()),  # JSON
        ("messages", pa.string()),  # JSON, for an episode with turns
        ("redacted", pa.string()),  # JSON: the messages as they may be shown, if they hold a secret
        ("sequences", pa.list_(pa.struct([("length", pa.int32()), ("after_prompt", pa.bool_())]))),
        # Null unless a completion without turns has a thought. Files of format 1 have neither field.
        ("thought", pa.string()),
        ("answer", pa.string()),
    ]
)
_SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        ("group", pa.int32()),
        ("row", pa.int64()),
        ("prompt", pa.string()),  # JSON: a string or a list of messages
        ("prompt_ids", pa.list_(pa.int32())),
        ("version", pa.int64()),
        ("used", pa.bool_()),
        ("episodes", pa.list_(_EPISODE)),
    ]
)
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')


def table_of(step: int, groups: list[Group]) -> pa.Table:
    secrets = [json.dumps(secret)[1:-1] for secret in known_secrets()]
    return pa.Table.from_pylist([_row(step, number, group, secrets) for number, group in enumerate(groups)], _SCHEMA)


def failures(table: pa.Table) -> list[list[str]]:
    """Return the failures in each group, without decoding its tokens."""
    return [list(filter(None, episodes.values.field("failure").to_pylist())) for episodes in table["episodes"]]


def shown_group(row: dict[str, Any]) -> Group:
    """Return a group whose messages hold none of the secrets that the run knew."""
    for episode in row["episodes"]:
        episode["messages"] = episode.get("redacted") or episode["messages"]
    return group_of(row)


def group_of(row: dict[str, Any]) -> Group:
    """Decode a row of the table. The data's other columns are not stored, so the task has none."""
    episodes = row["episodes"]
    prompt_ids = np.array(row["prompt_ids"], np.int32)
    return Group(
        task=Task(row=row["row"], prompt=json.loads(row["prompt"]), prompt_ids=prompt_ids, columns={}),
        completions=[
            Completion(
                ids=np.array(episode["token_ids"], np.int32),
                sampled=np.array(episode["trained"], np.bool_),
                logprobs=np.array(episode["sampler_logprobs"], np.float32),
                finish=episode["finish"],
                segments=tuple(Segment(**part) for part in episode["sequences"]),
                messages=json.loads(episode["messages"] or "null"),
                parts=None if episode.get("thought") is None else Parts(episode["thought"], episode["answer"]),
            )
            for episode in episodes
        ],
        texts=[episode["text"] for episode in episodes],
        scores=[
            Score(
                total=episode["reward"],
                parts=dict(episode["rewards"]),
                per_token=None if episode["token_rewards"] is None else np.array(episode["token_rewards"]),
                failure=episode["failure"],
                extras=json.loads(episode["extras"]),
            )
            for episode in episodes
        ],
        version=row["version"],
        used=row["used"],
    )


def _row(step: int, number: int, group: Group, secrets: list[str]) -> dict[str, Any]:
    """Return a group as a row. `secrets` are escaped as in JSON.

    Failures and extras are only ever shown, so they are stored without secrets. Messages are computed with, so they
    stay as they are, and get a redacted copy: whoever shows them later may not know the run's secrets.
    """
    episodes = [
        {
            "text": text,
            "token_ids": completion.ids,
            "trained": completion.sampled,
            "sampler_logprobs": completion.logprobs,
            "finish": completion.finish,
            "reward": score.total,
            "rewards": list(score.parts.items()),
            "token_rewards": score.per_token,
            "failure": score.failure and printable(redact(score.failure)),
            "extras": _redacted_json(score.extras, secrets) or json.dumps(score.extras),
            "messages": None if completion.messages is None else json.dumps(completion.messages),
            "redacted": _redacted_json(completion.as_messages(text), secrets),
            "sequences": [part._asdict() for part in completion.segments],
            "thought": completion.parts.thought if completion.parts else None,
            "answer": completion.parts.answer if completion.parts else None,
        }
        for completion, text, score in zip(group.completions, group.texts, group.scores, strict=True)
    ]
    task = group.task
    tick()
    return {
        "step": step,
        "group": number,
        "row": task.row,
        "prompt": json.dumps(task.prompt, ensure_ascii=False, default=str),
        "prompt_ids": task.prompt_ids,
        "version": group.version,
        "used": group.used,
        "episodes": episodes,
    }


def _redacted_json(value: object, secrets: list[str]) -> str | None:
    """Return the value as JSON without its secrets, or None if it holds none."""
    text = json.dumps(value) if secrets else ""
    if not any(secret in text for secret in secrets):
        return None
    return _JSON_STRING.sub(lambda string: json.dumps(redact(json.loads(string[0]))), text)
