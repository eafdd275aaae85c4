"""`make test-peers`: agents written with real frameworks train, on exactly the tokens that were sampled."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import pytest

import headway
from kit.models import call

pytestmark = pytest.mark.slow
NO_TRACING = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true"}


@pytest.mark.parametrize("name", ["agents_sdk", "pydantic_ai", "langchain", "anthropic"])
def test_it_trains_for_two_steps_with_a_tool(calling, name):
    project = calling(call("add", a=1, b=2))
    shutil.copy(Path(__file__).with_name("framework_agents.py"), project.folder / "mine.py")
    note = "if args[0].episode is not None: print([args[0].episode, args[0].ids], file=open('sampled', 'a'))"
    spy = {"at": "headway.inference.builtin.sequence:Sequence.completion", "do": note, "times": 9999}
    settings = {"agent": f"mine.py:{name}", "steps": 2, "shuffle": False, "episodes": {"concurrency": 1}}
    project.run(faults=[spy], env=NO_TRACING, sampling={"max_new_tokens": 4}, group_size=8, **settings)

    sampled = defaultdict(list)
    for number, ids in map(json.loads, (project.folder / "sampled").read_text().splitlines()):
        sampled[number] += ids
    episodes = [episode for step in (1, 2) for episode in headway.open_run(project.out).episodes(step)]
    trained = [[n for n, flag in zip(each.token_ids, each.trained, strict=True) if flag] for each in episodes]
    assert trained == list(sampled.values())
    assert project.incidents == []
    assert all(line["updates"] and line["sampler_gap"] < 1e-4 for line in project.metrics)
    used_it = [each for each in episodes if any(m["role"] == "tool" and m["content"] == "3" for m in each.messages)]
    assert {each.row % 2 for each in used_it if len(each.sequences) == 1} == {0, 1}  # streamed and not
    print(f"\n{name}: {len(used_it)} used the tool, {sum(line.get('bad_replies', 0) for line in project.metrics)} bad")
