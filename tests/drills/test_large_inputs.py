"""Sizes that real runs reach. Each drill prints its figures."""

import gzip
import json
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

import headway
from kit import pages
from kit.runs import KILL, sample_of

PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], file=open('peaks', 'a'))"
FINISH = "headway.controller.checkpoints:CheckpointManager.write_final"
MEGABYTE = 1 << 20


@pytest.fixture
def project(project):
    project.settings["deadlines"] = {}
    return project


def peaks(project):
    """Return the controller's peak memory at each firing of PEAK, in MB."""
    return [int(line) >> 10 for line in (project.folder / "peaks").read_text().split()]


def timed(work):
    began = time.monotonic()
    work()
    return f"{time.monotonic() - began:.1f} s"


@pytest.mark.parametrize("rows", sample_of([2_000, 1_000_000], 2_000))
def test_a_restart_does_not_read_the_rows_again(project, record_property, rows):
    project.write_rows("data.jsonl", ({"prompt": f"Row {n} says" + " so" * 60, "n": n} for n in range(rows)))
    reading = "headway.controller.reading:read_data"
    faults = [
        {"at": "headway.data.files:read", "do": "pass", "times": 9},
        {"at": reading, "do": "os.environ['BEGAN'] = str(time.time())", "times": 9},
        {"at": reading, "do": "print(time.time() - float(os.environ['BEGAN']), file=open('times', 'a'))"},
        {"at": "headway.store.journal:Journal.write", "call": 3, "do": f"{PEAK}; {KILL}"},
        {"at": FINISH, "do": PEAK},
    ]
    faults[2] |= {"after": True, "times": 9}
    command = project.run(faults=faults, steps=4, eval={"share": 0.001, "limit": 4})
    assert (command.fired().count("#0"), command.fired().count("#1")) == (1, 2)
    seconds = map(float, (project.folder / "times").read_text().split())
    start, restart = (f"{took:.1f} s and {peak} MB" for took, peak in zip(seconds, peaks(project), strict=True))
    size = (project.folder / "data.jsonl").stat().st_size >> 20
    record_property(f"{rows:,} rows, {size} MB", f"{start} at the start, {restart} at a restart")


@pytest.mark.slow
def test_a_folder_of_5000_steps(project, record_property):
    project.reward("import zlib\ndef low(completions): return [zlib.crc32(c.encode()) / 2**32 for c in completions]")
    project.settings |= {"sampling": {"max_new_tokens": 3}, "optimizer": {"lr": 1e-5}, "checkpoint": {}}
    for steps in range(1000, 5001, 1000):  # each within the tests' patience
        project.run(steps=steps)
    figures = {
        "status": timed(lambda: project.run("status", "run")),
        "one more step": timed(lambda: project.run(steps=5001)),
        "export": timed(lambda: project.run("export", "run", "exported")),
        "report": timed(lambda: project.run("report", "run")),
    }
    assert [line["step"] for line in project.metrics] == list(range(1, 5002))
    with pages.chromium() as browser, pages.watched_page(browser) as page:

        def open_page():
            page.goto((project.out / "report.html").as_uri())
            pages.chart(page, "Reward")
            expect(page.locator("#step-shown")).to_have_text("5001")

        figures["opening it"] = timed(open_page)
    size = sum(path.stat().st_size for path in project.out.rglob("*") if path.is_file()) >> 20
    record_property(f"5,000 steps, {size} MB", figures)


@pytest.mark.slow
def test_4096_episodes_a_step_with_one_that_fails(project, record_property):
    project.write_rows("data.jsonl", ({"prompt": f"Row {n} says", "n": n} for n in range(512)))
    project.reward(
        "def low(completion_ids, n):\n"
        "    return [float('nan') if (n[0], at) == (500, 3) else x for at, x in enumerate(plain(completion_ids))]"
    )
    size = {"prompts_per_step": 512, "group_size": 8, "sampling": {"max_new_tokens": 32}}
    project.run(steps=2, faults=[{"at": FINISH, "do": PEAK}], **size)
    assert [(line["episodes"], line["failed_episodes"]) for line in project.metrics] == [(4096, 1)] * 2
    assert len(headway.open_run(project.out).episodes(2)) == 4096
    figures = {name: f"{value:.1f}" for name, value in project.metrics[1].items() if name.endswith("seconds")}
    figures |= {"controller MB": peaks(project)[0], "report": timed(lambda: project.run("report", "run"))}
    with pages.chromium() as browser, pages.watched_page(browser) as page:
        page.goto((project.out / "report.html").as_uri())
        expect(page.locator("#pick-group")).to_contain_text("(1 failed) Row 500")
    record_property("4,096 episodes a step", figures)


def write_huge_row(path, megabytes):
    if path.suffix == ".parquet":
        table = pa.table({"prompt": ["fine", "x" * megabytes * MEGABYTE]})
        pq.write_table(table, path, compression="zstd", row_group_size=1, write_statistics=False)
        return
    head, piece = {
        "jsonl": (json.dumps({"prompt": "fine"}) + '\n{"prompt": "', "x" * MEGABYTE),
        "json": ('[\n{"prompt": [\n', f'"{"x" * MEGABYTE}",\n'),
        "csv": ('prompt\nfine\n"', "x" * MEGABYTE + "\n"),
    }[path.name.split(".")[1]]
    with gzip.open(path, "wt", compresslevel=1) as file:
        file.writelines([head, *[piece] * megabytes])


SAID = {
    "data.jsonl.gz": "line 2, is over 64 MB",
    "data.json.gz": "is one JSON array of over 256 MB",
    "data.csv.gz": "line 3: field larger than field limit",
    "data.parquet": "row 2, is over 64 MB",
}


@pytest.mark.parametrize("name", sample_of(list(SAID), "data.jsonl.gz"))
def test_a_row_larger_than_memory_is_refused_unread(project, record_property, name):
    write_huge_row(project.folder / name, 1100)
    command = project.run(data=name, code=2, prefix=["prlimit", f"--data={1024 * MEGABYTE}"])
    assert SAID[name] in command.output
    record_property(f"a row of 1.1 GB in {name}, in 1 GB", f"refused in {command.ended_at - command.started_at:.1f} s")
