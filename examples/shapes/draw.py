"""Draw the pictures, and write train.jsonl and eval.jsonl beside this file: `python examples/shapes/draw.py`.

A picture has one to five shapes in each of two colours, and gives a row for each. No held-out picture is trained on.
"""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

PICTURES = {"train": 128, "eval": 50}
COLOURS = ["red", "green", "blue"]
CELLS = 4  # along each side; a cell holds at most one shape
CELL = 64  # pixels


def picture(chance, colours):
    image = Image.new("RGB", (CELLS * CELL, CELLS * CELL), "white")
    pen = ImageDraw.Draw(image)
    for cell, colour in zip(chance.sample(range(CELLS**2), len(colours)), colours, strict=True):
        size = chance.randint(36, 48)
        left, top = (CELL * place + chance.randint(4, CELL - size - 4) for place in divmod(cell, CELLS))
        draw = chance.choice([pen.ellipse, pen.rectangle])
        draw((left, top, left + size, top + size), fill=colour)
    return image


def write(folder, name, pictures, questions=2):
    chance = random.Random(name)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    lines = []
    for number in range(pictures):
        counts = {colour: chance.randint(1, 5) for colour in chance.sample(COLOURS, 2)}
        path = f"pictures/{name}-{number}.png"
        picture(chance, [colour for colour, count in counts.items() for _ in range(count)]).save(folder / path)
        for colour in list(counts)[:questions]:
            prompt = [{"role": "user", "content": f"How many {colour} shapes are there?"}]
            lines.append(json.dumps({"prompt": prompt, "image": path, "answer": counts[colour]}) + "\n")
    (folder / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    for split, count in PICTURES.items():
        write(Path(__file__).parent, split, count)
