"""Convert a step's groups to an Arrow table and back. A group is one row, so that its prompt is stored once."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from headway.picture import Picture, Pictures, PlacedPicture
from headway.store import journal_columns
from headway.types import Completion, Group, Parts, Score, Segment, Task, VersionSpan
from headway.utils.progress import tick
from headway.utils.text import known_secrets, printable, redact

ReadPicture = Callable[[str], Picture]  # by key

_PLACED = pa.list_(pa.struct([("key", pa.string()), ("start", pa.int32()), ("stop", pa.int32())]))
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
        # Files of format 1 have none of the following.
        ("thought", pa.string()),  # null unless a completion without turns has a thought
        ("answer", pa.string()),
        ("pictures", _PLACED),  # among token_ids
        ("versions", pa.list_(pa.struct([("start", pa.int32()), ("version", pa.int64())]))),
        ("excused", pa.bool_()),  # whether its failure does not count against its prompt
        ("teacher_logprobs", pa.list_(pa.float32())),  # null without a teacher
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
        # Files of format 1 have none of the following.
        ("place", pa.int64()),  # in the run's order of prompts; null in an evaluation
        ("eval_set", pa.string()),  # the held-out set that the prompt is from; null in a step
        ("columns", pa.string()),  # JSON
        ("inexact_columns", pa.list_(pa.string())),
        ("prompt_pictures", _PLACED),  # among prompt_ids
        ("pictures", pa.list_(pa.string())),  # the key of every picture that anything in this row refers to
    ]
)
_PICTURE = "$picture"  # in JSON, a picture is {"$picture": its key}
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')


def table_of(step: int, groups: list[Group]) -> tuple[pa.Table, set[Picture]]:
    """Return the table, and the pictures that it refers to."""
    secrets = known_secrets()
    rows = []
    pictures: set[Picture] = set()
    for number, group in enumerate(groups):
        encoder = _Encoder(secrets)
        rows.append({"step": step, "group": number} | _row(group, encoder))
        pictures |= encoder.pictures
    return pa.Table.from_pylist(rows, _SCHEMA), pictures


def picture_keys(table: pa.Table) -> set[str]:
    if "pictures" not in table.column_names:
        return set()
    return {key for keys in table["pictures"].to_pylist() for key in keys}


def failures(table: pa.Table) -> list[list[str]]:
    """Return the failures in each group, without decoding its tokens."""
    return [list(filter(None, episodes.values.field("failure").to_pylist())) for episodes in table["episodes"]]


def shown_group(row: dict[str, Any], read: ReadPicture) -> Group:
    """Return a group whose messages hold none of the secrets that the run knew."""
    for episode in row["episodes"]:
        episode["messages"] = episode.get("redacted") or episode["messages"]
    return group_of(row, read)


def group_of(row: dict[str, Any], read: ReadPicture) -> Group:
    """Decode a row of the table. In format 1 the data's other columns were not stored, so the task has none."""
    pictures = {key: read(key) for key in row.get("pictures") or ()}

    def picture_or_object(found: dict[str, Any]) -> object:
        return pictures.get(str(found.get(_PICTURE)), found) if len(found) == 1 else found

    def loaded(text: str) -> Any:
        return json.loads(text, object_hook=picture_or_object if pictures else None)

    def placed(entries: list[dict[str, Any]] | None) -> Pictures:
        return tuple(PlacedPicture(pictures[entry["key"]], entry["start"], entry["stop"]) for entry in entries or ())

    episodes = row["episodes"]
    one_version = [{"start": 0, "version": row["version"]}]
    return Group(
        task=Task(
            row=row["row"],
            prompt=loaded(row["prompt"]),
            prompt_ids=np.array(row["prompt_ids"], np.int32),
            columns=loaded(row.get("columns") or "{}"),
            inexact_columns=row.get("inexact_columns") or (),
            pictures=placed(row.get("prompt_pictures")),
            place=row.get("place"),
            eval_set=row.get("eval_set"),
        ),
        completions=[
            Completion(
                ids=np.array(episode["token_ids"], np.int32),
                sampled=np.array(episode["trained"], np.bool_),
                logprobs=np.array(episode["sampler_logprobs"], np.float32),
                finish=episode["finish"],
                segments=tuple(Segment(**part) for part in episode["sequences"]),
                messages=loaded(episode["messages"] or "null"),
                pictures=placed(episode.get("pictures")),
                versions=tuple(VersionSpan(**span) for span in episode.get("versions") or one_version),
                parts=None if episode.get("thought") is None else Parts(episode["thought"], episode["answer"]),
                teacher_logprobs=None
                if (taught := episode.get("teacher_logprobs")) is None
                else np.array(taught, np.float32),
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
                remote=bool(episode.get("excused")),
            )
            for episode in episodes
        ],
        version=row["version"],
        used=row["used"],
    )


class _Encoder:
    """Writes the values of one row, and collects the pictures that they refer to."""

    def __init__(self, secrets: frozenset[str]) -> None:
        self.secrets = secrets
        self._escaped_secrets = [json.dumps(secret)[1:-1] for secret in secrets]
        self.pictures: set[Picture] = set()

    def json(self, value: object, *, ensure_ascii: bool = True) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, default=self._stand_in)

    def redacted_json(self, value: object) -> str | None:
        """Return the value as JSON without its secrets, or None if it holds none."""
        text = self.json(value) if self.secrets else ""
        if not any(secret in text for secret in self._escaped_secrets):
            return None
        return _JSON_STRING.sub(lambda string: json.dumps(redact(json.loads(string[0]))), text)

    def placed(self, pictures: Pictures) -> list[dict[str, Any]]:
        self.pictures.update(placed.picture for placed in pictures)
        return [{"key": picture.key, "start": start, "stop": stop} for picture, start, stop in pictures]

    def _stand_in(self, value: object) -> object:
        if not isinstance(value, Picture):
            return str(value)
        self.pictures.add(value)
        return {_PICTURE: value.key}


def _row(group: Group, encoder: _Encoder) -> dict[str, Any]:
    """Return a group as a row, which needs nothing from the other rows of its step.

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
            "extras": encoder.redacted_json(score.extras) or json.dumps(score.extras),
            "messages": None if completion.messages is None else encoder.json(completion.messages),
            "redacted": encoder.redacted_json(completion.as_messages(text)),
            "sequences": [part._asdict() for part in completion.segments],
            "thought": completion.parts.thought if completion.parts else None,
            "answer": completion.parts.answer if completion.parts else None,
            "pictures": encoder.placed(completion.pictures),
            "versions": [span._asdict() for span in completion.versions or [VersionSpan(0, group.version)]],
            "excused": score.remote,
            "teacher_logprobs": completion.teacher_logprobs,
        }
        for completion, text, score in zip(group.completions, group.texts, group.scores, strict=True)
    ]
    task = group.task
    columns, inexact = journal_columns.storable(task.columns, encoder.secrets)
    tick()
    row = {
        "row": task.row,
        "prompt": encoder.json(task.prompt, ensure_ascii=False),
        "prompt_ids": task.prompt_ids,
        "version": group.version,
        "used": group.used,
        "episodes": episodes,
        "place": task.place,
        "eval_set": task.eval_set,
        "columns": encoder.json(columns),
        "inexact_columns": list(dict.fromkeys([*task.inexact_columns, *inexact])),
        "prompt_pictures": encoder.placed(task.pictures),
    }
    return row | {"pictures": sorted(picture.key for picture in encoder.pictures)}
