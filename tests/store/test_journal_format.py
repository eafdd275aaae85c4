"""What format 2 of the journal keeps: pictures, the row's columns, and each token's version."""

import datetime
import json
import math
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from headway import content
from headway.episode import episodes_of
from headway.picture import Picture, PlacedPicture
from headway.store import journal_columns
from headway.store.journal import Journal
from headway.types import Completion, DataCursor, Group, Score, Segment, StepMetadata, Task, VersionSpan
from headway.utils.pickled_value import wrap
from kit.vision import png

PICTURES = [Picture.of(png(n, 200, 200)) for n in range(6)]  # 120 kB each


def group(prompt=None, result=None, **columns):
    """Return a group with the picture of this number in its prompt, and that one in a tool's result."""
    shown, returned = ([] if n is None else [PICTURES[n]] for n in (prompt, result))
    task = Task(
        row=3,
        place=17,
        prompt=[{"role": "user", "content": content.of([*shown, "What?"])}],
        prompt_ids=np.arange(4, dtype=np.int32),
        columns=columns,
        pictures=tuple(PlacedPicture(picture, 1, 3) for picture in shown),
    )
    completion = Completion(
        ids=np.arange(6, dtype=np.int32),
        sampled=np.array([1, 0, 0, 1, 1, 1], np.bool_),
        logprobs=np.zeros(6, np.float32),
        finish="eos",
        messages=[{"role": "tool", "content": content.of(returned)}],
        pictures=tuple(PlacedPicture(picture, 1, 3) for picture in returned),
    )
    return Group(task=task, completions=[completion], texts=[""], scores=[Score(total=1.0)], version=4)


def write(journal, step, *groups):
    metadata = StepMetadata(step=step, lr=0, critic_lr=0, max_new_tokens=1, position=DataCursor(), metrics={})
    journal.write(step, list(groups), metadata)


def stored(folder):
    return sorted(PICTURES.index(Picture.of(path.read_bytes())) for path in folder.glob("episodes/pictures/*"))


def test_a_group_is_read_back_whole(tmp_path):
    given = group(
        0, 1, answer=["4", {"deep": None, "$picture": "x"}], mask={"$picture": "y"}, images=[PICTURES[2]], n=0.1
    )
    versions = (VersionSpan(0, 3), VersionSpan(5, 4))
    completion = replace(given.completions[0], versions=versions, segments=(Segment(4, True), Segment(2, False)))
    write(
        Journal(tmp_path),
        1,
        replace(given, completions=[completion], scores=[Score(total=None, remote=True)]),
        group(0),
    )
    found, plain = Journal(tmp_path).replay(1).groups
    for name in ("prompt", "columns", "pictures", "place"):
        assert getattr(found.task, name) == getattr(given.task, name)
    for name in ("messages", "pictures", "versions"):
        assert getattr(found.completions[0], name) == getattr(completion, name)
    assert (found.task.inexact_columns, found.scores[0].remote, stored(tmp_path)) == ((), True, [0, 1, 2])
    assert found.task.columns["images"][0].data == PICTURES[2].data
    assert plain.completions[0].versions == ((0, 4),)
    sequences = episodes_of(found, 0)[0].sequences
    assert [each._completion.versions for each in sequences] == [((0, 3),), ((0, 3), (1, 4))]
    assert [len(each.images) for each in sequences] == [2, 0]


def test_columns_that_cannot_be_kept_as_they_are_say_so(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "open-sesame")
    odd = {
        "day": datetime.date(2020, 1, 2),
        "blob": b"\xff" * 9,
        "object": wrap({1, 2}),
        "pair": (1, 2),
        "by_number": {1: "a"},
        "long": "x" * journal_columns.LONGEST_ROW,
        "note": "say open-sesame",
        "database": "postgres://me:hunter22@host/db",
        "server": {"api_key": "Zx81" * 5},
    }
    exact = {"password": "swordfish", "tests": "y" * 100_000, "infinite": math.inf, "half": "\ud800"}
    write(Journal(tmp_path), 1, group(**odd, **exact))
    (found,) = Journal(tmp_path).groups(1)
    kept = found.task.columns
    assert (sorted(found.task.inexact_columns), {name: kept[name] for name in exact}) == (sorted(odd), exact)
    assert (kept["day"], kept["blob"], kept["pair"], len(kept["long"]) < 2000) == (
        "2020-01-02",
        "<9 bytes>",
        [1, 2],
        True,
    )
    assert not any(secret in json.dumps(kept) for secret in ("open-sesame", "hunter22", "Zx81"))


@pytest.mark.parametrize("restarted", [False, True])
def test_pictures_count_towards_the_limit_and_go_with_their_last_step(tmp_path, restarted):
    journal = Journal(tmp_path)
    journal.write(0, [group(5)])
    journal.trim(1e9, 0)
    write(journal, 1, group(0), group(1, 2))
    write(journal, 2, group(3), group(2))
    write(journal, 3, group(4))
    journal = Journal(tmp_path) if restarted else journal
    journal.trim(700_000, 1)
    assert (stored(tmp_path), journal.replay(1), len(journal.groups(1))) == ([0, 2, 3, 4, 5], None, 1)
    journal.trim(0, 2)
    assert (stored(tmp_path), journal.steps()) == ([4, 5], [3])
    assert journal.replay(3).groups[0].task.pictures[0].picture.data == PICTURES[4].data


def test_only_pictures_that_nothing_refers_to_are_swept(tmp_path):
    """Step 2 is lost in a kill, and step 3 is set aside."""
    journal = Journal(tmp_path)
    for step in (1, 2, 3):
        write(journal, step, group(step))
    journal.path(2).unlink()
    journal.set_aside_from(3)
    journal.trim(1e9, 99)
    assert (stored(tmp_path), journal.steps()) == ([1, 3], [1])


def test_no_picture_is_swept_while_a_step_cannot_be_read(tmp_path):
    write(journal := Journal(tmp_path), 1, group(0))
    journal.path(1).write_bytes(b"")
    journal.trim(1e9, 0)
    assert stored(tmp_path) == [0]


def test_a_picture_is_not_in_the_table(tmp_path):
    write(journal := Journal(tmp_path), 1, *[group(0, 0, image=PICTURES[0])] * 8)
    assert journal.path(1).stat().st_size < 30_000
    assert pq.read_table(journal.path(1))["pictures"].to_pylist() == [[PICTURES[0].key]] * 8
