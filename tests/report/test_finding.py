"""Searching replies, and jumping to the best, the worst and the failed."""

from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

import headway
from headway.report import finding
from headway.report import page as report_page
from headway.store.journal import Journal
from headway.types import Parts, Score
from headway.utils import text
from kit import pages

MARKUP = "<img src=x onerror='window.ran = 1'>(a+b)*[c]$"


def rewrite(run, step, number, reply, words, score=None, *, groups=2, held_out=False, **completion):
    """Write a step with that many groups, whose replies all say "plain" and score 0.5, except for one."""
    batch = Journal(run).replay(1)
    plain = replace(batch.groups[0], texts=["plain"] * 4, scores=[Score(total=0.5)] * 4)
    odd = replace(plain, texts=[*plain.texts], scores=[*plain.scores], completions=[*plain.completions])
    odd.texts[reply] = words
    odd.scores[reply] = score or plain.scores[0]
    odd.completions[reply] = replace(odd.completions[reply], **completion)
    written = [odd if at == number else plain for at in range(groups)]
    Journal(run).write(step, written, None if held_out else replace(batch.metadata, step=step))


@pytest.fixture
def planted(run):
    """A run whose notable replies are in the middle, and beyond the 64 prompts that a step has room for."""
    rewrite(run, 2, 69, 2, "the finest", Score(total=9.0), groups=70)
    rewrite(run, 3, 68, 1, f"{'so ' * 2000}Then {MARKUP.upper()} follows", Score(total=-9.0), groups=70)
    rewrite(run, 4, 1, 3, "broken", Score(total=None, failure="low: raised KeyError"))
    rewrite(run, 5, 0, 0, "unscored", Score(total=None))
    rewrite(run, 5, 1, 1, f"held {MARKUP}", held_out=True)
    return run


def search(page, words):
    page.get_by_label("Search the replies").fill(words)
    page.keyboard.press("Enter")


def assert_jumps(page):
    for name, words, step in (("Best", "the finest", "2"), ("Worst", "follows", "3"), ("Failed", "KeyError", "4")):
        page.get_by_role("button", name=name, exact=True).click()
        expect(page.locator(".chosen")).to_contain_text(words)
        expect(page.locator(".chosen")).to_be_focused()
        expect(page.locator(".chosen")).to_be_in_viewport()
        expect(page.locator("#step-shown")).to_have_text(step)
    expect(page.locator(".hit")).to_have_count(1)


def assert_search_by_keyboard(page):
    page.keyboard.press("/")
    page.keyboard.type(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator(".hit .hint")).to_have_text(["held out, step 5, prompt 2", "step 3, prompt 69"])
    expect(page.locator(".hit mark")).to_have_text([MARKUP, MARKUP.upper()])
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".chosen mark")).to_have_text(MARKUP.upper())
    expect(page.locator(".chosen mark")).to_be_in_viewport()  # at the end of a long reply
    for key in ("Escape", "ArrowUp", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".chosen .messages")).to_have_text(f"held {MARKUP}")
    assert page.evaluate("[window.ran ?? null, document.images.length]") == [None, 0]


def test_on_a_phone_the_file_jumps_and_searches_and_says_how_much_it_holds(planted, browser):
    with pages.watched_page(browser, pages.PHONE) as page:
        pages.open_file(page, planted)
        assert_jumps(page)
        assert_search_by_keyboard(page)
        held = (65 * 2 + 2 * 5) * 4
        expect(page.locator("#find-note")).to_contain_text(f"This file holds {held} of the journal's 600 replies")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        page.get_by_label("Order").select_option("oldest")
        expect(page.locator(".hit").first).to_contain_text("step 3")
        search(page, "PLAIN")
        page.get_by_role("button", name="Show more").click()
        expect(page.locator(".hit")).to_have_count(100)


def test_a_file_with_no_room_still_has_the_best_the_worst_and_a_failed_reply(planted, page, monkeypatch):
    monkeypatch.setattr(report_page, "_CHARACTERS", 1)
    rewrite(planted, 2, 0, 0, "an earlier failure", Score(total=None, failure="timed out"), held_out=True)
    pages.open_file(page, planted)
    assert_jumps(page)
    expect(page.locator("#find-note")).to_contain_text("This file holds 1 of the journal's 2 failed replies")


@pytest.mark.slow
def test_the_served_page_looks_through_the_whole_journal(project, planted, page):
    Journal(planted).path(6).write_bytes(b"not Parquet")
    url = pages.serve(project, planted)[1]
    page.goto(url)
    assert_jumps(page)
    assert_search_by_keyboard(page)
    expect(page.locator("#find-note")).to_contain_text("whole journal: 7 steps and evaluations. Left out 1 damaged")
    page.reload()
    expect(page.locator(".chosen")).to_contain_text(f"held {MARKUP}")

    page.route("**/find/**", lambda route: route.fulfill(status=503, body="The disk is slow."))
    search(page, "plain")
    expect(page.locator("#find-note")).to_contain_text("The disk is slow.")
    page.unroute("**/find/**")
    page.get_by_role("button", name="Show more").click()
    expect(page.locator("#find-note")).to_contain_text("At least 50 replies with “plain”. Looked through 4 of")

    with httpx.Client(base_url=url, trust_env=False) as client:
        paths = ("find/0/text", f"find/0/text?text={'a' * 201}", "find/1/best", "find/0/best?start=nonsense")
        assert [client.get(path).status_code for path in paths] == [400, 400, 404, 200]


def answers(run, what, **options):
    """Return every answer of one look, from its start to its end."""
    found = [finding.find(headway.open_run(run), what, **options)]
    while found[-1]["next"]:
        start = finding.Cursor.parse(found[-1]["next"])
        found.append(finding.find(headway.open_run(run), what, start=start, **options))
    return found


def hits(run, what, **options):
    return [hit for answer in answers(run, what, **options) for hit in answer["hits"]]


@pytest.mark.parametrize("seconds", [0, 60])
@pytest.mark.parametrize("oldest_first", [False, True])
def test_answers_are_bounded_and_together_hold_each_match_once(planted, monkeypatch, seconds, oldest_first):
    monkeypatch.setattr(finding, "_SECONDS", seconds)
    found = answers(planted, "text", text="Plain", oldest_first=oldest_first)
    places = [(h["step"], h["kind"], h["prompt"], h["reply"]) for answer in found for h in answer["hits"]]
    assert len(places) == len(set(places)) == (70 * 2 + 2 * 3) * 4 - 5
    assert [place[0] for place in places] == sorted((place[0] for place in places), reverse=not oldest_first)
    assert max(len(answer["hits"]) for answer in found) == 50
    assert len(answers(planted, "text", text="nowhere")) == (1 if seconds else 7)


def test_thoughts_and_tool_calls_are_searched_and_a_secret_is_never_found(run, monkeypatch):
    call = {"function": {"name": "login", "arguments": {"as": "Zoë"}}}
    said = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Wrong key tr0ub4dor"}]
    with monkeypatch.context() as training:
        training.setattr(text, "_secrets", {"tr0ub4dor"})
        rewrite(run, 2, 0, 0, "", messages=said)
    rewrite(run, 3, 0, 0, "<think>I wonder</think>hunter2hunter2", parts=Parts("I wonder", "hunter2hunter2"))
    monkeypatch.setenv("SOME_API_KEY", "hunter2hunter2")
    wanted = {
        "ZOË": ['login({"as": "Zoë"})'],
        "wrong key": ["Wrong key [redacted]"],
        "i wonder": ["I wonder"],
        "tr0ub4": [],
        "hunter2": [],
    }
    assert {words: [hit["snippet"] for hit in hits(run, "text", text=words)] for words in wanted} == wanted


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_a_released_run_is_ranked_and_searched(release):
    run = headway.open_run(Path(__file__).parents[1] / "fixtures" / release / "run")
    journal = Journal(run.path)
    episodes = [e for held in (False, True) for n in journal.steps(held) for e in run.episodes(n, held_out=held)]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    assert [hits(run.path, what)[0]["reward"] for what in ("best", "worst")] == [max(rewards), min(rewards)]
    assert finding.survey(run).episodes == len(episodes)
    assert hits(run.path, "text", text=next(episode.answer for episode in episodes if episode.answer)[:20])
