"""What the plain lines, the terminal's panel and the notebook's output say of rewards, sets and forks."""

import io
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from headway.events import Notice, ProgressReport, Started, StepDone
from headway.report.display import Display
from headway.report.writer import NonBlockingWriter
from kit.pages import set_metrics

ODD = "<b>[red]\x1b[2J"
REWARDS = {"reward": 0.75, "rewards/exact": 0.5, "rewards/format": 0.25, "seconds": 2.0, "completion_tokens": 800}
EASY = "reward 0.625 (95%: 0.500 to 0.750), pass@1 0.625, pass@4 0.688, pass@16 0.875"


def shown(lines, before=()):
    stream = io.StringIO()
    display = Display(stream)
    for event in (*before, *(StepDone(metrics=line, steps=60) for line in lines), ProgressReport("")):
        display.hear(event)
    display.close()
    return stream.getvalue()


@pytest.fixture
def panel(monkeypatch):
    """panel(lines) returns all that a terminal was sent, without colours."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(NonBlockingWriter, "isatty", lambda _: True)
    monkeypatch.setattr(NonBlockingWriter, "busy", False)  # so that no frame is skipped
    return lambda lines: re.sub(r"\x1b\[[\d;]*m", "", shown(lines))


@pytest.fixture
def cell(monkeypatch):
    """cell(lines) returns the last HTML that a notebook was sent. test_notebook.py has a real kernel."""
    sent = []
    handle = SimpleNamespace(update=lambda data, raw: sent.append(data["text/html"]))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=None)))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=lambda *_, **__: handle))

    def last(lines):
        shown(lines)
        return sent[-1]

    return last


def test_plain_lines_give_each_reward_and_set_as_the_manual_shows_and_no_breakdown():
    output = shown([{"step": 20, **REWARDS, "eval_reward": 0.5, **set_metrics("easy", 0.625, levels=300)}])
    assert output.splitlines()[1] == f"  eval easy  {EASY}"
    assert f"```\n{output}```" in (Path(__file__).parents[2] / "docs/report.md").read_text()


def test_a_fork_counts_its_time_left_from_its_own_step():
    before = [Notice("Forked from runs/a at step 50."), Started(step=50, steps=60)]
    lines = [{"step": 50, "eval_reward": 0.5}, {"step": 51, "reward": 1.0, "rewards/only": 1.0, "seconds": 2.0}]
    assert shown(lines, before=before).splitlines() == [
        "Forked from runs/a at step 50.",
        "step 50/60  eval_reward 0.500",
        "step 51/60  reward 1.000  2.0 s/step  18.0 s left",
    ]


def test_the_panels_keep_each_reward_and_the_newest_evaluation_as_text(panel, request):
    first = {"step": 1, **REWARDS, **set_metrics("easy", 0.625), **set_metrics(ODD, 0.5)}
    lines = [first, {"step": 2, **REWARDS, "rewards/exact": 1.0, f"rewards/{ODD}": 0.125}]
    drawn = panel(lines).rpartition("step 2/60")[2]
    assert re.search(rf"exact +1.000 ▁█\nformat +0.250 ▁▁\n.*0.125 ▁\neval easy +{re.escape(EASY)}\n", drawn)
    assert (drawn.count(r"<b>[red]\x1b[2J"), "\x1b[2J" in drawn) == (2, False)

    html = request.getfixturevalue("cell")(lines)
    assert all(part in html for part in ('aria-label="recent exact"', "eval easy", EASY))
    assert (html.count(r"&lt;b&gt;[red]\x1b[2J"), "<b>[red]" in html) == (2, False)


def test_many_rewards_and_sets_leave_the_panel_on_one_screen(panel):
    line = {"step": 1, "reward": 1.0} | {f"rewards/r{n}": 1.0 for n in range(30)}
    for n in range(30):
        line |= set_metrics(f"s{n}", 0.5) | {f"eval/s{n}/pass@{k}": 0.5 for k in range(1, 65)}
    drawn = panel([line]).rpartition("step 1/60")[2]
    assert all(words in drawn for words in ("and 23 more rewards", "and 23 more sets", "pass@64", "now"))
    assert drawn.count("\n") < 22


@pytest.mark.parametrize("lead", ["loss", "teacher_kl"])
def test_a_run_without_rewards_leads_with_its_own_figure(panel, request, lead):
    lines = [{"step": n, "reward": None, "failed_episodes": 0, "loss": 1.0, lead: 3.0 - n} for n in (1, 2)]
    lines[1]["eval_loss"] = 2.5
    drawn = panel(lines)
    assert drawn.count(f"step 2/60  {lead} 1.0000") >= 2  # in the line that stays, and in the panel
    assert re.search(rf"{lead} +1.0000 █▁", drawn)
    assert ("eval_loss 2.5000" in drawn, re.search("reward|None|failed", drawn)) == (True, None)
    assert f'aria-label="recent {lead}"' in request.getfixturevalue("cell")(lines)
