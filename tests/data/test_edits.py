"""One bad row costs one row, and a run goes on after rows are corrected or added."""

import json

from hypothesis import given
from hypothesis import strategies as st

import headway
from headway.data.loader import EpochLayout
from headway.data.rows import Rows
from kit import models

PICKY = "{% if messages[0].content == 'Bad' %}{{ raise_exception('No.') }}{% endif %}" + models.TEMPLATE


def trained_on(project, steps):
    run = headway.open_run(project.out)
    return [episode.prompt for step in steps for episode in run.episodes(step)[:: project.settings["group_size"]]]


def test_a_refused_row_is_skipped_and_can_be_corrected_and_rows_added(project, tiny):
    def write(texts):
        project.write_rows("data.jsonl", [{"prompt": text} for text in texts])

    texts = [f"Row {n}" for n in range(72)]
    write([*texts[:66], "Bad", *texts[67:]])
    settings = {"chat": True, "shuffle": False, "prompts_per_step": 35, "group_size": 2, "steps": 2}
    output = project.here(model=tiny(template=PICKY), chat_template_args={"unread": 1}, **settings)
    assert "data.jsonl, line 67: the chat template refused" in project.incident("*row-skipped")
    assert "chat_template_args.unread has no effect" in output
    assert trained_on(project, [1, 2]) == texts[:66] + texts[67:71]

    write([*texts, "New"])
    assert "already done its 2 steps, but not like this: the data has changed" in project.here(code=2)
    assert "has 73 rows to train on, and had 72" in project.here(steps=4)
    assert trained_on(project, [3, 4]) == [texts[71], "New", *texts[:68]]
    assert len(list(project.out.glob("cache/*.pickles"))) == 1


def test_added_rows_come_next_and_the_held_out_share_stays(project):
    rows = [{"prompt": f"Row {n}"} for n in range(22)]
    project.write_rows("data.jsonl", rows[:10])
    project.here(steps=None, eval={"share": 0.2})
    project.write_rows("data.jsonl", rows)
    assert "has changed" in project.here()
    assert sorted(trained_on(project, range(5, 11))) == sorted(row["prompt"] for row in rows[10:])

    run = headway.open_run(project.out)
    first, last = ([episode.prompt for episode in run.episodes(step, held_out=True)] for step in (0, 10))
    evaluated = json.JSONDecoder().raw_decode("{" + project.here("eval", "run", "--json").partition("{")[2])[0]
    assert first == last == [reply["prompt"] for reply in evaluated["replies"]]
    assert "has changed" not in project.here(steps=11)


@given(st.integers(1, 9), st.lists(st.tuples(st.integers(0, 20), st.integers(-3, 6)), max_size=4), st.integers(0, 3))
def test_no_epoch_repeats_or_misses_a_row_however_the_data_is_edited(rows, edits, seed):
    layout, place, epochs, fewest = EpochLayout(), 0, {}, rows
    for draws, added in [*edits, (80, 0)]:
        for _ in range(draws):
            epochs.setdefault(layout.locate(place, rows)[0], []).append(layout.row(place, rows, seed or None))
            place += 1
        if added:
            layout, rows = layout.edited(place, rows), max(1, rows + added)
            fewest = min(fewest, rows)
    assert list(epochs) == list(range(len(epochs)))
    for epoch in list(epochs.values())[:-1]:
        taken = [row for row in epoch if row is not None]
        assert len(set(taken)) == len(taken)
        assert set(taken) >= set(range(fewest))
        if all(added >= 0 for _, added in edits):
            assert sorted(taken) == list(range(len(epoch)))


def test_the_held_out_rule_keeps_every_prompt_on_its_side():
    def sides(rows, rule):
        return [{side[n]["prompt"] for n in range(len(side))} for side in rows.split(0.2, rule)]

    before = Rows([str(n) for n in range(50)], "prompt")
    rule = before.held_out_rule(0.2)
    train, held_out = sides(Rows([str(n % 200) for n in range(400)], "prompt"), rule)
    assert (held_out, len(train)) == (sides(before, None)[1], 190)


def test_other_data_is_refused_and_leaves_the_cache_as_it_was(project):
    project.here(steps=2)
    kept = sorted(project.out.glob("cache/*"))
    project.write_rows("data.jsonl", [{"prompt": f"Other {n}"} for n in range(10)])
    assert "data is not the same" in project.here(steps=3, code=2)
    assert sorted(project.out.glob("cache/*")) == kept != []
