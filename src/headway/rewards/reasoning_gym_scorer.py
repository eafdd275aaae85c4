"""The built-in reward `reasoning_gym`: the task's own scorer, in the sandbox if that runs the model's text as code."""

from __future__ import annotations

import ast
import functools
import inspect
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from headway.config.reasoning_gym import GymTask
from headway.config.sandbox import Sandbox
from headway.data.reasoning_gym_rows import generator_of
from headway.errors import HeadwayError
from headway.workers import sandbox

_ANSWER = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S)
_EVALUATES = re.compile(r"\b(eval|exec|parse_expr|sympify)\(")  # sympy's parsers call eval
_IMPORT_SECONDS = 30

# reasoning-gym takes seconds to import, so one sandbox scores many answers. Each has a fork, and so fails alone.
_SCORER = """
import ast, json, os, signal, sys
import reasoning_gym

name, options, seconds, pairs = json.load(sys.stdin)
generator = reasoning_gym.create_dataset(name, **options)
for answer, entry in pairs:
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(1, 2)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            os.write(writing, str(float(generator.score_answer(answer, ast.literal_eval(entry)))).encode())
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    os.write(writing, b" ")
    try:
        score = float(os.read(reading, 64))
    except ValueError:
        score = 0.0
    print(score if 0 <= score <= 1 else 0.0, flush=True)
    os.close(reading)
    os.close(writing)
"""


@dataclass(frozen=True, slots=True)
class ReasoningGymReward:
    """Scores the last <answer> of a reply, or else the whole reply."""

    settings: Sandbox

    def __call__(self, answer_content: list[str], task: list[str], entry: list[str]) -> list[float]:
        answers = [(_ANSWER.findall(reply) or [reply])[-1].strip() for reply in answer_content]
        by_task = defaultdict[str, list[int]](list)
        for number, spec in enumerate(task):
            by_task[spec].append(number)
        scores: dict[int, float] = {}
        for spec, numbers in by_task.items():
            pairs = [(answers[number], entry[number]) for number in numbers]
            scores |= zip(numbers, self._score(spec, pairs), strict=True)
        return [scores[number] for number in range(len(answers))]

    def _score(self, spec: str, pairs: list[tuple[str, str]]) -> list[float]:
        if not evaluates_answers(spec):
            return [float(_generator(spec).score_answer(answer, ast.literal_eval(entry))) for answer, entry in pairs]
        task, seconds = GymTask.parse(spec), self.settings.seconds
        roomy = self.settings.model_copy(update={"seconds": _IMPORT_SECONDS + seconds * len(pairs)})
        ran = sandbox.run(_SCORER, json.dumps([task.name, task.options | {"size": 1}, seconds, pairs]), roomy)
        if not ran.succeeded:
            raise HeadwayError(f"The scorer of {task.name} failed in the sandbox: {ran.why}")
        return [float(line) for line in ran.stdout.split()[-len(pairs) :]]


@functools.cache
def _generator(spec: str) -> Any:
    return generator_of(GymTask.parse(spec))


@functools.cache
def evaluates_answers(spec: str) -> bool:
    """Return whether a task has a scorer of its own, in a file that evaluates any text. This errs toward yes."""
    scorer = type(_generator(spec)).score_answer
    delegates = GymTask.parse(spec).name == "composite"
    return delegates or bool(_EVALUATES.search(inspect.getsource(inspect.getmodule(scorer) or scorer)))
