"""A task that mixes solved, learnable and hopeless prompts, a third of each."""

import json
import random
import re
from pathlib import Path

TRAIN, HELD_OUT = 32, 32  # prompts of each kind
MAX_NEW_TOKENS = 32
LR = 5e-5  # at that of `sums`, plain GRPO is done in five steps, which leaves nothing to measure
THINGS = "dog cat river garden train moon forest ocean city book piano horse bridge castle robot winter".split()
REQUESTS = ["Describe a {}.", "Write a sentence about a {}.", "What is a {}?", "Tell me about a {}.", "Define {}."]


def solved(chance):
    thing = chance.choice(THINGS)
    return chance.choice(REQUESTS).format(thing), thing


def learnable(chance):
    a, b = chance.randint(0, 20), chance.randint(0, 20)
    return f"What is {a} + {b}?", str(a + b)


def hopeless(chance):
    a, b = chance.randint(1000, 9999), chance.randint(1000, 9999)
    return f"Work out {a} times {b}, step by step.", str(a * b)


def right(completions, kind, answer):
    """1 for naming the thing, for a sum in at most 20 characters, or for the product anywhere in the reply."""
    scores = []
    for messages, own_kind, expected in zip(completions, kind, answer, strict=True):
        reply = messages[-1]["content"].strip()
        if own_kind == "learnable":
            scores.append(len(reply) <= 20 and re.findall(r"\d+", reply)[-1:] == [expected])
        else:
            scores.append(expected in reply.lower().replace(",", ""))
    return scores


def write(folder: Path) -> None:
    """Write mixed.jsonl and mixed_eval.jsonl, which share no prompt."""
    chance, train, held_out = random.Random(0), [], []
    for make in (solved, learnable, hopeless):
        answers = {}
        while len(answers) < TRAIN + HELD_OUT:
            question, answer = make(chance)
            answers[question] = answer
        rows = [
            {"prompt": [{"role": "user", "content": question}], "kind": make.__name__, "answer": answer}
            for question, answer in answers.items()
        ]
        train += rows[:TRAIN]
        held_out += rows[TRAIN:]
    for name, rows in (("mixed", train), ("mixed_eval", held_out)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
