import re

WORDS = "zero one two three four five six seven eight nine ten".split()
NUMBER = re.compile(rf"\d+|\b(?:{'|'.join(WORDS)})\b")


def right_count(completions, answer, **_):
    """1 if the reply's first number is the answer. Digits and words both count, so no gain comes from the format."""
    scores = []
    for messages, expected in zip(completions, answer, strict=True):
        numbers = NUMBER.findall(messages[-1]["content"].lower())
        scores.append(float(numbers[:1] in ([str(expected)], [WORDS[expected]])))
    return scores
