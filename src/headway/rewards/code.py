"""The built-in reward `code`: run the program in a reply against its row's tests, in the sandbox."""

from __future__ import annotations

import ast
import contextlib
import json
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from headway.config.sandbox import Sandbox
from headway.errors import InputError
from headway.utils.text import shorten
from headway.workers import sandbox

COLUMN = "tests"
_FENCED = re.compile(r"^[ \t]*```[ \t]*(\w*)[^\n]*\n(.*?)(?:^[ \t]*```|\Z)", re.M | re.S)
_SHAPES = 'Give Python that asserts, a list of such, or a list of {"input": ..., "output": ...}'

# An exit code proves nothing, since the program can exit by itself. The mark is printed only after the test.
_HARNESS = """
import json, os, sys, types

def main():
    program, test, mark = json.load(sys.stdin)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    answers, write, leave = os.dup(1), os.write, os._exit
    module = sys.modules["solution"] = types.ModuleType("solution")
    test = compile(test, "test", "exec")
    exec(compile(program, "program", "exec"), vars(module))
    exec(test, vars(module))
    write(answers, mark.encode())
    leave(0)

main()
"""
_RUN_UNITTESTS = """
import sys as _sys, unittest as _unittest
_result = _unittest.TestResult()
_unittest.defaultTestLoader.loadTestsFromModule(_sys.modules[__name__]).run(_result)
assert _result.testsRun and _result.wasSuccessful(), _result
"""


class _Exchange(NamedTuple):
    """A test that gives a program its input, and compares what it prints."""

    stdin: str
    expected: str


@dataclass(frozen=True, slots=True)
class CodeReward:
    """1 if the reply's program passes all of the row's tests. With `partial`, the share that it passes."""

    settings: Sandbox

    def __call__(
        self,
        answer_content: list[str],
        log_extra: Callable[[str, list[Any]], None],
        column: str = COLUMN,
        partial: bool = False,
        **columns: Any,
    ) -> list[float | None]:
        entry_points = columns.get("entry_point") or [None] * len(answer_content)
        results = [
            self._score(program_in(reply), _tests(given, entry_point), partial=partial)
            for reply, given, entry_point in zip(answer_content, columns[column], entry_points, strict=True)
        ]
        log_extra("code", [why for _, why in results])
        return [score for score, _ in results]

    def _score(self, program: str, tests: list[str | _Exchange], *, partial: bool) -> tuple[float | None, str]:
        """Return the score, and why the first test to fail did so."""
        if not tests:
            return None, "the row has no tests"
        failures = []
        for number, test in enumerate(tests, 1):
            ran, why = self._try(program, test)
            if why:
                failures.append(f"test {number}: {why}")
            if failures and (not partial or ran.over):  # each further test might take as long
                passed = number - len(failures)
                return passed / len(tests) if partial else 0.0, failures[0]
        return 1 - len(failures) / len(tests), failures[0] if failures else "passed"

    def _try(self, program: str, test: str | _Exchange) -> tuple[sandbox.Ran, str | None]:
        if isinstance(test, _Exchange):
            ran = sandbox.run(program, test.stdin, self.settings)
            wrong = None if _lines(ran.stdout) == _lines(test.expected) else f"it printed {shorten(ran.stdout, 80)!r}"
        else:
            mark = secrets.token_hex(16)
            ran = sandbox.run(_HARNESS, json.dumps([program, test, mark]), self.settings)
            wrong = None if mark in ran.stdout else "it exited before the test's end"
        return ran, wrong if ran.succeeded else ran.why


def program_in(reply: str) -> str:
    """Return the last fenced block that is marked as Python, or else the last unmarked one, or else the reply."""
    blocks = _FENCED.findall(reply)
    marked = [body for language, body in blocks if language.lower() in ("python", "python3", "py")]
    return str((marked or [body for language, body in blocks if not language] or [reply])[-1])


def _tests(given: object, entry_point: str | None) -> list[str | _Exchange]:
    """Read a row's tests, in the shapes of MBPP, HumanEval, pytest, unittest and APPS. Raises InputError."""
    if isinstance(given, str) and given.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            given = json.loads(given)
    if isinstance(given, Mapping) and {"inputs", "outputs"} <= given.keys() and not given.get("fn_name"):
        given = [{"input": a, "output": b} for a, b in zip(given["inputs"], given["outputs"], strict=True)]
    tests: list[str | _Exchange] = []
    for test in given if isinstance(given, list) else [given] if given else []:
        if isinstance(test, str):
            tests.append(_with_its_calls(test, entry_point))
        elif isinstance(test, Mapping) and all(isinstance(test.get(key), str) for key in ("input", "output")):
            tests.append(_Exchange(test["input"], test["output"]))
        else:
            raise InputError(f"cannot read the test {shorten(repr(test), 80)}. {_SHAPES}")
    return tests


def _with_its_calls(test: str, entry_point: str | None) -> str:
    """Add the calls that a test runner would make. Raises InputError for a test that could never fail."""
    try:
        statements = ast.parse(test).body
    except SyntaxError as error:
        raise InputError(f"cannot read the test {shorten(repr(test), 80)}: {error.msg}. {_SHAPES}") from None
    defined = [statement.name for statement in statements if isinstance(statement, ast.FunctionDef)]
    calls = [f"{name}()" for name in defined if name.startswith("test")]
    if "check" in defined and entry_point:
        calls.append(f"check({entry_point})")
    if any(isinstance(each, ast.ClassDef) and "TestCase" in ast.unparse(each) for each in statements):
        calls.append(_RUN_UNITTESTS)
    if not calls and not any(_may_check(statement, defined) for statement in statements):
        raise InputError(
            f"has a test that checks nothing when it is run: {shorten(repr(test), 80)}. "
            "End it with its asserts or their call. A check(candidate) needs the column entry_point"
        )
    return "\n".join([test, *calls])


def _may_check(statement: ast.stmt, defined: list[str]) -> bool:
    """Return whether running a test's top-level statement can assert, raise, or call one of the test's functions."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef) or "__main__" in ast.unparse(statement):
        return False
    for node in ast.walk(statement):
        called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        if isinstance(node, ast.Assert | ast.Raise) or called in defined or "assert" in called:
            return True
    return False


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]
