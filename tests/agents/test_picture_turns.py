"""Pictures from tools, environments, MCP servers and agents reach the model with exact tokens."""

import asyncio
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
import trl

import headway
from headway import content
from headway.agents import worker_calls
from headway.agents.chat import Chat
from headway.agents.parsing import parse
from headway.agents.transcript import Transcript
from headway.config import settings
from headway.data.pictures import Urls
from headway.data.renderer import Renderer
from headway.learner import packing
from headway.model_ref import ModelRefs, locate
from headway.picture import Picture, shifted
from headway.types import TrainingSample
from kit import local, models, pictures
from kit.scoring import Scoring, results_of
from kit.vision import png

A, B, C = (Picture.of(png(n, width)) for n, width in enumerate([24, 24, 40]))  # A and B have the same tokens
TOOLS = [{"type": "function", "function": {"name": "look", "description": "", "parameters": {}}}]
CALL = models.call("look")
LOOK = """
import io
from PIL import Image

def look():
    return [{"type": "text", "text": "Here <|end|>"}, {"type": "image", "image": Image.open("seen.png")}]

class Room:
    def reset(self, image):
        return [" Mirrored: ", image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)] if image else ""

    def look(self):
        return Image.effect_noise((24, 16), 50)
"""


class Scripted:
    """A transcript whose model says what it is told to, one byte a token."""

    def __init__(self, model, **given):
        config = settings.load(
            None, {"model": model, "data": ["x"], "tools": ["t.py:look"], "rewards": ["length"]} | given
        )
        source = locate(model, "model")
        self.renderer = Renderer(config, ModelRefs(policy=source, tokenizer=source))
        self.chat = Chat(self.renderer, config.episodes)
        self.transcript = Transcript(0, 0, self.chat, config.sampling, self._sample, self._parse)
        self.requests = []

    def say(self, text, messages):
        letters = [text] if text == self.renderer.processor.placeholder else text
        self._next = [token for letter in letters for token in self.renderer.encode(letter)] + [0]
        return asyncio.run(self.transcript.speak(messages, TOOLS)).message

    async def _sample(self, request):
        self.requests.append(request)
        return local.reply(self._next)

    async def _parse(self, text, tools, start):
        return parse(text, tools, start)

    def sequences(self):
        """Return the ids and pictures of each sequence that is trained on. Each request must begin one of them."""
        first = self.requests[0]
        completion = self.transcript.completion(first.prompt_ids.tolist(), first.prompt_pictures)
        sample = TrainingSample(
            group=0,
            prompt_ids=first.prompt_ids,
            prompt_pictures=first.prompt_pictures,
            ids=completion.ids,
            pictures=completion.pictures,
            loss_mask=completion.sampled,
            segments=completion.segments,
        )
        trained = [
            ([*piece.prompt_ids, *piece.ids], piece.prompt_pictures + shifted(piece.pictures, len(piece.prompt_ids)))
            for piece in packing.sequences(sample, itertools.count(1))
        ]
        for request in self.requests:
            ids = [*request.prompt_ids, *request.earlier]
            placed = request.prompt_pictures + shifted(request.earlier_pictures, len(request.prompt_ids))
            assert any((own[: len(ids)], seen[: len(placed)]) == (ids, placed) for own, seen in trained)
        return trained


def asked(*pieces):
    return {"role": "user", "content": content.of(pieces)}


def result(*pieces):
    return {"role": "tool", "name": "look", "tool_call_id": "c00010000", "content": content.of(pieces)}


@pytest.mark.parametrize("template", [None, "qwen2_5_vl", "qwen3_vl", "qwen2_5"])
def test_a_tools_picture_continues_the_sequence(tiny, template):
    """Of the real templates, Qwen3-VL's takes parts from tools, and Qwen2.5's takes none at all."""
    text = template and (Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja").read_text()
    model = Scripted(tiny("qwen2_5_vl"), chat_template=text and text.replace("<|im_end|>", "<|end|>"))
    call = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>' if not model.chat.prompted else CALL
    messages = [asked(A, "What?")]
    messages += [model.say(call, messages), result("Two: ", B, C, " <|image_pad|>")]
    model.say("the end", messages)
    ((ids, placed),) = model.sequences()
    assert [entry.picture for entry in placed] == [A, B, C]
    whole, _ = model.renderer.encode_with(model.chat.render(messages, TOOLS), [A, B, C])
    assert model.renderer.decode(ids) == model.renderer.decode(whole) + "the end<|end|>"
    inside = [token for _, start, stop in placed for token in ids[start:stop]]
    assert inside == [model.renderer.processor.token_id] * ids.count(model.renderer.processor.token_id)


def test_another_picture_in_the_same_text_begins_a_new_sequence(tiny):
    model = Scripted(tiny("idefics3"))
    reply = model.say("one", [asked(A, "What?")])
    model.say("two", [asked(B, "What?"), reply, asked("And now?", C)])
    assert [[entry.picture for entry in placed] for _, placed in model.sequences()] == [[A], [B, C]]


def test_a_placeholder_that_the_model_wrote_is_never_before_a_picture(tiny):
    model = Scripted(tiny("qwen2_5_vl"))
    reply = model.say("<|image_pad|>", [asked("What?")])
    model.say("two", [asked("What?"), reply, asked(A)])
    _, (ids, (placed,)) = model.sequences()
    assert ids.index(model.renderer.processor.token_id) == placed.start


@pytest.mark.parametrize(
    "given", [[{"type": "image", "url": "a.png", "title": "A hit"}], {"image": "a.png"}, b"raw", []]
)
def test_a_result_that_only_mentions_a_picture_stays_text(given):
    assert worker_calls.observed(given, Urls()) == str(given)


def test_mcp_pictures_are_shown_only_to_a_model_that_sees(tiny, tmp_path, write):
    server = {"command": [sys.executable, str(Path(models.__file__).with_name("mcp_server.py"))], "cwd": str(tmp_path)}
    call = models.call("add", a=1, b=2)
    Path("mcp-picture").write_bytes(A.data)
    with Scoring(tmp_path, model=tiny("idefics3"), rewards=["length"], mcp=[server]) as scoring:
        (seen,) = scoring.play(call, 1)
        Path("mcp-picture").write_bytes(A.data[:-100])
        (broken,) = scoring.play(call, 1)
        scoring.config = scoring.config.model_copy(update={"model": tiny()})
        (blind,) = scoring.play(call, 1)
    assert results_of([seen, blind]) == [content.of(["3", A]), "3\n[image]"]
    assert [placed.picture for placed in seen.completion.pictures] == [A]
    assert "In its result, the picture is damaged" in broken.failure.what


def test_a_tools_picture_is_text_to_a_text_only_model_and_a_lost_one_fails_the_episode(tiny, tmp_path, write):
    write("tools.py", LOOK)
    Path("seen.png").write_bytes(A.data[:-100])
    with Scoring(tmp_path, model=tiny(), rewards=["length"], tools=["tools.py:look"]) as scoring:
        (blind,) = scoring.play(CALL, 1)
        scoring.config = scoring.config.model_copy(update={"model": tiny("idefics3")})
        (broken,) = scoring.play(CALL, 1)
    assert "PngImageFile" in results_of([blind])[0]
    assert "In its result, the picture is damaged" in broken.failure.what


@pytest.fixture
def looking(project):
    pictures.with_pictures(project, pictures.write_caller(project.folder / "caller", CALL))
    (project.folder / "tools.py").write_text(LOOK)
    project.settings |= {"steps": 2, "sampling": {"max_new_tokens": 2}, "episodes": {"max_turns": 3, "concurrency": 2}}
    project.reward("def low(completions): return [str(messages).count('PIL.Image') for messages in completions]")
    return project


def assert_learns_what_it_sampled(project):
    assert project.incidents == []
    assert all(line["sampler_gap"] < 1e-4 and line["grad_norm"] > 0 for line in project.metrics)


def test_an_environment_shows_pictures_at_its_reset_and_from_its_tools(looking):
    looking.here(environment="tools.py:Room")
    assert_learns_what_it_sampled(looking)
    for episode in headway.open_run(looking.out).episodes(1):
        looked = [
            message["content"][0]["image"] for message in episode.messages if isinstance(message["content"], list)
        ]
        assert (episode.images[2 * (episode.row == 0) :], episode.reward) == (looked, len(looked))
        if episode.row == 0:
            assert np.array_equal(np.asarray(episode.images[0])[:, ::-1], episode.images[1])


AGENT = """
import base64, io, httpx
from PIL import Image

def run(task, base_url, api_key):
    def ask(messages):
        body, headers = {"messages": messages}, {"Authorization": f"Bearer {api_key}"}
        return httpx.post(f"{base_url}/chat/completions", json=body, headers=headers, timeout=60)

    def shown(url):
        return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}

    for url, why in [("SERVER", "images.urls"), ("0.png", "neither"), ("data:;base64,AAAA", "damaged")]:
        refusal = ask([shown(url)])
        assert refusal.status_code == 400 and why in refusal.text, refusal.text
    file = io.BytesIO()
    Image.effect_noise((24, 16), 50).save(file, "PNG")
    own = shown("data:image/png;base64," + base64.b64encode(file.getvalue()).decode())
    first = [*task["prompt"], {"role": "assistant", "content": "More?"}, own]
    reply = ask(first).json()["choices"][0]["message"]
    ask([*first, reply, own]).raise_for_status()
    ask([own]).raise_for_status()
    return len(reply["content"])
"""


def test_an_agent_sends_the_rows_picture_and_its_own(looking, server):
    (looking.folder / "agent.py").write_text(AGENT.replace("SERVER", server.url))
    looking.here(agent="agent.py:run", rewards=None, steps=1, episodes={"concurrency": 1})
    assert_learns_what_it_sampled(looking)
    assert server.requests == 0
    episodes = [episode for episode in headway.open_run(looking.out).episodes(1) if episode.row == 0]
    assert len({episode.images[0].tobytes() for episode in episodes}) == 1
    assert len({episode.images[1].tobytes() for episode in episodes}) == 4
    assert all(len(episode.sequences[-1].images) == 1 for episode in episodes)
