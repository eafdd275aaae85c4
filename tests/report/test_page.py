"""The report, in headless Chromium."""

import json
import re
import shutil
import signal
from dataclasses import replace

import httpx
import pytest
from playwright.sync_api import expect

from headway import content
from headway.events import Incident
from headway.picture import Picture, PlacedPicture
from headway.store import incidents
from headway.store.journal import Journal
from headway.store.metrics import MetricsLog
from kit import pages
from kit.models import call
from kit.pages import chart, drawn, open_file, place, write_metrics, write_step
from kit.vision import png

MARKUP = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!--"
RAISING = """
def low(completions, n):
    if n[0] == 4:
        return [{}["gold"]]
    if n[0] in (0, 3):
        return [int(f"row {n[0]}")]
    return [str(messages).count("x") / 10 for messages in completions]
"""


def record(run, step, summary="The reward low raised."):
    """Record an incident while that step is under way."""
    (run / "metrics.jsonl").write_text(json.dumps({"step": step - 1}) + "\n")
    stack = {"Stack": "in low, on line 3"}
    advice = "Run `headway check`."
    incidents.record(run, Incident(kind="reward", summary=summary, action="Left out.", advice=advice, evidence=stack))


def test_two_runs_are_compared_and_all_their_text_stays_text(project, run, page):
    other = shutil.copytree(run, project.folder / "<img src=x onerror=alert(1)>")
    (other / "config.toml").write_text((run / "config.toml").read_text().replace("seed = 0", "seed = 7"))
    journal, log = Journal(run), MetricsLog(run)
    batch = journal.replay(6)
    group = batch.groups[0]
    call = {"type": "function", "function": {"name": "search", "arguments": {"for": MARKUP}}}
    result = {"role": "tool", "name": MARKUP, "content": "3 hits"}
    said = [{"role": "assistant", "content": MARKUP, "tool_calls": [call]}, result]
    group.completions[2] = replace(group.completions[2], messages=said)
    group.scores[2] = replace(group.scores[2], total=9.0, extras={"judge": f"Best, as {MARKUP}"}, failure=MARKUP)
    journal.write(6, batch.groups, batch.metadata)
    incidents.record(
        run, Incident(kind="reward-overdue", summary=MARKUP, action=MARKUP, advice=MARKUP, evidence={MARKUP: MARKUP})
    )
    log.append({"step": 7, "reward": None, f"logged/{MARKUP}": 1.5})

    project.run("report", run, other)
    page.goto((project.folder / "report.html").as_uri())
    first, second, *_, marks = drawn(page, "Reward")
    assert first["y"] == second["y"] == [line["reward"] for line in project.metrics[:6]]
    assert set(marks["x"]) == {7, None}
    learning = next(trace for trace in drawn(page, "run") if trace["name"] == "learning")
    assert learning["y"][:6] == pytest.approx([line["learn_seconds"] for line in project.metrics[:6]], rel=1e-5)

    expect(page.locator(".episode")).to_have_count(4)
    best = page.locator(".episode").first
    for text in (MARKUP, f"search({json.dumps({'for': MARKUP})})", "3 hits", f"the judge's reasonBest, as {MARKUP}"):
        expect(best).to_contain_text(text)
    expect(page.locator("#incident-list summary").last).to_contain_text(MARKUP)
    expect(page.locator("#setting-tables table").first.locator("td")).to_have_text(["seed", "0", "7"])

    page.mouse.click(*place(page, "Reward", 2, project.metrics[1]["reward"]))
    expect(page.locator("#step-shown")).to_have_text("2")
    page.get_by_text("All other metrics").click()
    expect(page.locator("#other-charts")).to_contain_text(f"logged/{MARKUP}")
    assert page.evaluate("[window.ran ?? null, document.images.length]") == [None, 0]


def test_a_real_run_shows_its_tool_calls_its_judge_and_each_error_with_its_own_stack(calling, judge, page):
    project = calling(call("add", a=1, b=2))
    (project.folder / "tools.py").write_text('def add(a: int, b: int) -> int:\n    """Add."""\n    return a + b\n')
    project.reward(RAISING)
    project.here(
        tools=["tools.py:add"], judge=judge.settings, steps=1, prompts_per_step=10, recovery={"max_failed": 0.5}
    )
    open_file(page, project.out)

    for error, own, foreign in (("KeyError", '{}["gold"]', "int("), ("ValueError", "int(", '{}["gold"]')):
        card = page.locator("#incident-list .card").filter(has_text=re.compile(rf"low-raised \d+×[^.]*{error}"))
        assert card.count() == 1, page.locator("#incident-list").inner_text()
        card.locator("summary").click()
        assert own in card.inner_text()
        assert foreign not in card.inner_text()
        card.get_by_role("button", name="1", exact=True).click()
        expect(page.locator(".episode .failure")).to_contain_text([error] * 4)
        expect(page.locator(".episode").first).to_be_in_viewport()

    shown = ""
    for index in range(10):
        page.locator("#pick-group").select_option(index=index)
        shown += page.locator("#episodes").inner_text()
    for text in ('add({"a": 1, "b": 2})', "result of add\n3", "the judge's reason\ncounted"):
        assert text in shown


@pytest.fixture
def edited(run, page):
    """edited(texts, totals, ...) opens the run with those replies in the first group of its last step."""

    def open_with(texts=(), totals=(), messages=None, extras=None):
        batch = Journal(run).replay(6)
        group = batch.groups[0]
        group.texts[: len(texts)] = texts
        group.scores[: len(totals)] = [replace(group.scores[0], total=x, extras=extras or {}) for x in totals]
        group.completions[-1] = replace(group.completions[-1], messages=messages)
        Journal(run).write(6, batch.groups, batch.metadata)
        open_file(page, run)
        expect(page.locator(".episode")).to_have_count(4)

    return open_with


def test_the_models_words_are_shown_whole_and_as_written(edited, page):
    code, long = 'password = input("Password: ")\nheaders = {"Authorization": "Bearer YOUR_TOKEN"}', "so " * 9000
    edited(texts=[code, long, "a\x1b and a\\x1b\u202e", "plain"])
    shown = page.locator(".episode .messages pre").all_text_contents()
    assert code in shown
    assert long in shown
    assert "aU+001B and a\\x1bU+202E" in shown
    expect(page.locator(".control")).to_have_count(2)


@pytest.mark.parametrize(("answer", "shown"), [("42", "answer\n42"), ("", "No answer.")])
def test_a_thought_is_shown_once_as_text_and_apart_from_the_answer(edited, page, answer, shown):
    parts = {"reasoning_content": "Is <b>it</b> 41?", "answer_content": answer}
    edited(messages=[{"role": "assistant", "content": f"<think>Is <b>it</b> 41?</think>{answer}", **parts}])
    assert page.locator(".messages:has(.thought)").inner_text() == f"thought\nIs <b>it</b> 41?\n{shown}"


def test_rewards_are_shown_as_they_are(run, edited, page):
    write_metrics(run, [{"step": 1, "reward": 1803.0}, {"step": 2, "reward": 0.99999951}])
    edited(totals=[1803, 1804, 0.99951, 1803.0001])
    assert page.locator(".episode b").all_inner_texts() == ["1804", "1803.0001", "1803", "0.99951"]
    assert "1803 → 0.9999995" in page.locator("#runs").inner_text()


def test_a_result_names_its_tool_and_a_judges_reason_is_no_taller_than_a_reply(edited, page):
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in ("search", "count")]
    results = [{"role": "tool", "tool_call_id": "count", "content": "3"}, {"role": "tool", "name": "search"}]
    said = [{"role": "assistant", "content": "", "tool_calls": calls}, *results]
    edited(totals=[1], messages=said, extras={"judge": "It is good.\n" * 300})
    named = page.locator(".tool .role").all_inner_texts()
    height = page.locator(".extra").bounding_box()["height"]
    assert (named, height < 420) == (["result of count", "result of search"], True)


def test_an_incident_is_shown_as_text_and_not_as_markdown(run, page):
    record(run, 3, "The reward got <b> in [a](b).")
    open_file(page, run)
    page.locator("#incident-list summary").first.click()
    shown = page.locator("#incident-list").inner_text()
    assert not re.search(r"[#`\\]", shown)
    for text in ("got <b> in [a](b).", "Left out.", "Run headway check.", "Stack\nin low, on line 3"):
        assert text in shown


def test_hovering_gives_the_steps_own_value_and_labels_the_smoothed_one(run, page):
    write_metrics(run, [{"step": step, "reward": 7.25 if step == 90 else 1} for step in range(1, 151)])
    open_file(page, run)
    page.mouse.move(*place(page, "Reward", 90, 7))
    expect(page.locator("#main-charts")).to_contain_text(re.compile(r"step 90\s*7\.25 \(smoothed 3\.08333\)"))


def test_a_click_opens_the_run_and_kind_of_the_line_that_was_clicked(project, run, page):
    other, batch = shutil.copytree(run, project.folder / "other"), Journal(run).replay(1)
    record(run, 5)
    for folder, reward in ((run, 1), (other, 2)):
        held_out = {step: {"eval_reward": step / reward} for step in (2, 4)}
        write_metrics(folder, [{"step": step, "reward": reward, **held_out.get(step, {})} for step in range(1, 61)])
        write_step(folder, 3, batch)
        Journal(folder).write(4, pages.marked(batch.groups, f"{folder.name} held out"))
    open_file(page, run, other)

    for title, step, value, expected in (
        ("Reward", 3, 1, "run at step 3"),
        ("Reward", 3, 2, "other at step 3"),
        ("Held-out reward", 4.6, 4, "run held out"),  # nearer to the incident's step than to its own
    ):
        page.mouse.click(*place(page, title, step, value))
        expect(page.locator("#episodes")).to_contain_text(expected)
        expect(page.locator(".episode").first).to_be_in_viewport()


def test_a_double_click_resets_the_zoom_and_picks_no_step(run, page):
    write_metrics(run, [{"step": step, "reward": step} for step in range(1, 7)])
    open_file(page, run)
    pages.drag(page, place(page, "Reward", 2.5, 3), place(page, "Reward", 3.5, 3))
    assert drawn(page, "Reward")[0]["x"] == [2, 3, 4]
    page.mouse.dblclick(*place(page, "Reward", 3, 3), delay=30)
    page.wait_for_timeout(1000)  # a click would have had its effect by now
    assert (page.locator("#step-shown").inner_text(), len(drawn(page, "Reward")[0]["x"])) == ("6", 6)


@pytest.fixture
def troubled(run):
    """A run of 234 steps, in 100 of which a reply failed."""
    batch, failing = Journal(run).replay(1), range(3, 203, 2)
    for step in range(1, 235):
        write_step(run, step, batch, f"low: raised ValueError: {step}" if step in failing else None)
    for step in failing:
        record(run, step)
    write_metrics(run, [{"step": n, "reward": n % 9, "failed_episodes": int(n in failing)} for n in range(1, 235)])
    return run


def test_a_click_on_an_incident_in_the_file_opens_its_step_at_the_failed_reply(troubled, page):
    open_file(page, troubled)
    held = page.evaluate("Object.keys(JSON.parse(document.getElementById('data').textContent).runs[0].groups)")
    assert {f"train/{step}" for step in range(3, 203, 2)} <= set(held)
    page.mouse.click(*place(page, "Reward", 101))
    expect(page.locator(".episode").first).to_contain_text("ValueError: 101")
    expect(page.locator(".episode").first).to_be_in_viewport()

    absent = next(step for step in range(2, 234) if f"train/{step}" not in held)
    page.mouse.click(*place(page, "Reward", absent, absent % 9))
    expect(page.locator("#replies-note")).to_contain_text(f"This file has no training replies of step {absent}.")


def test_many_incidents_leave_the_curve_clear_and_can_be_switched_off(run, page):
    for step in range(3, 203, 2):
        record(run, step)
    write_metrics(run, [{"step": step, "reward": step % 9} for step in range(1, 235)])
    open_file(page, run)
    plot = chart(page, "Reward")
    edges = """plot => [...plot.querySelectorAll('.scatterlayer .trace')].map(trace => {
        const { top, bottom } = trace.getBoundingClientRect();
        return { incident: trace.__data__[0].trace.name === 'incident', top, bottom };
    })"""
    traces = plot.evaluate(edges)
    assert max(t["bottom"] for t in traces if t["incident"]) < min(t["top"] for t in traces if not t["incident"])
    page.get_by_label("Mark incidents").uncheck()
    assert [trace["incident"] for trace in plot.evaluate(edges)] == [False, False]


def test_a_thinned_step_says_so_and_keeps_its_failed_reply(run, page):
    write_step(run, 6, Journal(run).replay(1), "low: raised KeyError: 'gold'")
    for step in range(1, 6):
        Journal(run).path(step).unlink()
    Journal(run).trim(Journal(run).path(6).stat().st_size - 1, needed_after=6)
    open_file(page, run)
    expect(page.locator(".episode")).to_have_count(4)
    shown = page.locator("#replies").inner_text()
    assert "thinned to one of its 2 prompts" in shown
    assert "KeyError" in shown


def test_on_a_phone_the_page_fits_and_a_swipe_on_a_chart_scrolls(run, browser):
    with pages.watched_page(browser, pages.PHONE) as page:
        open_file(page, run)
        box, before = chart(page, "Reward").bounding_box(), page.evaluate("scrollY")
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] * 0.7
        touch = page.context.new_cdp_session(page)
        for kind, rise in (("touchStart", 0), *(("touchMove", rise) for rise in range(20, 140, 20))):
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - rise}]})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        page.wait_for_timeout(1000)  # the swipe must not count as a tap either
        assert page.evaluate("scrollY") > before + 50
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert page.locator("#step-shown").inner_text() == "6"


def test_ten_thousand_steps_draw_few_points_and_lose_no_spike(project, run, page):
    line = project.metrics[-1]
    write_metrics(run, (line | {"step": n, "reward": 50 if n == 7777 else n % 7} for n in range(1, 10_001)))
    open_file(page, run)
    assert (run / "report.html").stat().st_size < 10e6
    raw = drawn(page, "Reward")[0]
    assert len(raw["x"]) <= 1000
    assert (7777, 50) in zip(raw["x"], raw["y"], strict=True)
    page.mouse.move(*place(page, "Reward", 7777, 49))
    expect(page.locator("#main-charts")).to_contain_text("step 7777")

    pages.drag(page, place(page, "Reward", 1000, 9), place(page, "Reward", 1400, 9))
    steps = drawn(page, "Reply length, tokens")[0]["x"]
    assert steps == list(range(steps[0], steps[-1] + 1))
    assert (steps[0], steps[-1]) == pytest.approx((1000, 1400), abs=40)


@pytest.fixture
def live(project, run, page):
    """live() adds a step with an incident to the served run, and returns once the page has heard of it."""
    batch = Journal(run).replay(1)
    stack = {"Stack": "in low, on line 3"}
    incident = Incident(kind="reward", summary="It raised.", action="Left out.", advice="Fix it.", evidence=stack)
    incidents.record(run, incident)
    project.server, project.url = pages.serve(project, run)
    page.goto(project.url)
    expect(page.locator("#step-shown")).to_have_text("6")

    def advance():
        step = (log := MetricsLog(run)).last + 1
        write_step(run, step, batch)
        incidents.record(run, incident)
        log.append({"step": step, "reward": 0.75})
        expect(page.locator("#runs")).to_contain_text(f"at step {step}")

    return advance


def test_the_served_page_follows_the_run_and_answers_only_to_its_own_name(project, run, page, live):
    live()
    expect(page.locator("#episodes")).to_contain_text("run at step 7")
    expect(page.locator("#runs")).to_contain_text("→ 0.75")
    assert drawn(page, "Reward")[0]["y"] == [line["reward"] for line in project.metrics]

    MetricsLog(run).rewind(6)  # and step 7 is sampled again
    batch = Journal(run).replay(1)
    Journal(run).write(7, pages.marked(batch.groups, "a second try"), batch.metadata)
    MetricsLog(run).append({"step": 7, "reward": 0.25})
    expect(page.locator("#runs")).to_contain_text("→ 0.25")
    assert drawn(page, "Reward")[0]["y"] == [line["reward"] for line in project.metrics]
    expect(page.locator("#episodes")).to_contain_text("a second try")
    page.goto("about:blank")

    with httpx.Client(base_url=project.url, trust_env=False) as client:
        assert client.get("runs", headers={"Host": "elsewhere.example"}).status_code == 403
        assert [client.get(path).status_code for path in ("config.toml", "groups/1/train/1")] == [404, 404]
        assert "has no episodes of step 99" in client.get("groups/0/train/99").json()["problem"]
        (whole,) = client.get("runs").json()
        assert whole.keys() >= {"name", "state", "step", "steps", "message", "settings", "metrics", "incidents", "kept"}
        assert client.get("runs", params={"seen": "nonsense"}).json() == [whole]
    project.server.process.send_signal(signal.SIGINT)
    project.server.finish(130)


def test_what_the_reader_has_opened_stays_while_steps_arrive_and_over_a_reload(run, page, live):
    page.locator("#incident-list summary").first.click()
    page.get_by_text("Every setting").click()
    page.locator("#pick-group").select_option(index=1)
    reading = page.locator("#prompt").inner_text()
    (run / "config.toml").write_text((run / "config.toml").read_text().replace("steps = 6", "steps = 9"))
    live()
    expect(page.locator("#incident-list summary").first).to_contain_text("2×")

    def where():
        return page.locator("#step-shown").inner_text(), page.locator("#prompt").inner_text()

    assert (page.locator("details[open]").count(), where()) == (2, ("6", reading))
    page.get_by_role("link", name="Curves").click()
    page.reload()
    expect(page.locator(".episode")).to_have_count(4)
    assert where() == ("6", reading)

    page.get_by_label("Follow the newest step").check()
    expect(page.locator("#episodes")).to_contain_text("run at step 7")
    page.locator(".episode").first.click()
    live()
    assert where()[0] == "7"


def test_a_step_that_failed_to_load_is_tried_again(page, live):
    page.route("**/groups/**", lambda route: route.fulfill(status=503, body="The disk is slow."))
    page.locator("#pick-step").fill("1")
    expect(page.locator("#replies-note")).to_contain_text("did not send this step")
    page.unroute("**/groups/**")
    expect(page.locator(".episode")).to_have_count(4)
    expect(page.locator("#replies-note")).to_be_empty()


def test_a_folder_that_is_no_run_or_a_place_that_cannot_be_written_is_refused(project, run):
    assert "is not a headway run" in project.run("report", project.folder, code=2).output
    assert "cannot be written" in project.run("report", run, "--out", run / "run.json" / "x.html", code=2).output


def test_pictures_are_shown_small_and_embedded_once(project, run, page):
    large, from_tool, from_agent, lost = (Picture.of(png(n, *size)) for n, size in enumerate([(1200, 600), *[()] * 3]))
    batch = Journal(run).replay(1)
    group = batch.groups[0]
    result = {"role": "tool", "name": "look", "content": content.of(["Seen: ", from_tool, lost])}
    completion = replace(group.completions[0], messages=[result], pictures=(PlacedPicture(from_agent, 0, 1),))
    group = replace(group, task=replace(group.task, columns={"image": large}), completions=[completion] * 4)
    for step in range(1, 7):
        write_step(run, step, replace(batch, groups=[group, group]))
    (run / "episodes/pictures" / lost.key).unlink()

    def assert_shown():
        expect(page.locator("#prompt img")).to_have_js_property("naturalWidth", 384)
        expect(page.locator("#episodes .tool img").first).to_have_js_property("naturalWidth", 24)
        expect(page.locator("#episodes img")).to_have_count(8)
        expect(page.locator("#episodes .tool").first).to_contain_text("The journal has lost this picture.")

    open_file(page, run, shutil.copytree(run, project.folder / "other"))
    assert_shown()
    data = page.locator("#data").text_content()
    assert (data.count("data:image/"), len(data) < 200_000) == (3, True)
    page.goto(pages.serve(project, run)[1])
    assert_shown()
