"""A stream trains as a file of the same rows does, and either resumes at the same row or says that it cannot."""

import contextlib
import itertools
import json
import sqlite3
import textwrap
import threading
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import headway
from headway.config import settings as schema
from headway.config.streams import Stream
from headway.data.stream_reader import StreamReader
from headway.data.stream_request import ReadRows
from kit import inline, vision
from kit.runs import KILL, Project, history, sample_of, weights

ENDLESS = """
def rows():
    for n in itertools.count():
        {each}
        yield {{"prompt": f"Row {{n}} says", "n": n}}
"""
SHAPE = {"prompts_per_step": 24, "group_size": 2, "steps": 4}  # so that step 3 goes past the 64 rows read at the start
slow = pytest.mark.slow


def stream(project, source=None, each="pass"):
    source = textwrap.dedent(source or ENDLESS.format(each=each))
    (project.folder / "tasks.py").write_text(f"import itertools, os, random, time, uuid\n{source}")
    project.settings |= {"data": "tasks.py:rows"} | SHAPE


def once(statement, at=70):
    return f"if n == {at} and not os.path.exists('struck'): open('struck', 'w').close(); {statement}"


def numbered(numbers):
    return ({"prompt": f"Row {n} says", "n": n} for n in numbers)


def prompts(numbers):
    return [row["prompt"] for row in numbered(numbers)]


def trained_on(project):
    run = headway.open_run(project.out)
    steps = [line["step"] for line in run.metrics() if line["step"]]
    return [episode.prompt for step in steps for episode in run.episodes(step)[::2]]


def train(project, **settings):
    with inline.running(), contextlib.chdir(project.folder):
        return headway.train(**project.settings | SHAPE | settings)


def assert_same_run(project, other):
    assert history(project.out) == history(other.out)
    assert weights(project.out) == weights(other.out)


@pytest.fixture(scope="module")
def from_file(tmp_path_factory, tiny):
    project = Project(tmp_path_factory.mktemp("from-file"), tiny())
    project.write_rows("data.jsonl", numbered(range(96)))
    project.here(shuffle=False, **SHAPE)
    return project


def test_a_second_command_skips_ahead_and_ends_as_a_file_of_the_same_rows_does(project, from_file):
    stream(project)
    assert "a resume will skip ahead" in project.here(steps=3)
    output = project.here(steps=4)
    assert "after 72 rows" in output
    assert "code has changed" not in output
    assert not project.incidents
    assert_same_run(project, from_file)
    assert "finished" in project.here("status", "run")


FAULTS = {
    "raised": ("1 / 0", "ZeroDivisionError"),
    "overdue": ("time.sleep(600)", "tasks.py"),
    "died": ("os._exit(7)", "exited with code 7"),
}


@pytest.mark.parametrize("kind", sample_of(list(FAULTS), "raised"))
def test_a_stream_that_fails_once_is_named_and_restarted_at_the_same_row(project, from_file, kind):
    statement, evidence = FAULTS[kind]
    stream(project, each=once(statement))
    project.here(deadlines={"reward": 4} if kind == "overdue" else None)
    assert "tasks.py:rows" in project.incident(f"stream-{kind}")
    assert evidence in project.incident(f"stream-{kind}")
    assert_same_run(project, from_file)


@slow
def test_a_stream_that_keeps_failing_is_given_up_on_and_resumes_once_fixed(project, from_file):
    stream(project, each="assert n != 70, 'no such task'")
    output = project.here(code=3, recovery={"restarts": 1})
    assert "Asked for row 71" in output
    assert "assert n != 70" in project.incident("gave-up-stream")
    stream(project)
    project.here()
    assert_same_run(project, from_file)


@slow
@pytest.mark.parametrize(
    "at",
    ["headway.store.journal:Journal.write", "headway.learner.optimizer:Optimizer.step"],
    ids=["controller", "learner"],
)
@pytest.mark.parametrize("held", [False, True], ids=["named", "generator-object"])
def test_a_killed_process_loses_no_row(project, from_file, at, held):
    stream(project)
    (project.folder / "script.py").write_text("import headway, tasks\nheadway.train('run.toml', data=tasks.rows())")
    prefix = ["sh", "-c", 'exec "$0" script.py'] if held else ()
    project.run(faults=[{"at": at, "call": 4, "do": KILL}], prefix=prefix)
    assert len(project.incidents) == 1
    assert_same_run(project, from_file)


def test_a_generator_object_resumes_if_a_new_one_gives_the_same_rows(project, from_file, capsys):
    def from_a_database():  # whose connection works only in the thread that made it
        database = sqlite3.connect(":memory:")
        yield from numbered(database.execute("select ?", [n]).fetchone()[0] for n in itertools.count())

    train(project, data=from_a_database(), steps=3)
    assert "cannot rewind the stream from_a_database" in capsys.readouterr().out
    train(project, data=from_a_database())
    assert_same_run(project, from_file)


def test_a_generator_that_has_moved_on_is_not_skipped_and_its_end_saves_the_weights(project, capsys):
    rows = numbered(range(100))
    train(project, data=rows, steps=1)
    with pytest.raises(headway.GaveUpError, match=r"At step 3.* ran dry.* Its last 12 rows .*of step 2 are saved"):
        train(project, data=rows)
    assert "cannot be skipped ahead" in capsys.readouterr().out
    assert "stream-changed" in project.incidents
    assert trained_on(project) == prompts([*range(24), *range(64, 88)])
    assert headway.open_run(project.out).metrics()[-1]["step"] == 2
    project.here("export", "run", "exported")
    assert (project.folder / "exported/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_with_lag_a_stream_ends_the_run_at_the_first_step_that_it_cannot_fill(project):
    project.reward("def low(completion_ids): time.sleep(0.3); return plain(completion_ids)")
    with pytest.raises(headway.GaveUpError, match=r"At step 4.* ran dry.* Its last 5 rows .*of step 3 are saved"):
        train(project, data=numbered(range(77)), max_lag=2)
    assert sorted(trained_on(project)) == sorted(prompts(range(72)))


@slow
@pytest.mark.parametrize("fault", ["hangs", "raises"])
def test_a_generator_object_that_fails_is_named_with_its_stack(project, fault):
    released = threading.Event()

    def unlucky():
        yield from numbered(range(70))
        released.wait(600) if fault == "hangs" else [][0]

    with pytest.raises(headway.GaveUpError, match=r"Asked for (row 71|rows from row 65 on), the stream unlucky"):
        train(project, data=unlucky(), deadlines={"reward": 4})
    released.set()
    assert "in unlucky" in project.incident("gave-up-stream")
    assert trained_on(project) == prompts(range(48))


@slow
def test_a_stream_that_differs_each_time_says_so_at_the_start_and_at_the_resume(project):
    stream(project, "def rows():\n    for n in itertools.count(): yield f'{n} {uuid.uuid4().hex[:6]}'")
    assert "gave other rows" in project.here(steps=1)
    before = trained_on(project)
    assert "cannot be skipped ahead" in project.here(steps=2)
    assert trained_on(project)[:24] == before
    assert [int(prompt.split()[0]) for prompt in trained_on(project)] == 2 * list(range(24))


@slow
def test_a_rewritten_stream_starts_from_its_first_row_and_then_resumes_exactly(project):
    stream(project)
    project.here(steps=1)
    stream(project, each="n += 1000")
    assert "cannot be skipped ahead" in project.here(steps=2)
    assert "cannot be skipped ahead" not in project.here(steps=3)
    assert trained_on(project) == prompts([*range(24), *range(1000, 1048)])


def test_rows_that_differ_from_the_journal_are_reported(project):
    stream(project)
    project.here(steps=3)
    stream(project, each="n += 1000 * (n > 65)")
    assert "Row 69 of the stream" in project.here(steps=4)
    assert "may be repeated or left out" in project.incident("stream-changed")
    assert trained_on(project) == prompts([*range(72), *range(1072, 1096)])


@slow
def test_a_damaged_journal_rewinds_the_stream(project, from_file):
    stream(project)
    project.here(steps=3, checkpoint={"every": 2, "keep": 5})
    (project.out / "episodes/step-000003.parquet").write_bytes(b"torn")
    for path in (project.out / "checkpoints").glob("*3"):
        path.rename(project.folder / "gone")
    project.here(steps=4)
    assert_same_run(project, from_file)


@slow
def test_a_stream_that_ends_is_started_again_and_resumes_in_a_later_epoch(project):
    epochs = """
        epochs = itertools.count()
        def rows():
            epoch = next(epochs)
            return [f"Row {100 * epoch + n} says" for n in range(10)]
    """
    stream(project, epochs)
    project.here(steps=1)
    project.here(steps=2)
    assert trained_on(project) == prompts(100 * (n // 10) + n % 10 for n in range(48))
    assert not project.incidents


def test_later_rows_are_checked_and_named_by_their_place(project):
    source = """
        def rows():
            odd = {65: {"text": "No prompt"}, 66: {"prompt": "long " * 99}, 67: {"prompt": "Row 67 says", "new": 1}}
            for n in itertools.count():
                yield odd.get(n, {"prompt": f"Row {n} says", "n": n})
    """
    stream(project, source)
    project.reward(
        "def low(completion_ids, n, **others):\n    assert 'new' not in others\n    return plain(completion_ids)"
    )
    output = project.here(steps=3, max_prompt_tokens=40, shuffle=True)
    assert 'tasks.py:rows, row 66 has no column "prompt"' in project.incident("row-skipped")
    assert "tasks.py:rows, row 67. Raise max_prompt_tokens" in output
    assert 'row 68 has a column "new"' in output
    assert "shuffle has no effect" in output
    assert project.incidents == ["row-skipped"]
    assert trained_on(project) == prompts([*range(65), *range(67, 74)])


REFUSALS = {
    "epochs": (None, {"steps": None, "epochs": 2}, "Replace epochs with steps"),
    "no steps": (None, {"steps": None}, "Set steps"),
    "share": (None, {"eval": {"share": 0.1}}, "eval.share needs all the rows"),
    "mixture": (None, {"data": ["data.jsonl", "tasks.py:rows"]}, "cannot be one of several sources"),
    "no file": (None, {"data": "task.py:rows"}, "There is no file"),
    "no name": (None, {"data": "tasks.py:row"}, 'Did you mean "rows"'),
    "no module": (None, {"data": "no_such_module:rows"}, "could not be imported"),
    "bad row": ("rows = ['Fine', 7]", {}, "tasks.py:rows, row 2 is not an object"),
    "no rows": ("def rows(): yield from ()", {}, "has no rows"),
    "not rows": ("def rows(): return {'prompt': 'Hi'}", {}, "gave a value of type dict"),
    "raises": ("def rows():\n    yield 'Fine'\n    raise KeyError('x')", {}, "Asked for row 2"),
    "endless held-out": (None, {"eval": {"data": "tasks.py:rows"}}, "Say with eval.limit"),
    "random held-out": ("def rows(): yield uuid.uuid4().hex", {"eval": {"data": "tasks.py:rows"}}, "Seed what is"),
}


@pytest.mark.parametrize("case", sample_of(list(REFUSALS), "epochs", "share", "mixture", "bad row", "raises"))
def test_what_cannot_work_is_refused_with_the_fix(project, case):
    source, settings, message = REFUSALS[case]
    stream(project, source)
    assert message in project.here(code=2, **settings)


@slow
def test_a_file_and_a_stream_do_not_resume_each_other(project):
    project.write_rows("data.jsonl", numbered(range(96)))
    stream(project)
    project.here(steps=1)
    assert "data is not the same" in project.here(code=2, steps=2, data="data.jsonl")


@slow
def test_check_and_eval_read_streams(project):
    stream(project, ENDLESS.format(each="pass") + "def held_out(): return map('Held {}'.format, itertools.count())")
    project.settings |= {"data": "tasks:rows", "eval": {"data": "tasks.py:held_out", "limit": 3}, "steps": 1}
    assert "a stream of rows with columns prompt, n; 3 held out" in project.here("check", "run.toml")
    project.here()
    output = project.here("eval", "run", "--json")
    result = json.JSONDecoder().raw_decode(output[output.index("{") :])[0]
    assert [reply["prompt"] for reply in result["replies"]] == ["Held 0", "Held 1", "Held 2"]
    assert result["reward"] == project.metrics[-1]["eval_reward"]
    assert "has changed" not in output


@slow
@pytest.mark.parametrize("kind", ["function", "IterableDataset", "unpicklable"])
def test_python_takes_functions_and_iterables(project, from_file, kind):
    lock = threading.Lock()

    def rows():
        return ({"prompt": f"Row {n} says", "n": n} for n in itertools.count())

    def locked():
        with lock:
            return rows()

    data = {"function": rows, "unpicklable": locked}.get(kind)
    data = data or pytest.importorskip("datasets").Dataset.from_list(list(numbered(range(96)))).to_iterable_dataset()
    assert (Stream.of(data).key is None) == (kind != "unpicklable")
    train(project, data=data)
    assert_same_run(project, from_file)


@slow
def test_a_generator_object_can_be_held_out(project):
    run = train(project, steps=1, eval=headway.Eval(data=numbered(itertools.count(500)), limit=2))
    assert [episode.prompt for episode in run.episodes(0, held_out=True)] == prompts([500, 501])


@slow
def test_pictures_come_through_a_stream(project, tiny):
    (project.folder / "a.png").write_bytes(vision.png(0))
    source = """
        from PIL import Image
        def rows():
            for n in itertools.count():
                yield {"prompt": f"<image> {n}", "image": None if n == 65 else Image.open("a.png").rotate(n)}
    """
    stream(project, source)
    output = project.here(model=tiny(next(iter(vision.FAMILIES))), steps=3, chat=True)
    assert "row 66 has <image> in its prompt, but no picture" in output
    project.here(steps=4)
    assert project.incidents == ["row-skipped"]


def test_a_file_with_such_a_name_is_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"model": "-", "rewards": ["length"], "data": "tasks:rows"}
    assert isinstance(schema.load(None, settings).data, Stream)
    (tmp_path / "tasks:rows").touch()
    assert schema.load(None, settings).data == str(tmp_path / "tasks:rows")


def read_all(reader, start, count, **options):
    while True:
        reading = reader.read(ReadRows(start=start, count=count, **options))
        if reading.ended or reading.missing or reading.position >= start + count:
            return reading


@given(st.integers(1, 9), st.lists(st.tuples(st.integers(0, 12), st.integers(0, 6)), max_size=6))
def test_a_row_depends_only_on_its_position_and_can_be_read_again(length, moves):
    reader = StreamReader(range(length))
    first = read_all(reader, 0, 4, first=True).rows
    assert [row.row for row in first] == list(range(min(4, length)))
    start = 0
    for skipped, count in moves:
        start += skipped
        for _ in range(2):
            rows = read_all(reader, start, count, keep_from=start, skip=True).rows
            assert [(row.number, row.row) for row in rows] == [(n % length,) * 2 for n in range(start, start + count)]
        start += count
    assert read_all(reader, 0, 4, first=True).rows == first


def test_skipping_past_the_end_of_a_one_shot_stream_ends():
    assert read_all(StreamReader(iter("abc")), 10, 0, skip=True).ended


def test_an_endless_stream_is_read_in_flat_memory():
    reader = StreamReader(str(n) * 1000 for n in itertools.count())
    tracemalloc.start()
    try:
        for start in range(0, 5000, 10):  # 20 MB of rows
            assert len(read_all(reader, start, 10, keep_from=start).rows) == 10
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
