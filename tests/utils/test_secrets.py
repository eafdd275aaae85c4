"""Secrets are hidden where text is shown or stored, and nothing is ever computed with a hidden value."""

import json
import re
import tomllib

import pytest
import tomli_w

import headway
from headway.utils import text
from headway.workers.values import value_of

KEYED = (
    "def low(completions, answer_key, extra=5): return [float(answer_key == 'gold') + (extra or 0)] * len(completions)"
)


def reward_of(output):
    return json.loads(output[output.index("{\n") :])["reward"]


def everything_in(folder):
    """Return the run folder's bytes, with the journal uncompressed."""
    run = headway.open_run(folder)
    journal = repr([run.episodes(step) for step in range(1, run.step + 1)]).encode()
    return journal + b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_eval_computes_with_the_arguments_that_training_did(project):
    project.reward(KEYED)
    project.here(rewards=[{"use": "rewards.py:low", "args": {"answer_key": "gold"}}], steps=1)
    assert reward_of(project.here("eval", "run", "--data", "data.jsonl", "--json")) == project.metrics[0]["reward"] == 6


def test_a_value_that_an_older_run_hid_is_asked_for(project, monkeypatch):
    project.reward(KEYED)
    prompt = "Say: password = hunter22"
    project.here(rewards=[{"use": "rewards.py:low", "args": {"answer_key": "gold"}}], steps=1, system_prompt=prompt)
    stored = tomllib.loads((path := project.out / "config.toml").read_text())
    stored["rewards"][0]["args"]["answer_key"], stored["system_prompt"] = "[redacted]", "Say: password = [redacted]"
    path.write_text(tomli_w.dumps(stored))

    words = ("eval", "run", "--data", "data.jsonl", "--json")
    asked = re.findall(r"HEADWAY_\w+", project.here(*words, code=2))
    assert sorted(asked) == ["HEADWAY_REWARDS_LOW_ARGS_ANSWER_KEY", "HEADWAY_SYSTEM_PROMPT"]
    monkeypatch.setenv("HEADWAY_REWARDS_LOW_ARGS_ANSWER_KEY", "gold")
    assert reward_of(project.here(*words, "--system_prompt", prompt)) == 6
    project.here("export", "run", "exported")
    assert "warning" not in project.here(steps=2)


def test_python_values_in_args_come_back_as_they_were_or_are_asked_for(project):
    from kit import inline

    project.reward(KEYED)
    use, given = f"{project.folder / 'rewards.py'}:low", {"model": project.settings["model"], "data": ["a"], "steps": 1}
    given["sampling"] = {"max_new_tokens": 2}
    with inline.running():
        run = headway.train(**given, out=project.out, rewards=[{"use": use, "args": {"answer_key": "", "extra": None}}])
        assert headway.evaluate(run.path, data=["a"])["reward"] == run.metrics()[0]["reward"] == 0
        run = headway.train(**given, out=project.folder / "b", rewards=[{"use": use, "args": {"answer_key": {1, 2}}}])
        with pytest.raises(headway.InputError, match=r"rewards\.low\.args\.answer_key was a Python object"):
            headway.evaluate(run.path, data=["a"])


def test_secrets_in_the_settings_reach_no_file_and_no_terminal(project):
    args = {"auth": "open-sesame", "api_key": "plain words", "openai_key": "Zq81LmXw02PkRt55"}
    args["url"] = "https://user:in-the-url@example.invalid/v1?key=in-the-query"
    project.reward(
        "def low(completion_ids, n, auth, api_key, openai_key, url):\n"
        "    print(said := f'{auth} {api_key} {openai_key} {url}')\n"
        "    if n[0] == 3: raise ValueError(f'refused {said}')\n"
        "    return plain(completion_ids)"
    )
    output = project.run(rewards=[{"use": "rewards.py:low", "args": args}]).output
    output += project.run("report", "run").output
    assert "refused [redacted] [redacted] [redacted] https://" in output
    written = everything_in(project.out) + output.encode()
    for secret in (*list(args.values())[:3], "in-the-url", "in-the-query"):
        assert secret.encode() not in written


@pytest.mark.parametrize(
    "words",
    [
        'password = input("Password: ")',
        "signature = inspect.signature(f)",
        "api_key = 'your-key-here'",
        "Bearer capacity",
    ],
)
def test_a_models_own_words_stay_as_they_are(words):
    assert text.safe(words) == words


@pytest.mark.parametrize(
    ("settings", "secrets"),
    [
        ({"model": "/models/hf_qwen2_5_instruct_large", "data": "sk-learn-questions-and-answers.csv"}, set()),
        ({"args": {"eos_token": "<|endoftext|>", "key": "answer", "max_tokens": 5, "author": "anonymous"}}, set()),
        ({"judge": {"key_env": "JUDGE_KEY"}, "mcp": [{"headers_env": {"Authorization": "MY_VARIABLE"}}]}, set()),
        ({"system_prompt": "Send the header Bearer abcdefghijk"}, set()),
        (
            {"sampler": {"args": ["--api-key", "first one", "--hf-token=second", "--seed", "1"]}},
            {"first one", "second"},
        ),
        ({"args": {"headers": {"Authorization": "Basic YQ=="}, "auth": ["ab", "cd"]}}, {"Basic YQ==", "ab", "cd"}),
    ],
)
def test_only_secrets_are_kept_out_of_the_stored_settings(settings, secrets):
    from headway.store.settings import secrets_in, storable

    assert secrets_in(settings) == secrets
    stored = repr(storable(settings))
    assert stored.count("[redacted]") == len(secrets)
    assert secrets or stored == repr(settings)


def test_a_key_that_the_reward_loads_for_itself_is_hidden(project):
    project.reward(
        "os.environ['MY_API_KEY'] = 'hunter' + 'pw-of-mine'\n"
        "print('at import', os.environ['MY_API_KEY'])\n"
        "def low(completion_ids, n, log_extra):\n"
        "    log_extra('sent', [os.environ['MY_API_KEY']] * len(n))\n"
        "    if n[0] % 4 == 0: raise ValueError(os.environ['MY_API_KEY'])\n"
        "    return plain(completion_ids)"
    )
    output = project.here(steps=1, prompts_per_step=10)
    assert "at import [redacted]" in (project.out / "logs" / "user-code.log").read_text()
    assert "ValueError: [redacted]" in output
    assert b"hunterpw" not in output.encode() + everything_in(project.out)


def test_a_cut_leaves_no_part_of_a_secret(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", key := "QWERTYUIOPASDFGHJKLZXCVBN")
    for before in range(420):
        message = "x" * before + key + "y" * (420 - before)
        shown = [text.shorten(message, 300), text.summarize(ValueError(message)), value_of(message).what]
        assert not re.search("[A-Z]{2}", text.redact(" ".join(shown)))
