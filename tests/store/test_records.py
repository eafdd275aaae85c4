"""What the run folder keeps for the report: incidents by cause, failures in the journal, and the metrics' news."""

import json
import shutil
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import headway
from headway.events import Incident
from headway.report import digest, replies
from headway.store import files, incident_file, incidents, metrics
from headway.store.journal import Journal
from headway.trackers import worker as tracker
from headway.utils import text
from kit.pages import write_metrics, write_step

RELEASED = """# reward-low-raised

Seen 12 times, last at 2026-01-02 03:04:05 +0000.

The reward low (pid 7) raised ValueError: \\<b>, on a reply to row 1 at step 2.

## What was done

That episode was left out.

## What to try

Handle this input in the function.

## Stack

```text
Traceback (most recent call last):
  File "rewards.py", line 2, in low
ValueError: <b>
```
"""


def raised(source, line=1):
    """Return the incident of a reward that runs this source at that line of its file."""
    try:
        exec(compile("\n" * (line - 1) + source, "rewards.py", "exec"), {"json": json, "__name__": "rewards"})
    except Exception as error:
        stack = "".join(traceback.format_exception(type(error), error, error.__traceback__.tb_next))
        return plain(f"The reward raised {error!r}.", evidence={"Stack": stack})


def plain(summary, **more):
    return Incident(kind="reward-low-raised", summary=summary, action="Left out.", advice="Fix it.", **more)


def causes(folder, *recorded):
    for incident in recorded:
        incidents.record(folder, incident)
    return incident_file.parse("", incidents.path_of(folder, "reward-low-raised").read_text())


@pytest.fixture
def run(tmp_path, unbroken):
    return shutil.copytree(unbroken.out, tmp_path / "run")


def test_each_exception_and_place_is_a_cause_whatever_its_message_quotes(tmp_path):
    many = [raised(f"int({word!r})") for word in ("one", "two words", "3.5", "", "a\nKeyError: b")]
    library = [raised(f"json.loads({bad!r})", line=5) for bad in ("", "{", "1 2")]
    file = causes(tmp_path, *many, raised("{}['gold']"), raised("int('x')", line=9), *library)
    found = [(cause.exception, cause.count) for cause in file.causes]
    assert found == [("ValueError", 5), ("KeyError", 1), ("ValueError", 1), ("json.decoder.JSONDecodeError", 3)]
    assert "line 9" in file.causes[2].evidence["Stack"]
    assert "two words" in file.causes[0].evidence["The next times"]
    assert file.count == 10


def test_a_hang_is_known_by_its_function_and_a_message_by_its_words(tmp_path):
    def hang(seconds, function, line):
        stack = f'Current thread 0x7f (most recent call first):\n  File "rewards.py", line {line} in {function}'
        return plain(f"The reward (pid {line}) did not finish in {seconds} s.", evidence={"Stack": stack})

    hangs = [hang(2.0, "spin", 3), hang(2.1, "spin", 4), hang(2.0, "fetch", 9)]
    words = [plain("It returned 'a' for row 1."), plain("It returned [1, 2] for row 22."), plain("It gave nothing.")]
    assert [cause.count for cause in causes(tmp_path, *hangs, *words).causes] == [2, 1, 2, 1]


def test_a_flood_of_causes_is_bounded_and_counted_and_leaves_room_for_another_exception(tmp_path):
    file = causes(tmp_path, *(raised("int('x')", line) for line in range(1, 41)), raised("{}['gold']"))
    assert [cause.exception for cause in file.causes] == ["ValueError"] * 5 + ["KeyError"]
    assert (file.count, file.others) == (41, 35)
    file = causes(tmp_path, *(raised(f"raise type('Error{n}', (Exception,), {{}})") for n in range(40)))
    assert (len(file.causes), file.count) == (20, 81)


def test_quoted_text_cannot_pass_for_the_files_own_structure(tmp_path):
    mimic = "```\n\n# Cause 2 of 2, seen 99 times\n\nSeen 7 times, last at noon.\n\n## Stack\n\n````text\nx\n````"
    first = plain("# Other causes", evidence={"Input": mimic})
    file = causes(tmp_path, first, plain("```text"), first)
    assert [(cause.summary, cause.count) for cause in file.causes] == [("# Other causes", 2), ("```text", 1)]
    assert file.causes[0].evidence == {"Input": mimic}


def test_a_released_incident_file_is_read_and_added_to(tmp_path):
    assert incident_file.render(incident_file.parse("reward-low-raised", RELEASED)) == RELEASED
    (tmp_path / "incidents").mkdir()
    (tmp_path / "incidents" / "reward-low-raised.md").write_text(RELEASED)
    (tmp_path / "incidents" / "timeline.jsonl").write_text('{"kind": "reward-low-raised", "step": 2}\n{"kind": "to')
    file = causes(tmp_path, replace(raised("int('x')", line=2), step=5), replace(raised("{}[1]"), step=0))
    assert [(cause.exception, cause.count) for cause in file.causes][-1] == ("KeyError", 1)
    assert (file.count, file.causes[0].count) == (14, 13)
    assert incidents.timeline(tmp_path) == {"reward-low-raised": {1: [2, 5], 2: [0]}}


def test_incidents_recorded_side_by_side_are_all_counted(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        counts = threads.map(lambda _: incidents.record(tmp_path, plain("It raised.")), range(64))
    assert sorted(counts) == list(range(1, 65))


def test_a_long_timeline_still_dates_each_step(tmp_path, monkeypatch):
    monkeypatch.setattr(incidents, "_LONG_TIMELINE", 1)
    causes(tmp_path, *(plain("It raised.", step=step) for step in (10, 10, 10, 1, 1)))
    lines = (tmp_path / "incidents" / "timeline.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [10, 1]


def test_the_journal_drops_steps_with_failures_last_and_thins_no_step_twice(run, monkeypatch):
    write_step(run, 2, Journal(run).replay(1), "low: raised KeyError")

    def size():
        return sum(path.stat().st_size for path in run.glob("episodes/*.parquet"))

    while len(Journal(run).steps()) == 6:
        Journal(run).trim(size() - 1, needed_after=5)
    monkeypatch.setattr(files, "replace_file", lambda path, *_: pytest.fail(f"{path} was written again"))
    while len(Journal(run).steps()) > 2:
        Journal(run).trim(size() - 1, needed_after=5)
    assert Journal(run).steps() == [2, 6]
    assert [group.failed for group in Journal(run).groups(2)] == [1]


def test_a_rewind_sets_later_evaluations_aside_too(run):
    journal = Journal(run)
    for step in (2, 4):
        journal.write(step, journal.groups(1))
    journal.set_aside_from(3)
    assert (journal.steps(), journal.steps(held_out=True)) == ([1, 2], [2])


def test_a_step_too_large_to_show_whole_shows_each_sort_of_failure(run):
    batch = Journal(run).replay(1)
    groups = [batch.groups[0]] * 200
    for number in range(100, 200):
        failure = "KeyError: 'gold'" if number == 199 else f"ValueError: {number}"
        groups[number] = replace(groups[0], scores=[replace(score, failure=failure) for score in groups[0].scores])
    Journal(run).write(1, groups, batch.metadata)
    shown = replies.of_step(headway.open_run(run), 1, held_out=False)
    assert ([group["number"] for group in shown["groups"]], shown["total"]) == ([*range(100, 163), 199], 200)


def test_a_secret_that_only_the_run_knew_is_hidden_in_the_report_and_kept_for_the_model(run, monkeypatch):
    secret, batch = 'tr0ub4"dör', Journal(run).replay(1)
    group, said = batch.groups[0], [{"role": "tool", "name": "login", "content": f"Wrong key {secret}"}]
    group.completions[0] = replace(group.completions[0], messages=said)
    group.scores[0] = replace(group.scores[0], failure=f"raised {secret}", extras={"sent": [secret]})
    with monkeypatch.context() as training:
        training.setattr(text, "_secrets", {secret})
        Journal(run).write(1, batch.groups, batch.metadata)
    shown = json.dumps(replies.of_step(headway.open_run(run), 1, held_out=False))
    assert ("tr0ub4" in shown, shown.count("[redacted]")) == (False, 3)
    assert Journal(run).replay(1).groups[0].completions[0].messages == said
    assert "Wrong key [redacted]" in tracker._samples(headway.open_run(run), 1)[0][1]


def test_a_damaged_step_is_named_and_the_others_are_shown(run):
    Journal(run).path(3).write_bytes(b"not Parquet")
    opened = headway.open_run(run)
    shown = replies.for_file(opened, digest.overview(opened, "run"), characters=10**6)
    assert "step-000003.parquet is damaged" in shown.pop("train/3")["problem"]
    assert [len(step["groups"]) for step in shown.values()] == [2] * 5


def test_a_released_run_is_shown_whole():
    opened = headway.open_run(Path(__file__).parents[1] / "fixtures" / "format-1" / "run")
    shown = replies.for_file(opened, digest.overview(opened, "run"), characters=10**6)
    assert shown.keys() == {"train/1", "train/2", "eval/0", "eval/2"}
    episodes = [episode for group in shown["train/2"]["groups"] for episode in group["episodes"]]
    assert [episode["reward"] for episode in episodes] == [episode.reward for episode in opened.episodes(2)]
    assert any(message.get("tool") for episode in episodes for message in episode["messages"])


def test_a_follower_gets_each_line_once_and_starts_again_after_a_rewind(tmp_path):
    write_metrics(tmp_path, [{"step": 1, "reward": 1}])
    first = metrics.follow(tmp_path, metrics.Cursor())
    with (tmp_path / metrics.NAME).open("a") as file:
        file.write('{"step": 2, "reward": 2}\n{"step": 3')
    second = metrics.follow(tmp_path, first.cursor)
    assert (second.lines, second.from_start) == ([{"step": 2, "reward": 2}], False)

    log = metrics.MetricsLog(tmp_path)
    log.rewind(1)
    log.append({"step": 2, "reward": 5})  # the file is as long as it was
    third = metrics.follow(tmp_path, second.cursor)
    assert ([line["reward"] for line in third.lines], third.from_start) == ([1, 5], True)


def test_the_last_step_is_found_behind_a_very_long_line(tmp_path):
    write_metrics(tmp_path, [{"step": 1}, {"step": 2, "logged/" + "x" * 100_000: 1}])
    assert metrics.last_step(tmp_path) == 2
