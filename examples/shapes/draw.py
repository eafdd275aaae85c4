"""Draw the pictures, and write train.jsonl and eval.jsonl beside this file: `python examples/shapes/draw.py`.

A picture has two to nine circles and squares, and each number is as likely as any other.
"""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

PICTURES = {"train": 112, "eval": 100}
COLOURS = ["red", "green", "blue"]
CELLS = 4  # along each side; a cell holds at most one shape
CELL = 64  # pixels


def picture(chance, count):
    image = Image.new("RGB", (CELLS * CELL, CELLS * CELL), "white")
    pen = ImageDraw.Draw(image)
    for cell in chance.sample(range(CELLS**2), count):
        size = chance.randint(36, 48)
        left, top = (CELL * place + chance.randint(4, CELL - size - 4) for place in divmod(cell, CELLS))
        draw = chance.choice([pen.ellipse, pen.rectangle])
        draw((left, top, left + size, top + size), fill=chance.choice(COLOURS))
    return image


def write(folder, name, pictures):
    chance = random.Random(name)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    prompt = [{"role": "user", "content": "How many shapes are there?"}]
    lines = []
    for number in range(pictures):
        count = chance.randint(2, 9)
        path = f"pictures/{name}-{number}.png"
        picture(chance, count).save(folder / path)
        lines.append(json.dumps({"prompt": prompt, "image": path, "answer": count}) + "\n")
    (folder / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    for split, size in PICTURES.items():
        write(Path(__file__).parent, split, size)
