"""Thinking models in miniature: the real chat templates that TRL ships, on byte-level tokenizers.

Each marker is one token, and is special only where the family's own tokenizer makes it so.
"""

# ruff: noqa: RUF001  (DeepSeek's markers have full-width bars)

import asyncio
import functools
import itertools
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers
import trl

from headway.agents.chat import Chat
from headway.agents.parsing import parse
from headway.agents.transcript import Transcript
from headway.config import settings
from headway.data.renderer import Renderer
from kit import local, models

THOUGHT, ANSWER = "Maybe 41. No.", "It is 42."
ARGUMENTS = {"query": "007", "limit": 3}


@dataclass(frozen=True)
class Family:
    """`thinking`, `answering` and `calling` are the pieces of a reply, as the model writes them."""

    special: str
    ordinary: str
    ends: tuple[str, str]  # after an answer, and after a call
    thinking: str
    calling: str
    answering: str = "{}"
    hides_thought: bool = False
    args: tuple = ()


_TAGS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
_QWEN3 = Family(
    special="<|im_start|> <|im_end|> <|endoftext|>",
    ordinary=_TAGS,
    ends=("<|im_end|>", "<|im_end|>"),
    thinking="<think>\n{}\n</think>\n\n",
    calling='<tool_call>\n{"name": "search", "arguments": {"query": "007", "limit": 3}}\n</tool_call>',
)
_GEMMA4 = Family(
    special="<|turn> <turn|> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> <|tool_response> "
    '<tool_response|> <|"|> <|think|>',
    ordinary="",
    ends=("<turn|>", "<|tool_response>"),
    thinking="<|channel>thought\n{}\n<channel|>",
    calling='<|tool_call>call:search{limit:3,query:<|"|>007<|"|>}<tool_call|>',
    hides_thought=True,
    args=(("enable_thinking", True),),
)
_GLM = Family(
    special="[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|> <|endoftext|>",
    ordinary=f"{_TAGS} <arg_key> </arg_key> <arg_value> </arg_value>",
    ends=("<|user|>", "<|observation|>"),
    thinking="\n<think>{}</think>\n",
    calling="<tool_call>search\n<arg_key>query</arg_key>\n<arg_value>007</arg_value>\n"
    "<arg_key>limit</arg_key>\n<arg_value>3</arg_value>\n</tool_call>",
)
_R1 = Family(
    special="<｜begin▁of▁sentence｜> <｜end▁of▁sentence｜>",
    ordinary="<｜User｜> <｜Assistant｜> <think> </think> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> "
    "<｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>",
    ends=("<｜end▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    thinking="{}\n</think>\n\n",
    calling="<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>search\n```json\n"
    '{"query": "007", "limit": 3}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
)
FAMILIES = {  # by the name of the template
    "qwen3": _QWEN3,
    "qwen3_5_think": replace(
        _QWEN3,
        thinking="{}\n</think>\n\n",
        calling="<tool_call>\n<function=search>\n<parameter=query>\n007\n</parameter>\n"
        "<parameter=limit>\n3\n</parameter>\n</function>\n</tool_call>",
    ),
    "gemma4": _GEMMA4,
    "gemma4_v10": _GEMMA4,
    "gptoss": Family(
        special="<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>",
        ordinary="",
        ends=("<|return|>", "<|call|>"),
        thinking="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        answering="<|channel|>final<|message|>{}",
        calling='<|channel|>commentary to=functions.search <|constrain|>json<|message|>{"query":"007","limit":3}',
        hides_thought=True,
    ),
    "glm4moe": _GLM,
    "glm4_7": replace(_GLM, thinking="{}</think>", calling=_GLM.calling.replace("\n", "")),
    "deepseek_r1_distill": _R1,
    "deepseekv3": _R1,
    "deepseekv3_v5": replace(
        _R1,
        thinking="{}</think>",
        calling='<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>search<｜tool▁sep｜>{"query": "007", "limit": 3}'
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        args=(("thinking", True),),
    ),
    "deepseekv4_1_flash": replace(
        _R1,
        special=f"{_R1.special} ｜DSML｜",
        thinking="{}</think>",
        calling='\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="search">\n'
        '<｜DSML｜ parameter name="query" string="true">007</｜DSML｜ parameter>\n'
        '<｜DSML｜ parameter name="limit" string="false">3</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n</｜DSML｜ calls>',
    ),
}


def tokenizer(name):
    family = FAMILIES[name]
    made = models.tokenizer((Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text())
    made.add_tokens(family.special.split(), special_tokens=True)
    made.add_tokens(family.ordinary.split())
    made.add_special_tokens({"eos_token": family.ends[0], "bos_token": "<s>"})
    return made


def renderer(name, words=None, kind=Renderer, **given):
    """A renderer with no model behind it."""
    family, words = FAMILIES[name], words or tokenizer(name)
    defaults = {"model": "m", "data": ["x"], "rewards": ["length"], "chat_template_args": dict(family.args)}
    config = settings.load(None, defaults | given)
    made = kind.__new__(kind)
    ends = set(words.convert_tokens_to_ids(list(family.ends)))
    limits = {"context": 99_999, "limit": 99_999, "vocabulary": len(words)}
    vars(made).update(tokenizer=words, eos_ids=ends, _config=config, text_is_chat=False, **limits)
    return made


@functools.cache
def chat(name):
    made = renderer(name)
    return Chat(made, made._config.episodes)


class Speaker:
    """An episode whose model says what it is told to."""

    def __init__(self, name, own_chat=None):
        self.chat = own_chat or chat(name)
        sampling = self.chat.renderer._config.sampling
        self.transcript = Transcript(0, 0, self.chat, sampling, self._sample, self._parse)

    def say(self, said, messages, tools, finish="eos", stop=()):
        """`said` is text or token ids. Return the turn."""
        self._next = local.reply(self.chat.renderer.encode(said) if isinstance(said, str) else said, finish=finish)
        return asyncio.run(self.transcript.speak(messages, tools, stop=stop))

    async def _sample(self, _):
        return self._next

    async def _parse(self, text, tools, start):
        return parse(text, tools, start)


def write(folder, name, *script):
    """Write a model that always follows the script: each entry is a token, or a list from which it draws one.

    Its layers add nothing, so a token depends only on the one before. No token may be in the script twice.
    """
    words = tokenizer(name)
    script = [[entry] if isinstance(entry, str) else entry for entry in script]
    words.add_tokens([token for token in itertools.chain(*script) if token not in words.get_vocab()])
    ends = words.convert_tokens_to_ids(list(FAMILIES[name].ends))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        models.write(folder, vocab_size=len(words), eos_token_id=ends, max_position_embeddings=4096)
    )
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        states = torch.eye(embedding.shape[1])
        embedding[:] = states[0]
        head.zero_()
        for place, tokens in enumerate(script):
            ids = words.convert_tokens_to_ids(tokens)
            head[ids, place] = 6
            embedding[ids] = states[place + 1]
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)
