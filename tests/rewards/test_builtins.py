"""The built-in rewards."""

import json

import pytest

from headway.rewards import builtins


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("So she has 3 and then 72.", "48/2 = 24\n#### 72", 1),
        ("#### 1200", "#### 1,200", 1),
        ("<answer>0.5</answer> or 7", r"\frac{1}{2}", 1),
        (r"It is \boxed{2x}", "x + x", 1),
        ("72 was wrong; it is 71", "#### 72", 0),
        ("", 72, 0),
        ("72", None, None),
    ],
)
def test_math(text, answer, expected):
    assert builtins.math([[{"role": "assistant", "content": text}]], answer=[answer]) == [expected]


def test_math_reads_gsm8k(gsm8k):
    answers = [json.loads(line)["answer"] for line in (gsm8k / "test.jsonl").read_text().splitlines()[:150]]
    assert builtins.math(answers, answer=answers) == [1] * 150
    wrong = [answer.replace("#### ", "#### 9").replace("9-", "") for answer in answers]
    assert builtins.math(wrong, answer=answers) == [0] * 150


def test_exact_format_and_length():
    assert builtins.exact([" 007\n", "7"], column="code", code=["007", "007"]) == [1, 0]
    assert builtins.format(["<think>a\nb</think> <answer>c</answer>", "<answer>c</answer>"]) == [1, 0]
    assert builtins.length([[1] * 30, [1] * 5], target=10, scale=10) == [-2, -0.5]
