"""Each reward, each evaluation set, forks, and runs without rewards, in headless Chromium."""

import json
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect

import headway
from headway.report import digest
from headway.store.fork import Origin, origin_of
from headway.store.journal import Journal
from headway.store.metrics import MetricsLog
from headway.types import Score
from kit import pages
from kit.pages import chart, drawn, open_file, place, set_metrics, write_fork, write_metrics

MARKUP = "<img src=x onerror='window.ran = 1'>"


def titles(page, part):
    return page.locator(f"#{part}-charts h3").all_text_contents()


def test_each_reward_and_each_set_has_a_curve_and_a_breakdown_adds_no_charts(run, page):
    lines = [{"step": n, "reward": 3 * n, "rewards/exact": n, f"rewards/{MARKUP}": 2 * n} for n in range(1, 7)]
    for line, reward in ((lines[1], 0.25), (lines[5], 0.5)):
        line |= set_metrics("easy", reward, levels=300) | set_metrics(MARKUP, reward / 2)
    write_metrics(run, lines)
    Journal(run).write(2, pages.marked(Journal(run).groups(1), "held out"))
    open_file(page, run)

    assert titles(page, "reward") == ["rewards/exact", f"rewards/{MARKUP}"]
    assert drawn(page, f"rewards/{MARKUP}")[0]["y"] == [2, 4, 6, 8, 10, 12]
    assert (titles(page, "set"), titles(page, "other")) == (["easy: reward", "easy", f"{MARKUP}: reward", MARKUP], [])
    band, curve = drawn(page, "easy: reward")
    assert (band["x"], band["y"], curve["y"]) == ([2, 6, 6, 2], [0.125, 0.375, 0.625, 0.375], [0.25, 0.5])
    assert page.locator("#set-table tr").all_inner_texts()[:2] == [
        "set\tstep\treward\t95% interval\tpass@1\tpass@4\tpass@16",
        "easy\t6\t0.5\t0.375 to 0.625\t0.5\t0.563\t0.75",
    ]
    assert drawn(page, "easy")[0]["y"] == [0.5, 0.75]
    page.get_by_label("Measure of easy").select_option("level=250/reward")
    assert drawn(page, "easy")[0]["y"] == [0.25, 0.25]

    point = place(page, "easy: reward", 2, 0.25)
    page.mouse.move(*point)
    expect(page.locator("#set-charts")).to_contain_text("0.25 (95%: 0.125 to 0.375)")
    page.mouse.click(*point)
    expect(page.locator("#episodes")).to_contain_text("held out")
    assert page.evaluate("[window.ran ?? null, document.images.length]") == [None, 0]


def test_a_breakdown_costs_nothing_at_steps_that_were_not_evaluated(run):
    lines = [{"step": step, "reward": 1} for step in range(1, 2001)]
    write_metrics(run, [*lines, {"step": 2001, **set_metrics("easy", 0.5, levels=300)}])
    assert len(json.dumps(digest.overviews([headway.open_run(run)]))) < 60_000


def test_a_fork_is_marked_named_and_drawn_from_its_parents_curve(project, run, page):
    write_metrics(run, [{"step": step, "reward": step / 100} for step in range(1, 61)])
    parent = run.rename(project.folder / MARKUP)
    lines = [{"step": 40, "eval_reward": 0.5}, *({"step": step, "reward": 0.9} for step in (41, 42, 43))]
    fork = write_fork(parent, project.folder / "fork", 40, lines)

    open_file(page, parent, fork)
    *_, branch = drawn(page, "Reward")
    assert (branch["x"], branch["y"]) == ([40, 41], [0.4, 0.9])
    assert chart(page, "Reward").evaluate("plot => plot.layout.shapes.map(shape => shape.x0)") == [40]
    page.mouse.move(*place(page, "Reward", 40, 0.4))
    expect(page.locator("#main-charts")).to_contain_text(f"fork: forked from {MARKUP} at step 40")

    open_file(page, fork)
    expect(page.locator("#runs")).to_contain_text(f"{project.folder.name}/{MARKUP} at step 40")
    assert chart(page, "Reward").evaluate("plot => plot.layout.xaxis.range") == pytest.approx([39.5, 43.5], abs=0.1)
    assert [trace["x"] for trace in drawn(page, "Reward")] == [[41, 42, 43]]
    page.locator("#pick-step").fill("0")
    expect(page.locator("#episodes")).to_contain_text("fork at step 41")
    page.mouse.click(*place(page, "fork", 40, 0))  # its time split
    expect(page.locator("#episodes")).to_contain_text("fork held out")
    page.evaluate("location.hash = 'step=7'")
    expect(page.locator("#replies-note")).to_contain_text("This run was forked from")
    assert page.evaluate("[window.ran ?? null, document.images.length]") == [None, 0]


def test_a_parent_is_known_after_both_have_moved_but_no_namesake_is_taken_for_it(project, run):
    fork = write_fork(run, project.folder / "fork", 4, [{"step": 4}])
    (fork / "metrics.jsonl").unlink()  # it is still starting
    copy = shutil.copytree(run, project.folder / "elsewhere" / "run")

    def shown(*folders):
        last = digest.overviews([headway.open_run(folder) for folder in folders])[-1]
        return last["fork"]["parent"], last["step"]

    assert (shown(copy, run, fork), shown(copy, fork)) == ((1, 4), (None, 4))
    shutil.rmtree(run)
    assert shown(copy, fork) == (0, 4)


def test_a_missing_or_damaged_record_of_a_fork_is_none(tmp_path):
    assert origin_of(tmp_path) is None
    for text in ("{", "[]", '{"run": "/a"}', '{"run": 1, "step": 2}', '{"run": "/a", "step": true}'):
        (tmp_path / "fork.json").write_text(text)
        assert origin_of(tmp_path) is None
    (tmp_path / "fork.json").write_text(json.dumps({"run": str(tmp_path), "step": 0, "more": 1}))
    assert origin_of(tmp_path) == Origin(tmp_path, 0)


@pytest.mark.parametrize(
    ("more", "charts", "lead"),
    [
        ({"eval_loss": 3.0}, ["Loss", "Held-out loss"], "loss\n6 → 1"),
        ({"teacher_kl": 0.5}, ["KL to the teacher"], "KL to the teacher\n0.5 → 0.5"),
    ],
)
def test_a_run_without_rewards_leads_with_its_own_figure_and_has_no_failures(run, page, more, charts, lead):
    journal = Journal(run)
    for step in range(1, 7):
        batch = journal.replay(step)
        alone = [
            replace(g, completions=g.completions[:1], texts=g.texts[:1], scores=[Score(total=None)])
            for g in batch.groups
        ]
        journal.write(step, alone, batch.metadata)
    write_metrics(run, [{"step": n, "reward": None, "reward_std": None, "loss": 7 - n, **more} for n in range(1, 7)])
    open_file(page, run)
    assert (titles(page, "main"), page.locator("#runs dl").first.inner_text()) == (charts, lead)
    expect(page.locator(".episode:not(.with-failure)")).to_have_count(1)
    assert "reward" not in page.locator("main").inner_text().lower()
    expect(page.get_by_role("button", name="Best")).to_be_hidden()
    page.get_by_role("button", name="Failed").click()
    expect(page.locator("#find-note")).to_contain_text("0 failed replies.")


@pytest.mark.slow
def test_the_served_page_gains_sets_and_rewards_in_their_places(project, run, page):
    write_metrics(run, [{"step": 0, "eval_reward": 0.25, **set_metrics("easy", 0.25)}])
    page.goto(pages.serve(project, run)[1])
    page.get_by_label("Measure of easy").select_option("pass@1")
    line = {"step": 1, "reward": 3, "rewards/a": 1, "rewards/b": 2, **set_metrics("easy", 0.5, levels=2)}
    MetricsLog(run).append(line)
    expect(page.locator("#main-charts h3")).to_have_text(["Reward", "Held-out reward"])
    assert (titles(page, "reward"), drawn(page, "easy")[0]["y"]) == (["rewards/a", "rewards/b"], [0.25, 0.5])
