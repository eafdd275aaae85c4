"""From rows to tokens, and from tokens to the text that rewards read."""

import re

import numpy as np
import pytest
import transformers
from tokenizers import processors

import headway
from headway.config import settings
from headway.data.renderer import Renderer
from headway.data.rows import Rows
from headway.model_ref import ModelRefs, locate
from kit import models
from kit.local import Local, reply


def renderer(model, **given):
    config = settings.load(None, {"model": model, "data": ["x"], "rewards": ["length"]} | given)
    return Renderer(config, ModelRefs(policy=(source := locate(model, "model")), tokenizer=source))


def shown(model, prompt, **given):
    task = (made := renderer(model, **given)).task(Rows([prompt], "prompt"), 0)
    return task and made.decode(task.prompt_ids.tolist())


def test_text_is_left_alone_and_chat_gets_the_template(tiny):
    question = "<|start|>user\nHi<|end|>\n<|start|>assistant\n"
    assert shown(tiny(), "Hi") == "Hi"
    assert shown(tiny(), "Hi", chat=True) == shown(tiny(), [{"role": "user", "content": "Hi"}]) == question
    assert shown(tiny(), "Hi", system_prompt="Be kind") == f"<|start|>system\nBe kind<|end|>\n{question}"
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]
    assert shown(tiny(), begun) == f"{question}Well,"


PARTS = [{"role": "user", "content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i", "image": None}]}]


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% endif %}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
    ],
)
def test_parts_are_read_as_text_whatever_the_template_expects(tiny, content):
    model = tiny(template="{% for m in messages %}<" + content + ">{% endfor %}")
    assert shown(model, PARTS) == shown(model, [{"role": "user", "content": "Hi"}]) == "<Hi>"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": [{"role": "user", "content": [{"type": "video"}]}]}, 'a part of type "video" in message 1'),
        ({"prompt": [{"role": "user", "content": [{"type": "text"}]}]}, "a part with no text"),
        ({"prompt": [{"role": "user", "content": "a", "images": ["cat.png"]}]}, '"images" in message 1'),
        ({"prompt": "a", "video": "cat.MP4"}, 'a video or sound in "video"'),
        ({"prompt": "a", "audios": [{"bytes": b"x", "path": None}]}, 'in "audios"'),
    ],
)
def test_video_and_sound_are_refused_with_their_row(row, message):
    harmless = {"prompt": "a", "image": "python:3.11", "images": []}
    with pytest.raises(headway.InputError, match=rf"data\[1\].*{re.escape(message)}"):
        Rows([harmless, row], "prompt")


def test_a_prompt_gets_one_bos(tmp_path):
    words = models.tokenizer()
    words.bos_token = "<|start|>"
    adds_bos = processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 1)])
    words.backend_tokenizer.post_processor = adds_bos
    model = models.write(tmp_path)
    words.save_pretrained(model)
    assert shown(model, "Hi") == "<|start|>Hi"
    assert shown(model, "<|start|>Hi") == "<|start|>Hi"
    assert shown(model, "<|start|>Hi", system_prompt="Be kind", chat=False) == "<|start|>Be kind\n\nHi"


def test_template_arguments_with_no_effect_are_named(tiny):
    model = tiny(template="{# no effort #}{% if enable_thinking %}effort{% endif %}" + models.TEMPLATE)
    given = {"enable_thinking": True, "enable_thinkin": True, "effort": "low", "add_generation_prompt": True}
    made = renderer(model, chat_template_args=given)
    misspelt, unknown = made.unread_arguments(any_messages=True)
    assert re.search('enable_thinkin has no effect.*Did you mean "enable_thinking"', misspelt)
    assert "effort has no effect" in unknown
    assert "Set chat = true" in made.unread_arguments(any_messages=False)[0]


def test_long_prompts_follow_the_policy(tiny):
    assert shown(tiny(), "123456", max_prompt_tokens=4) is None
    assert shown(tiny(), "123456", max_prompt_tokens=4, long_prompts="truncate") == "3456"
    with pytest.raises(headway.InputError, match=r"data\[0\] has 6 tokens"):
        shown(tiny(), "123456", max_prompt_tokens=4, long_prompts="error")


def test_every_eos_id_ends_a_reply_and_is_trained(tmp_path):
    model = models.write(tmp_path)
    transformers.GenerationConfig(eos_token_id=[2, 40]).save_pretrained(model)
    ends = renderer(model, sampling={"eos_token_ids": [50]}).eos_ids
    assert ends == {0, 2, 40, 50}
    (replies,) = Local(model).sample([[5]], count=200, eos=ends, max_new_tokens=30)
    assert {r.ids[-1] for r in replies if r.finish == "eos"} == ends
    assert all(r.sampled.all() and not np.isin(r.ids[:-1], list(ends)).any() for r in replies)
    assert not any(r.ids[-1] in ends for r in replies if r.finish == "length")


def test_rewards_read_the_text_before_a_stop_string(tiny):
    ids = models.tokenizer()("Fine.\nHuman: and")["input_ids"]
    assert renderer(tiny(), sampling={"stop": ["\nHuman:"]}).text(reply(ids, finish="stop")) == "Fine."
