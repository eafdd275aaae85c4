"""The countdown checker. It walks the syntax tree rather than call eval, so `9**9**9` is merely wrong."""

import ast
import operator
import re
from fractions import Fraction

OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def countdown(completions, numbers, target):
    """1 for a solution, 0.1 for any other answer in its tags, and 0 for none."""
    return [score(reply[-1]["content"], *puzzle) for reply, *puzzle in zip(completions, numbers, target, strict=True)]


def score(reply, numbers, target):
    answers, used = re.findall(r"<answer>([^<]{1,200})</answer>", reply), []
    if not answers:
        return 0.0
    try:
        value = evaluate(ast.parse(answers[-1].strip(), mode="eval").body, used)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return 0.1
    return 1.0 if value == target and sorted(used) == sorted(numbers) else 0.1


def evaluate(node, used):
    if isinstance(node, ast.Constant) and type(node.value) is int:
        used.append(node.value)
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATIONS:
        return OPERATIONS[type(node.op)](evaluate(node.left, used), evaluate(node.right, used))
    raise ValueError("not arithmetic")
