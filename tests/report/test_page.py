"""The report, in headless Chromium."""

import json
import re
import shutil
import signal
from dataclasses import replace

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from headway.core.events import Incident
from headway.store import incidents
from headway.store.journal import Journal
from headway.store.metrics import MetricsLog

MARKUP = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!--"
QUIET = "gpu quic background-networking component-update sync".split()
expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[f"--disable-{name}" for name in QUIET])
        page, problems = browser.new_page(viewport={"width": 1300, "height": 2000}), []
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda r: re.match("file:|data:|http://127.0.0.1:", r.url) or problems.append(r.url))
        yield page
        assert problems == []
        browser.close()


@pytest.fixture
def run(project, unbroken):
    shutil.copytree(unbroken.out, project.out)
    return project.out


def drawn(page, title):
    """Return the traces of a chart, once it has been drawn."""
    plot = page.get_by_role("img", name=f"{title}, by step", exact=True)
    expect(plot.locator(".main-svg").first).to_be_attached()
    return plot.evaluate("plot => plot.data")


def test_two_runs_are_compared_and_all_their_text_stays_text(project, run, page):
    other = shutil.copytree(run, project.folder / "<img src=x onerror=alert(1)>")
    (other / "config.toml").write_text((run / "config.toml").read_text().replace("seed = 0", "seed = 7"))
    journal, log = Journal(run), MetricsLog(run)
    round_ = journal.replay(6)
    group = round_.groups[0]
    call = {"type": "function", "function": {"name": "search", "arguments": {"for": MARKUP}}}
    said = [{"role": "assistant", "content": MARKUP, "tool_calls": [call]}, {"role": "tool", "content": "3 hits"}]
    group.replies[2] = replace(group.replies[2], messages=said)
    group.scores[2] = replace(group.scores[2], total=9.0, extras={"judge": f"Best, as {MARKUP}"})
    journal.write(6, round_.groups, round_.plan)
    incidents.record(run, Incident(kind="reward-overdue", summary=MARKUP, action="Replaced it.", advice="Mend it."))
    log.append({"step": 7, "reward": None, f"logged/{MARKUP}": 1.5})

    project.run("report", run, other)
    page.goto((project.folder / "report.html").as_uri())
    first, second, *_, marks = drawn(page, "Reward")
    assert first["y"] == second["y"] == pytest.approx([line["reward"] for line in project.metrics[:6]], rel=1e-5)
    assert (marks["x"], marks["text"]) == ([7], ["reward-overdue"])
    learning = next(trace for trace in drawn(page, "run") if trace["name"] == "learning")
    assert learning["y"][:6] == pytest.approx([line["learn_seconds"] for line in project.metrics[:6]], rel=1e-5)

    expect(page.locator(".episode")).to_have_count(4)
    best = page.locator(".episode").first
    for text in (
        MARKUP,
        f"search({json.dumps({'for': MARKUP})})",
        "3 hits",
        "the judge's reason",
        f"Best, as {MARKUP}",
    ):
        expect(best).to_contain_text(text)
    expect(page.locator("#incident-list summary").last).to_contain_text(MARKUP)
    expect(page.locator("#setting-tables table").first.locator("td")).to_have_text(["seed", "0", "7"])

    plot = page.get_by_role("img", name="Reward, by step", exact=True)
    plot.locator(".scatterlayer .point").nth(1).click(force=True)
    expect(page.locator("#step-shown")).to_have_text("2")
    page.get_by_text("All other metrics").click()
    expect(page.locator("#other-charts")).to_contain_text(f"logged/{MARKUP}")
    assert page.evaluate("[window.ran ?? null, document.images.length]") == [None, 0]


def test_ten_thousand_steps_draw_few_points_and_lose_no_spike(project, run, page):
    line = project.metrics[-1]
    lines = (line | {"step": step, "reward": 50 if step == 7777 else step % 7} for step in range(1, 10_001))
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    project.run("report", run)
    assert (run / "report.html").stat().st_size < 10e6
    page.goto((run / "report.html").as_uri())
    raw = drawn(page, "Reward")[0]
    assert len(raw["x"]) <= 1000
    assert (7777, 50) in zip(raw["x"], raw["y"], strict=True)

    page.evaluate("Plotly.relayout(document.querySelector('.plot'), {'xaxis.range[0]': 100, 'xaxis.range[1]': 120})")
    assert drawn(page, "Reply length, tokens")[0]["x"] == list(range(99, 122))


def test_the_served_page_follows_the_run_and_answers_only_to_its_own_name(project, run, page):
    server = project.start("report", run, "--serve")
    server.expect("is live at")
    url = re.search(r"http://127.0.0.1:\d+/", server.output)[0]
    page.goto(url)
    expect(page.locator("#step-shown")).to_have_text("6")
    round_ = Journal(run).replay(1)
    round_.groups[0].texts[0] = "fresh from step seven"
    Journal(run).write(7, round_.groups, round_.plan)
    MetricsLog(run).append({"step": 7, "reward": 0.75})
    expect(page.locator("#episodes")).to_contain_text("fresh from step seven")
    expect(page.locator("#runs")).to_contain_text("→ 0.75")
    assert drawn(page, "Reward")[0]["y"][-1] == 0.75
    page.goto("about:blank")

    with httpx.Client(base_url=url, trust_env=False) as client:
        assert client.get("runs", headers={"Host": "elsewhere.example"}).status_code == 403
        assert [client.get(path).status_code for path in ("config.toml", "groups/1/train/1")] == [404, 404]
        assert "has no episodes of step 99" in client.get("groups/0/train/99").json()["problem"]
    server.process.send_signal(signal.SIGINT)
    server.finish(130)


def test_a_folder_that_is_no_run_or_a_place_that_cannot_be_written_is_refused(project, run):
    assert "is not a headway run" in project.run("report", project.folder, code=2).output
    assert "cannot be written" in project.run("report", run, "--out", run / "run.json" / "x.html", code=2).output
