"""The judge against mocks of each provider. None has been tried against the provider itself."""

import json

import pytest

import headway
from headway.rewards.judge import answers
from kit import providers
from kit.runs import sample_of
from kit.scoring import Scoring


def at(judge, provider):
    path = "/openai/deployments/wise?api-version=2024-10-21" if provider == "azure" else "/v1"
    return judge.settings | {"url": f"http://127.0.0.1:{judge.port}{path}"}


@pytest.mark.parametrize("name", providers.WORKING)
def test_it_passes_the_probe_and_scores_a_group_of_48(tmp_path, judge, name):
    judge.provider = providers.WORKING[name]
    with Scoring(tmp_path, judge=at(judge, name)) as run:
        assert run.totals(["x" * n + "y" * (48 - n) for n in range(48)]) == [n / 48 for n in range(48)]
        assert run.totals(["xx", "xy"]) == [1, 0.5]
    assert ("response_format" in judge.requests[-1]) == (name != "azure")


@pytest.mark.parametrize("name", sample_of(providers.RATE_LIMITED, "gemini", "openrouter"))
def test_a_rate_limit_is_waited_out(tmp_path, judge, name):
    with Scoring(tmp_path, judge=judge.settings) as run:
        left = [providers.RATE_LIMITED[name]] * 2
        judge.provider = lambda *_: left.pop() if left else None
        assert run.totals(["xx", "xy"]) == [1, 0.5]
    assert not left


def test_a_rate_limit_that_lasts_ends_the_run_as_an_outage(tmp_path, judge):
    with Scoring(tmp_path, judge=judge.settings, deadlines={"outage": 1}) as run:
        judge.provider = lambda *_: providers.RATE_LIMITED["gemini"]
        with pytest.raises(headway.GaveUpError, match=r"refused every request.*deadlines.outage.*your current quota"):
            run.totals(["xx", "xy"])


@pytest.mark.parametrize("name", providers.OUT_OF_QUOTA)
def test_an_exhausted_quota_is_named_in_the_providers_words(tmp_path, judge, name):
    _, body = refusal = providers.OUT_OF_QUOTA[name]
    words = (body[0] if name == "gemini" else body)["error"]["message"]
    with Scoring(tmp_path, judge=judge.settings) as run:
        judge.provider = lambda *_: refusal
        with pytest.raises(headway.GaveUpError, match=f"no quota left.*{words}"):
            run.totals(["xx", "xy"])
    with pytest.raises(headway.InputError, match=f"no quota left.*{words}"), Scoring(tmp_path, judge=judge.settings):
        pass


@pytest.mark.parametrize("kept", [4096, 2050])
def test_a_prompt_that_ollama_has_cut_gives_no_verdict(tmp_path, judge, kept):
    with Scoring(tmp_path, judge=judge.settings) as run:
        message = {"content": '{"1": 1, "2": 0}'}
        body = {"choices": [{"message": message}], "usage": {"prompt_tokens": kept}, "system_fingerprint": "fp_ollama"}
        judge.provider = lambda *_: (200, body)
        assert None not in run.totals(["xx", "xy"])
        assert run.totals(["x" * 10_000, "y" * 10_000]) == [None, None]
    assert "OLLAMA_CONTEXT_LENGTH" in run.notes.text


def test_answers_in_other_shapes():
    def read(status, body, **headers):
        return answers.read(status, headers, json.dumps(body).encode())

    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "{"}]}, {"type": "text", "text": "{}"}]
    assert read(200, {"choices": [{"message": {"content": parts}}]}).text == "{}"
    with pytest.raises(answers.RefusedError):
        read(*providers.error(429, "Request too large on tokens per min (TPM): Limit 30000, Requested 40000."))
    with pytest.raises(answers.StatusError, match="Overloaded"):
        read(200, {"choices": [providers.error(502, "Overloaded", code=502)[1]]})
    with pytest.raises(answers.BusyError) as busy:
        read(*providers.RATE_LIMITED["azure"], **{"retry-after-ms": "1500", "retry-after": "2"})
    assert busy.value.seconds == 1.5
