"""A folder in which tiny runs are made in this process, and all that can be seen of each is recorded."""

import contextlib
import copy
import hashlib
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import peft
import transformers
from setting_cases import PARTS

import headway
from headway import protocol
from headway.learner.worker import LearnerWorker
from kit import inline, models
from kit.runs import history, weights

PLAIN = {
    "model": "model",
    "data": "data.jsonl",
    "rewards": [{"use": "parts.py:low"}],
    "out": "run",
    "steps": 2,
    "prompts_per_step": 2,
    "group_size": 4,
    "dtype": "float32",
    "device": "cpu",
    "sampling": {"max_new_tokens": 8},
    "optimizer": {"lr": 1e-2},
    "checkpoint": {"every": 2},
}
LISTS = ("rewards", "tools", "mcp", "trackers")
NATIVE = (
    "{% if tools %}{{ tools | tojson }} Call one with <tool_call>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def merged(*layers):
    """Lay settings over each other, table by table. None removes one."""
    result = {}
    for layer in layers:
        for key, value in layer.items():
            result[key] = merged(result.get(key, {}), value) if isinstance(value, dict) else value
    return {key: value for key, value in result.items() if value is not None}


def with_setting(settings, name, value):
    """Return the settings with this one set. In a list of tables, it goes into the first."""
    settings, (table, _, key) = copy.deepcopy(settings), name.rpartition(".")
    holder = (
        settings.setdefault(table, [{}])[0] if table in LISTS else settings.setdefault(table, {}) if table else settings
    )
    holder[key] = value
    return settings


class Lab:
    def __init__(self, folder, judge, mcp_url):
        self.folder, self._judge = folder, judge
        self._addresses = {"$JUDGE": judge.settings["url"], "$MCP": mcp_url}
        self._write_inputs()
        self._inputs = set(folder.rglob("*"))

    def resolved(self, settings):
        text = json.dumps(settings)
        for name, address in self._addresses.items():
            text = text.replace(name, address)
        return json.loads(text)

    def train(self, settings):
        """Return what was seen, and what was printed."""
        self._clear()
        seen, output = self._watch(lambda: headway.train(**self.resolved(settings)) and None)
        if (run := self.folder / settings["out"] / "metrics.jsonl").exists() and not seen["exit"]:
            opened, journal = headway.open_run(run.parent), sorted(run.parent.glob("episodes/step-*"))
            seen["history"] = history(run.parent)
            seen["weights"] = hashlib.sha256(repr(weights(run.parent)).encode()).hexdigest()
            seen["tokens"] = [list(e.token_ids) for path in journal for e in opened.episodes(int(path.stem[5:]))]
        return seen, output

    def evaluate(self, settings):
        """Like `train`, for `eval`. A judge needs a run to compare with, and takes the one trained last."""
        self._clear(keep="run" * ("judge" in settings))
        shutil.rmtree(self.folder / "run" / "evaluations", ignore_errors=True)
        given = self.resolved(settings)
        model = given.pop("model")
        given.pop("checkpoint", None)  # `evaluate` has an argument of that name, which picks a step
        return self._watch(lambda: headway.evaluate("run" if "judge" in given else model, **given))

    def _watch(self, command):
        seen, output, answer = {"exit": 0, "learner": set()}, io.StringIO(), LearnerWorker.answer
        self._judge.requests, self._judge.most_busy = [], 0

        def overhear(host, request):
            reply = answer(host, request)
            if isinstance(reply, protocol.FeatureVerdict) and reply.on:
                seen["learner"].add(reply.feature)
            if isinstance(reply, protocol.Loaded):
                seen["learner"].add(replace(reply.limits, kept_tokens=0))  # that goes by the memory free
                seen["learner"].add(host._policy.dtype)  # greedy tokens may be the same in another precision
                seen["learner"] |= {parameter.dtype for parameter in host._policy.model.parameters()}
            if isinstance(request, protocol.SampleTurns):
                seen["learner"] |= {(*turn.prompt_ids, *turn.earlier) for turn in request.turns.values()}
            return reply

        with contextlib.ExitStack() as stack:
            for context in (
                inline.running(),
                contextlib.chdir(self.folder),
                mock.patch.object(LearnerWorker, "answer", overhear),
            ):
                stack.enter_context(context)
            stack.enter_context(contextlib.redirect_stdout(output))
            stack.enter_context(contextlib.redirect_stderr(output))
            try:
                seen["result"] = {key: x for key, x in (command() or {}).items() if not key.endswith("seconds")}
            except headway.HeadwayError as error:
                seen["exit"] = error.exit_code
                print(error)
        made = [path for path in self.folder.rglob("*") if path not in self._inputs and "logs" not in path.parts]
        seen["files"] = {path.relative_to(self.folder) for path in made if "__pycache__" not in path.parts}
        seen["notes"] = {line for path in made if path.name == "notes" for line in path.read_text().splitlines()}
        seen["judge"] = sorted(map(json.dumps, self._judge.requests)), self._judge.most_busy > 1
        return seen, output.getvalue()

    def _clear(self, keep=""):
        for path in set(self.folder.rglob("*")) - self._inputs:
            if path.relative_to(self.folder).parts[0] != keep:
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def _write_inputs(self):
        folder, classifier = self.folder, transformers.AutoModelForSequenceClassification
        truth = {"reward_model": {"ground_truth": "1"}, "environment": "room"}
        for name, length in (("data", 0), ("long", 30)):
            rows = [
                {"prompt": f"Row {n} says" + "!" * length * (n % 2), "question": f"Why {n}?", "n": n, **truth}
                for n in range(10)
            ]
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "two.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:2]))
        (folder / "chats.jsonl").write_text(json.dumps({"prompt": [{"role": "user", "content": "Hello"}]}))
        (folder / "cp1250.csv").write_bytes("prompt\nDzień dobry źle się dzieje\nŻółć i gęś\n".encode("cp1250"))
        (folder / "parts.py").write_text(PARTS)
        for name, function in (("tools", "once"), ("slow", "dawdle"), ("crowded", "together")):
            (folder / f"{name}.py").write_text(f"from parts import {function} as add\n")

        models.write(folder / "model")
        adapter = peft.get_peft_model(
            transformers.AutoModelForCausalLM.from_pretrained(folder / "model"), peft.LoraConfig()
        )
        adapter.save_pretrained(folder / "adapter")
        models.write(folder / "other", seed=1, template="{{ mood }}: " + models.TEMPLATE)
        for name, seed in (("classifier", 0), ("other-classifier", 1)):
            models.write(folder / name, head=classifier, seed=seed, id2label={0: "bad", 1: "good"})
        models.write_caller(folder / "caller", call := models.call("add", a=1, b=2), eager=True)
        models.write_caller(folder / "special", "<|start|>", eager=True)
        models.tokenizer().save_pretrained(folder / "special")  # in which that token is a special one
        models.write(folder / "wide", hidden_size=512, intermediate_size=3072)
        (words := models.tokenizer(NATIVE)).add_tokens([call])
        words.save_pretrained(folder / "native")
        _write_custom_model(Path(models.write(folder / "custom")))


def _write_custom_model(folder):
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own", "auto_map": classes}))
