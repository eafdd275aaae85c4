"""A pasted command or script as words. Variables that it sets itself are filled in; nothing is run."""

from __future__ import annotations

import itertools
import re
import shlex

from headway.errors import InputError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-=]([^{}]*))?\})")
_REDIRECTION = re.compile(r"(?<!\S)(?:\d?>&\d|(?:&|\d)?>>? *[^\s\"']+)(?=\s|$)")
_SEPARATORS = (";", "&", "&&", "|", "||", "|&")
_LONGEST_WORD = 100_000


def command(text: str, program: str) -> tuple[list[str], dict[str, str]]:
    """Return the words after the first that matches `program`, and the variables set by then."""
    variables: dict[str, str] = {}

    def filled(word: str) -> str:
        def value(found: re.Match[str]) -> str:
            return variables.get(found[1] or found[2], found[0] if found[3] is None else found[3])

        if len(word := _VARIABLE.sub(value, word)) > _LONGEST_WORD:
            raise InputError(f"A variable in the script grows past {_LONGEST_WORD:,} characters.")
        return word

    for words in _statements(text):
        words = words[words[:1] == ["export"] :]
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            variables[assignment[1]], words = filled(assignment[2]), words[1:]
        if (at := next((n for n, word in enumerate(words) if re.search(program, word)), None)) is not None:
            return [filled(word) for word in words[at + 1 :] if word not in ("$@", "${@}")], variables
    raise InputError("The training command is not in this text. Paste the whole command.")


def _statements(text: str) -> list[list[str]]:
    statements, unfinished = list[list[str]](), ""
    text = re.sub(r"\\[ \t]*\n(?:[ \t]*#.*\n)*", " ", text.replace("\r\n", "\n").replace("\xa0", " "))
    for line in text.split("\n")[:5000]:
        if not unfinished and line.lstrip().startswith("#"):
            continue
        lexer = shlex.shlex(_REDIRECTION.sub(" ", unfinished + line), posix=True, punctuation_chars=";&|")
        lexer.whitespace_split, lexer.commenters = True, ""  # a # inside a word is no comment
        try:
            words = list(itertools.takewhile(lambda word: not word.startswith("#"), lexer))
            statements += [list(run) for _, run in itertools.groupby(words, lambda word: word in _SEPARATORS)]
            unfinished = ""
        except ValueError:  # a quoted text goes on
            unfinished += line + "\n"
            if len(unfinished) > _LONGEST_WORD:
                break
    if unfinished:
        raise InputError(f"A quotation mark is never closed, from: {unfinished[:60]!r}")
    return statements
