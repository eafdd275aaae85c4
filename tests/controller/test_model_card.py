"""The model card of an export: what it says, what it leaves out, and that its program runs."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from headway.store import exported
from headway.store.journal import Journal
from headway.store.metrics import MetricsLog
from kit import models
from kit.runs import sample_of

SYSTEM = "Say '''x'''.\n---\nlicense: mit\n````\n# Title <script>alert(1)</script> \\ \x1b[31m"
SECRET = "hunter2-hunter2"
LOUD = models.TEMPLATE + "{% if loud %}!{% endif %}"


def parsed(folder):
    """Return the card's front matter, its Markdown tokens, and its tables' rows by their first cell."""
    card = ModelCard.load(folder / "README.md")
    tokens = MarkdownIt("commonmark").enable("table").parse(card.text)
    rows = []
    for before, token in itertools.pairwise(tokens):
        if token.type == "tr_open":
            rows.append([])
        elif before.type in ("td_open", "th_open"):
            rows[-1].append("".join(child.content for child in token.children))
    return card.data.to_dict(), tokens, {first: rest for first, *rest in rows}


def run_program(folder, monkeypatch, prompt):
    """Run the card's program beside the export, and return its variables."""
    (program,) = [token.content for token in parsed(folder)[1] if token.info == "python"]
    monkeypatch.chdir(folder.parent)
    names = {}
    exec(program.replace("Your prompt", prompt), names)
    return names


def assert_it_does_as_training_did(project, folder, monkeypatch):
    (group,) = Journal(project.out).groups(project.settings["steps"], held_out=True)
    names = run_program(folder, monkeypatch, "Held out")
    assert names["inputs"]["input_ids"][0].tolist() == group.task.prompt_ids.tolist()
    assert names["output"][0].tolist() == [*group.task.prompt_ids, *group.completions[0].ids]


def test_the_card_tells_of_the_run_and_keeps_the_users_text_as_text(project, tiny, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", SECRET)
    cached = project.folder / "hub" / "models--acme--tiny" / "snapshots" / "abc123"
    shutil.copytree(tiny(), cached)
    project.write_rows("held.jsonl", [{"prompt": "Held out"}])
    project.reward("def low(completion_ids, api_key): return plain(completion_ids)")
    reward = {"use": "rewards.py:low", "name": "a|`b` <i>", "weight": 0.5, "args": {"api_key": SECRET}}
    prompting = {"system_prompt": SYSTEM, "chat_template": LOUD, "chat_template_args": {"loud": True}}
    project.here(model=str(cached), steps=2, eval={"data": "held.jsonl"}, rewards=[reward], **prompting)
    first, _, last = project.metrics
    project.here("export", "run", "out")

    out = project.folder / "out"
    front, tokens, rows = parsed(out)
    assert front == {
        "base_model": "acme/tiny",
        "base_model_relation": "finetune",
        "library_name": "peft",
        "pipeline_tag": "text-generation",
        "tags": ["headway", "grpo", "lora"],
    }
    assert rows["Data"] == ["data.jsonl: 10 rows"]
    assert rows["Rewards"] == ["a|`b` <i> × 0.5"]
    assert rows["metric"] == ["step 0", "step 2"]
    assert list(map(float, rows["eval_reward"])) == pytest.approx([first["eval_reward"], last["eval_reward"]], abs=1e-4)
    assert [token.content for token in tokens if token.info == "text"] == [SYSTEM.replace("\x1b", "\\x1b") + "\n"]
    assert [token.tag for token in tokens if token.type == "heading_open"] == ["h1", "h2", "h2", "h2", "h2"]
    assert not [part for token in tokens for part in (token, *(token.children or ())) if "html" in part.type]
    for name in ("README.md", "headway.json"):
        text = (out / name).read_text()
        assert SECRET not in text
        assert project.folder.parent.name not in text
    assert_it_does_as_training_did(project, out, monkeypatch)


@pytest.mark.parametrize("kind", sample_of(["llama", "idefics3"], "llama"))
def test_the_program_of_a_whole_model_gives_plain_text_as_training_did(project, tiny, monkeypatch, kind):
    project.write_rows("held.jsonl", [{"prompt": "Held out"}])
    project.here(model=tiny(kind), steps=1, eval={"data": "held.jsonl"}, system_prompt="Be brief.", chat=False)
    for name, flags in {"whole": ["--merge"], "adapter": []}.items():
        project.here("export", "run", name, *flags)
        assert_it_does_as_training_did(project, project.folder / name, monkeypatch)
    assert parsed(project.folder / "whole")[0]["library_name"] == "transformers"
    assert "base_model" not in parsed(project.folder / "whole")[0]


def test_a_fork_with_sets_shows_intervals_and_says_which_step_was_scored(finished, monkeypatch):
    monkeypatch.setenv("HOME", str(finished.folder))
    monkeypatch.setenv("MY_API_KEY", SECRET)
    (finished.out / "fork.json").write_text(json.dumps({"run": str(finished.folder / "runs" / "a"), "step": 2}))
    settings = finished.out / "config.toml"
    text = settings.read_text().replace('data = "', 'data = "hf:acme/sums@train" # ', 1)
    settings.write_text(f'system_prompt = "Open {finished.folder}/db with {SECRET}"\n{text}')
    log = MetricsLog(finished.out)
    log.rewind(-1)
    for step, reward in ((2, 0.25), (3, 0.3), (4, 1803.5), (6, None)):
        interval = {"eval/hard/reward_low": 0.125, "eval/hard/reward_high": 2000} if reward else {}
        log.append({"step": step, "eval/hard/reward": reward, "eval/hard/pass@8": reward and 1, **interval})

    assert "hides a secret, or your home folder, in system_prompt" in finished.here("export", "run", "out")
    front, _, rows = parsed(finished.folder / "out")
    card = (finished.folder / "out" / "README.md").read_text()
    assert front["datasets"] == ["acme/sums"]
    assert rows["Forked from"] == ["a at step 2"]
    assert rows["metric"] == ["step 2", "step 4"]
    assert rows["eval/hard/reward"] == ["0.25 (0.125 to 2000)", "1803.5 (0.125 to 2000)"]
    assert rows["eval/hard/pass@8"] == ["1", "1"]
    assert "did not evaluate the exported step, 6" in card
    assert "Open ~/db with [redacted]" in card
    assert str(finished.folder) not in card + (finished.folder / "out" / "headway.json").read_text()


def test_the_base_is_followed_through_runs_adapters_and_exports(write, tmp_path):
    write("merged/headway.json", json.dumps({"base_model": "acme/tiny"}))
    write("adapter/adapter_config.json", json.dumps({"base_model_name_or_path": str(tmp_path / "merged")}))
    write("a/run.json", "{}")
    write("a/config.toml", f'model = "{tmp_path}/adapter"')
    write("b/run.json", "{}")
    write("b/config.toml", f'model = "{tmp_path}/a/final"')
    write("loop/adapter_config.json", json.dumps({"base_model_name_or_path": str(tmp_path / "loop")}))
    found = {name: exported.hub_ancestor(str(Path(tmp_path, name))) for name in ("b", "loop", "gone")}
    assert found == {"b": "acme/tiny", "loop": None, "gone": None}
