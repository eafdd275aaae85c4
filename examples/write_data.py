"""Write train.jsonl and eval.jsonl into each example that has made-up data: `python examples/write_data.py`.

The rows come from templates and a fixed seed. No held-out prompt is among the training ones.
"""

import json
import random
from pathlib import Path

NAMES = "Ada Boris Chen Dana Emeka Farah Gus Hana Ivo Juno Kiran Lena Milo Nora Omar Pia".split()
CITIES = "Oslo Lima Cairo Kyoto Perth Quito Dakar Turin Hanoi Austin Leeds Porto".split()
THINGS = "movie book hotel restaurant concert album game phone play show meal trip story service ending room".split()
OPENINGS = [
    *("The {} was", "I thought the {} was", "This {} is", "Yesterday's {} was", "My sister said the {}"),
    *("Overall, the {}", "When I think about the {}, I", "People say that this {}", "After the {}, we"),
    *("I did not like the {} at first,", "The {} started badly,", "I expected a terrible {},", "The {} was slow"),
    *("The {} was not", "I was worried about the {}", "The problem with this {}", "Critics hated the {},"),
]
SURNAMES = "Park Silva Khan Novak Okafor Berg Rossi Tanaka Moreau Walsh Diaz Singh".split()
REQUESTS = [
    *("What is the locker code of {}?", "{} is locked out of the locker. Can you help?"),
    *("I need to open the locker that belongs to {}.", "Please find the code for {}."),
]
TROUBLES = ["lost my keys", "missed my train", "burnt the dinner", "failed a test", "slept badly", "broke my phone"]


def chat(text):
    return [{"role": "user", "content": text}]


def sums(chance):
    a, b = chance.randint(0, 20), chance.randint(0, 20)
    return {"prompt": chat(f"What is {a} + {b}?"), "answer": str(a + b)}


def countdown(chance):
    """The target is built from the numbers, so every puzzle can be solved."""
    while True:
        numbers = [chance.randint(1, 50) for _ in range(chance.choice([3, 4]))]
        target = numbers[0]
        for number in numbers[1:]:
            results = [target + number, target - number, target * number]
            target = chance.choice(results + [target // number] * (target % number == 0))
        if 1 <= target <= 200:
            chance.shuffle(numbers)
            question = (
                f"Make {target} from {numbers}, using each number once, with + - * / and brackets. "
                "Think first, then give the expression like this: <answer>(1 + 2) * 3</answer>"
            )
            return {"prompt": chat(question), "numbers": numbers, "target": target}


def summaries(chance):
    name, (start, end), days = chance.choice(NAMES), chance.sample(CITIES, 2), chance.randint(2, 30)
    post = (
        f"{name} had lived in {start} for years and wanted a change. The weather was dull and the rent kept rising. "
        f"After {days} days of packing, {name} moved to {end}. The neighbours there brought round a cake."
    )
    return {"prompt": f"{post}\nTL;DR:", "facts": [name, start, end]}


def dialogue(chance):
    news = f"I {chance.choice(TROUBLES)} in {chance.choice(CITIES)} today"
    return {"prompt": f"Human: Hello, I am {chance.choice(NAMES)}. {news}.\nAssistant:"}


def sentiment(chance):
    return {"prompt": chance.choice(OPENINGS).format(chance.choice(THINGS))}


def distil(chance):
    request = chance.choice(["Recommend a {} in {}.", "Describe a {} that you had in {}.", "Review a {} in {}."])
    return {"prompt": chat(request.format(chance.choice(THINGS), chance.choice(CITIES)))}


def lockers(chance):
    """One worked example comes first, without which a model this small never finds the tool."""
    call = {"id": "c00000000", "type": "function", "function": {"name": "locker", "arguments": '{"name": "Sam Reed"}'}}
    example = [
        *chat("What is the locker code of Sam Reed?"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "locker", "tool_call_id": call["id"], "content": "4821"},
        {"role": "assistant", "content": "The code is 4821."},
    ]
    person = f"{chance.choice(NAMES)} {chance.choice(SURNAMES)}"
    return {"prompt": example + chat(chance.choice(REQUESTS).format(person)), "person": person}


SIZES = {
    lockers: (400, 48),
    sums: (300, 100),
    countdown: (20_000, 256),
    summaries: (2000, 64),
    dialogue: (800, 64),
    sentiment: (208, 64),
    distil: (500, 32),
}


def write(folder):
    for make, (train, held_out) in SIZES.items():
        chance, rows = random.Random(0), {}
        while len(rows) < train + held_out:
            rows[json.dumps(make(chance)) + "\n"] = None
        (folder / make.__name__ / "train.jsonl").write_text("".join(list(rows)[:train]))
        (folder / make.__name__ / "eval.jsonl").write_text("".join(list(rows)[train:]))


if __name__ == "__main__":
    write(Path(__file__).parent)
