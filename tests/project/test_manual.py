"""The manual's scripts run, and its lists and links are complete."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import headway
from kit import inline

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read(page):
    return (ROOT / page).read_text()


def script(page, containing):
    (found,) = [block for block in re.findall(r"```python\n(.*?)```", read(page), re.S) if containing in block]
    return found


def quoted(text):
    return set(re.findall(r"`([^`\n]+)`", text))


def keywords(source, function):
    calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    (call,) = [call for call in calls if ast.unparse(call.func) == function]
    return {keyword.arg for keyword in call.keywords}


def first_column(page, heading):
    """Return the names in the first column of the table that has this heading there."""
    table = read(page).split(f"\n| `{heading}` |")[1].split("\n\n")[0]
    return {name for row in table.splitlines()[2:] for name in quoted(row.split("|")[1])}


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.S)


def anchors(path):
    """Return the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", ["README.md", "docs/from-trl.md"])
def test_the_headway_script_trains(page, tiny, tmp_path, monkeypatch):
    source = script(page, "headway.train(")
    assert MODEL in source
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    with inline.running():
        exec(source.replace(MODEL, tiny()), names)
    run = names["run"]
    assert [line["failed_episodes"] for line in run.metrics()] == [0] * 5
    assert (run.final / "adapter_config.json").exists()


def test_the_arguments_said_to_be_trls_exist():
    trl = pytest.importorskip("trl")
    page = "docs/from-trl.md"
    source = script(page, "GRPOTrainer(")
    known = {
        "GRPOConfig": {field.name for field in dataclasses.fields(trl.GRPOConfig)},
        "GRPOTrainer": set(inspect.signature(trl.GRPOTrainer).parameters),
    }
    for name, arguments in known.items():
        in_script, in_table = keywords(source, name), first_column(page, name)
        assert in_script
        assert in_table
        assert (in_script | in_table) - arguments == set()


def test_every_metric_is_described(unbroken):
    names = {re.sub("/.*", "/<name>", name) for line in unbroken.metrics for name in line}
    rows = [row for row in read("docs/metrics.md").splitlines() if row.startswith("|")]
    assert "reward" in names
    assert names - {name for row in rows for name in quoted(row.split("|")[1])} == set()


def test_every_exported_name_is_described():
    assert set(headway.__all__) - quoted(read("docs/python.md")) == set()


def test_every_anchor_in_a_link_exists():
    links = [
        (page, target, anchor)
        for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
        for target, anchor in re.findall(r"\]\(([\w./-]*)#([^)]+)\)", prose(page))
    ]
    broken = [
        f"{page.name}: {target}#{anchor}"
        for page, target, anchor in links
        if anchor not in anchors(page.parent / target if target else page)
    ]
    assert links
    assert broken == []
