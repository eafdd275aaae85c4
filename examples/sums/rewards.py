import re


def brief_and_right(completions, answer):
    """1 for a reply of at most 20 characters whose last number is the answer."""
    scores = []
    for messages, expected in zip(completions, answer, strict=True):
        reply = messages[-1]["content"].strip()
        scores.append(len(reply) <= 20 and re.findall(r"\d+", reply)[-1:] == [expected])
    return scores
