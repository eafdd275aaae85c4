"""Projects whose rows have pictures."""

import torch
import transformers

from kit import vision

QUESTION = [{"role": "user", "content": "What is it?"}]


def with_pictures(project, model, count=6):
    """Give the project rows that differ only in their picture. Every third has none."""
    rows = []
    for n in range(count):
        (project.folder / f"{n}.png").write_bytes(vision.png(n, 16 + 8 * n))
        rows.append({"prompt": QUESTION, "image": None if n % 3 == 1 else f"{n}.png", "n": n})
    project.write_rows("data.jsonl", rows)
    project.settings |= {"model": model, "steps": 3, "shuffle": False, "sampling": {"max_new_tokens": 4}}
    return project


def write_caller(folder, *likely, **text_changes):
    """A random model that reads pictures, for which each of these texts is one token, and as likely as EOS."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(vision.write(folder, "idefics3", **text_changes))
    words = transformers.AutoTokenizer.from_pretrained(folder)
    words.add_tokens(list(likely))
    model.resize_token_embeddings(len(words), mean_resizing=False)
    with torch.no_grad():  # the first feature is made constant, so that its weights act as biases
        model.get_input_embeddings().weight[:, 0], model.lm_head.weight[:, 0] = 20, 0
        model.lm_head.weight[[0, *words.convert_tokens_to_ids([*likely, "x"])], 0] = 1.8
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)
