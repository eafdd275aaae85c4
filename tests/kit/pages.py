"""The report in headless Chromium, and run folders for it to show."""

import contextlib
import json
import re
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

import headway
from headway.report import page as report_page
from headway.store.journal import Journal
from headway.types import Score

QUIET = "gpu quic background-networking component-update sync".split()
DESKTOP = {"viewport": {"width": 1300, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
expect.set_options(timeout=8_000)


@contextlib.contextmanager
def chromium():
    """Playwright holds this thread's event loop, so a browser must not outlive its module of tests."""
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=[f"--disable-{name}" for name in QUIET])
        yield browser
        browser.close()


@contextlib.contextmanager
def watched_page(browser, device=DESKTOP):
    """Yield a page that may raise no error, and ask nothing of the network."""
    page, problems = browser.new_page(**device), []

    def logged(message):
        if message.type == "error" and "status of 503" not in message.text:  # a test makes the server refuse
            problems.append(message.text)

    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", logged)
    page.on("request", lambda r: re.match("file:|data:|http://127.0.0.1:", r.url) or problems.append(r.url))
    yield page
    page.close()
    assert problems == []


def open_file(page, *runs):
    path = runs[0] / "report.html"
    report_page.write([headway.open_run(run) for run in runs], path)
    page.goto(path.as_uri())


def serve(project, run):
    """Return the command that serves the run, and its address."""
    server = project.start("report", run, "--serve")
    server.expect("is live at")
    return server, re.search(r"http://127.0.0.1:\d+/", server.output)[0]


def chart(page, title):
    """Return a chart, once it is in view and drawn."""
    plot = page.get_by_role("img", name=f"{title}, by step", exact=True)
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    expect(plot.locator(".main-svg").first).to_be_attached()
    return plot


def drawn(page, title):
    """Return the traces of a chart."""
    return chart(page, title).evaluate("plot => plot.data")


def place(page, title, step, value=None):
    """Return where a chart shows that value of a step, or without a value, the step's incidents."""
    return chart(page, title).evaluate(
        """(plot, [step, value]) => {
            const [{ xaxis, yaxis, yaxis2 }, box] = [plot._fullLayout, plot.getBoundingClientRect()];
            const y = value === null ? yaxis2._offset + yaxis2.l2p(0.98) : yaxis._offset + yaxis.l2p(value);
            return [box.left + xaxis._offset + xaxis.l2p(step), box.top + y];
        }""",
        [step, value],
    )


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()


def write_metrics(run, lines):
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def set_metrics(name, reward, *, levels=0):
    """Return the metrics of an evaluation set, with a breakdown into that many levels."""
    measures = {"reward": reward, "reward_low": reward - 0.125, "reward_high": reward + 0.125}
    measures |= {"pass@1": reward, "pass@4": reward + 0.0625, "pass@16": reward + 0.25}
    measures |= {f"level={level}/reward": level / 1000 for level in range(levels)}
    return {f"eval/{name}/{measure}": value for measure, value in measures.items()}


def write_fork(parent, folder, step, lines):
    """Make a run that was forked from `parent` at that step, with these metrics after it."""
    batch = Journal(parent).replay(1)
    shutil.copytree(parent, folder, ignore=shutil.ignore_patterns("episodes", "checkpoints", "final"))
    (folder / "fork.json").write_text(json.dumps({"run": str(parent), "step": step}))
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"steps": lines[-1]["step"]}))
    write_metrics(folder, lines)
    Journal(folder).write(step, marked(batch.groups, f"{folder.name} held out"))
    for line in lines[1:]:
        write_step(folder, line["step"], batch)
    return folder


def marked(groups, mark):
    """Return the groups with replies that say where they belong: "MARK, group 0"."""
    return [replace(group, texts=[f"{mark}, group {n}"] * len(group.texts)) for n, group in enumerate(groups)]


def write_step(run, step, batch, failure=None):
    """Journal a marked copy of a round. A failure goes to the last reply of its last group."""
    groups = marked(batch.groups, f"{run.name} at step {step}")
    if failure:
        groups[-1] = replace(groups[-1], scores=[*groups[-1].scores[:-1], Score(total=None, failure=failure)])
    Journal(run).write(step, groups, replace(batch.metadata, step=step))
